"""One rank of a contestant. Those on one GPU compile side by side, and then each has the GPUs to itself."""

import faulthandler
import gc
import os
import sys
import time
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from statistics import median

import torch

from benchmarks.gpu.contestants import Contestant
from benchmarks.gpu.workloads import Workload
from benchmarks.workloads import Row

WARM_UP = 2


@dataclass(frozen=True)
class Run:
    seconds: list[float]
    peaks: list[int]
    """Bytes allocated. Both are for each step after the warm-up."""
    losses: list[float]


def take_part(
    contestant: Contestant, workload: Workload, steps: list[list[Row]], referee: Connection, rank: int
) -> None:
    faulthandler.enable()
    if contestant.compiles and workload.ranks == 1:
        _rehearse(contestant, workload, steps[:1])
    referee.send("ready")
    port = referee.recv()
    if workload.ranks > 1 or contestant.settings.get("fsdp"):  # as torchrun would
        os.environ.update(
            RANK=str(rank), WORLD_SIZE=str(workload.ranks), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port)
        )
        os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(workload.ranks))
        torch.cuda.set_device(rank)
    started = time.perf_counter()
    run = timed(contestant, workload, steps)
    progress = f"{median(run.seconds):.3f} s a step, {time.perf_counter() - started:.0f} s in all"
    if rank == 0:
        print(f"  {contestant.name}: {progress}", file=sys.stderr, flush=True)
    referee.send(run)


def timed(contestant: Contestant, workload: Workload, steps: list[list[Row]]) -> Run:
    ends, peaks, losses = [], [], []

    def stepped(loss: float) -> None:
        torch.cuda.synchronize()
        if len(ends) < WARM_UP:
            gc.collect()  # what building the model has left behind
        ends.append(time.perf_counter())
        peaks.append(torch.cuda.max_memory_allocated())
        losses.append(loss)
        torch.cuda.reset_peak_memory_stats()

    contestant.train(workload, steps, stepped, **contestant.settings)
    return Run([ends[step] - ends[step - 1] for step in range(WARM_UP, len(ends))], peaks[WARM_UP:], losses)


def _rehearse(contestant: Contestant, workload: Workload, steps: list[list[Row]]) -> None:
    """Fills the compiler's cache. What is left out, when the others have taken the memory, the warm-up compiles."""
    if contestant.compiles == "blocks":
        workload = replace(workload, sizes=workload.sizes | {"num_hidden_layers": 2})
    try:
        contestant.train(workload, steps, lambda loss: None, **contestant.settings)
    except Exception as error:  # a real fault comes again in the timed run
        print(f"  {contestant.name} has left its rehearsal with {type(error).__name__}", file=sys.stderr, flush=True)
    gc.collect()
    torch.cuda.empty_cache()
