"""One rank's part in the prefill and decode passes of generation, with transformers' caches for its stages."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers.cache_utils import CacheLayerMixin, DynamicCache

from plait.data.packing import ImageRow, MicroBatch
from plait.kernels.attention import VARLEN_ATTENTION, assume_padding
from plait.kernels.kv_cache import SLOT_ATTENTION, CacheShape
from plait.kernels.uploads import Indices, upload, upload_attributes, upload_batched
from plait.models.vision import get_vision, set_attention
from plait.parallel.model import CausalLMWithLoss, MicroBatchContext
from plait.parallel.output import Output, TokenShard
from plait.parallel.pipeline.p2p import FlatTree
from plait.parallel.pipeline.stage import Stage
from plait.parallel.prompt_images import BatchImages, PromptImages


class Prefill(NamedTuple):
    """Give each of these prompts a row. By `numbers`, their indices in the call, each rank finds their images."""

    prompts: list[list[int]]
    numbers: Sequence[int] = ()
    shape: CacheShape | None = None
    """That of plait's own cache, if the batch is a continuous one."""
    joins: bool = False
    """Whether the new rows follow those of the last step. Otherwise they replace them."""


class Decode(NamedTuple):
    """Make each row one of the previous rows plus a token. A prompt's rows stay next to each other."""

    parents: list[int]
    tokens: list[int]


GenerationStep = Prefill | Decode


@dataclass(frozen=True)
class DecodeConfig:
    """How a model is run to generate. The defaults are its own forward on whole rows, which needs no probe."""

    attention: str = "eager"
    cache: str | None = None
    """The argument of the model's forward that takes the KV cache, if one is used."""
    pads: bool = False
    """Whether rows of different lengths may share a pass."""
    rotary_threshold: int | None = None
    """The length beyond which rotary embeddings change for every position, which makes the KV cache stale."""
    varlen_prefill: bool = False
    """Whether prompts go through varlen attention, which needs no length-by-length mask or scores."""
    has_slots: bool = False
    """Whether the model can run on plait's own KV cache, as continuous batches do."""

    @property
    def usual_attention(self) -> str:
        """What the model must be set to between passes."""
        return SLOT_ATTENTION if self.has_slots else self.attention


def last_token_batch(
    inputs: dict[str, torch.Tensor],
    segment_lengths: list[list[int]],
    last: Indices,
    count: torch.Tensor,
    images: tuple[ImageRow, ...] = (),
) -> MicroBatch:
    """Make a micro-batch whose `out` has a row for each of the tokens at `last`. `count` numbers those from 0."""
    none = count[:0]
    return MicroBatch(
        inputs=inputs,
        segment_lengths=segment_lengths,
        indices=list(range(len(count))),
        width=1,
        tokens=last,
        row_sizes=[(1, 0)] * len(count),
        token_indices=count,
        predictors=Indices(none, last.on_host[:0]),
        targets=none,
        target_indices=none,
        images=images,
    )


def run_stage(
    root: CausalLMWithLoss,
    micro: MicroBatch,
    stage: Stage,
    received: FlatTree | None,
    cache_kwargs: Mapping[str, Any] | None,
    sends_positions: bool,
) -> FlatTree | torch.Tensor:
    """Return the next stage's input, or on the last stage the logits of each row's next token."""
    found = []

    def read(output: Output) -> None:
        found.append(output.logits[:, 0])

    context = MicroBatchContext(micro, stage, read, received, cache_kwargs)
    context.shard = TokenShard(micro)  # a KV cache holds whole rows
    if sends_positions and not stage.index:
        context.sent_images = (micro.inputs["position_ids"],)  # later stages don't know the images' offsets
    root(context)
    return found.pop() if context.to_send is None else context.to_send


