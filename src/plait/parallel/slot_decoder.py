"""Prefill and decode passes over plait's own KV cache, in which rows begin and end at any step.

The rows in use always have the first slots, and so have their prompts: the last one moves into a slot that has become
free. On the CPU a step has just its rows and tokens. On a GPU it is padded to one of a few shapes, and reads all that
changes from one buffer, so that a CUDA graph can replay it.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from plait.kernels.kv_cache import SLOT_ATTENTION, CacheShape, DecodeStep, KVCache, PassThroughCache, attending
from plait.kernels.uploads import Indices
from plait.models.vision import get_vision
from plait.parallel.decode_graphs import DecodeGraphs
from plait.parallel.decoder import (
    Decode,
    DecodeConfig,
    Decoder,
    GenerationStep,
    Prefill,
    last_token_batch,
    run_stage,
)
from plait.parallel.model import CausalLMWithLoss
from plait.parallel.pipeline.p2p import FlatTree
from plait.parallel.pipeline.stage import Stage
from plait.parallel.prompt_images import PromptImages

_FIRST_LENGTH = 256
"""Rows' slots begin with so many tokens, and double when one is full. Most samples end far below their limit."""
_FEWEST_ROWS, _ROWS_FACTOR = 16, 4
"""A step on a GPU has 16 rows, or 64, and so on. Each shape costs a capture, and few rows cost what one does."""
_ALIGNMENT = 8
"""Tensor cores need matrices whose rows begin at multiples of 16 bytes."""


class _Rows(NamedTuple):
    """What the host knows of each row, in the order of the search."""

    slots: np.ndarray
    lengths: np.ndarray
    """The tokens in its own slot."""
    prompt_slots: np.ndarray
    prompt_lengths: np.ndarray
    offsets: np.ndarray
    """How far its positions are from its tokens' indices, after images."""


_NO_ROWS = _Rows(*np.zeros((len(_Rows._fields), 0), dtype=np.int64))


