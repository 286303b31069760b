"""The tiny model of a check on the device, and batches that take it down every fast path.

It keeps the full model's head width, vocabulary and positions, so it gets the same kernels. Its hidden state is narrow
and its heads are few, so its size hardly depends on the model's.
"""

import copy
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from math import lcm
from typing import Any

import torch
from torch import nn

from plait import seeds
from plait.config.layout import Layout
from plait.data.batch import NO_TARGET, Batch, InputLimits
from plait.data.images.rows import image_keys
from plait.data.packing import Packing, PackingMode
from plait.errors import Refusal
from plait.kernels.flash import MIN_SAVED_SEQLEN
from plait.kernels.fused_attention import CUDNN_MULTIPLE
from plait.models import linear, tiny
from plait.models.experts import fewest_experts
from plait.models.positions import rotary_threshold
from plait.models.structure import find_layers, vocabulary_size
from plait.models.tiny import VOCABULARY, random_tokens
from plait.models.vision import get_vision
from plait.names import enclosing
from plait.plan.edits import Edit, Edits, Split
from plait.tools.check.images import SEVERAL, TokenBatch, with_pictures
from plait.tools.check.models import make_check_model

_MOST_PARAMETERS = 250_000_000
_HIDDEN = 64
_EXPERTS = 4
_ALIGNMENT = 8
"""Experts whose width is no multiple of this are padded for torch's `grouped_mm`, which is another path."""

_HEAD_COUNTS = r"(\w+_)?(attention|key_value|kv)_heads|(num|n)_heads?"
_HEAD_WIDTHS = r"(\w+_)?head_(dim|size)|rotary_dim|kv_channels"
_ROTARY_TABLES = r"rope_parameters|original_max_position_embeddings"
_HIDDEN_WIDTHS = r"hidden_size|d_model|n_embd|emb\w*_(dim|size)|word_embed_proj_dim"


@dataclass(frozen=True)
class HeadCounts:
    own: dict[int, int] = field(default_factory=dict)
    """It maps each head count of the full model to that of the tiny one."""
    blocks: list[str] = field(default_factory=list)
    """The blocks in which the counts change. Those of a vision tower keep theirs."""

    def fitted(self, edits: Iterable[tuple[str, Edit]]) -> Edits:
        """Adapt the full model's edits to the tiny model's head counts."""
        return [(name, self._fitted(edit) if enclosing(name, self.blocks) else edit) for name, edit in edits]

    def _fitted(self, edit: Edit) -> Edit:
        if not (isinstance(edit, Split) and edit.heads):
            return edit
        queries, *heads = (self.own.get(count, count) for count in (edit.queries, *edit.heads))
        return replace(edit, heads=tuple(heads), queries=queries)


@dataclass(frozen=True)
class WideTinyModel:
    model: Any
    heads: HeadCounts = field(default_factory=HeadCounts)
    shortfall: str | None = None
    """Which of the model's sizes it lacks."""
    longest_row: int | None = None
    """It is set if the tiny model has fewer positions than the full one."""


def make_wide_tiny_model(
    model: Any,
    needs: list[str],
    tensor_ranks: int,
    is_varlen: bool,
    keeps_dropout: bool,
    expert_ranks: int = 1,
    block: int = 1,
    context_ranks: int = 1,
) -> WideTinyModel:
    """Keep the real head width only for varlen attention, since no other kernel of plait's depends on it.

    Widths that are multiples of quantization's `block` stay so.
    """
    experts = fewest_experts(model)
    count = tiny.tiny_expert_count(experts or _EXPERTS, expert_ranks, expert_ranks, _EXPERTS)
    multiple = lcm(_ALIGNMENT * tensor_ranks if experts else 1, block)
    of_experts = partial(_size_of_experts, count, multiple, 2 if block == 1 else 3)  # a shard's edge inside a block

    def attempt(source: Any, of: Any) -> Any | None:
        sizes = tiny.SizeOverrides(lambda key, value: of_experts(key, value) or of(key, value), _MOST_PARAMETERS)
        try:
            return _sharpen_softmax(make_check_model(source, needs, sizes, keeps_dropout))
        except Refusal:
            return None

    for source, heads, hidden in _with_real_heads(model, tensor_ranks * context_ranks, block) if is_varlen else ():
        found = attempt(source, partial(_size_with_real_heads, _text(model).hidden_size, hidden, heads))
        if found is not None and _head_widths(found).items() <= _head_widths(model).items():
            return WideTinyModel(found, HeadCounts(heads, find_layers(found)))
    if (found := attempt(model, _size)) is not None:
        return WideTinyModel(found, shortfall="the width of the model's heads" if is_varlen else None)
    sizes = tiny.expert_overrides(experts, expert_ranks, expert_ranks) if expert_ranks > 1 else None
    usual = make_check_model(model, needs, sizes, keeps_dropout)
    return WideTinyModel(usual, shortfall="the model's heads, vocabulary or positions", longest_row=tiny.POSITIONS - 4)


