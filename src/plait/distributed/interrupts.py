"""Stopping all ranks at their next call in `sync`, when any has a reason to. This module loads no torch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

sources: list[Callable[[], str | None]] = []
"""Each returns this rank's reason to stop, if it has one."""


class Stopped(BaseException):
    """Its text is the reason. Like `KeyboardInterrupt`, it passes through code that handles errors."""


@contextmanager
def stop_when(reason: Callable[[], str | None]) -> Iterator[None]:
    """Inside, the ranks stop once `reason` returns one."""
    sources.append(reason)
    try:
        yield
    finally:
        sources.remove(reason)