class SlotDecoder:
    """Runs generation steps through this rank's stages, like a `Decoder`. `graphs` are for a model of one stage."""

    def __init__(
        self,
        root: CausalLMWithLoss,
        stages: list[Stage],
        config: DecodeConfig,
        device: torch.device,
        shape: CacheShape,
        graphs: DecodeGraphs | None = None,
    ) -> None:
        assert config.cache is not None
        self.shape = shape
        self._root, self._device, self._graphs, self._is_static = root, device, graphs, device.type != "cpu"
        prefill = replace(config, attention=SLOT_ATTENTION, cache=None, pads=True, varlen_prefill=False)
        self._prefiller = Decoder(root, stages, prefill, device)
        self._cache_kwargs = {"use_cache": True, config.cache: PassThroughCache()}
        vision = get_vision(root.model)
        self._has_mrope = vision is not None and vision.has_mrope
        self._capacity = shape._replace(prompt_length=_aligned(shape.prompt_length))
        self._length = min(_FIRST_LENGTH, _aligned(shape.new_tokens))
        self._caches: dict[int, KVCache] = {}
        self._rows = _NO_ROWS
        self._written = 0
        """No row's slot has held more tokens."""
        self._first_prompt: int | None = None
        """During a prefill, the slot of its first prompt."""
        size = 9 * shape.rows + shape.prompts * shape.rows_per_prompt
        self._buffer = torch.empty(size, dtype=torch.long, device=device)

    def begin(self, step: GenerationStep, images: Sequence[PromptImages | None] = ()) -> None:
        if isinstance(step, Prefill):
            self._prefill(step, images)
        else:
            self._first_prompt = None
            if step.parents != [*range(len(self._rows.slots))]:  # in most steps no row has ended or branched
                self._place(step)
            self._make_room()
            self._upload(step.tokens)
            self._rows = self._rows._replace(lengths=self._rows.lengths + 1)

    def run(self, stage: Stage, received: FlatTree | None) -> FlatTree | Tensor:
        if self._first_prompt is not None:
            with attending(states := list[Tensor]()):
                output = self._prefiller.run(stage, received)
            if stage.index not in self._caches:
                self._caches[stage.index] = KVCache(self._capacity, states, self._length)
            lengths = self._rows.prompt_lengths[self._rows.prompt_slots >= self._first_prompt]
            self._caches[stage.index].store_prompts(self._first_prompt, states, lengths)
            return output
        if self._graphs:
            output = self._graphs.run((self._members.shape, self._widths), lambda: self._decode(stage, None))
        else:
            output = self._decode(stage, received)
        return output[: len(self._rows.slots)] if isinstance(output, Tensor) else output

    def _prefill(self, step: Prefill, images: Sequence[PromptImages | None]) -> None:
        self._prefiller.begin(step, images)
        rows, count = self._rows if step.joins else _NO_ROWS, np.arange(len(step.prompts))
        self._first_prompt = int(rows.prompt_slots.max(initial=-1)) + 1
        lengths, offsets = np.array([*map(len, step.prompts)]), self._prefiller.offsets
        new = _Rows(len(rows.slots) + count, np.zeros_like(count), self._first_prompt + count, lengths, offsets)
        self._rows = _Rows(*map(np.concatenate, zip(rows, new, strict=True)))

    def _place(self, step: Decode) -> None:
        """Give each row a slot that holds its parent's tokens."""
        old = _Rows(*(values[step.parents] for values in self._rows))
        prompts, prompt_of_row = np.unique(old.prompt_slots, return_inverse=True)
        slots, prompt_slots = _compacted(old.slots), _compacted(prompts)
        self._rows = old._replace(slots=slots, prompt_slots=prompt_slots[prompt_of_row])
        moves, prompt_moves = (slots != old.slots) & (old.lengths > 0), prompt_slots != prompts
        for cache in self._caches.values():
            cache.rows.move(old.slots[moves], slots[moves], slice(self._written))
            cache.prompts.move(prompts[prompt_moves], prompt_slots[prompt_moves], slice(None))

    def _make_room(self) -> None:
        """Clear the slots of new rows, and give all room for one more token."""
        rows, longest = self._rows, int(self._rows.lengths.max())
        if longest == self._length:
            self._length = min(2 * self._length, _aligned(self.shape.new_tokens))
        for cache in self._caches.values():
            if self._written:
                cache.rows.clear(rows.slots[rows.lengths == 0], slice(self._written))
            if cache.rows.length < self._length:
                cache.rows = cache.rows.grown(self.shape.rows, self._length)
        self._written = max(self._written, longest + 1)

    def _upload(self, tokens: list[int]) -> None:
        """Put the step's numbers into the buffer, by slot. A row of padding has zeros, and writes into a free slot."""
        rows, shape = self._rows, self.shape
        size = len(tokens)
        # A prompt's rows are next to each other, so a row's place is how far it is from the first of them.
        _, firsts, prompt_of_row = np.unique(rows.prompt_slots, return_index=True, return_inverse=True)
        places = np.arange(size) - firsts[prompt_of_row]
        if self._is_static:
            size = min(shape.rows, _bucket(size))
            members = np.zeros((min(shape.prompts, size), shape.rows_per_prompt), dtype=np.int64)
            self._widths = size, self._capacity.prompt_length, self._length
        else:
            members = np.zeros((len(firsts), places.max() + 1), dtype=np.int64)
            self._widths = size, int(rows.prompt_lengths.max()), int(rows.lengths.max()) + 1
        members[rows.prompt_slots, places] = rows.slots
        positions = rows.prompt_lengths + rows.lengths + rows.offsets
        table = np.zeros((9, size), dtype=np.int64)
        table[:6, rows.slots] = np.stack(
            [tokens, positions, rows.lengths, rows.prompt_lengths, rows.prompt_slots, places]
        )
        table[6], table[7], table[8, : len(tokens)] = 1, np.arange(size), rows.slots
        values = torch.from_numpy(np.concatenate([table.ravel(), members.ravel()]))
        used = self._buffer[: len(values)].copy_(values.pin_memory() if self._is_static else values, non_blocking=True)
        self._table, self._members = used[: table.size].view(table.shape), used[table.size :].view(members.shape)
        self._order = table[8]

    def _decode(self, stage: Stage, received: FlatTree | None) -> FlatTree | Tensor:
        ids, positions, lengths, prompt_lengths, prompt_slots, places, ones, count, order = self._table
        inputs = {"input_ids": ids[:, None], "position_ids": positions[:, None], "attention_mask": ones[:, None]}
        micro = last_token_batch(inputs, [[1]] * len(ids), Indices(order, self._order), count)
        cache, (_, prompt_width, width) = self._caches[stage.index], self._widths
        step = DecodeStep(cache, lengths, prompt_lengths, prompt_slots, places, self._members, prompt_width, width)
        with attending(step):
            return run_stage(self._root, micro, stage, received, self._cache_kwargs, self._has_mrope)


def _compacted(slots: np.ndarray) -> np.ndarray:
    """Return as many different slots, the first ones, changing as few as possible."""
    stays = np.zeros(len(slots), dtype=bool)
    stays[np.unique(slots, return_index=True)[1]] = True
    stays &= slots < len(slots)
    compact = slots.copy()
    compact[~stays] = np.setdiff1d(np.arange(len(slots)), slots[stays])
    return compact


def _bucket(rows: int) -> int:
    return _FEWEST_ROWS if rows <= _FEWEST_ROWS else _ROWS_FACTOR * _bucket(-(-rows // _ROWS_FACTOR))


def _aligned(length: int) -> int:
    return -(-length // _ALIGNMENT) * _ALIGNMENT
