"""Finding the fastest way to generate that gives transformers' logits, by trying each on the tiny model."""

import inspect
import logging
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any

import torch

from plait.config.layout import Layout
from plait.kernels.attention import VARLEN_ATTENTION
from plait.kernels.fp64 import force_fp64
from plait.models.positions import rotary_threshold
from plait.models.tiny import ROTARY_THRESHOLD
from plait.models.vision import set_attention
from plait.parallel.decoder import Decode, DecodeConfig, Decoder, GenerationStep, Prefill, StageTransport
from plait.parallel.pipeline.p2p import FlatTree
from plait.parallel.pipeline.stage import StagePartition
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


def probe_decoding(model: Any, plan: Plan, layout: Layout, probe: ProbeResult) -> DecodeConfig:
    """Return how to run `model` for generation, from the disk if an earlier run has found a way with a KV cache."""
    key = cache_key(model, plan, layout, (_CANDIDATES, probe.execution))
    config = cached(
        key, [DecodeConfig], lambda: _try_candidates(model, plan, layout, probe), lambda found: bool(found.cache)
    )
    if not config.cache:
        log.warning("No cache is known to give this model's numbers here, so it generates slowly, from whole rows.")
    elif not config.pads:
        log.warning("Padding changes this model's numbers, so only equally long prompts run together.")
    return config


def _try_candidates(model: Any, plan: Plan, layout: Layout, probe: ProbeResult) -> DecodeConfig:
    arguments = inspect.signature(model.forward).parameters
    if (cache := next((name for name in _CACHE_ARGUMENTS if name in arguments), None)) is None:
        return DecodeConfig()
    with suppress(CannotProbe), parity_runner(model, tiny_model_for(model, plan, layout), plan) as runner:
        split_points = range(1, len(runner.layers) + 1) if layout.pipeline > 1 else ()
        partition = StagePartition(runner.layers, list(split_points), probe.stage_deps)
        prefills = (True, False) if probe.execution.attention == VARLEN_ATTENTION else (False,)
        for (attention, pads), varlen_prefill in product(_CANDIDATES, prefills):
            config = DecodeConfig(attention, cache, pads, rotary_threshold(runner.tiny.config), varlen_prefill)
            if _matches_reference(runner, probe, partition, config):
                return replace(config, rotary_threshold=rotary_threshold(model.config))
    return DecodeConfig()


@torch.no_grad()
def _matches_reference(
    runner: ParityRunner, probe: ProbeResult, partition: StagePartition, config: DecodeConfig
) -> bool:
    def tokens(count: int) -> list[int]:
        return torch.randint(3, 90, (count,)).tolist()

    in_transit: dict[int, FlatTree] = {}
    root = runner.root(probe.execution)
    decoder = Decoder(
        root, partition.stages, StageTransport(in_transit.__setitem__, in_transit.pop), config, torch.device("cpu")
    )
    steps: list[GenerationStep] = [Prefill([tokens(length if config.pads else 4) for length in (9, 4, 2)])]
    steps += [Decode(parents, tokens(len(parents))) for parents in _PARENTS]
    # Without padding transformers may skip the mask, which is another path.
    steps += [Prefill([tokens(ROTARY_THRESHOLD - 1)]), *(Decode([0], tokens(1)) for _ in range(3))]
    rows: list[list[int]] = []
    for step in steps:
        rows = (
            step.prompts if isinstance(step, Prefill) else [[*rows[row], new] for row, new in zip(*step, strict=True)]
        )
        try:
            set_attention(runner.tiny, config.attention)
            logits = decoder.logits(step)
        except Exception as error:  # a crash is as wrong as a difference
            note_trial_error(error)
            return False
        set_attention(runner.tiny, "eager")
        with force_fp64(runner.dtype):
            expected = torch.stack([runner.tiny(torch.tensor([row]), use_cache=False).logits[0, -1] for row in rows])
        if logits is None or not runner.is_close(logits, expected, expected.abs().max()):
            return False
    return True
