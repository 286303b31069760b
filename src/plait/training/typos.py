"""Typing mistakes that a recipe's schema lets through, and that a command would find only after loading torch."""

from pathlib import Path

from plait.config.recipe import Recipe
from plait.config.user_code import find_file
from plait.config.values import is_code_reference
from plait.errors import Refusal, is_misspelt
from plait.models.hub import refuse_missing_folder
from plait.training.run.folder import RunFolder

_NUMBERS = ("max_new_tokens", "min_new_tokens", "max_length", "min_length", "num_beams", "num_return_sequences")
_NUMBERS_TO_SAMPLE = ("temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty")
_COMMON_OPTIONS = (*_NUMBERS, *_NUMBERS_TO_SAMPLE, "do_sample", "stop_strings")
"""Only transformers knows all options of `generate`, so any other is checked once that is loaded."""
_SHORT = len("top_k")
"""Real options as short as this differ in one letter."""


def refuse_typos(recipe: Recipe, runs_all_code: bool) -> None:
    """A run that has begun is left alone: it goes on as it was stored, and may have only its upload left."""
    if recipe.output.dir and RunFolder(Path(recipe.output.dir)).holds_a_run():
        return
    for key, value in recipe.generate.model_dump().items():
        _check_option(key, value)
    refuse_missing_folder(recipe.model.name)
    if runs_all_code:
        for key, reference, kind in (
            ("model.plan", recipe.model.plan, "function"),
            ("data.transform", recipe.data.transform, "function"),
            ("optimizer.name", recipe.optimizer.name, "function"),
            ("train.objective", recipe.train.objective, "class"),
            *((f"{recipe.train.objective}.reward", each.name, "function") for each in recipe.rewards),
        ):
            if reference and is_code_reference(reference):
                find_file(key, reference, kind)


def _check_option(key: str, value: object) -> None:
    if key in (*_NUMBERS, *_NUMBERS_TO_SAMPLE) and not isinstance(value, int | float | None):
        raise Refusal(f"generate.{key} takes a number.")
    for known in () if key in _COMMON_OPTIONS else _COMMON_OPTIONS:
        if key == known.replace("_", "") or (len(known) > _SHORT and is_misspelt(key, known)):
            raise Refusal(f"generate.{key} is not an option of generate. Did you mean generate.{known}?")
