"""Looking ids up in a table whose entries lie along the grid's rows, and whose features along its columns."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from plait.distributed.differentiable import paired
from plait.kernels.vocabulary import Vocabulary
from plait.parallel.grid.cube import Slices
from plait.parallel.grid.grid import Grid


@dataclass(frozen=True)
class LookUp:
    """Ids travel, and are never split. So those that all lanes share, such as positions, need no care of their own."""

    grid: Grid
    entries: Vocabulary
    slices: Slices | None

    def __call__(
        self, ids: torch.Tensor, table: torch.Tensor, padding_idx: int | None = None, **_: Any
    ) -> torch.Tensor:
        own, row = self.entries.own, self.grid.row
        if self.slices:
            table = paired(table, self.slices.joined, self.slices.summed)
        places, is_here = self.entries.locate(self.grid.inner_lanes.gather(ids))
        padding = padding_idx - own.start if padding_idx is not None and padding_idx in own else None
        found = nn.functional.embedding(places, table, padding).where(is_here[..., None], 0)
        return paired(found, row.sum_own, row.gather)
