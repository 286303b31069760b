"""`Engine.generate`: scheduling prompts into batches that fit the KV cache, and running them on all ranks.

A KV cache holds whole rows, so context ranks take different prompts, as data ranks do. One rank of each such replica
picks the tokens. It tells the others each prefill or decode step, which they only carry out, so no rank waits for one
that has finished.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from math import inf
from typing import Any

import torch

from plait import seeds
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
from plait.engine.generation.processors import BatchedProcessors, BatchedStopping, Request
from plait.engine.generation.search import TokenSearch, search_for
from plait.engine.step import StepRunner
from plait.errors import Refusal
from plait.kernels.uploads import upload
from plait.models.dora import dora_adapters, keeping_norms
from plait.models.vision import set_attention
from plait.parallel.decoder import DecodeConfig, Decoder, GenerationStep, Prefill, StageTransport
from plait.parallel.model import CausalLMWithLoss
from plait.parallel.parallelize import ParallelModel
from plait.parallel.pipeline.p2p import GENERATION
from plait.parallel.prompt_images import PromptImages
from plait.phases import phase

_MAX_ROWS = 512
"""Each row has logits over the whole vocabulary."""
_CACHED_MICRO_BATCHES = 8
"""A token's keys and values take about a twelfth of what training keeps for it."""
_FREE_SHARE = 0.5
"""The share of free memory that all-gathered weights may take. The KV cache needs the rest."""
_DUMMY_STEP = Prefill([[0]])
"""A replica that has finished runs this, to join the others' all-gathers and to run its experts for them."""


@dataclass(frozen=True)
class Generated:
    sequences: torch.Tensor
    """Each prompt as it was given, then its new tokens, then padding."""
    lengths: torch.Tensor
    """How many new tokens each sequence has, an EOS at its end included."""


@dataclass(frozen=True)
class KVBudget:
    """Decides which requests can share a batch."""

    tokens: int
    """The size of the KV cache, padding included. A prompt that needs more runs alone."""
    positions: int | None
    """Some models slice their masks from a table of this length, in which padding counts."""
    config: DecodeConfig

    def fits(self, requests: list[Request]) -> bool:
        rows, lengths = len(requests) * requests[0].width, {len(request.prompt) for request in requests}
        width = max(lengths) + max(request.params.longest - len(request.prompt) for request in requests)
        longest = max(request.params.longest for request in requests)
        return (
            self.config.cache is not None
            and (self.config.pads or len(lengths) == 1)
            and longest <= (self.config.rotary_threshold or longest)
            and width <= (self.positions or width)
            and rows <= _MAX_ROWS
            and rows * width <= self.tokens
        )


