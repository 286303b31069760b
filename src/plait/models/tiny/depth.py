"""How many layers a tiny model keeps. They are the leading ones, so each is of the kind of its real namesake."""

import re
from collections.abc import Sequence
from typing import Any

from plait.models.structure import find_blocks, find_layers
from plait.models.vision import get_vision

DEPTH_KEYS = r"num_hidden_layers|n_layers?|(num_)?layers|decoder_layers|num_decoder_layers|num_blocks"
LAST_LAYERS_KEYS = r"num_kv_shared_layers"
"""Counts of layers that differ from the others, and lie at the end."""
_LAYER_INDEX_KEYS = r"\w+_(layers|idxs|layer_ids|layer_indices)"


def decoder_depth(model: Any) -> int | None:
    """Return the decoder's depth. `num_hidden_layers` may count an encoder's layers, or parts of blocks."""
    config, blocks = model.config.get_text_config(decoder=True), len(find_layers(model))
    is_stated = any(re.fullmatch(DEPTH_KEYS, key) and value == blocks for key, value in vars(config).items())
    return blocks if is_stated else getattr(config, "num_hidden_layers", None)


def depths_to_try(model: Any, needs: Sequence[str]) -> list[int | None]:
    """List the depths to try, the smallest first. `None` stands for the model's own."""
    if not isinstance(depth := decoder_depth(model), int):
        return [None]
    numbers = [int(found[1]) for name in needs if (found := re.search(r"\.(\d+)(\.|$)", name))]
    # No loss reads what the last layer makes of an image's tokens, so a fault in its mask for them wouldn't show.
    least = _representative_depth(model, depth) + bool(get_vision(model))
    return [min(depth, max([least, *(number + 1 for number in numbers)])), None]


def _representative_depth(model: Any, depth: int) -> int:
    """Return the fewest leading layers that include one of each kind."""
    settings = vars(model.config.get_text_config(decoder=True))
    columns = [column for key, value in settings.items() if (column := _by_layer(key, value, depth))]
    for names in (find_layers(model), find_blocks(model)):
        if len(names) == depth:
            blocks = [model.get_submodule(name) for name in names]
            columns.append([[type(module) for module in block.modules()] for block in blocks])
            columns.append([[parameter.shape for parameter in block.parameters()] for block in blocks])
            break
    kinds = [repr([column[layer] for column in columns]) for layer in range(depth)]
    return max(2, 1 + max(map(kinds.index, kinds), default=0))


def _by_layer(key: str, value: Any, depth: int) -> Sequence[Any] | None:
    """Return what a setting says about each layer, if it tells layers apart."""
    if re.fullmatch(LAST_LAYERS_KEYS, key) and value:
        return [layer >= depth - value for layer in range(depth)]
    if not isinstance(value, list | tuple) or list(value) == [*range(depth)]:  # as in "the layers with experts"
        return None
    if len(value) == depth:
        return value
    return [layer in value for layer in range(depth)] if re.fullmatch(_LAYER_INDEX_KEYS, key) else None
