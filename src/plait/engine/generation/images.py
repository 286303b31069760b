"""The images among the arguments of `generate`, and which prompt each belongs to."""

from collections.abc import Mapping
from typing import Any

from plait.data.batch import Batch, InputLimits, other_modality
from plait.data.images.rows import IMAGE_INPUTS
from plait.errors import Refusal
from plait.models.vision import TOKEN_TYPES
from plait.parallel.prompt_images import PromptImages

ImagesByPrompt = Mapping[int, PromptImages]


def take_model_inputs(options: Mapping[str, Any], limits: InputLimits) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return what a processor has made, which `Batch` takes or refuses, and the settings of generation."""
    known = {IMAGE_INPUTS, "pixel_values", *TOKEN_TYPES, *(limits.images.inputs if limits.images else ())}
    known.update(filter(other_modality, limits.unsupported))
    inputs = {key: own for key, own in options.items() if key in known}
    return inputs, {key: own for key, own in options.items() if key not in inputs}


def refuse_token_types_of_text(batch: Batch) -> None:
    for key in (key for key in TOKEN_TYPES if key in batch.per_token):
        if any(batch.per_token[key][row.index, row.columns].any() for row in batch.rows if not row.images):
            raise Refusal(f"generate doesn't give {key} to the model for a prompt without images. Leave them out.")


def images_of_prompts(batch: Batch, first: int) -> ImagesByPrompt:
    """Return the images by the prompts' numbers, which count from `first`."""
    keys = batch.limits.images
    types = batch.per_token.get(keys.token_types) if keys and keys.token_types else None
    found = [
        PromptImages(first + row.index, row.images, None if types is None else types[row.index, row.columns])
        for row in batch.rows
        if row.images
    ]
    return {own.number: own for own in found}
