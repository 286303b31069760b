"""Looking ids up in a table whose entries lie along the grid's rows, and whose features along its columns."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from plait.distributed.differentiable import with_adjoint
from plait.kernels.vocabulary import VocabShard
from plait.parallel.grid.cube import DepthShards
from plait.parallel.grid.grid import TensorMesh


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
        places, is_here = self.entries.locate(self.grid.inner_lanes.gather(ids))
        padding = padding_idx - own.start if padding_idx is not None and padding_idx in own else None
        found = nn.functional.embedding(places, table, padding).where(is_here[..., None], 0)
        return with_adjoint(found, row.reduce_scatter, row.gather)
