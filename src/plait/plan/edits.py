"""The edits that a plan can make to one module, and the arithmetic of sharding a dimension over ranks."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from math import gcd

from torch import nn

from plait.errors import Refusal


@dataclass(frozen=True)
class Split:
    """Shards one dimension of a tensor. It is given in counts and not in sizes, so it fits the tiny model too.

    The dimension consists of parts, such as gate and up, and each part of equal units, such as heads. A rank gets
    consecutive units from each part.
    """

    tensor: str
    dim: int
    parts: int = 1
    interleaved: bool = False
    heads: tuple[int, ...] = ()
    """The units in each part. Without them, a unit is one number, or one of each part if those are interleaved."""
    queries: int = 0
    """The number of query heads. Of a part with fewer heads, a rank gets those that its queries attend to."""
    groups: int = 0
    """If set, a rank gets whole groups of heads, or heads of only one group, so that it never repeats a shared head."""
    widths: tuple[int, ...] = ()
    """The size of a head in each part, where those differ."""
    part_names: tuple[str, ...] = ()
    """The parts of a mixer's dimension, such as x, B and C. By them the tiny model's mixer gives its own sizes."""

    def __str__(self) -> str:
        words = [self.tensor, f"dim={self.dim}"]
        if self.heads:
            words.append(f"heads={self.heads if self.heads[1:] else self.heads[0]}")
            if self.queries != max(self.heads):
                words.append(f"queries={self.queries}")
            if self.widths:
                words.append(f"parts={'|'.join(self.part_names)}")
        else:
            if self.parts > 1:
                words.append(f"parts={self.parts}")
            if self.interleaved:
                words.append("interleaved")
        return f"split({', '.join(words)})"

    def partition(self, size: int, ranks: int) -> "Partition":
        if self.widths:
            partition = Partition(self.heads, self.queries, self.widths, ranks, self.groups)
            if partition.size != size:
                raise Refusal(f"dimension {self.dim} has {size} numbers, but its parts have {partition.size}")
            return partition
        pieces = sum(self.heads) or self.parts
        if size % pieces:
            raise Refusal(f"dimension {self.dim} has {size} numbers, which don't make {pieces} equal pieces")
        counts = self.heads or (size // self.parts,) * (1 if self.interleaved else self.parts)
        return Partition(counts, self.queries or counts[0], (size // sum(counts),) * len(counts), ranks, self.groups)


@dataclass(frozen=True)
class Partition:
    """A split applied to a dimension of known size, over a known number of ranks."""

    counts: tuple[int, ...]
    """The units in each part."""
    queries: int
    """The units that are shared out evenly: query heads, or else all units of one part."""
    widths: tuple[int, ...]
    """The size of one unit in each part."""
    ranks: int
    groups: int = 0
    """The groups of queries whose bounds a rank's share respects, if there are any."""

    @property
    def size(self) -> int:
        return sum(count * width for count, width in zip(self.counts, self.widths, strict=True))

    @property
    def has_padding_ranks(self) -> bool:
        """Ranks beyond the last unit hold a copy of it, whose output counts as zero. No model runs without heads."""
        return self.ranks > self.queries

    def is_padding_rank(self, rank: int) -> bool:
        return rank >= self.queries

    def queries_of(self, rank: int) -> range:
        if self.has_padding_ranks:
            return range(min(rank, self.queries - 1), min(rank + 1, self.queries))
        if not self.groups:
            return _share(range(self.queries), rank, self.ranks)
        per_group = self.queries // self.groups
        if self.groups >= self.ranks:
            own = _share(range(self.groups), rank, self.ranks)
            return range(own.start * per_group, own.stop * per_group)
        teams = [_share(range(self.ranks), group, self.groups) for group in range(self.groups)]
        group, team = next((group, team) for group, team in enumerate(teams) if rank in team)
        return _share(range(group * per_group, (group + 1) * per_group), team.index(rank), len(team))

    def groups_of(self, rank: int) -> range:
        own, per_group = self.queries_of(rank), self.queries // self.groups
        return range(own[0] // per_group, own[-1] // per_group + 1)

    def spans(self, rank: int) -> list[range]:
        """Return the ranges of the dimension that a rank holds, in the order in which it holds them."""
        own, spans, offset = self.queries_of(rank), [], 0
        for count, width in zip(self.counts, self.widths, strict=True):
            sharing = self.queries // count
            spans.append(range(offset + own[0] // sharing * width, offset + (own[-1] // sharing + 1) * width))
            offset += count * width
        return spans

    def repeats(self, rank: int, count: int) -> list[int]:
        """Return how often a rank repeats each of its heads of a part, so that each copy serves equally many queries.

        transformers knows only equal groups, and 9 query heads over 2 ranks use their 3 KV heads as 3+1 and 2+3.
        """
        if count == self.queries:
            return [1] * len(self.queries_of(rank))
        used = [query // (self.queries // count) for query in self.queries_of(rank)]
        served = [used.count(head) for head in range(used[0], used[-1] + 1)]
        return [number // gcd(*served) for number in served]

    @property
    def is_uneven(self) -> bool:
        """Whether any rank has to repeat a KV head."""
        return any(max(self.repeats(rank, count)) > 1 for rank in range(self.ranks) for count in set(self.counts))


def _share(units: range, index: int, count: int) -> range:
    """Return one of `count` consecutive shares, which differ by at most one unit."""
    return units[len(units) * index // count : len(units) * (index + 1) // count]


Factory = Callable[[nn.Module], nn.Module]


@dataclass(frozen=True)
class Replace:
    factory: Factory

    def __str__(self) -> str:
        return f"replace({getattr(self.factory, '__name__', type(self.factory).__name__)})"


@dataclass(frozen=True)
class Whole:
    def __str__(self) -> str:
        return "whole"


@dataclass(frozen=True)
class Sync:
    """An all-reduce over the tensor-parallel ranks: of a value in forward, or of its gradient in backward."""

    what: str
    """`input`, `output`, `statistics` or a parameter's name."""
    direction: str

    @property
    def is_of_parameter(self) -> bool:
        return self.what not in ("input", "output", "statistics")

    def __str__(self) -> str:
        return f"sync({self.what}, {self.direction})"


COPY_TO_TP, REDUCE_FROM_TP = Sync("input", "backward"), Sync("output", "forward")
"""Megatron's f and g. Between them lies a TP region, in which each rank computes one term of a sum."""
SYNC_STATISTICS = Sync("statistics", "both")


@dataclass(frozen=True)
class Fuse:
    members: tuple[str, ...]

    def __str__(self) -> str:
        return f"fuse({', '.join(self.members)})"


@dataclass(frozen=True)
class Recompute:
    on: bool = True

    def __str__(self) -> str:
        return "recompute" if self.on else "recompute(False)"


@dataclass(frozen=True)
class SplitPoint:
    def __str__(self) -> str:
        return "cut"


Edit = Replace | Whole | Split | Sync | Fuse | Recompute | SplitPoint
"""The kinds of edit, in the order in which they are applied."""
Edits = Sequence[tuple[str, Edit]]
"""Edits, each with the name that its module has in the Hugging Face model."""


def conflict_key(edit: Edit) -> Hashable:
    """Return what an edit decides. Two edits of one module with the same key conflict, unless they are equal."""
    match edit:
        case Split():
            return Split, edit.tensor
        case Sync() | Fuse():
            return edit
    return type(edit).__name__


@dataclass(frozen=True)
class TPRegion:
    """Built-in splits and syncs that are only right together, such as those of one attention module."""

    scope: tuple[str, ...]
    """The modules that it is about, with all that is inside them."""
    edits: tuple[tuple[str, Edit], ...]
