"""What is to be checked, and how a large layout is shrunk to the few ranks that a laptop can run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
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
        )


_TARGET_RANKS = 8
_MAX_RANKS = 16
"""3D tensor parallel alone takes 8 ranks, and should be checked together with the other axes all the same."""


def shrink_layout(layout: Layout) -> list[Layout]:
    """Return a small layout with every axis, or if none fits, one with the data axis and one with the pipeline."""
    if layout.ranks <= _TARGET_RANKS:
        return [layout]
    small = _smallest(layout)
    if small.ranks > _MAX_RANKS:
        small = replace(small, data=2, replicas=1)
    if small.ranks > _MAX_RANKS:
        return [replace(small, pipeline=1), replace(small, data=1)]
    # Tensor ranks come first, since heads divide differently for each number of them.
    axes = ["pipeline"] if tensor_mesh_shape(layout) else ["tensor", "pipeline"]
    if small.replicas == 1:
        axes.append("data")
    for axis in axes:
        size = getattr(small, axis)
        small = replace(small, **{axis: min(getattr(layout, axis), max(size, _TARGET_RANKS * size // small.ranks))})
    return [small]


def _smallest(layout: Layout) -> Layout:
    replicas, shards = min(2, layout.replicas), min(2, layout.data_ranks // layout.replicas)
    depth = min(2, layout.tensor_depth)
    tensor = {"1d": 2, "3d": 8}.get(layout.tensor_mode, 4 * depth)
    return replace(
        layout,
        data=replicas * shards,
        replicas=replicas,
        tensor=tensor if tensor <= layout.tensor else min(depth, layout.tensor),
        tensor_depth=depth,
        pipeline=min(2, layout.pipeline),
    )
