"""How many micro-batches a rank holds at once under a schedule."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from math import ceil
from typing import NamedTuple

from plait.config.layout import Layout
from plait.kernels.lm_head import count_chunks
from plait.parallel.pipeline.schedule import Phase, compute_order
from plait.resolve.memory.counts import Counts, TPShape, sum_counts
from plait.resolve.memory.stats import ModelStats, RankStats, StageStats
from plait.resolve.memory.workload import MicroBatchStats


class InFlight(NamedTuple):
    """As a backward pass begins."""

    held: tuple[int, ...]
    """For each of the rank's stages, the micro-batches whose activations it keeps."""
    stage: int
    """The one of them that backward runs through."""
    owed: int
    """The earlier passes whose weights' gradients are still put off."""
    has_sums: bool
    """Whether an earlier pass has left gradients."""
    is_last: bool


def peak_in_flight(schedule: str, rank: int, ranks: int, own_stages: int, micro_batches: int) -> list[InFlight]:
    # Only gpipe never settles into a pattern.
    return _simulate_schedule(
        schedule, rank, ranks, own_stages, min(micro_batches, 2**12 if schedule == "gpipe" else 2 * ranks + 1)
    )


@lru_cache(2**14)
def _simulate_schedule(schedule: str, rank: int, ranks: int, own_stages: int, micro_batches: int) -> list[InFlight]:
    held, owed, has_sums = [0] * own_stages, 0, False
    fullest: dict[tuple[int, bool, bool], InFlight] = {}
    for turn in compute_order(schedule, rank, ranks, own_stages * ranks, micro_batches):
        stage = turn.stage // ranks
        if turn.phase is Phase.FORWARD:
            held[stage] += 1
        elif turn.phase is Phase.WEIGHTS:
            owed, has_sums = owed - 1, True
        else:
            now = InFlight(tuple(held), stage, owed, has_sums, turn.number == micro_batches - 1)
            kind = stage, has_sums, now.is_last
            fullest[kind] = max(fullest.get(kind, now), now, key=lambda flight: sum(flight.held) + flight.owed)
            held[stage] -= 1
            owed, has_sums = owed + (schedule == "zero-bubble"), has_sums or schedule != "zero-bubble"
    return list(fullest.values())


def releases_freed_memory(layout: Layout, device: str) -> bool:
    """Whether freed tensors go back to the system. Whoever sets both of these trades time for memory."""
    return device == "cpu" and layout.zero == 3 and bool(layout.recompute)


@dataclass(frozen=True)
class StateBytes:
    """`parallel/data.py` and `parallel/offload/` in numbers."""

    size: int
    """Of a number in the computation."""
    master: int
    frozen: int
    num_optim_states: int
    zero: int
    shards: int
    offload: str
    has_fsdp: bool
    is_direct: bool
    """Whether gloo moves tensors as they lie, without FSDP's buffers."""

    @classmethod
    def of(cls, anatomy: ModelStats, layout: Layout, rounds_frozen: bool) -> "StateBytes":
        size, zero = anatomy.dtype.itemsize, layout.zero or 0
        master, shards = max(4, size), layout.data_ranks // layout.replicas if zero else 1
        has_fsdp = layout.data_ranks > 1 or size < master or layout.offload != "none"
        frozen, is_direct = size if rounds_frozen else master, anatomy.device == "cpu" and shards > 1
        return cls(
            size, master, frozen, anatomy.workload.num_optim_states, zero, shards, layout.offload, has_fsdp, is_direct
        )

    @property
    def is_streamed(self) -> bool:
        return self.offload in ("parameters", "auto")

    @property
    def reshards_blocks(self) -> bool:
        return self.zero == 3 or self.is_streamed

    @property
    def sums_whole(self) -> bool:
        """Whether gradients add up unsharded, and are reduced only after the last micro-batch."""
        return self.zero < 2 or not self.has_fsdp

    @property
    def _leaves_frozen_whole(self) -> bool:
        return self.frozen == self.size and not self.is_streamed and (self.zero < 3 or self.shards == 1)

    def shard(self, counts: Counts) -> float:
        """This rank's part of what trains: of the master weights, of their gradients, or of one moment."""
        return self.master * counts.trained / self.shards

    def frozen_shard(self, counts: Counts) -> float:
        return self.frozen * counts.frozen / (1 if self._leaves_frozen_whole else self.shards)

    def gathered(self, counts: Counts) -> float:
        return self.has_fsdp * self.size * (counts.trained + (0 if self._leaves_frozen_whole else counts.frozen))

    def resident(self, counts: Counts) -> float:
        """The shards of weights that stay on the device."""
        if self.offload == "none":
            return self.shard(counts) + self.frozen_shard(counts)
        if self.is_streamed:
            return 0
        return self.frozen_shard(counts) + self.reshards_blocks * self.size * counts.trained / self.shards

    def uploaded(self, counts: Counts) -> float:
        """The offloaded shards of weights, in the dtype of the computation."""
        return self.size * (counts.trained + self.is_streamed * counts.frozen) / self.shards

    def on_host(self, counts: Counts) -> float:
        if self.offload == "none":
            return 0
        narrowed = counts.trained * (self.master > self.size) + self.is_streamed * counts.frozen * (
            self.frozen > self.size
        )
        masters = (2 + self.num_optim_states) * self.shard(counts) + self.is_streamed * self.frozen_shard(counts)
        return masters + self.size * narrowed / self.shards

    def reducing(self, counts: Counts) -> float:
        """The buffers of one unit's reduction: a copy of its gradients, and this rank's part of their sum."""
        whole, shard = self.master * counts.trained, self.shard(counts)
        copies = shard * ((self.shards > 2) + 2 * (self.size < self.master)) if self.is_direct else whole
        return self.has_fsdp * (copies + shard)


