"""The commit of a hub model that a run keeps to, however its branch moves."""

import json
from pathlib import Path

from plait.models.hub import commit_of, fetch, is_commit
from plait.training.recipe import ModelSection, Recipe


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
