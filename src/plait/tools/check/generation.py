"""Sampling from prompts, and comparing each new token's logits with the reference's."""

from math import inf

import torch
from transformers import LogitsProcessor

from plait import seeds
from plait.distributed.sync import all_gather_call
from plait.engine.engine import Engine
from plait.models.tiny import random_tokens
from plait.tools.check.compare import Reference
from plait.tools.check.images import TokenBatch, row_images, row_lengths

_PROMPTS, _NEW_TOKENS = 4, 3

Continuations = list[tuple[list[int], torch.Tensor]]
"""For each prompt, its tokens followed by the new ones, and the logits before each of the new ones."""


def continue_prompts(reference: Reference, batch: TokenBatch) -> Continuations:
    """Continue the batch's first rows with random tokens. A tiny model's own choice might be an image token."""
    reference.model.eval()
    continuations: Continuations = []
    for row, length, pictures in zip(
        batch["input_ids"][:_PROMPTS], row_lengths(batch), row_images(batch), strict=False
    ):
        with seeds.keyed("check", "generation", len(continuations)):
            ids = torch.cat([row[:length], random_tokens(reference.model, [_NEW_TOKENS])])
        logits = [reference.next_logits(ids[:end], pictures) for end in range(length, len(ids))]
        continuations.append((ids.tolist(), torch.stack(logits)))
    return continuations


def compare_generation(engine: Engine, batch: TokenBatch, expected: Continuations) -> dict[tuple[int, int], float]:
    """Return the error of the logits, by the number of the new token and of its prompt."""
    prompts, follower = {key: own[:_PROMPTS] for key, own in batch.items() if key != "labels"}, _Follower(expected)
    prompts |= {"do_sample": True, "num_beams": 1, "num_return_sequences": 2}  # groups, which share their prompts
    engine.generate(**prompts, seed=0, max_new_tokens=_NEW_TOKENS, eos_token_id=None, logits_processor=[follower])
    found = {key: error for own in all_gather_call("check", lambda: follower.errors) for key, error in own.items()}
    return {(new, row): found.get((new, row), inf) for new in range(_NEW_TOKENS) for row in range(len(expected))}


class _Follower(LogitsProcessor):
    """Notes the error of each step's logits, and makes the engine pick the reference's next token."""

    def __init__(self, expected: Continuations) -> None:
        self.errors: dict[tuple[int, int], float] = {}
        self._steps = {
            tuple(ids[: new - _NEW_TOKENS]): ((new, row), logits[new], ids[new - _NEW_TOKENS])
            for row, (ids, logits) in enumerate(expected)
            for new in range(_NEW_TOKENS)
        }

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        forced = torch.full_like(scores, -inf)
        for ids, own, picked in zip(input_ids.tolist(), scores, forced, strict=True):
            key, logits, token = self._steps[tuple(ids)]
            error = ((own - logits).abs().max() / logits.abs().max()).nan_to_num(inf).item()
            self.errors[key] = max(error, self.errors.get(key, 0.0))
            picked[token] = 0
        return forced
