"""The ranks of a job, arranged along named axes.

`axes_of` has one row for each axis. All else is derived from those rows: which ranks share the batch, which ranks FSDP
shards and reduces over, and which ranks report a loss.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import gcd, prod
from typing import Literal, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from plait.config.layout import Layout
from plait.distributed import shutdown
from plait.distributed.comm import DistGroup, Group, get_subgroup
from plait.distributed.job import Job

T = TypeVar("T")

EXPERT_AXES = ("expert", "context_expert")
CONTEXT_AXES = ("context", "context_expert")
"""Expert ranks are taken from the context ranks as far as the sizes allow, and those lie on an axis of their own."""


@dataclass(frozen=True)
class Axis:
    """One dimension of the mesh, and what it means for the ranks along it."""

    name: str
    size: int
    splits_batch: bool = False
    """Whether they get different samples."""
    fsdp: Literal["replicate", "shard"] | None = None
    """How FSDP places parameters along it. It sums gradients over both kinds."""
    loss: Literal["each", "first", "last"] = "each"
    """Who reports the loss: each rank its own term, the first what all have computed, or the last what only it has."""


def axes_of(layout: Layout) -> tuple[Axis, ...]:
    """Return a layout's axes, outermost first. Tensor-parallel ranks communicate most, so they are neighbours."""
    # Expert-parallel ranks are data-parallel or context-parallel ones for all but the experts.
    both, is_sharded = gcd(layout.expert, layout.context), layout.zero != 0
    others = layout.data_ranks // (layout.expert // both)
    replicas = layout.replicas if is_sharded else others
    fsdp: Literal["replicate", "shard"] = "shard" if is_sharded else "replicate"
    return (
        Axis("pipeline", layout.pipeline, loss="last"),
        Axis("dp_replicate", replicas, splits_batch=True, fsdp="replicate"),
        Axis("dp_shard", others // replicas, splits_batch=True, fsdp="shard"),
        Axis("expert", layout.expert // both, splits_batch=True, fsdp=fsdp),
        Axis("context", layout.context // both, fsdp=fsdp, loss="first"),
        Axis("context_expert", both, fsdp=fsdp, loss="first"),
        Axis("tensor", layout.tensor, loss="first"),
    )


class FSDPAxes(NamedTuple):
    """The axes of one FSDP unit's mesh. With both kinds it is hybrid sharding (HSDP)."""

    replicate: tuple[str, ...]
    shard: tuple[str, ...]

    @property
    def reduced(self) -> tuple[str, ...]:
        return self.replicate + self.shard


class ByAxis(dict[str, int]):
    """A number for each axis, which reads as `numbers["tensor"]` or `numbers.tensor`. It is never modified."""

    def __getattr__(self, axis: str) -> int:
        if axis not in self:
            raise AttributeError(axis)
        return self[axis]

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def replace(self, **numbers: int) -> "ByAxis":
        return ByAxis(self, **numbers)


class MeshShape(ByAxis):
    """Each axis's size, outermost first, and the arithmetic between ranks and coordinates."""

    def size_of(self, axes: Iterable[str]) -> int:
        return prod(self[axis] for axis in axes)

    def coordinate_of(self, rank: int) -> ByAxis:
        indices = []
        for size in reversed(self.values()):
            rank, index = divmod(rank, size)
            indices.append(index)
        return ByAxis(zip(self, reversed(indices), strict=True))

    def index_of(self, coordinate: Mapping[str, int], axes: Iterable[str]) -> int:
        """Return the index along `axes`, flattened into one. An axis that `coordinate` lacks counts as 0."""
        index = 0
        for axis in self.ordered(axes):
            index = index * self[axis] + coordinate.get(axis, 0)
        return index

    def rank_of(self, coordinate: Mapping[str, int]) -> int:
        """Return the first rank at a coordinate, which may leave axes out."""
        return self.index_of(coordinate, self)

    def coordinates(self, axes: Iterable[str]) -> Iterator[ByAxis]:
        """Yield every coordinate on `axes` alone, in the order of ranks."""
        names = self.ordered(axes)
        for indices in product(*(range(self[axis]) for axis in names)):
            yield ByAxis(zip(names, indices, strict=True))

    def ordered(self, axes: Iterable[str]) -> tuple[str, ...]:
        """Return `axes` in the mesh's order, without those of size 1."""
        wanted = {axis for axis in axes if self[axis] > 1}
        return tuple(axis for axis in self if axis in wanted)


class Mesh:
    """One rank's view of the axes. Only `of` and the methods that return groups need a process group."""

    def __init__(self, axes: Sequence[Axis], rank: int, device: torch.device) -> None:
        self.axes, self.rank, self.device = tuple(axes), rank, device
        self.shape = MeshShape((axis.name, axis.size) for axis in axes)
        self.size = self.shape.size_of(self.shape)
        self.coordinate = self.shape.coordinate_of(rank)
        self.batch_axes = tuple(axis.name for axis in axes if axis.splits_batch)
        self.loss_axes = tuple(axis.name for axis in axes if axis.loss == "first")
        """The axes along which ranks compute one loss together."""
        self.data_size = self.shape.size_of(self.batch_axes)
        self.data_rank = self.data_rank_of(rank)
        self.fsdp_axes = FSDPAxes(
            replicate=tuple(axis.name for axis in axes if axis.fsdp == "replicate"),
            shard=tuple(axis.name for axis in axes if axis.fsdp == "shard"),
        )
        self._groups: dict[tuple[str, ...], Group] = {(): Group()}

    @classmethod
    def of(cls, job: Job, layout: Layout) -> "Mesh":
        """Make the mesh and each axis's process group. All ranks must call it together."""
        mesh = cls(axes_of(layout), job.rank, job.device)
        for axes in (*((axis,) for axis in mesh.shape), EXPERT_AXES, CONTEXT_AXES, mesh.loss_axes):
            mesh.group(*axes)
        return mesh

    def coordinate_of(self, rank: int) -> ByAxis:
        return self.shape.coordinate_of(rank)

    def data_rank_of(self, rank: int) -> int:
        """Return which share of the batch `rank` gets."""
        return self.shape.index_of(self.coordinate_of(rank), self.batch_axes)

    def is_last_stage(self, rank: int) -> bool:
        """Whether `rank` computes a loss."""
        at = self.coordinate_of(rank)
        return all(at[axis.name] == axis.size - 1 for axis in self.axes if axis.loss == "last")

    def is_loss_rank(self, rank: int) -> bool:
        """Whether `rank` reports the loss and the scores that it computes, which other ranks may have too."""
        at = self.coordinate_of(rank)
        return self.is_last_stage(rank) and not any(at[axis] for axis in self.loss_axes)

    @cached_property
    def loss_ranks(self) -> tuple[int, ...]:
        return tuple(filter(self.is_loss_rank, range(self.size)))

    def from_loss_ranks(self, by_rank: Sequence[T]) -> list[T]:
        return [by_rank[rank] for rank in self.loss_ranks]

    def group(self, *axes: str) -> Group:
        """Return the ranks that differ from this one on `axes` alone.

        The first request for several axes at once makes a process group, so all ranks must make it together.
        """
        if (key := self.shape.ordered(axes)) not in self._groups:
            self._groups[key] = DistGroup(self._process_group(key))
        return self._groups[key]

    def p2p_groups(self) -> tuple[dist.ProcessGroup, ...]:
        """Return a pipeline group for each direction. In one NCCL group, two sends that cross would deadlock."""
        return tuple(self._process_group(["pipeline"], copy) for copy in (1, 2))

    def device_mesh(self, axes: FSDPAxes) -> DeviceMesh:
        """Return the mesh to give `fully_shard`. All ranks must call it together.

        It is made of plait's own groups, since those that torch would make have other timeouts.
        """
        replicate, shard = self.shape.ordered(axes.replicate), self.shape.ordered(axes.shard)
        if not replicate:
            return DeviceMesh.from_group(self._process_group(shard), self.device.type, mesh_dim_names=("shard",))
        ranks = [
            [self.shape.rank_of(self.coordinate | outer | inner) for inner in self.shape.coordinates(shard)]
            for outer in self.shape.coordinates(replicate)
        ]
        groups = [self._process_group(replicate), self._process_group(shard)]
        return DeviceMesh.from_group(groups, self.device.type, ranks, mesh_dim_names=("replicate", "shard"))

    def _process_group(self, axes: Sequence[str], copy: int = 0) -> dist.ProcessGroup:
        dims = tuple(dim for dim, axis in enumerate(self.shape) if axis in axes)
        return get_subgroup(dist.group.WORLD, tuple(self.shape.values()), dims, copy)


def reset_groups() -> None:
    """After a failure, on all ranks: give later engines groups that aren't aborted and hold no stale message."""
    shutdown.reset_abortable_groups()
    get_subgroup.cache_clear()
