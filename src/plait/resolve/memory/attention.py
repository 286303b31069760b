"""What fused attention holds for each of a rank's tokens, on whole rows and under either kind of context parallel."""

from dataclasses import dataclass, replace
from math import inf

from plait.kernels.flash import backward_parts
from plait.parallel.context import cost, ulysses
from plait.parallel.context.zigzag import Zigzag

GATHERED_COPIES = 3
"""Whole keys and values, the sums of their gradients, and one chunk's terms of those."""


@dataclass(frozen=True)
class AttentionCounter:
    device: str
    size: int
    """The bytes of a value in the compute dtype."""
    heads: int
    queries: float
    keys: float
    """The width of keys and values together. All three are those of one tensor rank."""
    context: int = 1

    def saved_by_ulysses(self) -> float | None:
        """Return the values that Ulysses saves, if it may run. The output is saved before its all-to-all and after."""
        if self.context == 1 or self._always_gathers:
            return None
        own = self._after_all_to_all()
        return 2 * own.queries + own.keys + self.queries

    def temporary(self, in_parts: bool) -> float:
        """Return the bytes that backward holds besides. On the longest rows its kernel runs `in_parts` of the heads."""
        if self.context == 1:
            return self.size * (2 * self.queries + self.keys) + self._in_kernel(in_parts)
        exchanging = self._after_all_to_all().temporary(in_parts)
        if in_parts or not self._may_gather:  # rows that are so long have too many keys to gather
            return exchanging
        gathering = self.size * 2.5 * self.queries + self._in_kernel(in_parts)
        return gathering if self._always_gathers else max(exchanging, gathering)

    def gathered(self) -> float:
        """Return the bytes of all-gathered keys and values, of which backward holds `GATHERED_COPIES`."""
        return self.size * self.context * self.keys if self.context > 1 and self._may_gather else 0

    def after_shared_prefixes(self) -> float:
        """Return the bytes of one call's copies of its inputs and results, and of the fp32 sums of keys' gradients."""
        return self.size * (4 * self.queries + self.keys) + max(4, self.size) * self.keys

    def _in_kernel(self, in_parts: bool) -> float:
        """A GPU's adds up the queries' gradient in fp32, and first makes the keys' and values' for each query head."""
        if self.device == "cpu":
            return 0
        repeated = 2 * self.size * self.context * (self._kv_heads < self.heads)
        whole = self.queries * (max(4, self.size) + repeated)
        parts = backward_parts(inf, self._kv_heads) if in_parts else 1
        copies = self.size * (4 * self.queries + 2 * self.context * self.keys)
        return whole if parts == 1 else (whole + copies) / parts

    @property
    def _may_gather(self) -> bool:
        """The longer the row, the more an idle rank costs Ulysses. An odd length rules out a GPU's faster kernel."""
        shape = cost.AttentionShape(self.heads, self._kv_heads, round(self.queries / self.heads))
        length = cost.most_gathered_tokens(shape) - 1
        return cost.gathers_kv(shape, Zigzag.planned(self.context, length), [length], self.device, self.size)

    @property
    def _always_gathers(self) -> bool:
        """On a GPU the choice depends on the kernel, and so on each micro-batch's rows."""
        return self.device == "cpu" and self._may_gather

    def _after_all_to_all(self) -> "AttentionCounter":
        """Return the busiest rank's attention, which has some heads of `context` tokens for each of its own."""
        dealt = ulysses.heads_by_rank(self.heads, self.context)
        heads = max(map(len, dealt))
        kv_heads = max(len(ulysses.kv_heads_of(own, self.heads // self._kv_heads)) for own in dealt)
        queries, keys = self.queries * heads / self.heads, self.keys * kv_heads / self._kv_heads
        return replace(self, heads=heads, queries=self.context * queries, keys=self.context * keys, context=1)

    @property
    def _kv_heads(self) -> int:
        return min(self.heads, max(1, round(self.heads * self.keys / self.queries / 2)))
