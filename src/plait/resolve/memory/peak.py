"""A rank's peak memory, taken as the most that it holds at any of the points in a step where a peak can lie."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from math import ceil
from typing import NamedTuple

from plait.config.layout import Layout
from plait.cpu.gloo import MIN_UNBUFFERED_NUMEL
from plait.data.packing import MAX_HIDDEN_PADDING
from plait.kernels.blockwise_attention import queries_per_block
from plait.kernels.divergence import CHUNK_DIVISOR
from plait.kernels.flash import backward_parts
from plait.kernels.lm_head import count_chunks
from plait.parallel.activation_offload import PAGE_BYTES
from plait.parallel.context.cost import MAX_GATHERED
from plait.parallel.pipeline.schedule import Phase, compute_order
from plait.parallel.sharding import BROADCAST_BYTES, SUM_BYTES
from plait.resolve.memory.attention import GATHERED_COPIES
from plait.resolve.memory.counts import Counts, TPShape, sum_counts
from plait.resolve.memory.images import ImageBytes
from plait.resolve.memory.kv_cache import kv_cache_bytes, prompts_of_replica
from plait.resolve.memory.state import StateBytes
from plait.resolve.memory.stats import ModelStats, RankStats, StageStats
from plait.resolve.memory.update import UpdateCost
from plait.resolve.memory.workload import BatchStats, MicroBatchStats, num_batch_shards


class InFlight(NamedTuple):
    """The micro-batches that a rank holds as a backward pass begins."""

    held: tuple[int, ...]
    """For each of the rank's stages, the micro-batches whose activations it keeps."""
    stage: int
    """The stage that this backward pass runs through."""
    deferred: int
    """The number of earlier passes whose weight gradients are still deferred."""
    has_grads: bool
    """Whether an earlier pass has left gradients."""
    is_last: bool


def peak_in_flight(schedule: str, rank: int, ranks: int, own_stages: int, micro_batches: int) -> list[InFlight]:
    """Return the points in a schedule at which this rank's memory may peak."""
    # Only gpipe never settles into a pattern.
    return _simulate_schedule(
        schedule, rank, ranks, own_stages, min(micro_batches, 2**12 if schedule == "gpipe" else 2 * ranks + 1)
    )


@lru_cache(2**14)
def _simulate_schedule(schedule: str, rank: int, ranks: int, own_stages: int, micro_batches: int) -> list[InFlight]:
    held, deferred, has_grads = [0] * own_stages, 0, False
    peaks: dict[tuple[int, bool, bool], InFlight] = {}
    for action in compute_order(schedule, rank, ranks, own_stages * ranks, micro_batches):
        stage = action.stage // ranks
        if action.phase is Phase.FORWARD:
            held[stage] += 1
        elif action.phase is Phase.WEIGHTS:
            deferred, has_grads = deferred - 1, True
        else:
            now = InFlight(tuple(held), stage, deferred, has_grads, action.micro_batch == micro_batches - 1)
            kind = stage, has_grads, now.is_last
            peaks[kind] = max(peaks.get(kind, now), now, key=lambda in_flight: sum(in_flight.held) + in_flight.deferred)
            held[stage] -= 1
            deferred, has_grads = deferred + (schedule == "zero-bubble"), has_grads or schedule != "zero-bubble"
    return list(peaks.values())


def releases_freed_memory(layout: Layout, device: str) -> bool:
    """Whether freed tensors go back to the system. A user who sets both options trades time for memory."""
    return device == "cpu" and layout.zero == 3 and bool(layout.recompute)


_PER_TOKEN_OF_LOSS = 64
"""Every context rank has the ids, positions, indices and log-probabilities of whole rows."""

# These five are fitted to runs on the CPU under Linux. All else is counted.
_PROCESS = 380 * 2**20
"""The interpreter, torch and transformers take this much in each rank."""
_LIBRARIES = 55 * 2**20
"""A single rank runs in the command's own process, which takes this much more than a forked one."""
_PER_TOKENIZER_ENTRY = 1000
_UNREUSED = 0.6
"""This fraction of the pages that one kind of tensor has freed is too fragmented for another kind to use."""
_GAPS = 0.05
"""The gaps between tensors add this fraction to their size."""


class TensorBytes(NamedTuple):
    parameters: float = 0
    gradients: float = 0
    optimizer: float = 0
    activations: float = 0
    buffers: float = 0
    """The buffers of collectives, and other temporaries."""


