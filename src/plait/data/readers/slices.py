"""Takes a slice of a split, written as in the datasets library: `train[:20%]`, `train[100:200]` or `train[-50:]`."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from plait.data.readers.files import SourceRow
from plait.errors import Refusal

_BOUND = r"\s*(-?\d[\d_]{0,20}%?)?\s*"
_SLICED = re.compile(rf"([^\[\]+]*)\[{_BOUND}:{_BOUND}\]")


@dataclass(frozen=True)
class RowSlice:
    start: str | None
    stop: str | None

    def of(self, read: Callable[[], Iterator[SourceRow]], count: Callable[[], int]) -> Iterator[SourceRow]:
        """Yield the slice of the rows that `read` gives. They are counted only if a bound depends on their number."""
        bounds = self.start, self.stop
        total = count() if any(bound and bound.strip("0123456789_") for bound in bounds) else None
        start, stop = (_position(bound, total or 0) for bound in bounds)
        number = 0
        for row in read() if stop != 0 else ():
            if number >= (start or 0):
                yield replace(row, progress=max(row.progress, number / stop)) if stop else row
            number += not row.has_more  # the chunks of a long text are one row
            if number == stop:
                return


def _position(bound: str | None, total: int) -> int | None:
    if bound is None:
        return None
    number = int(bound.rstrip("%").replace("_", ""))
    position = round(number * total / 100) if bound.endswith("%") else number
    return max(0, total + position) if position < 0 else position


def parse_split(place: str, split: str | None) -> tuple[str | None, RowSlice | None]:
    """Return a split's name and its slice. `[:100]` has no name, so it slices the default split."""
    if not split or not re.search(r"[\[\]]", split):
        return split, None
    if not (match := _SLICED.fullmatch(split.strip())):
        raise Refusal(
            f"{place} has the split {split[:80]!r}. A slice is written as train[:20%] or train[100:200], "
            "and each of several needs a source of its own."
        )
    return match[1].strip() or None, RowSlice(match[2], match[3])
