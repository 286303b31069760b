"""Settings that the rest of the recipe would leave without effect. Whoever gave one meant another run."""

from collections.abc import Iterator

from plait.errors import Refusal
from plait.training.recipe import OBJECTIVES, Recipe, idle_sections
from plait.training.values import is_code_reference


def refuse_idle_settings(recipe: Recipe) -> None:
    """As a new run starts. A stored one goes on as it began."""
    for key, cause, remedy in (*_of_other_objectives(recipe), *_others(recipe)):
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


def _others(recipe: Recipe) -> Iterator[tuple[str, str, str]]:
    objective, held_out = recipe.train.objective, recipe.data.eval
    if isinstance(held_out, list) and len({1 if own.weight is None else own.weight for own in held_out} - {0}) > 1:
        yield "A weight in data.eval", "an evaluation takes each row once", "Drop the weights"
    for source in (*recipe.ppo.reward, *recipe.grpo.reward):
        if source.label and is_code_reference(source.name):
            yield f"A label in {objective}.reward", f"{source.name} is a function", "Drop it: it is for a classifier"
