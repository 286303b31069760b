"""What the two ways of running attention cost a context rank, and which of them a layer takes.

The rule reads sizes, never clocks, so that all ranks and the memory estimate choose alike.
"""

from collections.abc import Sequence
from typing import NamedTuple

from plait.kernels.fused_attention import is_slower_after_prefix
from plait.parallel.context import ulysses
from plait.parallel.context.gathered_kv import chunks_of
from plait.parallel.context.zigzag import Zigzag

_PRODUCTS = 7
"""Of a query with a key or value, in forward and backward together."""
_MACS_PER_NUMBER = {"cuda": 2000, "cpu": 100}
"""About how many multiply-adds a device does while it sends one number to a neighbour."""
_SLOWER_KERNEL = 2
MAX_GATHERED = 2**28
"""The most numbers of keys and values that are all-gathered. More ranks wouldn't make room for them."""


class AttentionShape(NamedTuple):
    """One layer's attention on one tensor rank."""

    heads: int
    kv_heads: int
    head_dim: int
    window: int | None = None


class Cost(NamedTuple):
    """Of the busiest rank, for a layer's forward and backward."""

    macs: float
    numbers_sent: float


def gathers_kv(shape: AttentionShape, zigzag: Zigzag, lengths: Sequence[int], device: str, itemsize: int) -> bool:
    """Return whether all-gathering keys and values costs less than Ulysses, on rows of these lengths."""
    if sum(lengths) > most_gathered_tokens(shape):
        return False
    is_slower = device != "cpu" and is_slower_after_prefix(itemsize, shape.head_dim, lengths)
    gather, exchange = gather_cost(shape, zigzag, lengths), ulysses_cost(shape, zigzag, lengths)
    more_work = gather.macs * (_SLOWER_KERNEL if is_slower else 1) - exchange.macs
    return more_work < (exchange.numbers_sent - gather.numbers_sent) * _MACS_PER_NUMBER[device]


def most_gathered_tokens(shape: AttentionShape) -> int:
    return MAX_GATHERED // (2 * shape.kv_heads * shape.head_dim)


def ulysses_cost(shape: AttentionShape, zigzag: Zigzag, lengths: Sequence[int]) -> Cost:
    """Queries, keys, values and the output travel, and so do their gradients."""
    ranks = zigzag.group.size
    heads = ulysses.heads_by_rank(shape.heads, ranks)
    most, most_kv = (
        max(map(len, heads)),
        max(len(ulysses.kv_heads_of(own, shape.heads // shape.kv_heads)) for own in heads),
    )
    scores = sum(_scores(length, shape.window) for length in lengths)
    numbers = 4 * (most + most_kv) * shape.head_dim * sum(lengths) * (ranks - 1) / ranks
    return Cost(_PRODUCTS * most * shape.head_dim * scores, numbers)


def gather_cost(shape: AttentionShape, zigzag: Zigzag, lengths: Sequence[int]) -> Cost:
    """Keys and values are all-gathered in both passes, and their gradients reduce-scattered."""
    ranks, window = zigzag.group.size, shape.window
    scores = max(
        sum(
            sum(_scores(length, window) for length in chunk.lengths) - _scores(chunk.prefix, window)
            for chunk in chunks_of(rank, zigzag, lengths, window)
        )
        for rank in range(ranks)
    )
    numbers = 6 * shape.kv_heads * shape.head_dim * sum(lengths) * (ranks - 1) / ranks
    return Cost(_PRODUCTS * shape.heads * shape.head_dim * scores, numbers)


def _scores(length: int, window: int | None) -> int:
    """Count the keys that the queries of one row see."""
    seen = min(length, window or length)
    return seen * (seen + 1) // 2 + (length - seen) * seen
