"""This machine as the planner sees it: its measured rates, and whether it has what a request asks to try."""

import os
import platform
import re
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from plait.config.hardware import GPUS, HERE, Hardware, gpu_named, gpu_with
from plait.config.layout import format_bytes
from plait.config.recipe import Recipe
from plait.cpu.threads import processors
from plait.distributed import environment, job, memory
from plait.distributed.launch import launch_apart
from plait.distributed.sync import run_on_all, run_on_rank0
from plait.errors import Refusal
from plait.resolve.peak_flops import fastest, matmul_rate
from plait.tools.planner.measurements import Measurement, read_measurements
from plait.tools.planner.request import PlanRequest

_SOCKET_COPIES = 20
"""Sending a byte over gloo and receiving another takes a core as long as moving so many through memory."""
_NOMINAL_MEMORY = 1.1
"""A GPU's nominal memory may be this many times what CUDA reports."""
_WAS_BUSY = 1.3
"""If a rate is now this many times the one that was kept, the machine is taken to have been busy then."""


def measure_hardware(device: str, dtype: torch.dtype, is_trying: bool = False) -> Hardware:
    """Rank 0 answers for all. Kept measurements correct the estimates that their rates give, so those rates stay.

    Only before trials are they measured again, on a GPU by another process, so that this one holds none of it.
    """
    _, known = measurements_on(HERE, device, dtype)
    measure = partial(run_on_rank0, "plan", partial(_rates, torch.device(device), dtype))
    if known and not is_trying:
        rates = known[0].rates
    elif is_trying and device == "cuda":
        rates = launch_apart(measure, job.running_ranks() or 1, "cuda", job.hang_timeout())
    else:
        rates = measure()
    if known and all(now < _WAS_BUSY * then for now, then in zip(rates, known[0].rates, strict=True)):
        rates = known[0].rates
    return run_on_rank0("plan", partial(_gpus if device == "cuda" else _cores, *rates))


def measurements_on(name: str, device: str, dtype: torch.dtype) -> tuple[str, list[Measurement]]:
    """Return the key under which this hardware's measurements are kept, and those that rank 0 has."""

    def read() -> tuple[str, list[Measurement]]:
        title = name if name != HERE else torch.cuda.get_device_name(0) if device == "cuda" else _processor()
        key = f"{title} in {str(dtype).removeprefix('torch.')}"
        return key, [each for each in read_measurements() if each.hardware == key]

    return run_on_rank0("plan", read)


def table_gpu_here(device: str) -> Hardware | None:
    """Return the table's entry for this machine's GPU, if it has one."""

    def find() -> Hardware | None:
        if device != "cuda" or not (like := gpu_named(torch.cuda.get_device_name(0))):
            return None
        size = memory.capacity(torch.device("cuda", 0))
        same_chip = (gpu for gpu in GPUS.values() if gpu.name.startswith(like.name))
        return min(same_chip, key=lambda gpu: abs(gpu.memory - size))

    return run_on_rank0("plan", find)


def on_this_machine(request: PlanRequest) -> PlanRequest:
    """Fit a request to the ranks that would try it, or refuse one that describes other ranks or hardware."""
    recipe, device = request.recipe, job.pick_device(request.recipe.train.device, 1)
    if request.hardware not in (None, HERE) and table_gpu_here(device) is not GPUS[str(request.hardware)]:
        found = f"whose GPU is {torch.cuda.get_device_name(0)}" if device == "cuda" else "which has no GPU"
        raise Refusal(
            f"--try runs on this machine, {found}, so it can't measure --hardware {request.hardware}. "
            "Leave out --hardware to measure here, or --try to estimate for that GPU."
        )
    ranks = request.ranks or job.running_ranks()
    if not (ranks or request.memory):
        ranks = job.fit_layout_to_job(recipe.layout.as_layout(), device).ranks
    check_ranks_are_here(recipe, ranks or 1)
    run_on_all("plan", partial(_check_memory_is_here, request, device, ranks or 1))
    return replace(request, ranks=ranks, hardware=HERE)