class Decoder:
    """Runs a static batch's steps through this rank's stages.

    2D and 3D tensor parallel split the batch dimension into equal partitions. A row stays in its partition, so no KV
    cache travels, and padding rows even the partitions up.
    """

    def __init__(self, root: CausalLMWithLoss, stages: list[Stage], config: DecodeConfig, device: torch.device) -> None:
        self._root, self._stages, self._config, self._device = root, stages, config, device
        self._partitions = root.tp_state.activations.batch_multiple
        self._arguments = inspect.signature(root.model.forward).parameters.keys()
        self._caches: dict[int, Any] = {}
        self._cached = 0
        vision = get_vision(root.model)
        self._has_mrope = vision is not None and vision.has_mrope

    @property
    def offsets(self) -> np.ndarray:
        """How far each row's next position is from its length. Only the first stage knows."""
        return self._images.offsets if self._images else np.zeros(len(self._ids), dtype=np.int64)

    def begin(self, step: GenerationStep, images: Sequence[PromptImages | None] = ()) -> None:
        """Prepare a step, which then runs on each stage. `images` are those of a prefill's prompts."""
        if isinstance(step, Prefill):
            self._prefill(step.prompts, images)
        else:
            self._cached = self._ids.shape[1] if self._config.cache else 0
            self._decode(step)
        self._micro = self._micro_batch()

    def run(self, stage: Stage, received: FlatTree | None) -> FlatTree | torch.Tensor:
        """Return the next stage's input, or on the last stage the logits of each row's next token."""
        cache = self._config.cache
        cache_kwargs = {"use_cache": True, cache: self._caches[stage.index]} if cache else None
        sends_positions = bool(self._images and self._has_mrope and self._cached)
        with self._attention(bool(self._micro.images)):
            output = run_stage(self._root, self._micro, stage, received, cache_kwargs, sends_positions)
        if cache and (stage.index or not stage.is_last):
            self._pad_other_stages(self._caches[stage.index])
        return output

    @contextmanager
    def _attention(self, has_images: bool) -> Iterator[None]:
        config = self._config
        attention = VARLEN_ATTENTION if config.varlen_prefill and not self._cached else config.attention
        try:
            if attention != config.usual_attention:
                set_attention(self._root.model, attention)
            # A tower masks its own padding, with the same function.
            with nullcontext() if has_images else assume_padding(bool(self._padding.any())):
                yield
        finally:
            if attention != config.usual_attention:
                set_attention(self._root.model, config.usual_attention)

    def _prefill(self, prompts: list[list[int]], images: Sequence[PromptImages | None]) -> None:
        self._images = (
            BatchImages(self._root.model, prompts, images, not self._stages[0].index) if any(images) else None
        )
        self._slots = np.arange(len(prompts))
        """Each row's index in the batch dimension, which has padding rows too."""
        filled = prompts + prompts[:1] * (-len(prompts) % self._partitions)
        width = max(map(len, prompts))
        self._ids = np.array([[0] * (width - len(prompt)) + prompt for prompt in filled])
        self._padding = np.array([width - len(prompt) for prompt in filled])
        self._reset_caches()

    def _decode(self, step: Decode) -> None:
        before, parents = len(self._ids) // self._partitions, self._slots[step.parents]
        partitions = parents // before
        now = np.bincount(partitions).max()
        self._slots = partitions * now + np.arange(len(partitions)) - np.searchsorted(partitions, partitions)
        sources, tokens = (
            np.arange(self._partitions).repeat(now) * before,
            np.zeros(self._partitions * now, dtype=np.int64),
        )
        sources[self._slots], tokens[self._slots] = parents, step.tokens
        self._ids, self._padding = np.column_stack([self._ids[sources], tokens]), self._padding[sources]
        if self._images:
            self._images.reorder(sources)
        if self._ids.shape[1] - self._padding.min() - 1 == self._config.rotary_threshold:
            self._reset_caches()
        elif not np.array_equal(own := sources[self._local_slots()] % before, np.arange(before)):
            order = upload(own, self._device)
            for cache in self._caches.values():
                cache.reorder_cache(order)

    def _reset_caches(self) -> None:
        hf_config, self._cached = self._root.model.config, 0
        self._caches = {stage.index: DynamicCache(config=hf_config) for stage in self._stages if self._config.cache}
        for cache in self._caches.values():
            for layer in cache.layers:
                upload_attributes(layer, self._device)

    def _local_slots(self) -> slice:
        return self._root.tp_state.activations.enter(len(self._ids), self._device)

    def _pad_other_stages(self, cache: Any) -> None:
        """The model sizes its masks by layers that may be another stage's, so those get a placeholder of each token."""
        batch_size = len(self._ids) // self._partitions
        for number, layer in enumerate(cache.layers):
            if isinstance(layer, CacheLayerMixin) and (behind := self._ids.shape[1] - layer.get_seq_length()):
                placeholder = torch.zeros((batch_size, 1, behind, 1), device=self._device)
                cache.update(placeholder, placeholder, number)

    def _micro_batch(self) -> MicroBatch:
        batch_size, width = self._ids.shape
        length, positions = width - self._cached, np.arange(width) - self._padding[:, None]
        inputs = {"input_ids": self._ids[:, self._cached :]}
        if self._config.pads:
            inputs["attention_mask"] = (positions >= 0).astype(np.int64)
        # Without positions, a model with multimodal RoPE would add the `rope_deltas` of its last call.
        if self._has_mrope or (self._config.pads and "position_ids" in self._arguments):
            offsets = self._images.offsets[:, None] if self._images and self._cached else 0
            inputs["position_ids"] = (positions[:, self._cached :] + offsets).clip(0)
        images: tuple[ImageRow, ...] = ()
        if self._images and not self._cached:
            with_images, images = self._images.whole_rows(self._ids, self._padding)
            inputs |= with_images
        last = (self._slots + 1) * length - 1
        *values, tokens, count = upload_batched([*inputs.values(), last, np.arange(len(last))], self._device)
        padding = [0] * batch_size if self._cached else self._padding.tolist()
        segments = [[own, length - own] if own else [length] for own in padding]
        return last_token_batch(dict(zip(inputs, values, strict=True)), segments, Indices(tokens, last), count, images)
