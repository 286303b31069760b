"""SUMMA on q x q ranks. 2.5D runs it in each layer of its depth, on that layer's lanes.

Rank (i, j) has block (i, j) of `x`, `w` and `y`. A product takes q steps, and holds two other blocks at a time.
"""

from dataclasses import dataclass

import torch

from plait.distributed.differentiable import with_adjoint
from plait.kernels.fp64 import at_least_fp32
from plait.parallel.grid.grid import TensorMesh
from plait.parallel.multiplication import LinearImpl


@dataclass(frozen=True)
class SummaLinear(LinearImpl):
    grid: TensorMesh
    widths: list[int]
    """Of the q blocks of M."""

    def times(self, x_TM: torch.Tensor, w_MN: torch.Tensor) -> torch.Tensor:
        """y[i, j] is the sum over k of x[i, k] w[k, j]."""
        y_TN = x_TM.new_zeros((len(x_TM), w_MN.shape[1]), dtype=at_least_fp32(x_TM.dtype))
        for k in range(self.grid.side):
            y_TN += self._x_of(k, x_TM) @ self._w_of(k, w_MN)
        return y_TN.to(x_TM.dtype)

    def times_transposed(self, y_TN: torch.Tensor, w_MN: torch.Tensor) -> torch.Tensor:
        """x[i, k] is the sum over j of y[i, j] w[k, j]^T."""
        sums = [self.grid.column.reduce(k, y_TN @ self._w_of(k, w_MN).T) for k in range(self.grid.side)]
        return next(own for own in sums if own is not None)

    def outer(self, x_TM: torch.Tensor, y_TN: torch.Tensor) -> torch.Tensor:
        """w[k, j] is the sum over i of x[i, k]^T y[i, j]."""
        wide = at_least_fp32(x_TM.dtype)
        sums = [self.grid.row.reduce(k, (self._x_of(k, x_TM).T @ y_TN).to(wide)) for k in range(self.grid.side)]
        return next(own for own in sums if own is not None).to(x_TM.dtype)

    def added_up(self, term: torch.Tensor) -> torch.Tensor:
        """From a product with this rank's features of `x` to that with all, for its features of `y`."""
        return with_adjoint(term, self.grid.column.sum, self.grid.column.sum)

    def _x_of(self, k: int, own: torch.Tensor) -> torch.Tensor:
        return self.grid.column.broadcast(k, own, (len(own), self.widths[k]))

    def _w_of(self, k: int, own: torch.Tensor) -> torch.Tensor:
        return self.grid.row.broadcast(k, own, (self.widths[k], own.shape[1]))
