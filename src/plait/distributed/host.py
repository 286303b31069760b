"""What a job may use of its machine. This loads no torch."""

import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from plait.errors import Refusal

_PROCESS = Path("/proc/self")
_CGROUP_FILES = {
    "cgroup2": (("memory.max", "memory.high"), "memory.current", ""),
    "cgroup": (("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"),
}
"""For each version: its limits, its usage, and the prefix in memory.stat that takes in the groups below."""
_RANKS_ANYWHERE, _RANKS_PER_CORE = 32, 4


class HostMemory(NamedTuple):
    total: int
    available: int


def host_memory(ranks: int = 1) -> HostMemory:
    """Bytes for this machine's `ranks` together: the least that the host, cgroups, Slurm and ulimit allow."""
    host, own = psutil.virtual_memory(), psutil.Process().memory_info()
    limits = [HostMemory(host.total, host.available), *_of_cgroups()]
    if granted := _granted_by_slurm():  # some clusters enforce it without cgroups
        limits.append(HostMemory(granted, granted - ranks * own.rss))
    if (addresses := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        limits.append(HostMemory(ranks * addresses, ranks * (addresses - own.vms)))
    return HostMemory(min(limit.total for limit in limits), max(0, min(limit.available for limit in limits)))


def check_local_ranks(ranks: int) -> None:
    """Before so many processes are started here."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if ranks > (most := max(_RANKS_ANYWHERE, _RANKS_PER_CORE * cores)):
        raise Refusal(
            f"This job has {ranks:,} ranks, and on this machine's {cores} core(s) plait starts at most {most}. "
            "Lower layout.data, layout.tensor or layout.pipeline, or start the job on several machines "
            "with torchrun or srun."
        )


def _granted_by_slurm() -> int:
    def number(name: str) -> int:
        text = os.environ.get(f"SLURM_{name}", "")
        return int(text) if text.isdecimal() else 0

    return 2**20 * (number("MEM_PER_NODE") or number("MEM_PER_CPU") * number("CPUS_ON_NODE"))


def _of_cgroups() -> Iterator[HostMemory]:
    for kind, folder in _cgroups():
        limits, usage, prefix = _CGROUP_FILES[kind]
        for limit in limits:
            with suppress(OSError, ValueError):  # `max` is no limit
                total = int((folder / limit).read_text())
                used = int((folder / usage).read_text())
                yield HostMemory(total, total - used + _cached(folder, prefix))


def _cached(folder: Path, prefix: str) -> int:
    """Files' pages count as used, but give way."""
    with suppress(OSError):
        counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        return sum(int(counts.get(f"{prefix}{state}_file", 0)) for state in ("active", "inactive"))
    return 0


def _cgroups() -> Iterator[tuple[str, Path]]:
    """This process's memory cgroup and those above it, as far as they are mounted."""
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
