"""The images of a batch of prompts, from its prefill to its last decode step."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from plait.data.images.rows import LoadedImages, RowImages
from plait.data.packing import ImageRow
from plait.models.vision import get_vision, image_token_id, mrope_positions
from plait.parallel.images import SharedImages, on_host


@dataclass(frozen=True)
class PromptImages:
    """The images of one prompt. `number` is its index in the whole call."""

    number: int
    images: RowImages
    token_types: np.ndarray | None = None
    """One for each of the prompt's tokens, if the model takes them."""

    def loaded(self) -> "PromptImages":
        return replace(self, images=LoadedImages(self.images.load()))


class BatchImages:
    """Knows which images each row of a batch has, as rows branch and end. Only the first stage reads them."""

    def __init__(
        self, model: Any, prompts: list[list[int]], images: Sequence[PromptImages | None], is_first_stage: bool
    ) -> None:
        vision = get_vision(model)
        assert vision is not None
        self._vision, self._token = vision, image_token_id(model.config)
        self._width = max(map(len, prompts))
        # A prompt that is alone may run whole again, without a KV cache or when that has gone stale.
        if is_first_stage and len(images) == 1:
            images = [own and replace(own, images=SharedImages(own.images.load())) for own in images]
        self._images = list(images)
        self.offsets = np.zeros(len(prompts), dtype=np.int64)
        """How far each row's next position is from its length, since multimodal RoPE gives an image fewer positions."""
        for row, (prompt, own) in enumerate(zip(prompts, images, strict=True)):
            if own and is_first_stage and vision.has_mrope:
                positions = mrope_positions(model, vision, torch.tensor(prompt), on_host(own.images.load()))
                self.offsets[row] = int(positions.max()) + 1 - len(prompt)

    def reorder(self, sources: np.ndarray) -> None:
        self._images, self.offsets = [self._images[row] for row in sources], self.offsets[sources]

    def whole_rows(self, ids: np.ndarray, padding: np.ndarray) -> tuple[dict[str, np.ndarray], tuple[ImageRow, ...]]:
        """Return the model's inputs and the rows with images, for a pass that begins with the prompts."""
        # The model would look for an image to put in the place of an image token that it has generated.
        ids = np.where((ids == self._token) & (np.arange(ids.shape[1]) >= self._width), 0, ids)
        types, rows = np.zeros_like(ids), []
        for row, (own, start) in enumerate(zip(self._images, padding.tolist(), strict=True)):
            if own:
                count = int((ids[row, start:] == self._token).sum())
                rows.append(ImageRow(own.number, row * ids.shape[1] + start, ids[row, start:], own.images, count))
                types[row, start : self._width] = 0 if own.token_types is None else own.token_types
        return {"input_ids": ids} | ({self._vision.token_types: types} if self._vision.token_types else {}), (*rows,)
