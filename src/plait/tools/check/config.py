"""What is to be checked, and how a large layout is shrunk to the few ranks that a laptop can run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import gcd
from typing import Any, Self

from plait.config.layout import Layout, tensor_mesh_shape
from plait.config.recipe import OptimizerSection, Recipe


@dataclass(frozen=True)
class CheckConfig:
    model: Any | None
    """A model on the meta device, or `None` for the recipe's."""
    layout: Layout = field(default_factory=Layout)
    plan: Callable[[Any], object] | str | None = None
    """A function, or `file.py:function`."""
    lora: Mapping[str, Any] | None = None
    freeze: str | Sequence[str] = ()
    optimizer: OptimizerSection = field(default_factory=OptimizerSection)
    precision: str | None = None
    device: str | None = None
    """This and the precision are those of the real run. Unless `is_on_device`, they only bear on what is chosen."""
    keeps_replacements: bool = False
    objective: str = "sft"
    is_on_device: bool = False
    recipe: Recipe | None = None
    """It gives the model, the tokenizer and the workload. The fields above win over its own."""
    moe_router_bias_update_rate: float = 0.0
    quantize: str | None = None
    train_vision: bool = False
    images: bool | None = None
    """`None` leaves it to the recipe's rows."""

    @classmethod
    def of(cls, recipe: Recipe, keeps_replacements: bool = False, is_on_device: bool = False) -> Self:
        model, train = recipe.model, recipe.train
        return cls(
            None,
            recipe.layout.as_layout(),
            model.plan,
            model.lora.model_dump() if model.lora else None,
            model.freeze,
            recipe.optimizer,
            train.precision,
            train.device,
            keeps_replacements,
            train.objective,
            is_on_device,
            recipe,
            model.moe_router_bias_update_rate,
            model.quantize,
            model.train_vision,
        )


def with_short_tiles(layout: Layout, tokens: int) -> Layout:
    """If the layout has tiles, make them short enough to cut a rank's shard of a micro-batch of so many tokens."""
    shards = layout.context * (layout.tensor if layout.sequence_parallel or tensor_mesh_shape(layout) else 1)
    return replace(
        layout, tile_tokens=layout.tile_tokens and min(layout.tile_tokens, max(1, 3 * tokens // 4 // shards))
    )


_TARGET_RANKS = 8
_MAX_RANKS = 16
"""3D tensor parallel alone takes 8 ranks, and should be checked together with the other axes all the same."""


def shrink_layout(layout: Layout) -> list[Layout]:
    """Return a small layout with every axis, or if none fits, a few that have every axis between them."""
    if layout.ranks <= _TARGET_RANKS:
        return [layout]
    small = _smallest(layout)
    if small.ranks > _MAX_RANKS:
        small = replace(small, data=min(small.data_ranks, 2 * _data_for_experts(small)), replicas=1)
    if small.ranks > _MAX_RANKS and layout.context > 1:
        with_context = replace(small, data=1, context=2, expert=1)
        with_context = with_context if with_context.ranks <= _MAX_RANKS else replace(with_context, pipeline=1)
        return [with_context, *shrink_layout(replace(layout, data=layout.data_ranks * layout.context, context=1))]
    return _divided(small) if small.ranks > _MAX_RANKS else [_grown(small, layout)]


def _smallest(layout: Layout) -> Layout:
    replicas, expert, shards = min(2, layout.replicas), min(2, layout.expert), min(2, _expert_shards(layout))
    context = min(2, layout.context)
    if context == expert == 2 and gcd(layout.context, layout.expert) == 1:  # they have no ranks in common
        context, expert = (3, 2) if layout.context > 2 else (2, 3)
    depth = min(2, layout.tensor_depth)
    tensor = {"1d": 2, "3d": 8}.get(layout.tensor_mode, 4 * depth)
    return replace(
        layout,
        data=replicas * shards * expert // gcd(expert, context),
        replicas=replicas,
        context=context,
        expert=expert,
        tensor=tensor if tensor <= layout.tensor else min(depth, layout.tensor),
        tensor_depth=depth,
        pipeline=min(2, layout.pipeline),
    )


def _data_for_experts(layout: Layout) -> int:
    """Return how many data ranks hold different experts. Context ranks give the other expert ranks."""
    return layout.expert // gcd(layout.expert, layout.context)


def _expert_shards(layout: Layout) -> int:
    """Return how many data ranks of one replica have the same experts."""
    return layout.data_ranks // layout.replicas // _data_for_experts(layout)


def _grown(small: Layout, layout: Layout) -> Layout:
    """Give spare ranks to the tensor and context axes first, since heads divide differently for each number."""

    def larger(size: int, most: int) -> int:
        return min(most, max(size, _TARGET_RANKS * size // small.ranks))

    if not tensor_mesh_shape(layout):
        small = replace(small, tensor=larger(small.tensor, layout.tensor))
    if small.expert == 1:
        small = replace(small, context=larger(small.context, layout.context))
    small = replace(small, pipeline=larger(small.pipeline, layout.pipeline))
    expert = larger(small.expert, layout.expert)
    for_experts = expert // gcd(expert, small.context)
    small = replace(small, data=small.data_ranks // _data_for_experts(small) * for_experts, expert=expert)
    if small.replicas == 1:
        shards = larger(_expert_shards(small), layout.data_ranks // _data_for_experts(layout))
        small = replace(small, data=for_experts * shards)
    return small


def _divided(small: Layout) -> list[Layout]:
    """Return a layout with the data axes and one with the pipeline. Only a mesh of tensor ranks needs that."""
    with_data, with_experts = replace(small, pipeline=1), replace(small, data=small.expert)
    layouts = [with_data]
    if with_data.ranks > _MAX_RANKS:
        layouts = [replace(with_experts, pipeline=1), replace(small, tensor=1, tensor_mode="1d", tensor_depth=1)]
    if small.pipeline > 1:
        layouts.append(with_experts if with_experts.ranks <= _MAX_RANKS else replace(small, data=1, expert=1))
    return layouts
