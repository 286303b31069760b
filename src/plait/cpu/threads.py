"""Which of a machine's cores a rank computes on."""

import os
from collections import defaultdict
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil
import torch

from plait.distributed.job import local_ranks


def use_share_of_cores() -> None:
    """For an optimizer on the host. torchrun leaves each rank one thread."""
    if torch.get_num_threads() == 1:
        torch.set_num_threads(max(1, (len(_cores()) or os.cpu_count() or 1) // local_ranks()))


def pin_threads() -> None:
    """Where the ranks' teams of threads fill the machine, keep each team on neighbouring cores, near its memory."""
    threads, cores, ranks = torch.get_num_threads(), _cores(), local_ranks()
    if min(threads, ranks) > 1 and threads == len(cores) // ranks and "OMP_PROC_BIND" not in os.environ:
        first = threads * int(os.environ.get("LOCAL_RANK", "0"))
        for thread in psutil.Process().threads():
            with suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, [number for core in cores[first : first + threads] for number in core])


@cache
def _cores() -> list[list[int]]:
    """The physical cores that this process began with, socket by socket, each with its processors' numbers."""
    cores = defaultdict(list)
    with suppress(OSError, AttributeError):  # only Linux tells
        for number in os.sched_getaffinity(0):
            folder = Path(f"/sys/devices/system/cpu/cpu{number}/topology")
            cores[tuple(int((folder / name).read_text()) for name in ("physical_package_id", "core_id"))].append(number)
    return [cores[place] for place in sorted(cores)]
