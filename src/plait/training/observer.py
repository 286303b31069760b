"""How a run tells the outside what it is doing."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any


class Observer:
    """Watches in silence. The command has one that prints."""

    def enter_process(self) -> None:
        """Called first in every process."""

    @contextmanager
    def training(self, done: int, steps: int) -> Iterator[None]:
        """Around the steps, on rank 0."""
        yield

    def stepped(self, metrics: Mapping[str, Any]) -> None:
        """After each step, on rank 0."""
