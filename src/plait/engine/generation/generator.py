"""A call of `generate` on all ranks. They agree on each forward pass, so none waits for one that has ended."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from math import inf
from typing import Any

import torch

from plait import compat, seeds
from plait.config.layout import Layout, parse_bytes
from plait.data.batch import Batch
from plait.data.packing import TokenMicroBatcher
from plait.distributed.memory import allocated, free_memory
from plait.distributed.mesh import Mesh
from plait.distributed.sync import all_gather_call, run_on_all
from plait.engine.build import ParallelModel
from plait.engine.generation.params import SamplingParams
from plait.engine.generation.processors import BatchedProcessors, BatchedStopping, Request
from plait.engine.generation.search import TokenSearch, search_for
from plait.engine.loss import Generated
from plait.engine.step import StepRunner
from plait.errors import Refusal
from plait.kernels.uploads import upload
from plait.parallel.decoder import DecodeConfig, Decoder, GenerationStep, Prefill, StageTransport
from plait.parallel.model import CausalLMWithLoss
from plait.parallel.pipeline.p2p import GENERATION
from plait.phases import phase

_MOST_ROWS = 512
"""Each has logits over the whole vocabulary."""


@dataclass(frozen=True)
class KVBudget:
    tokens: int
    """Of the cache, padding included. A prompt that needs more goes alone."""
    positions: int | None
    """Some models cut their masks from a table of this length, in which padding counts."""
    decoding: DecodeConfig

    def fits(self, requests: list[Request]) -> bool:
        rows, lengths = len(requests) * requests[0].width, {len(request.prompt) for request in requests}
        width = max(lengths) + max(request.params.longest - len(request.prompt) for request in requests)
        longest = max(request.params.longest for request in requests)
        return (
            self.decoding.cache is not None
            and (self.decoding.pads or len(lengths) == 1)
            and longest <= (self.decoding.rotary_threshold or longest)
            and width <= (self.positions or width)
            and rows <= _MOST_ROWS
            and rows * width <= self.tokens
        )


class BatchScheduler:
    def __init__(
        self, requests: Iterable[Request], room: KVBudget, begin: Callable[[list[Request]], TokenSearch]
    ) -> None:
        self.results: dict[int, list[list[int]]] = {}
        """Those of the waves that have ended."""
        self._waiting, self._room, self._begin = sorted(requests, key=lambda each: len(each.prompt)), room, begin
        self._search: TokenSearch | None = None

    @torch.no_grad()
    def next_move(self, logits: torch.Tensor | None) -> GenerationStep | None:
        """`logits` are those of the last move. `None` comes once all prompts have ended."""
        if self._search is not None:
            assert logits is not None
            if (move := self._search.advance(logits)) is not None:
                return move
            self.results |= self._search.results
        return self._next_wave()

    def _next_wave(self) -> Prefill | None:
        wave: list[Request] = []
        while self._waiting and (not wave or self._room.fits([*wave, self._waiting[-1]])):
            wave.append(self._waiting.pop())
        self._search = self._begin(wave) if wave else None
        return Prefill([request.prompt for request in wave]) if wave else None


_CACHED_MICRO_BATCHES = 8
"""A token's keys and values take about a twelfth of what training keeps for it."""
_FREE_SHARE = 0.5
"""Of the memory that is free, for gathered weights. The cache needs the rest."""
_FILLER = Prefill([[0]])


