"""Importing torch and transformers without the garbage collector, which would take a seventh of that time."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def paused_gc(module: str) -> Iterator[None]:
    """Imports make many objects and no garbage, so these go to the oldest generation unseen.

    Nothing is done if `module`, which the block imports, is there already. Counting frozen objects takes long.
    """
    if module in sys.modules or not gc.isenabled() or gc.get_freeze_count():  # the program may manage the collector
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.unfreeze()
        gc.enable()
