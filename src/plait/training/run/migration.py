"""Runs that were begun with b56fd55, whose defaults passed over things that now need a setting.

Such a run gets the settings under which it goes on as it began, whenever it is resumed.
"""

import json
import shutil
from collections.abc import Callable
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from plait.data.columns import IGNORE, RowKind
from plait.errors import Undecided
from plait.models.hub import fetch
from plait.config.recipe import Recipe, RewardSource
from plait.training.recipes import read_recipe
from plait.training.run.folder import RunFolder
from plait.config.values import is_code_reference

if TYPE_CHECKING:
    from plait.data.store import DataStats

T = TypeVar("T")

OTHER_ROWS = (
    "the rows have other tokens or targets than under the plait that began this run (see its changelog), or their "
    "files have changed. The place in the data is kept"
)
OTHER_SHARE = ", but data.eval may now hold out rows that were trained on"


def applies_to(folder: RunFolder) -> bool:
    """Later runs store the day on which they began."""
    return _first_recipe(folder).exists() or (
        folder.recipe.exists() and bool(folder.saved_steps()) and read_recipe(folder.recipe).data.date is None
    )


def keep_first_recipe(folder: RunFolder) -> None:
    """Before `recipe.yaml` is written anew."""
    if applies_to(folder) and not _first_recipe(folder).exists():
        shutil.copy(folder.recipe, _first_recipe(folder))


def _first_recipe(folder: RunFolder) -> Path:
    return folder.path / "recipe-at-start.yaml"


def migrated(recipe: Recipe, folder: RunFolder) -> Recipe:
    if not applies_to(folder):
        return recipe
    recipe = recipe.model_copy(deep=True)
    recipe.data.date = recipe.data.date or read_recipe(folder.recipe).data.date or _day_of_start(folder)
    recipe.model.pretrained = recipe.model.pretrained and "partly"
    if recipe.model.lora and recipe.model.lora.train_tokens is None:
        recipe.model.lora.train_tokens = []
    if (name := recipe.train.objective) in ("ppo", "grpo"):
        for reward in getattr(recipe, name).reward:
            reward.label = reward.label or _second_label(reward)
    return recipe


def _day_of_start(folder: RunFolder) -> str:
    return date.fromtimestamp(min(path.stat().st_mtime for path in folder.path.iterdir())).isoformat()


def _second_label(reward: RewardSource) -> str | None:
    """Of two, unless one is called positive. transformers stores no labels where they are its two default ones."""
    config = None if is_code_reference(reward.name) else fetch(reward.name, "config.json", revision=None)
    labels = json.loads(config.read_bytes()).get("id2label", {"0": "LABEL_0", "1": "LABEL_1"}) if config else {}
    return labels["1"] if len(labels) == 2 and "positive" not in map(str.lower, labels.values()) else None


def may_change_rows(recipe: Recipe, summary: "DataStats", reads: RowKind) -> bool:
    """A checkpoint has only a digest of the tokens. Texts, ids and bare prompts with completions are as ever."""
    has_more_parts = len(summary.columns) > 2
    has_new_default = bool(recipe.model.lora and recipe.model.lora.adapter) or bool(summary.counts["chats"])
    return has_new_default or has_more_parts or reads == "pairs" or bool(summary.counts["chosen"])


def other_changes(recipe: Recipe) -> list[str]:
    """Those that no setting undoes."""
    is_weighted = recipe.train.objective == "grpo" and recipe.grpo.beta > 0
    return ["GRPO's KL term is weighted by the importance ratio, as in TRL"] * is_weighted


def has_old_data(recipe: Recipe) -> bool:
    """Whether the recipe is that of such a run, with the run's own data."""
    folder = RunFolder(Path(recipe.output.dir or ""))
    return bool(recipe.output.dir) and applies_to(folder) and recipe.data == read_recipe(folder.recipe).data


def leaving_out(recipe: Recipe, read: Callable[[Recipe], T]) -> tuple[Recipe, T]:
    """Reads the data, with the settings that leave out whatever files and columns the run has always left out."""
    while True:
        try:
            return recipe, read(recipe)
        except Undecided as refusal:
            if (decided := _decided(recipe, refusal)) == recipe:
                raise
            recipe = decided


def _decided(recipe: Recipe, refusal: Undecided) -> Recipe:
    recipe = recipe.model_copy(deep=True)
    if refusal.source:
        key, place = refusal.source
        source = getattr(recipe.data, key.removeprefix("data."))[place]
        for name, value in refusal.leaving_out.items():
            if name == IGNORE:
                source.columns = source.columns | {IGNORE: [*dict.fromkeys([*source.columns.get(IGNORE, ()), *value])]}
            else:
                setattr(source, name, value)
    return recipe
