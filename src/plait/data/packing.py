"""Sequence packing: from a batch to each data rank's micro-batches.

A micro-batch is a `[batch, length]` tensor of tokens. Each of its sequences holds one or more of the batch's rows.
Of the rows that share a prefix only the first has it, and the others go on from there with their own tokens.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property, partial
from heapq import heapreplace
from itertools import accumulate, chain
from math import inf
from operator import attrgetter
from typing import Any, Protocol, TypeVar

import numpy as np
import torch

from plait import fast_paths
from plait.data.batch import NO_TARGET, BaseBatch, Batch, InputLimits, Prefix, Segment
from plait.data.images.rows import RowImages
from plait.data.lockstep import Item, plan_lockstep
from plait.data.prefixes import why_rows_cannot_share, with_prefixes
from plait.fast_paths import FastPath
from plait.kernels.uploads import Indices, upload
from plait.models.vision import TOKEN_TYPES

T = TypeVar("T")

_PASSED_ON = ("position_ids", *TOKEN_TYPES)
MAX_HIDDEN_PADDING = 8
"""Heads get hidden states that are padded to the batch's width. Those may be this many times a micro-batch's tokens."""
_SWAP_UP_TO = 16
"""Items in a bin. With more, the greedy pass alone comes out even."""
_GAIN_WORTH_A_CUT = 0.01


class PackingMode(Enum):
    """How closely a model lets rows share a forward pass, the fastest way first."""

    PACKED = "packed end to end"
    SHORT_PACKED = "packed into sequences as long as the longest row"
    PADDED = "one to a sequence, padded"
    ALONE = "one to a forward pass"


@dataclass(frozen=True)
class SampleGroup:
    """Rows that reach one call of the loss: the batch's rows `indices`, whose tokens are `rows`."""

    indices: tuple[int, ...] = ()
    rows: tuple[Segment, ...] = ()
    prefixes: frozenset[Prefix] = frozenset()
    """Those of its rows."""

    @classmethod
    def of(cls, indices: Sequence[int], rows: Sequence[Segment]) -> "SampleGroup":
        return cls(tuple(indices), tuple(rows), frozenset([row.prefix for row in rows if row.prefix]))

    def __add__(self, other: "SampleGroup") -> "SampleGroup":
        both = SampleGroup(self.indices + other.indices, self.rows + other.rows, self.prefixes | other.prefixes)
        # A GPU's micro-batch has hundreds of rows, and would wait while they are counted again for each new one.
        vars(both).update(longest=max(self.longest, other.longest), tokens=self.tokens_with(other))
        return both

    def tokens_with(self, other: "SampleGroup") -> int:
        tokens = self.tokens + other.tokens
        return tokens - sum(prefix.length for prefix in self.prefixes & other.prefixes) if self.prefixes else tokens

    @cached_property
    def longest(self) -> int:
        return max(map(len, self.rows), default=0)

    @cached_property
    def tokens(self) -> int:
        """Those that are computed."""
        return sum(map(len, self.rows)) - (sum(_skipped(self.rows)) if self.prefixes else 0)


def _skipped(rows: Sequence[Segment]) -> list[int]:
    """Return how many of each row's first tokens an earlier one of these rows has computed."""
    firsts = {row.prefix: row for row in reversed(rows)}
    return [row.prefix.length if row.prefix and firsts[row.prefix] is not row else 0 for row in rows]


@dataclass(frozen=True)
class RowCost:
    """The work on a row, by default in units of what the blocks' linear layers do for a token."""

    target: float = 0.0
    """The head's work on a target."""
    attention: tuple[tuple[float, float], ...] = ()
    """For each size of window, which may be infinite, its layers' work on a shorter row over the length's square."""
    image_token: float = 0.0
    """The tower's work on what becomes one image token."""
    token: float = 1.0

    def of_row(self, tokens: int, targets: int) -> float:
        cost = self.token * tokens + self.target * targets
        for window, per_pair in self.attention:
            cost += per_pair * (tokens**2 if tokens <= window else window * (2 * tokens - window))
        return cost

    def __call__(self, group: SampleGroup) -> float:
        cost = sum(self.of_row(len(row), row.targets) for row in group.rows)
        if group.prefixes:
            cost -= sum(self.of_row(length, 0) for length in _skipped(group.rows))
        if not self.image_token:
            return cost
        # The tower runs once for rows that have the same object, as the sides of a pair do.
        return cost + self.image_token * sum({id(row.images): row.image_tokens for row in group.rows}.values())


