"""Settings that the rest of the recipe would leave without effect. Whoever gave one meant another run."""

from collections.abc import Iterator
from pathlib import Path

from plait.errors import Refusal
from plait.training.recipe import OBJECTIVES, OptimizerSection, Recipe, idle_sections
from plait.training.values import names_code


def refuse_idle_settings(recipe: Recipe) -> None:
    """As a new run starts. A stored one goes on as it began."""
    for key, cause, remedy in (*_of_other_objectives(recipe), *_of_optimizer(recipe.optimizer), *_others(recipe)):
        raise Refusal(f"{key} would have no effect, since {cause}. {remedy}.")


def _of_other_objectives(recipe: Recipe) -> Iterator[tuple[str, str, str]]:
    """A run's own recipe has all sections at their defaults, but it also names its objective."""
    is_named = "objective" in recipe.train.model_fields_set
    for name in idle_sections(recipe.train.objective):
        section = getattr(recipe, name)
        if given := section.model_dump(exclude_unset=True, exclude_defaults=is_named):
            wanted = name if name in OBJECTIVES else "FILE.py:CLASS"
            cause = f"train.objective is {recipe.train.objective}"
            yield f"{name}.{next(iter(given))}", cause, f"Set train.objective={wanted}, or drop it with {name}=null"


def _of_optimizer(optimizer: OptimizerSection) -> Iterator[tuple[str, str, str]]:
    default = OptimizerSection()
    for key, choice, idle_with in (
        ("betas", "name", "sgd"),
        ("eps", "name", "sgd"),
        ("min_lr", "schedule", "constant"),
    ):
        if getattr(optimizer, choice) == idle_with and getattr(optimizer, key) != getattr(default, key):
            remedy = f"Drop it, or set optimizer.{choice}={getattr(default, choice)}"
            yield f"optimizer.{key}", f"optimizer.{choice} is {idle_with}", remedy


def _others(recipe: Recipe) -> Iterator[tuple[str, str, str]]:
    model, objective, held_out = recipe.model, recipe.train.objective, recipe.data.eval
    if model.revision and Path(model.name).is_dir():
        yield "model.revision", "model.name is a folder", "Set model.revision=null, or give the model's hub name"
    if model.lora and model.lora.dropout and objective in OBJECTIVES[1:]:
        yield "model.lora.dropout", f"{objective} trains with all dropout off", "Set model.lora.dropout=0"
    if isinstance(held_out, list) and len({1 if own.weight is None else own.weight for own in held_out} - {0}) > 1:
        yield "A weight in data.eval", "an evaluation takes each row once", "Drop the weights"
    for source in (*recipe.ppo.reward, *recipe.grpo.reward):
        if source.label and names_code(source.name):
            yield f"A label in {objective}.reward", f"{source.name} is a function", "Drop it: it is for a classifier"
