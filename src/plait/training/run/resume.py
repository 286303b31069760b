"""Takes up an existing run: to train it further, if nothing has changed that may not, or to use its trained model.

Runs of older releases are migrated here and nowhere else, so the rest of the trainer sees only current ones.
"""

import json
import shlex
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from plait.config import resume_rules
from plait.config.recipe import ModelSection, Recipe
from plait.errors import Refusal, Undecided
from plait.models.hub import commit_of, fetch, is_commit
from plait.training.objectives.registry import built_in_objectives
from plait.training.recipes import find_run, read_recipe, recipe_schema
from plait.training.run import migration
from plait.training.run.folder import RunFolder, holds_a_model

if TYPE_CHECKING:
    from plait.data.dataset import Dataset
    from plait.data.streaming.opening import Resumption
    from plait.data.streaming.stream import Stream
    from plait.training.run.provenance import ChangeLog

T = TypeVar("T")


def continue_recipe(recipe: Recipe, stored: Recipe, folder: RunFolder) -> Recipe:
    """Returns `recipe` with the choices that the run made at its start, or refuses a change that it can't take."""
    if not (
        folder.saved_steps() or folder.best.exists() or (folder.metrics.exists() and folder.metrics.stat().st_size)
    ):
        return recipe  # nothing was done yet, so nothing could come out mixed
    recipe = migration.upgrade_recipe(resume_rules.inherit_choices(recipe, stored), folder)
    changes = resume_rules.forbidden_changes(recipe, migration.upgrade_recipe(stored, folder))
    if "model.revision" in changes and _is_same_revision(recipe.model, stored.model.revision):
        del changes["model.revision"]
    if any(key.startswith("generate.") for key in changes) and not _may_train_on_samples(recipe):
        changes = {key: change for key, change in changes.items() if not key.startswith("generate.")}
    if changes:
        raise refusal(folder, "; ".join(changes.values()))
    return recipe


def _may_train_on_samples(recipe: Recipe) -> bool:
    """If it doesn't, `generate.*` serves only `train.sample_prompts`. A user's objective may sample unannounced."""
    objective = built_in_objectives().get(recipe.train.objective)
    return objective is None or objective.traits(recipe.objective_settings).samples_per_prompt > 0


def check_checkpoint(
    saved: dict[str, Any], recipe: Recipe, rows: "Dataset | Stream", config: dict[str, Any], change_log: "ChangeLog"
) -> None:
    """Refuses a checkpoint that was trained with another recipe, model config or rows."""
    from plait.data.dataset import Dataset

    folder = change_log.folder
    continue_recipe(recipe, recipe_schema().validate(saved["recipe"]), folder)  # recipe.yaml may have been edited
    if changes := list(resume_rules.config_changes(config, saved["config"])):
        raise refusal(folder, f"in the config of model.name, {'; '.join(changes)}")
    if not isinstance(rows, Dataset):
        return  # a stream has compared its sources as it was opened
    has_same_rows = rows.fingerprint() == saved["rows"]
    accepted = migration.changes_since(saved, recipe, rows, has_same_rows)
    if accepted is None and not has_same_rows:
        what = "rows, pictures or tokens" if rows.loader else "rows or tokens"
        raise refusal(folder, f"data.train has other {what} than it had, or another mix or share held out")
    for change in accepted or ():
        change_log.note(change)


def of_stream(saved: dict[str, Any], change_log: "ChangeLog") -> "Resumption | None":
    """Returns what a stream goes on from, if the checkpoint is of a run that streams."""
    from plait.data.streaming.opening import Resumption

    def accept(change: str) -> None:
        if not change_log.accepts_any:
            remedy = "Put that back, or set train.accept_changes=true to go on all the same."
            raise refusal(change_log.folder, change, remedy)
        change_log.note(change)

    position = saved.get("position")
    return Resumption(position, change_log.note, accept, partial(refusal, change_log.folder)) if position else None


def refusal(folder: RunFolder, change: str, advice: str = "") -> Refusal:
    """Returns the error for a run that can't be resumed because of `change`."""
    weights = shlex.quote(f"{folder.path}-weights")
    advice = advice or f"Only these may change: {', '.join(resume_rules.MAY_CHANGE)} (if it isn't held out)."
    export = f"`plait export {folder.as_word} {weights} --merge`"
    afresh = f"To start afresh from its weights, run {export}, and train with model.name={weights}"
    remedy = f"{afresh} and" if folder.saved_steps() else "For another run, choose"
    return Refusal(f"The run in {folder.path} can't be resumed: {change}.\n{advice}\n{remedy} a new output.dir.")


def store_recipe(folder: RunFolder, recipe: Recipe, choices: dict[str, Any]) -> None:
    """Writes the recipe that the run goes on with, and which of its settings plait has chosen."""
    migration.keep_first_recipe(folder)
    folder.write_recipe(recipe)
    folder.write_choices(choices)


