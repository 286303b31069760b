"""Reading one batch ahead, so that its pictures load while the batch before it runs."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import Any

from plait.data.images.rows import IMAGE_INPUTS
from plait.engine.engine import prefetch_images
from plait.errors import Refusal
from plait.training.objectives.base import Objective


def look_ahead(
    objective: Objective, batches: Iterable[dict[str, Any]], unused: Collection[int] = ()
) -> Iterator[dict[str, Any]]:
    """Yields `batches` as they are, and reads ahead from the first one with images on.

    Those whose indices are `unused` will be skipped, so their pictures don't load.
    """
    waiting: list[dict[str, Any]] = []
    for index, batch in enumerate(batches):
        has_images = IMAGE_INPUTS in batch and objective.reads != "prompts"  # generation shares prompts out itself
        if has_images and index not in unused:
            with suppress(Refusal):  # the batch's own step raises it, on all ranks
                prefetch_images(objective.engine, batch, has_function=objective.loss is not None)
        waiting.append(batch)
        if waiting[1:] or not has_images:
            yield waiting.pop(0)
    yield from waiting
