"""The ranks of a job, arranged along a layout's axes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from plait.config.layout import Layout
from plait.distributed import shutdown
from plait.distributed.comm import DistGroup, Group, get_subgroup
from plait.distributed.job import Job

T = TypeVar("T")


class Place(NamedTuple):
    """A rank's number on each axis. Tensor ranks talk most, so they are neighbours."""

    pipeline: int
    replica: int
    shard: int
    tensor: int


@dataclass(frozen=True)
class Mesh:
    """The ranks of one replica hold one whole model between them."""

    rank: int
    device: torch.device
    grid: DeviceMesh

    @classmethod
    def of(cls, job: Job, layout: Layout) -> "Mesh":
        replicas = layout.data_ranks if layout.zero == 0 else layout.replicas
        shape = Place(layout.pipeline, replicas, layout.data_ranks // replicas, layout.tensor)
        return cls(job.rank, job.device, _grid(dist.group.WORLD, job.device.type, tuple(shape)))

    @cached_property
    def shape(self) -> Place:
        return Place(*self.grid.shape)

    @cached_property
    def coordinate(self) -> Place:
        return self.coordinate_of(self.rank)

    @property
    def size(self) -> int:
        return self.grid.size()

    @property
    def data_size(self) -> int:
        return self.shape.replica * self.shape.shard

    @property
    def data_rank(self) -> int:
        return self.data_rank_of(self.rank)

    def data_rank_of(self, rank: int) -> int:
        place = self.coordinate_of(rank)
        return place.replica * self.shape.shard + place.shard

    def coordinate_of(self, rank: int) -> Place:
        numbers = []
        for size in reversed(self.shape):
            rank, number = divmod(rank, size)
            numbers.append(number)
        return Place(*reversed(numbers))

    def is_last_stage(self, rank: int) -> bool:
        return self.coordinate_of(rank).pipeline == self.shape.pipeline - 1

    def is_loss_rank(self, rank: int) -> bool:
        """Whether `rank` reports the losses and scores of its data rank, which others have too."""
        return self.is_last_stage(rank) and self.coordinate_of(rank).tensor == 0

    def from_loss_ranks(self, everyones: Sequence[T]) -> list[T]:
        return [value for rank, value in enumerate(everyones) if self.is_loss_rank(rank)]

    def group(self, axis: str) -> Group:
        """This rank, and those that differ from it on `axis` alone."""
        return DistGroup(self.grid.get_group(axis)) if getattr(self.shape, axis) > 1 else Group()

    def p2p_groups(self) -> tuple[dist.ProcessGroup, ...]:
        """This rank's pipeline twice. NCCL keeps a pair's sends in order, so two that cross in one group deadlock."""
        return tuple(get_subgroup(dist.group.WORLD, tuple(self.shape), 0, copy) for copy in (1, 2))


def reset_groups() -> None:
    """On all ranks, after a failure: later engines get groups that aren't aborted, and hold no stale message."""
    shutdown.reset_abortable_groups()
    get_subgroup.cache_clear()
    _grid.cache_clear()


@cache
def _grid(world: dist.ProcessGroup, device: str, shape: tuple[int, ...]) -> DeviceMesh:
    """From groups of plait's own, since those that torch would make have deadlines of their own."""
    groups = [get_subgroup(world, shape, axis) for axis in range(len(shape))]
    return DeviceMesh.from_group(groups, device, torch.arange(world.size()).view(shape), mesh_dim_names=Place._fields)