@dataclass(frozen=True)
class Packing:
    arrangement: PackingMode
    budget: int
    """Most tokens in a micro-batch, padding included. A group that is larger goes alone."""
    max_packed_length: int | None = None
    """A row longer than this changes its neighbours' numbers, so it gets none."""
    batch_multiple: int = 1
    cost: RowCost = RowCost()
    in_lockstep: bool = False
    """Whether the data ranks wait for each other in every micro-batch, and not only at the end of the step."""
    is_pipelined: bool = False
    least_row_tokens: int = 0
    """Each of the batch's rows takes this much of the budget, however short it is."""

    def for_batch(self, batch: Batch) -> "Packing":
        if self.arrangement is PackingMode.ALONE or batch.has_plain_positions:
            return self
        return replace(self, arrangement=PackingMode.PADDED)

    @property
    def packs_rows(self) -> bool:
        return self.arrangement in (PackingMode.PACKED, PackingMode.SHORT_PACKED)

    def deal(self, batch: Batch, ranks: int, rank: int, whole_rows: bool = True) -> list[SampleGroup]:
        """Return one group for each of `rank`'s micro-batches, in the order in which they run."""
        if not self.in_lockstep or ranks == 1:
            share = self.split(batch, ranks, whole_rows)[rank]
            own = self.micro_batches(share)
            return self._for_pipeline(share, own, len(own)) if self.is_pipelined else own
        groups, even_totals = _groups(batch, whole_rows), []
        if any(group.prefixes for group in groups):
            shares = self._split_by_prefix(groups, ranks)
            groups, even_totals = [*chain.from_iterable(shares)], [[*map(self._items, shares)]]
        items = self._items(groups)
        even_totals += [balance(items, ranks, attrgetter(key)) for key in ("cost", "tokens")]
        plan = plan_lockstep(items, even_totals, ranks, self.budget)
        share = [item.group for own in plan[rank] for item in own]
        if self.batch_multiple > 1 or self.arrangement in (PackingMode.SHORT_PACKED, PackingMode.PADDED):
            # The plan counts no padding, which would be slow for all ranks. Sorted, like costs still run side by side.
            return sorted(self.micro_batches(share), key=self.cost, reverse=True)
        own = [sum((item.group for item in held), SampleGroup()) for held in plan[rank]]
        return self._for_pipeline(share, own, max(map(len, plan))) if self.is_pipelined else own

    def split(self, batch: Batch, count: int, whole_rows: bool = True) -> list[list[SampleGroup]]:
        """Split the batch into `count` parts of about equal work."""
        groups = _groups(batch, whole_rows)
        if any(group.prefixes for group in groups):
            return self._split_by_prefix(groups, count)
        return balance(groups, count, self.cost)

    def _split_by_prefix(self, groups: list[SampleGroup], count: int) -> list[list[SampleGroup]]:
        """Groups with one prefix are joined, as far as a micro-batch has room and the fullest part gains by it."""
        families: dict[object, list[SampleGroup]] = {}
        for number, group in enumerate(groups):
            families.setdefault(min(group.prefixes, default=number), []).append(group)
        runs = [run for family in families.values() for run in self._runs_that_fit(family)]
        parts = balance(runs, count, lambda run: self.cost(_joined(run)))
        loads = [sum(self.cost(_joined(run)) for run in part) for part in parts]
        for _ in range(2 * count):
            fullest, lightest = loads.index(max(loads)), loads.index(min(loads))
            cuts = (
                (max(loads[fullest] + kept, loads[lightest] + moved), number, size, kept, moved)
                for number, run in enumerate(parts[fullest])
                for size, kept, moved in self._cuts(run)
            )
            load, number, size, kept, moved = min(cuts, default=(inf, 0, 0, 0, 0))
            if load > (1 - _GAIN_WORTH_A_CUT) * loads[fullest]:
                break
            run = parts[fullest][number]
            parts[fullest][number] = run[:size]
            parts[lightest].append(run[size:])
            loads[fullest] += kept
            loads[lightest] += moved
        return [[_joined(run) for run in part if run] for part in parts]

    def _runs_that_fit(self, family: list[SampleGroup]) -> list[list[SampleGroup]]:
        runs, held = [family[:1]], family[0]
        for group in family[1:]:
            if not self._has_room(held, group):
                held = SampleGroup()
                runs.append([])
            held += group
            runs[-1].append(group)
        return runs

    def _cuts(self, run: list[SampleGroup]) -> Iterator[tuple[int, float, float]]:
        """Yield each number of groups that might stay, what that adds to their part's cost, and what the rest cost."""
        whole, costs = self.cost(_joined(run)), [*map(self.cost, run)]
        prefix = (sum(costs) - whole) / max(1, len(run) - 1)  # which each side of a cut computes
        for size, own in enumerate(accumulate(cost - prefix for cost in costs[:-1]), start=1):
            yield size, prefix + own - whole, whole - own
        yield 0, -whole, whole

    def micro_batches(self, share: list[SampleGroup]) -> list[SampleGroup]:
        """Return one group for each micro-batch, by first-fit decreasing."""
        filled: list[SampleGroup] = []
        for group in sorted(share, key=lambda group: -group.longest):
            index = next((index for index, held in enumerate(filled) if self._has_room(held, group)), None)
            if index is None:
                filled.append(group)
            else:
                filled[index] += group
        return filled

    def _items(self, groups: list[SampleGroup]) -> list[Item]:
        return sorted(map(self._item, groups), key=attrgetter("cost"), reverse=True)

    def _item(self, group: SampleGroup) -> Item:
        tokens = max(group.tokens, len(group.indices) * self.least_row_tokens)
        is_alone = self.arrangement is PackingMode.ALONE or group.longest > (self.max_packed_length or inf)
        return Item(self.cost(group), self.budget + 1 if is_alone else tokens, group)

    def _for_pipeline(self, share: list[SampleGroup], filled: list[SampleGroup], count: int) -> list[SampleGroup]:
        """Return `count` micro-batches. The bubble grows with the costliest, so they are made even where that helps.

        The pipeline fills and drains on the cheap ones, and the costly ones overlap with each other in the middle.
        """
        best = min(filled, self._even_out(share, count) or filled, key=lambda own: max(map(self.cost, own), default=0))
        descending = sorted(best, key=self.cost, reverse=True) + [SampleGroup()] * (count - len(best))
        return descending[1::2][::-1] + descending[::2]

    def _even_out(self, share: list[SampleGroup], count: int) -> list[SampleGroup] | None:
        """Put the costliest group first into the lightest of `count` micro-batches that has room, if all find one."""
        filled, loads = [SampleGroup()] * count, [0.0] * count
        for group in sorted(share, key=self.cost, reverse=True):
            for index in sorted(range(count), key=loads.__getitem__):
                if not filled[index].indices or self._has_room(filled[index], group):
                    filled[index] += group
                    loads[index] += self.cost(group)
                    break
            else:
                return None
        return filled

    def sequences(self, group: SampleGroup) -> list[list[Segment]]:
        sequences: list[list[Segment]] = []
        if self.arrangement is PackingMode.PACKED:
            sequences = balance(group.rows, self.batch_multiple, len)
        elif self.arrangement is PackingMode.SHORT_PACKED:
            for row in sorted(group.rows, key=len, reverse=True):
                sequence = next(
                    (sequence for sequence in sequences if sum(map(len, sequence)) + len(row) <= group.longest), None
                )
                if sequence is None:
                    sequences.append([row])
                else:
                    sequence.append(row)
        else:
            sequences = [[row] for row in group.rows]
        return sequences + [[] for _ in range(round_up(max(1, len(sequences)), self.batch_multiple) - len(sequences))]

    def length(self, sequences: list[list[Segment]]) -> int:
        # Some models take a single token for a step of decoding.
        return max(2, *(sum(map(len, sequence)) for sequence in sequences))

    def _has_room(self, held: SampleGroup, more: SampleGroup) -> bool:
        tokens = held.tokens_with(more)
        has_idle_sequences = self.batch_multiple > 1 and self._footprint(held + more) == self._footprint(held)
        if self.arrangement is PackingMode.ALONE or (tokens > self.budget and not has_idle_sequences):
            return False
        if (len(held.indices) + len(more.indices)) * self.least_row_tokens > self.budget:
            return False
        if self.max_packed_length is not None and max(held.longest, more.longest) > self.max_packed_length:
            return False
        if self.arrangement is PackingMode.PACKED and self.batch_multiple == 1:
            return max(2, tokens) <= self.budget
        # Rows of very different lengths are better off apart than padded. Packed sequences even out as they fill.
        sequences = self.sequences(held + more)
        padded = sum(map(bool, sequences)) * self.length(sequences) if self.arrangement is not PackingMode.PACKED else 0
        is_tight = padded <= max(1.25 * tokens, tokens + 64)
        return has_idle_sequences or (is_tight and self._footprint(held + more) <= self.budget)

    def _footprint(self, group: SampleGroup) -> int:
        sequences = self.sequences(group)
        return len(sequences) * self.length(sequences)


