"""The fast paths, and a record of what has become of each in this process.

The code that chooses a path notes its choice here, so a report tells what has run, and not what should have.
A compiled block must note nothing, or it would be compiled again whenever the record changes.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import StrEnum


class FastPath(StrEnum):
    """The values are what the log calls them. A path comes after those that it needs."""

    PACKING = "Packing"
    ATTENTION_BY_ROW = "Attention by row"
    CHUNKED_HEAD = "Running the head in chunks"
    MASKS_WITHOUT_SYNC = "Making masks without waiting for the GPU"
    FLASH_ATTENTION = "Flash attention"
    CUDNN_ATTENTION = "cuDNN's attention"
    KEPT_ATTENTION = "Keeping attention's output under recompute"
    COMPILE = "torch.compile"
    FUSED_LOSS = "The fused loss"
    FUSED_HEAD_GRADIENT = "Adding up the head's gradient inside its product"
    FUSED_OPTIMIZER = "The fused optimizer"
    OFFLOAD_OVERLAP = "Overlapping offload's transfers with compute"
    ONEDNN = "Multiplying through oneDNN"


@dataclass
class FastPathRecord:
    ran: set[str] = field(default_factory=set)
    skipped: dict[str, str] = field(default_factory=dict)
    """Why a path wasn't taken, the last time that it wasn't."""
    failed: dict[str, str] = field(default_factory=dict)


@dataclass
class _State:
    """Not a context variable, since a GPU's backward pass runs in a thread of its own."""

    record: FastPathRecord = field(default_factory=FastPathRecord)
    switched_off: FastPath | None = None


_state = _State()


def record_run(path: FastPath) -> None:
    _state.record.ran.add(path)


def record_failure(path: str, reason: str) -> None:
    _state.record.failed[path] = reason


def applies(path: FastPath, objection: str | None) -> bool:
    """Whether nothing speaks against a path. If something does, that is noted."""
    if objection is not None:
        _state.record.skipped[path] = objection
    return objection is None


def is_allowed(path: FastPath) -> bool:
    return path is not _state.switched_off


@contextmanager
def recording() -> Iterator[FastPathRecord]:
    """What is noted inside goes to a new record. Failures go to all, since a trial is made only once."""
    outer = _state.record
    _state.record = FastPathRecord(failed=outer.failed)
    try:
        yield _state.record
    finally:
        _state.record = outer


@contextmanager
def disabled(path: FastPath) -> Iterator[None]:
    """For those paths that ask `is_allowed` at each use."""
    _state.switched_off = path
    try:
        yield
    finally:
        _state.switched_off = None
