"""Names for the parts of a step, which show in a profile. Otherwise they cost nothing."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Literal

from torch.profiler import record_function

Phase = Literal["data", "generation", "forward", "loss", "backward", "update", "waiting", "other"]
PREFIX = "plait: "

_are_marked = False
"""Not a context variable, since a GPU's backward runs in a thread of torch's."""


@contextmanager
def phase(name: Phase) -> Iterator[None]:
    """Time counts for the innermost one."""
    with record_function(PREFIX + name) if _are_marked else nullcontext():
        yield


@contextmanager
def marking() -> Iterator[None]:
    global _are_marked
    _are_marked = True
    try:
        with phase("other"):
            yield
    finally:
        _are_marked = False
