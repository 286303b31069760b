"""Finding the fastest way to generate that gives the stock logits, by trying each way on the twin."""

import inspect
import logging
from contextlib import suppress
from typing import Any

import torch

from plait import compat
from plait.config.layout import Layout
from plait.kernels.fp64 import force_fp64
from plait.models.positions import rotary_threshold
from plait.models.tiny import ROTARY_THRESHOLD
from plait.parallel.decoder import Decode, DecodeConfig, Decoder, GenerationStep, Prefill, StageTransport
from plait.parallel.pipeline.p2p import FlatTree
from plait.parallel.pipeline.stage import StagePartition
from plait.plan.plan import Plan
from plait.resolve.probe.probe import ProbeResult, parity_runner, tiny_model_for
from plait.resolve.probe.runner import CannotProbe, ParityRunner

log = logging.getLogger("plait")

_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")
_PARENTS = ([0, 1, 1, 2], [0, 2, 1, 3], [0, 1, 2, 3], [2, 3])
"""Rows branch, swap, stay and end, while the shorter ones grow past the twin's windows."""


def probe_decoding(model: Any, plan: Plan, layout: Layout, found: ProbeResult) -> DecodeConfig:
    takes = inspect.signature(model.forward).parameters
    cache = next((name for name in _CACHE_ARGUMENTS if name in takes), None)
    with suppress(CannotProbe), parity_runner(model, tiny_model_for(model, plan, layout), plan) as trial:
        cuts = range(1, len(trial.layers) + 1) if layout.pipeline > 1 else ()
        staging = StagePartition(trial.layers, list(cuts), found.stage_deps)
        for attention, pads in (("sdpa", True), ("eager", True), ("eager", False)) if cache else ():
            if _agrees(
                trial, found, staging, DecodeConfig(attention, cache, pads, rotary_threshold(trial.tiny.config))
            ):
                if not pads:
                    log.warning("Padding changes this model's numbers, so only equally long prompts run together.")
                return DecodeConfig(attention, cache, pads, rotary_threshold(model.config))
    log.warning("No cache is known to give this model's numbers here, so it generates slowly, from whole rows.")
    return DecodeConfig()


@torch.no_grad()
def _agrees(trial: ParityRunner, found: ProbeResult, staging: StagePartition, decoding: DecodeConfig) -> bool:
    def tokens(count: int) -> list[int]:
        return torch.randint(3, 90, (count,)).tolist()

    mail: dict[int, FlatTree] = {}
    root = trial.root(found.execution)
    decoder = Decoder(root, staging.stages, StageTransport(mail.__setitem__, mail.pop), decoding, torch.device("cpu"))
    moves: list[GenerationStep] = [Prefill([tokens(length if decoding.pads else 4) for length in (9, 4, 2)])]
    moves += [Decode(parents, tokens(len(parents))) for parents in _PARENTS]
    # Without padding transformers may skip the mask, which is another path.
    moves += [Prefill([tokens(ROTARY_THRESHOLD - 1)]), *(Decode([0], tokens(1)) for _ in range(3))]
    rows: list[list[int]] = []
    for move in moves:
        rows = (
            move.prompts if isinstance(move, Prefill) else [[*rows[row], new] for row, new in zip(*move, strict=True)]
        )
        try:
            compat.set_attention(trial.tiny, decoding.attention)
            logits = decoder.logits(move)
        except Exception:  # a way that crashes is as wrong as one that differs
            return False
        compat.set_attention(trial.tiny, "eager")
        with force_fp64(trial.dtype):
            stock = torch.stack([trial.tiny(torch.tensor([row]), use_cache=False).logits[0, -1] for row in rows])
        if logits is None or not trial.is_close(logits, stock, stock.abs().max()):
            return False
    return True
