"""Rows that are only prompts, for the model to complete. They keep their columns, which a reward may read."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from plait.data.batch import NO_TARGET
from plait.data.dataset import Dataset, Overlong, check_ids
from plait.data.records import Ids, fields_of, ids_in, read_rows, text_in, unknown_shape
from plait.errors import Refusal

_TEXT_KEYS = ("prompt", "question", "inputs", "text")


@dataclass(frozen=True)
class Prompt:
    place: str
    text: str
    columns: dict[str, Any]
    """Every key of the file, with `None` for those that this row lacks."""


@dataclass(frozen=True, kw_only=True)
class Prompts(Dataset):
    prompts: list[Prompt]

    @classmethod
    def read(
        cls, key: str, path: Path, tokenizer: Any | None, vocabulary: int, max_length: int, overlong: Overlong
    ) -> "Prompts":
        """A prompt is never cut, which would change what it asks."""
        rows, prompts, too_long, given = [], [], 0, list(read_rows(path))
        blank = dict.fromkeys(column for _, row in given for column in row)
        for place, row in given:
            text, ids = _text_and_ids(place, row, tokenizer, vocabulary)
            if len(ids) < max_length:
                rows.append(np.array([ids, [NO_TARGET] * len(ids)], dtype=np.int32))
                prompts.append(Prompt(place, text, blank | row))
            elif overlong == "drop":
                too_long += 1
            else:
                raise Refusal(
                    f"{place}: the prompt has {len(ids)} tokens, which leaves no room for new ones within "
                    f"data.max_length={max_length}. Shorten it, raise data.max_length, or set data.overlong=drop."
                )
        if not rows:
            cause = f"all are as long as data.max_length={max_length}. Raise it" if too_long else "it is empty"
            raise Refusal(f"{key}={path} has no usable prompts: {cause}.")
        return cls(rows, too_long, prompts=prompts)

    def fingerprint(self) -> str:
        columns = json.dumps([prompt.columns for prompt in self.prompts], sort_keys=True)
        return hashlib.sha256((super().fingerprint() + columns).encode()).hexdigest()

    def _collate(self, indices: Iterable[int]) -> dict[str, Any]:
        indices = list(indices)
        batch = left_padded([self.rows[index][0].tolist() for index in indices])
        return batch | {"prompts": [self.prompts[index] for index in indices]}


def left_padded(prompts: Sequence[list[int]]) -> dict[str, Any]:
    width = max(map(len, prompts))
    return {
        "input_ids": torch.tensor([[0] * (width - len(ids)) + ids for ids in prompts]),
        "attention_mask": torch.tensor([[0] * (width - len(ids)) + [1] * len(ids) for ids in prompts]),
    }


def encode_prompt(tokenizer: Any, text: str, place: str) -> list[int]:
    """An empty one is the start of a text."""
    ids: list[int] = tokenizer(text_in(place, {"prompt": text}, "prompt"), verbose=False)["input_ids"]
    if not ids and tokenizer.bos_token_id is None:
        raise Refusal(f"{place}: the prompt is empty, and the model has no token that begins a text. Give it a word.")
    return ids or [tokenizer.bos_token_id]


def completion_text(tokenizer: Any | None, prompt: list[int], new: list[int]) -> str:
    """Decoded after its prompt, since many tokenizers drop the space at the start of a text."""
    if tokenizer is None:
        return "".join(f" {token}" for token in new)
    before, whole, alone = (tokenizer.decode(ids, skip_special_tokens=True) for ids in (prompt, prompt + new, new))
    return str(whole.removeprefix(before) if whole.startswith(before) else alone)


def _text_and_ids(place: str, row: dict[str, Any], tokenizer: Any | None, vocabulary: int) -> tuple[str, list[int]]:
    fields = fields_of(row)
    text = next((text_in(place, fields, key) for key in _TEXT_KEYS if key in fields), None)
    if "input_ids" in fields:
        if not (ids := ids_in(place, fields, "input_ids")):
            raise Refusal(f"{place}: `input_ids` is empty. A prompt needs at least one token.")
    elif text is None:
        raise unknown_shape(place, row, "a prompt, as " + ", ".join(f"`{key}`" for key in (*_TEXT_KEYS, "input_ids")))
    elif tokenizer is None:
        raise Refusal(f"{place}: the row is text, but the model has no tokenizer files. Give rows of `input_ids`.")
    else:
        ids = encode_prompt(tokenizer, text, place)
    check_ids(Ids(place, ids, []), vocabulary)
    return completion_text(tokenizer, [], ids) if text is None else text, ids
