"""An adapter's two forms of keys: those of a multimodal wrapper, and those of its text model alone."""

import copy
import re
from collections.abc import Collection, Mapping
from typing import Any

import torch

from plait.models.lora_layers import LORA_WEIGHTS, base_weight_name
from plait.models.lora_targets import expert_spellings, router_spellings
from plait.models.weights import KeyMapping
from plait.names import leaf, parent, unwrapped

Tensors = dict[str, torch.Tensor]


def renamed_for(model: Any, config: Any, tensors: Tensors) -> tuple[Any, Tensors]:
    """Return peft's config and the tensors with the names that `model` has, or as they are if they have those."""
    owners = {key: re.sub(r"\.(token_adapter|base_layer)\b.*", "", parent(base_weight_name(key))) for key in tensors}
    new = _new_names(model, set(owners.values()))
    if not new:
        return config, tensors

    def renamed(name: str) -> str:
        return new.get(name, name)

    def by_layer(pattern: Mapping[str, int]) -> dict[str, int]:
        from peft.utils.other import get_pattern_key

        keys = {name: get_pattern_key(pattern, old) for name, old in (layers | weights).items()}
        return {name: pattern[key] for name, key in keys.items() if key in pattern}

    # Both map the new names of what is adapted to the old ones.
    layers = {renamed(owners[key]): owners[key] for key in tensors if key.endswith(LORA_WEIGHTS[0])}
    adaptable, ends = expert_spellings(model) | router_spellings(model), getattr(config, "target_parameters", None)
    weights = {name: f"{layers[parent(name)]}.{leaf(name)}" for name in adaptable if parent(name) in layers}
    weights = {name: old for name, old in weights.items() if _is_targeted(old, ends)}
    layers = {name: layers[name] for name in layers.keys() - map(parent, weights)}
    config = copy.deepcopy(config)
    config.target_modules, config.target_parameters = set(layers), list(weights) or None
    config.exclude_modules = config.layers_to_transform = config.layers_pattern = None
    config.rank_pattern, config.alpha_pattern = by_layer(config.rank_pattern), by_layer(config.alpha_pattern)
    new = _new_names(model, {*(config.modules_to_save or ())}) | new
    config.modules_to_save = config.modules_to_save and [*map(renamed, config.modules_to_save)]
    if isinstance(rows := config.trainable_token_indices, dict):
        config.trainable_token_indices = {renamed(table): tokens for table, tokens in rows.items()}
    return config, {renamed(owners[key]) + key.removeprefix(owners[key]): value for key, value in tensors.items()}


def _is_targeted(weight: str, target_parameters: Collection[str] | None) -> bool:
    """Without `target_parameters`, the config is one that peft converts, and it names a module's weights as layers."""
    return not target_parameters or any(f".{weight}".endswith(f".{end}") for end in target_parameters)


def _new_names(model: Any, names: set[str]) -> dict[str, str]:
    """Find the modules that `model` has under another name, which may also be one that transformers has changed."""
    modules = dict(model.named_modules(remove_duplicate=False))
    if not (absent := names - modules.keys()):
        return {}
    by_form = {unwrapped(name): name for name in modules}
    converted = KeyMapping(model, (f"{name}.weight" for name in absent)).names
    forms = {name: (unwrapped(name), unwrapped(parent(converted[f"{name}.weight"]))) for name in absent}
    return {name: by_form[form] for name in absent for form in reversed(forms[name]) if form in by_form}
