"""Copying tensors straight from another rank on this machine, with Linux's cross memory attach, as MPI does.

gloo sends even those through TCP, which takes several times the processor time of one copy.
"""

import ctypes
import os
import secrets
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from plait.errors import RankLost


def readable_processes(group: dist.ProcessGroup) -> list[int] | None:
    """Return each rank's process id, if all can read each other's memory. This is a collective, and the self-test.

    They can't on several machines, nor where the system forbids it, as Yama's `ptrace_scope` and some containers do.
    """

    def from_all(*numbers: int) -> list[list[int]]:
        gathered = torch.empty((group.size(), len(numbers)), dtype=torch.int64, device="cpu")
        dist.all_gather(list(gathered), gathered.new_tensor(numbers), group)
        return gathered.tolist()

    def finds(process: int, address: int, expected: int) -> bool:
        found = torch.zeros_like(token)
        return _read(process, address, found) and found.item() == expected

    token, place = torch.tensor([1 + secrets.randbits(62)], device="cpu"), _namespace()
    ranks = from_all(os.getpid(), token.data_ptr(), int(token), *place)
    # Elsewhere, a rank's id would name some unrelated process.
    are_together = any(place) and all(tuple(rank[3:]) == place for rank in ranks)
    can_read = are_together and all(finds(*rank[:3]) for rank in ranks)
    return [rank[0] for rank in ranks] if all(able for (able,) in from_all(can_read)) else None


def read(process: int, address: int, into: Tensor) -> None:
    """Fill a contiguous tensor with what lies at an address of another rank."""
    if not _read(process, address, into):
        reason = os.strerror(ctypes.get_errno())
        raise RankLost(f"Rank {dist.get_rank()} can't read the tensors of a rank that has failed or ended ({reason}).")


def _read(process: int, address: int, into: Tensor) -> bool:
    assert into.is_cpu and into.is_contiguous()
    span, done = ctypes.c_size_t * 2, 0
    while left := into.nbytes - done:  # a call copies at most 2 GiB
        copied = _process_vm_readv()(process, span(into.data_ptr() + done, left), 1, span(address + done, left), 1, 0)
        if copied <= 0:
            return False
        done += copied
    return True


def _namespace() -> tuple[int, int]:
    """Return what identifies this machine and its process ids, or zeros on a system without cross memory attach."""
    try:
        _process_vm_readv()
        boot = Path("/proc/sys/kernel/random/boot_id").read_text(encoding="ascii").replace("-", "")
        return int(boot[:15], 16), Path("/proc/self/ns/pid").stat().st_ino
    except (OSError, AttributeError):
        return 0, 0


@cache
def _process_vm_readv() -> Any:
    function = ctypes.CDLL(None, use_errno=True).process_vm_readv
    spans: list[Any] = [ctypes.c_void_p, ctypes.c_ulong]
    function.argtypes, function.restype = [ctypes.c_int, *spans, *spans, ctypes.c_ulong], ctypes.c_ssize_t
    return function
