"""What is to be checked, from a recipe or from arguments like those of an engine."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from plait.layout import Layout
from plait.training.recipe import OptimizerSection, Recipe


@dataclass(frozen=True)
class CheckConfig:
    model: Any
    """The fields of an `Origin`, or a model on the meta device."""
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
    """From which a check on the device takes the run's rows, tokenizer and patience."""

    @classmethod
    def of(cls, recipe: Recipe, keeps_replacements: bool = False, is_on_device: bool = False) -> Self:
        model, train = recipe.model, recipe.train
        return cls(
            model.model_dump(include={"name", "revision", "trust_remote_code", "config"}),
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
