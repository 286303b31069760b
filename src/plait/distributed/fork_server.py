"""The process that local ranks are forked from. This module doesn't import torch, so both can load it at once."""

import multiprocessing
import tempfile
from multiprocessing import forkserver
from multiprocessing.context import ForkServerContext

from plait.cpu.allocator import malloc_tunables
from plait.errors import Refusal

PRELOAD = ["plait.training.preload"]
"""The server imports these once, which starts eight ranks in a second, not in thirty."""


def start() -> ForkServerContext:
    """Start the server unless it is running, and don't wait for its imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOAD)
    try:
        with malloc_tunables():
            forkserver.ensure_running()
    except OSError as error:
        raise Refusal(
            f"Ranks can't be started through a socket in {tempfile.gettempdir()}: {error}. "
            "Set TMPDIR to a local folder with a short path, such as /tmp."
        ) from error
    return context
