"""Which of a batch's image inputs belong to which row.

A batch has them as a processor returns them, for all rows together, or under `image_inputs` with an entry for each row.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from plait.data.images.split import ImageInputs, split_by_row
from plait.errors import Refusal
from plait.models.vision import get_vision, image_token_id

IMAGE_INPUTS = "image_inputs"


class RowImages(ABC):
    """The images of one row. Only the ranks that run the tower on this row load them."""

    @abstractmethod
    def load(self) -> ImageInputs:
        """Return what the processor gives for this row alone, such as `pixel_values`, without the tokens."""

    @abstractmethod
    def identity(self) -> Any:
        """Return plain data or tensors by which ranks compare their batches."""

    def prefetch(self) -> None:  # noqa: B027
        """Note that `load` will be called soon, in the order of these calls. It may be noted more than once."""


@dataclass(eq=False)
class LoadedImages(RowImages):
    inputs: ImageInputs

    def load(self) -> ImageInputs:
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
    if sum(map(np.any, is_image)) == 1:
        return [LoadedImages(together) if own.any() else None for own in is_image]
    if (by_row := split_by_row(together, is_image)) is None:
        raise Refusal(
            "The batch's images don't fit its rows' image tokens, or nothing tells which row each belongs to. Pass the "
            "processor's output as it is, and cut no image's tokens off. Or process each row alone, and pass the "
            f"results as a list under `{IMAGE_INPUTS}`."
        )
    return [LoadedImages(own) if own else None for own in by_row]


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
