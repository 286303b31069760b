"""Finding the fastest way to generate that gives transformers' logits, by trying each on the tiny model."""

import inspect
import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch.nn.functional import pad

from plait.config.layout import Layout, tensor_mesh_shape
from plait.data.images.rows import LoadedImages
from plait.kernels.attention import VARLEN_ATTENTION
from plait.kernels.fp64 import force_fp64
from plait.kernels.kv_cache import CacheShape
from plait.models.positions import rotary_threshold
from plait.models.tiny import ROTARY_THRESHOLD
from plait.models.tiny.images import ExampleRow, Size, example_row
from plait.models.vision import get_vision, set_attention
from plait.parallel.decoder import Decode, DecodeConfig, Decoder, Prefill
from plait.parallel.pipeline.stage import StagePartition
from plait.parallel.prompt_images import PromptImages
from plait.parallel.slot_decoder import SlotDecoder
from plait.plan.plan import Plan
from plait.resolve.probe.cache import cached, note_trial_error
from plait.resolve.probe.cache_key import cache_key
from plait.resolve.probe.probe import ProbeResult, parity_runner, tiny_model_for
from plait.resolve.probe.runner import CannotProbe, ParityRunner

log = logging.getLogger("plait")

_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")
_CANDIDATES = (("sdpa", True), ("eager", True), ("eager", False))
"""The attention, and whether rows may be padded, from the fastest to the slowest."""
_PARENTS = ([0, 1, 1, 2], [0, 2, 1, 3], [0, 1, 2, 3], [2, 3])
"""Rows branch, swap, stay and end, while the shorter ones grow past the tiny model's sliding windows."""
_JOINS_BEFORE = 2
"""In a continuous batch, another prompt joins before this step, whose last row is then that prompt's."""
_SHAPE = CacheShape(prompts=4, prompt_length=0, rows=5, rows_per_prompt=2, new_tokens=len(_PARENTS))
_IMAGES: Sequence[tuple[list[Size], int]] = (([(2, 2), (1, 2)], 2), ([], 5), ([(2, 1)], 1))
"""The images' sizes and the text around them, in prompts that share a batch."""


def probe_decoding(model: Any, plan: Plan, layout: Layout, probe: ProbeResult, has_images: bool) -> DecodeConfig:
    """Return how to run `model` for generation, from the disk if an earlier run has found a way with a KV cache.

    Calls with images are probed apart, so that what they rule out doesn't slow calls without.
    """
    key = cache_key(model, plan, layout, (_CANDIDATES, probe.execution, has_images))
    search = partial(_try_candidates, model, plan, layout, probe, has_images)
    config = cached(key, [DecodeConfig], search, lambda found: bool(found.cache))
    if not config.cache:
        log.warning("No cache is known to give this model's numbers here, so it generates slowly, from whole rows.")
    elif not config.pads:
        log.warning("Padding changes this model's numbers, so only equally long prompts run together.")
    # 2D and 3D tensor parallel split the rows of a pass between their ranks, and a prompt's rows share its keys.
    return replace(config, has_slots=False) if tensor_mesh_shape(layout) else config


def _try_candidates(model: Any, plan: Plan, layout: Layout, probe: ProbeResult, has_images: bool) -> DecodeConfig:
    arguments = inspect.signature(model.forward).parameters
    if (cache := next((name for name in _CACHE_ARGUMENTS if name in arguments), None)) is None:
        return DecodeConfig()
    with suppress(CannotProbe), parity_runner(model, tiny_model_for(model, plan, layout), plan) as runner:
        split_points = range(1, len(runner.layers) + 1) if layout.pipeline > 1 else ()
        partition = StagePartition(runner.layers, list(split_points), probe.stage_deps)
        prefills = (True, False) if probe.execution.attention == VARLEN_ATTENTION else (False,)
        for (attention, pads), varlen_prefill in product(_CANDIDATES, prefills):
            config = DecodeConfig(attention, cache, pads, rotary_threshold(runner.tiny.config), varlen_prefill)
            if _matches_reference(runner, probe, partition, config, has_images):
                in_slots = replace(config, has_slots=True)
                has_slots = prefills[0] and _matches_reference(runner, probe, partition, in_slots, has_images)
                return replace(config, rotary_threshold=rotary_threshold(model.config), has_slots=has_slots)
    return DecodeConfig()