def check_ranks_are_here(recipe: Recipe, ranks: int) -> None:
    elsewhere = f"Start it on {ranks:,} ranks with torchrun or srun, or leave --try out to estimate."
    if running := job.running_ranks():
        if ranks != running:
            raise Refusal(f"--try runs on this job's {running} rank(s), not on {ranks:,}. Leave --ranks out.")
        run_on_all("plan", lambda: job.pick_device(recipe.train.device, job.local_ranks()))
    elif job.pick_device(recipe.train.device, 1) == "cuda":
        if ranks > (gpus := torch.cuda.device_count()):
            raise Refusal(f"--try can't run {ranks:,} ranks on this machine's {gpus} GPU(s). {elsewhere}")
    elif ranks > processors() and recipe.train.device is None:
        raise Refusal(
            f"--try can't run {ranks:,} ranks on this machine, which has {processors()} core(s) and no GPU. "
            f"{elsewhere} To let ranks share the cores, set train.device=cpu."
        )
    else:
        environment.check_local_ranks(ranks)


def _check_memory_is_here(request: PlanRequest, device: str, ranks: int) -> None:
    local = job.local_ranks() if job.running_ranks() else ranks
    host = environment.host_memory(local).total // local
    own = memory.capacity(torch.device("cuda", 0)) if device == "cuda" else host
    for flag, given, found in (("--memory", request.memory, own), ("--host-memory", request.host_memory, host)):
        if given and given > _NOMINAL_MEMORY * found:
            raise Refusal(
                f"--try runs on this machine, which has {format_bytes(found)} for each of {local} rank(s), so it can't "
                f"measure {flag} {format_bytes(given)}. Give less, or leave --try out to estimate."
            )


def _cores(flops: float, bandwidth: float) -> Hardware:
    """The cores of all of a job's machines count as one machine's."""
    cores, machines = _own_cores(), max(1, (job.running_ranks() or 1) // job.local_ranks())
    if task := environment.slurm_task():  # each task may see only its own
        cores = max(cores, torch.get_num_threads() * task.local_size)
    total = environment.host_memory().total
    return Hardware(
        name=HERE,
        description=f"this machine's {cores} core(s), each measured at {flops / 1e9:,.0f} GFLOP/s",
        device="cpu",
        memory=machines * total,
        narrow_flops=flops,
        wide_flops=flops,
        bandwidth=bandwidth,
        link=bandwidth / _SOCKET_COPIES,
        network=bandwidth / _SOCKET_COPIES,
        host_link=bandwidth / 2,
        host_memory=total,
        per_machine=machines * cores,
        threads=torch.get_num_threads() if _are_threads_fixed() else None,
    )


def _are_threads_fixed() -> bool:
    """Tell whether each rank would have this process's threads, as under torchrun, and not a share of them."""
    return bool(job.running_ranks()) or "OMP_NUM_THREADS" in os.environ


def _own_cores() -> int:
    return max(torch.get_num_threads(), processors() * _are_threads_fixed())


def _gpus(flops: float, bandwidth: float) -> Hardware:
    """Links can't be measured by one process, so they are those of the table's nearest GPU."""
    device, count = torch.device("cuda", 0), max(torch.cuda.device_count(), job.local_ranks())
    title = torch.cuda.get_device_name(device)
    like = next((gpu for name, gpu in GPUS.items() if name in title.lower()), gpu_with(0))
    return replace(
        like,
        name=HERE,
        description=f"this machine's {title}, measured at {flops / 1e12:,.0f} TFLOP/s, with the links of {like.name}",
        memory=memory.capacity(device),
        narrow_flops=flops,
        wide_flops=flops,
        bandwidth=bandwidth,
        host_memory=environment.host_memory().total / count,
        per_machine=count,
    )


def _rates(device: torch.device, dtype: torch.dtype) -> tuple[float, float]:
    """Measure the FLOP/s of matmuls, and the bandwidth on tensors that no cache holds, for one GPU or core.

    All cores are measured at once, since they may share caches, memory and even their arithmetic.
    """
    total, term = torch.ones(2, 2**24 if device.type == "cpu" else 2**26, device=device)
    count, threads = _own_cores() if device.type == "cpu" else 1, torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        return matmul_rate(device, dtype) / count, 3 * total.nbytes / fastest(lambda: total.add_(term), device) / count
    finally:
        torch.set_num_threads(threads)


def _processor() -> str:
    """Machines that share a home folder share their measurements if they have the same processor."""
    name = platform.machine()
    with suppress(OSError, IndexError):  # only Linux tells, and not for every architecture
        name = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    return f"{name} with {torch.backends.cpu.get_cpu_capability()}"
