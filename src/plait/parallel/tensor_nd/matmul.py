"""The mesh of 2D, 2.5D and 3D tensor parallel, and a linear layer's three GEMMs on it.

| activations                                          | batch sharded over | features sharded over |
| residual stream                                      | depth, row         | column                |
| heads, intermediate features and logits, 2D and 2.5D | depth, row         | column                |
| the same in 3D                                       | depth, column      | row                   |
"""

from dataclasses import dataclass

import torch
from torch import nn

from plait.distributed.comm import Group, with_adjoint
from plait.kernels.fp64 import at_least_fp32
from plait.parallel.linear import LinearImpl


@dataclass(frozen=True)
class TensorMesh:
    """The tensor-parallel ranks as depth x q x q. An axis is the group of ranks that differ on it alone."""

    all_ranks: Group
    depth: Group
    row: Group
    column: Group
    is_3d: bool

    @classmethod
    def of(cls, group: Group, shape: tuple[int, int, int], is_3d: bool) -> "TensorMesh":
        depth, row, column = group.subgroups(shape)
        return cls(group, depth, row, column, is_3d)

    @property
    def side(self) -> int:
        return self.row.size

    @property
    def inner_features(self) -> Group:
        """The axis that shards heads, intermediate features and logits."""
        return self.row if self.is_3d else self.column

    @property
    def inner_batch(self) -> Group:
        """The axis that, with the depth, shards the batch of those activations."""
        return self.column if self.is_3d else self.row

    def index_on(self, axis: Group, rank: int) -> int:
        """Return the coordinate on `axis` of one of the mesh's ranks."""
        stride = self.side**2 if axis is self.depth else self.side if axis is self.row else 1
        return rank // stride % axis.size


def chunk_range(whole: range, count: int, index: int) -> range:
    """Return one of `count` nearly equal chunks of a range."""
    return whole[len(whole) * index // count : len(whole) * (index + 1) // count]


@dataclass(frozen=True)
class SummaLinear(LinearImpl):
    """SUMMA on q x q ranks. 2.5D runs it once at each depth, on that depth's share of the batch.

    Rank (i, j) has block (i, j) of `x`, `w` and `y`. A GEMM takes q steps, and holds two other blocks at a time.
    """

    mesh: TensorMesh
    widths: list[int]
    """The sizes of the q blocks of M."""

    def fprop(self, x_TM: torch.Tensor, w_MN: torch.Tensor) -> torch.Tensor:
        """y[i, j] is the sum over k of x[i, k] w[k, j]."""
        y_TN = x_TM.new_zeros((len(x_TM), w_MN.shape[1]), dtype=at_least_fp32(x_TM.dtype))
        for k in range(self.mesh.side):
            y_TN += self._broadcast_x(k, x_TM) @ self._broadcast_w(k, w_MN)
        return y_TN.to(x_TM.dtype)

    def dgrad(self, y_TN: torch.Tensor, w_MN: torch.Tensor) -> torch.Tensor:
        """x[i, k] is the sum over j of y[i, j] w[k, j]^T."""
        sums = [self.mesh.column.reduce(k, y_TN @ self._broadcast_w(k, w_MN).T) for k in range(self.mesh.side)]
        return next(own for own in sums if own is not None)

    def wgrad(self, x_TM: torch.Tensor, y_TN: torch.Tensor) -> torch.Tensor:
        """w[k, j] is the sum over i of x[i, k]^T y[i, j]."""
        wide = at_least_fp32(x_TM.dtype)
        sums = [self.mesh.row.reduce(k, (self._broadcast_x(k, x_TM).T @ y_TN).to(wide)) for k in range(self.mesh.side)]
        return next(own for own in sums if own is not None).to(x_TM.dtype)

    def reduce_partial(self, partial: torch.Tensor) -> torch.Tensor:
        return with_adjoint(partial, self.mesh.column.all_reduce, self.mesh.column.all_reduce)

    def _broadcast_x(self, k: int, own: torch.Tensor) -> torch.Tensor:
        return self.mesh.column.broadcast(k, own, (len(own), self.widths[k]))

    def _broadcast_w(self, k: int, own: torch.Tensor) -> torch.Tensor:
        return self.mesh.row.broadcast(k, own, (self.widths[k], own.shape[1]))


@dataclass(frozen=True)
class DepthShards:
    """How 3D shards a block of a weight once more, over the depth. The shards may differ in size."""

    depth: Group
    dim: int
    sizes: list[int]

    def all_gather(self, own: torch.Tensor) -> torch.Tensor:
        """Return the whole block."""
        shards = zip(self.depth.all_gather(self._pad(own)), self.sizes, strict=True)
        return torch.cat([shard.narrow(self.dim, 0, size) for shard, size in shards], self.dim)

    def reduce_scatter(self, block: torch.Tensor) -> torch.Tensor:
        """Return this rank's shard of the sum of all ranks' blocks."""
        shards = torch.stack([self._pad(shard) for shard in block.split(self.sizes, self.dim)])
        own = self.depth.reduce_scatter(shards.to(at_least_fp32(block.dtype)))
        return own.narrow(self.dim, 0, self.sizes[self.depth.rank]).to(block.dtype)

    def _pad(self, shard: torch.Tensor) -> torch.Tensor:
        missing = max(self.sizes) - shard.shape[self.dim]
        return nn.functional.pad(shard, (0, missing) if self.dim else (0, 0, 0, missing)) if missing else shard


@dataclass(frozen=True)
class Linear3D(LinearImpl):
    """The GEMMs on q x q x q ranks: all-gather each operand along one axis, multiply, reduce-scatter along the third.

    A rank stores 1/q^3 of each matrix, and multiplies blocks of 1/q^2. The output's batch is sharded over the axis that
    sharded the input's features, so a row-parallel layer swaps back what the column-parallel one before it swapped.
    """

    m_axis: Group
    """Shards M, and the batch of `y`."""
    n_axis: Group
    """Shards N, and the batch of `x`."""
    depth_shards: DepthShards

    def fprop(self, x_TM: torch.Tensor, w_MN: torch.Tensor) -> torch.Tensor:
        return self.m_axis.reduce_scatter(self.n_axis.all_gather(x_TM) @ self.depth_shards.all_gather(w_MN))

    def dgrad(self, y_TN: torch.Tensor, w_MN: torch.Tensor) -> torch.Tensor:
        return self.n_axis.reduce_scatter(self.m_axis.all_gather(y_TN) @ self.depth_shards.all_gather(w_MN).T)

    def wgrad(self, x_TM: torch.Tensor, y_TN: torch.Tensor) -> torch.Tensor:
        return self.depth_shards.reduce_scatter(
            self.n_axis.all_gather(x_TM).flatten(0, 1).T @ self.m_axis.all_gather(y_TN).flatten(0, 1)
        )

    def reduce_partial(self, partial: torch.Tensor) -> torch.Tensor:
        return with_adjoint(
            partial,
            lambda partial: self.m_axis.reduce_scatter(self.n_axis.all_gather(partial)),
            lambda grad_output: self.n_axis.reduce_scatter(self.m_axis.all_gather(grad_output)),
        )
