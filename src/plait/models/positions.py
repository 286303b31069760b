"""How long a sequence a model takes, by its position embeddings."""

from typing import Any

import torch
from torch import nn

from plait.models.structure import copy_module
from plait.models.tiny import silence_transformers


def position_limit(model: Any, tiny_model: Any | None) -> int | None:
    """Return the longest sequence that the model's position tables allow, or `None` if they set no limit."""
    declared = declared_positions(model.config)
    if declared is None or tiny_model is None:
        return declared
    if any(rope.get("rope_type") == "dynamic" for rope in _ropes(model.config)):
        return declared  # past it, the rotary table depends on the sequences that came before
    shrunken = declared_positions(tiny_model.config) or declared
    for longest in range(shrunken + 4, max(0, shrunken - 4), -1):
        if _runs(tiny_model, longest):
            return None if longest == shrunken + 4 else declared + longest - shrunken
    return declared


def declared_positions(config: Any) -> int | None:
    text = config.get_text_config(decoder=True)
    found = (getattr(text, key, None) for key in ("max_position_embeddings", "max_seq_len", "max_target_positions"))
    return next((value for value in found if isinstance(value, int) and value > 0), None)


def rotary_threshold(config: Any) -> int | None:
    """Return the length beyond which one sequence switches LongRoPE's table for its whole forward pass."""
    text = config.get_text_config(decoder=True)
    for rope in _ropes(config):
        if rope.get("rope_type") == "longrope":
            return int(rope.get("original_max_position_embeddings") or text.original_max_position_embeddings)
    return None


def _ropes(config: Any) -> list[dict[str, Any]]:
    rope = getattr(config.get_text_config(decoder=True), "rope_parameters", None) or {}
    return [rope, *(inner for inner in rope.values() if isinstance(inner, dict))]


def _runs(tiny_model: nn.Module, length: int) -> bool:
    try:
        with silence_transformers(), torch.no_grad():
            # On a copy, since some tables grow when they are overrun.
            copy_module(tiny_model)(input_ids=torch.full((1, length), 5), use_cache=False)
    except Exception:
        return False
    return True
