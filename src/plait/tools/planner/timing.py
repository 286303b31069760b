"""Estimating how long a step takes and what a rank sends in it."""

from dataclasses import dataclass, replace
from math import ceil, gcd, inf
from typing import NamedTuple

from plait.config.hardware import HERE, Hardware
from plait.kernels.lm_head import count_chunks
from plait.resolve.memory.counts import Counts, TPShape, busiest_rank_load, sum_counts
from plait.resolve.memory.peak import releases_freed_memory
from plait.resolve.memory.state import StateBytes
from plait.resolve.memory.stats import ModelStats, RankStats
from plait.resolve.memory.update import UpdateCost
from plait.resolve.memory.workload import BatchStats
from plait.tools.planner.generation import SamplingWork
from plait.tools.planner.mixing import mixing_cost, reruns_tiles
from plait.tools.planner.model import EstimateInputs


class _Efficiency(NamedTuple):
    """How near a kind of device comes to its rates. Those of the CPU are measured, and those of GPUs assumed."""

    products: float
    attention: float
    bandwidth: float
    """This fraction applies to links as well as to memory."""
    passes: float
    """How often each saved byte is read or written outside matmuls, in forward and backward together."""
    call: float
    """The host's seconds for one module, forward and backward."""
    message: float
    lockstep: float
    """The fraction by which compute takes longer where tensor ranks wait for the slowest at every all-reduce."""
    host_wait: float = 0
    """The seconds that a device idles once the host has waited for it, until new kernels arrive."""
    idle_rows: float = 0
    """The rows that a product wastes for each expert, whose last tile is half empty on average."""


_EFFICIENCY = {
    "cpu": _Efficiency(products=0.9, attention=0.4, bandwidth=1, passes=13, call=1.5e-4, message=6e-4, lockstep=0.1),
    "cuda": _Efficiency(
        products=0.7,
        attention=0.4,
        bandwidth=0.8,
        passes=6,
        call=1e-4,
        message=5e-6,
        lockstep=0,
        host_wait=2e-4,
        idle_rows=64,
    ),
}
_FORWARD = 1 / 3
"""The forward pass takes this fraction of forward and backward."""
_ATTENTION_PASSES = 3.5
"""Backward makes the scores again, and four products with them."""
_COMPILED_PASSES = 0.5
_FAULT_PASSES = 10
"""Faulting a page in takes as long as moving so many through memory."""
_HIDDEN = 0.85
"""A GPU's compute hides this fraction of the communication that overlaps with it."""
_REPLAYED_CALL = 0.25
"""A module's small kernels take this fraction of the host's time for it when a CUDA graph launches them."""
_HOST_BANDWIDTH = 20e9
"""What a GPU's rank gets of its host's memory, for an offloaded update."""
ZERO_BUBBLE_GAIN = 2
"""Zero-bubble shrinks the bubble by this factor. It would be 3 if forward, dgrad and wgrad took equally long."""


class PassCounts(NamedTuple):
    """What an objective does in a step."""

    updates: int = 1
    scorings: int = 0
    """The number of forward passes over all rows without gradients."""
    replays_head: bool = False
    samples_per_prompt: int = 0
    """Those that the ranks draw themselves."""


class Traffic(NamedTuple):
    """The bytes that a rank sends in a step."""

    data: float
    context: float
    expert: float
    tensor: float
    pipeline: float
    host: float
    optimizer: float
    """Between the shards of a tensor and the rank that updates it whole."""


class Seconds(NamedTuple):
    computing: float
    recomputing: float
    sending: float
    """The time of communication that compute doesn't hide."""
    dispatching: float
    """The time of expert parallel's all-to-alls, which nothing hides."""
    exchanging: float
    """The time of context parallel's collectives, which nothing hides either."""
    updating: float
    idling: float = 0
    waiting: float = 0
    """For the data rank that has a step's longest row."""
    encoding: float = 0
    """In the vision tower and its projector, if the slowest stage has them."""
    sampling: float = 0


class Timing(NamedTuple):
    seconds: Seconds
    traffic: Traffic


