"""The names under which modules keep their head counts and widths. A probe has the last word on each guess."""

import copy
import re
from fractions import Fraction
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

_HEADS = r"(num|n)_(attention_|attn_|query_|q_)?heads?|(decoder_)?attention_heads"
_KEY_HEADS = r"(num|n)_(key_value|kv)_heads?|kv_n_heads"
_GROUPS = r"num_key_value_groups"
_HEAD_WIDTH = r"head_dim|head_size|attention_head_size"
_ALL_HEADS_WIDTH = r"split_size|embed_dim|hidden_size|all_head_size|inner_dim|d_model"
_INNER_WIDTH = r"intermediate_(size|dim)|expert_dim|ffn_(dim|hidden_size)"


def head_counts(module: nn.Module, width: int) -> tuple[int, int] | None:
    """The query and key/value heads of an attention module whose heads together have `width` numbers."""
    own = {key: value for inner in reversed(list(module.modules())) for key, value in vars(inner).items()}
    config = vars(own["config"]) if isinstance(own.get("config"), PreTrainedConfig) else {}
    head_width = _find(own, "v_head_dim") or _find(own, _HEAD_WIDTH)
    heads = width // head_width if head_width and width % head_width == 0 else _find(own, _HEADS)
    if not heads:
        return None
    groups = _find(own, _GROUPS)
    key_heads = heads // groups if groups else _find(own, _KEY_HEADS) or _find(config, _KEY_HEADS) or heads
    return heads, key_heads if key_heads and heads % key_heads == 0 else heads


def scale_head_counts(module: nn.Module, queries: Fraction, keys: Fraction) -> None:
    """Tell a module that it has only these shares of its query heads, and of its key/value heads."""
    counts = {_HEADS: queries, _KEY_HEADS: keys}
    _scale(vars(module), counts | {_GROUPS: queries / keys, _ALL_HEADS_WIDTH: queries})
    if isinstance(config := vars(module).get("config"), PreTrainedConfig):
        module.config = copy.copy(config)  # the rest of the model still has all heads
        _scale(vars(module.config), counts)


def scale_intermediate_size(module: nn.Module, share: Fraction) -> None:
    _scale(vars(module), {_INNER_WIDTH: share})


def _find(attributes: dict[str, Any], pattern: str) -> int | None:
    return next((value for key, value in attributes.items() if type(value) is int and re.fullmatch(pattern, key)), None)


def _scale(attributes: dict[str, Any], factors: dict[str, Fraction]) -> None:
    for key, value in attributes.items():
        for pattern, factor in factors.items():
            if type(value) is int and re.fullmatch(pattern, key) and (value * factor).denominator == 1:
                attributes[key] = int(value * factor)
