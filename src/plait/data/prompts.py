"""Rows that are only prompts, for the model to complete. They keep their columns, which a reward may read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Prompt:
    place: str
    text: str
    """As the model is given it."""
    columns: dict[str, Any]
    """Every key of the data, with `None` for those that this row lacks."""
    messages: list[dict[str, Any]] | None
    """Of a chat."""


def pad_left(prompts: Sequence[list[int]]) -> dict[str, Any]:
    width = max(map(len, prompts))
    return {
        "input_ids": torch.tensor([[0] * (width - len(ids)) + ids for ids in prompts]),
        "attention_mask": torch.tensor([[0] * (width - len(ids)) + [1] * len(ids) for ids in prompts]),
    }


def decode_completion(tokenizer: Any | None, text: str, prompt: list[int], new: list[int]) -> str:
    """What follows the prompt's `text`. It is decoded after that, since many tokenizers drop a text's first space."""
    if tokenizer is None:
        return "".join(f" {token}" for token in new)
    before, whole, alone = (tokenizer.decode(ids, skip_special_tokens=True) for ids in (prompt, prompt + new, new))
    completion = str(whole.removeprefix(before) if whole.startswith(before) else alone)
    was_left_to_it = text.endswith(" ") and not before.endswith(" ")
    return completion.removeprefix(" ") if was_left_to_it else completion
