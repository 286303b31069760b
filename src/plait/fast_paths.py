"""The fast paths, and a record of what has become of each in this process.

The code that chooses a path records its choice here, so `plait check` reports what has run, and not what should have.
A compiled block must record nothing, or it would be compiled again whenever the record changes.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import StrEnum


class FastPath(StrEnum):
    """A fast path, whose value is its name in the log. Each is listed after those that it needs."""

    PACKING = "Packing"
    ATTENTION_BY_ROW = "Attention by row"
    SHARED_PREFIXES = "Computing a shared prefix once"
    CHUNKED_HEAD = "Running the head in chunks"
    LAST_LAYER_AT_TARGETS = "Running the last layer only where it predicts targets"
    GROUPED_EXPERTS = "Running experts in grouped products"
    MASKS_WITHOUT_SYNC = "Making masks without waiting for the GPU"
    FLASH_ATTENTION = "Flash attention"
    CUDNN_ATTENTION = "cuDNN's attention"
    EFFICIENT_ATTENTION = "Memory-efficient attention"
    KEPT_ATTENTION = "Keeping attention's output under recompute"
    RECURRENT_KERNELS = "Running recurrent layers in their makers' kernels"
    TORCH_GROUPED_MM = "torch's grouped matmul"
    TRITON_GROUPED_MM = "The grouped matmul in Triton"
    COMPILE = "torch.compile"
    FUSED_LOSS = "The fused loss"
    FUSED_HEAD_GRADIENT = "Adding up the head's gradient inside its product"
    FUSED_OPTIMIZER = "The fused optimizer"
    OFFLOAD_OVERLAP = "Overlapping offload's transfers with compute"
    DECODE_GRAPH = "Replaying decode steps as CUDA graphs"
    FUSED_POINTWISE = "The CPU's fused RMSNorm and SwiGLU"
    ONEDNN = "Multiplying through oneDNN"


@dataclass
class FastPathRecord:
    """Which fast paths have run, and why others were skipped or have failed."""

    ran: set[str] = field(default_factory=set)
    skipped: dict[str, str] = field(default_factory=dict)
    """The latest reason for which each path was skipped."""
    failed: dict[str, str] = field(default_factory=dict)


@dataclass
class FastPathState:
    """The process has one. A context variable wouldn't reach the thread in which a GPU's backward pass runs."""

    record: FastPathRecord = field(default_factory=FastPathRecord)
    disabled: FastPath | None = None


state = FastPathState()


def record_run(path: FastPath) -> None:
    state.record.ran.add(path)


def record_failure(path: str, reason: str) -> None:
    state.record.failed[path] = reason


def applies(path: FastPath, skip_reason: str | None) -> bool:
    """Return whether there is no reason to skip a path. If there is one, record it."""
    if skip_reason is not None:
        state.record.skipped[path] = skip_reason
    return skip_reason is None


def is_allowed(path: FastPath) -> bool:
    return path is not state.disabled


@contextmanager
def recording() -> Iterator[FastPathRecord]:
    """Start a new record for this block. Failures are shared by all records, since a self-test runs only once."""
    outer = state.record
    state.record = FastPathRecord(failed=outer.failed)
    try:
        yield state.record
    finally:
        state.record = outer


@contextmanager
def disabled(path: FastPath) -> Iterator[None]:
    """Switch a path off inside this block, to see whether it causes a fault. The path must check at each use."""
    state.disabled = path
    try:
        yield
    finally:
        state.disabled = None
