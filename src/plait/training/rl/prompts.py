"""Turns a batch of examples into one of prompts, so that a model can complete them in its own way."""

from collections.abc import Collection, Mapping
from itertools import groupby
from typing import Any

import torch

from plait.data.batch import NO_TARGET
from plait.data.dataset import Prompt, pad_left
from plait.data.images.rows import IMAGE_INPUTS


def prompts_of(batch: Mapping[str, Any], tokenizer: Any | None, placeholders: Collection[int]) -> dict[str, Any]:
    """Cuts each row before its last run of targets, such as a chat's last reply. A text keeps only its first token.

    Rows without targets are left out, and so are those that would lose an image. If none is left, the result is empty.
    """
    kept: dict[int, list[int]] = {}
    for index, is_real in enumerate(batch["attention_mask"].bool()):
        ids, is_target = batch["input_ids"][index, is_real].tolist(), batch["labels"][index, is_real] != NO_TARGET
        is_target[:1] = False
        starts = torch.nonzero(is_target[1:] & ~is_target[:-1]).flatten().add(1).tolist()
        if starts and not any(token in placeholders for token in ids[starts[-1] :]):
            kept[index] = ids[: starts[-1]]
    if not kept:
        return {}
    rows = [Prompt(f"Row {index}", _text(ids, tokenizer, placeholders), {}, None) for index, ids in kept.items()]
    images = {IMAGE_INPUTS: [batch[IMAGE_INPUTS][index] for index in kept]} if IMAGE_INPUTS in batch else {}
    return pad_left(list(kept.values())) | {"prompts": rows} | images


def _text(ids: list[int], tokenizer: Any | None, placeholders: Collection[int]) -> str:
    shown = [each for token, run in groupby(ids) for each in ([token] if token in placeholders else run)]
    return str(tokenizer.decode(shown)) if tokenizer else " ".join(map(str, shown))
