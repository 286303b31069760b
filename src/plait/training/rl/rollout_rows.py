"""Picks rows of a batch of rollouts, and joins such batches. Each value is a tensor or a list, with an entry a row."""

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

import torch
from torch.nn.functional import pad

from plait.data.batch import NO_TARGET
from plait.data.images.rows import IMAGE_INPUTS

_MIN_IDLE_SHARE = 0.2
"""With fewer of the tokens in idle rows, the further pass that measures them would cost what they save."""


def select_rows(rollout: Mapping[str, Any], chosen: torch.Tensor) -> dict[str, Any]:
    """`chosen` has a boolean for each row."""
    return {
        key: own[chosen] if isinstance(own, torch.Tensor) else list(compress(own, chosen.tolist()))
        for key, own in rollout.items()
    }


def concat_rows(rollouts: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Narrower batches are padded on the right. Rows get `None` for a list that their batch lacks."""
    width = max(rollout["input_ids"].shape[1] for rollout in rollouts)

    def concat(key: str) -> Any:
        parts = [rollout.get(key, [None] * len(rollout["input_ids"])) for rollout in rollouts]
        if not isinstance(parts[0], torch.Tensor):
            return [entry for part in parts for entry in part]
        padding = NO_TARGET if key == "labels" else 0
        return torch.cat([pad(own, (0, width - own.shape[1]), value=padding) if own.ndim > 1 else own for own in parts])

    return {key: concat(key) for key in dict.fromkeys(key for rollout in rollouts for key in rollout)}


def idle_rows(rollout: Mapping[str, Any]) -> torch.Tensor:
    """Marks the rows without an advantage that an update can leave out, or none if that wouldn't pay.

    A gradient of zero still moves a parameter by its momentum, and a missing one doesn't. So one row always stays, and
    one with images.
    """
    is_idle, tokens = rollout["advantages"][:, 0] == 0, rollout["attention_mask"].sum(1)
    images = rollout.get(IMAGE_INPUTS, [None] * len(tokens))
    has_images = torch.tensor([own is not None for own in images], dtype=torch.bool)
    for kind in (has_images, torch.ones_like(is_idle)):
        if is_idle[kind].all():
            is_idle[kind.nonzero()[:1]] = False
    return is_idle & (tokens[is_idle].sum() >= _MIN_IDLE_SHARE * tokens.sum())
