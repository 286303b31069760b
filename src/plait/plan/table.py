"""The table of logical parameters: what the stock model calls each tensor, and who holds which part of it.

Axes edit the table as they cut the model up. Loading, clipping, the optimizer and export read only the table.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, product

import torch
from torch.distributed.tensor import DTensor

from plait.plan.box import Region


@dataclass(frozen=True)
class Shard:
    """`rank` keeps the region `box` of a logical tensor in the region `local` of its own tensor."""

    rank: int
    box: Region
    local: Region


@dataclass(frozen=True)
class Chunk:
    """A region of a logical tensor. An entry's rectangles cover it, and never overlap."""

    box: Region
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
    holdings: tuple[Shard, ...]
    is_summed: bool = False
    """Whether copies do different work, so that each gets only one term of their gradient."""

    @cached_property
    def chunks(self) -> list[Chunk]:
        """The holdings, cut wherever one begins or ends inside another."""
        edges = [
            sorted({edge for held in self.holdings for edge in (held.box.start[dim], held.box.stop[dim])})
            for dim in range(len(self.shape))
        ]
        cells: dict[Region, dict[int, Region]] = {}
        for held in self.holdings:
            spans = [
                pairwise([edge for edge in dim_edges if start <= edge <= stop])
                for dim_edges, start, stop in zip(edges, held.box.start, held.box.stop, strict=True)
            ]
            for span in product(*spans):
                cell = Region(tuple(low for low, _ in span), tuple(high - low for low, high in span))
                cells.setdefault(cell, {})[held.rank] = cell.carried(held.box, held.local)
        return [Chunk(box, cells[box]) for box in sorted(cells)]

    def shards_of(self, rank: int) -> list[Shard]:
        return [held for held in self.holdings if held.rank == rank]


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
        for held in entry.holdings if dim < len(entry.shape) else ():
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