def time_step(inputs: EstimateInputs, hardware: Hardware, passes: PassCounts, offloaded: float = 1) -> Timing:
    """Time the slowest rank of a pipeline. `offloaded` is the fraction of the state that `auto` leaves on the host."""
    layout, number = inputs.layout, inputs.micro.number
    rank_stats = list(inputs.stats.by_pipeline_rank(layout, inputs.starts).values())
    works = {
        own: _RankTiming(inputs, own, hardware, offloaded).time_update(passes.replays_head) for own in set(rank_stats)
    }
    ranks = [works[own] for own in rank_stats]
    slowest = max(ranks, key=lambda rank: sum(rank.seconds))
    each = [rank.micro_batch for rank in ranks]
    # Zero-bubble defers only linear layers' weight gradients, and so not the experts'.
    blocks = rank_stats[0].blocks
    deferred = (layout.pipeline_schedule == "zero-bubble") * (1 - blocks.routed_weights / max(1, blocks.matmul_weights))
    gain = 1 + (ZERO_BUBBLE_GAIN - 1) * deferred if deferred else len(rank_stats[0].stages)
    # However the gaps are filled, one micro-batch must go there and back, and the others after it. Nothing hides the
    # weight gradients that the first stage has deferred from the last one.
    there_and_back = sum(each) - _FORWARD * deferred * sum(each[1:]) + (number - 1) * max(each) / gain
    idle = max((sum(each) - max(each)) / gain, there_and_back - number * max(each))
    seconds = slowest.seconds._replace(idling=idle)
    if hardware.device == "cpu" and layout.ranks > hardware.per_machine:
        # A rank that waits lends its core to another.
        crowding = layout.ranks / layout.pipeline / hardware.per_machine
        shared = Seconds(*(crowding * sum(parts) for parts in zip(*(rank.seconds for rank in ranks), strict=True)))
        seconds = max(seconds, shared, key=sum)
    scoring = passes.scorings * _FORWARD * seconds.computing
    encoding = passes.scorings * seconds.encoding * (tower.forward_share if (tower := inputs.stats.tower) else 0)
    if inputs.stats.teacher:
        scoring += passes.updates * _time_teacher(inputs, inputs.stats.teacher, hardware, offloaded)
    seconds = Seconds(*(passes.updates * part for part in seconds))
    traffic = Traffic(*(passes.updates * max(parts) for parts in zip(*(rank.traffic for rank in ranks), strict=True)))
    seconds = seconds._replace(computing=seconds.computing + scoring, encoding=seconds.encoding + encoding)
    return Timing(seconds._replace(sampling=time_sampling(inputs, hardware, passes)), traffic)


def time_sampling(inputs: EstimateInputs, hardware: Hardware, passes: PassCounts) -> float:
    rows, group_size = inputs.stats.workload.rows, passes.samples_per_prompt
    return time_generation(inputs, hardware, rows, group_size) if rows and group_size else 0


def time_generation(inputs: EstimateInputs, hardware: Hardware, rows: BatchStats, group_size: int) -> float:
    """A pipeline's batches pass its stages side by side, so together they take as long as one takes for all blocks."""
    stats, layout, *_ = inputs
    (whole,) = stats.by_pipeline_rank(replace(layout, pipeline=1, pipeline_schedule="1f1b", recompute=0)).values()
    work = SamplingWork.of(stats, layout, rows, group_size)
    return _RankTiming(inputs, whole, hardware, offloaded=0).time_sampling(work)


def _time_teacher(inputs: EstimateInputs, teacher: ModelStats, hardware: Hardware, offloaded: float) -> float:
    """Return the seconds of a teacher's forward passes, and of its head inside the student's loss."""
    own = EstimateInputs(teacher, inputs.stats.teachers_layout(inputs.layout), inputs.micro, None)
    each = [
        _RankTiming(own, rank, hardware, offloaded).time_teaching()
        for rank in teacher.by_pipeline_rank(own.layout).values()
    ]
    return sum(each) + (inputs.micro.number - 1) * max(each)


