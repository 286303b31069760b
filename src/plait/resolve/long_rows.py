"""The longest row that a layout fits, and what to tell a user whose data has a longer one."""

import logging
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from math import gcd, inf

from plait.config.layout import Layout, divisors, format_bytes, format_settings, parse_bytes
from plait.errors import Refusal
from plait.resolve.auto_layout import MAX_MEMORY_FRACTION, SMALLER_IMAGES, choose_layout
from plait.resolve.memory.peak import MemoryEstimate, estimate_peak_memory
from plait.resolve.memory.remedies import remedies
from plait.resolve.memory.stats import ModelStats
from plait.resolve.memory.workload import BatchStats, estimate_micro_batches

log = logging.getLogger("plait")

_MOST_TOKENS = 2**27
_MOST_CONTEXT_RANKS = 1024
_BEYOND_DOUBT = 1.3
"""A row is refused from this multiple of the memory on, which is twice the error that the estimate is tested to."""


def longest_row(
    stats: ModelStats, layout: Layout, capacity: int, host_capacity: float = inf, starts: tuple[int, ...] | None = None
) -> int:
    """Return the most tokens that all rows of a step may have, whatever the model's positions. It is 0 if none fits."""
    rows, one_at_a_time = stats.workload.rows or BatchStats(1, 1, 1), replace(layout, micro_batch_tokens=1)

    def is_too_long(length: int) -> bool:
        micro = estimate_micro_batches(replace(rows, longest=length, mean=length, deviation=0), one_at_a_time)
        return not _fits(estimate_peak_memory(stats, layout, micro, starts), capacity, host_capacity)

    return bisect_left(range(1, _MOST_TOKENS), True, key=is_too_long)


def _fits(memory: MemoryEstimate, capacity: int, host_capacity: float) -> bool:
    fits_host = memory.is_cpu or memory.host <= MAX_MEMORY_FRACTION * host_capacity
    return fits_host and memory.peak <= MAX_MEMORY_FRACTION * capacity


