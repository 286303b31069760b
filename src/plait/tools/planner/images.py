"""The images that `plait plan` takes the rows to have, and what it says of the vision tower."""

import inspect
from collections.abc import Iterator
from typing import NamedTuple

from plait.config.layout import Layout
from plait.errors import Refusal
from plait.models.structure import dropped_modules
from plait.models.vision import get_vision
from plait.resolve.memory.stats import ModelStats
from plait.tools.planner.forecast import format_count
from plait.tools.planner.model import ProbedModel
from plait.tools.planner.request import PlanRequest
from plait.training.inputs import Inputs

_DEFAULT_IMAGE_TOKENS = 1024


def assumed_image_tokens(request: PlanRequest, inputs: Inputs) -> int:
    """Return the image tokens of each row if the request speaks of images that no row has shown, and otherwise 0."""
    recipe, given, room = request.recipe, request.image_tokens, inputs.lengths.block_size
    if given and inputs.has_images:
        raise Refusal("--image-tokens stands in for data, but data.train has images. Drop it, or set data.train=null.")
    if given and given >= room:
        raise Refusal(f"--image-tokens {given} leaves no text in a row of {room:,} tokens. Raise data.max_length.")
    is_known = inputs.has_images or (inputs.samples and all(sample.is_whole for sample in inputs.samples))
    is_meant = recipe.model.train_vision or recipe.data.image_processor
    return given or (min(_DEFAULT_IMAGE_TOKENS, room // 2) if is_meant and not is_known else 0)


class TowerSummary(NamedTuple):
    """The tower and its projector together."""

    parameters: int
    trained_parameters: int
    """With their adapters."""
    mean_image_tokens: float
    max_image_tokens: int
    """Both are of a row."""
    flops_per_image_token: float
    """In forward, and in backward as far as that goes."""
    cost_in_text_tokens: float
    """What an image token costs them, in units of the blocks' work on a token, on one rank."""


def summarize_tower(stats: ModelStats) -> TowerSummary | None:
    tower, rows, vision = stats.tower, stats.workload.rows, get_vision(stats.model)
    if not (tower and rows and vision):
        return None
    own, work = stats.by_pipeline_rank(Layout())[0], tower.work
    return TowerSummary(
        sum(each.numel() for name, each in stats.model.named_parameters() if vision.contains(name)),
        round(own.vision.trained if own.vision else 0),
        rows.images.mean,
        rows.images.most,
        2 * (work.products + work.attention + work.backward_products + work.backward_attention),
        stats.image_token_cost(Layout()) / max(1, own.blocks.matmul_weights),
    )


def describe_images(probed: ProbedModel, is_assumed: bool) -> Iterator[str]:
    if not (tower := summarize_tower(probed.stats)):
        takes_pixels = "pixel_values" in inspect.signature(probed.model.forward).parameters
        if takes_pixels and dropped_modules(probed.model) and not probed.lengths:
            yield "Images: none, so the vision tower is left out. --image-tokens N counts it."
        return
    if is_assumed:
        yield f"Images: each row is taken to have {tower.max_image_tokens:,} image tokens (--image-tokens)."
    else:
        yield f"Images: {tower.mean_image_tokens:,.0f} tokens of a row on average, {tower.max_image_tokens:,} at most."
    trained = f"{format_count(tower.trained_parameters)} train" if tower.trained_parameters else "all are frozen"
    yield (
        f"Vision tower: {format_count(tower.parameters)} of the parameters with its projector, on the first stage; "
        f"{trained}. An image token costs it as much as {tower.cost_in_text_tokens:,.1f} tokens cost the blocks."
    )


def tower_warnings(stats: ModelStats) -> Iterator[str]:
    if stats.tower and stats.tower.failure:
        yield (
            "Not counted: the vision tower's activations, and its work on more than one patch for each image token. "
            f"It doesn't run without weights ({stats.tower.failure})."
        )
