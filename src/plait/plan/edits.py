"""What a plan can say about one module."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from torch import nn

from plait.plan.split import Split

Factory = Callable[[nn.Module], nn.Module]


@dataclass(frozen=True)
class Replace:
    factory: Factory

    def __str__(self) -> str:
        return f"replace({getattr(self.factory, '__name__', type(self.factory).__name__)})"


@dataclass(frozen=True)
class Whole:
    def __str__(self) -> str:
        return "whole"


@dataclass(frozen=True)
class Sync:
    what: str
    """`input`, `output`, `statistics` or a parameter's name."""
    direction: str

    @property
    def is_of_parameter(self) -> bool:
        return self.what not in ("input", "output", "statistics")

    def __str__(self) -> str:
        return f"sync({self.what}, {self.direction})"


COPY_TO_TP, REDUCE_FROM_TP = Sync("input", "backward"), Sync("output", "forward")
"""Between these two, each rank computes one term of a sum."""
SYNC_STATISTICS = Sync("statistics", "both")


@dataclass(frozen=True)
class Fuse:
    members: tuple[str, ...]

    def __str__(self) -> str:
        return f"fuse({', '.join(self.members)})"


@dataclass(frozen=True)
class Recompute:
    on: bool = True

    def __str__(self) -> str:
        return "recompute" if self.on else "recompute(False)"


@dataclass(frozen=True)
class SplitPoint:
    def __str__(self) -> str:
        return "cut"


Edit = Replace | Whole | Split | Sync | Fuse | Recompute | SplitPoint
"""In the order in which they are applied."""
Edits = Sequence[tuple[str, Edit]]
"""Each with the stock name of its module."""


def conflict_key(edit: Edit) -> Hashable:
    """What an edit decides. Two edits of one module with the same subject conflict, unless they are equal."""
    match edit:
        case Split():
            return Split, edit.tensor
        case Sync() | Fuse():
            return edit
    return type(edit).__name__


@dataclass(frozen=True)
class TPRegion:
    """Built-in splits and syncs that are only right together, such as those of one attention module."""

    scope: tuple[str, ...]
    """The modules that it is about, with all that is inside them."""
    edits: tuple[tuple[str, Edit], ...]
