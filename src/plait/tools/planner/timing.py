"""How long a step takes, and what a rank sends in it."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from math import ceil
from typing import NamedTuple

import torch

from plait.cpu import onednn
from plait.distributed import environment, memory
from plait.kernels.lm_head import count_chunks
from plait.resolve.memory.counts import Counts, TPShape, sum_counts
from plait.resolve.memory.peak import StateBytes, releases_freed_memory
from plait.resolve.memory.stats import RankStats
from plait.tools.planner.hardware import GPUS, HERE, Hardware, gpu_with
from plait.tools.planner.model import EstimateInputs


class _Efficiency(NamedTuple):
    """How near a kind of device comes to its rates. Those of the CPU are measured, and those of GPUs assumed."""

    products: float
    attention: float
    bandwidth: float
    """Also of links."""
    passes: float
    """Over each byte that a block keeps, outside its products, in forward and backward together."""
    call: float
    """The host's seconds for one module, forward and backward."""
    message: float
    lockstep: float
    """The share by which compute takes longer where tensor ranks wait for the slowest at every sum."""


_EFFICIENCY = {
    "cpu": _Efficiency(products=0.9, attention=0.4, bandwidth=1, passes=13, call=1.5e-4, message=6e-4, lockstep=0.1),
    "cuda": _Efficiency(products=0.7, attention=0.4, bandwidth=0.8, passes=6, call=1e-4, message=5e-6, lockstep=0),
}
_FORWARD = 1 / 3
"""Of a pass."""
_COMPILED_PASSES = 0.5
_FAULT_PASSES = 10
"""Faulting a page in takes as long as moving so many through memory."""
_HIDDEN = 0.85
"""Of the time of traffic that runs beside a GPU's compute. The rest is what it takes from that."""
_HOST_BANDWIDTH = 20e9
"""What a GPU's rank gets of its host's memory, for an offloaded update."""
ZERO_BUBBLE_GAIN = 2
"""In theory 3, if the three parts of a pass were equal."""


class PassCounts(NamedTuple):
    """What an objective does in a step."""

    updates: int = 1
    scorings: int = 0
    """Forward passes over all rows without gradients."""
    replays_head: bool = False


class Traffic(NamedTuple):
    """The bytes that a rank sends in a step."""

    data: float
    tensor: float
    pipeline: float
    host: float


class Seconds(NamedTuple):
    computing: float
    recomputing: float
    sending: float
    """As far as compute doesn't hide it."""
    updating: float
    idling: float = 0


class Timing(NamedTuple):
    seconds: Seconds
    traffic: Traffic


def time_step(case: EstimateInputs, hardware: Hardware, passes: PassCounts, offloaded: float = 1) -> Timing:
    """For the slowest rank of a pipeline. `offloaded` is the share of the state that `auto` leaves on the host."""
    layout, number = case.layout, case.micro.number
    holdings = list(case.stats.by_pipeline_rank(layout, case.starts).values())
    works = {own: _RankTiming(case, own, hardware, offloaded).of_update(passes.replays_head) for own in set(holdings)}
    ranks = [works[own] for own in holdings]
    slowest = max(ranks, key=lambda rank: sum(rank.seconds))
    each = [rank.micro_batch for rank in ranks]
    is_deferred = layout.pipeline_schedule == "zero-bubble"
    gain = ZERO_BUBBLE_GAIN if is_deferred else len(holdings[0].stages)
    # However the gaps are filled, one micro-batch must go there and back, and the others after it.
    there_and_back = sum(each) * (1 - _FORWARD * is_deferred) + (number - 1) * max(each) / gain
    idle = max((sum(each) - max(each)) / gain, there_and_back - number * max(each))
    seconds = slowest.seconds._replace(idling=idle)
    if hardware.device == "cpu" and layout.ranks > hardware.per_machine:
        # A rank that waits lends its core to another.
        crowding = layout.ranks / layout.pipeline / hardware.per_machine
        shared = Seconds(*(crowding * sum(parts) for parts in zip(*(rank.seconds for rank in ranks), strict=True)))
        seconds = max(seconds, shared, key=sum)
    scoring = passes.scorings * _FORWARD * seconds.computing
    seconds = Seconds(*(passes.updates * part for part in seconds))
    traffic = Traffic(*(passes.updates * max(parts) for parts in zip(*(rank.traffic for rank in ranks), strict=True)))
    return Timing(seconds._replace(computing=seconds.computing + scoring), traffic)


