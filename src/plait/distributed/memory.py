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
    """Keep micro-batches of varying length from fragmenting GPU memory, unless the user has set the allocator up."""
    if not any(name in os.environ for name in _ALLOCATOR_VARIABLES):
        os.environ[_ALLOCATOR_VARIABLES[0]] = settings = "expandable_segments:True"
        compat.set_allocator_settings(settings)


def capacity(device: torch.device) -> int:
    """Return the bytes that this rank has in all: its GPU's, or its share of the host's."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return environment.host_memory(local_ranks()).total // local_ranks()


def free_memory(device: torch.device) -> int:
    """Return the bytes that this rank can still allocate, those in torch's cache included."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    return environment.host_memory(local_ranks()).available // local_ranks()


def allocated(device: torch.device) -> int:
    """Return the bytes allocated on a GPU, and 0 on the CPU, whose allocator keeps no count."""
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else 0


def peak(device: torch.device) -> int:
    """Return the most bytes so far that were allocated on a GPU, or resident on the CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "linux":
        # Linux's getrusage would start from the peak of whichever program started this one.
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


@contextmanager
def with_oom_advice() -> Iterator[None]:
    """Call `add_oom_advice` on an error that leaves this block."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        add_oom_advice(error)
        raise


def add_oom_advice(error: BaseException) -> None:
    """If `error` is an out-of-memory error, add a note on the settings that save memory."""
    if isinstance(error, torch.OutOfMemoryError):
        error.add_note(
            "To need less memory, set a lower layout.micro_batch_tokens, layout.recompute=1, "
            "layout.offload=auto or, on several ranks, layout.zero=3. With offload=auto, lower layout.device_memory. "
            "For a long row, add layout.tile_tokens=4096 and layout.offload_activations=true to layout.recompute=1, "
            "then layout.recompute_attention=true, or share it between ranks with layout.context. "
            "For a mixture of experts on several ranks, raise layout.expert. "
            "If no layout is enough, set optimizer.name=adamw8bit, or else model.lora=true. "
            "Under LoRA, set model.quantize=int8 or nf4. `plait plan` names the least drastic of these that fits."
        )