# These five are fitted to runs on the CPU under Linux. All else is counted.
_PROCESS = 380 * 2**20
"""Resident in a rank without its tensors: the interpreter, torch and transformers."""
_LIBRARIES = 55 * 2**20
"""More in the command's own process, where a single rank runs. A forked rank doesn't count code that it never runs."""
_PER_TOKENIZER_ENTRY = 1000
_UNREUSED = 0.6
"""Of the pages that one kind of tensor has let go, the share that another can't use, since the holes don't suit it."""
_GAPS = 0.05
"""Between tensors, as a share of them."""


class TensorBytes(NamedTuple):
    parameters: float = 0
    gradients: float = 0
    optimizer: float = 0
    activations: float = 0
    buffers: float = 0
    """Those of collectives, and whatever else lives only for a moment."""


class MemoryEstimate(NamedTuple):
    tensors: TensorBytes
    """On the device, at their peak."""
    process: float
    """What is resident besides, on the CPU."""
    host: float
    """What is offloaded."""
    is_cpu: bool

    @property
    def on_device(self) -> float:
        return sum(self.tensors) + self.process

    @property
    def peak(self) -> float:
        """As `peak_memory` in a run's metrics has it."""
        return self.on_device + self.host * self.is_cpu


def estimate_rank_memory(
    anatomy: ModelStats, layout: Layout, micro: MicroBatchStats, starts: tuple[int, ...] | None, rank: int
) -> MemoryEstimate:
    """By its place in the pipeline."""
    sharding = StateBytes.of(anatomy, layout, anatomy.rounds_frozen)
    return _RankMemory(anatomy, layout, micro, anatomy.by_pipeline_rank(layout, starts)[rank], sharding).memory(rank)


def estimate_peak_memory(
    anatomy: ModelStats, layout: Layout, micro: MicroBatchStats, starts: tuple[int, ...] | None = None
) -> MemoryEstimate:
    # Of the ranks that hold the same, the earliest has the most micro-batches under way.
    firsts = {holding: rank for rank, holding in reversed(anatomy.by_pipeline_rank(layout, starts).items())}
    ranks = [estimate_rank_memory(anatomy, layout, micro, starts, rank) for rank in firsts.values()]
    return max(ranks, key=lambda memory: memory.peak)._replace(host=max(memory.host for memory in ranks))


