"""Made-up images for a tiny model, as its processor would deliver them.

Processors follow a few conventions, which the forward's arguments and the tower's config hint at. The first under
which the tower runs is taken.
"""

import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor
from transformers.image_processing_utils import select_best_resolution

from plait.errors import first_line
from plait.models.tiny.config import IMAGE_END_KEYS, IMAGE_START_KEYS
from plait.models.tiny.model import CannotShrink, random_tokens
from plait.models.vision import Chunks, Vision, by_token, image_token_id, map_features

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
        # Some models number an image's tokens only if they get a mask, as they do from a processor.
        mask = {"attention_mask": torch.ones_like(self.ids)[None]} if self.images else {}
        return {"input_ids": self.ids[None]} | mask | _cast(self.images, dtype) | self.token_types


def example_row(tiny: Any, vision: Vision, sizes: Sequence[Size], text: int = 2) -> ExampleRow:
    """Draw a row with `text` tokens before, between and after its images, or raise `CannotShrink`."""
    token, failures = image_token_id(tiny.config), []
    assert token is not None
    named = inspect.signature(tiny.get_submodule(vision.encoder).get_image_features).parameters
    # A wrapper that fits any tower takes `image_sizes` for those that read them.
    read = [key for key in vision.inputs if key in named and (key, named[key].default) != ("image_sizes", None)]
    for convention in _conventions(tiny, vision):
        try:
            images = {key: own for key, own in convention(tiny.config, sizes).items() if key in vision.inputs}
            if unknown := [key for key in read if key not in images]:
                failures.append(f"plait can't make up its `{unknown[0]}`, which it needs to prove the numbers")
                continue
            if len(counts := _count_tokens(tiny, vision, images)) != len(sizes):
                alone = ({key: convention(tiny.config, [size])[key] for key in images} for size in sizes)
                counts = [sum(_count_tokens(tiny, vision, own)) for own in alone]
        except Exception as error:  # the wrong convention fails in any number of ways
            failures.append(f"a tiny tower fails with {type(error).__name__}: {first_line(error).rstrip('.')}")
            continue
        start, end = (_token_named(tiny.config, keys) for keys in (IMAGE_START_KEYS, IMAGE_END_KEYS))
        marked = [torch.tensor(start + [token] * count + end) for count in counts]
        ids = torch.cat([part for own in marked for part in (random_tokens(tiny, [text]), own)])
        ids = torch.cat([ids, random_tokens(tiny, [text])])
        return ExampleRow(ids, images, {vision.token_types: (ids == token).long()[None]} if vision.token_types else {})
    raise CannotShrink(failures[0])


@torch.no_grad()
def image_features(tiny: Any, vision: Vision, images: dict[str, Tensor]) -> list[Chunks]:
    """Run the tower, and return its features for each depth at which the language model gets some."""
    images, levels = _cast(images, tiny.get_input_embeddings().weight.dtype), list[Chunks]()
    output = tiny.get_submodule(vision.encoder).get_image_features(**images, return_dict=True)

    def keep(of_one: Sequence[Chunks]) -> Chunks:
        levels.extend(of_one)
        return of_one[0]

    map_features(keep, [output])
    return levels


def _count_tokens(tiny: Any, vision: Vision, images: dict[str, Tensor]) -> list[int]:
    """Count those of each image, or of all together if the tower doesn't tell them apart."""
    chunks = image_features(tiny, vision, images)[0]
    return [len(by_token(chunk)) for chunk in ([chunks] if isinstance(chunks, Tensor) else chunks)]


