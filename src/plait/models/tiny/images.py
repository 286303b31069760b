"""Made-up images for a tiny model, as its processor would deliver them.

Processors follow a few conventions, which the forward's arguments and the tower's config hint at. The first under
which the tower runs is taken.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from plait.errors import first_line
from plait.models.tiny.model import CannotShrink, random_tokens
from plait.models.vision import Vision, by_token, image_token_id, map_features

Size = tuple[int, int]
"""An image's height and width in tokens. A tower with a fixed resolution ignores it."""
Convention = Callable[[Any, Sequence[Size]], dict[str, Tensor]]

_CHANNELS = 3


@dataclass(frozen=True)
class ExampleRow:
    ids: Tensor
    images: dict[str, Tensor]
    """What the processor gives for this row alone, but for the tokens."""
    token_types: dict[str, Tensor]

    def inputs(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """Return the arguments of the stock forward."""
        images = {key: own.to(dtype) if own.is_floating_point() else own for key, own in self.images.items()}
        return {"input_ids": self.ids[None]} | images | self.token_types


def example_row(tiny: Any, vision: Vision, sizes: Sequence[Size], text: int = 2) -> ExampleRow:
    """Draw a row with `text` tokens before, between and after its images, or raise `CannotShrink`."""
    token, failure = image_token_id(tiny.config), "its processor's output has a form that plait doesn't know"
    assert token is not None
    for convention in _conventions(vision):
        try:
            counts = [_count_tokens(tiny, vision, convention(tiny.config, [size])) for size in sizes]
        except Exception as error:  # the wrong convention fails in any number of ways
            failure = f"{type(error).__name__}: {first_line(error).rstrip('.')}"
            continue
        parts = [part for count in counts for part in (random_tokens(tiny, [text]), torch.full([count], token))]
        ids = torch.cat([*parts, random_tokens(tiny, [text])])
        types = {vision.token_types: (ids == token).long()[None]} if vision.token_types else {}
        return ExampleRow(ids, convention(tiny.config, sizes), types)
    raise CannotShrink(failure)


@torch.no_grad()
def _count_tokens(tiny: Any, vision: Vision, images: dict[str, Tensor]) -> int:
    dtype, counts = tiny.get_input_embeddings().weight.dtype, []
    images = {key: own.to(dtype) if own.is_floating_point() else own for key, own in images.items()}
    output = tiny.get_submodule(vision.encoder).get_image_features(**images, return_dict=True)

    def count(chunks: Sequence[Any]) -> Any:
        counts.append(len(by_token(chunks[0])))
        return chunks[0]

    map_features(count, [output])
    return counts[0]


def _conventions(vision: Vision) -> Iterator[Convention]:
    if "image_grid_thw" in vision.inputs:
        yield _flattened_patches
    if "image_position_ids" in vision.inputs:
        yield _padded_patches
    if "pixel_attention_mask" in vision.inputs:
        yield _tiles_by_row
    yield _squares
    if "image_sizes" in vision.inputs:
        yield _padded_images


def _setting(config: Any, *keys: str, default: int = 1) -> int:
    """Look in the tower's config, and then in the wrapper's."""
    owners = (getattr(config, "vision_config", None), config)
    found = next((own for key in keys for owner in owners if (own := getattr(owner, key, None))), default)
    return int(found[0] if isinstance(found, list | tuple) else found)


def _flattened_patches(config: Any, sizes: Sequence[Size]) -> dict[str, Tensor]:
    """As in Qwen2-VL, all images' patches follow each other."""
    merge = _setting(config, "spatial_merge_size")
    grids = torch.tensor([[1, height * merge, width * merge] for height, width in sizes])
    values = _CHANNELS * _setting(config, "temporal_patch_size") * _setting(config, "patch_size") ** 2
    return {"pixel_values": torch.randn(int(grids.prod(1).sum()), values), "image_grid_thw": grids}


def _padded_patches(config: Any, sizes: Sequence[Size]) -> dict[str, Tensor]:
    """As in Gemma 4, each image has the same number of patches, and padding has the position -1."""
    pool = _setting(config, "pooling_kernel_size")
    positions = torch.full((len(sizes), 8 * pool**2, 2), -1)
    for own, (height, width) in zip(positions, sizes, strict=True):
        grid = torch.cartesian_prod(torch.arange(height * pool), torch.arange(width * pool)).flip(1)
        own[: len(grid)] = grid
    pixels = torch.rand(*positions.shape[:2], _CHANNELS * _setting(config, "patch_size") ** 2)
    return {"pixel_values": pixels * (positions[..., :1] >= 0), "image_position_ids": positions}


def _squares(config: Any, sizes: Sequence[Size]) -> dict[str, Tensor]:
    side = _setting(config, "image_size")
    return {"pixel_values": torch.randn(len(sizes), _CHANNELS, side, side)}


def _tiles_by_row(config: Any, sizes: Sequence[Size]) -> dict[str, Tensor]:
    """As in Idefics, the first dimension counts rows."""
    pixels = _squares(config, sizes)["pixel_values"][None]
    return {"pixel_values": pixels, "pixel_attention_mask": torch.ones_like(pixels[:, :, 0], dtype=torch.long)}


def _padded_images(config: Any, sizes: Sequence[Size]) -> dict[str, Tensor]:
    """As in Pixtral, images keep their proportions."""
    in_pixels = torch.tensor(sizes) * _setting(config, "patch_size") * _setting(config, "spatial_merge_size")
    return {"pixel_values": torch.randn(len(sizes), _CHANNELS, *in_pixels.amax(0).tolist()), "image_sizes": in_pixels}
