"""Activations, norms and embeddings under 2D, 2.5D and 3D tensor parallel.

From the embedding to the loss, a rank has some features of some of the micro-batch's packed sequences. Norms and
embeddings span their own forward, with torch's mean, norm and look-up functions intercepted.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import nn

from plait import seeds
from plait.distributed.comm import Group, reduce_from_tp_region, with_adjoint
from plait.kernels.fp64 import at_least_fp32
from plait.kernels.lm_head import VocabShard
from plait.kernels.uploads import Indices, upload
from plait.models.dora import SquaredNorms
from plait.parallel.output import ActivationLayout, SelectedTokens
from plait.parallel.tensor_nd.matmul import DepthShards, TensorMesh, chunk_range


class MeshActivations(ActivationLayout):
    """The residual stream, sharded along the batch and the hidden features.

    In 3D, attention and the loss see other sequences than the residual stream has. The model is given the ids,
    positions and masks of those, and its embedding, like a row-parallel layer, moves the tokens to the residual stream.
    """

    is_sharded = True

    def __init__(self, mesh: TensorMesh, hidden_size: int) -> None:
        self._mesh, self._hidden_size = mesh, hidden_size
        self.batch_multiple = mesh.depth.size * mesh.side
        features = chunk_range(range(hidden_size), mesh.side, mesh.column.rank)
        self.features = slice(features.start, features.stop)

    def enter(self, batch_size: int, device: torch.device) -> slice:
        seeds.fork("grid", self._mesh.all_ranks.rank, device)  # no two ranks have the same values
        own = chunk_range(range(batch_size), self.batch_multiple, self._batch_shard(self._mesh.inner_batch))
        return slice(own.start, own.stop)

    def leave(self, device: torch.device) -> None:
        seeds.fork("loss", None, device)

    def select_tokens(self, states: torch.Tensor, indices: Indices) -> SelectedTokens:
        """Every rank pads its tokens to the largest count, so that their chunks and collectives match."""
        ranges = self._ranges(states, indices)
        most, own = max(map(len, ranges)), ranges[self._batch_shard(self._mesh.row)]
        padded = nn.functional.pad(
            states[indices.on_device[own.start : own.stop] % len(states)], (0, 0, 0, most - len(own))
        )
        span = ranges[self._batch_shard(self._mesh.inner_batch)]
        return _MeshTokens(padded, self._mesh, own, span, len(indices.on_host))

    def whole(self, states: torch.Tensor, indices: Indices) -> torch.Tensor:
        own = self._ranges(states, indices)[self._batch_shard(self._mesh.row)]
        features = self.features
        padding = (features.start, self._hidden_size - features.stop, own.start, len(indices.on_host) - own.stop)
        block = nn.functional.pad(states[indices.on_device[own.start : own.stop] % len(states)], padding)
        return reduce_from_tp_region(block, self._mesh.all_ranks)

    def _batch_shard(self, axis: Group) -> int:
        return self._mesh.depth.rank * self._mesh.side + axis.rank

    def _ranges(self, states: torch.Tensor, indices: Indices) -> list[range]:
        """Return, for each shard of the batch, the range of the ascending `indices` that lie in it."""
        edges = len(states) * np.arange(self.batch_multiple + 1)
        return [range(*pair) for pair in pairwise(np.searchsorted(indices.on_host, edges).tolist())]


@dataclass(frozen=True)
class _MeshTokens(SelectedTokens):
    states: torch.Tensor
    mesh: TensorMesh
    held: range
    """The tokens whose states this rank has. `span` has those whose logits it gets, which differ in 3D."""
    span: range
    count: int

    def like_states(self, values: torch.Tensor) -> torch.Tensor:
        return nn.functional.pad(values[self.held.start : self.held.stop], (0, 0, 0, len(self.states) - len(self.held)))

    def own(self, targets: torch.Tensor) -> torch.Tensor:
        missing = len(self.states) - len(self.span)
        return nn.functional.pad(targets[self.span.start : self.span.stop], (0, missing), value=-1)

    def whole(self, values: torch.Tensor) -> torch.Tensor:
        padding = (*[0, 0] * (values.ndim - 1), self.span.start, self.count - self.span.stop)
        return self.total(nn.functional.pad(values[: len(self.span)], padding))

    def total(self, value: torch.Tensor) -> torch.Tensor:
        return reduce_from_tp_region(reduce_from_tp_region(value, self.mesh.inner_batch), self.mesh.depth)


@dataclass(frozen=True)
class DistributedNorm:
    """Computes a norm's statistics over features that are sharded over `group`."""

    group: Group
    widths: list[int]
    """The number of features that each rank has."""

    @property
    def substitutes(self) -> dict[Callable[..., Any], Callable[..., Any]]:
        """The functions to call in place of torch's, inside a norm's forward."""
        return {
            torch.mean: self._mean,
            torch.Tensor.mean: self._mean,
            nn.functional.layer_norm: self._layer_norm,
            nn.functional.rms_norm: self._rms_norm,
        }

    def mean(self, values: torch.Tensor) -> torch.Tensor:
        """Each rank uses the result for other features, so its gradient is a sum over the ranks too."""
        own = values.sum(-1, keepdim=True, dtype=at_least_fp32(values.dtype)) / sum(self.widths)
        return with_adjoint(own, self.group.all_reduce, self.group.all_reduce)

    def mean_and_variance(self, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Combine each rank's own mean and variance. A sum of squares would lose digits where the mean is large."""
        variances, means = self.group.all_gather(torch.stack(torch.var_mean(values, -1, correction=0))).unbind(1)
        widths = upload(torch.tensor(self.widths, dtype=values.dtype, device="cpu"), values.device)
        shares = (widths / sum(self.widths)).view(-1, *[1] * (values.ndim - 1))
        mean = (shares * means).sum(0)
        return mean[..., None], (shares * (variances + (means - mean).square())).sum(0)[..., None]

    def _mean(self, input: torch.Tensor, dim: Any = None, keepdim: bool = False) -> torch.Tensor:
        if dim not in (-1, input.ndim - 1, (-1,), [-1]):
            return input.mean(dim, keepdim)
        mean = self.mean(input).to(input.dtype)
        return mean if keepdim else mean[..., 0]

    def _layer_norm(
        self, input: torch.Tensor, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
    ) -> torch.Tensor:
        normed = _Normalize.apply(input, self, eps)
        scaled = normed if weight is None else normed * weight
        return scaled if bias is None else scaled + bias

    def _rms_norm(self, input: torch.Tensor, shape: Any, weight: Any = None, eps: float | None = None) -> torch.Tensor:
        wide = input.to(at_least_fp32(input.dtype))
        mean_square = self.mean(wide.square()) + (torch.finfo(wide.dtype).eps if eps is None else eps)
        normed = (wide * mean_square.rsqrt()).to(input.dtype)
        return normed if weight is None else normed * weight


class _Normalize(torch.autograd.Function):
    """Layer norm without its affine part. It takes one collective each way, and saves only its output."""

    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, statistics: DistributedNorm, eps: float) -> torch.Tensor:
        wide = values.to(at_least_fp32(values.dtype))
        mean, variance = statistics.mean_and_variance(wide)
        scale = (variance + eps).rsqrt()
        normed = ((wide - mean) * scale).to(values.dtype)
        ctx.statistics = statistics
        ctx.save_for_backward(normed, scale)
        return normed

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        normed, scale = ctx.saved_tensors
        wide = grad_output.to(scale.dtype)
        grad_mean, grad_variance = ctx.statistics.mean(torch.stack([wide, wide * normed]))
        return ((wide - grad_mean - normed * grad_variance) * scale).to(grad_output.dtype), None, None


