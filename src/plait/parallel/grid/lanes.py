"""The residual stream on a grid: a rank has some features of some lanes, from the embedding to the loss.

In 3D, attention and the loss have other lanes than the stream. The model is given their ids, positions and masks,
and its embedding, as a layer that closes, takes the tokens over to the stream's.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import nn

from plait import seeds
from plait.distributed.differentiable import reduce_from_tp_region
from plait.distributed.group import Group
from plait.kernels.uploads import Indices
from plait.parallel.grid.grid import TensorMesh, chunk_range
from plait.parallel.stream import ActivationLayout, SelectedTokens


class MeshActivations(ActivationLayout):
    def __init__(self, grid: TensorMesh, width: int) -> None:
        self._grid, self._width = grid, width
        self.batch_multiple = grid.depth.size * grid.side

    def enter(self, lanes: int, device: torch.device) -> slice:
        seeds.fork("grid", self._grid.everyone.rank, device)  # no two ranks have the same values
        own = chunk_range(range(lanes), self.batch_multiple, self._share(self._grid.inner_lanes))
        return slice(own.start, own.stop)

    def leave(self, device: torch.device) -> None:
        seeds.fork("loss", None, device)

    def pick(self, states: torch.Tensor, places: Indices) -> SelectedTokens:
        """Every rank gets as many as the fullest, so that their chunks and collectives match."""
        runs = self._runs(states, places)
        most, own = max(map(len, runs)), runs[self._share(self._grid.row)]
        filled = nn.functional.pad(
            states[places.on_device[own.start : own.stop] % len(states)], (0, 0, 0, most - len(own))
        )
        return _MeshTokens(filled, self._grid, runs[self._share(self._grid.inner_lanes)], len(places.on_host))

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
        return reduce_from_tp_region(reduce_from_tp_region(value, self.grid.inner_lanes), self.grid.depth)
