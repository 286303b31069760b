"""Taking a processor's output for a whole batch apart, by the image tokens that each sequence has.

An input has an *entry* for each image, for each tile, or for each row that was given. Where there are grids, the
pixels have one for each patch instead. A rule is used only for forms of output in which it can't be mistaken.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from torch import Tensor

ImageInputs = Mapping[str, Tensor]
"""What a processor makes of images, such as `pixel_values`, without the tokens."""

_PIXELS = "pixel_values"
_GRIDS = ("image_grid_thw", "image_grid_hw")
_GROUPS = "batch_num_images"
"""How many images each row was given. It is all ones if they came in a flat list."""


def split_by_row(together: ImageInputs, is_image: Sequence[np.ndarray]) -> list[ImageInputs | None] | None:
    """Return each sequence's inputs, or `None` if they don't fit the tokens that `is_image` marks."""
    inputs = {key: own for key, own in together.items() if key != _GROUPS}
    groups = _numbers(together[_GROUPS]) if _GROUPS in together else None
    patches = next((_numbers(inputs[key]).prod(-1) for key in _GRIDS if key in inputs), None)
    count = len(inputs[_PIXELS] if patches is None else patches)
    patch_ends = np.cumsum([0, *(np.ones(count, int) if patches is None else patches)])
    if any(len(own) not in (count, patch_ends[-1]) for own in inputs.values()):
        return None
    areas = _areas(inputs, count) if patches is None else patches
    used = np.arange(count) if areas is None else np.flatnonzero(areas)
    ends = next(_ways_to_end(len(used), None if areas is None else areas[used], groups, is_image), None)
    if ends is None:
        return None

    def between(start: int, stop: int) -> ImageInputs:
        start, stop = used[start], used[stop - 1] + 1
        by_patch = slice(patch_ends[start], patch_ends[stop])
        found = {key: own[start:stop] if len(own) == count else own[by_patch] for key, own in inputs.items()}
        if groups is not None:
            firsts = groups.cumsum() - groups
            found[_GROUPS] = together[_GROUPS][np.flatnonzero((groups > 0) & (start <= firsts) & (firsts < stop))]
        return found

    return [between(start, stop) if stop > start else None for start, stop in zip([0, *ends], ends, strict=False)]


def _areas(inputs: ImageInputs, count: int) -> np.ndarray | None:
    """Return numbers to which the entries' tokens are in proportion, if there are any."""
    pixels = inputs[_PIXELS]
    if pixels.ndim == 5 and "image_sizes" in inputs:  # an image gets the tiles that suit its shape, whatever its area
        return None
    if pixels.ndim == 5 and "pixel_attention_mask" in inputs:  # an entry is a row, padded with tiles of zeros
        return _numbers(pixels.flatten(2).any(-1).sum(-1))
    if "image_position_ids" in inputs:
        return _numbers((inputs["image_position_ids"] >= 0).all(-1).sum(-1))
    sides = next((inputs[key] for key in ("spatial_shapes", "image_sizes") if key in inputs), None)
    return np.ones(count, int) if sides is None else _numbers(sides).prod(-1)


def _ways_to_end(
    count: int, areas: np.ndarray | None, groups: np.ndarray | None, is_image: Sequence[np.ndarray]
) -> Iterator[list[int]]:
    """Yield how many entries come up to each sequence's end, by each rule that fits, the surest first."""
    runs = np.cumsum([np.count_nonzero(np.diff(own.astype(int), prepend=0) == 1) for own in is_image])
    sequences = np.cumsum([own.any() for own in is_image])
    if sequences[-1] == count:
        yield sequences.tolist()
    if groups is not None and np.count_nonzero(groups) == sequences[-1] and groups.sum() == count:
        yield np.cumsum([0, *groups[groups > 0]])[sequences].tolist()
    if runs[-1] == count:
        yield runs.tolist()
    if areas is not None and count:
        tokens = np.cumsum([own.sum() for own in is_image])
        ends, wanted = np.cumsum([0, *areas]) * tokens[-1], tokens * areas.sum()
        if np.isin(wanted, ends).all() and not (ends % areas.sum()).any():
            yield np.searchsorted(ends, wanted).tolist()


def _numbers(values: Tensor) -> np.ndarray:
    return values.long().cpu().numpy()