@dataclass(frozen=True)
class Generator:
    built: ParallelModel
    mesh: Mesh
    layout: Layout
    passes: StepRunner
    model: Any
    """The stock one, on the meta device."""
    decoding: Callable[[], DecodeConfig]

    @phase("generation")
    def generate(
        self, given: Mapping[str, Any], options: Mapping[str, Any], local: bool, seed: int | None
    ) -> Generated:
        feed, mesh = self.built.batcher, self.mesh
        if not isinstance(feed, TokenMicroBatcher):
            raise Refusal("Only a language model can generate, and this engine has an nn.Sequential.")

        def propose() -> tuple[tuple[Batch, SamplingParams], Batch, list[int]]:
            batch = Batch({**given, "options": {"seed": seed, **options}}, replace(feed.limits, positions=None))
            return (batch, SamplingParams(self.model, options, feed.limits.positions, mesh.device)), batch, [batch.size]

        proposed, sizes = self.passes.begin_call("generate", local, propose)
        batch, rulebook = proposed
        first = sum(size for (size,) in sizes[: mesh.data_rank]) if local else 0
        prompts: dict[int, list[int]] = {first + index: [] for index in range(batch.size)}
        prompts |= {first + row.index: batch.input_ids[row.index, row.columns].tolist() for row in batch.rows}
        run_on_all("generate", lambda: rulebook.check_lengths(prompts))

        key = self.passes.next_key("generate") if seed is None else ("generate", seed)
        by_length = sorted(prompts, key=lambda number: len(prompts[number]))
        own = by_length if local else by_length[mesh.data_rank :: mesh.data_size]

        def request(number: int) -> Request:
            return Request(
                number, prompts[number], rulebook.for_prompt(prompts[number], number), seeds.derive(*key, number)
            )

        requests = run_on_all("generate", lambda: [request(number) for number in own if mesh.is_loss_rank(mesh.rank)])
        room = KVBudget(_CACHED_MICRO_BATCHES * feed.packing.budget, feed.limits.positions, self.decoding())
        processors, stopping = BatchedProcessors(rulebook, mesh.device), BatchedStopping(rulebook, mesh.device)
        waves = BatchScheduler(requests, room, lambda wave: search_for(wave, processors, stopping))
        with seeds.keyed(*key, device=mesh.device):
            self._decode(waves, room.decoding)
        found = all_gather_call("generate", lambda: waves.results)
        results = {number: sequences for own in found for number, sequences in own.items()}
        return _assembled(batch, [new for number in prompts for new in results[number]], rulebook, given["input_ids"])

    def _decode(self, waves: BatchScheduler, decoding: DecodeConfig) -> None:
        built, mesh, links = self.built, self.mesh, self.built.p2p
        assert isinstance(built.root, CausalLMWithLoss)
        post = StageTransport(
            lambda stage, parcel: links.send(stage % links.size, (GENERATION, stage, 0), parcel),
            lambda stage: links.receive((stage - 1) % links.size, (GENERATION, stage, 0)),
        )
        decoder = Decoder(built.root, built.partition.stages[links.rank :: links.size], post, decoding, mesh.device)
        stays_gathered = not built.data_parallel.reshards_blocks or all(
            all_gather_call("generate", self._has_room_for_all_weights)
        )
        logits, must_gather = None, True
        with self._decoding_as(decoding, stays_gathered):
            while any(moves := all_gather_call("generate", partial(waves.next_move, logits))):
                move = mesh.from_loss_ranks(moves)[mesh.data_rank]
                if move or must_gather:
                    with self.passes.running(training=False):
                        logits = decoder.logits(move or _FILLER)
                        links.finish()
                must_gather = not stays_gathered

    @contextmanager
    def _decoding_as(self, decoding: DecodeConfig, stays_gathered: bool) -> Iterator[None]:
        built = self.built
        built.root.train(False)
        compat.set_attention(built.root.model, decoding.attention)
        try:
            with built.data_parallel.keep_unsharded() if stays_gathered else nullcontext():
                yield
        finally:
            compat.set_attention(built.root.model, built.probe.execution.attention)
            built.data_parallel.finish(with_gradients=False)

    def _has_room_for_all_weights(self) -> bool:
        held = [entry.shards_of(self.mesh.rank) for entry in self.built.table.values()]
        gathered = self.mesh.shape.size_of(self.mesh.fsdp_axes.shard) * sum(
            holding.region.numel for own in held for holding in own
        )
        device = self.mesh.device
        room = min(free_memory(device), (parse_bytes(self.layout.device_memory) or inf) - allocated(device))
        return gathered * self.built.root.dtype.itemsize <= _FREE_SHARE * room


def _assembled(batch: Batch, sequences: list[list[int]], rulebook: SamplingParams, given: Any) -> Generated:
    """As transformers returns them: each prompt as it was given, its new tokens, and padding."""
    lengths = torch.tensor([len(new) for new in sequences], dtype=torch.long)
    ends = torch.full((len(sequences), max(map(len, sequences), default=0)), rulebook.padding)
    ends[torch.arange(ends.shape[1]) < lengths[:, None]] = torch.tensor(
        [token for new in sequences for token in new], dtype=torch.long
    )
    prompts = torch.tensor(batch.input_ids).repeat_interleave(rulebook.config.num_return_sequences, dim=0)
    device = given.device if isinstance(given, torch.Tensor) else lengths.device
    return Generated(upload(torch.cat([prompts, ends], dim=1), device), upload(lengths, device))
