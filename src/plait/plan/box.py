"""Rectangular regions of a tensor."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod


@dataclass(frozen=True, order=True)
class Region:
    start: tuple[int, ...]
    size: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Region":
        return cls((0,) * len(shape), tuple(shape))

    @classmethod
    def around(cls, boxes: Sequence["Region"]) -> "Region":
        start = tuple(map(min, zip(*(box.start for box in boxes), strict=True)))
        stop = tuple(map(max, zip(*(box.stop for box in boxes), strict=True)))
        return cls(start, tuple(high - low for low, high in zip(start, stop, strict=True)))

    @property
    def stop(self) -> tuple[int, ...]:
        return tuple(start + size for start, size in zip(self.start, self.size, strict=True))

    @property
    def index(self) -> tuple[slice, ...]:
        return tuple(slice(start, stop) for start, stop in zip(self.start, self.stop, strict=True))

    @property
    def numel(self) -> int:
        return prod(self.size)

    def along(self, dim: int, start: int, stop: int) -> "Region":
        """This box with `start` to `stop` as its extent in one dimension."""
        return Region(
            (*self.start[:dim], start, *self.start[dim + 1 :]),
            (*self.size[:dim], stop - start, *self.size[dim + 1 :]),
        )

    def shifted(self, dim: int, distance: int) -> "Region":
        return self.along(dim, self.start[dim] + distance, self.stop[dim] + distance)

    def overlap(self, other: "Region") -> "Region":
        start = tuple(map(max, self.start, other.start))
        stop = tuple(map(min, self.stop, other.stop))
        return Region(start, tuple(max(0, high - low) for low, high in zip(start, stop, strict=True)))

    def carried(self, source: "Region", target: "Region") -> "Region":
        """Where this box lands when `source` is moved onto `target`."""
        corners = zip(self.start, source.start, target.start, strict=True)
        return Region(tuple(own - old + new for own, old, new in corners), self.size)