def attention_over_products(inputs: EstimateInputs, hardware: Hardware) -> float:
    """Return the time of attention for a pair of tokens, in units of the time of one token's matmuls."""
    stats, layout, micro, starts = inputs
    efficiency, ranks = _EFFICIENCY[hardware.device], stats.by_pipeline_rank(layout, starts).values()
    counts = sum_counts(each for rank in ranks for each in (rank.blocks, rank.head or Counts()))
    attention = _ATTENTION_PASSES * counts.attention_macs * mixing_cost(stats, layout, micro).attention
    products = 2 * counts.matmul_weights + counts.wgrad_weights
    return attention / efficiency.attention * efficiency.products / max(1, products)


class _UpdateTiming(NamedTuple):
    micro_batch: float
    seconds: Seconds
    traffic: Traffic


@dataclass
class _RankTiming:
    inputs: EstimateInputs
    own: RankStats
    hardware: Hardware
    offloaded: float

    def __post_init__(self) -> None:
        stats, layout, hardware = self.inputs.stats, self.inputs.layout, self.hardware
        self._layout, self._micro, self._tp = layout, self.inputs.micro, TPShape.of(layout)
        self._state = StateBytes.of(stats, layout, stats.rounds_frozen)
        self._all, self._size = sum_counts([self.own.blocks, self.own.root]), stats.dtype.itemsize
        self._update = UpdateCost(stats, layout, self._state, self._all)
        self._calls_in_all = max(
            1, sum(rank.blocks.calls for rank in stats.by_pipeline_rank(layout, self.inputs.starts).values())
        )
        self._mixing = mixing_cost(stats, layout, self._micro)
        self._is_cpu, self._efficiency = hardware.device == "cpu", _EFFICIENCY[hardware.device]
        threads = max(1, min(hardware.threads or inf, hardware.per_machine // layout.ranks)) if self._is_cpu else 1
        self._flops = threads * (hardware.narrow_flops if self._size == 2 else hardware.wide_flops)
        if hardware.name == HERE and not self._is_cpu:
            self._flops /= self._efficiency.products  # it is no peak, but what a product has reached
        self._bandwidth = threads * hardware.bandwidth * self._efficiency.bandwidth

    def time_update(self, replays_head: bool) -> _UpdateTiming:
        number, recomputed = self._micro.number, sum_counts(stage.recomputed for stage in self.own.stages)
        blocks, rerun = self._blocks(self.own.blocks), self._blocks(recomputed, is_recompute=True)
        computing = blocks + self._head(replays_head) + self._grad_accumulation() + self._page_faults()
        recomputing = rerun + self._tiles(recomputed)
        tensor, of_tensor = self._tensor_traffic(recomputed)
        of_tensor += self._efficiency.lockstep * (computing + recomputing) * (self._tp.inner > 1)
        pipeline, of_pipeline = self._pipeline_traffic()
        expert, dispatching = self._expert_traffic(recomputed)
        context, exchanging = self._context_traffic(recomputed)
        activations, of_activations = self._activation_traffic(recomputed, blocks)
        busy = computing + recomputing + of_tensor
        encoding, of_tower = self._tower()
        recomputing += of_tower
        data, each, once = self._data_traffic(busy)
        host, each_to_host, once_to_host = self._offload_traffic(busy)
        tied, replicated = (self._state.shard(Counts(trained=count)) for count in (self.own.tied, self._all.replicated))
        once += (
            once_to_host
            + self._transfer_time(tied, self._far_speed)
            + self._transfer_time(replicated, self._tensor_speed)
        )
        to_owners = self._update.sent
        sending = of_tensor + of_pipeline + each + each_to_host + of_activations
        return _UpdateTiming(
            computing + recomputing + sending + dispatching + exchanging + encoding,
            Seconds(
                number * computing,
                number * recomputing,
                number * sending + once,
                number * dispatching,
                number * exchanging,
                self._updating() + self._transfer_time(to_owners, self._owners_speed),
                encoding=number * encoding,
            ),
            Traffic(
                data,
                number * context,
                number * expert,
                number * tensor + replicated,
                number * pipeline + tied,
                host + number * activations,
                to_owners,
            ),
        )

    def time_teaching(self) -> float:
        """Return a micro-batch's seconds. The head runs twice, and of the model's collectives only forward's half."""
        forward, nothing = self._blocks(self.own.blocks, is_recompute=True), Counts()
        traffic = self._tensor_traffic(nothing), self._context_traffic(nothing), self._expert_traffic(nothing)
        sending = sum(seconds for _, seconds in traffic) + self._data_traffic(forward)[1]
        return forward + self._head(is_replayed=False) + self._tower()[0] + sending / 2

    def time_sampling(self, work: SamplingWork) -> float:
        """A decode step reads the weights and the KV cache, and the host or a graph launches its kernels."""
        layout, efficiency, blocks = self._layout, self._efficiency, self.own.blocks
        counts = sum_counts([blocks, self.own.head or Counts()])
        per_weight = 2 / efficiency.products / self._flops
        unrouted = counts.matmul_weights - counts.routed_weights
        weights = unrouted + min(counts.stacked, work.rows * counts.routed_weights) + 2 * counts.dequantized
        reading = (self._size * weights + work.cached_bytes) / self._bandwidth
        is_replayed = not self._is_cpu and layout.tensor * layout.pipeline * layout.expert == 1
        calling = _FORWARD * counts.calls * efficiency.call * (_REPLAYED_CALL if is_replayed else 1)
        step = self._with_host(reading + work.rows * counts.matmul_weights * per_weight, calling)
        if layout.tensor > 1:
            step += self._transfer_time(self._size * work.rows * counts.sent, self._tensor_speed, counts.messages)
        return work.prompt_tokens * blocks.matmul_weights * per_weight + work.decode_steps * step

    def _blocks(self, counts: Counts, is_recompute: bool = False) -> float:
        efficiency, tokens, length = self._efficiency, self._micro.tokens, self._micro.attended
        share = _FORWARD if is_recompute else 1
        weights = counts.matmul_weights if is_recompute else 2 * counts.matmul_weights + counts.wgrad_weights
        weights *= 1 + self._num_blocks(counts) * self._mixing.repeated_weights / max(1, counts.matmul_weights)
        saves_attention = self.inputs.stats.saves_attention(self._layout, counts, length)
        length *= self._mixing.attention
        attended = length * counts.attention_macs * ((not saves_attention) if is_recompute else _ATTENTION_PASSES)
        passes = efficiency.passes * (_COMPILED_PASSES if self.inputs.stats.is_compiled(self._layout) else 1)
        moved = (
            share
            * passes
            * tokens
            * (counts.saved_bytes + length * (counts.score_bytes + counts.blockwise_score_bytes))
        )
        moved += share * 3 * self._size * (counts.trained + counts.frozen) * self._tp.outer
        # Forward and dgrad each read the codes, write the weight, and read that.
        moved += (1 if is_recompute else 2) * (counts.packed_bytes + 2 * self._size * counts.dequantized)
        moved += 0 if is_recompute else 2 * self._size * counts.expert_grads
        wasted = efficiency.idle_rows * (
            counts.stacked if is_recompute else 2 * counts.stacked + counts.trained_experts
        )
        products = (tokens * weights + wasted) / efficiency.products
        working = 2 * (products + tokens * attended / efficiency.attention) / self._flops
        waiting = counts.host_waits * efficiency.host_wait
        return self._with_host(working + moved / self._bandwidth, share * counts.calls * efficiency.call) + waiting

    def _tower(self) -> tuple[float, float]:
        """Return a micro-batch's seconds in the tower, and those of recomputing its blocks."""
        tower, tokens, efficiency = self.inputs.stats.tower, self._micro.image_tokens, self._efficiency
        if tower is None or self.own.vision is None:
            return 0, 0

        def seconds(products: float, attention: float, written: float) -> float:
            working = 2 * (products / efficiency.products + attention / efficiency.attention) / self._flops
            return tokens * (working + efficiency.passes * written / self._bandwidth)

        work, again, share = tower.work, tower.recomputed, 1 if tower.blocks else _FORWARD
        both = seconds(
            work.products + work.backward_products, work.attention + work.backward_attention, share * work.written_bytes
        )
        calls = ceil(tokens / max(1, tower.shared_tokens, self._micro.row_image_tokens))
        rerun = (self._layout.recompute or 0) * seconds(again.products, again.attention, _FORWARD * again.written_bytes)
        return self._with_host(both, share * calls * tower.modules * efficiency.call), rerun

    def _num_blocks(self, counts: Counts) -> float:
        """Return how many average blocks these counts stand for."""
        return len(self.inputs.stats.blocks) * counts.calls / self._calls_in_all

    def _tiles(self, recomputed: Counts) -> float:
        """A tile runs again in backward, in place of a recomputed block's rerun if it can."""
        blocks, tokens = self.own.blocks, self._micro.tokens
        if not self._layout.tile_tokens or (tiles := ceil(tokens / self._layout.tile_tokens)) < 2:
            return 0
        untiled = self._num_blocks(blocks) * self._mixing.weights
        again = 1 if reruns_tiles(self.inputs.stats) else 1 - recomputed.calls / max(1, blocks.calls)
        products = (
            again * tokens * max(0, blocks.matmul_weights - untiled)
            + 3 * (tiles - 1) * self._efficiency.idle_rows * blocks.stacked
        )
        read = 3 * self._size * max(0, blocks.trained + blocks.frozen + 2 * blocks.dequantized - untiled)
        summed = 2 * (self._size + self._state.master) * max(0, blocks.trained - untiled)
        return 2 * products / self._efficiency.products / self._flops + (tiles - 1) * (read + summed) / self._bandwidth

    def _head(self, is_replayed: bool) -> float:
        if not (head := self.own.head):
            return 0
        targets = self._micro.tokens * self._micro.targets
        chunks = count_chunks(ceil(targets), max(1, round(head.max_width)), 1, self.hardware.device)
        weights = (2 + is_replayed) * head.matmul_weights + head.wgrad_weights
        moved = self._efficiency.passes * self._size * targets * head.max_width + chunks * self._size * weights
        moved += chunks * 2 * self._state.master * head.wgrad_weights
        return 2 * targets * weights / self._flops / self._efficiency.products + moved / self._bandwidth

    def _grad_accumulation(self) -> float:
        """Each micro-batch's gradients are added to the earlier ones, and a table's is mostly zeros."""
        sums, later = self._state.grad_sums(self._all), 1 - 1 / self._micro.number
        return (3 * later * sums + self._size * self.own.table.trained) / self._bandwidth

    def _page_faults(self) -> float:
        """Gradients and gathered weights get new pages each time."""
        made = self._size * (self._all.trained + self._all.expert_grads) + self._state.gathered(self._all)
        return releases_freed_memory(self._layout, self.hardware.device) * _FAULT_PASSES * made / self._bandwidth

    def _tensor_traffic(self, recomputed: Counts) -> tuple[float, float]:
        """Return the bytes and the seconds for a micro-batch. What wgrads hide of it isn't subtracted."""
        tp, own, tokens = self._tp, self.own, self._micro.tokens
        if tp.inner == 1:
            return 0, 0
        passes = 3 if tp.is_nd else 2
        numbers, messages = 0.0, 0.0
        for counts, times in ((own.blocks, passes), (recomputed, 1), (own.head or Counts(), passes)):
            numbers += times * (tokens * counts.sent + counts.weights_sent)
            messages += times * counts.messages
        # Sequence parallel makes two collectives of each all-reduce, and on the CPU most of their cost is fixed.
        messages *= 2 if self._is_cpu and tp.sequence > 1 else 1
        ends = (own.table.trained + own.table.frozen > 0) + (own.head is not None)
        numbers += ends * 2 * tokens * self.inputs.stats.width * (tp.inner - 1) / tp.inner
        return self._size * numbers, self._transfer_time(self._size * numbers, self._tensor_speed, messages)

    def _context_traffic(self, recomputed: Counts) -> tuple[float, float]:
        """Return the bytes and the seconds for a micro-batch. A recomputed block repeats its forward's half."""
        layout, mixing, ranks = self._layout, self._mixing, self._layout.context
        if ranks == 1:
            return 0, 0
        blocks = self._num_blocks(self.own.blocks) + self._num_blocks(recomputed) / 2
        dealt, gathered = (
            blocks * self._size * self._micro.tokens * each for each in (mixing.all_to_all, mixing.gathered)
        )
        group = ranks, layout.tensor, layout.ranks
        seconds = self._transfer_time(dealt, self.hardware.all_to_all_speed(*group))
        seconds += self._transfer_time(
            gathered, self.hardware.speed_between(*group), blocks * mixing.collectives * (ranks - 1)
        )
        # What is sent is first copied into one buffer, and what arrives is put in order.
        return dealt * (1 - 1 / ranks) + gathered, seconds + 4 * (dealt + gathered) / self._bandwidth

    def _activation_traffic(self, recomputed: Counts, blocks: float) -> tuple[float, float]:
        """Return the bytes and the seconds for a micro-batch, given those of its blocks, which hide the transfers."""
        if not self._layout.offload_activations or not (count := self._num_blocks(recomputed)):
            return 0, 0
        stats, tp, micro = self.inputs.stats, self._tp, self._micro
        values = count * stats.width * stats.streams / tp.outer / tp.sequence
        values += recomputed.attention_macs * stats.saves_attention(self._layout, recomputed, micro.attended)
        size = self._size * micro.tokens * values
        moving = self._transfer_time(size, self.hardware.host_link)
        # No block runs beside a stage's first upload in a pipeline.
        first = moving / count * len(self.own.stages) * (self._layout.pipeline > 1)
        return 2 * size, first + sum(self._exposed(moving, share * blocks) for share in (_FORWARD, 1 - _FORWARD))

    def _expert_traffic(self, recomputed: Counts) -> tuple[float, float]:
        """Return the bytes and the seconds for a micro-batch. Each tensor rank dispatches whole rows."""
        layout, blocks, mixture = self._layout, self.own.blocks, self.inputs.stats.mixture
        if layout.expert == 1 or mixture is None:
            return 0, 0
        size = self._size * self._micro.tokens * (2 * blocks.dispatched + recomputed.dispatched)
        # A forward pass has an all-gather of counts and three all-to-alls, and backward three more.
        messages = (7 * blocks.host_waits + 4 * recomputed.host_waits) * (layout.expert - 1)
        # Expert ranks that aren't context ranks lie beyond all of those.
        between = layout.context // gcd(layout.expert, layout.context) if layout.context % layout.expert else 1
        speed = self.hardware.all_to_all_speed(layout.expert, between * layout.tensor, layout.ranks)
        busiest = size * busiest_rank_load(mixture.experts, layout.expert)
        return size * (1 - 1 / layout.expert), self._transfer_time(busiest, speed, messages)

    def _pipeline_traffic(self) -> tuple[float, float]:
        if self._layout.pipeline == 1:
            return 0, 0
        tp, messages = self._tp, 2 * len(self.own.stages) - (self._layout.pipeline == 2)
        sent = messages * self._size * self._micro.tokens * self.inputs.stats.width / tp.outer / tp.sequence
        if (tower := self.inputs.stats.tower) and tower.deep_bytes:
            sent += messages * self._micro.image_tokens * tower.feature_bytes / self._layout.context
        # Each stage also walks through the stand-ins of the blocks before it.
        walking = len(self.own.stages) * len(self.inputs.stats.blocks) * self._efficiency.call
        return sent, self._transfer_time(sent, self._far_speed, 3 * messages) + walking

    def _data_traffic(self, busy: float) -> tuple[float, float, float]:
        """Return the bytes of a step, the seconds for each micro-batch, and the seconds that come once a step."""
        state, layout, own, number = self._state, self._layout, self.own, self._micro.number
        if not state.has_fsdp:
            return 0, 0, 0
        units = 1 + own.blocks.calls / max(1, own.block.calls)
        gathers, reductions = 2 * number if state.reshards_blocks else 1, 1 if state.accumulates_unsharded else number
        sent, gathering, reducing, joining = 0.0, 0.0, 0.0, 0.0
        for (kept, blocks), (_, trained) in zip(state.parts(own.blocks), state.parts(self._all), strict=True):
            if not kept.has_fsdp:
                continue
            weights, gradients, replicas = kept.gathered(blocks), kept.shard(trained), kept.holders // kept.shards
            gathering += self._collective(kept, weights, units)
            reducing += kept.has_reduction * self._collective(kept, kept.shards * gradients, units)
            across = 2 * gradients * (replicas - 1) / replicas
            far = self.hardware.speed_between(replicas, kept.shards * self._stride(kept), layout.ranks)
            joining += self._transfer_time(across, far, 2 * units * (replicas - 1))
            sent += (1 - 1 / kept.shards) * (gathers * weights + reductions * kept.shards * gradients) + across
        root = state.gathered(own.root)
        sent += (1 - 1 / state.shards) * root

        forward, backward = _FORWARD * busy, (1 - _FORWARD) * busy
        in_backward = gathering * state.reshards_blocks + reducing * (not state.accumulates_unsharded)
        each = self._exposed(gathering * state.reshards_blocks, forward) + self._exposed(in_backward, backward)
        last = self._exposed(in_backward + reducing * state.accumulates_unsharded + joining, backward)
        once = self._exposed(gathering * (not state.reshards_blocks), forward) + self._collective(state, root, 1)
        return sent, each, once + last - self._exposed(in_backward, backward)

    def _collective(self, state: StateBytes, size: float, count: float) -> float:
        """Return the seconds of `count` all-gathers or reduce-scatters, of `size` bytes in all, with FSDP's copies."""
        shards = state.shards
        speed = self.hardware.speed_between(shards, self._stride(state), self._layout.ranks)
        moving = self._transfer_time(size * (shards - 1) / shards, speed, count * (shards - 1))
        copies = 5 if state.shards_rows else 3 / shards if state.is_unbuffered else 3
        return moving + copies * size / self._bandwidth + count * 5 * self._efficiency.call

    def _stride(self, state: StateBytes) -> int:
        """Return how far apart the ranks lie that hold the same parameters."""
        return self._layout.ranks // self._layout.pipeline // state.holders

    def _offload_traffic(self, busy: float) -> tuple[float, float, float]:
        state, number = self._state, self._micro.number
        if state.offload == "none":
            return 0, 0, 0
        gradients = self.offloaded * state.shard(self._all)
        weights = self.offloaded * state.uploaded(self._all)
        # Sums so far come up again to be added to.
        each = 2 * weights * state.is_streamed + (2 - 1 / number) * gradients * (not state.accumulates_unsharded)
        once = weights * (not state.is_streamed) + gradients * state.accumulates_unsharded
        seconds = [self._exposed(self._transfer_time(size, self.hardware.host_link), busy) for size in (each, once)]
        return number * each + once, seconds[0], seconds[1]

    def _updating(self) -> float:
        """The norm and clipping take three passes, and the optimizer reads the gradient and rewrites all else."""
        moved = 6 * self._state.shard(self._all) + 2 * self._state.optimizer_state(self._all)
        on_host = 0 if self._is_cpu or self._state.offload == "none" else self.offloaded
        is_cast = self._state.size < self._state.master
        casting = is_cast * (self._state.shard(self._all) + self._state.uploaded(self._all))
        iterating = self._update.flops / self._flops / self._efficiency.products
        return (moved + casting) * on_host / _HOST_BANDWIDTH + moved * (1 - on_host) / self._bandwidth + iterating

    def _transfer_time(self, size: float, speed: float, messages: float = 0) -> float:
        return size / speed / self._efficiency.bandwidth + messages * self._efficiency.message

    def _exposed(self, sending: float, computing: float) -> float:
        """Return the communication that compute doesn't hide. On the CPU the same cores do both, so none is hidden."""
        return sending if self._is_cpu else sending - _HIDDEN * min(sending, computing)

    def _with_host(self, working: float, calling: float) -> float:
        return working + calling if self._is_cpu else max(working, calling)

    @property
    def _tensor_speed(self) -> float:
        spans = self.hardware.spans_machines(self._layout.tensor, self._layout.ranks)
        return self.hardware.network if spans else self.hardware.link

    @property
    def _owners_speed(self) -> float:
        ranks = self._layout.ranks
        owners = ranks // self._layout.pipeline
        return self.hardware.all_to_all_speed(owners, 1, ranks) if owners > 1 else self.hardware.link

    @property
    def _far_speed(self) -> float:
        spans = self.hardware.spans_machines(self._layout.ranks, self._layout.ranks)
        return self.hardware.network if spans else self.hardware.link
