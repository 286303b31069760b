"""Finding the fastest way to generate that gives the stock logits, by trying each way on the twin."""

import inspect
import logging
from contextlib import suppress
from typing import Any

import torch

from plait import compat
from plait.distributed.parcel import Parcel
from plait.engine.generation.decoder import Decoder, Decoding, Extend, Move, Post, Prefill
from plait.engine.probe import Findings, on_twin, twin_for
from plait.engine.trial import Trial, Unprobed
from plait.kernels.fp64 import exactly
from plait.layout import Layout
from plait.models.positions import rotary_threshold
from plait.models.twin import ROTARY_THRESHOLD
from plait.parallel.pipeline.staging import Staging
from plait.plan.plan import Plan

log = logging.getLogger("plait")

_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")
_PARENTS = ([0, 1, 1, 2], [0, 2, 1, 3], [0, 1, 2, 3], [2, 3])
"""Rows branch, swap, stay and end, while the shorter ones grow past the twin's windows."""


def choose_decoding(model: Any, plan: Plan, layout: Layout, found: Findings) -> Decoding:
    takes = inspect.signature(model.forward).parameters
    cache = next((name for name in _CACHE_ARGUMENTS if name in takes), None)
    with suppress(Unprobed), on_twin(model, twin_for(model, plan, layout), plan) as trial:
        cuts = range(1, len(trial.trunk) + 1) if layout.pipeline > 1 else ()
        staging = Staging(trial.trunk, list(cuts), found.crossing)
        for attention, pads in (("sdpa", True), ("eager", True), ("eager", False)) if cache else ():
            if _agrees(trial, found, staging, Decoding(attention, cache, pads, rotary_threshold(trial.twin.config))):
                if not pads:
                    log.warning("Padding changes this model's numbers, so only equally long prompts run together.")
                return Decoding(attention, cache, pads, rotary_threshold(model.config))
    log.warning("No cache is known to give this model's numbers here, so it generates slowly, from whole rows.")
    return Decoding()


@torch.no_grad()
def _agrees(trial: Trial, found: Findings, staging: Staging, decoding: Decoding) -> bool:
    def tokens(count: int) -> list[int]:
        return torch.randint(3, 90, (count,)).tolist()

    mail: dict[int, Parcel] = {}
    root = trial.root(found.way)
    decoder = Decoder(root, staging.stages, Post(mail.__setitem__, mail.pop), decoding, torch.device("cpu"))
    moves: list[Move] = [Prefill([tokens(length if decoding.pads else 4) for length in (9, 4, 2)])]
    moves += [Extend(parents, tokens(len(parents))) for parents in _PARENTS]
    # Without padding transformers may skip the mask, which is another path.
    moves += [Prefill([tokens(ROTARY_THRESHOLD - 1)]), *(Extend([0], tokens(1)) for _ in range(3))]
    rows: list[list[int]] = []
    for move in moves:
        rows = (
            move.prompts if isinstance(move, Prefill) else [[*rows[row], new] for row, new in zip(*move, strict=True)]
        )
        try:
            compat.set_attention(trial.twin, decoding.attention)
            logits = decoder.logits(move)
        except Exception:  # a way that crashes is as wrong as one that differs
            return False
        compat.set_attention(trial.twin, "eager")
        with exactly(trial.dtype):
            stock = torch.stack([trial.twin(torch.tensor([row]), use_cache=False).logits[0, -1] for row in rows])
        if logits is None or not trial.is_near(logits, stock, stock.abs().max()):
            return False
    return True
