"""From a recipe to the ranks that run it."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from plait.errors import Refusal
from plait.training import run_folder
from plait.training.observer import Observer
from plait.training.recipe import Recipe
from plait.training.settings import read_recipe

T = TypeVar("T")


def train(recipe: str | os.PathLike[str] | Mapping[str, Any]) -> Path:
    """`plait train`, on a recipe's file or on its settings as a dict. Returns the run's folder."""
    return start_training(read_recipe(recipe if isinstance(recipe, Mapping) else Path(recipe)), Observer())


def start_training(recipe: Recipe, observer: Observer) -> Path:
    _check_file(recipe, "train")
    if recipe.data.eval or recipe.train.eval_every:
        _check_file(recipe, "eval")
    run_folder.check_free(recipe)
    return _on_ranks(_fit, recipe, observer)


def start_evaluation(recipe: Recipe, observer: Observer) -> dict[str, float]:
    _check_file(recipe, "eval")
    return _on_ranks(_assess, recipe, observer)


def _check_file(recipe: Recipe, part: str) -> None:
    if (name := getattr(recipe.data, part)) is None:
        raise Refusal(f"data.{part} is required. Set it to a JSONL file, such as data.{part}={part}.jsonl.")
    if not Path(name).is_file():
        problem = "is not a regular file" if Path(name).exists() else "doesn't exist"
        raise Refusal(f"data.{part}={name} {problem}. Set it to a JSONL file.")


def _on_ranks(function: Callable[[Recipe, Observer], T], recipe: Recipe, observer: Observer) -> T:
    # torch loads only now, so that all refusals above come at once.
    import torch

    from plait.distributed import job
    from plait.distributed.launch import launch

    layout, device = recipe.layout.as_layout(), recipe.train.device
    running = job.running_ranks()
    gpus = 0 if device == "cpu" else torch.cuda.device_count()
    ranks = layout.on(running or (layout.ranks if layout.data else max(gpus, layout.ranks))).ranks
    if running or ranks == 1:
        return function(recipe, observer)
    return launch(function, ranks, recipe, observer, device=device)


# A parent that only starts ranks never imports the loop, nor spends the seconds and memory that transformers takes.


def _fit(recipe: Recipe, observer: Observer) -> Path:
    from plait.training.loop import fit

    return fit(recipe, observer)


def _assess(recipe: Recipe, observer: Observer) -> dict[str, float]:
    from plait.training.loop import assess

    return assess(recipe, observer)
