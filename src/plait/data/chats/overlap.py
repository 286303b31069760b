"""How far two texts, or two lists of messages, begin alike."""

from bisect import bisect_left
from collections.abc import Sequence


def shared_start(one: Sequence[object], other: Sequence[object]) -> int:
    return bisect_left(range(min(len(one), len(other))), True, key=lambda last: one[: last + 1] != other[: last + 1])