def _groups(batch: Batch, whole_rows: bool) -> list[SampleGroup]:
    """Without `whole_rows`, groups come apart, and so do rows that a collator has packed."""
    if not whole_rows:
        return [SampleGroup.of([row.index], [row]) for row in batch.rows]
    rows: dict[int, list[Segment]] = {}
    for row in batch.rows:
        rows.setdefault(row.index, []).append(row)
    return [SampleGroup.of(own, [row for index in own for row in rows.get(index, ())]) for own in batch.groups]


def _joined(groups: list[SampleGroup]) -> SampleGroup:
    return SampleGroup.of([i for own in groups for i in own.indices], [row for own in groups for row in own.rows])


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def balance(items: Sequence[T], count: int, cost: Callable[[T], float]) -> list[list[T]]:
    """Put the costliest item first into the lightest bin, and so on; then swap items to relieve the fullest."""
    bins: list[list[tuple[float, T]]] = [[] for _ in range(count)]
    loads, heap = [0.0] * count, [(0.0, index) for index in range(count)]
    for entry in sorted(((cost(item), item) for item in items), key=lambda entry: -entry[0]):
        _, lightest = heap[0]
        bins[lightest].append(entry)
        loads[lightest] += entry[0]
        heapreplace(heap, (loads[lightest], lightest))
    for _ in range(count if len(items) <= _SWAP_UP_TO * count else 0):
        fullest, lightest = loads.index(max(loads)), loads.index(min(loads))
        moved = _swap(bins[fullest], bins[lightest], loads[fullest] - loads[lightest])
        loads[fullest] -= moved
        loads[lightest] += moved
    return [[item for _, item in held] for held in bins]


