"""How many experts a tiny model needs under expert parallel."""

import re
from typing import Any

from plait.models.tiny.config import EXPERT_GROUP_KEYS, EXPERT_KEYS, EXPERTS, SizeOverrides


def tiny_expert_count(experts: int, ranks: int, tiny_ranks: int, usual: int = EXPERTS) -> int:
    """Return a count near `usual` that leaves no rank empty, and divides evenly only if the real one does."""
    usual, is_even = min(experts, usual), experts % ranks == 0
    counts = [count for count in range(tiny_ranks, usual + 2 * tiny_ranks) if (count % tiny_ranks == 0) == is_even]
    return min(counts, key=lambda count: abs(count - usual), default=usual)


def expert_overrides(experts: int, ranks: int, tiny_ranks: int) -> SizeOverrides:
    """Return the sizes of a tiny model on `tiny_ranks` expert ranks, which stands for `experts` on `ranks`."""
    count = tiny_expert_count(experts, ranks, tiny_ranks)

    def size(key: str, value: Any) -> int | None:
        if type(value) is not int or value < 2:
            return None
        if re.fullmatch(EXPERT_KEYS, key):
            return count
        # A router's groups are of one size, and it scores each by its two best experts.
        return 1 if re.fullmatch(EXPERT_GROUP_KEYS, key) and (count % 2 or count < 4) else None

    return SizeOverrides(size)
