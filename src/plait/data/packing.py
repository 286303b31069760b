"""Which rows go into which micro-batch, and into which of its lanes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from typing import Any, Protocol, TypeVar

import numpy as np
import torch

from plait.data.batch import NO_TARGET, BaseBatch, Batch, InputLimits, Segment
from plait.kernels.uploads import Indices, upload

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


@dataclass(frozen=True)
class MicroBatch:
    inputs: dict[str, torch.Tensor]
    """The model's arguments, each `[lanes, length]`."""
    segment_lengths: list[list[int]]
    """The lengths of each lane's rows. Filler makes rows of its own."""
    indices: list[int]
    """The batch's rows that are here; none in a micro-batch that only keeps a rank in step."""
    width: int
    tokens: Indices
    """Where the real tokens are, in the flattened lanes."""
    row_sizes: list[tuple[int, int]]
    """How many of those, and how many of the targets, belong to each row in turn."""
    token_places: torch.Tensor
    """Where the real tokens are in the flattened `[len(indices), width]`."""
    predictors: Indices
    """Where the tokens before targets are, in the flattened lanes."""
    targets: torch.Tensor
    target_places: torch.Tensor


def collate(batch: Batch, bundle: SampleGroup, packing: Packing, device: torch.device) -> MicroBatch:
    lanes = packing.lanes(bundle)
    length = packing.length(lanes)
    slots = {index: slot for slot, index in enumerate(bundle.indices)}
    # In packed lanes filler is cut into short rows, which no position table is too short for.
    longest_filler = max(2, bundle.longest) if packing.packs_rows else length

    segment_lengths = []
    tokens, sources, places, is_first = [], [], [], []
    for number, lane in enumerate(lanes):
        lengths = [len(row) for row in lane]
        whole, rest = divmod(length - sum(lengths), longest_filler)
        segment_lengths.append(lengths + [longest_filler] * whole + [rest] * (rest > 0))
        tokens.append(number * length + np.arange(sum(lengths)))
        for row in lane:
            sources.append(row.index * batch.width + row.columns)
            places.append(slots[row.index] * batch.width + row.columns)
            is_first.append(np.arange(len(row)) == 0)
    token, source, place, first = (
        np.concatenate([np.zeros(0, int), *parts]) for parts in (tokens, sources, places, is_first)
    )

    def in_lanes(values: np.ndarray) -> np.ndarray:
        flat = np.zeros(len(lanes) * length, dtype=np.int64)
        flat[token] = values.reshape(-1)[source]
        return flat.reshape(len(lanes), length)

    inputs = {"input_ids": in_lanes(batch.input_ids)}
    inputs |= {
        key: in_lanes(batch.per_token[key]) for key in ("position_ids", "token_type_ids") if key in batch.per_token
    }
    if packing.packs_rows:
        inputs["position_ids"] = np.stack(
            [np.concatenate([np.arange(n) for n in lengths]) for lengths in segment_lengths]
        )
    else:
        inputs["attention_mask"] = (np.arange(length) < np.array([lengths[:1] for lengths in segment_lengths])).astype(
            np.int64
        )

    labels = batch.labels.reshape(-1)[source]
    is_target = (labels != NO_TARGET) & (first == 0)

    predictor = token[is_target] - 1
    return MicroBatch(
        inputs={key: upload(value, device) for key, value in inputs.items()},
        segment_lengths=segment_lengths,
        indices=list(bundle.indices),
        width=batch.width,
        tokens=Indices(upload(token, device), token),
        row_sizes=[(len(row), row.targets) for lane in lanes for row in lane],
        token_places=upload(place, device),
        predictors=Indices(upload(predictor, device), predictor),
        targets=upload(labels[is_target], device),
        target_places=upload(place[is_target], device),
    )


@dataclass(frozen=True)
class LocalBatch:
    """One data rank's part of a batch."""

    batch: BaseBatch
    count: int
    """How many micro-batches it makes."""
    tokens: int
    targets: int
    micro_batch: Callable[..., Any]
    """Makes one from its index and a device. Those beyond `count` are dummies."""
    lacks_inputs: bool = False
    """Whether this rank can make dummies only if `micro_batch` is also given another rank's `example`."""
    example: Callable[[], Any] = lambda: None


class MicroBatcher(Protocol):
    def share(self, given: Mapping[str, Any], ranks: int, rank: int, has_function: bool) -> LocalBatch:
        """A user's function must get each row and group in one piece."""


@dataclass(frozen=True)
class TokenMicroBatcher:
    packing: Packing
    limits: InputLimits

    def share(self, given: Mapping[str, Any], ranks: int, rank: int, has_function: bool) -> LocalBatch:
        batch = Batch(given, self.limits)
        packing = self.packing.suited_to(batch)
        bundles = packing.fill(packing.shares(batch, ranks, whole_rows=has_function)[rank])
        rows = [row for bundle in bundles for row in bundle.rows]

        def micro_batch(number: int, device: torch.device) -> MicroBatch:
            return collate(batch, bundles[number] if number < len(bundles) else SampleGroup(), packing, device)

        return LocalBatch(batch, len(bundles), sum(map(len, rows)), sum(row.targets for row in rows), micro_batch)
