"""Shrinking the configs of towers, such as those for images and sound. An image comes to a few tokens."""

import re
from itertools import cycle, islice
from typing import Any, NamedTuple

from transformers import PreTrainedConfig

TOWER_KEYS = r"(vision|audio|vq|perceiver|protein_encoder|vlm|dit)_config"
"""The towers of a config that holds the language model's settings itself."""

_DEPTH_KEYS = r"(\w+_)?(depths?|layers|blocks)"
_WIDTH_KEYS = r"\w*(hidden_size|intermediate_size|_dim)"
_OUTPUT_WIDTH_KEYS = r"(\w+_)?(text|out|output)_(hidden_size|dim)|projection_dim"
_MOST_MERGED = 4
"""Projectors read up to this many patches side by side, and some configs state that width."""
_TAPPED_LAYERS_KEYS = r"deepstack_visual_indexes|fullatt_block_indexes|global_attn_indexes"
_LIMITS = {
    r"\w+_(id|index|offset)": None,
    r"(\w+_)?(heads|channel_multiplier)": 1,
    r"(\w+_)?(patch_sizes?|experts)": 2,
    r"image_size": 8,
    r"num_patches|num_position_embeddings": 16,
    r"scale_factor": 2,
    r"resampler_n_latents": 4,
}
_TILE = 4
"""The `image_size` of a tower that gets several tiles of each image."""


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
    splits_width, width = _head_width(config) == settings.get("head_dim"), settings.get("hidden_size")
    patch = settings.get("patch_size")
    for key, value in settings.items():
        if isinstance(value, PreTrainedConfig):
            shrink_tower(value, size, text_widths)
        elif value == text_widths[0] and _is_output_width(key, settings):
            settings[key] = text_widths[1]
        elif key.endswith("patch_dim") and type(value) is type(patch) is int:
            settings[key] = value // patch**2 * _limited("patch_size", patch, size) ** 2
        elif key == "intermediate_size" and (times := _times(width, key, value)):
            settings[key] = times * min(width, size.width)
        elif re.fullmatch(_TAPPED_LAYERS_KEYS, key) and value:
            settings[key] = type(value)(range(max(0, size.layers - len(value)), size.layers))
        elif key.endswith("layer_types") and value and len(value) == depth:
            settings[key] = type(value)(islice(cycle(dict.fromkeys(value)), size.layers))  # one of each kind
        else:
            settings[key] = _limited(key, value, size)
    if splits_width and settings.get("head_dim"):
        settings["head_dim"] = _head_width(config)


def fit_wrapper_to_tower(wrapper: Any, real: Any, size: TowerSize, text_layers: int | None) -> None:
    """Shrink what the wrapper's own config says about its vision tower, which has been shrunk. `real` hasn't."""
    if (tower := vars(wrapper).get("vision_config")) is None:
        return
    settings, text_width = vars(wrapper), getattr(real.get_text_config(decoder=True), "hidden_size", None)
    last = (text_layers or 1 << 30) - 1

    def tower_layer(index: Any) -> Any:
        if isinstance(index, list | tuple):
            return type(index)(map(tower_layer, index))
        return max(-size.layers, min(index, size.layers))

    for key, value in vars(real).items():
        if not value or isinstance(value, PreTrainedConfig):
            continue
        if value != text_width and (times := _times(vars(real.vision_config).get("hidden_size"), key, value)):
            settings[key] = times * tower.hidden_size
        elif re.fullmatch(r"\w*vision_(feature_)?layers?", key):
            settings[key] = tower_layer(value)
        elif key == "deepstack_layer_map":  # from a layer of the tower to one of the language model
            settings[key] = [(tower_layer(source), min(target, last)) for source, target in value]
        elif key.endswith("_target_layers"):
            settings[key] = [min(target, last) for target in value]
        elif key == "image_grid_pinpoints":
            tower.image_size, settings[key] = _TILE, [[_TILE, _TILE], [_TILE, 2 * _TILE], [2 * _TILE, _TILE]]
        elif key == "downsample_rate" and isinstance(value, str):
            settings[key] = "1/2"
        elif key == "scale_factor":
            settings[key] = _limited(key, value, size)
        elif key == "projector_patch_to_query_dict":
            settings[key] = {(tower.image_size // tower.patch_size) ** 2: 4}


def _times(width: Any, key: str, value: Any) -> int | None:
    """Return how many times a setting holds the tower's `width`, if that may be why it has its value."""
    if type(width) is int and type(value) is int and re.fullmatch(_WIDTH_KEYS, key):
        return next((times for times in (1, _MOST_MERGED) if value == times * width), None)
    return None


def _head_width(config: Any) -> int | None:
    width, heads = vars(config).get("hidden_size"), vars(config).get("num_attention_heads")
    return width // heads if isinstance(width, int) and isinstance(heads, int) and heads else None


def _is_output_width(key: str, settings: dict[str, Any]) -> bool:
    """A resampler means the language model's width by `hidden_size`, and so does a tower with an `embed_dim`."""
    if key == "hidden_size":
        return "embed_dim" in settings or "resampler_depth" in settings
    return bool(re.fullmatch(_OUTPUT_WIDTH_KEYS, key))


def _limited(key: str, value: Any, size: TowerSize) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_limited(key, inner, size) for inner in value)
    limits = {"vision_feature_layer": size.layers - 1, _DEPTH_KEYS: size.layers} | _LIMITS
    limit = next((limit for pattern, limit in limits.items() if re.fullmatch(pattern, key)), size.width)
    return min(value, limit) if type(value) is int and limit is not None else value
