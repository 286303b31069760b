"""Which settings a run may change when it is resumed. Any other change would make it a different run."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from plait.config.recipe import Recipe

_FREE_SECTIONS = ("layout", "output", "rollout")
_FREE_KEYS = (
    *("train.steps", "train.epochs", "train.time_limit", "train.hang_timeout", "train.eval_every", "train.device"),
    *("train.profile", "train.skip_steps", "train.accept_changes", "optimizer.reschedule", "data.eval"),
    *("train.eval_on_start", "train.sample_prompts", "train.patience", "train.callbacks", "data.skip_bad_rows"),
)
MAY_CHANGE = (*(f"{section}.*" for section in _FREE_SECTIONS), *_FREE_KEYS)

_COMPARED_BY_CONTENT = "data.train"
"""The files may move, since the fingerprint of their rows is compared instead."""
_USERS_OWN = ("objective.", "tokenizer.template_kwargs")
"""Any text here may be a secret, so no message quotes it."""
_CHOSEN_ONCE = ("train.precision", "data.max_length", "data.date", "model.revision")
"""Where a recipe leaves one of these open, a resumed run keeps the value that it started with."""


def inherit_choices(recipe: Recipe, stored: Recipe) -> Recipe:
    """Returns a copy of `recipe` in which the settings that a run chooses only once come from `stored`."""
    recipe = recipe.model_copy(deep=True)
    for section, name in (key.split(".") for key in _CHOSEN_ONCE):
        if getattr(getattr(recipe, section), name) is None:
            setattr(getattr(recipe, section), name, getattr(getattr(stored, section), name))
    if recipe.train.chooses_batch_size:
        recipe.train.batch_size = stored.train.batch_size
    # Once the folder that gave the template is gone, its relative path reads as a hub name.
    if (name := recipe.tokenizer.chat_template or "") and str(Path(name).absolute()) == stored.tokenizer.chat_template:
        recipe.tokenizer.chat_template = stored.tokenizer.chat_template
    return recipe


def forbidden_changes(recipe: Recipe, stored: Recipe) -> dict[str, str]:
    """Describes, by key, each setting that differs between the two recipes and may not."""
    new, old = _fixed_settings(recipe), _fixed_settings(stored)
    return {key: _describe_change(key, new, old) for key in new | old if new.get(key) != old.get(key)}


def config_changes(new: dict[str, Any], old: dict[str, Any]) -> Iterator[str]:
    """Describes how two model configs differ. Only shared keys count, as releases of transformers add and drop some."""
    if (text := new.get("text_config")) and text.get("model_type") == old.get("model_type"):
        new = text | {"dtype": new.get("dtype")}  # the run has opened the text model without its wrapper
    for key in new:
        if key in old and key != "transformers_version" and not key.startswith("_"):
            if isinstance(new[key], dict) and isinstance(old[key], dict):
                # Runs have recorded the inner configs with the dtype that the model was built in.
                inner = {name: value for name, value in new[key].items() if name != "dtype"}
                yield from (f"{key}.{change}" for change in config_changes(inner, old[key]))
            elif new[key] != old[key]:
                yield _describe_change(key, new, old)


def _fixed_settings(recipe: Recipe) -> dict[str, Any]:
    sections = recipe.model_dump(exclude=set(_FREE_SECTIONS))
    settings = {f"{section}.{name}": value for section, values in sections.items() for name, value in values.items()}
    return {key: value for key, value in settings.items() if key not in (*_FREE_KEYS, _COMPARED_BY_CONTENT)}


def _describe_change(key: str, new: dict[str, Any], old: dict[str, Any]) -> str:
    if key.startswith(_USERS_OWN) and not all(isinstance(each.get(key), int | float | None) for each in (old, new)):
        return f"{key} has changed"
    before, after = (json.dumps(values.get(key), ensure_ascii=False, default=str) for values in (old, new))
    return f"{key} was {before} and is {after}"