def _cast(images: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    return {key: own.to(dtype) if own.is_floating_point() else own for key, own in images.items()}


def _token_named(config: Any, keys: str) -> list[int]:
    found = [own for key, own in vars(config).items() if re.fullmatch(keys, key) and own is not None][:1]
    return [own if isinstance(own, int) else own[0] for own in found]


def _conventions(tiny: Any, vision: Vision) -> Iterator[Convention]:
    config = tiny.config
    towers = [own for own in tiny.modules() if getattr(own, "config", None) is getattr(config, "vision_config", 0)]
    if {"image_grid_thw", "image_grid_hw"}.intersection(vision.inputs):
        yield from (partial(_flattened_patches, shape) for shape in _patch_shapes(config))
        yield _flattened_tokens
    elif "image_position_ids" in vision.inputs:
        yield partial(_padded_patches, _setting(config, "pooling_kernel_size"), _setting(config, "patch_size"))
        yield partial(_padded_patches, 1, _setting(config, "model_patch_size"))
    elif "spatial_shapes" in vision.inputs:
        yield _masked_patches
    elif "pixel_attention_mask" in vision.inputs:
        yield from (partial(_tiles_by_row, masks_pixels) for masks_pixels in (True, False))
    elif getattr(config, "image_grid_pinpoints", None):
        yield _tiles_by_image
    elif any("image_sizes" in inspect.signature(tower.forward).parameters for tower in towers):
        yield _padded_images
    else:
        yield from (_squares, _frames)


def _setting(config: Any, *keys: str, default: int = 1) -> int:
    """Look in the tower's config, and then in the wrapper's."""
    owners = (getattr(config, "vision_config", None), config)
    found = next((own for key in keys for owner in owners if (own := getattr(owner, key, None))), default)
    return int(found[0] if isinstance(found, list | tuple) else found)


def _merge(config: Any) -> int:
    """How many patches a side make a token."""
    return _setting(config, "spatial_merge_size", "merge_size", "merge_kernel_size", "downsample_factor", default=2)


def _patch_shapes(config: Any) -> list[tuple[int, ...]]:
    side, frames = _setting(config, "patch_size"), _setting(config, "temporal_patch_size", "patch_temporal")
    return [(_CHANNELS * frames * side**2,), (_CHANNELS, side, side)]


def _flattened_patches(shape: Sequence[int], config: Any, sizes: Sequence[Size]) -> dict[str, Tensor]:
    """As in Qwen2-VL, all images' patches follow each other."""
    merge = _merge(config)
    grids = [(1, height * merge, width * merge) for height, width in sizes]
    return {
        "pixel_values": torch.randn(sum(map(prod, grids)), *shape),
        "image_grid_thw": torch.tensor(grids),
        "image_grid_hw": torch.tensor([grid[1:] for grid in grids]),
        "image_merge_sizes": torch.tensor([merge] * len(sizes)),
    }


def _flattened_tokens(config: Any, sizes: Sequence[Size]) -> dict[str, Tensor]:
    """The same, but an entry has all the pixels of a token."""
    side, grids = _merge(config) * _setting(config, "patch_size"), torch.tensor([(1, *size) for size in sizes])
    return {"pixel_values": torch.randn(sum(map(prod, sizes)), side, side, _CHANNELS), "image_grid_thw": grids}


def _padded_patches(merge: int, side: int, config: Any, sizes: Sequence[Size]) -> dict[str, Tensor]:
    """As in Gemma 4, each image has the same number of patches, and padding has the position -1."""
    positions = torch.full((len(sizes), _most_tokens(sizes) * merge**2, 2), -1)
    for own, (height, width) in zip(positions, sizes, strict=True):
        grid = torch.cartesian_prod(torch.arange(height * merge), torch.arange(width * merge)).flip(1)
        own[: len(grid)] = grid
    pixels = torch.rand(*positions.shape[:2], _CHANNELS * side**2)
    return {"pixel_values": pixels * (positions[..., :1] >= 0), "image_position_ids": positions}


def _masked_patches(config: Any, sizes: Sequence[Size]) -> dict[str, Tensor]:
    """As in SigLIP 2, each image has the same number of patches, and a mask marks the padding."""
    shapes = torch.tensor(sizes) * (merge := _merge(config))
    mask = torch.arange(_most_tokens(sizes) * merge**2) < shapes.prod(1, keepdim=True)
    pixels = torch.randn(*mask.shape, _CHANNELS * _setting(config, "patch_size") ** 2) * mask[..., None]
    return {"pixel_values": pixels, "spatial_shapes": shapes, "pixel_attention_mask": mask.int()}


def _most_tokens(sizes: Sequence[Size]) -> int:
    return max(8, *map(prod, sizes))


def _squares(config: Any, sizes: Sequence[Size]) -> dict[str, Tensor]:
    """All images have the tower's own resolution, and a second tower gets them in another."""
    sides = {"pixel_values": _setting(config, "image_size")}
    if second := getattr(config, "high_res_vision_config", None):
        sides["high_res_pixel_values"] = second.image_size
    images = {key: torch.randn(len(sizes), _CHANNELS, side, side) for key, side in sides.items()}
    return images | {"pixel_mask": torch.ones_like(images["pixel_values"][:, 0], dtype=torch.bool)}


def _frames(config: Any, sizes: Sequence[Size]) -> dict[str, Tensor]:
    """Each token has an entry with the frames of its patch, and nothing says which of them make an image."""
    side, frames = _setting(config, "patch_size"), _setting(config, "temporal_patch_size")
    return {"pixel_values": torch.randn(sum(map(prod, sizes)), frames, side, side, _CHANNELS)}


def _tiles_by_row(masks_pixels: bool, config: Any, sizes: Sequence[Size]) -> dict[str, Tensor]:
    """As in Idefics, the first dimension counts rows. The mask has an entry for each pixel, or for each tile."""
    pixels = _squares(config, sizes)["pixel_values"][None]
    mask = torch.ones_like(pixels[:, :, 0], dtype=torch.long)
    return {"pixel_values": pixels, "pixel_attention_mask": mask if masks_pixels else mask[..., 0, 0].bool()}


def _tiles_by_image(config: Any, sizes: Sequence[Size]) -> dict[str, Tensor]:
    """As in LLaVA-NeXT, each image has an overview and the tiles of the grid that suits it best."""
    side, patch = _setting(config, "image_size"), _setting(config, "patch_size")
    in_pixels = [(height * patch, width * patch) for height, width in sizes]
    tiles = max(prod(select_best_resolution(own, config.image_grid_pinpoints)) // side**2 for own in in_pixels)
    return {
        "pixel_values": torch.randn(len(sizes), 1 + tiles, _CHANNELS, side, side),
        "image_sizes": torch.tensor(in_pixels),
        "batch_num_images": torch.tensor([len(sizes)]),
    }


def _padded_images(config: Any, sizes: Sequence[Size]) -> dict[str, Tensor]:
    """As in Pixtral, images keep their proportions."""
    token = _setting(config, "patch_size") * _setting(config, "spatial_merge_size")
    largest = [max(sides) * token for sides in zip(*sizes, strict=True)]
    return {"pixel_values": torch.randn(len(sizes), _CHANNELS, *largest), "image_sizes": torch.tensor(sizes) * token}
