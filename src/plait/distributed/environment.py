"""What torchrun, Slurm and the machine tell a process. This imports no torch, so the command can ask at once."""

import os
import re
import resource
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from plait.errors import Refusal

# --- torchrun ---


def is_under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def torchrun_may_restart() -> bool:
    return os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"


def has_rank_variables() -> bool:
    """Return whether torchrun, or a launcher that sets the same variables, has made this process a rank."""
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))


# --- Slurm ---

# The ports lie below torchrun's, and below those that Linux hands out by itself. Their number is a prime.
_FIRST_PORT, _PORTS = 15000, 12007
_PORTS_OF_A_JOB = 101


class SlurmTask(NamedTuple):
    """One of the processes that srun has started."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    node: int
    step: str
    """The step's id as Slurm writes it: the job's number, a dot, and the step's."""

    @property
    def hosts_the_store(self) -> bool:
        """Whether this is the first task of the first node, which needn't be rank 0."""
        return (self.node, self.local_rank) == (0, 0)

    @property
    def host(self) -> str:
        first_of_ranges = re.sub(r"\[(\d+)[^]]*]", r"\1", os.environ["SLURM_STEP_NODELIST"])
        return os.environ.get("MASTER_ADDR") or first_of_ranges.split(",")[0]

    @property
    def port(self) -> int:
        """The store's port: the user's, one from `srun --resv-ports`, or else one derived from the step's id."""
        if given := re.match(r"\d+", os.environ.get("MASTER_PORT") or os.environ.get("SLURM_STEP_RESV_PORTS", "")):
            return int(given[0])
        job, step = map(int, self.step.split("."))
        return _FIRST_PORT + (job * _PORTS_OF_A_JOB + step) % _PORTS


def slurm_task() -> SlurmTask | None:
    """Describe this process, if srun has started it as one of several ranks."""
    size = int(os.environ.get("SLURM_STEP_NUM_TASKS", "1"))
    if size == 1 or has_rank_variables() or _has_inherited_step():
        return None
    rank, local_rank, node = (int(os.environ[f"SLURM_{name}"]) for name in ("PROCID", "LOCALID", "NODEID"))
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ["SLURM_STEP_TASKS_PER_NODE"])  # such as 8(x3),4
    local_sizes = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    step = f"{os.environ['SLURM_JOB_ID']}.{os.environ['SLURM_STEP_ID']}"
    return SlurmTask(rank, size, local_rank, local_sizes[node], node, step)


def slurm_hides_gpus(visible: int) -> bool:
    """Return whether the node has a GPU for each task, though a task sees fewer, as under `--gpus-per-task`."""
    own = slurm_task()
    return own is not None and 0 < visible < own.local_size <= int(os.environ.get("SLURM_GPUS_ON_NODE", "0"))


def cancel_slurm_step() -> None:
    """Kill all tasks of this step. Unlike torchrun, srun lets the others run on when one has failed."""
    if own := slurm_task():
        with suppress(OSError, subprocess.TimeoutExpired):  # a container may lack Slurm's commands
            # Without --ctld, scancel calls each node itself, and may die with this task before it has called all.
            subprocess.run(["scancel", "--ctld", "--signal=KILL", own.step], capture_output=True, timeout=10)


def _has_inherited_step() -> bool:
    """A batch script inherits the variables of the step that has submitted it, and `srun --pty` opens one shell."""
    with suppress(psutil.Error):
        for parent in psutil.Process().parents():
            if re.match(r"slurmstepd: \[\d+\.(batch|interactive)", " ".join(parent.cmdline())):
                return True
    # The steps that such a shell starts inherit this variable too, but have no terminal.
    is_in_a_shell = "SLURM_PTY_PORT" in os.environ and os.environ.get("SLURM_TASK_PID") != str(os.getpid())
    return is_in_a_shell and psutil.Process().terminal() is not None


# --- The machine ---

_PROCESS = Path("/proc/self")
_CGROUP_FILES = {
    "cgroup2": (("memory.max", "memory.high"), "memory.current", ""),
    "cgroup": (("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"),
}
"""For each version: its limits, its usage, and the prefix in memory.stat that takes in the groups below."""
_RANKS_ALWAYS_ALLOWED, _RANKS_PER_CORE = 32, 4


class HostMemory(NamedTuple):
    total: int
    available: int


def host_memory(ranks: int = 1) -> HostMemory:
    """Return the bytes for this machine's `ranks` together: the least that host, cgroups, Slurm and ulimit allow."""
    host, own = psutil.virtual_memory(), psutil.Process().memory_info()
    limits = [HostMemory(host.total, host.available), *_cgroup_limits()]
    if granted := _slurm_memory():  # some clusters enforce it without cgroups
        limits.append(HostMemory(granted, granted - ranks * own.rss))
    if (addresses := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        limits.append(HostMemory(ranks * addresses, ranks * (addresses - own.vms)))
    return HostMemory(min(limit.total for limit in limits), max(0, min(limit.available for limit in limits)))


def check_local_ranks(ranks: int) -> None:
    """Refuse to start far more processes than this machine has cores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if ranks > (most := max(_RANKS_ALWAYS_ALLOWED, _RANKS_PER_CORE * cores)):
        raise Refusal(
            f"This job has {ranks:,} ranks, and on this machine's {cores} core(s) plait starts at most {most}. "
            "Lower layout.data, layout.context, layout.tensor or layout.pipeline, or start the job on several "
            "machines with torchrun or srun."
        )


def _slurm_memory() -> int:
    def number(name: str) -> int:
        text = os.environ.get(f"SLURM_{name}", "")
        return int(text) if text.isdecimal() else 0

    return 2**20 * (number("MEM_PER_NODE") or number("MEM_PER_CPU") * number("CPUS_ON_NODE"))


def _cgroup_limits() -> Iterator[HostMemory]:
    for kind, folder in _cgroups():
        limits, usage, prefix = _CGROUP_FILES[kind]
        for limit in limits:
            with suppress(OSError, ValueError):  # `max` is no limit
                total = int((folder / limit).read_text())
                used = int((folder / usage).read_text())
                yield HostMemory(total, total - used + _page_cache(folder, prefix))


def _page_cache(folder: Path, prefix: str) -> int:
    """Return the bytes of cached files, which count as used but are freed on demand."""
    with suppress(OSError):
        counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        return sum(int(counts.get(f"{prefix}{state}_file", 0)) for state in ("active", "inactive"))
    return 0


def _cgroups() -> Iterator[tuple[str, Path]]:
    """Yield this process's memory cgroup and those above it, as far as they are mounted."""
    try:
        groups, mounts = (os.fsdecode((_PROCESS / name).read_bytes()).splitlines() for name in ("cgroup", "mountinfo"))
    except OSError:
        return
    paths = {name: path for _, names, path in (line.split(":", 2) for line in groups) for name in names.split(",")}
    for _, _, _, root, place, *_, kind, _, options in (line.split(" ") for line in mounts):
        controller = "" if kind == "cgroup2" else "memory"
        if kind in _CGROUP_FILES and controller in paths and controller in ("", *options.split(",")):
            path = Path(paths[controller])
            inside = path.relative_to(root) if path.is_relative_to(root) else Path()
            yield from ((kind, place / folder) for folder in (inside, *inside.parents))
