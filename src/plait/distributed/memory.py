"""A rank's memory: how much it has, the most that it has used, and keeping what it has got."""

import ctypes
import platform
import re
import resource
import sys
from pathlib import Path

import psutil
import torch

from plait.distributed.job import local_ranks

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def keep_freed_pages() -> None:
    """Make this process reuse freed memory, as torch does on GPUs.

    glibc hands every large tensor back to the kernel, and each step then pays to fault the same pages in again.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


def capacity(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total // local_ranks()


def peak(device: torch.device) -> int:
    """Bytes so far: allocated on a GPU, resident on the CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "linux":
        # Linux's getrusage would start from the peak of whichever program started this one.
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
