"""A twin that gets the full model's kernels: it keeps the width of its heads, its vocabulary and its positions.

Its hidden state is narrow and its heads are few, so that its size hardly depends on the model's.
"""

import copy
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from plait import seeds
from plait.data.batch import NO_TARGET
from plait.errors import Refusal
from plait.kernels.flash import CUDNN_MULTIPLE, MIN_SAVED_SEQLEN
from plait.models import linear, tiny
from plait.models.structure import find_layers, vocabulary_size
from plait.models.tiny import VOCABULARY, random_tokens
from plait.names import enclosing
from plait.plan.edits import Edit, Edits, Split
from plait.tools.check.compare import TokenBatch
from plait.tools.check.models import make_check_model

_MOST_PARAMETERS = 250_000_000
_HIDDEN = 64
_EXPERTS = 4

_HEAD_COUNTS = r"(\w+_)?(attention|key_value|kv)_heads|(num|n)_heads?"
_HEAD_WIDTHS = r"(\w+_)?head_(dim|size)|rotary_dim|kv_channels"
_ROTARY_TABLES = r"rope_parameters|original_max_position_embeddings"
_HIDDEN_WIDTHS = r"hidden_size|d_model|n_embd|emb\w*_(dim|size)|word_embed_proj_dim"


@dataclass(frozen=True)
class HeadCounts:
    own: dict[int, int] = field(default_factory=dict)
    """For each of the model's, the twin's."""
    blocks: list[str] = field(default_factory=list)
    """That have them. A vision tower's keep their own."""

    def fitted(self, edits: Iterable[tuple[str, Edit]]) -> Edits:
        """The full model's edits, for the twin."""
        return [(name, self._fitted(edit) if enclosing(name, self.blocks) else edit) for name, edit in edits]

    def _fitted(self, edit: Edit) -> Edit:
        if not (isinstance(edit, Split) and edit.heads):
            return edit
        queries, *heads = (self.own.get(count, count) for count in (edit.queries, *edit.heads))
        return replace(edit, heads=tuple(heads), queries=queries)


@dataclass(frozen=True)
class WideTinyModel:
    twin: Any
    heads: HeadCounts = field(default_factory=HeadCounts)
    shortfall: str | None = None
    """Which of the model's sizes it lacks."""
    longest_row: int | None = None
    """Where its positions are fewer than the model's."""


def make_wide_tiny_model(
    model: Any, needs: list[str], tensor_ranks: int, is_by_row: bool, keeps_noise: bool
) -> WideTinyModel:
    """Only attention by row has kernels of plait's that depend on the heads."""

    def attempt(source: Any, of: Any) -> Any | None:
        try:
            return _sharpened(make_check_model(source, needs, tiny.SizeOverrides(of, _MOST_PARAMETERS), keeps_noise))
        except Refusal:
            return None

    for source, heads, hidden in _with_real_heads(model, tensor_ranks) if is_by_row else ():
        found = attempt(source, partial(_size_with_real_heads, _text(model).hidden_size, hidden, heads))
        if found is not None and _head_widths(found).items() <= _head_widths(model).items():
            return WideTinyModel(found, HeadCounts(heads, find_layers(found)))
    if (found := attempt(model, _size)) is not None:
        return WideTinyModel(found, shortfall="the width of the model's heads" if is_by_row else None)
    usual = make_check_model(model, needs, keeps_noise=keeps_noise)
    return WideTinyModel(usual, shortfall="the model's heads, vocabulary or positions", longest_row=tiny.POSITIONS - 4)


