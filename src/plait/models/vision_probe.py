"""Finding out on a tiny copy how a wrapper takes images: by which arguments, modules and positions."""

import inspect
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from plait import compat
from plait.models.tiny import CannotShrink
from plait.models.tiny.images import ExampleRow, example_row
from plait.models.vision import Vision, image_token_id, mrope_positions, set_attention, set_vision
from plait.names import is_inside, leaf

_PIXELS = "pixel_values"
_IMAGE_INPUTS = r"pixel_(?!.*video)\w+|image_(?!\w*(hidden_states|embeds|features))\w+|spatial_shapes|aspect_ratio_\w+"
_PROJECTORS = r"\w*(merger|projector|connector|resampler|aligner|adapter)\w*"
"""Some wrappers keep the projector inside the tower."""


def find_vision(tiny: Any) -> tuple[Vision, ExampleRow]:
    """Return all that `Vision` says but for its modules, and a row with images. Or raise `CannotShrink`."""
    arguments = inspect.signature(tiny.forward).parameters
    encoders = [name for name, own in tiny.named_modules() if hasattr(type(own), "get_image_features")]
    if _PIXELS not in arguments or not encoders or image_token_id(tiny.config) is None:
        raise CannotShrink("its forward doesn't put the features of `pixel_values` in the place of image tokens")
    vision = Vision(
        encoder=encoders[-1],
        inputs=(_PIXELS, *(name for name in arguments if name != _PIXELS and re.fullmatch(_IMAGE_INPUTS, name))),
        token_types=next((name for name in ("mm_token_type_ids", "token_type_ids") if name in arguments), None),
        has_mrope=hasattr(tiny.get_submodule(encoders[-1]), "get_rope_index"),
    )
    row = example_row(tiny, vision, [(2, 2), (1, 2)])
    if not vision.has_mrope:
        unmarked = replace(row, token_types={key: torch.zeros_like(own) for key, own in row.token_types.items()})
        return replace(vision, is_bidirectional=not _agree(_logits(tiny, row), _logits(tiny, unmarked))), row
    try:
        positions = mrope_positions(tiny, vision, row.ids, row.images)[:, None]
    except Exception as error:
        raise CannotShrink(f"its positions need more than the images' grids ({type(error).__name__})") from error
    with_text = torch.cat([torch.arange(len(row.ids))[None, None], positions])
    return replace(
        vision, has_text_positions=_agree(_logits(tiny, row), _logits(tiny, row, position_ids=with_text))
    ), row


def with_modules(vision: Vision, tiny: Any, paths: Sequence[str], row: ExampleRow) -> Vision:
    """Complete `vision` by the `paths` that only images reach."""
    modules = dict(tiny.named_modules())
    lists = [name for name, own in modules.items() if isinstance(own, nn.ModuleList | compat.TimmTower)]
    towers = [path for path in paths if any(is_inside(name, path) for name in lists) and not _is_projector(path)]
    inner = [
        f"{tower}.{name}" for tower in towers for name, _ in modules[tower].named_children() if _is_projector(name)
    ]
    vision = replace(vision, modules=tuple(paths), projector=(*(path for path in paths if path not in towers), *inner))
    eager = _logits(tiny, row)
    set_vision(tiny, with_sdpa := replace(vision, attention="sdpa"))
    set_attention(tiny, "eager")
    return with_sdpa if _agree(eager, _logits(tiny, row)) else vision


def _is_projector(path: str) -> bool:
    return bool(re.fullmatch(_PROJECTORS, leaf(path)))


@torch.no_grad()
def _logits(tiny: Any, row: ExampleRow, **more: Any) -> torch.Tensor | None:
    try:
        logits: torch.Tensor = tiny(**row.inputs(torch.float32), **more, use_cache=False, return_dict=True).logits
    except Exception:  # then this way of running it isn't taken
        return None
    return logits


def _agree(one: torch.Tensor | None, other: torch.Tensor | None) -> bool:
    return one is not None and other is not None and torch.allclose(one, other, atol=1e-4 * float(one.abs().max()))