class _UpdateTiming(NamedTuple):
    micro_batch: float
    seconds: Seconds
    traffic: Traffic


@dataclass
class _RankTiming:
    case: EstimateInputs
    own: RankStats
    hardware: Hardware
    offloaded: float

    def __post_init__(self) -> None:
        anatomy, layout, hardware = self.case.stats, self.case.layout, self.hardware
        self._layout, self._micro, self._division = layout, self.case.micro, TPShape.of(layout)
        self._sharding = StateBytes.of(anatomy, layout, anatomy.rounds_frozen)
        self._all, self._size = sum_counts([self.own.blocks, self.own.root]), anatomy.dtype.itemsize
        self._is_cpu, self._habits = hardware.device == "cpu", _EFFICIENCY[hardware.device]
        threads = max(1, hardware.per_machine // layout.ranks) if self._is_cpu else 1
        self._flops = threads * (hardware.narrow_flops if self._size == 2 else hardware.wide_flops)
        if hardware.name == HERE and not self._is_cpu:
            self._flops /= self._habits.products  # it is no peak, but what a product has reached
        self._bandwidth = threads * hardware.bandwidth * self._habits.bandwidth

    def of_update(self, replays_head: bool) -> _UpdateTiming:
        number, replayed = self._micro.number, sum_counts(stage.replayed for stage in self.own.stages)
        computing = self._blocks(self.own.blocks) + self._head(replays_head) + self._summing() + self._faulting()
        recomputing = self._blocks(replayed, is_replay=True)
        tensor, of_tensor = self._among_tensor_ranks(replayed)
        of_tensor += self._habits.lockstep * (computing + recomputing) * (self._division.inner > 1)
        pipeline, of_pipeline = self._between_stages()
        busy = computing + recomputing + of_tensor
        data, each, once = self._among_data_ranks(busy)
        host, each_to_host, once_to_host = self._to_host(busy)
        tied, copied = (self._sharding.shard(Counts(trained=count)) for count in (self.own.tied, self._all.copied))
        once += once_to_host + self._sending(tied, self._far_speed) + self._sending(copied, self._tensor_speed)
        sending = of_tensor + of_pipeline + each + each_to_host
        return _UpdateTiming(
            computing + recomputing + sending,
            Seconds(number * computing, number * recomputing, number * sending + once, self._updating()),
            Traffic(data, number * tensor + copied, number * pipeline + tied, host),
        )

    def _blocks(self, counts: Counts, is_replay: bool = False) -> float:
        habits, tokens, length = self._habits, self._micro.tokens, self._micro.attended
        share = _FORWARD if is_replay else 1
        weights = counts.multiplied if is_replay else 2 * counts.multiplied + counts.differentiated
        keeps_attention = self.case.stats.keeps_attention(counts, length)
        # Backward makes the scores again, and four products with them.
        attended = length * counts.attending * ((not keeps_attention) if is_replay else 3.5)
        passes = habits.passes * (_COMPILED_PASSES if self.case.stats.is_compiled(self._layout) else 1)
        moved = share * passes * tokens * (counts.kept + length * counts.scores)
        moved += share * 3 * self._size * (counts.trained + counts.frozen) * self._division.outer
        moved += 0 if is_replay else 2 * self._size * counts.stacked
        working = 2 * tokens * (weights / habits.products + attended / habits.attention) / self._flops
        return self._with_host(working + moved / self._bandwidth, share * counts.calls * habits.call)

    def _head(self, is_replayed: bool) -> float:
        if not (head := self.own.head):
            return 0
        targets = self._micro.tokens * self._micro.targets
        chunks = count_chunks(ceil(targets), max(1, round(head.widest)), 1, self.hardware.device)
        weights = (2 + is_replayed) * head.multiplied + head.differentiated
        moved = self._habits.passes * self._size * targets * head.widest + chunks * self._size * weights
        moved += chunks * 2 * self._sharding.master * head.differentiated
        return 2 * targets * weights / self._flops / self._habits.products + moved / self._bandwidth

    def _summing(self) -> float:
        """Each micro-batch's gradients are added to the earlier ones, and a table's is mostly zeros."""
        sharding, later = self._sharding, 1 - 1 / self._micro.number
        sums = sharding.master * self._all.trained if sharding.sums_whole else sharding.shard(self._all)
        return (3 * later * sums + self._size * self.own.table.trained) / self._bandwidth

    def _faulting(self) -> float:
        """Gradients and gathered weights get new pages each time."""
        made = self._size * (self._all.trained + self._all.stacked) + self._sharding.gathered(self._all)
        return releases_freed_memory(self._layout, self.hardware.device) * _FAULT_PASSES * made / self._bandwidth

    def _among_tensor_ranks(self, replayed: Counts) -> tuple[float, float]:
        """Bytes and seconds for a micro-batch. Compute waits for all of them."""
        division, own, tokens = self._division, self.own, self._micro.tokens
        if division.inner == 1:
            return 0, 0
        passes = 3 if division.is_grid else 2
        numbers, messages = 0.0, 0.0
        for counts, times in ((own.blocks, passes), (replayed, 1), (own.head or Counts(), passes)):
            numbers += times * (tokens * counts.sent + counts.weights_sent)
            messages += times * counts.messages
        ends = (own.table.trained + own.table.frozen > 0) + (own.head is not None)
        numbers += ends * 2 * tokens * self.case.stats.width * (division.inner - 1) / division.inner
        return self._size * numbers, self._sending(self._size * numbers, self._tensor_speed, messages)

    def _between_stages(self) -> tuple[float, float]:
        if self._layout.pipeline == 1:
            return 0, 0
        division, letters = self._division, 2 * len(self.own.stages) - (self._layout.pipeline == 2)
        sent = letters * self._size * self._micro.tokens * self.case.stats.width / division.outer / division.stretches
        # Each stage also walks through the stand-ins of the blocks before it.
        walking = len(self.own.stages) * len(self.case.stats.blocks) * self._habits.call
        return sent, self._sending(sent, self._far_speed, 3 * letters) + walking

    def _among_data_ranks(self, busy: float) -> tuple[float, float, float]:
        """Bytes, the seconds for each micro-batch, and those that come once."""
        sharding, layout, own, number = self._sharding, self._layout, self.own, self._micro.number
        if not sharding.has_fsdp:
            return 0, 0, 0
        shards, replicas = sharding.shards, layout.data_ranks // sharding.shards
        units = 1 + own.blocks.calls / max(1, own.block.calls)
        speed = self.hardware.speed_between(shards, layout.tensor, layout.ranks)
        others = (shards - 1) / shards

        def collective(size: float, count: float, copies: float) -> float:
            moving = self._sending(size * others, speed, count * (shards - 1))
            return moving + copies * size / self._bandwidth + count * 5 * self._habits.call

        blocks, root, gradients = sharding.gathered(own.blocks), sharding.gathered(own.root), sharding.shard(self._all)
        copies = 3 / shards if sharding.is_direct else 3
        gathering, reducing = collective(blocks, units, copies), collective(shards * gradients, units, copies)
        across = 2 * gradients * (replicas - 1) / replicas
        far = self.hardware.speed_between(replicas, shards * layout.tensor, layout.ranks)
        joining = self._sending(across, far, 2 * units * (replicas - 1))
        gathers, reductions = 2 * number if sharding.reshards_blocks else 1, 1 if sharding.sums_whole else number
        sent = others * (gathers * blocks + root + reductions * shards * gradients) + across

        forward, backward = _FORWARD * busy, (1 - _FORWARD) * busy
        in_backward = gathering * sharding.reshards_blocks + reducing * (not sharding.sums_whole)
        each = self._beside(gathering * sharding.reshards_blocks, forward) + self._beside(in_backward, backward)
        last = self._beside(in_backward + reducing * sharding.sums_whole + joining, backward)
        once = self._beside(gathering * (not sharding.reshards_blocks), forward) + collective(root, 1, copies)
        return sent, each, once + last - self._beside(in_backward, backward)

    def _to_host(self, busy: float) -> tuple[float, float, float]:
        sharding, number = self._sharding, self._micro.number
        if sharding.offload == "none":
            return 0, 0, 0
        gradients = self.offloaded * sharding.shard(self._all)
        weights = self.offloaded * sharding.uploaded(self._all)
        # Sums so far come up again to be added to.
        each = 2 * weights * sharding.is_streamed + (2 - 1 / number) * gradients * (not sharding.sums_whole)
        once = weights * (not sharding.is_streamed) + gradients * sharding.sums_whole
        seconds = [self._beside(self._sending(size, self.hardware.host_link), busy) for size in (each, once)]
        return number * each + once, seconds[0], seconds[1]

    def _updating(self) -> float:
        """The norm and clipping take three passes, and the optimizer reads the gradient and rewrites all else."""
        moved = (6 + 2 * self._sharding.num_optim_states) * self._sharding.shard(self._all)
        on_host = 0 if self._is_cpu or self._sharding.offload == "none" else self.offloaded
        is_cast = self._sharding.size < self._sharding.master
        casting = is_cast * (self._sharding.shard(self._all) + self._sharding.uploaded(self._all))
        return (moved + casting) * on_host / _HOST_BANDWIDTH + moved * (1 - on_host) / self._bandwidth

    def _sending(self, size: float, speed: float, messages: float = 0) -> float:
        return size / speed / self._habits.bandwidth + messages * self._habits.message

    def _beside(self, sending: float, computing: float) -> float:
        """On the CPU the same cores move the bytes."""
        return sending if self._is_cpu else sending - _HIDDEN * min(sending, computing)

    def _with_host(self, working: float, calling: float) -> float:
        return working + calling if self._is_cpu else max(working, calling)

    @property
    def _tensor_speed(self) -> float:
        spans = self.hardware.spans_machines(self._layout.tensor, self._layout.ranks)
        return self.hardware.network if spans else self.hardware.link

    @property
    def _far_speed(self) -> float:
        spans = self.hardware.spans_machines(self._layout.ranks, self._layout.ranks)
        return self.hardware.network if spans else self.hardware.link


_SECONDS_A_TRIAL = 0.25
_SOCKET_COPIES = 20
"""Sending a byte over gloo and receiving another takes a core as long as moving so many through memory."""


def measure_hardware(device: str, dtype: torch.dtype) -> Hardware:
    return _gpus(dtype) if device == "cuda" else _cores(dtype)


def _cores(dtype: torch.dtype) -> Hardware:
    """All are measured at once, since they may share caches, memory and even their arithmetic."""
    cores, total = torch.get_num_threads(), environment.host_memory().total
    flops, bandwidth = (rate / cores for rate in _rates(torch.device("cpu"), dtype, tokens=256 * cores, width=768))
    return Hardware(
        name=HERE,
        description=f"this machine's {cores} core(s), each measured at {flops / 1e9:,.0f} GFLOP/s",
        device="cpu",
        memory=total,
        narrow_flops=flops,
        wide_flops=flops,
        bandwidth=bandwidth,
        link=bandwidth / _SOCKET_COPIES,
        network=bandwidth / _SOCKET_COPIES,
        host_link=bandwidth / 2,
        host_memory=total,
        per_machine=cores,
    )


def _gpus(dtype: torch.dtype) -> Hardware:
    """Links can't be measured by one process, so they are those of the table's nearest GPU."""
    device, count = torch.device("cuda", 0), torch.cuda.device_count()
    title, capacity = torch.cuda.get_device_name(device), memory.capacity(device)
    like = next((gpu for name, gpu in GPUS.items() if name in title.lower()), gpu_with(0))
    flops, bandwidth = _rates(device, dtype, tokens=4096, width=4096)
    return replace(
        like,
        name=HERE,
        description=f"this machine's {title}, measured at {flops / 1e12:,.0f} TFLOP/s, with the links of {like.name}",
        memory=capacity,
        narrow_flops=flops,
        wide_flops=flops,
        bandwidth=bandwidth,
        host_memory=environment.host_memory().total / count,
        per_machine=count,
    )


def _rates(device: torch.device, dtype: torch.dtype, tokens: int, width: int) -> tuple[float, float]:
    """Of a linear layer's three products, and of passes over tensors that no cache holds."""
    states, slopes = torch.randn(2, tokens, width, device=device).to(dtype)
    weight = torch.randn(width, width, device=device).to(dtype)
    total, term = torch.ones(2, 2**24 if device.type == "cpu" else 2**26, device=device)

    def multiply() -> object:
        return onednn.matmul(states, weight.T), onednn.matmul(slopes, weight), onednn.matmul_transposed(slopes, states)

    flops = 6 * tokens * weight.numel() / _fastest(multiply, device)
    return flops, 3 * total.nbytes / _fastest(lambda: total.add_(term), device)


def _fastest(work: Callable[[], object], device: torch.device) -> float:
    """The best of many tries is the one that other programs have disturbed least."""
    seconds: list[float] = []
    while len(seconds) < 2 or sum(seconds[1:]) < _SECONDS_A_TRIAL:
        began = time.perf_counter()
        work()
        torch.get_device_module(device).synchronize()
        seconds.append(time.perf_counter() - began)
    return min(seconds)