class BatchScheduler:
    """Runs requests in static batches, longest prompts first. A batch's rows share each pass until they end."""

    def __init__(
        self, requests: Iterable[Request], budget: KVBudget, start_search: Callable[[list[Request]], TokenSearch]
    ) -> None:
        self.results: dict[int, list[list[int]]] = {}
        """The new tokens of the finished batches, by the prompt's number."""
        self._waiting, self._budget, self._start_search = (
            sorted(requests, key=lambda each: len(each.prompt)),
            budget,
            start_search,
        )
        self._search: TokenSearch | None = None

    @torch.no_grad()
    def next_step(self, logits: torch.Tensor | None) -> GenerationStep | None:
        """Take the last step's logits, and return the next step, or `None` once all prompts have ended."""
        if self._search is not None:
            assert logits is not None
            if (step := self._search.advance(logits)) is not None:
                return step
            self.results |= self._search.results
        return self._next_batch()

    def _next_batch(self) -> Prefill | None:
        requests: list[Request] = []
        while self._waiting and (not requests or self._budget.fits([*requests, self._waiting[-1]])):
            requests.append(self._waiting.pop())
        self._search = self._start_search(requests) if requests else None
        return Prefill([each.prompt for each in requests], [each.number for each in requests]) if requests else None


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

    @phase("generation")
    def generate(
        self, given: Mapping[str, Any], options: Mapping[str, Any], local: bool, seed: int | Sequence[int] | None
    ) -> Generated:
        batcher, mesh = self.runner.batcher, self.mesh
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

        requests = run_on_all("generate", lambda: [request(number) for number in own if mesh.rank == self._sampler])
        config = self.get_config(images is not None)
        for number in reversed(own):  # as the scheduler takes them
            if images and number in images and not self.runner.p2p.rank:
                images[number].images.prefetch()
        budget = KVBudget(_CACHED_MICRO_BATCHES * batcher.packing.budget, batcher.limits.positions, config)
        processors, stopping = BatchedProcessors(params, mesh.device), BatchedStopping(params, mesh.device)
        scheduler = BatchScheduler(requests, budget, lambda together: search_for(together, processors, stopping))
        with seeds.keyed(*key, device=mesh.device):
            self._decode(scheduler, config, images)
        found = all_gather_call("generate", lambda: scheduler.results)
        results = {number: sequences for own in found for number, sequences in own.items()}
        return _assemble(batch, [new for number in prompts for new in results[number]], params, given["input_ids"])

    @property
    def _sampler(self) -> int:
        """The rank that picks the tokens of this rank's prompts."""
        shape = self.mesh.shape
        return shape.rank_of(self.mesh.coordinate.replace(pipeline=shape.pipeline - 1, tensor=0))

    def _decode(self, scheduler: BatchScheduler, config: DecodeConfig, images: ImagesByPrompt | None) -> None:
        """`images` is `None` if no rank's prompts have any."""
        model, mesh, p2p = self.model, self.mesh, self.runner.p2p
        assert isinstance(model.root, CausalLMWithLoss)
        transport = StageTransport(
            lambda stage, tree: p2p.send(stage % p2p.size, (GENERATION, stage, 0), tree),
            lambda stage: p2p.receive((stage - 1) % p2p.size, (GENERATION, stage, 0)),
        )
        decoder = Decoder(model.root, model.partition.stages[p2p.rank :: p2p.size], transport, config, mesh.device)
        stays_gathered = not model.data_parallel.reshards_blocks or all(
            all_gather_call("generate", self._has_room_for_all_weights)
        )
        logits, must_join = None, True
        with self._generation_mode(config, stays_gathered):
            while any(steps := all_gather_call("generate", partial(scheduler.next_step, logits))):
                step, loaded = steps[self._sampler], []
                if images is not None and any(isinstance(each, Prefill) for each in steps):
                    # Outside the pass, a picture that can't be read is an error that all ranks share.
                    loaded = run_on_all("generate", partial(self._load_images, step, images))
                if step or must_join:
                    with self.runner.running(training=False):
                        logits = decoder.logits(step or _DUMMY_STEP, loaded)
                        p2p.finish()
                must_join = not stays_gathered or self.layout.expert > 1

    def _load_images(self, step: GenerationStep | None, images: ImagesByPrompt) -> list[PromptImages | None]:
        found = [images.get(number) for number in step.numbers] if isinstance(step, Prefill) else []
        return found if self.runner.p2p.rank else [own and own.loaded() for own in found]

    @contextmanager
    def _generation_mode(self, config: DecodeConfig, stays_gathered: bool) -> Iterator[None]:
        model = self.model
        model.root.train(False)
        set_attention(model.root.model, config.attention)
        try:
            with (
                model.data_parallel.keep_unsharded() if stays_gathered else nullcontext(),
                keeping_norms(dora_adapters(model.root)),
            ):
                yield
        finally:
            set_attention(model.root.model, model.config.attention)
            model.data_parallel.finish(with_gradients=False)

    def _has_room_for_all_weights(self) -> bool:
        gathered = sum(
            shard.region.numel * (self.mesh.shape.size_of(spec.fsdp_axes.shard) if spec.fsdp_axes else 1)
            for spec in self.model.table.values()
            for shard in spec.shards_of(self.mesh.rank)
        )
        device = self.mesh.device
        free = min(free_memory(device), (parse_bytes(self.layout.device_memory) or inf) - allocated(device))
        return gathered * self.model.root.dtype.itemsize <= _FREE_SHARE * free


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
