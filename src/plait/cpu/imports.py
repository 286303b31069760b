"""Importing torch and transformers without the garbage collector, which would take a seventh of that time."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_stays_frozen = False


@contextmanager
def keep_imports_frozen() -> Iterator[None]:
    """Hide what `paused_gc` imports in this block from all later collections, since a full one takes up to a second.

    Only around plait's own code, since a program's objects would be frozen too, and their cycles never freed.
    """
    global _stays_frozen
    _stays_frozen = True
    atexit.register(gc.unfreeze)  # or Triton's bindings report all that is frozen as leaked
    try:
        yield
    finally:
        _stays_frozen = False


@contextmanager
def paused_gc(module: str) -> Iterator[None]:
    """Imports make many objects and no garbage, so these go to the oldest generation unseen.

    Nothing is done if `module`, which the block imports, is there already. Counting frozen objects takes long.
    """
    # The program may manage the collector.
    if module in sys.modules or not gc.isenabled() or (not _stays_frozen and gc.get_freeze_count()):
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if not _stays_frozen:
            gc.unfreeze()
        gc.enable()
