"""Shrinking a config. Its keys are known by their meaning, which is the only knowledge of model families here."""

import copy
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from math import gcd
from typing import Any

from transformers import PreTrainedConfig

from plait.models.tiny.depth import DEPTH_KEYS, LAST_LAYERS_KEYS, decoder_depth
from plait.models.tiny.towers import TOWER_KEYS, TowerSize, fit_wrapper_to_tower, shrink_tower

VOCABULARY = 97
POSITIONS = 48
ROTARY_THRESHOLD = 16
CHUNK = 8
EXPERTS = 8
_IMAGE_START, _IMAGE_END = 1, 2
"""The tokens around an image. Like the image token, made-up text never has them."""
IMAGE_START_KEYS = r"(image|vision)_start_token_id|visual_indicator_token_ids"
IMAGE_END_KEYS = r"(image|vision)_end_token_id"
_MAX_PARAMETERS = 40_000_000

_WIDTH = (
    r"(\w+_)?(hidden_size|head_dim|head_size|d_head|headdim|embed(ding)?_(dim|size))|hidden_size_\w+|d_model|n_embd"
    r"|dim_head|emb_dim|rotary_dim|kv_channels|\w+_lora_rank|lru_width|word_embed_proj_dim|mamba_d_ssm"
)
VOCABULARY_KEYS = r"(\w+_)?vocab_size(_\w+)?|\w+_group_vocab"
POSITION_KEYS = r"max_position_embeddings|n_positions|n_ctx|max_seq_len|max_target_positions"
WINDOW_KEYS = r"(\w+_)?window(_size|_len)?|local_attention"
EXPERT_KEYS = r"(\w+_)?(num|n)_(local_|routed_)?experts"
CHOSEN_EXPERT_KEYS = r"num_experts_per_tok(en)?|moe_k|moe_top_?k|top_k_experts"
EXPERT_GROUP_KEYS = r"n_group|num_expert_group"
SPARSE_BUDGET_KEYS = r"index_topk(_blocks)?|index_(pool|block)_size|indexer_budget"
"""They say how many keys sparse attention picks for a query."""
MLP_WIDTH_KEYS = (
    r"(\w+_)?(intermediate_size|ffn_dim|ffn_hidden_size)(_mlp)?|n_inner|dff|dim_ff|d_inner|feed_forward_size"
)
_LIMITS = {
    MLP_WIDTH_KEYS: 24,
    r"unpadded_vocab_size": VOCABULARY - 1,
    VOCABULARY_KEYS: VOCABULARY,
    POSITION_KEYS: POSITIONS,
    r"original_max_position_embeddings": ROTARY_THRESHOLD,
    rf"{WINDOW_KEYS}|floor_scale|log_scaling_n_floor|index_topk": 6,
    r"(\w+_)?chunk_size|indexer_budget|index_pool_size|\w*compressed_\w*attention|rel_extent": CHUNK,
    r"index_block_size": 3,
    r"index_topk_blocks|index_compression|index_num_(local|sink)_tokens": 2,
    rf"{EXPERT_KEYS}|zero_expert_num": EXPERTS,
    rf"{CHOSEN_EXPERT_KEYS}|{EXPERT_GROUP_KEYS}|index_kpool": 2,
    r"topk_group": 1,
    r"mm_tokens_per_image": 4,
    r"(\w+_)?(state_size|d_state)": 8,
}


@dataclass(frozen=True)
class SizeOverrides:
    """Makes some sizes of a tiny model shrink less, or not at all."""

    of: Callable[[str, Any], Any] = lambda key, value: None
    """Maps a key of the language model's config and its value to the tiny value, or to `None` to shrink it as usual."""
    most_parameters: int = _MAX_PARAMETERS
    suits: Callable[[Any], bool] = lambda tiny_model: True
    """Says whether a tiny model on the meta device has the right widths. If not, other heads are tried."""


NO_OVERRIDES = SizeOverrides()


def head_widths_to_try(model: Any) -> list[int | None]:
    """List the head widths to try in turn. All heads are kept, so where there are many they must be narrower."""
    heads = _setting(model.config.get_text_config(decoder=True), "num_attention_heads")
    return [4, 8, 16, 32, None] if isinstance(heads, int) and heads > 32 else [8, 16, 32, 4, None]


def shrink_config(
    model: Any, head_width: int | None, layers: int | None, towers: TowerSize, sizes: SizeOverrides
) -> Any:
    """Return the config of a tiny model with `layers` layers, and heads about `head_width` wide."""
    config = copy.deepcopy(model.config)
    text = config.get_text_config(decoder=True)
    _state_rotary_sections(model, text)
    width, divisor = _setting(text, "hidden_size"), _width_divisor(text, head_width)
    _shrink(text, head_width, layers, decoder_depth(model), sizes, divisor)
    is_wrapper = text is not config
    for key, value in vars(config).items():
        if not isinstance(value, PreTrainedConfig):
            vars(config)[key] = _shrunken(key, value, divisor, sizes) if is_wrapper else value
        elif value is not text and (is_wrapper or re.fullmatch(TOWER_KEYS, key)):
            shrink_tower(value, towers, (width, _setting(text, "hidden_size")))
    if is_wrapper:
        fit_wrapper_to_tower(config, model.config, towers, layers)
    if {"image_token_id", "image_token_index"}.intersection(vars(config)):
        _number_image_tokens(vars(config), min(text.vocab_size, VOCABULARY) - 1)
    return config


