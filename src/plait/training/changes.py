"""What a run may change when it is resumed. All else would make it another run under the same name."""

import json
import shlex
from collections.abc import Iterator
from typing import Any

from plait.errors import Refusal
from plait.training.migration import migrated
from plait.training.recipe import Recipe
from plait.training.revision import goes_on_from
from plait.training.run_folder import RunFolder

_SECTIONS_THAT_MAY_CHANGE = ("layout", "output")
_KEYS_THAT_MAY_CHANGE = (
    *("train.steps", "train.epochs", "train.time_limit", "train.hang_timeout", "train.eval_every", "train.device"),
    *("train.profile", "train.skip_steps", "train.accept_changes", "optimizer.reschedule", "data.eval"),
)
_MAY_MOVE = "data.train"
"""Its rows are compared instead."""
_CHOSEN_ONCE = ("train.precision", "data.max_length", "data.date", "model.revision")


def continued(recipe: Recipe, stored: Recipe, folder: RunFolder) -> Recipe:
    """`recipe`, with the choices that the run made at its start."""
    if not (folder.saved_steps() or (folder.metrics.exists() and folder.metrics.stat().st_size)):
        return recipe  # nothing was done, so nothing could come out mixed
    recipe = recipe.model_copy(deep=True)
    for section, name in (key.split(".") for key in _CHOSEN_ONCE):
        if getattr(getattr(recipe, section), name) is None:
            setattr(getattr(recipe, section), name, getattr(getattr(stored, section), name))
    recipe = migrated(recipe, folder)
    now, then = _fixed(recipe), _fixed(migrated(stored, folder))
    if recipe.model.revision != stored.model.revision and goes_on_from(recipe.model, stored.model.revision):
        now["model.revision"] = then["model.revision"]
    if changed := [_change(key, now, then) for key in now | then if now.get(key) != then.get(key)]:
        raise refusal(folder, "; ".join(changed))
    return recipe


def check_config(now: dict[str, Any], then: dict[str, Any], folder: RunFolder) -> None:
    """A model's folder may have been edited, or its branch on a hub may have moved."""
    if changed := list(differences(now, then)):
        raise refusal(folder, f"in the config of model.name, {'; '.join(changed)}")


def refusal(folder: RunFolder, change: str, advice: str = "") -> Refusal:
    run, weights = folder.as_word, shlex.quote(f"{folder.path}-weights")
    free = ", ".join([*(f"{section}.*" for section in _SECTIONS_THAT_MAY_CHANGE), *_KEYS_THAT_MAY_CHANGE])
    advice = advice or f"Only these may change: {free} (if it isn't held out)."
    export = f"`plait export {run} {weights} --merge`"
    afresh = f"To start afresh from its weights, run {export}, and train with model.name={weights}"
    remedy = f"{afresh} and" if folder.saved_steps() else "For another run, choose"
    return Refusal(f"The run in {folder.path} can't be resumed: {change}.\n{advice}\n{remedy} a new output.dir.")


def _fixed(recipe: Recipe) -> dict[str, Any]:
    sections = recipe.model_dump(exclude=set(_SECTIONS_THAT_MAY_CHANGE))
    settings = {f"{section}.{name}": value for section, own in sections.items() for name, value in own.items()}
    return {key: value for key, value in settings.items() if key not in (*_KEYS_THAT_MAY_CHANGE, _MAY_MOVE)}


def differences(now: dict[str, Any], then: dict[str, Any]) -> Iterator[str]:
    """Of the keys that both have: releases of transformers add and drop others."""
    for key in now:
        if key in then and key != "transformers_version" and not key.startswith("_"):
            if isinstance(now[key], dict) and isinstance(then[key], dict):
                yield from (f"{key}.{change}" for change in differences(now[key], then[key]))
            elif now[key] != then[key]:
                yield _change(key, now, then)


def _change(key: str, now: dict[str, Any], then: dict[str, Any]) -> str:
    return f"{key} was {_show(then.get(key))} and is {_show(now.get(key))}"


def _show(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
