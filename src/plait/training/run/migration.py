"""Migrates runs that were begun with b56fd55, whose defaults passed over things that now need a setting.

Such a run gets the settings under which it goes on as it began. Only `resume.py` calls this module.
"""

import json
import shutil
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any

from plait.config.data_formats import IGNORE
from plait.config.recipe import Recipe, RewardSource
from plait.errors import Undecided
from plait.models.hub import fetch
from plait.training.recipes import read_recipe
from plait.training.run.folder import RunFolder

if TYPE_CHECKING:
    from plait.data.dataset import Dataset

_OTHER_ROWS = (
    "the rows have other tokens or targets than under the plait that began this run (see its changelog), or their "
    "files have changed. The place in the data is kept"
)
_OTHER_SHARE = ", but data.eval may now hold out rows that were trained on"


def is_old_run(folder: RunFolder) -> bool:
    """Returns whether the folder holds such a run. Later runs store the day on which they began."""
    return _first_recipe(folder).exists() or (
        folder.recipe.exists() and bool(folder.saved_steps()) and read_recipe(folder.recipe).data.date is None
    )


def keep_first_recipe(folder: RunFolder) -> None:
    """Keeps a copy of an old run's recipe, by which it is still recognised once `recipe.yaml` has been rewritten."""
    if is_old_run(folder) and not _first_recipe(folder).exists():
        shutil.copy(folder.recipe, _first_recipe(folder))


def _first_recipe(folder: RunFolder) -> Path:
    return folder.path / "recipe-at-start.yaml"


def upgrade_recipe(recipe: Recipe, folder: RunFolder) -> Recipe:
    """Returns the recipe with the old defaults spelt out if `folder` holds an old run, and else as it is."""
    if not is_old_run(folder):
        return recipe
    recipe = recipe.model_copy(deep=True)
    recipe.data.date = recipe.data.date or read_recipe(folder.recipe).data.date or _start_date(folder)
    recipe.model.pretrained = recipe.model.pretrained and "partly"
    if recipe.model.lora and recipe.model.lora.train_tokens is None:
        recipe.model.lora.train_tokens = []
    if recipe.model.lora and recipe.model.lora.experts is None:
        recipe.model.lora.experts = False
    for reward in recipe.rewards:
        reward.label = reward.label or _second_label(reward)
    return recipe


def _start_date(folder: RunFolder) -> str:
    return date.fromtimestamp(min(path.stat().st_mtime for path in folder.path.iterdir())).isoformat()


def _second_label(reward: RewardSource) -> str | None:
    """Returns the second of two labels, which was the default unless one is called positive."""
    config = fetch(reward.name, "config.json", revision=None) if reward.is_classifier else None
    # transformers stores no labels where they are its two default ones.
    labels = json.loads(config.read_bytes()).get("id2label", {"0": "LABEL_0", "1": "LABEL_1"}) if config else {}
    return labels["1"] if len(labels) == 2 and "positive" not in map(str.lower, labels.values()) else None


def changes_since(saved: dict[str, Any], recipe: Recipe, rows: "Dataset", has_same_rows: bool) -> list[str] | None:
    """Lists what has changed since an old checkpoint that no setting undoes. It is `None` for a current checkpoint.

    It is also `None` if the rows differ though no default has changed them, so that they are refused as ever.
    """
    if "digests" in saved or not (has_same_rows or _may_have_other_rows(recipe, rows)):
        return None
    changes = []
    if not has_same_rows:
        changes.append(_OTHER_ROWS + (_OTHER_SHARE if isinstance(recipe.data.eval, float) else ""))
    if recipe.train.objective == "grpo" and recipe.objective_settings.model_dump()["beta"] > 0:
        changes.append("GRPO's KL term is weighted by the importance ratio, as in TRL")
    return changes


def _may_have_other_rows(recipe: Recipe, rows: "Dataset") -> bool:
    """A checkpoint has only a digest of the tokens. Texts, ids and bare prompts with completions haven't changed."""
    stats = rows.summary
    has_new_default = bool(recipe.model.lora and recipe.model.lora.adapter) or bool(stats.counts["chats"])
    return has_new_default or len(stats.columns) > 2 or rows.reads == "pairs" or bool(stats.counts["chosen"])


def has_only_other_targets(recipe: Recipe, rows: "Dataset") -> bool:
    """Returns whether an old run's rows have the tokens that they had, though their fingerprint has changed."""
    return rows.reads == "pairs" and not rows.summary.counts["chats"] and names_old_data(recipe)


def names_old_data(recipe: Recipe, any_data: bool = False) -> bool:
    """Returns whether `output.dir` holds an old run and, unless `any_data` is set, the data is that run's own."""
    if not recipe.output.dir or not is_old_run(folder := RunFolder(Path(recipe.output.dir))):
        return False
    return any_data or recipe.data.model_dump(exclude={"date"}) == read_recipe(folder.recipe).data.model_dump(
        exclude={"date"}
    )


def leave_out(recipe: Recipe, refusal: Undecided) -> Recipe:
    """Returns the recipe with the settings that leave out the files or columns which the old defaults passed over."""
    recipe = recipe.model_copy(deep=True)
    if refusal.source:
        key, index = refusal.source
        source = getattr(recipe.data, key.removeprefix("data."))[index]
        for name, value in refusal.leaving_out.items():
            if name == IGNORE:
                source.columns = source.columns | {IGNORE: [*dict.fromkeys([*source.columns.get(IGNORE, ()), *value])]}
            else:
                setattr(source, name, value)
    return recipe
