"""Reads a recipe from a YAML file, a mapping or a run's folder, with `key=value` arguments on top."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from plait.config.key_aliases import detect_trainer
from plait.config.loading import (
    TOO_LARGE,
    check_size,
    check_yaml,
    load_yaml,
    parse_override,
    prefix_errors,
    read_text,
    set_nested,
)
from plait.config.optimizers import LISTED_OPTIONS, OPTIMIZERS
from plait.config.recipe import Recipe
from plait.config.validation import RecipeSchema
from plait.distributed import environment
from plait.errors import Refusal
from plait.limits import SETTINGS_BYTES
from plait.training.objectives.registry import built_in_objectives
from plait.training.run.folder import RunFolder

_DATA_SUFFIXES = {".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".arrow"}
KEYS_OF_CONFIGS = {"zero_optimization", "train_batch_size", "train_micro_batch_size_per_gpu", "distributed_type"}
"""The keys by which a config of DeepSpeed or Accelerate is recognised."""
_CANNOT_BE_READ = "The recipe can't be read"
_ROOM_FOR_CHOICES = 4096


def recipe_schema() -> RecipeSchema:
    """Returns the keys of a recipe, with a section for each built-in objective that has settings."""
    return RecipeSchema({name: objective.Settings for name, objective in built_in_objectives().items()})


def read_recipe(base: Mapping[str, Any] | Path | None, arguments: Sequence[str] = ()) -> Recipe:
    """Reads and validates a recipe. `arguments` override `base`, and later ones override earlier ones."""
    given = _read_file(base) if isinstance(base, Path) else base or {}
    with prefix_errors(_CANNOT_BE_READ):
        check_size(arguments)
    schema = recipe_schema()
    overrides = [parse_override(argument, schema.takes_text) for argument in arguments]
    settings: dict[str, Any] = {}
    with prefix_errors(_CANNOT_BE_READ):
        check_size(given)
        check_size([value for _, value in overrides])
        for key, value in given.items():
            set_nested(settings, str(key), value)
    if isinstance(base, Path) and base.is_dir():
        _reopen_choices(settings, RunFolder(base), {key for key, _ in overrides})
    with prefix_errors(_CANNOT_BE_READ):
        if any(key == "optimizer.name" for key, _ in overrides):
            _drop_default_options(settings.get("optimizer"))
        for key, value in overrides:
            set_nested(settings, key, value)
        check_size(settings)
    return schema.validate(settings)


def check_storable(recipe: Recipe) -> None:
    """Refuses a recipe that would be beyond the size limits once its run has written it out in full."""
    with prefix_errors("The recipe can't be stored with its run"):
        check_yaml(text := yaml.safe_dump(recipe.model_dump(), allow_unicode=True))
        if len(text.encode()) > SETTINGS_BYTES - _ROOM_FOR_CHOICES:
            raise Refusal(TOO_LARGE)


def _reopen_choices(settings: dict[str, Any], run: RunFolder, overridden: set[str]) -> None:
    """Removes from a run's stored settings those that held only for its last length, or for its last machines."""
    outdated = []
    if overridden & {"train.steps", "train.epochs"}:
        outdated += [("train", "steps"), ("optimizer", "reschedule")]
    if environment.is_under_torchrun() or environment.slurm_task():
        outdated.append(("layout", "data"))
    for section, name in outdated:
        (settings.get(section) or {}).pop(name, None)
    if isinstance(layout := settings.get("layout"), dict):
        # What plait chose is chosen again. A value that has been edited since then is the user's.
        chosen = run.read_choices().items()
        settings["layout"] = {key: value for key, value in layout.items() if (f"layout.{key}", value) not in chosen}


def _drop_default_options(optimizer: Any) -> None:
    """A stored recipe lists its optimizer's defaults. Another one has its own: SGD's momentum isn't Muon's."""
    if isinstance(optimizer, dict) and (spec := OPTIMIZERS.get(str(optimizer.get("name", "adamw")))):
        for key, default in (LISTED_OPTIONS | dict(spec.options)).items():
            if optimizer.get(key) == default:
                optimizer.pop(key, None)


def find_run(folder: Path) -> RunFolder:
    """Returns the run in `folder`, or refuses with the run or the setting that was probably meant."""
    if not (run := RunFolder(folder)).recipe.is_file():
        runs = (parent for parent in folder.absolute().parents[:2] if RunFolder(parent).recipe.is_file())
        remedy = f"Give the run, {parent}" if (parent := next(runs, None)) else f"For a model, set model.name={folder}"
        raise Refusal(f"{folder} is not a run's folder: it has no {run.recipe.name}. {remedy}.")
    return run


def _read_file(path: Path) -> Mapping[str, Any]:
    if path.is_dir():
        return {**_read_file(find_run(path).recipe), "output.dir": str(path)}  # it may have been moved
    if not path.is_file():
        if path.suffix in (".yaml", ".yml"):
            raise Refusal(f"There is no recipe file {path}. Give a YAML file, or settings as key=value.")
        raise Refusal(f"There is no recipe file or run {path}. For a model, set model.name={path}.")
    if path.suffix in _DATA_SUFFIXES:
        raise Refusal(f"{path} holds rows, and is not a recipe. Set data.train={path}, or data.eval to evaluate.")
    try:
        with prefix_errors(path):
            settings = load_yaml(read_text(path))
    except Refusal:
        raise
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = f" If it is DeepSpeed's config, {_conversion(path)}" if path.suffix.lower() == ".json" else ""
        raise Refusal(f"{path}{line}: {error.problem}. A recipe is YAML, indented with spaces.{hint}") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise Refusal(f"{path} can't be read as YAML in UTF-8: {' '.join(str(error).split())}") from None
    if not isinstance(settings, dict | None):
        raise Refusal(f"{path} is not a recipe. It takes sections with keys, such as `model: {{name: gpt2}}`.")
    if trainer := _other_trainer(settings or {}):
        raise Refusal(f"{path} is a config of {trainer}. {_conversion(path)}")
    if "model_type" in (settings or ()):
        raise Refusal(f"{path} is a model's config, not a recipe. Give its folder, as model.name={path.parent}.")
    return settings or {}


def _other_trainer(settings: Mapping[Any, Any]) -> str | None:
    """A recipe with a stray key of another trainer is still a recipe, and its refusal names that key's place."""
    if KEYS_OF_CONFIGS.intersection(settings):
        trainer: str | None = "Accelerate" if "distributed_type" in settings else "DeepSpeed"
    else:
        trainer = detect_trainer(settings)
    sections = ("model", "data", "train")
    has_section = any(isinstance(settings.get(name), dict) for name in sections)
    return None if has_section or any(str(key).startswith("model.") for key in settings) else trainer


def _conversion(path: Path) -> str:
    word = shlex.quote(f"./{path}" if str(path).startswith("-") else str(path))
    return f"`plait convert {word}` prints a recipe for it."