@torch.no_grad()
def _matches_reference(
    runner: ParityRunner, probe: ProbeResult, partition: StagePartition, config: DecodeConfig, has_images: bool
) -> bool:
    root, cpu = runner.root(probe.execution), torch.device("cpu")

    def matches(decoder: Decoder | SlotDecoder, rows: list[ExampleRow], step: Prefill | Decode) -> bool:
        logits: Any = None
        try:
            set_attention(runner.tiny, config.usual_attention)
            decoder.begin(step, [_images_of(*each) for each in enumerate(rows)])
            for stage in partition.stages:
                logits = decoder.run(stage, logits)
        except Exception as error:  # a crash is as wrong as a difference
            note_trial_error(error)
            return False
        set_attention(runner.tiny, "eager")
        with force_fp64(runner.dtype):
            by_row = [runner.tiny(**row.inputs(runner.dtype), use_cache=False).logits[0, -1] for row in rows]
        expected = torch.stack(by_row)
        return runner.is_close(logits, expected, expected.abs().max())

    for rows, parents_by_step in _batches(runner.tiny, config, has_images):
        shape = _SHAPE._replace(prompt_length=max(len(row.ids) for row in rows))
        arguments = root, partition.stages, config, cpu
        decoder = SlotDecoder(*arguments, shape) if config.has_slots else Decoder(*arguments)
        if not matches(decoder, rows, Prefill([row.ids.tolist() for row in rows])):
            return False
        for number, parents in enumerate(parents_by_step):
            if config.has_slots and number == _JOINS_BEFORE:
                rows, parents = [*rows, _text_row(3)], [*parents[:-1], len(rows)]
                if not matches(decoder, rows[-1:], Prefill([rows[-1].ids.tolist()], joins=True)):
                    return False
            step = Decode(parents, _draw_tokens(len(parents)).tolist())
            rows = [_extended(rows[parent], token) for parent, token in zip(*step, strict=True)]
            if not matches(decoder, rows, step):
                return False
    return True


def _batches(
    tiny: Any, config: DecodeConfig, has_images: bool
) -> Iterator[tuple[list[ExampleRow], Sequence[list[int]]]]:
    """Yield prompts, and the parents of the rows in each of their decode steps."""
    pads = config.pads or config.has_slots
    yield [_text_row(length if pads else 4) for length in (9, 4, 2)], _PARENTS
    if not config.has_slots:
        # Without padding transformers may skip the mask, which is another path.
        yield [_text_row(ROTARY_THRESHOLD - 1)], [[0]] * 3
    if has_images and (vision := get_vision(tiny)):
        rows = [example_row(tiny, vision, sizes, text) if sizes else _text_row(text) for sizes, text in _IMAGES]
        if pads:
            yield rows, _PARENTS
        yield [rows[0], _text_row(len(rows[0].ids))], [[0, 0, 1], [1, 2]]


def _draw_tokens(count: int) -> torch.Tensor:
    return torch.randint(3, 90, (count,))


def _text_row(length: int) -> ExampleRow:
    return ExampleRow(_draw_tokens(length), {}, {})


def _extended(row: ExampleRow, token: int) -> ExampleRow:
    types = {key: pad(own, (0, 1)) for key, own in row.token_types.items()}
    return replace(row, ids=pad(row.ids, (0, 1), value=token), token_types=types)


def _images_of(number: int, row: ExampleRow) -> PromptImages | None:
    types = next((own[0].numpy() for own in row.token_types.values()), None)
    return PromptImages(number, LoadedImages(row.images), types) if row.images else None