class MemoryEstimate(NamedTuple):
    tensors: TensorBytes
    """The tensors on the device, at their peak."""
    process: float
    """The rest of a CPU rank's resident memory."""
    host: float
    """The bytes that are offloaded."""
    is_cpu: bool
    host_activations: float = 0
    """The part of `host` that is activations."""

    @property
    def on_device(self) -> float:
        return sum(self.tensors) + self.process

    @property
    def peak(self) -> float:
        """The estimate of `peak_memory` in a run's metrics."""
        return self.on_device + self.host * self.is_cpu

    def peak_within(self, host_capacity: float) -> float:
        """Return the peak, given that activations for which the host has no room stay on the device."""
        return self.peak + (not self.is_cpu) * min(self.host_activations, max(0, self.host - host_capacity))


def estimate_rank_memory(
    stats: ModelStats, layout: Layout, micro: MicroBatchStats, starts: tuple[int, ...] | None, rank: int
) -> MemoryEstimate:
    """Estimate the peak of the rank at this index in the pipeline."""
    return _rank_memory(stats, layout, micro, starts, rank).memory(rank)


def _rank_memory(
    stats: ModelStats, layout: Layout, micro: MicroBatchStats, starts: tuple[int, ...] | None, rank: int
) -> "_RankMemory":
    state = StateBytes.of(stats, layout, stats.rounds_frozen)
    teacher = _rank_memory(stats.teacher, stats.teachers_layout(layout), micro, None, rank) if stats.teacher else None
    return _RankMemory(stats, layout, micro, stats.by_pipeline_rank(layout, starts)[rank], state, teacher)


def estimate_peak_memory(
    stats: ModelStats, layout: Layout, micro: MicroBatchStats, starts: tuple[int, ...] | None = None
) -> MemoryEstimate:
    """Estimate the peak of the rank that needs the most."""
    # Of the ranks that hold the same, the earliest has the most micro-batches under way.
    taught = stats.teacher.by_pipeline_rank(stats.teachers_layout(layout)) if stats.teacher else {}
    firsts = {(own, taught.get(rank)): rank for rank, own in reversed(stats.by_pipeline_rank(layout, starts).items())}
    ranks = [estimate_rank_memory(stats, layout, micro, starts, rank) for rank in firsts.values()]
    fullest_host = max(ranks, key=lambda memory: memory.host)
    return max(ranks, key=lambda memory: memory.peak)._replace(
        host=fullest_host.host, host_activations=fullest_host.host_activations
    )