def _swap(full: list[tuple[float, T]], light: list[tuple[float, T]], gap: float) -> float:
    """Exchange the two items that come nearest to closing `gap`, and return the load that this moves."""
    pairs = [(full[one][0] - light[other][0], one, other) for one in range(len(full)) for other in range(len(light))]
    moved, one, other = min(pairs, key=lambda pair: abs(gap - 2 * pair[0]), default=(0.0, 0, 0))
    if not 0 < moved < gap:
        return 0.0
    full[one], light[other] = light[other], full[one]
    return moved


@dataclass(frozen=True)
class ImageRow:
    """A row of a micro-batch that has images."""

    index: int
    start: int
    """Where it begins in the flattened `[batch, length]`."""
    ids: np.ndarray
    images: RowImages
    image_tokens: int


@dataclass(frozen=True)
class MicroBatch:
    """One forward pass's inputs, and the indices that lead from its tokens back to the batch's rows."""

    inputs: dict[str, torch.Tensor]
    """The model's arguments, each `[batch, length]`."""
    segment_lengths: list[list[int]]
    """The lengths of the segments in each sequence, as for `cu_seqlens`. Padding makes segments of its own."""
    indices: list[int]
    """The batch's rows that are here; a dummy micro-batch has none."""
    width: int
    tokens: Indices
    """Where the real tokens are, in the flattened `[batch, length]`. A shared one is named once for each row."""
    row_sizes: list[tuple[int, int]]
    """How many of those, and how many of the targets, belong to each row in turn."""
    token_indices: torch.Tensor
    """Where the real tokens are in the flattened `[len(indices), width]`."""
    predictors: Indices
    """Where the tokens before targets are, in the flattened `[batch, length]`."""
    targets: torch.Tensor
    target_indices: torch.Tensor
    is_packed: bool = False
    """Whether `segment_lengths` are all that keeps rows apart, with no attention mask and no KV cache."""
    images: tuple[ImageRow, ...] = ()
    prefixes: Sequence[range] = ()
    """If rows share prefixes, the flat indices of the earlier tokens that each segment goes on from."""


