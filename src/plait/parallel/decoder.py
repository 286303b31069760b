"""One rank's part in the forward passes of generation: its stages, its lanes and their caches."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers.cache_utils import CacheLayerMixin, DynamicCache

from plait.data.packing import MicroBatch
from plait.kernels.attention import assume_padding
from plait.kernels.uploads import Indices, upload, upload_attributes, upload_batched
from plait.parallel.model import CausalLMWithLoss, MicroBatchContext
from plait.parallel.output import Output
from plait.parallel.pipeline.p2p import FlatTree
from plait.parallel.pipeline.stage import Stage


class Prefill(NamedTuple):
    prompts: list[list[int]]


class Decode(NamedTuple):
    """Each row is now one of the rows before, and a token. A prompt's rows stay next to each other."""

    parents: list[int]
    tokens: list[int]


GenerationStep = Prefill | Decode


@dataclass(frozen=True)
class DecodeConfig:
    """How a model is run to generate. The defaults are the stock forward on whole rows, which needs no probe."""

    attention: str = "eager"
    cache: str | None = None
    """The argument of the model's forward that takes it."""
    pads: bool = False
    """Whether rows of different lengths may share a pass."""
    rotary_threshold: int | None = None
    """The length beyond which every position is turned in another way, so that the cache is stale."""


@dataclass(frozen=True)
class StageTransport:
    """Both take the number of the stage that the letter is for."""

    send: Callable[[int, FlatTree], None]
    receive: Callable[[int], FlatTree]


class Decoder:
    """A grid deals lanes out in equal shares. Rows stay in theirs, so no cache travels, and filler evens them up."""

    def __init__(
        self,
        root: CausalLMWithLoss,
        stages: list[Stage],
        post: StageTransport,
        decoding: DecodeConfig,
        device: torch.device,
    ) -> None:
        self._root, self._stages, self._post, self._decoding, self._device = root, stages, post, decoding, device
        self._shares = root.tp_state.activations.batch_multiple
        self._takes = inspect.signature(root.model.forward).parameters.keys()
        self._caches: dict[int, Any] = {}

    def logits(self, move: GenerationStep) -> torch.Tensor | None:
        """For each row's next token, on the last stage."""
        if isinstance(move, Prefill):
            self._begin(move.prompts)
        else:
            self._extend(move)
        micro, found = self._micro_batch(), []

        def read(output: Output) -> None:
            found.append(output.logits[:, 0])

        for stage in self._stages:
            received = self._post.receive(stage.index) if stage.index else None
            cache = self._decoding.cache
            cache_kwargs = {"use_cache": True, cache: self._caches[stage.index]} if cache else None
            context = MicroBatchContext(micro, stage, read, received, cache_kwargs)
            with assume_padding(bool(self._padding.any())):
                self._root(context)
            if context.to_send is not None:
                self._post.send(stage.index + 1, context.to_send)
            if self._decoding.cache and (stage.index or not stage.is_last):
                self._catch_up(self._caches[stage.index])
        self._cached = self._ids.shape[1] if self._decoding.cache else 0
        return found[0] if found else None

    def _begin(self, prompts: list[list[int]]) -> None:
        self._lanes = np.arange(len(prompts))
        """Of each row."""
        filled = prompts + prompts[:1] * (-len(prompts) % self._shares)
        width = max(map(len, prompts))
        self._ids = np.array([[0] * (width - len(prompt)) + prompt for prompt in filled])
        self._padding = np.array([width - len(prompt) for prompt in filled])
        self._forget()

    def _extend(self, move: Decode) -> None:
        before, parents = len(self._ids) // self._shares, self._lanes[move.parents]
        shares = parents // before
        now = np.bincount(shares).max()
        self._lanes = shares * now + np.arange(len(shares)) - np.searchsorted(shares, shares)
        sources, tokens = np.arange(self._shares).repeat(now) * before, np.zeros(self._shares * now, dtype=np.int64)
        sources[self._lanes], tokens[self._lanes] = parents, move.tokens
        self._ids, self._padding = np.column_stack([self._ids[sources], tokens]), self._padding[sources]
        if self._ids.shape[1] - self._padding.min() - 1 == self._decoding.rotary_threshold:
            self._forget()
        elif not np.array_equal(own := sources[self._own_lanes()] % before, np.arange(before)):
            order = upload(own, self._device)
            for cache in self._caches.values():
                cache.reorder_cache(order)

    def _forget(self) -> None:
        config, self._cached = self._root.model.config, 0
        self._caches = {stage.index: DynamicCache(config=config) for stage in self._stages if self._decoding.cache}
        for cache in self._caches.values():
            for layer in cache.layers:
                upload_attributes(layer, self._device)

    def _own_lanes(self) -> slice:
        return self._root.tp_state.activations.enter(len(self._ids), self._device)

    def _catch_up(self, cache: Any) -> None:
        """The model sizes its masks by layers that may be another stage's, so those get one number a token."""
        lanes = len(self._ids) // self._shares
        for number, layer in enumerate(cache.layers):
            if isinstance(layer, CacheLayerMixin) and (behind := self._ids.shape[1] - layer.get_seq_length()):
                blank = torch.zeros((lanes, 1, behind, 1), device=self._device)
                cache.update(blank, blank, number)

    def _micro_batch(self) -> MicroBatch:
        lanes, width = self._ids.shape
        length, positions = width - self._cached, np.arange(width) - self._padding[:, None]
        inputs = {"input_ids": self._ids[:, self._cached :]}
        if self._decoding.pads:
            inputs["attention_mask"] = (positions >= 0).astype(np.int64)
            inputs |= {"position_ids": positions[:, self._cached :].clip(0)} if "position_ids" in self._takes else {}
        rows = len(self._lanes)
        last = (self._lanes + 1) * length - 1
        arrays = [*inputs.values(), last, np.arange(rows)]
        *values, tokens, places = upload_batched(arrays, self._device)
        none = places[:0]
        return MicroBatch(
            inputs=dict(zip(inputs, values, strict=True)),
            segment_lengths=[[length]] * lanes,
            indices=list(range(rows)),
            width=1,
            tokens=Indices(tokens, last),
            row_sizes=[(1, 0)] * rows,
            token_places=places,
            predictors=Indices(none, last[:0]),
            targets=none,
            target_places=none,
        )
