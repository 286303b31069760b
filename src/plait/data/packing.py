"""Which rows go into which micro-batch, and into which of its lanes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from typing import TypeVar

from plait.data.batch import Batch, Segment

T = TypeVar("T")

_SWAP_UP_TO = 16
"""Items a hand. With more, dealing alone comes out even."""


class PackingMode(Enum):
    """How closely a model lets rows share a forward pass, the fastest way first."""

    PACKED = "packed end to end"
    SHORT_PACKED = "packed into lanes as long as the longest row"
    PADDED = "one to a lane, padded"
    ALONE = "one to a forward pass"


@dataclass(frozen=True)
class SampleGroup:
    """Rows that reach one call of the loss: the batch's rows `indices`, whose tokens are `rows`."""

    indices: tuple[int, ...] = ()
    rows: tuple[Segment, ...] = ()

    def __add__(self, other: "SampleGroup") -> "SampleGroup":
        both = SampleGroup(self.indices + other.indices, self.rows + other.rows)
        # A GPU's micro-batch has hundreds of rows, and would wait while they are counted again for each new one.
        vars(both).update(longest=max(self.longest, other.longest), tokens=self.tokens + other.tokens)
        return both

    @cached_property
    def longest(self) -> int:
        return max(map(len, self.rows), default=0)

    @cached_property
    def tokens(self) -> int:
        return sum(map(len, self.rows))


@dataclass(frozen=True)
class Packing:
    arrangement: PackingMode
    budget: int
    """Most tokens in a micro-batch, filler included. A bundle that is larger goes alone."""
    alone_beyond: int | None = None
    """A row longer than this changes its neighbours' numbers, so it gets none."""
    target_cost: float = 0.0
    """The work that the head does for a target, in units of the work that the body does for a token."""
    batch_multiple: int = 1
    length_multiple: int = 1

    def suited_to(self, batch: Batch) -> "Packing":
        if self.arrangement is PackingMode.ALONE or batch.has_plain_positions:
            return self
        return replace(self, arrangement=PackingMode.PADDED)

    @property
    def packs_rows(self) -> bool:
        return self.arrangement in (PackingMode.PACKED, PackingMode.SHORT_PACKED)

    def shares(self, batch: Batch, count: int, whole_rows: bool = True) -> list[list[SampleGroup]]:
        """The batch, dealt into `count` shares of about equal work.

        Without `whole_rows`, groups come apart, and so do rows that a collator has packed.
        """
        if whole_rows:
            rows: dict[int, list[Segment]] = {}
            for row in batch.rows:
                rows.setdefault(row.index, []).append(row)
            bundles = [
                SampleGroup(tuple(group), tuple(row for index in group for row in rows.get(index, ())))
                for group in batch.groups
            ]
        else:
            bundles = [SampleGroup((row.index,), (row,)) for row in batch.rows]
        return balance(bundles, count, lambda one: sum(len(row) + self.target_cost * row.targets for row in one.rows))

    def fill(self, share: list[SampleGroup]) -> list[SampleGroup]:
        """One bundle for each micro-batch. The longest rows go first, each into the first that has room."""
        filled: list[SampleGroup] = []
        for bundle in sorted(share, key=lambda bundle: -bundle.longest):
            place = next((place for place, held in enumerate(filled) if self._has_room(held, bundle)), None)
            if place is None:
                filled.append(bundle)
            else:
                filled[place] += bundle
        return filled

    def lanes(self, bundle: SampleGroup) -> list[list[Segment]]:
        lanes: list[list[Segment]] = []
        if self.arrangement is PackingMode.PACKED:
            lanes = balance(bundle.rows, self.batch_multiple, len)
        elif self.arrangement is PackingMode.SHORT_PACKED:
            for row in sorted(bundle.rows, key=len, reverse=True):
                lane = next((lane for lane in lanes if sum(map(len, lane)) + len(row) <= bundle.longest), None)
                if lane is None:
                    lanes.append([row])
                else:
                    lane.append(row)
        else:
            lanes = [[row] for row in bundle.rows]
        return lanes + [[] for _ in range(round_up(max(1, len(lanes)), self.batch_multiple) - len(lanes))]

    def length(self, lanes: list[list[Segment]]) -> int:
        # Some models take a single token for a step of decoding.
        return round_up(max(2, *(sum(map(len, lane)) for lane in lanes)), self.length_multiple)

    def _has_room(self, held: SampleGroup, more: SampleGroup) -> bool:
        tokens = held.tokens + more.tokens
        has_idle_lanes = self.batch_multiple > 1 and self._footprint(held + more) == self._footprint(held)
        if self.arrangement is PackingMode.ALONE or (tokens > self.budget and not has_idle_lanes):
            return False
        if self.alone_beyond is not None and max(held.longest, more.longest) > self.alone_beyond:
            return False
        if self.arrangement is PackingMode.PACKED and self.batch_multiple == 1:
            return round_up(max(2, tokens), self.length_multiple) <= self.budget
        # Rows of very different lengths are better off apart than padded. Packed lanes even out as they fill.
        lanes = self.lanes(held + more)
        padded = sum(map(bool, lanes)) * self.length(lanes) if self.arrangement is not PackingMode.PACKED else 0
        is_tight = padded <= max(1.25 * tokens, tokens + 64)
        return has_idle_lanes or (is_tight and self._footprint(held + more) <= self.budget)

    def _footprint(self, bundle: SampleGroup) -> int:
        lanes = self.lanes(bundle)
        return len(lanes) * self.length(lanes)


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def balance(items: Sequence[T], count: int, cost: Callable[[T], float]) -> list[list[T]]:
    """The dearest item first, each to the hand that has least so far; then swaps that relieve the fullest."""
    hands: list[list[tuple[float, T]]] = [[] for _ in range(count)]
    loads = [0.0] * count
    for card in sorted(((cost(item), item) for item in items), key=lambda card: -card[0]):
        lightest = loads.index(min(loads))
        hands[lightest].append(card)
        loads[lightest] += card[0]
    for _ in range(count if len(items) <= _SWAP_UP_TO * count else 0):
        fullest, lightest = loads.index(max(loads)), loads.index(min(loads))
        moved = _swap(hands[fullest], hands[lightest], loads[fullest] - loads[lightest])
        loads[fullest] -= moved
        loads[lightest] += moved
    return [[item for _, item in hand] for hand in hands]


def _swap(full: list[tuple[float, T]], light: list[tuple[float, T]], gap: float) -> float:
    """Exchange the two items that come nearest to closing `gap`, and return the load that this moves."""
    pairs = [(full[one][0] - light[other][0], one, other) for one in range(len(full)) for other in range(len(light))]
    moved, one, other = min(pairs, key=lambda pair: abs(gap - 2 * pair[0]), default=(0.0, 0, 0))
    if not 0 < moved < gap:
        return 0.0
    full[one], light[other] = light[other], full[one]
    return moved
