"""`Engine.generate`: dividing the prompts among the ranks, and setting the model up to complete them.

A KV cache holds whole rows, so context ranks take different prompts, as data ranks do.
"""

from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from math import inf
from numbers import Integral
from typing import Any

import torch

from plait import fast_paths, seeds
from plait.config.layout import Layout, parse_bytes
from plait.data.batch import Batch
from plait.data.packing import TokenMicroBatcher
from plait.distributed.memory import allocated, free_memory
from plait.distributed.mesh import CONTEXT_AXES, Mesh
from plait.distributed.sync import all_gather_call, run_on_all
from plait.engine.generation.images import (
    ImagesByPrompt,
    images_of_prompts,
    refuse_token_types_of_text,
    take_model_inputs,
)
from plait.engine.generation.params import SamplingParams, for_each_prompt
from plait.engine.generation.passes import Passes, sampler_rank
from plait.engine.generation.processors import BatchedProcessors, BatchedStopping, Request
from plait.engine.generation.scheduler import KVBudget, Scheduler
from plait.engine.generation.search import search_for
from plait.engine.step import StepRunner
from plait.errors import Refusal
from plait.fast_paths import FastPath
from plait.kernels.kv_cache import CACHED_MICRO_BATCHES, CacheShape
from plait.kernels.uploads import upload
from plait.models.vision import set_attention
from plait.parallel.decode_graphs import DecodeGraphs, GraphStatus
from plait.parallel.decoder import DecodeConfig, Decoder
from plait.parallel.linear import packed_weights
from plait.parallel.model import CausalLMWithLoss
from plait.parallel.parallelize import ParallelModel
from plait.parallel.slot_decoder import SlotDecoder
from plait.phases import phase

_FREE_SHARE = 0.5
"""The share of free memory that copies of the weights may take. The KV cache needs the rest."""
_FEWEST_TOKENS = 16
"""For fewer new tokens it doesn't pay to capture CUDA graphs, or to pack the weights on the CPU."""


@dataclass(frozen=True)
class Generated:
    sequences: torch.Tensor
    """Each prompt as it was given, then its new tokens, then padding."""
    lengths: torch.Tensor
    """How many new tokens each sequence has, an EOS at its end included."""


