"""Shrinking the configs of towers, such as those for images and sound. An image comes to a few tokens."""

import re
from typing import Any, NamedTuple

from transformers import PreTrainedConfig

TOWER_KEYS = r"(vision|audio|vq|perceiver|protein_encoder|vlm|dit)_config"
"""The towers of a config that holds the language model's settings itself."""

_DEPTH_KEYS = r"(\w+_)?(depths?|layers|blocks)"
_OUTPUT_WIDTH_KEYS = r"(\w+_)?(text|out|output)_(hidden_size|dim)"
_TAPPED_LAYERS_KEYS = r"deepstack_visual_indexes|fullatt_block_indexes"
_LIMITS = {
    r"\w+_(id|index|offset)": None,
    r"(\w+_)?(heads|channel_multiplier)": 1,
    r"(\w+_)?(patch_sizes?|experts)": 2,
    r"image_size": 8,
}


class TowerSize(NamedTuple):
    layers: int
    width: int
    """It limits every number that no other rule covers."""


TOWER_SIZES = (TowerSize(2, 32), TowerSize(4, 64))
"""The sizes to try in turn. Group norms need 32 channels, some heads 64, and some mergers a layer for each step."""


def shrink_tower(config: Any, size: TowerSize, text_widths: tuple[Any, Any]) -> None:
    """Shrink `config` in place. `text_widths` are the language model's real and tiny widths."""
    settings, depth = vars(config), vars(config).get("num_hidden_layers")
    if per_layer := config.to_dict().get("per_layer_config"):
        kept = {int(layer): own for layer, own in per_layer.items() if int(layer) < size.layers}
        config.per_layer_config = {
            layer: {key: _limited(key, own[key], size) for key in own} for layer, own in kept.items()
        }
    splits_width = _head_width(config) == settings.get("head_dim")
    for key, value in settings.items():
        if isinstance(value, PreTrainedConfig):
            shrink_tower(value, size, text_widths)
        elif value == text_widths[0] and _is_output_width(key, settings):
            settings[key] = text_widths[1]
        elif re.fullmatch(_TAPPED_LAYERS_KEYS, key) and value:
            settings[key] = type(value)(range(max(0, size.layers - len(value)), size.layers))
        elif key.endswith("layer_types") and value and len(value) == depth:
            settings[key] = value[: size.layers]
        else:
            settings[key] = _limited(key, value, size)
    if splits_width and settings.get("head_dim"):
        settings["head_dim"] = _head_width(config)


def _head_width(config: Any) -> int | None:
    width, heads = vars(config).get("hidden_size"), vars(config).get("num_attention_heads")
    return width // heads if isinstance(width, int) and isinstance(heads, int) and heads else None


def _is_output_width(key: str, settings: dict[str, Any]) -> bool:
    """A tower that calls its own width `embed_dim` means the language model's by `hidden_size`."""
    return bool(re.fullmatch(_OUTPUT_WIDTH_KEYS, key)) or (key == "hidden_size" and "embed_dim" in settings)


def _limited(key: str, value: Any, size: TowerSize) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_limited(key, inner, size) for inner in value)
    limits = {"vision_feature_layer": size.layers - 1, _DEPTH_KEYS: size.layers} | _LIMITS
    limit = next((limit for pattern, limit in limits.items() if re.fullmatch(pattern, key)), size.width)
    return min(value, limit) if type(value) is int and limit is not None else value
