"""Guesses for tensor parallel: which layers are column- or row-parallel, and where modules keep their head counts.

They go by the model's own `tp_plan`, and by names and shapes. The probe checks each guess on the tiny model.
"""

import copy
import re
from fractions import Fraction
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from plait.models import linear
from plait.names import block_glob, leaf

PER_HEAD_ARGUMENTS = ("alibi", "position_bias")
PER_TOKEN_ARGUMENTS = ("per_layer_input",)
"""The arguments of a block that join its residual stream, position by position."""

_ROW_PARALLEL = r"(o|out|output|c|down)_proj|dense(_4h_to_h)?|fc_?(2|out)|w(o|2)|output_linear"
_KEY_OR_VALUE = r"w?[kv](_\w+)?|key|value"
_QUERY = r"w?q(_\w+)?|query"
_BOTTLENECK = r"\w+_a_proj\w*"
_STATE_PROJECTION = r"x_proj"


class Roles:
    """Guesses the roles of one model's linear layers."""

    def __init__(self, model: Any) -> None:
        self._declared = {name: str(style) for name, style in (getattr(model, "tp_plan", None) or {}).items()}

    def row_parallel(self, layers: dict[str, nn.Module]) -> str | None:
        """Guess the row-parallel one of some linear layers: it projects back to the others' input size."""
        candidates = [
            name
            for name, layer in layers.items()
            if not re.fullmatch(f"{_QUERY}|{_KEY_OR_VALUE}", leaf(name))
            and any(
                linear.out_features(layer) == linear.in_features(other)
                for other in layers.values()
                if other is not layer
            )
        ]
        return max(
            reversed(candidates),
            key=lambda name: (self._is("rowwise", name), bool(re.fullmatch(_ROW_PARALLEL, leaf(name)))),
            default=None,
        )

    def column_parallel(self, layers: dict[str, nn.Module], row_parallel: str) -> list[str]:
        """Guess the column-parallel layers, whose outputs feed the row-parallel one."""
        others = [name for name in layers if name != row_parallel and not is_bottleneck(name)]
        return [name for name in others if self._is("colwise", name)] or others

    def _is(self, style: str, name: str) -> bool:
        return style in self._declared.get(block_glob(name), "")


def is_key_or_value(name: str) -> bool:
    return bool(re.fullmatch(_KEY_OR_VALUE, leaf(name)))


def is_query(name: str) -> bool:
    return bool(re.fullmatch(r"w?q(_proj)?|query", leaf(name)))


def is_bottleneck(name: str) -> bool:
    """Return whether a layer is the first of a low-rank pair, whose output all heads read."""
    return bool(re.fullmatch(_BOTTLENECK, leaf(name)))


def is_state_projection(name: str) -> bool:
    """Return whether a layer makes Mamba-1's time steps, B and C."""
    return bool(re.fullmatch(_STATE_PROJECTION, leaf(name)))


def output_projection(module: nn.Module) -> str | None:
    """Name the child that is called what a row-parallel layer usually is."""
    layers = (name for name, child in module.named_children() if linear.is_linear(child))
    return next((name for name in layers if re.fullmatch(_ROW_PARALLEL, name)), None)


def per_layer_embeddings(model: Any) -> list[nn.Module]:
    """Return the further tables of tokens, which are named after the input's. Gemma's hold a third of the model."""
    modules, first = dict(model.named_modules()), model.get_input_embeddings()
    prefix = next((f"{name}_" for name, module in modules.items() if module is first), None)
    return [
        own for name, own in modules.items() if prefix and name.startswith(prefix) and isinstance(own, nn.Embedding)
    ]


def expert_weights(module: nn.Module) -> tuple[list[str], str] | None:
    """Name the column-parallel weights and the row-parallel one of a module that stacks its experts' matrices."""
    stacks = [name for name, parameter in module.named_parameters(recurse=False) if parameter.ndim == 3]
    row_parallel = next((name for name in stacks if re.fullmatch(_ROW_PARALLEL, name)), None)
    return ([name for name in stacks if name != row_parallel], row_parallel) if row_parallel and stacks[1:] else None


# The attributes under which modules keep their sizes.
_HEADS = r"(num|n)_(attention_|attn_|query_|q_)?heads?|(decoder_)?attention_heads"
_KEY_HEADS = r"(num|n)_(key_value|kv)_heads?|kv_n_heads"
_GROUPS = r"num_key_value_groups"
_HEAD_WIDTH = r"head_dim|head_size|attention_head_size"
_ALL_HEADS_WIDTH = r"split_size|embed_dim|hidden_size|all_head_size|inner_dim|d_model"
_INNER_WIDTH = r"intermediate_(size|dim)|expert_dim|ffn_(dim|hidden_size)"


def head_counts(module: nn.Module, width: int) -> tuple[int, int] | None:
    """Count the query and key/value heads of an attention module whose heads together are `width` wide."""
    own = {key: value for inner in reversed(list(module.modules())) for key, value in vars(inner).items()}
    config = vars(own["config"]) if isinstance(own.get("config"), PreTrainedConfig) else {}
    head_width = find_size(own, "v_head_dim") or find_size(own, _HEAD_WIDTH)
    heads = width // head_width if head_width and width % head_width == 0 else find_size(own, _HEADS)
    if not heads:
        return None
    groups = find_size(own, _GROUPS)
    key_heads = heads // groups if groups else find_size(own, _KEY_HEADS) or find_size(config, _KEY_HEADS) or heads
    return heads, key_heads if key_heads and heads % key_heads == 0 else heads


def queries_per_shared_head(module: nn.Module) -> int:
    """Return how many query heads use each key head, in attention that takes an earlier layer's keys. Else return 1."""
    layers = [name for name, child in module.named_children() if linear.is_linear(child)]
    has_only_queries = len(layers) == 2 and any(map(is_query, layers))
    return (has_only_queries and find_size(vars(module), _GROUPS)) or 1


def scale_head_counts(module: nn.Module, queries: Fraction, keys: Fraction) -> None:
    """Tell a module that it has only these fractions of its query heads, and of its key/value heads."""
    counts = {_HEADS: queries, _KEY_HEADS: keys}
    scale_sizes(vars(module), counts | {_GROUPS: queries / keys, _ALL_HEADS_WIDTH: queries})
    if isinstance(config := vars(module).get("config"), PreTrainedConfig):
        module.config = copy.copy(config)  # the rest of the model still has all heads
        scale_sizes(vars(module.config), counts)


def scale_intermediate_size(module: nn.Module, share: Fraction) -> None:
    scale_sizes(vars(module), {_INNER_WIDTH: share})


def find_size(attributes: dict[str, Any], pattern: str) -> int | None:
    return next((value for key, value in attributes.items() if type(value) is int and re.fullmatch(pattern, key)), None)


def scale_sizes(attributes: dict[str, Any], factors: dict[str, Fraction]) -> None:
    for key, value in attributes.items():
        for pattern, factor in factors.items():
            if type(value) is int and re.fullmatch(pattern, key) and (value * factor).denominator == 1:
                attributes[key] = int(value * factor)
