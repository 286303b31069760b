"""What a run may change when it is resumed. All else would make it another run under the same name."""

import json
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from plait.errors import Refusal
from plait.models.hub import commit_of, fetch, is_commit
from plait.config.recipe import ModelSection, Recipe
from plait.training.run.folder import RunFolder
from plait.training.run.migration import migrated


def pinned(recipe: Recipe) -> Recipe:
    """With a commit for `model.revision`. An adapter that is continued has the default."""
    model = recipe.model
    revision = commit_of(model.name, model.revision or _of_the_adapter(model))
    return recipe.model_copy(update={"model": model.model_copy(update={"revision": revision})})


def goes_on_from(model: ModelSection, stored: str | None) -> bool:
    """Whether `model.revision` is a resumed run's own, in another spelling."""
    if not is_commit(stored):  # it began unpinned, so its config and its weights' digest decide
        return is_commit(model.revision)
    return commit_of(model.name, model.revision) == stored


def _of_the_adapter(model: ModelSection) -> str | None:
    if not (model.lora and model.lora.adapter) or Path(model.name).exists():
        return None
    file = fetch(model.lora.adapter, "adapter_config.json", revision=None)
    try:
        config = dict(json.loads(file.read_bytes())) if file else {}
    except (ValueError, TypeError):
        return None  # it is refused as it is loaded
    return config.get("revision") if config.get("base_model_name_or_path") == model.name else None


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