@dataclass(frozen=True)
class LongestRow:
    """The longest row of a run's data, against the memory of its ranks."""

    stats: ModelStats
    given: Layout
    layout: Layout
    """The given one, with its open fields chosen."""
    memory: int
    """What a rank's device has, whatever `layout.device_memory` says."""
    host_memory: float

    def check(self, may_refuse: bool) -> bool:
        """Refuse a row that surely doesn't fit, and warn of one that is unlikely to. Return whether it has warned."""
        workload = self.stats.workload
        if not (workload.longest_place and workload.trains):
            return False
        capacity, host = self._capacity, self.host_memory
        alone, without = self._alone(workload.longest_row), self._alone(1).peak_within(host)
        # An objective may bring a leaner optimizer, and weights that don't fit by themselves aren't the row's fault.
        least = alone.peak_within(host) - max(alone.tensors.optimizer, without - capacity)
        # CPU ranks share their memory, and those with other rows may leave theirs to this one.
        most = self.memory * (self.layout.data_ranks if alone.is_cpu else 1)
        # A run may go beyond `layout.device_memory`, unless only the row is too large for that, on any layout.
        if without <= capacity < least and not self._first_that_fits(self.stats, self._on_the_same_ranks()):
            most = capacity if capacity < self.memory else most
        is_refused = may_refuse and least > _BEYOND_DOUBT * most
        if not (is_refused or without <= capacity < alone.peak_within(host)):
            return False
        needed = max(each.peak_within(host) for each in (alone, self._estimate(self.stats, self.layout)))
        message = (
            f"{workload.longest_place}: the row has {workload.longest_row:,} tokens, "
            f"{'which is too many' if is_refused else 'and is unlikely to fit'}: a rank needs about "
            f"{format_bytes(needed)} for it, and has {format_bytes(capacity)}. {' '.join(self._advice())}"
        )
        if is_refused:
            raise Refusal(message)
        log.warning(message)
        return True

    def _advice(self) -> Iterator[str]:
        ranks = self.layout.ranks
        if fitting := self._first_that_fits(self.stats, self._on_the_same_ranks()):
            yield f"It would fit with {self._settings(fitting)}."
        else:
            yield f"No layout of {ranks:,} rank{'s' * (ranks > 1)} with these tensor and pipeline sizes fits it."
            if fitting := self._first_that_fits(self.stats, self._on_more_ranks()):
                yield f"It would fit {fitting.ranks:,} such ranks, with {self._settings(fitting)}."
            for remedy in remedies(self.stats):
                if fitting := self._first_that_fits(remedy.applied_to(self.stats), self._on_the_same_ranks()):
                    yield f"It would fit here with {f'{remedy} {self._settings(fitting)}'.strip()}."
                    break
        if self.stats.tower:
            yield SMALLER_IMAGES
        if most := longest_row(self.stats, self.layout, self._capacity, self.host_memory):
            most -= most % 2 ** max(0, most.bit_length() - 5)
            yield f"To cut rows to what fits as it is, set data.max_length={most}; data.overlong=drop leaves them out."

    def _on_the_same_ranks(self) -> Iterator[Layout]:
        """Yield the layouts that turn data ranks into context ranks, and then those that also offload the state."""
        own, data = self.layout, self.layout.data_ranks
        for offload in dict.fromkeys([own.offload, *(["auto"] if self.stats.device != "cpu" else [])]):
            for factor in divisors(data):
                yield from self._opened(data // factor, own.context * factor, offload)

    def _on_more_ranks(self) -> Iterator[Layout]:
        context = self.layout.context * self.layout.data_ranks
        while (context := 2 * context) <= _MOST_CONTEXT_RANKS:
            yield from self._opened(1, context, self.layout.offload)

    def _opened(self, data: int, context: int, offload: str) -> Iterator[Layout]:
        """Yield the given layout on these ranks with its memory options left open, unless there is no such layout."""
        with suppress(Refusal):
            mesh = replace(self.given, data=data, context=context, replicas=gcd(data, self.given.replicas))
            yield replace(mesh, offload=offload, zero=None, recompute=None, tile_tokens=None, offload_activations=None)

    def _first_that_fits(self, stats: ModelStats, layouts: Iterator[Layout]) -> Layout | None:
        """Recomputing attention costs more time than any other way, so all are tried without it first."""
        for again, layout in product((False, True), layouts):
            chosen = choose_layout(replace(layout, recompute_attention=again), stats, self._capacity, self.host_memory)
            with suppress(Refusal):
                stats.workload.optimizer_spec.check_layout(chosen)
                if _fits(self._estimate(stats, chosen), self._capacity, self.host_memory):
                    return chosen
        return None

    def _settings(self, fitting: Layout) -> str:
        """Format what differs from this run's layout, but not what would be chosen and saves nothing."""
        changed = {key: value for key, value in vars(fitting).items() if value != getattr(self.layout, key)}
        saving = ("recompute", "recompute_attention", "tile_tokens", "offload_activations")
        return format_settings(
            {
                key: own
                for key, own in changed.items()
                if getattr(self.given, key) is not None or (key in saving and own)
            }
        )

    def _estimate(self, stats: ModelStats, layout: Layout) -> MemoryEstimate:
        rows = stats.workload.known_rows
        assert rows is not None
        return estimate_peak_memory(stats, layout, estimate_micro_batches(rows, layout))

    def _alone(self, length: int) -> MemoryEstimate:
        """Return the least that a row takes: in a step of its own, with no completion and no other side of a pair."""
        micro = estimate_micro_batches(BatchStats(1, length, length, targets=0), self.layout)
        return estimate_peak_memory(self.stats, self.layout, micro)

    @property
    def _capacity(self) -> int:
        return min(self.memory, parse_bytes(self.layout.device_memory) or self.memory)