@dataclass(frozen=True)
class Generator:
    """Implements `Engine.generate`."""

    model: ParallelModel
    mesh: Mesh
    layout: Layout
    runner: StepRunner
    hf_model: Any
    """The Hugging Face model, on the meta device."""
    get_config: Callable[[bool], DecodeConfig]
    """Takes whether the call has images."""
    graph_status: GraphStatus = field(default_factory=GraphStatus)

    @phase("generation")
    def generate(
        self, given: Mapping[str, Any], options: Mapping[str, Any], local: bool, seed: int | Sequence[int] | None
    ) -> Generated:
        batcher, mesh = self.runner.batcher, self.mesh
        seed = int(seed) if isinstance(seed, Integral) else seed  # numpy's have another repr, which keys the samples
        if not isinstance(batcher, TokenMicroBatcher):
            raise Refusal("Only a language model can generate, and this engine has an nn.Sequential.")

        def propose() -> tuple[tuple[Batch, SamplingParams, list[int] | None, list[int] | None], Batch, list[int]]:
            inputs, settings = take_model_inputs(options, batcher.limits)
            limits = replace(batcher.limits, positions=None)
            batch = Batch({**given, **inputs, "options": {"seed": seed, **settings}}, limits)
            refuse_token_types_of_text(batch)
            own_seeds = for_each_prompt("seed", seed, batch.size)
            own_limits = for_each_prompt("max_new_tokens", settings.get("max_new_tokens"), batch.size, least=1)
            if own_limits is not None:
                settings["max_new_tokens"] = max(own_limits, default=1)
            params = SamplingParams(self.hf_model, settings, batcher.limits.positions, mesh.device)
            return (batch, params, own_seeds, own_limits), batch, [batch.size, any(row.images for row in batch.rows)]

        (batch, params, own_seeds, own_limits), counts = self.runner.begin_call("generate", local, propose)
        first = sum(size for size, _ in counts[: mesh.data_rank]) if local else 0
        images = images_of_prompts(batch, first) if any(has_images for _, has_images in counts) else None
        prompts: dict[int, list[int]] = {first + index: [] for index in range(batch.size)}
        prompts |= {first + row.index: batch.input_ids[row.index, row.columns].tolist() for row in batch.rows}
        run_on_all("generate", lambda: params.check_lengths(prompts))

        key = self.runner.next_key("generate") if seed is None else ("generate", seed if own_seeds is None else 0)
        by_length = sorted(prompts, key=lambda number: len(prompts[number]))
        axes = CONTEXT_AXES if local else (*mesh.batch_axes, *CONTEXT_AXES)
        own = by_length[mesh.shape.index_of(mesh.coordinate, axes) :: mesh.shape.size_of(axes)]

        def request(number: int) -> Request:
            prompt, limit = prompts[number], own_limits[number - first] if own_limits else None
            # With a seed of its own, a prompt gets the samples of a call that has that seed and no other prompt.
            own_key = ("generate", own_seeds[number - first], 0) if own_seeds else (*key, number)
            return Request(number, prompt, params.for_prompt(prompt, number, limit), seeds.derive(*own_key))

        requests = run_on_all(
            "generate", lambda: [request(number) for number in own if mesh.rank == sampler_rank(mesh)]
        )
        config = self.get_config(images is not None)
        for number in reversed(own):  # as the scheduler takes them
            if images and number in images and not self.runner.p2p.rank:
                images[number].images.prefetch()
        budget = KVBudget(CACHED_MICRO_BATCHES * batcher.packing.budget, batcher.limits.positions, config)
        processors, stopping = BatchedProcessors(params, mesh.device), BatchedStopping(params, mesh.device)
        start_search, lanes = partial(search_for, params.config, processors, stopping), mesh.shape.pipeline
        schedulers = [Scheduler(requests[lane::lanes], budget, start_search, mesh.device.type) for lane in range(lanes)]
        with seeds.keyed(*key, device=mesh.device):
            self._decode(schedulers, config, images, params.config.max_length - 1)
        found = all_gather_call("generate", lambda: dict(ChainMap(*(each.results for each in schedulers))))
        results = {number: sequences for own in found for number, sequences in own.items()}
        return _assemble(batch, [new for number in prompts for new in results[number]], params, given["input_ids"])

    def _decode(
        self, schedulers: list[Scheduler], config: DecodeConfig, images: ImagesByPrompt | None, new_tokens: int
    ) -> None:
        model, mesh = self.model, self.mesh
        stays_gathered = not model.data_parallel.reshards_blocks or all(
            all_gather_call("generate", self._has_room_for_all_weights)
        )
        packs = mesh.device.type == "cpu" and stays_gathered and new_tokens >= _FEWEST_TOKENS
        packs = packs and self._has_room_for_all_weights(copies=2)
        make_decoder = partial(self._decoder, config, stays_gathered)
        shares_passes = not stays_gathered or self.layout.expert > 1
        with self._generation_mode(config, stays_gathered, packs):
            Passes(model, mesh, self.runner, schedulers, make_decoder, images, stays_gathered, shares_passes).run()

    def _decoder(self, config: DecodeConfig, stays_gathered: bool, shape: CacheShape | None) -> Decoder | SlotDecoder:
        root, p2p, device = self.model.root, self.runner.p2p, self.mesh.device
        assert isinstance(root, CausalLMWithLoss)
        stages = self.model.partition.stages[p2p.rank :: p2p.size]
        has_graphs = device.type == "cuda" and self._can_replay(stays_gathered, shape)
        if shape is None:
            return Decoder(root, stages, config, device)
        graphs = DecodeGraphs(self.graph_status, device) if has_graphs else None
        return SlotDecoder(root, stages, config, device, shape, graphs)

    def _can_replay(self, stays_gathered: bool, shape: CacheShape | None) -> bool:
        layout, reason = self.layout, None
        if layout.tensor * layout.pipeline * layout.expert > 1:
            reason = "the layout has a tensor, pipeline or expert axis"
        elif not stays_gathered:
            reason = "the weights are gathered for each token"
        elif shape is None:
            reason = "the model runs on transformers' cache"
        elif shape.new_tokens + 1 < _FEWEST_TOKENS:
            reason = f"no call has asked for {_FEWEST_TOKENS} new tokens"
        return fast_paths.applies(FastPath.DECODE_GRAPH, reason) and fast_paths.is_allowed(FastPath.DECODE_GRAPH)

    @contextmanager
    def _generation_mode(self, config: DecodeConfig, stays_gathered: bool, packs: bool) -> Iterator[None]:
        model = self.model
        with torch.inference_mode(False), ExitStack() as stack:
            # Entered around the whole call, these leave each pass the same tensors, such as DoRA's norms.
            for context in self.runner.around_passes:
                stack.enter_context(context())
            stack.callback(model.data_parallel.finish, with_gradients=False)
            stack.callback(set_attention, model.root.model, model.config.attention)
            model.root.train(False)
            set_attention(model.root.model, config.usual_attention)
            if stays_gathered:
                stack.enter_context(model.data_parallel.keep_unsharded())
            if packs:
                layers = [model.modules[name] for name in model.partition.layers]
                stack.enter_context(packed_weights(filter(None, [*layers, model.root.model.get_output_embeddings()])))
            yield

    def _has_room_for_all_weights(self, copies: int = 1) -> bool:
        gathered = sum(
            shard.region.numel * (self.mesh.shape.size_of(spec.fsdp_axes.shard) if spec.fsdp_axes else 1)
            for spec in self.model.table.values()
            for shard in spec.shards_of(self.mesh.rank)
        )
        device = self.mesh.device
        free = min(free_memory(device), (parse_bytes(self.layout.device_memory) or inf) - allocated(device))
        return copies * gathered * self.model.root.dtype.itemsize <= _FREE_SHARE * free


def _assemble(batch: Batch, sequences: list[list[int]], params: SamplingParams, given: Any) -> Generated:
    """Lay out the result as transformers does: each prompt as it was given, its new tokens, and padding."""
    lengths = torch.tensor([len(new) for new in sequences], dtype=torch.long)
    ends = torch.full((len(sequences), max(map(len, sequences), default=0)), params.padding)
    ends[torch.arange(ends.shape[1]) < lengths[:, None]] = torch.tensor(
        [token for new in sequences for token in new], dtype=torch.long
    )
    prompts = torch.tensor(batch.input_ids).repeat_interleave(params.config.num_return_sequences, dim=0)
    device = given.device if isinstance(given, torch.Tensor) else lengths.device
    return Generated(upload(torch.cat([prompts, ends], dim=1), device), upload(lengths, device))
