"""Which of a batch's image inputs belong to which row.

A batch has them as a processor returns them, for all rows together, or under `image_inputs` with an entry for each row.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from plait.errors import Refusal
from plait.models.vision import get_vision, image_token_id

IMAGE_INPUTS = "image_inputs"

_BY_ROW = f"Or process each row alone, and pass the results as a list under `{IMAGE_INPUTS}`."


class RowImages(ABC):
    """The images of one row. Only the ranks that run the tower on this row load them."""

    @abstractmethod
    def load(self) -> Mapping[str, Tensor]:
        """Return what the processor gives for this row alone, such as `pixel_values`, without the tokens."""

    @abstractmethod
    def identity(self) -> Any:
        """Return plain data or tensors by which ranks compare their batches."""

    def prefetch(self) -> None:  # noqa: B027
        """Note that `load` will be called soon, in the order of these calls. It may be noted more than once."""


@dataclass(frozen=True, eq=False)
class LoadedImages(RowImages):
    inputs: Mapping[str, Tensor]

    def load(self) -> Mapping[str, Tensor]:
        return self.inputs

    def identity(self) -> Any:
        return dict(self.inputs)


@dataclass(frozen=True)
class ImageKeys:
    """The names under which a model takes images."""

    token_id: int
    inputs: tuple[str, ...]
    token_types: str | None = None
    has_mrope: bool = False


def image_keys(model: Any) -> ImageKeys | None:
    if not (vision := get_vision(model)):
        return None
    token = image_token_id(model.config)
    assert token is not None
    return ImageKeys(token, vision.inputs, vision.token_types, vision.has_mrope)


def images_by_row(
    given: Mapping[str, Any], keys: ImageKeys, size: int, indices: Sequence[int], is_image: Sequence[np.ndarray]
) -> list[RowImages | None]:
    """Return the images of each sequence. `indices` are their rows, and `is_image` marks their image tokens."""
    together = {key: torch.as_tensor(given[key]) for key in keys.inputs if key in given}
    if IMAGE_INPUTS in given and together:
        raise Refusal(f"The batch has both `{IMAGE_INPUTS}` and `{next(iter(together))}`. Keep one of them.")
    if IMAGE_INPUTS in given:
        return _of_whole_rows(_listed(given[IMAGE_INPUTS], keys, size), indices, is_image)
    if keys.inputs[0] not in together:
        raise Refusal(
            f"The batch has `{next(iter(together))}` without `{keys.inputs[0]}`. Pass all of the processor's output."
        )
    if not any(map(np.any, is_image)):
        raise Refusal(
            f"The batch has `{keys.inputs[0]}` but no image token ({keys.token_id}). Give the processor texts that "
            "have a placeholder for each image, as its chat template writes them."
        )
    pixels = together[keys.inputs[0]]
    if pixels.ndim == 5 and "image_sizes" not in together and all(len(own) == size for own in together.values()):
        used = {index for index, own in zip(indices, is_image, strict=True) if own.any()}
        rows = [{key: own[index : index + 1] for key, own in together.items()} for index in range(size)]
        return _of_whole_rows([LoadedImages(rows[i]) if i in used else None for i in range(size)], indices, is_image)
    return _split(together, pixels, is_image)


def _listed(entries: Any, keys: ImageKeys, size: int) -> list[RowImages | None]:
    if not isinstance(entries, Sequence) or len(entries) != size:
        raise Refusal(f"The batch's `{IMAGE_INPUTS}` must be a list with an entry for each of its {size} rows.")

    def of_row(index: int, entry: Any) -> RowImages | None:
        if entry is None or isinstance(entry, RowImages):
            return entry
        if not isinstance(entry, Mapping):
            raise Refusal(f"Entry {index} of `{IMAGE_INPUTS}` must be the processor's output for that row, or None.")
        inputs = {key: torch.as_tensor(entry[key]) for key in keys.inputs if entry.get(key) is not None}
        return LoadedImages(inputs) if inputs else None

    return [of_row(index, entry) for index, entry in enumerate(entries)]


def _of_whole_rows(
    rows: list[RowImages | None], indices: Sequence[int], is_image: Sequence[np.ndarray]
) -> list[RowImages | None]:
    with_tokens = [index for index, own in zip(indices, is_image, strict=True) if own.any()]
    if len(set(with_tokens)) < len(with_tokens):
        raise Refusal("The batch has several sequences with images packed into one row. Give each a row of its own.")
    if odd := sorted(set(with_tokens) ^ {index for index, row in enumerate(rows) if row is not None}):
        has = "image tokens but no image" if rows[odd[0]] is None else "an image but no image token"
        raise Refusal(f"Row {odd[0]} of the batch has {has}. Take each row's tokens from the processor, and cut none.")
    return [rows[index] if own.any() else None for index, own in zip(indices, is_image, strict=True)]


def _split(together: dict[str, Tensor], pixels: Tensor, is_image: Sequence[np.ndarray]) -> list[RowImages | None]:
    """Each input has an entry for each image, or for each patch if there are grids."""
    if sum(map(np.any, is_image)) == 1:
        return [LoadedImages(together) if own.any() else None for own in is_image]
    grids = together.get("image_grid_thw")
    count = len(pixels if grids is None else grids)
    patches = np.ones(count, int) if grids is None else grids.prod(-1).cpu().numpy()
    ends = next(_ways_to_end(together, count, is_image), None)
    if ends is None or any(len(own) not in (count, patches.sum()) for own in together.values()):
        raise Refusal(
            f"The batch's {count} images don't fit its rows' image tokens. Pass the processor's output as it is, and "
            f"cut no image's tokens off. {_BY_ROW}"
        )
    patch_ends = np.cumsum([0, *patches])

    def between(start: int, stop: int) -> RowImages:
        by_patch = slice(patch_ends[start], patch_ends[stop])
        return LoadedImages(
            {key: own[start:stop] if len(own) == count else own[by_patch] for key, own in together.items()}
        )

    return [between(start, stop) if stop > start else None for start, stop in zip([0, *ends], ends, strict=False)]


def _ways_to_end(together: dict[str, Tensor], count: int, is_image: Sequence[np.ndarray]) -> Iterator[list[int]]:
    """Yield how many images come up to each sequence's end, by each rule that fits all sequences."""
    tokens, areas = np.cumsum([own.sum() for own in is_image]), _areas(together)
    if areas is not None:
        yield from _in_proportion(areas, tokens)
    runs = np.cumsum([np.count_nonzero(np.diff(own.astype(int), prepend=0) == 1) for own in is_image])
    if runs[-1] == count:
        yield runs.tolist()
    if areas is None:
        yield from _in_proportion(np.ones(count, int), tokens)


def _areas(together: dict[str, Tensor]) -> np.ndarray | None:
    for key in ("image_grid_thw", "image_sizes", "spatial_shapes"):
        if key in together and together[key].ndim == 2:
            return together[key].long().prod(-1).cpu().numpy()
    if "image_position_ids" in together:
        return (together["image_position_ids"] >= 0).all(-1).sum(-1).cpu().numpy()
    return None


def _in_proportion(areas: np.ndarray, token_ends: np.ndarray) -> Iterator[list[int]]:
    ends, wanted = np.cumsum([0, *areas]) * token_ends[-1], token_ends * areas.sum()
    if np.isin(wanted, ends).all() and not (ends % areas.sum()).any():
        yield np.searchsorted(ends, wanted).tolist()
