"""Shrinking the configs of towers, such as those for images and sound. They never run, so any sizes do that build."""

import re
from typing import Any

from transformers import PreTrainedConfig

TOWER_KEYS = r"(vision|audio|vq|perceiver|protein_encoder)_config"
"""The towers of a config that holds the language model's settings itself."""

TOWER_DEPTHS = (1, 4)
"""The depths to try in turn. A tower that merges patches in steps needs a layer for each."""

_DEPTH_KEYS = r"(\w+_)?(depths?|layers|blocks)"
_WIDTH = 32  # the fewest channels that the usual group norm takes
_LIMITS = {
    r"\w+_(id|index|offset)": None,
    r"(\w+_)?(heads|channel_multiplier)": 1,
    r"(\w+_)?(patch_sizes?|experts)": 2,
}


def shrink_tower(config: Any, layers: int, text_widths: tuple[Any, Any]) -> None:
    """Shrink `config` in place. `text_widths` are the language model's real and tiny widths."""
    settings, depth = vars(config), vars(config).get("num_hidden_layers")
    for key, value in settings.items():
        if isinstance(value, PreTrainedConfig):
            shrink_tower(value, layers, text_widths)
        elif re.fullmatch(r"(text|out)_hidden_size", key) and value == text_widths[0]:
            settings[key] = text_widths[1]
        elif key.endswith("layer_types") and value and len(value) == depth:
            settings[key] = value[:layers]
        else:
            settings[key] = _limited(key, value, layers)


def _limited(key: str, value: Any, layers: int) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_limited(key, inner, layers) for inner in value)
    limits = {_DEPTH_KEYS: layers} | _LIMITS
    limit = next((limit for pattern, limit in limits.items() if re.fullmatch(pattern, key)), _WIDTH)
    return min(value, limit) if type(value) is int and limit else value
