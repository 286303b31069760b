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
from plait.models.tiny.images import ExampleRow, example_row, image_features
from plait.models.vision import (
    TOKEN_TYPES,
    Vision,
    by_token,
    image_token_id,
    mrope_positions,
    set_attention,
    set_vision,
)
from plait.names import is_inside, leaf

_PIXELS = "pixel_values"
_IMAGE_INPUTS = r"(?!\w*(video|hidden_states|embeds|features))(pixel|image)_\w+"
_SWITCHES = r"output_\w+|return_dict"
_PROJECTORS = r"\w*(merger|projector|connector|resampler|aligner|adapter)\w*"
"""Some wrappers keep the projector inside the tower."""


def find_vision(tiny: Any) -> tuple[Vision, ExampleRow]:
    """Return all that `Vision` says but for its modules, and a row with images. Or raise `CannotShrink`."""
    vision = _read_signatures(tiny)
    row = example_row(tiny, vision, [(2, 2), (1, 2)])
    other_end = replace(row, ids=torch.cat([row.ids[:-1], 3 + (row.ids[-1:] == 3)]))
    if (logits := _logits(tiny, row)) is not None and not _agree(logits, _logits(tiny, other_end), slice(-1)):
        raise CannotShrink("beside an image its text attends both ways, as a prompt does in a prefix language model")
    vision = replace(vision, joins_rows=_joins_rows(tiny, vision))
    if not vision.has_mrope:
        unmarked = replace(row, token_types={key: torch.zeros_like(own) for key, own in row.token_types.items()})
        return replace(vision, is_bidirectional=not _agree(logits, _logits(tiny, unmarked))), row
    try:
        positions = mrope_positions(tiny, vision, row.ids, row.images)[:, None]
    except Exception as error:
        raise CannotShrink(f"its positions need more than the images' grids ({type(error).__name__})") from error
    with_text = torch.cat([torch.arange(len(row.ids))[None, None], positions])
    return replace(vision, has_text_positions=_agree(logits, _logits(tiny, row, position_ids=with_text))), row


def _read_signatures(tiny: Any) -> Vision:
    arguments = inspect.signature(tiny.forward).parameters
    encoders = [name for name, own in tiny.named_modules() if hasattr(type(own), "get_image_features")]
    if any(isinstance(module, compat.TimmTower) for module in tiny.modules()):
        raise CannotShrink("its tower comes from timm, and plait doesn't build those")
    if any(name.startswith("cross_attention") for name in arguments):
        raise CannotShrink("it reads them by cross-attention, in layers that ranks without an image would skip")
    if _PIXELS not in arguments or not encoders or image_token_id(tiny.config) is None:
        raise CannotShrink("its forward doesn't put the features of `pixel_values` in the place of image tokens")
    types = [name for name in arguments if name.endswith("token_type_ids")]
    if unknown := [name for name in types if name not in TOKEN_TYPES]:
        raise CannotShrink(f"it tells their tokens from text by `{unknown[0]}`, which plait doesn't give to the model")
    encoder = tiny.get_submodule(encoders[-1])
    # The tower's other arguments are switches, or settings that the config has too.
    read = inspect.signature(encoder.get_image_features).parameters.values()
    needed = [own.name for own in read if own.default in (None, own.empty) and own.kind < own.VAR_POSITIONAL]
    needed = [name for name in needed if not hasattr(tiny.config, name) and not re.fullmatch(_SWITCHES, name)]
    inputs = [name for name in arguments if name in needed or re.fullmatch(_IMAGE_INPUTS, name)]
    return Vision(
        encoder=encoders[-1],
        inputs=tuple(dict.fromkeys([_PIXELS, *inputs])),
        token_types=next((name for name in TOKEN_TYPES if name in types), None),
        has_mrope=hasattr(encoder, "get_rope_index"),
    )


def _joins_rows(tiny: Any, vision: Vision) -> bool:
    rows = [example_row(tiny, vision, [(1, 2)]).images for _ in range(2)]
    try:
        joined = image_features(tiny, vision, {key: torch.cat([own[key] for own in rows]) for key in rows[0]})
    except Exception:  # its inputs may not join along their first dimension
        return False
    apart = zip(*(image_features(tiny, vision, own) for own in rows), strict=True)
    return all(
        _agree(by_token(one), torch.cat([*map(by_token, each)])) for one, each in zip(joined, apart, strict=True)
    )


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
        logits: torch.Tensor = tiny(**row.inputs(torch.float32), **more, use_cache=False, return_dict=True).logits[0]
    except Exception:  # then this way of running it isn't taken
        return None
    return logits


def _agree(one: torch.Tensor | None, other: torch.Tensor | None, tokens: slice = slice(None)) -> bool:
    if one is None or other is None or one.shape != other.shape:
        return False
    return torch.allclose(one[tokens], other[tokens], atol=1e-4 * float(one.abs().max()))
