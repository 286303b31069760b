"""The table of logical parameters: what the stock model calls each tensor, and who holds which part of it.

Axes edit the table as they cut the model up. Loading, clipping, the optimizer and export read only the table.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import accumulate, pairwise, product
from math import prod
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from plait.distributed.mesh import Mesh
from plait.models.structure import get_tensor


@dataclass(frozen=True, order=True)
class Region:
    start: tuple[int, ...]
    size: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Region":
        return cls((0,) * len(shape), tuple(shape))

    @classmethod
    def bounding(cls, boxes: Sequence["Region"]) -> "Region":
        start = tuple(map(min, zip(*(box.start for box in boxes), strict=True)))
        stop = tuple(map(max, zip(*(box.stop for box in boxes), strict=True)))
        return cls(start, tuple(high - low for low, high in zip(start, stop, strict=True)))

    @property
    def stop(self) -> tuple[int, ...]:
        return tuple(start + size for start, size in zip(self.start, self.size, strict=True))

    @property
    def index(self) -> tuple[slice, ...]:
        return tuple(slice(start, stop) for start, stop in zip(self.start, self.stop, strict=True))

    @property
    def numel(self) -> int:
        return prod(self.size)

    def along(self, dim: int, start: int, stop: int) -> "Region":
        """This box with `start` to `stop` as its extent in one dimension."""
        return Region(
            (*self.start[:dim], start, *self.start[dim + 1 :]),
            (*self.size[:dim], stop - start, *self.size[dim + 1 :]),
        )

    def shifted(self, dim: int, distance: int) -> "Region":
        return self.along(dim, self.start[dim] + distance, self.stop[dim] + distance)

    def intersect(self, other: "Region") -> "Region":
        start = tuple(map(max, self.start, other.start))
        stop = tuple(map(min, self.stop, other.stop))
        return Region(start, tuple(max(0, high - low) for low, high in zip(start, stop, strict=True)))

    def translate(self, source: "Region", target: "Region") -> "Region":
        """Where this box lands when `source` is moved onto `target`."""
        corners = zip(self.start, source.start, target.start, strict=True)
        return Region(tuple(own - old + new for own, old, new in corners), self.size)


@dataclass(frozen=True)
class Shard:
    """`rank` keeps the region `box` of a logical tensor in the region `local` of its own tensor."""

    rank: int
    region: Region
    local: Region


@dataclass(frozen=True)
class Chunk:
    """A region of a logical tensor. An entry's rectangles cover it, and never overlap."""

    region: Region
    holders: dict[int, Region]
    """Each rank that has a copy, and where in its own tensor."""

    @property
    def owner(self) -> int:
        """The one holder that counts this region in the norm, and hands it out."""
        return min(self.holders)


@dataclass(frozen=True)
class ParamSpec:
    name: str
    """The key in the stock model's `state_dict()`."""
    aliases: tuple[str, ...]
    """The other keys of a tied tensor."""
    shape: tuple[int, ...]
    dtype: torch.dtype
    trains: bool
    saved: bool
    """False for buffers that the model computes and never stores."""
    path: str
    """Where the ranks' own tensors sit in the edited module tree."""
    shards: tuple[Shard, ...]
    is_summed: bool = False
    """Whether copies do different work, so that each gets only one term of their gradient."""

    @cached_property
    def chunks(self) -> list[Chunk]:
        """The holdings, cut wherever one begins or ends inside another."""
        edges = [
            sorted({edge for held in self.shards for edge in (held.region.start[dim], held.region.stop[dim])})
            for dim in range(len(self.shape))
        ]
        cells: dict[Region, dict[int, Region]] = {}
        for held in self.shards:
            spans = [
                pairwise([edge for edge in dim_edges if start <= edge <= stop])
                for dim_edges, start, stop in zip(edges, held.region.start, held.region.stop, strict=True)
            ]
            for span in product(*spans):
                cell = Region(tuple(low for low, _ in span), tuple(high - low for low, high in span))
                cells.setdefault(cell, {})[held.rank] = cell.translate(held.region, held.local)
        return [Chunk(box, cells[box]) for box in sorted(cells)]

    def shards_of(self, rank: int) -> list[Shard]:
        return [held for held in self.shards if held.rank == rank]


ShardingTable = dict[str, ParamSpec]


def whole_entry(names: list[str], tensor: torch.Tensor, path: str, saved: bool, ranks: int) -> ParamSpec:
    """The entry of a tensor that every rank holds whole."""
    box = Region.whole(tensor.shape)
    holdings = tuple(Shard(rank, box, box) for rank in range(ranks))
    return ParamSpec(names[0], tuple(names[1:]), box.size, tensor.dtype, tensor.requires_grad, saved, path, holdings)


def extents(table: ShardingTable, dim: int) -> dict[tuple[str, int], int]:
    """The size of each rank's own tensor in one dimension, by path and rank."""
    sizes: dict[tuple[str, int], int] = {}
    for entry in table.values():
        for held in entry.shards if dim < len(entry.shape) else ():
            sizes[entry.path, held.rank] = max(sizes.get((entry.path, held.rank), 0), held.local.stop[dim])
    return sizes


