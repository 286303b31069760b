"""How a run tells the outside what it is doing."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any


class Observer:
    """Watches in silence. The command has one that prints."""

    has_a_say = False
    """Whether the ranks ask `wants_stop` between steps."""

    def enter_process(self) -> None:
        """Called first in every process."""

    def started(self, folder: Path, done: int, steps: int) -> None:
        """Before the steps, on rank 0."""

    @contextmanager
    def training(self, done: int, steps: int) -> Iterator[None]:
        """Around the steps, on rank 0."""
        yield

    def stepped(self, metrics: Mapping[str, Any]) -> None:
        """After each step, on rank 0."""

    def saved(self, checkpoint: Path) -> None:
        """Once a checkpoint is whole, on rank 0. The other ranks wouldn't learn of an error."""

    def wants_stop(self) -> bool:
        """On rank 0. If it raises a `PlaitError`, all ranks save, and then raise that."""
        return False
