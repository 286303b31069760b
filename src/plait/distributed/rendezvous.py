"""How the ranks that torchrun or srun has started find each other's store."""

import os
from datetime import timedelta

import torch.distributed as dist

from plait.distributed import slurm
from plait.distributed.rounds import restart_store
from plait.errors import PlaitError, RankLost, first_line


def torchrun_rendezvous(deadline: timedelta) -> tuple[dist.Store, int, int]:
    """The store, this process's rank, and the job's size."""
    shared, rank, size = next(dist.rendezvous("env://", timeout=deadline))
    return restart_store(shared, rank, size, deadline), rank, size


def srun_rendezvous(task: slurm.SlurmTask, deadline: timedelta) -> tuple[dist.Store, int, int]:
    try:
        shared = dist.TCPStore(task.host, task.port, task.size, task.hosts_the_store, deadline)
    except dist.DistError as error:
        if task.hosts_the_store and "EADDRINUSE" in str(error):
            raise PlaitError(f"Port {task.port} of {task.host} is in use. Name a free one in MASTER_PORT.") from error
        raise RankLost(
            f"srun's {task.size} tasks haven't all met at {task.host}:{task.port}: {first_line(error)} Every task must "
            "run plait. If the others know the first node by another name, set MASTER_ADDR."
        ) from error
    os.environ.update(LOCAL_RANK=str(task.local_rank), LOCAL_WORLD_SIZE=str(task.local_size))  # as other launchers do
    return dist.PrefixStore(f"plait/{task.step}", shared), task.rank, task.size