@dataclass(frozen=True)
class MeshRowNorms:
    """Adds up DoRA's squared norms over a weight's blocks. A and B are sharded as the activations, and not as those."""

    mesh: TensorMesh
    is_column: bool
    inputs: int
    """The number of inputs in this rank's block."""
    factor: float
    """It is 0 for a block that only pads."""

    def __call__(self, squared_norms: SquaredNorms, down: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        mesh = self.mesh
        if not mesh.is_3d:  # row i has the weight's inputs that column i has of the activations
            down = mesh.column.broadcast(mesh.row.rank, down, (len(down), self.inputs))
            return mesh.row.all_reduce(squared_norms(down, up) * self.factor)
        # The depth shards the hidden features once more.
        own = chunk_range(range(down.shape[1] if self.is_column else len(up)), mesh.side, mesh.depth.rank)
        if self.is_column:
            squares = mesh.column.all_reduce(squared_norms(down[:, own.start : own.stop], up))
        else:
            squares = mesh.row.all_reduce(squared_norms(down, up[own.start : own.stop]) * self.factor)
            squares = nn.functional.pad(squares, (own.start, len(up) - own.stop))
        return mesh.depth.all_reduce(squares)


@dataclass(frozen=True)
class MeshEmbedding:
    """A look-up in a table whose entries are sharded over the mesh's rows, and whose features over its columns.

    The ids are all-gathered and never split, so ids that all sequences share, such as positions, need no special care.
    """

    mesh: TensorMesh
    entries: VocabShard
    depth_shards: DepthShards | None

    def __call__(
        self, ids: torch.Tensor, table: torch.Tensor, padding_idx: int | None = None, **_: Any
    ) -> torch.Tensor:
        own, row = self.entries.own, self.mesh.row
        if self.depth_shards:
            table = with_adjoint(table, self.depth_shards.all_gather, self.depth_shards.reduce_scatter)
        indices, is_local = self.entries.locate(self.mesh.inner_batch.all_gather(ids))
        padding = padding_idx - own.start if padding_idx is not None and padding_idx in own else None
        found = nn.functional.embedding(indices, table, padding).where(is_local[..., None], 0)
        return with_adjoint(found, row.reduce_scatter, row.all_gather)
