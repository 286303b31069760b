"""The ranks of a job, arranged along a layout's axes."""

from dataclasses import dataclass
from functools import cache

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from plait.distributed.job import Job
from plait.layout import Layout


@dataclass(frozen=True)
class Mesh:
    """Ranks as a grid of `replica` by `shard`. The ranks of one replica hold one whole model between them."""

    rank: int
    device: torch.device
    grid: DeviceMesh

    @classmethod
    def of(cls, job: Job, layout: Layout) -> "Mesh":
        replicas = layout.ranks if layout.zero == 0 else layout.replicas
        shape = (replicas, layout.ranks // replicas)
        return cls(job.rank, job.device, _grid(dist.group.WORLD, job.device.type, shape))

    @property
    def size(self) -> int:
        return self.grid.size()

    @property
    def replicas(self) -> int:
        return self.grid.size(0)

    @property
    def shards(self) -> int:
        return self.grid.size(1)

    @property
    def data_size(self) -> int:
        return self.replicas * self.shards

    @property
    def data_rank(self) -> int:
        return self.rank

    def shard_of(self, rank: int) -> int:
        return rank % self.shards


@cache
def _grid(world: dist.ProcessGroup, device: str, shape: tuple[int, ...]) -> DeviceMesh:
    """Engines of one shape share their process groups, for as long as `world` lasts."""
    return init_device_mesh(device, shape, mesh_dim_names=("replica", "shard"))