def _places_of_prefixes(rows: list[Segment]) -> list[range]:
    """Return where in their one sequence the rows find the prefixes that they leave out."""
    places, starts, start = [], dict[Prefix | None, int](), 0
    for row, skipped in zip(rows, _skipped(rows), strict=True):
        first = starts.setdefault(row.prefix, start)
        places.append(range(first, first + skipped))
        start += len(row) - skipped
    return places


def collate(batch: Batch, group: SampleGroup, packing: Packing, device: torch.device) -> MicroBatch:
    sequences = packing.sequences(group)
    prefixes = _places_of_prefixes(sequences[0]) if any(group.prefixes and _skipped(group.rows)) else []
    length = packing.length(sequences) - sum(map(len, prefixes))
    slots = {index: slot for slot, index in enumerate(group.indices)}
    # In packed sequences padding is cut into short rows, which no position table is too short for.
    longest_padding = max(2, group.longest) if packing.packs_rows else length

    segment_lengths = []
    tokens, sources, places, is_first, images = [], [], [], [], []
    for number, sequence in enumerate(sequences):
        lengths = [len(row) for row in sequence]
        if prefixes:
            lengths = [whole - len(prefix) for whole, prefix in zip(lengths, prefixes, strict=True)]
        whole, rest = divmod(length - sum(lengths), longest_padding)
        segment_lengths.append(lengths + [longest_padding] * whole + [rest] * (rest > 0))
        tokens.append(number * length + np.arange(sum(lengths)))
        for row, start in zip(sequence, accumulate(lengths, initial=number * length), strict=False):
            if row.images:
                ids = batch.input_ids[row.index, row.columns]
                images.append(ImageRow(row.index, start, ids, row.images, row.image_tokens))
            sources.append(row.index * batch.width + row.columns)
            places.append(slots[row.index] * batch.width + row.columns)
            is_first.append(np.arange(len(row)) == 0)
    if prefixes:
        by_row = zip(prefixes, np.split(tokens[0], [*accumulate(lengths[:-1])]), strict=True)
        tokens = [part for prefix, own in by_row for part in (np.arange(prefix.start, prefix.stop), own)]
    token, source, place, first = (
        np.concatenate([np.zeros(0, int), *parts]) for parts in (tokens, sources, places, is_first)
    )

    def in_sequences(values: np.ndarray) -> np.ndarray:
        flat = np.zeros(len(sequences) * length, dtype=np.int64)
        flat[token] = values.reshape(-1)[source]
        return flat.reshape(len(sequences), length)

    inputs = {"input_ids": in_sequences(batch.input_ids)}
    inputs |= {key: in_sequences(batch.per_token[key]) for key in _PASSED_ON if key in batch.per_token}
    # With types, even of zeros, a model may build a mask that no fused kernel takes.
    if not images:
        inputs.pop("mm_token_type_ids", None)
    if batch.limits.ignores_zero_token_types and not np.any(inputs.get("token_type_ids", 1)):
        del inputs["token_type_ids"]
    if packing.packs_rows:
        inputs["position_ids"] = np.stack(
            [np.concatenate([np.arange(n) for n in lengths]) for lengths in segment_lengths]
        )
        if prefixes:
            inputs["position_ids"] += np.repeat([*map(len, prefixes)], lengths)
    else:
        inputs["attention_mask"] = (np.arange(length) < np.array([lengths[:1] for lengths in segment_lengths])).astype(
            np.int64
        )

    labels = batch.labels.reshape(-1)[source]
    is_target = (labels != NO_TARGET) & (first == 0)

    predictor = token[is_target] - 1
    to_device: Callable[[np.ndarray], torch.Tensor] = (
        partial(upload, device=device) if device.type == "cuda" else torch.from_numpy
    )
    return MicroBatch(
        inputs={key: to_device(value) for key, value in inputs.items()},
        segment_lengths=segment_lengths,
        indices=list(group.indices),
        width=batch.width,
        tokens=Indices(to_device(token), token),
        row_sizes=[(len(row), row.targets) for sequence in sequences for row in sequence],
        token_indices=to_device(place),
        predictors=Indices(to_device(predictor), predictor),
        targets=to_device(labels[is_target]),
        target_indices=to_device(place[is_target]),
        is_packed=packing.packs_rows,
        images=tuple(images),
        prefixes=prefixes,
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
    images: Sequence[RowImages] = ()
    """Those of its rows, in the order of the micro-batches."""
    flops: Sequence[float] = (0, 0)
    """What its rows need in forward, and in backward."""


class MicroBatcher(Protocol):
    def split(self, given: Mapping[str, Any], ranks: int, rank: int, has_function: bool) -> LocalBatch:
        """Return `rank`'s micro-batches. With `has_function`, a user's function must get each row and group whole."""


@dataclass(frozen=True)
class TokenMicroBatcher:
    packing: Packing
    limits: InputLimits
    linear_cost: RowCost = RowCost()
    has_heads: bool = False
    shares_prefixes: bool = False
    draws_randomly: bool = False
    """Whether the model does so in training, so that rows can share prefixes only outside it."""
    flops: tuple[RowCost, RowCost] = RowCost(token=0), RowCost(token=0)
    """Those of forward, and of backward."""

    def for_training(self, has_dropout: bool) -> "TokenMicroBatcher":
        if not (self.shares_prefixes and self.draws_randomly and has_dropout):
            return self
        fast_paths.applies(FastPath.SHARED_PREFIXES, "the model's dropout is on")
        return replace(self, shares_prefixes=False)

    def by_linear_cost(self) -> "TokenMicroBatcher":
        """Balance only the ranks' totals of tokens and targets, as the runs of older checkpoints do."""
        packing = replace(self.packing, cost=self.linear_cost, in_lockstep=False, is_pipelined=False)
        return replace(self, packing=packing, has_heads=False)

    def split(self, given: Mapping[str, Any], ranks: int, rank: int, has_function: bool) -> LocalBatch:
        batch = Batch(given, self.limits)
        packing = self.packing.for_batch(batch)
        if self.shares_prefixes and fast_paths.applies(FastPath.SHARED_PREFIXES, why_rows_cannot_share(batch)):
            _share_prefixes(batch, packing)
        if self.has_heads and has_function:
            packing = replace(packing, least_row_tokens=batch.width // MAX_HIDDEN_PADDING)
        groups = packing.deal(batch, ranks, rank, whole_rows=has_function)
        rows = [row for group in groups for row in group.rows]

        def micro_batch(number: int, device: torch.device) -> MicroBatch:
            return collate(batch, groups[number] if number < len(groups) else SampleGroup(), packing, device)

        tokens, targets = sum(map(len, rows)), sum(row.targets for row in rows)
        images = [row.images for row in rows if row.images]
        flops = [sum(map(cost, groups)) for cost in self.flops]
        return LocalBatch(batch, len(groups), tokens, targets, micro_batch, images=images, flops=flops)


def _share_prefixes(batch: Batch, packing: Packing) -> None:
    rows = with_prefixes(batch, packing.max_packed_length) if fast_paths.is_allowed(FastPath.SHARED_PREFIXES) else None
    if fast_paths.applies(FastPath.SHARED_PREFIXES, None if rows else "too few rows begin alike") and rows:
        fast_paths.record_run(FastPath.SHARED_PREFIXES)
        batch.rows = rows
