"""The ranks of one job: joining them, and the device that each works on."""

import atexit
import logging
import os
import time
from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

import torch
import torch.distributed as dist

from plait.errors import Refusal

DeviceType = Literal["cpu", "cuda"]

DEADLINE = timedelta(minutes=10)
"""How long a rank waits for the others."""


@dataclass(frozen=True)
class Job:
    rank: int
    size: int
    device: torch.device


def under_torchrun() -> bool:
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))


def running_ranks() -> int | None:
    """The size of the job that this process belongs to; `None` if it was started alone."""
    if under_torchrun():
        return int(os.environ["WORLD_SIZE"])
    if dist.is_initialized() and dist.get_world_size() > 1:
        return dist.get_world_size()
    return None


def local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def pick_device(wanted: str | None, ranks: int) -> DeviceType:
    """The kind of device for `ranks` ranks on this machine: GPUs, if it has any."""
    if wanted not in (None, "cpu", "cuda"):
        raise Refusal(f"The device is {wanted!r}; it takes 'cpu' or 'cuda'.")
    gpus = torch.cuda.device_count()
    if wanted == "cpu" or (wanted is None and not gpus):
        return "cpu"
    if gpus < ranks:
        fewer = (
            f"Make the layout's axes multiply to {gpus}, as layout.data={gpus} alone does, or set" if gpus else "Set"
        )
        raise Refusal(
            f"This job needs {ranks} GPU(s) on this machine, one for each rank, and {gpus} are visible. "
            f"{fewer} train.device=cpu (device='cpu' in Python)."
        )
    return "cuda"


def connect(store: dist.Store, rank: int, size: int, device: DeviceType) -> None:
    if device == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
    # Agreements travel over gloo on GPUs too, where they would otherwise wait for queued kernels.
    backend = "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=DEADLINE)
    if rank:
        logging.getLogger("plait").setLevel(logging.ERROR)  # every rank would say the same
    # A rank that ended at once would break the connections that the others are still making.
    dist.all_reduce(torch.zeros(1))


_torchrun_store: dist.Store | None = None


def join(device: str | None = None) -> Job:
    """The job that this process is a rank of. A process started alone becomes a job of one."""
    global _torchrun_store
    if not dist.is_initialized():
        if under_torchrun():
            store, rank, size = next(dist.rendezvous("env://", timeout=DEADLINE))
            _torchrun_store = dist.PrefixStore(f"plait/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
            connect(_torchrun_store, rank, size, pick_device(device, local_ranks()))
        else:
            connect(dist.HashStore(), 0, 1, pick_device(device, 1))
        atexit.register(_leave_at_exit)
    on_gpus = "nccl" in dist.get_backend_config() and torch.cuda.is_available()
    if pick_device(device or ("cuda" if on_gpus else "cpu"), 1) == "cpu":
        return Job(dist.get_rank(), dist.get_world_size(), torch.device("cpu"))
    if not on_gpus:
        raise Refusal("This job's ranks were started on the CPU. Start them with device='cuda'.")
    return Job(dist.get_rank(), dist.get_world_size(), torch.device("cuda", torch.cuda.current_device()))


def leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _leave_at_exit() -> None:
    leave()
    # gloo's threads need the interpreter to let go of their last tensors, and abort the process if it has ended.
    time.sleep(0.1)


def first_to_fail() -> bool:
    """Whether this rank should show its error: under torchrun, only one of the ranks that fail does."""
    if _torchrun_store is None:
        return os.environ.get("LOCAL_RANK", "0") == "0" or dist.is_initialized()
    return _torchrun_store.add("failures", 1) == 1