@dataclass
class _RankMemory:
    stats: ModelStats
    layout: Layout
    micro: MicroBatchStats
    rank: RankStats
    state: StateBytes
    teacher: "_RankMemory | None"

    def __post_init__(self) -> None:
        self._all = sum_counts([self.rank.blocks, self.rank.root])
        self._tp, self._is_cpu = TPShape.of(self.layout), self.stats.device == "cpu"
        self._size, self._master = self.state.size, self.state.master
        tile = self.layout.tile_tokens or 0
        self._tile = tile if tile < self.micro.max_tokens else 0
        """The tokens of a tile, or 0 if the micro-batch isn't tiled."""
        self._images = ImageBytes.of(self.stats, self.layout, self.micro, has_tower=self.rank.vision is not None)
        self._is_on_device = self.layout.offload == "none"
        self._resident, self._host = self.state.resident(self._all), self.state.on_host(self._all)
        if self.stats.workload.has_reference:
            frozen = Counts(
                frozen=self._all.trained + self._all.frozen,
                packed_bytes=self._all.packed_bytes,
                frozen_experts=self._all.trained_experts + self._all.frozen_experts,
                packed_expert_bytes=self._all.packed_expert_bytes,
            )
            is_rounded = self.stats.is_stored_rounded or self.stats.quantization is not None
            reference = StateBytes.of(self.stats, self.layout, is_rounded)
            self._resident += reference.resident(frozen)
            self._host += reference.on_host(frozen)
        if teacher := self.teacher:
            self._resident += teacher._resident + teacher._lent
            self._host += teacher._host + self.micro.number * teacher._predictor_states(self.micro.tokens)

    def memory(self, index: int) -> MemoryEstimate:
        layout, workload = self.layout, self.stats.workload
        schedule = layout.pipeline_schedule if layout.pipeline > 1 else "1f1b"
        candidates = peak_in_flight(schedule, index, layout.pipeline, len(self.rank.stages), self.micro.number)
        moments = [self._in_inference()]
        if workload.trains:
            moments = [
                self._in_update(),
                *(moment for in_flight in candidates for moment in self._in_backward(in_flight)),
            ]
        if self.rank.vision is not None:
            moments.append(self._in_first_call())
        if workload.samples:
            moments.append(self._in_generation(workload.samples))
        if teacher := self.teacher:
            running = teacher._in_inference()
            moments.append(self._tensors(teacher._gathered - teacher._lent, 0, running.activations, running.buffers))
        peak = max(moments, key=sum)
        offloaded = max(map(self._on_host, candidates)) if workload.trains and layout.offload_activations else 0
        host = self._host + offloaded
        if not self._is_cpu:
            return MemoryEstimate(peak, 0, host, False, offloaded)
        unreused = sum(map(max, zip(*moments, strict=True))) - sum(peak)
        gaps = 0 if releases_freed_memory(layout, "cpu") else _UNREUSED * unreused + _GAPS * sum(peak)
        program = _PROCESS + _LIBRARIES * (layout.ranks == 1) + _PER_TOKENIZER_ENTRY * workload.tokenizer_size
        process = program + self._images.prefetched
        loading = self._in_loading()
        if sum(loading) > sum(peak) + gaps:
            return MemoryEstimate(loading, process, self._host, is_cpu=True)
        return MemoryEstimate(peak, process + gaps, host, True, offloaded)

    def _tensors(self, gathered: float, gradients: float, activations: float = 0, buffers: float = 0) -> TensorBytes:
        optimizer = self._is_on_device * self.stats.workload.trains * self.state.optimizer_state(self._all)
        return TensorBytes(self._resident + gathered, gradients, optimizer, activations, buffers)

    def _in_loading(self) -> TensorBytes:
        """Fresh weights are drawn whole in fp32 and checked; stored ones are read a tensor at a time."""
        largest = self.stats.largest_init_unit
        return TensorBytes(self._resident, buffers=4 * largest if self.stats.workload.is_pretrained else 5 * largest)

    def _in_inference(self) -> TensorBytes:
        block = self.rank.block
        activations = max(self._saved(block) + self._in_tile + self._logits + self._images.inputs, self._images.forward)
        return self._tensors(self._gathered, 0, activations, block.dequantizing_bytes)

    def _in_generation(self, rows: BatchStats) -> TensorBytes:
        """Beside the KV cache lie one block's work on a pass of prompts, and a few copies of each row's logits."""
        layout, block, head = self.layout, self.rank.block, self.rank.head
        prompts, longest = prompts_of_replica(layout, rows, rows.together), rows.longest - rows.targets * rows.mean
        tokens = max(longest, min(prompts * longest, layout.micro_batch_tokens or 0))
        prefill = max(tokens * (block.saved_bytes + longest * block.score_bytes), self._images.forward)
        logits = prompts * rows.together * head.max_width * self._tp.inner * 4 * self._master if head else 0
        cache = kv_cache_bytes(self.stats, layout, rows, rows.together)
        return self._tensors(self._gathered, 0, cache + prefill + logits, block.dequantizing_bytes)

    def _in_first_call(self) -> TensorBytes:
        """FSDP frees the buffer of the root's all-gather only at the first block, and so after the tower has run."""
        root, images = self.state.gathered_copy(self.rank.root), self._images
        buffer = self.state.gathered(self.rank.root) * (self.state.shards > 1)
        return self._tensors(root, 0, images.saved + images.forward, buffer)

    def _in_update(self) -> TensorBytes:
        """The gradients of replicated parameters are sent, received and added up. Then the optimizer steps."""
        of_tower = self.rank.vision.replicated if self.rank.vision else 0
        summed = 3 * self.rank.tied + 2 * (self._all.replicated - of_tower)
        # A tower's gradients need no sum, but the first tensor rank sends its new values to the others, in buckets.
        sent = min(BROADCAST_BYTES, self._master * (self.layout.tensor - 1) * of_tower / self.state.shards)
        copies = min(self._master * summed / self.state.shards, 3 * SUM_BYTES[self.stats.device]) + sent
        stepping = UpdateCost(self.stats, self.layout, self.state, self._all).buffers
        return self._tensors(0, self._is_on_device * self.state.shard(self._all), buffers=max(copies, stepping))

    def _in_backward(self, in_flight: InFlight) -> Iterator[TensorBytes]:
        """Yield what is held at the head, in the last block, in the first block, at the embeddings, and in a tower."""
        rank, state, size = self.rank, self.state, self._size
        tokens, stage = self.micro.max_tokens, rank.stages[in_flight.stage]
        held = sum(count * self._saved_by(each) for count, each in zip(in_flight.held, rank.stages, strict=True))
        held += in_flight.deferred * tokens * stage.blocks.linear_io_bytes
        held += in_flight.held[0] * self._images.saved + sum(in_flight.held) * self._images.sent
        left = held - self._saved_by(stage)
        of_a_block = self._checkpointed(stage) / max(1, stage.num_recomputed)
        if self.layout.offload_activations:  # only one block's share is on the device, on its way to or from the host
            held += of_a_block - self._offloaded(in_flight)
            left += self._checkpointed(stage) - self._offloaded(in_flight)
        if self.layout.pipeline > 1 and self.layout.pipeline_schedule == "zero-bubble":
            left += tokens * stage.blocks.linear_io_bytes
        before = state.grads_kept(self._all, is_last=False) * in_flight.has_grads
        vision, images = None if in_flight.stage else rank.vision, self._images
        if vision:  # in the forward pass before: in the tower, and after the stage's last block
            yield self._tensors(self._gathered, before, left + images.forward, vision.dequantizing_bytes)
            yield self._tensors(self._gathered, before, held + images.inputs)
        has_head = rank.head is not None and in_flight.stage == len(rank.stages) - 1
        head = rank.head.trained if rank.head and has_head else 0
        if has_head:
            casts = size * head * (size < self._master)
            yield self._tensors(
                self._gathered, before + self._master * head, held + self._logits, casts + self._nd_buffers(head)
            )

        # The head's gradient can't be added to the last while the table's is still to come.
        accumulates_in_place = state.adds_in_place(in_flight.has_grads)
        waiting = 0 if accumulates_in_place and (rank.tied or not self.stats.is_tied) else size * head
        reduces = in_flight.is_last or not state.accumulates_unsharded
        fresh = size * sum(
            min(part.trained, rank.block.largest) if own.adds_in_place(in_flight.has_grads) else part.trained
            for own, part in state.parts(rank.block)
        )
        fresh += size * rank.block.largest * bool(rank.block.expert_grads)
        buffers = reduces * state.reducing(rank.block) + self._prefetched + self._nd_buffers(rank.block.largest)
        buffers += rank.block.dequantizing_bytes
        grad_outputs = self._block_temporaries
        recomputing = self._saved(rank.block) * bool(stage.num_recomputed)
        # A tiled norm saves the very input that checkpointing has kept, where an untiled one may make a copy.
        recomputing += of_a_block * (bool(self.layout.offload_activations) - bool(self._tile))
        yield self._tensors(self._gathered, before + waiting + fresh, held + recomputing + grad_outputs, buffers)

        after = (
            state.grads_kept(rank.blocks, in_flight.is_last)
            + state.grads_kept(rank.root, is_last=False) * in_flight.has_grads
        )
        gathered = state.gathered_copy(rank.root) + (
            0 if in_flight.is_last else self._gathered - state.gathered_copy(rank.root)
        )
        last = state.gathered_copy(rank.block) * (in_flight.is_last and not in_flight.deferred)
        yield self._tensors(
            gathered + last,
            after + waiting + fresh,
            left + self._saved(rank.block) + grad_outputs,
            buffers + reduces * self._being_reduced,
        )

        if state.reshards_blocks:
            gathered = state.gathered_copy(rank.root)
        # On the CPU a tied table adds its rows to the head's gradient.
        is_shared = self.stats.is_tied and self._is_cpu and not rank.tied and self.layout.tensor == 1
        table = 0 if is_shared else size * rank.table.trained * (1 + (self.stats.is_tied and not rank.tied))
        yield self._tensors(gathered, after + waiting + table, left)
        if vision and vision.trained:
            # Where calls share a weight, autograd adds up their gradients before it adds them to earlier passes'.
            of_tower = size * vision.trained * (not accumulates_in_place or images.later_calls > 0)
            left -= images.saved
            for grads, saved in ((0, images.saved), (of_tower, images.later_calls)):
                activations = left + saved + images.backward
                yield self._tensors(gathered, after + waiting + grads, activations, vision.dequantizing_bytes)
        root = size * rank.root.trained * (not accumulates_in_place and state.has_fsdp)
        buffers = reduces * state.reducing(rank.root)
        yield self._tensors(gathered * (not in_flight.is_last), after + root, left, buffers)

    def _saved(self, counts: Counts) -> float:
        saved = counts.saved_bytes - counts.untiled_bytes * bool(self._tile)
        return self.micro.max_tokens * (saved + self.micro.length * counts.score_bytes)

    @property
    def _in_tile(self) -> float:
        """What a tiled MLP computes again for one tile."""
        return self._tile * self.rank.block.untiled_mlp_bytes

    @property
    def _block_temporaries(self) -> float:
        """The gradients under way in a block, in its MLP or its experts, or else in its attention or mixer."""
        stats, block, blocks, tokens = self.stats, self.rank.block, self.rank.blocks, self.micro.max_tokens
        passed_on = 2 * stats.streams * stats.width / self._tp.outer
        in_attention = tokens * self.micro.length * block.score_bytes + self._block_of_scores
        freed = tokens * block.mlp_bytes
        if self._tile:  # the MLP and its norm had saved only their inputs
            freed += tokens * (
                2 * self._size * stats.width / self._tp.outer / self._tp.sequence - block.untiled_mlp_bytes
            )
        in_mixing = max(in_attention, tokens * blocks.scan_bytes) - freed
        in_mlp = (self._tile or tokens) * max(2 * self._size * block.max_width, block.dispatch_bytes)
        if self._tile:  # the tiles' weight gradients add up in fp32
            in_mlp += self._in_tile + self._master * blocks.tiled_weights
        is_long = backward_parts(tokens * blocks.query_bytes, kv_heads=sys.maxsize) > 1
        gathered = GATHERED_COPIES * min(tokens * blocks.gathered_kv_bytes, self._size * MAX_GATHERED)
        in_kernel = tokens * blocks.long_attention_bytes if is_long else tokens * blocks.attention_bytes + gathered
        in_kernel += tokens * blocks.shared_prefix_bytes * bool(self.layout.share_prefixes)
        widest = max(in_mlp, in_kernel - freed)
        return tokens * self._size * passed_on + widest + max(0, in_mixing)

    @property
    def _block_of_scores(self) -> float:
        """Blockwise attention's backward holds one block's weights, their gradient, and a soft cap's slopes."""
        if not (heads := self.rank.blocks.blockwise_heads):
            return 0
        length, tokens = self.micro.length, self.micro.max_tokens * self.layout.context
        may_gather = 0 < self.micro.max_tokens * self.rank.blocks.gathered_kv_bytes <= self._size * MAX_GATHERED
        heads = heads if may_gather or self.layout.context == 1 else ceil(heads / self.layout.context)
        queries = min(queries_per_block(heads, length, self.stats.device), tokens)
        return heads * queries * min(length + queries, tokens) * (3 * self._master + self._size % self._master)

    def _saved_by(self, stage: StageStats) -> float:
        tp = self._tp
        hidden = self.stats.width / tp.outer / tp.sequence
        # Each further residual stream is projected and rescaled at both ends of the model.
        survivors = hidden * 6 * (self.stats.streams - 1)
        # Per-layer inputs outlive recompute, and so do the input and the normalised values of their norm, in fp32.
        survivors += self.stats.per_layer_input_width * (1 + 2 * self._master / self._size)
        # Shared keys and values outlive recompute too, and each stage receives them or sends them on.
        # Their gradients take the room that a layer saves by making no keys of its own.
        if stage.num_recomputed or self.layout.pipeline > 1:
            survivors += self.stats.shared_kv_width(tp)
        outside = self.micro.max_tokens * survivors * self._size
        return self._saved(stage.blocks) - self._saved(stage.recomputed) + self._checkpointed(stage) + outside

    def _checkpointed(self, stage: StageStats) -> float:
        """A recomputed block saves its input. On long rows it may also save the output of varlen attention."""
        values = stage.num_recomputed * self.stats.streams * self.stats.width / self._tp.outer / self._tp.sequence
        if self.stats.saves_attention(self.layout, stage.recomputed, self.micro.length):
            values += stage.recomputed.attention_macs
        return self.micro.max_tokens * values * self._size

    def _offloaded(self, in_flight: InFlight) -> float:
        stages = zip(in_flight.held, self.rank.stages, strict=True)
        return sum(count * self._checkpointed(stage) for count, stage in stages)

    def _on_host(self, in_flight: InFlight) -> float:
        """Each block takes whole pages for each micro-batch."""
        blocks = sum(
            count * stage.num_recomputed for count, stage in zip(in_flight.held, self.rank.stages, strict=True)
        )
        return blocks * PAGE_BYTES * ceil(self._offloaded(in_flight) / max(1, blocks) / PAGE_BYTES)

    @property
    def _gathered(self) -> float:
        rank = self.rank
        return self.state.gathered_copy(rank.root) + self.state.gathered_copy(
            rank.block if self.state.reshards_blocks else rank.blocks
        )

    @property
    def _lent(self) -> float:
        """What stays gathered of a teacher, so that the student's loss can run its head."""
        return self.state.gathered_copy(self.rank.root) if self.rank.head else 0

    def _predictor_states(self, tokens: float) -> float:
        """A teacher's last hidden states for a micro-batch's targets, of which each rank has all."""
        whole = tokens * self.layout.context * num_batch_shards(self.layout) * self.micro.targets
        return whole * self._size * self.stats.width / self._tp.outer if self.rank.head else 0

    @property
    def _being_reduced(self) -> float:
        """On the CPU, the gradients of two blocks may still be on their way while a third computes."""
        block, state = self.rank.block.trained, self.state
        overlaps = state.keeps_gathered and state.shards > 1 and block >= MIN_UNBUFFERED_NUMEL
        return overlaps * self._size * min(2 * block, self.rank.blocks.trained - block)

    @property
    def _prefetched(self) -> float:
        """The bytes of the next block, which is gathered or uploaded ahead."""
        state, block = self.state, self.rank.block
        coming = state.is_streamed * 2 * (state.shard(block) + state.frozen_shard(block))
        return coming + (not self._is_cpu and state.reshards_blocks) * state.gathered_copy(block)

    @property
    def _logits(self) -> float:
        """The bytes of one chunk of logits, and of the hidden states before and after the last norm."""
        if not (head := self.rank.head):
            return 0
        stats, size, tokens = self.stats, self._size, self.micro.max_tokens
        targets = max(1, ceil(tokens if self.layout.share_prefixes else tokens * self.micro.targets))
        width = max(1, round(head.max_width)) * (CHUNK_DIVISOR if self.teacher else 1)
        chunk = targets / count_chunks(targets, width, 1, stats.device)
        is_fused = not self._is_cpu and size == 2
        is_in_place = self._is_cpu and size == self._master and not self._tp.is_nd
        is_in_place &= not self.layout.share_prefixes  # such runs read `out.logprobs`, which takes copies
        each = 2 * size if is_fused else size if is_in_place else size + 2 * self._master
        if self.teacher:  # both distributions, and two temporaries of their divergence
            each = size * (size < self._master) + 4 * self._master
        each += 3 * size * stats.transforms_logits + size * stats.trains_rows
        whole = 2 * size * tokens if stats.execution and stats.execution.backbone is None else 0
        states = tokens * stats.width / self._tp.outer * (self._master * (not self._tile) + 4 * size)
        if stats.context and not stats.context.shards_inputs:  # only the blocks work on shards
            states *= self.layout.context
        if (context := self.layout.context) > 1:  # gathered states are put into rows, and have a gradient
            states += context * tokens * (_PER_TOKEN_OF_LOSS + 3 * size * stats.width * stats.workload.reads_hidden)
        if self.layout.share_prefixes and stats.workload.reads_hidden:  # each row gets a copy of its prefix's states
            is_paired = stats.workload.rows and stats.workload.rows.together == 2
            states += 3 * size * stats.width * tokens * (1 if is_paired else MAX_HIDDEN_PADDING - 1)
        if self.teacher:  # they are uploaded, and put in the student's order
            states += 2 * self.teacher._predictor_states(tokens)
        return (chunk * each + whole) * head.max_width + states

    def _nd_buffers(self, weight: float) -> float:
        """A 2D or 3D matmul holds other ranks' shards of the weight, and their terms of its gradient."""
        return self._master * weight * (self._tp.inner + 1) if self._tp.is_nd else 0
