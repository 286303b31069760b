"""The machines that plans and `mfu` know. docs/planning.md has the sources of the table, and says what is assumed."""

import re
from dataclasses import dataclass, replace

from plait.errors import Refusal

HERE = "here"

_GiB, _G, _T = 2**30, 1e9, 1e12


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """Rates are peaks per second, for one GPU or one core. Those of links are for one direction."""

    name: str
    description: str
    device: str = "cuda"
    memory: int
    """The memory of one GPU, or on the CPU that of the machine."""
    narrow_flops: float
    """The rate in bf16 and fp16. The next field is that in fp32."""
    wide_flops: float
    bandwidth: float
    link: float
    network: float
    host_link: float
    host_memory: float
    """The host's memory for each rank."""
    per_machine: int = 8
    """The number of GPUs or cores in a machine."""
    threads: int | None = None
    """Those of each CPU rank, if the environment fixes them. Otherwise the ranks divide the cores."""

    def memory_of_a_rank(self, ranks: int) -> int:
        return self.memory // ranks if self.device == "cpu" else self.memory

    def speed_between(self, members: int, stride: int, ranks: int) -> float:
        """Return the speed of a ring of ranks that lie `stride` apart. Each member in a machine has a network card."""
        if not self.spans_machines(members * stride, ranks):
            return self.link
        return min(self.link, self.network * max(1, min(members - 1, self.per_machine // stride)))

    def all_to_all_speed(self, members: int, stride: int, ranks: int) -> float:
        """Return how fast a rank deals its bytes out evenly, itself included. Links and network work at once."""
        near = (
            min(members, max(1, self.per_machine // stride))
            if self.spans_machines(members * stride, ranks)
            else members
        )
        return members / max((near - 1) / self.link, (members - near) / self.network)

    def spans_machines(self, neighbours: int, ranks: int) -> bool:
        return self.device != "cpu" and ranks > self.per_machine and self.per_machine % neighbours != 0


_H100 = Hardware(
    name="h100",
    description="H100 SXM, 8 to a machine",
    memory=80 * _GiB,
    narrow_flops=989 * _T,
    wide_flops=67 * _T,
    bandwidth=3.35 * _T,
    link=450 * _G,
    network=50 * _G,
    host_link=64 * _G,
    host_memory=2 * _T / 8,
)
_A100 = Hardware(
    name="a100",
    description="A100 SXM 80GB, 8 to a machine",
    memory=80 * _GiB,
    narrow_flops=312 * _T,
    wide_flops=19.5 * _T,
    bandwidth=2.039 * _T,
    link=300 * _G,
    network=25 * _G,
    host_link=32 * _G,
    host_memory=1 * _T / 8,
)
_L4 = Hardware(
    name="l4",
    description="L4, 8 to a machine over PCIe",
    memory=24 * _GiB,
    narrow_flops=121 * _T,
    wide_flops=30.3 * _T,
    bandwidth=0.3 * _T,
    link=16 * _G,
    network=1.5 * _G,
    host_link=32 * _G,
    host_memory=48 * _G,
)
GPUS = {
    gpu.name: gpu
    for gpu in (
        _L4,
        replace(
            _A100, name="a100-40gb", description="A100 SXM 40GB, 8 to a machine", memory=40 * _GiB, bandwidth=1.555 * _T
        ),
        _H100,
        _A100,
        replace(_H100, name="h200", description="H200 SXM, 8 to a machine", memory=141 * _GiB, bandwidth=4.8 * _T),
    )
}


def check_name(name: str) -> str:
    if name.lower() not in (*GPUS, HERE):
        raise Refusal(f"--hardware is {name!r}; it takes {HERE}, or one of {', '.join(GPUS)}.")
    return name.lower()


def gpu_named(title: str) -> Hardware | None:
    """Return the GPU whose arithmetic is that of the one that CUDA calls `title`, if the table has it."""
    words = set(re.split(r"[ -]", title.lower()))
    is_slower = "mig" in words or (words & {"pcie", "nvl"} and "a100" not in words)
    return None if is_slower else next((gpu for name, gpu in GPUS.items() if name in words), None)


def gpu_with(memory: int | None) -> Hardware:
    """Return the smallest GPU that has this much memory."""
    if memory is None:
        return _H100
    return next((gpu for gpu in GPUS.values() if gpu.memory >= memory), GPUS["h200"])
