"""Made-up pictures in a check's rows, and when a check goes without them."""

from collections.abc import Sequence
from itertools import chain, repeat
from statistics import median_high
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from plait.data.batch import NO_TARGET
from plait.data.images.rows import IMAGE_INPUTS
from plait.errors import Refusal
from plait.models.tiny.images import Size, example_row
from plait.models.vision import Vision, image_token_id

TokenBatch = dict[str, Any]
"""It has `input_ids`, `attention_mask` and `labels`, and with pictures also `image_inputs`."""

SEVERAL: Sequence[Size] = ((2, 3), (1, 2))
SQUARE: Sequence[Size] = ((2, 2),)
TALL: Sequence[Size] = ((3, 1),)


class TextOnly(Refusal):
    """The check can't be made with pictures, and nobody has asked for them."""


def with_pictures(batch: TokenBatch, model: Any, vision: Vision | None, sizes: Sequence[Sequence[Size]]) -> TokenBatch:
    """Put pictures of these sizes into the middle of the first rows. A row grows if they need more room."""
    if vision is None:
        return batch
    rows, images = [], []
    for number, (length, own) in enumerate(zip(row_lengths(batch), chain(sizes, repeat(())), strict=False)):
        row = torch.stack([batch[key][number, :length] for key in ("input_ids", "labels")], dim=1)
        example = example_row(model, vision, own) if own else None
        if example:
            middle = torch.stack(
                [example.ids, example.ids.masked_fill(_is_image(model, example.ids), NO_TARGET)], dim=1
            )
            start = max(0, length - len(middle)) // 2
            row = torch.cat([row[:start], middle, row[start + len(middle) :]])
            row[0, 1] = NO_TARGET
        rows.append(row)
        images.append(example and example.images)
    ids, labels = pad_sequence(rows, batch_first=True, padding_value=NO_TARGET).unbind(2)
    mask = (ids != NO_TARGET).long()
    return {"input_ids": ids * mask, "attention_mask": mask, "labels": labels.contiguous(), IMAGE_INPUTS: images}


def row_lengths(batch: TokenBatch) -> list[int]:
    lengths: list[int] = batch["attention_mask"].sum(1).tolist()
    return lengths


def row_images(batch: TokenBatch) -> list[dict[str, torch.Tensor] | None]:
    return batch.get(IMAGE_INPUTS) or [None] * len(batch["input_ids"])


def room_for_two(batch: TokenBatch, tokens: int) -> int:
    """Raise a micro-batch's `tokens` until rows with pictures share one, since only then can they be mixed up."""
    lengths = [length for length, own in zip(row_lengths(batch), row_images(batch), strict=True) if own]
    return max(tokens, 2 * median_high(lengths or [0]))


def stock_image_inputs(
    model: Any, vision: Vision | None, ids: torch.Tensor, images: dict[str, torch.Tensor] | None, dtype: torch.dtype
) -> dict[str, torch.Tensor]:
    """Return what the stock model takes beside the `ids` of one row, on their device."""
    if not (vision and images):
        return {}
    inputs = {key: own.to(ids.device, dtype if own.is_floating_point() else None) for key, own in images.items()}
    inputs["attention_mask"] = torch.ones_like(ids)  # without it, some models number an image's tokens as text
    return inputs | ({vision.token_types: _is_image(model, ids).long()} if vision.token_types else {})


def _is_image(model: Any, ids: torch.Tensor) -> torch.Tensor:
    return torch.as_tensor(ids == image_token_id(model.config))


def describe_pictures(vision: Vision, trained: Sequence[str]) -> str:
    """`trained` names the parameters that have gradients."""
    own = [name for name in trained if vision.contains(name)]
    parts = {"tower": any(map(vision.in_tower, own)), "projector": not all(map(vision.in_tower, own))}
    states = " and ".join(f"the {part} {'trains' if trains else 'is frozen'}" for part, trains in parts.items())
    return f"The batches have pictures, in rows with several, one and none. As in the run, {states}."