@dataclass
class _RankMemory:
    anatomy: ModelStats
    layout: Layout
    micro: MicroBatchStats
    own: RankStats
    sharding: StateBytes

    def __post_init__(self) -> None:
        self._all = sum_counts([self.own.blocks, self.own.root])
        self._division, self._is_cpu = TPShape.of(self.layout), self.anatomy.device == "cpu"
        self._size, self._master = self.sharding.size, self.sharding.master
        self._stays = self.layout.offload == "none"
        self._resident, self._host = self.sharding.resident(self._all), self.sharding.on_host(self._all)
        if self.anatomy.workload.has_reference:
            frozen = Counts(frozen=self._all.trained + self._all.frozen)
            reference = StateBytes.of(self.anatomy, self.layout, self.anatomy.is_stored_rounded)
            self._resident += reference.resident(frozen)
            self._host += reference.on_host(frozen)

    def memory(self, rank: int) -> MemoryEstimate:
        layout, demand = self.layout, self.anatomy.workload
        schedule = layout.pipeline_schedule if layout.pipeline > 1 else "1f1b"
        flights = peak_in_flight(schedule, rank, layout.pipeline, len(self.own.stages), self.micro.number)
        moments = [self._scoring()]
        if demand.trains:
            moments = [self._updating(), *(moment for flight in flights for moment in self._backward(flight))]
        peak = max(moments, key=sum)
        if not self._is_cpu:
            return MemoryEstimate(peak, 0, self._host, is_cpu=False)
        unreused = sum(map(max, zip(*moments, strict=True))) - sum(peak)
        gaps = 0 if releases_freed_memory(layout, "cpu") else _UNREUSED * unreused + _GAPS * sum(peak)
        process = _PROCESS + _LIBRARIES * (layout.ranks == 1) + _PER_TOKENIZER_ENTRY * demand.tokenizer_size
        loading = self._loading()
        if sum(loading) > sum(peak) + gaps:
            return MemoryEstimate(loading, process, self._host, is_cpu=True)
        return MemoryEstimate(peak, process + gaps, self._host, is_cpu=True)

    def _at(self, gathered: float, gradients: float, activations: float = 0, buffers: float = 0) -> TensorBytes:
        optimizer = (
            self._stays * self.anatomy.workload.trains * self.sharding.num_optim_states * self.sharding.shard(self._all)
        )
        return TensorBytes(self._resident + gathered, gradients, optimizer, activations, buffers)

    def _loading(self) -> TensorBytes:
        """Fresh weights are drawn whole in fp32 and checked; stored ones are read a tensor at a time."""
        largest = self.anatomy.largest_whole
        return TensorBytes(self._resident, buffers=4 * largest if self.anatomy.workload.is_pretrained else 5 * largest)

    def _scoring(self) -> TensorBytes:
        return self._at(self._gathered, 0, self._kept(self.own.block) + self._logits)

    def _updating(self) -> TensorBytes:
        """Copies on other ranks are sent, received and added up."""
        copies = self._master * (3 * self.own.tied + 2 * self._all.copied) / self.sharding.shards
        return self._at(0, self._stays * self.sharding.shard(self._all), buffers=copies)

    def _backward(self, flight: InFlight) -> Iterator[TensorBytes]:
        """At the head, in the last block, in the first, and at the embedding."""
        own, sharding, size = self.own, self.sharding, self._size
        tokens, stage = self.micro.most_tokens, own.stages[flight.stage]
        held = sum(count * self._kept_by(each) for count, each in zip(flight.held, own.stages, strict=True))
        held += flight.owed * tokens * stage.blocks.passing
        left = held - self._kept_by(stage)
        if self.layout.pipeline > 1 and self.layout.pipeline_schedule == "zero-bubble":
            left += tokens * stage.blocks.passing
        before = self._sums(self._all, is_last=False) * flight.has_sums
        has_head = own.head is not None and flight.stage == len(own.stages) - 1
        head = own.head.trained if own.head and has_head else 0
        if has_head:
            casts = size * head * (size < self._master)
            yield self._at(self._gathered, before + self._master * head, held + self._logits, casts + self._grid(head))

        # In master precision autograd adds a gradient to the last at once, unless the table's is still to come.
        adds_at_once = flight.has_sums and sharding.sums_whole and size == self._master
        waiting = 0 if adds_at_once and (own.tied or not self.anatomy.is_tied) else size * head
        reduces = flight.is_last or not sharding.sums_whole
        fresh = size * (own.block.largest if adds_at_once else own.block.trained)
        fresh += size * own.block.largest * bool(own.block.stacked)
        buffers = reduces * sharding.reducing(own.block) + self._ahead + self._grid(own.block.largest)
        slopes = tokens * size * (2 * own.block.widest + 2 * self.anatomy.width / self._division.outer)
        slopes += tokens * self.micro.length * own.block.scores
        replay = self._kept(own.block) * bool(stage.replays)
        yield self._at(self._gathered, before + waiting + fresh, held + replay + slopes, buffers)

        after = self._sums(own.blocks, flight.is_last) + self._sums(own.root, is_last=False) * flight.has_sums
        gathered = sharding.gathered(own.root) + (0 if flight.is_last else self._gathered - sharding.gathered(own.root))
        last = sharding.gathered(own.block) * (flight.is_last and not flight.owed)
        yield self._at(gathered + last, after + waiting + fresh, left + self._kept(own.block) + slopes, buffers)

        if sharding.reshards_blocks:
            gathered = sharding.gathered(own.root)
        # On the CPU a tied table adds its rows to the head's gradient.
        is_shared = self.anatomy.is_tied and self._is_cpu and not own.tied and self.layout.tensor == 1
        table = 0 if is_shared else size * own.table.trained * (1 + (self.anatomy.is_tied and not own.tied))
        yield self._at(gathered, after + waiting + table, left)
        root = size * own.root.trained * (not adds_at_once and sharding.has_fsdp)
        yield self._at(gathered * (not flight.is_last), after + root, left, reduces * sharding.reducing(own.root))

    def _sums(self, counts: Counts, is_last: bool) -> float:
        """The gradients that stay on the device after a backward pass."""
        if self.sharding.sums_whole and not (is_last and self.sharding.has_fsdp):
            return self._master * counts.trained
        return self._stays * self.sharding.shard(counts)

    def _kept(self, counts: Counts) -> float:
        return self.micro.most_tokens * (counts.kept + self.micro.length * counts.scores)

    def _kept_by(self, stage: StageStats) -> float:
        """A recomputed block keeps its input, and where flash attention runs over long rows, that one's output."""
        division = self._division
        survivors = stage.replays * self.anatomy.width / division.outer / division.stretches
        if self.anatomy.keeps_attention(stage.replayed, self.micro.length):
            survivors += stage.replayed.attending
        return self._kept(stage.blocks) - self._kept(stage.replayed) + self.micro.most_tokens * survivors * self._size

    @property
    def _gathered(self) -> float:
        own = self.own
        return self.sharding.gathered(own.root) + self.sharding.gathered(
            own.block if self.sharding.reshards_blocks else own.blocks
        )

    @property
    def _ahead(self) -> float:
        """The next block, on its way."""
        sharding, block = self.sharding, self.own.block
        coming = sharding.is_streamed * 2 * (sharding.shard(block) + sharding.frozen_shard(block))
        return coming + (not self._is_cpu and sharding.reshards_blocks) * sharding.gathered(block)

    @property
    def _logits(self) -> float:
        """One chunk's, with the states before and after the last norm."""
        if not (head := self.own.head):
            return 0
        anatomy, size, tokens = self.anatomy, self._size, self.micro.most_tokens
        targets = max(1, ceil(tokens * self.micro.targets))
        chunk = targets / count_chunks(targets, max(1, round(head.widest)), 1, anatomy.device)
        is_fused = not self._is_cpu and size == 2 and self.layout.tensor == 1
        is_in_place = self._is_cpu and size == self._master and not self._division.is_grid
        each = 2 * size if is_fused else size if is_in_place else size + 2 * self._master
        each += 3 * size * anatomy.reworks_logits + size * anatomy.trains_rows
        whole = 2 * size * tokens if anatomy.execution and anatomy.execution.backbone is None else 0
        states = tokens * anatomy.width / self._division.outer * (self._master + 4 * size)
        return (chunk * each + whole) * head.widest + states

    def _grid(self, weight: float) -> float:
        """A grid's product holds other ranks' blocks of the weight, and their terms of its gradient."""
        return self._master * weight * (self._division.inner + 1) if self._division.is_grid else 0
