"""The residual stream on a grid: a rank has some features of some lanes, from the embedding to the loss.

In 3D, attention and the loss have other lanes than the stream. The model is given their ids, positions and masks,
and its embedding, as a layer that closes, takes the tokens over to the stream's.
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
from plait.parallel.output import ActivationLayout, SelectedTokens
from plait.parallel.tensor_nd.matmul import DepthShards, TensorMesh, chunk_range


class MeshActivations(ActivationLayout):
    def __init__(self, grid: TensorMesh, width: int) -> None:
        self._grid, self._width = grid, width
        self.batch_multiple = grid.depth.size * grid.side

    def enter(self, lanes: int, device: torch.device) -> slice:
        seeds.fork("grid", self._grid.everyone.rank, device)  # no two ranks have the same values
        own = chunk_range(range(lanes), self.batch_multiple, self._share(self._grid.inner_batch))
        return slice(own.start, own.stop)

    def leave(self, device: torch.device) -> None:
        seeds.fork("loss", None, device)

    def select_tokens(self, states: torch.Tensor, places: Indices) -> SelectedTokens:
        """Every rank gets as many as the fullest, so that their chunks and collectives match."""
        runs = self._runs(states, places)
        most, own = max(map(len, runs)), runs[self._share(self._grid.row)]
        filled = nn.functional.pad(
            states[places.on_device[own.start : own.stop] % len(states)], (0, 0, 0, most - len(own))
        )
        return _MeshTokens(filled, self._grid, runs[self._share(self._grid.inner_batch)], len(places.on_host))

    def whole(self, states: torch.Tensor, places: Indices) -> torch.Tensor:
        own = self._runs(states, places)[self._share(self._grid.row)]
        features = chunk_range(range(self._width), self._grid.side, self._grid.column.rank)
        around = (features.start, self._width - features.stop, own.start, len(places.on_host) - own.stop)
        block = nn.functional.pad(states[places.on_device[own.start : own.stop] % len(states)], around)
        return reduce_from_tp_region(block, self._grid.everyone)

    def _share(self, axis: Group) -> int:
        return self._grid.depth.rank * self._grid.side + axis.rank

    def _runs(self, states: torch.Tensor, places: Indices) -> list[range]:
        """Which of `places`, which rise, lie in each share of the lanes."""
        edges = len(states) * np.arange(self.batch_multiple + 1)
        return [range(*pair) for pair in pairwise(np.searchsorted(places.on_host, edges).tolist())]


@dataclass(frozen=True)
class _MeshTokens(SelectedTokens):
    states: torch.Tensor
    grid: TensorMesh
    run: range
    count: int

    def own(self, targets: torch.Tensor) -> torch.Tensor:
        filler = len(self.states) - len(self.run)
        return nn.functional.pad(targets[self.run.start : self.run.stop], (0, filler), value=-1)

    def whole(self, values: torch.Tensor) -> torch.Tensor:
        around = (*[0, 0] * (values.ndim - 1), self.run.start, self.count - self.run.stop)
        return self.total(nn.functional.pad(values[: len(self.run)], around))

    def total(self, value: torch.Tensor) -> torch.Tensor:
        return reduce_from_tp_region(reduce_from_tp_region(value, self.grid.inner_batch), self.grid.depth)


@dataclass(frozen=True)
class DistributedNorm:
    group: Group
    widths: list[int]
    """Each rank's features."""

    @property
    def functions(self) -> dict[Callable[..., Any], Callable[..., Any]]:
        """What stands in for each of torch's."""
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
        """From those of each rank. A sum of squares would lose digits where the mean is large."""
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
        normed = _Standardised.apply(input, self, eps)
        scaled = normed if weight is None else normed * weight
        return scaled if bias is None else scaled + bias

    def _rms_norm(self, input: torch.Tensor, shape: Any, weight: Any = None, eps: float | None = None) -> torch.Tensor:
        wide = input.to(at_least_fp32(input.dtype))
        spread = self.mean(wide.square()) + (torch.finfo(wide.dtype).eps if eps is None else eps)
        normed = (wide * spread.rsqrt()).to(input.dtype)
        return normed if weight is None else normed * weight


class _Standardised(torch.autograd.Function):
    """One collective each way, and only the result is kept for backward."""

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
    def backward(ctx: Any, slopes: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        normed, scale = ctx.saved_tensors
        wide = slopes.to(scale.dtype)
        of_mean, of_variance = ctx.statistics.mean(torch.stack([wide, wide * normed]))
        return ((wide - of_mean - normed * of_variance) * scale).to(slopes.dtype), None, None


@dataclass(frozen=True)
class MeshEmbedding:
    """Ids travel, and are never split. So those that all lanes share, such as positions, need no care of their own."""

    grid: TensorMesh
    entries: VocabShard
    slices: DepthShards | None

    def __call__(
        self, ids: torch.Tensor, table: torch.Tensor, padding_idx: int | None = None, **_: Any
    ) -> torch.Tensor:
        own, row = self.entries.own, self.grid.row
        if self.slices:
            table = with_adjoint(table, self.slices.joined, self.slices.summed)
        places, is_here = self.entries.locate(self.grid.inner_batch.all_gather(ids))
        padding = padding_idx - own.start if padding_idx is not None and padding_idx in own else None
        found = nn.functional.embedding(places, table, padding).where(is_here[..., None], 0)
        return with_adjoint(found, row.reduce_scatter, row.all_gather)