def _with_real_heads(model: Any, ranks: int, block: int) -> Iterator[tuple[Any, dict[int, int], int]]:
    """Yield the options to try: a model to shrink, the tiny model's head counts, and its hidden size."""
    settings = vars(config := _text(model))
    queries = getattr(config, "num_attention_heads", None)
    if not (isinstance(queries, int) and isinstance(getattr(config, "hidden_size", None), int)):
        return
    keys = settings.get("num_key_value_heads") or queries
    width = settings.get("head_dim") or config.hidden_size // queries
    with_head_dim = copy.copy(model)
    with_head_dim.config = copy.deepcopy(model.config)
    vars(_text(with_head_dim))["head_dim"] = width  # many models read it, although their configs don't have it
    for heads in (_fewer_heads(queries, keys, ranks), {queries: queries}):
        if _head_widths(model):  # or nothing would show that the model has ignored it
            step = lcm(8 * heads[queries], 1 if config.hidden_size % block else block)
            yield with_head_dim, heads, step * -(-_HIDDEN // step)
        yield model, heads, heads[queries] * width


def _fewer_heads(queries: int, keys: int, ranks: int) -> dict[int, int]:
    """Heads that tensor and context ranks divide unevenly, or share, still are so."""
    small_keys = min(keys, max(2, ranks + keys % ranks))
    group = queries // keys if keys % ranks else min(2, queries // keys)
    return {keys: small_keys, queries: small_keys * group}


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
    """Every token attends to every key. Rounding would flip a choice between them."""
    kept = f"{tiny.VOCABULARY_KEYS}|{tiny.POSITION_KEYS}|{tiny.SPARSE_BUDGET_KEYS}"
    return value if type(value) is int and re.fullmatch(kept, key) else None


def _size_of_experts(count: int, multiple: int, times: int, key: str, value: Any) -> int | None:
    """Every token goes to all `count` experts, for the same reason. Widths keep their remainder by `multiple`."""
    if type(value) is not int or value < 1:
        return None
    if re.fullmatch(tiny.CHOSEN_EXPERT_KEYS, key) or (re.fullmatch(tiny.EXPERT_KEYS, key) and value > 1):
        return count
    if multiple > 1 and re.fullmatch(tiny.MLP_WIDTH_KEYS, key):
        return min(value, times * multiple + value % multiple)
    return 1 if re.fullmatch(tiny.EXPERT_GROUP_KEYS, key) else None


def _head_widths(model: Any) -> dict[tuple[str, str], int]:
    return {
        (name, key): value
        for block in find_layers(model)
        for name, module in model.get_submodule(block).named_modules(prefix=block)
        for key, value in vars(module).items()
        if type(value) is int and re.fullmatch(_HEAD_WIDTHS, key)
    }


@torch.no_grad()
def _sharpen_softmax(model: nn.Module) -> nn.Module:
    """After layers that widen so much, small weights would leave each softmax flat, and hide its faults."""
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
"""A data rank has this many. Each costs a matmul with the whole vocabulary, and gives earlier tokens a gradient."""


def long_batches(
    small: Any, data_ranks: int, longest: int | None, is_varlen: bool, shards: int = 1
) -> list[TokenBatch]:
    """Make one batch of ragged rows and one of even rows. Only varlen attention has fast paths that need long rows.

    There are enough tokens for each of the `shards` into which context ranks and tiles cut them. If the model takes
    pictures, one of the longest ragged rows has them, so that other ranks and the even rows show the paths of text.
    """
    longest = max(2, min(longest or _LONG, _LONG if is_varlen else CUDNN_MULTIPLE))
    tokens = MIN_SAVED_SEQLEN * shards if is_varlen else CUDNN_MULTIPLE  # enough for a block to be compiled, too
    ragged = [longest, *(min(length, longest) for length in _SHORTER)]
    while sum(ragged) < tokens:
        ragged.append(longest)
    even = [CUDNN_MULTIPLE] * (tokens // CUDNN_MULTIPLE) if is_varlen and longest >= CUDNN_MULTIPLE else []
    with seeds.keyed("check", "long"):
        first, *others = (_batch(small, lengths, data_ranks) for lengths in (ragged, even) if lengths)
        in_last_row = [*[()] * (len(ragged) * data_ranks - 1), SEVERAL]
        return [with_pictures(first, small, get_vision(small), in_last_row), *others]


def largest_micro_batch(batches: list[TokenBatch], layout: Layout, mode: PackingMode, small: Any) -> int:
    """Count the tokens of the largest forward pass that these batches make."""
    assert layout.micro_batch_tokens
    packing = Packing(mode, layout.micro_batch_tokens, rotary_threshold(small.config))
    limits = InputLimits(vocabulary_size(small), images=image_keys(small))
    shares = (packing.split(Batch(own, limits), layout.data_ranks)[0] for own in batches)
    return max(group.tokens for share in shares for group in packing.micro_batches(share))


def _batch(small: Any, each_ranks: list[int], data_ranks: int) -> TokenBatch:
    lengths = torch.tensor(sorted(each_ranks * data_ranks))[:, None]
    positions = torch.arange(max(each_ranks))
    mask = positions < lengths
    ids = _tokens(small, mask.shape) * mask
    stride = (lengths * len(each_ranks) // _TARGETS).clamp(min=1)
    is_target = mask & (positions > 0) & ((lengths - 1 - positions) % stride == 0)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~is_target, NO_TARGET)}


def _tokens(small: Any, shape: torch.Size) -> torch.Tensor:
    """Draw from all over the vocabulary, except its start, where the tiny model's special tokens lie."""
    settings = vars(small.config.get_text_config(decoder=True))
    size = min(vocabulary_size(small), *(settings.get(key) or 2**31 for key in ("vocab_size", "unpadded_vocab_size")))
    return torch.randint(VOCABULARY, size, shape) if size > 2 * VOCABULARY else random_tokens(small, shape)
