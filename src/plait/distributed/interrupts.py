"""Stopping all ranks at their next agreement, when any has a reason to. This loads no torch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

_sources: list[Callable[[], str | None]] = []


class Stopped(BaseException):
    """Its text is the reason. Like `KeyboardInterrupt`, it passes through code that handles errors."""


@contextmanager
def heeding(reason: Callable[[], str | None]) -> Iterator[None]:
    _sources.append(reason)
    try:
        yield
    finally:
        _sources.remove(reason)


def pending() -> str | None:
    return next(filter(None, (reason() for reason in _sources)), None)
