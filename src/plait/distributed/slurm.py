"""What srun tells a task about itself. This loads no torch, so the command can ask at once."""

import os
import re
import subprocess
from contextlib import suppress
from typing import NamedTuple

import psutil

from plait.distributed import torchrun

# The ports lie below torchrun's, and below those that Linux hands out by itself. Their number is a prime.
_FIRST_PORT, _PORTS = 15000, 12007
_PORTS_OF_A_JOB = 101


class SlurmTask(NamedTuple):
    rank: int
    size: int
    local_rank: int
    local_size: int
    node: int
    step: str
    """As Slurm writes it: the job's number, a dot, and the step's."""

    @property
    def hosts_the_store(self) -> bool:
        """Rank 0 needn't be on the first node."""
        return (self.node, self.local_rank) == (0, 0)

    @property
    def host(self) -> str:
        first_of_ranges = re.sub(r"\[(\d+)[^]]*]", r"\1", os.environ["SLURM_STEP_NODELIST"])
        return os.environ.get("MASTER_ADDR") or first_of_ranges.split(",")[0]

    @property
    def port(self) -> int:
        """The user's, or one that `srun --resv-ports` has set aside, or else one that follows from the step."""
        if given := re.match(r"\d+", os.environ.get("MASTER_PORT") or os.environ.get("SLURM_STEP_RESV_PORTS", "")):
            return int(given[0])
        job, step = map(int, self.step.split("."))
        return _FIRST_PORT + (job * _PORTS_OF_A_JOB + step) % _PORTS


def slurm_task() -> SlurmTask | None:
    """This process, if srun has started it as one of several ranks."""
    size = int(os.environ.get("SLURM_STEP_NUM_TASKS", "1"))
    if size == 1 or torchrun.has_rank_variables() or _runs_alone():
        return None
    rank, local_rank, node = (int(os.environ[f"SLURM_{name}"]) for name in ("PROCID", "LOCALID", "NODEID"))
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ["SLURM_STEP_TASKS_PER_NODE"])  # such as 8(x3),4
    local_sizes = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    step = f"{os.environ['SLURM_JOB_ID']}.{os.environ['SLURM_STEP_ID']}"
    return SlurmTask(rank, size, local_rank, local_sizes[node], node, step)


def slurm_hides_gpus(visible: int) -> bool:
    """Whether the node has a GPU for each task, though a task sees fewer, as under `--gpus-per-task`."""
    own = slurm_task()
    return own is not None and 0 < visible < own.local_size <= int(os.environ.get("SLURM_GPUS_ON_NODE", "0"))


def cancel_slurm_step() -> None:
    """Unlike torchrun, srun lets the other tasks run on when one has failed."""
    if own := slurm_task():
        with suppress(OSError, subprocess.TimeoutExpired):  # a container may lack Slurm's commands
            subprocess.run(["scancel", "--signal=KILL", own.step], capture_output=True, timeout=10)


def _runs_alone() -> bool:
    """A batch script inherits the variables of the step that has submitted it, and `srun --pty` opens one shell."""
    with suppress(psutil.Error):
        for parent in psutil.Process().parents():
            if re.match(r"slurmstepd: \[\d+\.(batch|interactive)", " ".join(parent.cmdline())):
                return True
    # The steps that such a shell starts inherit this variable too, but have no terminal.
    is_in_a_shell = "SLURM_PTY_PORT" in os.environ and os.environ.get("SLURM_TASK_PID") != str(os.getpid())
    return is_in_a_shell and psutil.Process().terminal() is not None