def by_any_name(table: ShardingTable) -> ShardingTable:
    return {name: entry for entry in table.values() for name in (entry.name, *entry.aliases)}


def to_local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's own numbers of a tensor that FSDP may have sharded, sharing their storage."""
    with torch.no_grad():
        return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def local_shards(table: ShardingTable, rank: int) -> Iterator[tuple[ParamSpec, list[Shard]]]:
    for entry in table.values():
        if held := entry.shards_of(rank):
            yield entry, held


class _Shared(NamedTuple):
    entry: ParamSpec
    own: Region
    """The region of this rank's tensor."""
    ranks: list[int]


def _lie_alike(shared: _Shared) -> bool:
    return (
        len({tuple((held.region, held.local) for held in shared.entry.shards_of(rank)) for rank in shared.ranks}) == 1
    )


class ReplicaSync:
    def __init__(self, root: nn.Module, table: ShardingTable, mesh: Mesh) -> None:
        self._root, self._mesh = root, mesh
        trained = [entry for entry in table.values() if entry.trains]
        self._dtype = trained[0].dtype if trained else None
        self._summed = [
            shared
            for entry in trained
            for shared in self._shared(entry, ("pipeline", "tensor") if entry.is_summed else ("pipeline",))
        ]
        # Copies that get the same sum and lie in the same places, as tied ones on two stages do, round alike.
        self._aligned = [
            shared
            for entry in trained
            for shared in self._shared(entry, ("tensor",))
            if not (entry.is_summed and _lie_alike(shared))
        ]

    def reduce_grads(self) -> None:
        """Sum the gradients of copies that did different work. Every holder adds the terms in the same order."""
        if self._mesh.size > self._mesh.data_size:
            gradients = [self._gradient(shared.entry)[shared.own.index] for shared in self._summed]
            for gradient, terms in zip(gradients, self._exchange(self._summed, gradients, list), strict=True):
                gradient.copy_(reduce(torch.add, terms))

    def broadcast_params(self) -> None:
        """Give all tensor ranks the first one's values. Kernels round by a number's place, and their places differ."""
        if self._mesh.shape.tensor > 1:
            values = [to_local(get_tensor(self._root, shared.entry.path))[shared.own.index] for shared in self._aligned]
            # Offload's masters are pinned, so their upload could still be reading them when the host next writes.
            sent = [value if value.device == self._mesh.device else value.clone() for value in values]
            firsts = self._exchange(self._aligned, sent, lambda ranks: ranks[:1])
            for value, (first,) in zip(values, firsts, strict=True):
                value.copy_(first)

    def _shared(self, entry: ParamSpec, axes: tuple[str, ...]) -> list[_Shared]:
        """This rank's regions that others along `axes` hold too, in shards that may be cut elsewhere."""
        found, me = [], self._mesh.rank
        ignored = dict.fromkeys(axes, 0) | ({"shard": 0} if entry.shape else {})  # every shard has a scalar
        here = self._mesh.coordinate._replace(**ignored)
        for holders in (rectangle.holders for rectangle in entry.chunks if me in rectangle.holders):
            ranks = [rank for rank in sorted(holders) if self._mesh.coordinate_of(rank)._replace(**ignored) == here]
            found += [_Shared(entry, holders[me], ranks)] * (len(ranks) > 1)
        return found

    def _exchange(
        self, regions: list[_Shared], own: list[torch.Tensor], senders: Callable[[list[int]], list[int]]
    ) -> list[list[torch.Tensor]]:
        """For each region, what its senders have there."""
        me = self._mesh.rank
        letters: list[list[torch.Tensor]] = [[] for _ in range(self._mesh.size)]
        sizes = [0] * self._mesh.size
        for shared, tensor in zip(regions, own, strict=True):
            sending = senders(shared.ranks)
            for other in set(shared.ranks) - {me}:
                letters[other] += [tensor.flatten().to(self._mesh.device, non_blocking=True)] if me in sending else []
                sizes[other] += tensor.numel() if other in sending else 0
        nothing = torch.empty(0, dtype=self._dtype, device=self._mesh.device)
        outgoing = torch.cat([nothing, *(part for letter in letters for part in letter)])
        incoming = nothing.new_empty(sum(sizes))
        dist.all_to_all_single(incoming, outgoing, sizes, [sum(map(len, letter)) for letter in letters])
        copies = {
            device: incoming.to(device) for device in {tensor.device for tensor in own}
        }  # offload's are the host's
        starts = [0, *accumulate(sizes)]

        def next_from(rank: int, like: torch.Tensor) -> torch.Tensor:
            starts[rank] += like.numel()
            return copies[like.device][starts[rank] - like.numel() : starts[rank]].view(like.shape)

        return [
            [tensor if rank == me else next_from(rank, tensor) for rank in senders(shared.ranks)]
            for shared, tensor in zip(regions, own, strict=True)
        ]

    def _gradient(self, entry: ParamSpec) -> torch.Tensor:
        parameter = get_tensor(self._root, entry.path)
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        return to_local(parameter.grad)
