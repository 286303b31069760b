"""A run's folder: its recipe, its metrics and its model."""

import json
import math
import os
from collections.abc import Mapping
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from plait.errors import Refusal
from plait.training.recipe import Recipe

RECIPE_FILE = "recipe.yaml"
METRICS_FILE = "metrics.jsonl"
MODEL_FOLDER = "model"


def check_free(recipe: Recipe) -> None:
    folder = Path(recipe.output.dir or "runs").absolute()
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise Refusal(
            f"output.dir={folder} can't be made: {existing} is not a folder that can be written to. Choose another."
        )
    if recipe.output.dir and existing == folder and any(folder.iterdir()):
        holds = "a run" if (folder / RECIPE_FILE).exists() else "other files"
        free = next(other for number in count(2) if not (other := Path(f"{folder}-{number}")).exists())
        raise Refusal(f"output.dir={folder} already holds {holds}. Choose a new folder, such as output.dir={free}.")


def create(recipe: Recipe) -> Path:
    """Make the folder, and store the recipe with the folder's name in it."""
    check_free(recipe)
    folder = Path(recipe.output.dir) if recipe.output.dir else _new_folder(Path(recipe.model.name).name)
    folder.mkdir(parents=True, exist_ok=True)
    settings = recipe.model_dump()
    settings["output"]["dir"] = str(folder)
    with (folder / RECIPE_FILE).open("x", encoding="utf-8") as file:
        yaml.safe_dump(settings, file, sort_keys=False, allow_unicode=True)
    return folder


def append_metrics(folder: Path, metrics: Mapping[str, Any]) -> None:
    """JSON has no infinity, so the norm of an fp16 step that overflowed is null."""
    finite = {
        key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in metrics.items()
    }
    with (folder / METRICS_FILE).open("a", encoding="utf-8") as file:
        file.write(json.dumps(finite) + "\n")


def _new_folder(model: str) -> Path:
    stem = f"{model}-{datetime.now():%Y%m%d-%H%M%S}"
    for number in count(1):
        folder = Path("runs", stem if number == 1 else f"{stem}-{number}").absolute()
        try:
            folder.mkdir(parents=True)
        except FileExistsError:
            continue
        break
    return folder
