"""How much memory a rank has, and the most that it has used."""

import os
import re
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from plait import compat
from plait.distributed import environment
from plait.distributed.job import local_ranks

_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")


def use_expandable_segments() -> None:
    """Micro-batches differ in length, which fragments fixed segments. A user's own settings are left as they are."""
    if not any(name in os.environ for name in _ALLOCATOR_VARIABLES):
        os.environ[_ALLOCATOR_VARIABLES[0]] = settings = "expandable_segments:True"
        compat.set_allocator_settings(settings)


def capacity(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return environment.host_memory(local_ranks()).total // local_ranks()


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    return environment.host_memory(local_ranks()).available // local_ranks()


def allocated(device: torch.device) -> int:
    """The CPU has no memory of its own to measure."""
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else 0


def peak(device: torch.device) -> int:
    """Bytes so far: allocated on a GPU, resident on the CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "linux":
        # Linux's getrusage would start from the peak of whichever program started this one.
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


@contextmanager
def naming_remedies() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        error.add_note(
            "To need less memory, set a lower layout.micro_batch_tokens, layout.recompute=1, "
            "layout.offload=auto or, on several ranks, layout.zero=3. With offload=auto, lower layout.device_memory."
        )
        raise