def _number_image_tokens(settings: dict[str, Any], image: int) -> None:
    """Keep an image's tokens apart from each other, and from those of sound and video."""
    for key, value in settings.items():
        if re.fullmatch(r"image_token_(id|index)", key):
            settings[key] = image
        elif re.fullmatch(IMAGE_START_KEYS, key) and isinstance(value, list | tuple):
            settings[key] = type(value)(islice(cycle([_IMAGE_START, _IMAGE_END]), len(value)))
        elif re.fullmatch(IMAGE_START_KEYS, key):
            settings[key] = _IMAGE_START
        elif re.fullmatch(IMAGE_END_KEYS, key):
            settings[key] = _IMAGE_END
        elif re.fullmatch(r"(audio|video)_(\w+_)?token_(id|index)", key) and value is not None:
            settings[key] = 0


def _state_rotary_sections(model: Any, text: Any) -> None:
    """Write multimodal RoPE's sections into the config. The default in a model's code suits only its full width."""
    rope = _setting(text, "rope_parameters")
    for module in model.get_decoder().modules() if isinstance(rope, dict) and "rope_type" in rope else ():
        if isinstance(sections := getattr(module, "mrope_section", None), list):
            rope.setdefault("mrope_section", sections)


def _shrink(
    config: Any, head_width: int | None, layers: int | None, depth: int | None, sizes: SizeOverrides, divisor: int
) -> None:
    settings = vars(config)
    per_layer = config.to_dict().get("per_layer_config") or {}
    for key, value in list(settings.items()):
        if isinstance(value, PreTrainedConfig):
            if not re.fullmatch(TOWER_KEYS, key):
                has_own_width = _setting(value, "num_attention_heads") is not None
                own_depth = getattr(value, "num_hidden_layers", None)
                own_layers = layers if own_depth == depth else 1 if layers else None
                own_divisor = _width_divisor(value, head_width) if has_own_width else divisor
                _shrink(value, head_width, own_layers, own_depth, NO_OVERRIDES if has_own_width else sizes, own_divisor)
        elif layers and re.fullmatch(DEPTH_KEYS, key) and value == depth:
            settings[key] = layers
        elif layers and depth and re.fullmatch(LAST_LAYERS_KEYS, key) and value:
            settings[key] = max(0, value - (depth - layers))
        elif layers and isinstance(value, list | tuple) and len(value) == depth:
            settings[key] = _shrunken(key, value[:layers], divisor, sizes)
        else:
            settings[key] = _shrunken(key, value, divisor, sizes)
    if per_layer:
        kept = {int(layer): own for layer, own in per_layer.items() if not layers or int(layer) < layers}
        config.per_layer_config = {layer: _shrunken("", own, divisor, sizes) for layer, own in kept.items()}


def _setting(config: Any, key: str) -> Any:
    """Return the value for the whole model, which a config with per-layer values won't give as an attribute."""
    return vars(config)[key] if key in vars(config) else getattr(config, key, None)


def _shrunken(key: str, value: Any, divisor: int, sizes: SizeOverrides) -> Any:
    if (own := sizes.of(key, value)) is not None:
        return own
    if key == "vocabulary_map" and value:
        return dict.fromkeys(value, VOCABULARY - 1)  # the model may mask some of these tokens, so none is ever drawn
    if isinstance(value, dict):
        return {name: _shrunken(str(name), inner, divisor, sizes) for name, inner in value.items()}
    if key in ("short_factor", "long_factor"):
        return value[: max(1, len(value) // divisor)]
    if key == "mrope_section" and value:
        return _divided(value, divisor)
    if isinstance(value, list | tuple):
        return type(value)(_shrunken(key, inner, divisor, sizes) for inner in value)
    if type(value) is not int:
        return value
    if re.fullmatch(r"\w+_(token_id|token_index)|(pad|mask)_index", key):
        return value if value < VOCABULARY else VOCABULARY - 1
    for pattern, limit in _LIMITS.items():
        if re.fullmatch(pattern, key):
            return min(value, limit)
    return max(1, value // divisor) if value > 0 and re.fullmatch(_WIDTH, key) else value


def _divided(parts: Sequence[int], divisor: int) -> list[int]:
    """Divide the sum of `parts`, and keep their proportions as nearly as possible. Equal parts stay equal."""
    small = [max(1, part // divisor) for part in parts]
    odd_one = parts.index(min(parts, key=parts.count))
    small[odd_one] = max(1, small[odd_one] + sum(parts) // divisor - sum(small))
    return small


def _width_divisor(config: Any, head_width: int | None) -> int:
    """Find a common divisor of all widths, so that they still fit together and a head stays about `head_width` wide."""
    hidden = _setting(config, "hidden_size")
    if head_width is None or not isinstance(hidden, int):
        return 1
    heads = _setting(config, "num_attention_heads")
    widths = [
        value // 2 if re.search("head|rotary", key) else value  # rotary tables pair a head's numbers up
        for key, value in vars(config).items()
        if type(value) is int and re.fullmatch(_WIDTH, key) and not re.fullmatch(MLP_WIDTH_KEYS, key)
    ]
    per_head = _setting(config, "head_dim")
    if not per_head:
        per_head = hidden // heads if isinstance(heads, int) and heads else hidden // 8
        widths.append(per_head // 2)
    common = gcd(*widths)
    return max(size for size in range(1, max(1, per_head // head_width) + 1) if common % size == 0)
