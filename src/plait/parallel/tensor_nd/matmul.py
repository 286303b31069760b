"""The three axes of a grid, and which of them divides what.

| | lanes | features |
| the residual stream | depth, row | column |
| heads, inner widths and logits, in 2D and 2.5D | depth, row | column |
| the same in 3D | depth, column | row |
"""

from dataclasses import dataclass

import torch
from torch import nn

from plait.distributed.comm import Group, with_adjoint
from plait.kernels.fp64 import at_least_fp32
from plait.parallel.linear import LinearImpl


@dataclass(frozen=True)
class TensorMesh:
    """Each axis is this rank and those that differ from it in that number alone."""

    everyone: Group
    depth: Group
    row: Group
    column: Group
    is_3d: bool

    @classmethod
    def of(cls, group: Group, shape: tuple[int, int, int], is_cube: bool) -> "TensorMesh":
        depth, row, column = group.subgroups(shape)
        return cls(group, depth, row, column, is_cube)

    @property
    def side(self) -> int:
        return self.row.size

    @property
    def inner_features(self) -> Group:
        return self.row if self.is_3d else self.column

    @property
    def inner_batch(self) -> Group:
        return self.column if self.is_3d else self.row

    def number(self, axis: Group, rank: int) -> int:
        """Where on `axis` one of all the grid's ranks lies."""
        stride = self.side**2 if axis is self.depth else self.side if axis is self.row else 1
        return rank // stride % axis.size


def chunk_range(whole: range, count: int, number: int) -> range:
    return whole[len(whole) * number // count : len(whole) * (number + 1) // count]


# SUMMA on q x q ranks. 2.5D runs it in each layer of its depth, on that layer's lanes.
#
# Rank (i, j) has block (i, j) of `x`, `w` and `y`. A product takes q steps, and holds two other blocks at a time.


@dataclass(frozen=True)
class SummaLinear(LinearImpl):
    grid: TensorMesh
    widths: list[int]
    """Of the q blocks of M."""

    def fprop(self, x_TM: torch.Tensor, w_MN: torch.Tensor) -> torch.Tensor:
        """y[i, j] is the sum over k of x[i, k] w[k, j]."""
        y_TN = x_TM.new_zeros((len(x_TM), w_MN.shape[1]), dtype=at_least_fp32(x_TM.dtype))
        for k in range(self.grid.side):
            y_TN += self._x_of(k, x_TM) @ self._w_of(k, w_MN)
        return y_TN.to(x_TM.dtype)

    def dgrad(self, y_TN: torch.Tensor, w_MN: torch.Tensor) -> torch.Tensor:
        """x[i, k] is the sum over j of y[i, j] w[k, j]^T."""
        sums = [self.grid.column.reduce(k, y_TN @ self._w_of(k, w_MN).T) for k in range(self.grid.side)]
        return next(own for own in sums if own is not None)

    def wgrad(self, x_TM: torch.Tensor, y_TN: torch.Tensor) -> torch.Tensor:
        """w[k, j] is the sum over i of x[i, k]^T y[i, j]."""
        wide = at_least_fp32(x_TM.dtype)
        sums = [self.grid.row.reduce(k, (self._x_of(k, x_TM).T @ y_TN).to(wide)) for k in range(self.grid.side)]
        return next(own for own in sums if own is not None).to(x_TM.dtype)

    def added_up(self, term: torch.Tensor) -> torch.Tensor:
        """From a product with this rank's features of `x` to that with all, for its features of `y`."""
        return with_adjoint(term, self.grid.column.all_reduce, self.grid.column.all_reduce)

    def _x_of(self, k: int, own: torch.Tensor) -> torch.Tensor:
        return self.grid.column.broadcast(k, own, (len(own), self.widths[k]))

    def _w_of(self, k: int, own: torch.Tensor) -> torch.Tensor:
        return self.grid.row.broadcast(k, own, (self.widths[k], own.shape[1]))


# The 3D product on q x q x q ranks: gather two operands along one axis each, multiply, and sum along the third.
#
# A rank stores a q^3-th of each matrix, and multiplies blocks of a q^2-th. The result has its
# lanes on the axis on which
# the input had its features, so a layer that opens and one that closes undo each other's turn.


@dataclass(frozen=True)
class DepthShards:
    """A block of a weight, cut once more along the depth. The slices may differ in size."""

    depth: Group
    dim: int
    sizes: list[int]

    def joined(self, own: torch.Tensor) -> torch.Tensor:
        parts = zip(self.depth.all_gather(self._filled(own)), self.sizes, strict=True)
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

    def fprop(self, x_TM: torch.Tensor, w_MN: torch.Tensor) -> torch.Tensor:
        return self.m_axis.reduce_scatter(self.n_axis.all_gather(x_TM) @ self.slices.joined(w_MN))

    def dgrad(self, y_TN: torch.Tensor, w_MN: torch.Tensor) -> torch.Tensor:
        return self.n_axis.reduce_scatter(self.m_axis.all_gather(y_TN) @ self.slices.joined(w_MN).T)

    def wgrad(self, x_TM: torch.Tensor, y_TN: torch.Tensor) -> torch.Tensor:
        return self.slices.summed(
            self.n_axis.all_gather(x_TM).flatten(0, 1).T @ self.m_axis.all_gather(y_TN).flatten(0, 1)
        )

    def added_up(self, term: torch.Tensor) -> torch.Tensor:
        """From a product with this rank's features of `x` to that with all, on its lanes of `y`."""
        return with_adjoint(
            term,
            lambda term: self.m_axis.reduce_scatter(self.n_axis.all_gather(term)),
            lambda slopes: self.n_axis.reduce_scatter(self.m_axis.all_gather(slopes)),
        )
