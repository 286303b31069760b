"""Selective activation checkpointing: results that a checkpointed module saves, since they are small but slow to redo.

torch's own version would send every operation through Python. Here the slow operator asks for it itself, which also
works in a compiled block.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from plait import fast_paths
from plait.fast_paths import FastPath

Results = tuple[Tensor, ...]

_active: ContextVar["_Context | None"] = ContextVar("active", default=None)


@dataclass
class _Context:
    saved: deque[Results]
    is_recomputing: bool

    def __enter__(self) -> None:
        self._token = _active.set(self)

    def __exit__(self, *_: Any) -> None:
        _active.reset(self._token)
        if self.is_recomputing:
            self.saved.clear()  # a recomputation may stop early, and a second one must not begin with the rest


def checkpoint_contexts(saved: deque[Results] | None = None) -> tuple[Any, Any]:
    """Return the contexts for forward and for the recomputation. This is a `context_fn` for torch's `checkpoint`.

    Forward puts its results into `saved`, so a caller that passes it can keep them elsewhere until they are needed.
    """
    saved = deque() if saved is None else saved
    return _Context(saved, is_recomputing=False), _Context(saved, is_recomputing=True)


def is_active() -> bool:
    """Return whether the caller is inside a checkpointed module that saves results."""
    return _active.get() is not None


def save_or_reuse(compute: Callable[[], Results]) -> Results:
    """Call `compute` in forward, and reuse its results in the recomputation. It must draw no random numbers."""
    context = _active.get()
    if context is not None and context.is_recomputing and context.saved:
        fast_paths.record_run(FastPath.KEPT_ATTENTION)
        return context.saved.popleft()
    results = compute()
    if context is not None and not context.is_recomputing:
        context.saved.append(tuple(each.clone() for each in results))  # compiled code may write into the originals
    return results


@contextmanager
def paused() -> Iterator[None]:
    token = _active.set(None)
    try:
        yield
    finally:
        _active.reset(token)
