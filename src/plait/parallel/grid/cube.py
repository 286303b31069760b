"""The 3D product on q x q x q ranks: gather two operands along one axis each, multiply, and sum along the third.

A rank stores a q^3-th of each matrix, and multiplies blocks of a q^2-th. The result has its lanes on the axis on which
the input had its features, so a layer that opens and one that closes undo each other's turn.
"""

from dataclasses import dataclass

import torch
from torch import nn

from plait.distributed.differentiable import with_adjoint
from plait.distributed.group import Group
from plait.kernels.fp64 import at_least_fp32
from plait.parallel.multiplication import LinearImpl


@dataclass(frozen=True)
class DepthShards:
    """A block of a weight, cut once more along the depth. The slices may differ in size."""

    depth: Group
    dim: int
    sizes: list[int]

    def joined(self, own: torch.Tensor) -> torch.Tensor:
        parts = zip(self.depth.gather(self._filled(own)), self.sizes, strict=True)
        return torch.cat([part.narrow(self.dim, 0, size) for part, size in parts], self.dim)

    def summed(self, block: torch.Tensor) -> torch.Tensor:
        """This rank's slice of the sum of all ranks' blocks."""
        parts = torch.stack([self._filled(part) for part in block.split(self.sizes, self.dim)])
        own = self.depth.reduce_scatter(parts.to(at_least_fp32(block.dtype)))
        return own.narrow(self.dim, 0, self.sizes[self.depth.rank]).to(block.dtype)

    def _filled(self, part: torch.Tensor) -> torch.Tensor:
        missing = max(self.sizes) - part.shape[self.dim]
        return nn.functional.pad(part, (0, missing) if self.dim else (0, 0, 0, missing)) if missing else part


@dataclass(frozen=True)
class Linear3D(LinearImpl):
    m_axis: Group
    """Divides M, and the lanes of `y`."""
    n_axis: Group
    """Divides N, and the lanes of `x`."""
    slices: DepthShards

    def times(self, x_TM: torch.Tensor, w_MN: torch.Tensor) -> torch.Tensor:
        return self.m_axis.reduce_scatter(self.n_axis.gather(x_TM) @ self.slices.joined(w_MN))

    def times_transposed(self, y_TN: torch.Tensor, w_MN: torch.Tensor) -> torch.Tensor:
        return self.n_axis.reduce_scatter(self.m_axis.gather(y_TN) @ self.slices.joined(w_MN).T)

    def outer(self, x_TM: torch.Tensor, y_TN: torch.Tensor) -> torch.Tensor:
        return self.slices.summed(self.n_axis.gather(x_TM).flatten(0, 1).T @ self.m_axis.gather(y_TN).flatten(0, 1))

    def added_up(self, term: torch.Tensor) -> torch.Tensor:
        """From a product with this rank's features of `x` to that with all, on its lanes of `y`."""
        return with_adjoint(
            term,
            lambda term: self.m_axis.reduce_scatter(self.n_axis.gather(term)),
            lambda slopes: self.n_axis.reduce_scatter(self.m_axis.gather(slopes)),
        )