def _with_real_heads(model: Any, tensor_ranks: int) -> Iterator[tuple[Any, dict[int, int], int]]:
    """The ways to try: a model to shrink, the twin's head counts and its hidden size."""
    settings = vars(config := _text(model))
    queries = getattr(config, "num_attention_heads", None)
    if not (isinstance(queries, int) and isinstance(getattr(config, "hidden_size", None), int)):
        return
    keys = settings.get("num_key_value_heads") or queries
    width = settings.get("head_dim") or config.hidden_size // queries
    told = copy.copy(model)
    told.config = copy.deepcopy(model.config)
    vars(_text(told))["head_dim"] = width  # many models read it, although their configs don't have it
    for heads in (_fewer_heads(queries, keys, tensor_ranks), {queries: queries}):
        if _head_widths(model):  # or nothing would show that the model has ignored it
            yield told, heads, heads[queries] * 8 * -(-_HIDDEN // (8 * heads[queries]))
        yield model, heads, heads[queries] * width


def _fewer_heads(queries: int, keys: int, ranks: int) -> dict[int, int]:
    """Heads that tensor ranks divide unevenly, or share, still are so."""
    own_keys = min(keys, max(2, ranks + keys % ranks))
    group = queries // keys if keys % ranks else min(2, queries // keys)
    return {keys: own_keys, queries: own_keys * group}


def _size_with_real_heads(full_hidden: int, hidden: int, heads: dict[int, int], key: str, value: Any) -> Any:
    if re.fullmatch(f"{_HEAD_WIDTHS}|{_ROTARY_TABLES}", key):
        return value
    if type(value) is not int:
        return None
    if re.fullmatch(_HEAD_COUNTS, key):
        return heads.get(value)
    if re.fullmatch(_HIDDEN_WIDTHS, key) and value == full_hidden:
        return hidden
    # No kernel tells longer windows apart, and the longest row crosses this one.
    return min(value, MIN_SAVED_SEQLEN) if re.fullmatch(tiny.WINDOW_KEYS, key) else _size(key, value)


def _size(key: str, value: Any) -> Any:
    """Every token goes to every expert, and attends to every key. Rounding would flip a choice between them."""
    if type(value) is not int:
        return None
    if re.fullmatch(f"{tiny.VOCABULARY_KEYS}|{tiny.POSITION_KEYS}|index_topk", key):
        return value
    if re.fullmatch(tiny.CHOSEN_EXPERT_KEYS, key) or (re.fullmatch(tiny.EXPERT_KEYS, key) and value > 1):
        return _EXPERTS if value else 0
    return min(1, value) if re.fullmatch(tiny.EXPERT_GROUP_KEYS, key) else None


def _head_widths(model: Any) -> dict[tuple[str, str], int]:
    return {
        (name, key): value
        for block in find_layers(model)
        for name, module in model.get_submodule(block).named_modules(prefix=block)
        for key, value in vars(module).items()
        if type(value) is int and re.fullmatch(_HEAD_WIDTHS, key)
    }


@torch.no_grad()
def _sharpened(model: nn.Module) -> nn.Module:
    """Behind layers that widen so much, a twin's small weights would leave each softmax flat, and its faults unseen."""
    with seeds.keyed("check"):
        for layer in filter(linear.is_plain, model.modules()):
            if linear.out_features(layer) > 4 * linear.in_features(layer):
                weight: Any = layer.weight
                weight.add_(torch.randn_like(weight), alpha=linear.in_features(layer) ** -0.5)
    return model


def _text(model: Any) -> Any:
    return model.config.get_text_config(decoder=True)


_LONG = MIN_SAVED_SEQLEN + 77
_SHORTER = (150, 37, 2)
_TARGETS = 64
"""For each data rank. Each costs a product with the whole vocabulary, and its gradient reaches the tokens before it."""


def long_batches(twin: Any, data_ranks: int, longest: int | None, is_by_row: bool) -> list[TokenBatch]:
    """One of ragged rows, and one of even rows. Without attention by row, no fast path asks for length."""
    longest = max(2, min(longest or _LONG, _LONG if is_by_row else CUDNN_MULTIPLE))
    tokens = MIN_SAVED_SEQLEN if is_by_row else CUDNN_MULTIPLE  # which is enough for a block to be compiled, too
    ragged = [longest, *(min(length, longest) for length in _SHORTER)]
    while sum(ragged) < tokens:
        ragged.append(longest)
    even = [CUDNN_MULTIPLE] * (tokens // CUDNN_MULTIPLE) * (is_by_row and longest >= CUDNN_MULTIPLE)
    with seeds.keyed("check", "long"):
        return [_batch(twin, lengths, data_ranks) for lengths in (ragged, even) if lengths]


def _batch(twin: Any, each_ranks: list[int], data_ranks: int) -> TokenBatch:
    lengths = torch.tensor(sorted(each_ranks * data_ranks))[:, None]
    places = torch.arange(max(each_ranks))
    mask = places < lengths
    ids = _tokens(twin, mask.shape) * mask
    stride = (lengths * len(each_ranks) // _TARGETS).clamp(min=1)
    is_target = mask & (places > 0) & ((lengths - 1 - places) % stride == 0)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~is_target, NO_TARGET)}


def _tokens(twin: Any, shape: torch.Size) -> torch.Tensor:
    """From all over the vocabulary. The twin's special tokens lie at its start."""
    settings = vars(twin.config.get_text_config(decoder=True))
    size = min(vocabulary_size(twin), *(settings.get(key) or 2**31 for key in ("vocab_size", "unpadded_vocab_size")))
    return torch.randint(VOCABULARY, size, shape) if size > 2 * VOCABULARY else random_tokens(twin, shape)
