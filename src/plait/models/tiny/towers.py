"""Shrinking the configs of towers, such as those for images and sound. They never run, so any sizes do that build."""

import re
from typing import Any, NamedTuple

from transformers import PreTrainedConfig

TOWER_KEYS = r"(vision|audio|vq|perceiver|protein_encoder|vlm|dit)_config"
"""The towers of a config that holds the language model's settings itself."""

_DEPTH_KEYS = r"(\w+_)?(depths?|layers|blocks)"
_OUTPUT_WIDTH_KEYS = r"(\w+_)?(text|out|output)_(hidden_size|dim)"
_LIMITS = {
    r"\w+_(id|index|offset)": None,
    r"(\w+_)?(heads|channel_multiplier)": 1,
    r"(\w+_)?(patch_sizes?|experts)": 2,
}


class TowerSize(NamedTuple):
    layers: int
    width: int
    """It limits every number that no other rule covers."""


TOWER_SIZES = (TowerSize(1, 32), TowerSize(4, 64))
"""The sizes to try in turn. Group norms need 32 channels, some heads 64, and some mergers a layer for each step."""


def shrink_tower(config: Any, size: TowerSize, text_widths: tuple[Any, Any]) -> None:
    """Shrink `config` in place. `text_widths` are the language model's real and tiny widths."""
    settings, depth = vars(config), vars(config).get("num_hidden_layers")
    if per_layer := config.to_dict().get("per_layer_config"):
        kept = {int(layer): own for layer, own in per_layer.items() if int(layer) < size.layers}
        config.per_layer_config = {
            layer: {key: _limited(key, own[key], size) for key in own} for layer, own in kept.items()
        }
    for key, value in settings.items():
        if isinstance(value, PreTrainedConfig):
            shrink_tower(value, size, text_widths)
        elif re.fullmatch(_OUTPUT_WIDTH_KEYS, key) and value == text_widths[0]:
            settings[key] = text_widths[1]
        elif key.endswith("layer_types") and value and len(value) == depth:
            settings[key] = value[: size.layers]
        else:
            settings[key] = _limited(key, value, size)


def _limited(key: str, value: Any, size: TowerSize) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_limited(key, inner, size) for inner in value)
    limits = {"vision_feature_layer": size.layers - 1, _DEPTH_KEYS: size.layers} | _LIMITS
    limit = next((limit for pattern, limit in limits.items() if re.fullmatch(pattern, key)), size.width)
    return min(value, limit) if type(value) is int and limit is not None else value
