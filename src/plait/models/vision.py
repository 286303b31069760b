"""How a vision-language model takes images. `wrappers.py` finds that out, and notes it on the model."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPooling

from plait import compat
from plait.errors import Refusal
from plait.names import enclosing

TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")
"""The arguments by which a forward may tell image tokens from text. One that has both uses the first for that."""
_VISION = "vision_by_plait"


class NoImages(Refusal):
    """The model can't be given images under this layout, and may run on text."""


@dataclass(frozen=True)
class Vision:
    """It names no sizes, so it holds for the tiny model too."""

    encoder: str
    """The module whose `get_image_features` the forward calls."""
    inputs: tuple[str, ...]
    """The arguments of the forward that describe images, `pixel_values` first."""
    modules: tuple[str, ...] = ()
    """The modules and parameters that only images reach."""
    projector: tuple[str, ...] = ()
    """Those among or inside them that map the tower's features to the language model's. The rest is the tower."""
    token_types: str | None = None
    """The argument that marks image tokens with 1, if the forward has one."""
    is_bidirectional: bool = False
    """Whether those marks let an image's tokens attend to its later ones."""
    has_mrope: bool = False
    has_text_positions: bool = False
    """Whether multimodal RoPE's positions may follow a row of plain ones, from which masks find packed sequences."""
    joins_rows: bool = True
    """Whether the tower gives the same features if the images of several rows share a call."""
    attention: str = "eager"
    """The tower's `attn_implementation`."""

    def contains(self, name: str) -> bool:
        return bool(enclosing(name, self.modules))

    def in_tower(self, name: str) -> bool:
        return self.contains(name) and not enclosing(name, self.projector)


def get_vision(model: nn.Module) -> Vision | None:
    found = vars(model).get(_VISION)
    return found if isinstance(found, Vision) else None


def why_no_images(model: nn.Module) -> str | None:
    """Return why a wrapper was opened for text alone, if images were tried."""
    found = vars(model).get(_VISION)
    return found if isinstance(found, str) else None


def set_vision(model: nn.Module, vision: Vision | str | None) -> None:
    """Note how the model takes images, or why it can't."""
    vars(model)[_VISION] = vision


def is_vision(model: nn.Module, name: str) -> bool:
    """Return whether a module or tensor belongs to the tower or the projector of a model that is given images."""
    return (vision := get_vision(model)) is not None and vision.contains(name)


def set_attention(model: nn.Module, name: str) -> None:
    """Set the language model's attention. A tower's sequences are its images, so it keeps one of transformers' own."""
    if vision := get_vision(model):
        compat.set_attention(model, vision.attention, vision.contains)
    compat.set_attention(model, name, lambda path: not is_vision(model, path))


def image_token_id(config: Any) -> int | None:
    found = (getattr(config, key, None) for key in ("image_token_id", "image_token_index"))
    return next((token for token in found if isinstance(token, int)), None)


def placeholder_tokens(config: Any) -> list[int]:
    """Return the tokens in whose place the model puts the features of an image, a video or a sound."""
    keys = (f"{medium}_token_{suffix}" for medium in ("image", "video", "audio") for suffix in ("id", "index"))
    return sorted({token for key in keys if isinstance(token := getattr(config, key, None), int)})


def mrope_positions(model: Any, vision: Vision, ids: Tensor, images: Mapping[str, Tensor]) -> Tensor:
    """Return `[axes, length]` positions for one row's `ids`, as the model itself would number them."""
    rope_index = model.get_submodule(vision.encoder).get_rope_index
    types = torch.as_tensor(ids == image_token_id(model.config)).int()[None]
    known = {**images, "mm_token_type_ids": types, "attention_mask": torch.ones_like(types)}
    wanted = inspect.signature(rope_index).parameters
    positions: Tensor = rope_index(ids[None], **{key: known[key] for key in known if key in wanted})[0]
    return positions[:, 0].long()


# --- What `get_image_features` returns ---

Chunks = Tensor | Sequence[Tensor]
"""A feature vector for each image token: in one tensor, or in a tensor for each image."""


def map_features(change: Callable[[Sequence[Chunks]], Chunks], outputs: Sequence[Any]) -> Any:
    """Make one output of several. `change` gets, from each, its features for the embeddings or for one deeper layer.

    The tower's own hidden states are left out, since the language model doesn't read them. Other features, such as
    those of the tokens around an image, are the same for all images.
    """
    if not isinstance(first := outputs[0], Mapping):
        return change(outputs)

    def of_level(by_output: Sequence[Any]) -> Any:
        if isinstance(by_output[0], tuple) and isinstance(layer := by_output[0][0], int):
            return layer, change([chunks for _, chunks in by_output])
        return change(by_output)

    # In transformers 5.17 `pooler_output` may be a mere attribute, of an output that has no such field.
    present = [key for key, own in vars(first).items() if own is not None]
    fields = {key: getattr(first, key) for key in present if key.endswith("_features")}
    for key in present:
        if key == "pooler_output":
            fields[key] = change([getattr(output, key) for output in outputs])
        elif "deepstack" in key:
            fields[key] = [*map(of_level, zip(*(getattr(output, key) for output in outputs), strict=True))]
    has_fields = all(hasattr(type(first), key) for key in fields)
    return (type(first) if has_fields else BaseModelOutputWithPooling)(**fields)


def by_token(chunks: Chunks) -> Tensor:
    """Return the features as `[image tokens, hidden]`."""
    if isinstance(chunks, Tensor):
        return chunks.flatten(0, -2)
    return torch.cat([chunk.flatten(0, -2) for chunk in chunks])
