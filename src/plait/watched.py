"""Reading a rank's stack, and decorators that tell the watchdog what a function on it means.

They register the function's code and return it unchanged, so they cost a call nothing and survive any move or rename.
"""

import gc
import sys
import traceback
from collections.abc import Callable
from enum import StrEnum
from inspect import unwrap
from types import CodeType, FrameType
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


class Waits(StrEnum):
    """What a marked function waits for."""

    FOR_RANKS = "ranks"
    """It blocks on other ranks itself, as by `Work.wait`. Calls into `torch.distributed` need no mark."""
    FOR_RANK0 = "rank 0"
    """Inside it the others wait for work that rank 0 does alone, which always gets the default timeout."""
    FOR_BACKGROUND = "background"
    """It waits for the background thread, whose stack then tells what the rank is doing."""


WAITS: dict[CodeType, Waits] = {}
ENGINE_CALLS: dict[CodeType, str] = {}


def waits(kind: Waits) -> Callable[[F], F]:
    """Mark a function that blocks. `FOR_RANKS` counts only while that function is the innermost Python frame."""
    return _registering(WAITS, kind)


def engine_call(name: str) -> Callable[[F], F]:
    """Mark a call that every rank must make, with the name that a report gives it."""
    return _registering(ENGINE_CALLS, name)


def frames_of(thread: int) -> list[tuple[FrameType, int]]:
    """Return another thread's frames with their lines, the innermost first.

    Python 3.11 may collect garbage while it makes a frame's object. A finalizer can then let that thread run on and
    free the frame, which crashes the process.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        top = sys._current_frames().get(thread)
        return list(traceback.walk_stack(top)) if top else []
    finally:
        if was_enabled:
            gc.enable()


def _registering(registry: dict[CodeType, Any], value: object) -> Callable[[F], F]:
    def register(function: F) -> F:
        registry[unwrap(function).__code__] = value
        return function

    return register