def read_data(recipe: Recipe, read: Callable[[Recipe], T], is_training: bool = True) -> tuple[Recipe, T]:
    """Calls `read`, and returns its result with the recipe that it took.

    An old run gets the settings that leave out the files and columns which it has always left out. Outside training,
    that holds only for the run's own data.
    """
    given = recipe
    while True:
        try:
            return recipe, read(recipe)
        except Undecided as undecided:
            if not migration.names_old_data(given, is_training):
                raise
            recipe, previous = migration.leave_out(recipe, undecided), recipe
            if recipe == previous:
                raise


def reads_images(recipe: Recipe, is_training: bool = True) -> bool:
    """Returns `False` for an old run's data, whose images `read_data` is to leave out as that run always has."""
    return not migration.names_old_data(recipe, is_training)


def check_held_out_share(recipe: Recipe, trained: "Dataset", fingerprint: str) -> None:
    """Refuses to evaluate on a share of `data.train` if the other rows aren't those that the run was trained on."""
    if trained.fingerprint() != fingerprint and not migration.has_only_other_targets(recipe, trained):
        raise Refusal(
            "data.train gives other rows or tokens than in the run, so this share of it isn't the one that was held "
            "out. Put the run's data and settings back, or set data.eval to a file of other rows."
        )


def read_trained_recipe(base: Path | None, arguments: Sequence[str]) -> tuple[Recipe, ModelSection | None]:
    """Reads the recipe for `plait eval` or `plait generate`.

    If `base` is a run, the recipe names that run as its model or adapter and has no layout, and the model that the run
    began with is returned too. `base` may also be a run's `best/`.
    """
    initial_model = None
    if base is None or not base.is_dir():
        recipe = read_recipe(base, arguments)
    else:
        trained = _run_of_best(base) or find_run(base)
        stored = read_recipe(trained.recipe)
        recipe = _recipe_of_trained_model(base, trained, stored, arguments)
        initial_model = migration.upgrade_recipe(stored, trained).model
    run = run_named_by(recipe.model)
    return migration.upgrade_recipe(recipe, run) if run else recipe, initial_model


def run_named_by(model: ModelSection) -> RunFolder | None:
    """Returns the run whose folder, or whose `best/`, a recipe gives as its model or adapter, if it does."""
    run = RunFolder(trained_path(model))
    return run if run.recipe.is_file() and not holds_a_model(run.path) else _run_of_best(run.path)


def trained_path(model: ModelSection) -> Path:
    return Path(model.lora.adapter if model.lora and model.lora.adapter else model.name)


def _run_of_best(path: Path) -> RunFolder | None:
    run = RunFolder(path.absolute().parent)
    return run if path.absolute() == run.best and holds_a_model(path) and run.recipe.is_file() else None


def _recipe_of_trained_model(base: Path, run: RunFolder, stored: Recipe, arguments: Sequence[str]) -> Recipe:
    given = {argument.partition("=")[0] for argument in arguments}
    settings = stored.model_dump(
        exclude={"layout": True, "train": {"device"}, "model": {"freeze", "plan", "train_vision"}}
    )
    del settings["tokenizer"]  # the export's own has those edits
    if stored.model.lora:
        settings["model"]["lora"] = {"adapter": str(base)}
    else:
        settings["model"] = {"name": str(base), "trust_remote_code": stored.model.trust_remote_code}
    if "model.name" in given:
        settings["model"].pop("revision", None)
    if "generate.max_length" in given:
        settings["generate"].pop("max_new_tokens", None)  # which would win
    settings["output"]["dir"] = str(run.path)  # it may have been moved
    recipe = read_recipe(settings, arguments)
    if isinstance(share := recipe.data.eval, float) and share != stored.data.eval:
        held_out = f"a share of {stored.data.eval}" if isinstance(stored.data.eval, float) else "nothing"
        raise Refusal(
            f"data.eval={share} isn't what the run in {run.path} held out of its training, which was {held_out}. "
            "Set data.eval to a file of other rows."
        )
    return recipe


def pin_revision(recipe: Recipe) -> Recipe:
    """Returns the recipe with a commit for `model.revision`. A continued adapter gives the default revision."""
    model = recipe.model
    revision = commit_of(model.name, model.revision or _adapter_revision(model))
    return recipe.model_copy(update={"model": model.model_copy(update={"revision": revision})})


def _is_same_revision(model: ModelSection, stored: str | None) -> bool:
    """Returns whether `model.revision` is the resumed run's own, in another spelling."""
    if not is_commit(stored):  # it began unpinned, so its config and its weights' digest decide
        return is_commit(model.revision)
    return commit_of(model.name, model.revision) == stored


def _adapter_revision(model: ModelSection) -> str | None:
    if not (model.lora and model.lora.adapter) or Path(model.name).exists():
        return None
    file = fetch(model.lora.adapter, "adapter_config.json", revision=None)
    try:
        config = dict(json.loads(file.read_bytes())) if file else {}
    except (ValueError, TypeError):
        return None  # it is refused as it is loaded
    return config.get("revision") if config.get("base_model_name_or_path") == model.name else None
