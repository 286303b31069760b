"""Results that a recomputed module keeps all the same, because they are small and dear to make again.

torch's selective checkpointing would send every operation through Python. Here the dear operator asks for itself,
which works alike in a compiled block.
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

_running: ContextVar["_Context | None"] = ContextVar("running", default=None)


@dataclass
class _Context:
    kept: deque[Results]
    is_replay: bool

    def __enter__(self) -> None:
        self._token = _running.set(self)

    def __exit__(self, *_: Any) -> None:
        _running.reset(self._token)
        if self.is_replay:
            self.kept.clear()  # a replay may stop early, and a second one must not begin with the rest


def checkpoint_contexts() -> tuple[Any, Any]:
    """The `context_fn` of torch's `checkpoint`."""
    kept: deque[Results] = deque()
    return _Context(kept, is_replay=False), _Context(kept, is_replay=True)


def is_active() -> bool:
    """Whether the caller is inside a recomputed module that keeps results."""
    return _running.get() is not None


def save_or_reuse(compute: Callable[[], Results]) -> Results:
    """In a replay, what `compute` gave in forward. It must draw no random numbers, or later draws would shift."""
    running = _running.get()
    if running is not None and running.is_replay and running.kept:
        fast_paths.record_run(FastPath.KEPT_ATTENTION)
        return running.kept.popleft()
    results = compute()
    if running is not None and not running.is_replay:
        running.kept.append(tuple(each.clone() for each in results))  # compiled code may write into the originals
    return results


@contextmanager
def paused() -> Iterator[None]:
    token = _running.set(None)
    try:
        yield
    finally:
        _running.reset(token)
