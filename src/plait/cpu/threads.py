"""How many threads a rank computes with, and on which of the machine's cores they run."""

import os
from collections import defaultdict
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil
import torch


def use_share_of_cores(local_ranks: int) -> None:
    """Give an offloaded optimizer this rank's share of the cores, where torchrun has left the rank one thread."""
    if torch.get_num_threads() == 1:
        torch.set_num_threads(max(1, (len(_cores()) or os.cpu_count() or 1) // local_ranks))


def pin_threads(local_rank: int, local_ranks: int) -> None:
    """If the ranks' threads fill the machine, pin each rank's to neighbouring cores, near its memory."""
    threads, cores = torch.get_num_threads(), _cores()
    if min(threads, local_ranks) > 1 and threads == len(cores) // local_ranks and "OMP_PROC_BIND" not in os.environ:
        first = threads * local_rank
        for thread in psutil.Process().threads():
            with suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, [number for core in cores[first : first + threads] for number in core])


def keep_gloo_from_preempting() -> None:
    """Have gloo's threads wait their turn, if this rank computes on one core.

    One that interrupts the rank in the middle of a send spins on the rank's lock for the rest of its time slice.
    """
    if torch.get_num_threads() == 1:
        for thread in Path("/proc/self/task").glob("*"):
            with suppress(OSError):
                is_gloos = (thread / "comm").read_bytes().startswith(b"gloo_tcp_loop")
                if is_gloos and os.sched_getscheduler(int(thread.name)) == os.SCHED_OTHER:
                    os.sched_setscheduler(int(thread.name), os.SCHED_BATCH, os.sched_param(0))


def share_with_own_core(local_ranks: int) -> float:
    """Return the share of the ranks' threads that can run at once, if each rank has as many as this one."""
    threads = torch.get_num_threads()
    return min(1, max(threads, processors()) / (threads * local_ranks))


def processors() -> int:
    """Count the logical processors that this process began with."""
    return sum(map(len, _cores())) or os.cpu_count() or 1


@cache
def _cores() -> list[list[int]]:
    """List the physical cores that this process began with, socket by socket, each as its logical processors."""
    cores = defaultdict(list)
    with suppress(OSError, AttributeError):  # only Linux tells
        for number in os.sched_getaffinity(0):
            folder = Path(f"/sys/devices/system/cpu/cpu{number}/topology")
            cores[tuple(int((folder / name).read_text()) for name in ("physical_package_id", "core_id"))].append(number)
    return [cores[place] for place in sorted(cores)]
