"""Choosing the tokens whose embedding rows train beside LoRA. No adapter can produce a token with an untrained row."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

import torch

from plait.data.chats.messages import make_message
from plait.data.chats.template import ChatTemplate
from plait.errors import Refusal, list_some
from plait.models.config import open_tokenizer
from plait.models.lora_layers import TOKEN_ROWS, token_tables
from plait.models.source import WeightLoader
from plait.models.structure import tensors_with_names, vocabulary_size

log = logging.getLogger("plait")

_MIN_COSINE = 0.999
"""The cosine from which two rows count as one. Those of tokens that never occur have all had the same gradient:
SmolLM2's end of a turn has 0.9999 with such a row in the base model, and 0.9906 in the chat model."""
_SAMPLED_ROWS = 128
_MIN_RELATIVE_NORM = 1e-3
"""This is relative to the longest row. Weight decay takes an embedding that is never looked up towards zero."""


def stop_tokens(tokenizer: Any) -> list[int]:
    """Return the ids of the EOS token and of the tokens with which the chat template ends a turn."""
    ends = [*(ChatTemplate(tokenizer).stop_tokens if tokenizer.chat_template else ()), tokenizer.eos_token]
    return [stop for stop in tokenizer.convert_tokens_to_ids([end for end in ends if end]) if stop is not None]


def choose_trainable_tokens(source: WeightLoader, named: Sequence[str] | None) -> None:
    """Have the adapters train the rows of the tokens that are `named`, or by default of the new and untrained ones."""
    assert source.adapters is not None
    if named is not None:
        tokens = _ids_of(named, source) if named else []
    elif source.tokenizer is None:
        tokens = []
    else:
        untrained = _special_tokens(source.tokenizer) if _has_untrained_stop(source, source.tokenizer) else set()
        tokens = sorted(_new_tokens(source, source.tokenizer) | untrained)
    tokens = [token for token in tokens if token < vocabulary_size(source.hf_model)]
    source.adapters = source.adapters.with_rows(source.hf_model, tokens, has_head=source.labels is None)


def init_token_rows(source: WeightLoader, seed: int) -> float | None:
    """Start the trainable rows from the adapter that is continued, as far as it has them, and else from the tables.

    If any come from the tables, return the root mean square of ordinary rows, in the table where that is least.
    """
    if source.adapters is None:
        return None
    middle = vocabulary_size(source.hf_model) // 2
    ordinary, sizes = list(range(middle, 2 * middle)[:_SAMPLED_ROWS]), []
    for table, tokens in source.adapters.rows.items():
        stored = source.values.get(f"{table}.{TOKEN_ROWS}", torch.empty(0))
        if new := tokens[len(stored) :]:
            own, others = _read_rows(source, table, [*new, *ordinary], seed).split([len(new), len(ordinary)])
            source.values[f"{table}.{TOKEN_ROWS}"] = torch.cat([stored, own])
            sizes.append(others.float().square().mean().sqrt().item())
    return min(sizes, default=None)


def log_trainable_tokens(source: WeightLoader) -> None:
    tokens = next(iter(source.adapters.rows.values()), []) if source.adapters else []
    if tokens and source.tokenizer is not None:
        log.info("Beside LoRA, the rows of %s train.", list_some(source.tokenizer.convert_ids_to_tokens(tokens)))


def _ids_of(named: Sequence[str], source: WeightLoader) -> list[int]:
    tokenizer = source.tokenizer or _own_tokenizer(source)
    vocabulary = tokenizer.get_vocab() if tokenizer else {}
    if unknown := [token for token in named if token not in vocabulary]:
        raise Refusal(
            f"model.lora.train_tokens has {list_some(unknown)}, which the tokenizer lacks. See tokenizer.add_tokens."
        )
    return sorted({vocabulary[token] for token in named})


def _own_tokenizer(source: WeightLoader) -> Any | None:
    """A model that is already built remembers where it came from."""
    if source.origin is None and (name := source.hf_model.name_or_path):
        with suppress(Refusal):
            return open_tokenizer(name, None, trust_remote_code=False)
    return source.own_tokenizer


def _new_tokens(source: WeightLoader, tokenizer: Any) -> set[int]:
    """Return the tokens that the model's own tokenizer lacks, or has but doesn't use as special tokens."""
    added = tokenizer.get_added_vocab()
    if (own := _own_tokenizer(source)) is None:
        config = vars(source.hf_model.config.get_text_config(decoder=True))
        return {number for number in added.values() if number != config.get("bos_token_id")}
    known = own.get_vocab()
    lacking = {number for token, number in added.items() if known.get(token) != number}
    return lacking | {*range(len(own), len(tokenizer))} | (_special_tokens(tokenizer) - _special_tokens(own))


def _special_tokens(tokenizer: Any) -> set[int]:
    """Return the tokens that begin and end a text, and the added ones that the chat template writes."""
    text = str(tokenizer.chat_template or "")
    if text:  # A template may build a special token from a role's name.
        for roles in (("user", "assistant"), ("system", "user")):
            text += ChatTemplate(tokenizer).try_render([make_message(role, "Hi") for role in roles], {})
    written = {number for token, number in tokenizer.get_added_vocab().items() if token.strip() and token in text}
    return written | {number for number in (tokenizer.bos_token_id, tokenizer.eos_token_id) if number is not None}


def _has_untrained_stop(source: WeightLoader, tokenizer: Any) -> bool:
    """Some base models come with their chat model's template. Only stop tokens show it, as only they are targets."""
    size = vocabulary_size(source.hf_model)
    unused = range(len(tokenizer), size)[:8]
    tokens = sorted(token for token in {*tokenizer.get_added_vocab().values(), *unused} if token < size)
    stops = [tokens.index(stop) for stop in stop_tokens(tokenizer) if stop in tokens]
    names = tensors_with_names(source.hf_model)
    tables = [names[table.weight][0].removesuffix(".weight") for table in token_tables(source.hf_model).values()]
    for table in dict.fromkeys(tables):
        if not stops or f"{table}.weight" not in source.stored_dtypes:
            continue
        rows = _read_rows(source, table, tokens, seed=0).float()
        lengths, directions = rows.norm(dim=1), torch.nn.functional.normalize(rows)
        lookalikes = (directions[stops] @ directions.T > _MIN_COSINE).sum(1) - 1
        # Only the head must tell them apart. A chat model's own embedding of its stop token may hardly have moved.
        if (table == tables[-1] and lookalikes.any()) or (lengths[stops] < _MIN_RELATIVE_NORM * lengths.max()).any():
            return True
    return False


def _read_rows(source: WeightLoader, table: str, tokens: list[int], seed: int) -> torch.Tensor:
    names = tensors_with_names(source.hf_model)[source.hf_model.get_submodule(table).weight]
    for given in (source.values[name] for name in names if name in source.values):
        return given.detach()[tokens].cpu()
    runs = [[token for _, token in run] for _, run in groupby(enumerate(tokens), lambda pair: pair[1] - pair[0])]
    ((_, parts),) = source.read({names[0]: [(slice(run[0], run[-1] + 1),) for run in runs]}, seed)
    return torch.cat(parts)
