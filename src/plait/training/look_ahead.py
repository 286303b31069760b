"""Reading one batch ahead, so that its pictures load, or a server samples for it, while the batch before it runs."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import chain, pairwise
from typing import Any

from plait.data.images.rows import IMAGE_INPUTS
from plait.engine.engine import prefetch_images
from plait.errors import Refusal
from plait.training.objectives.base import Objective
from plait.training.state import StepState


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


def with_next(batches: Iterable[dict[str, Any]], unused: Collection[int], state: StepState) -> Iterator[dict[str, Any]]:
    """Yields `batches` as they are, and notes each in `state`, with the one after it unless that will be skipped."""
    for index, (batch, following) in enumerate(pairwise(chain(batches, [None]))):
        assert batch is not None
        state.batch, state.next_batch = batch, None if index + 1 in unused else following
        yield batch
