"""Turns checkpoints into folders for `from_pretrained`, for `plait export` and for the commands that take a run."""

import json
import logging
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import torch.distributed as dist

from plait.config.recipe import Recipe
from plait.distributed.sync import run_on_rank0, run_with_heartbeat
from plait.engine.checkpoint.folder import locate, verify
from plait.engine.checkpoint.state import MODEL_FOLDER, CheckpointState
from plait.engine.export.exporter import export_checkpoint
from plait.engine.export.metadata import ADAPTER_SAFE_SETTINGS
from plait.engine.export.writers import ExportTarget
from plait.errors import Refusal, explain_write_errors
from plait.models.adapters import ADAPTER_CONFIG
from plait.resolve.auto_layout import export_dtype
from plait.training.recipes import read_recipe
from plait.training.run.checkpoints import find_last_valid
from plait.training.run.folder import RunFolder, holds_a_model
from plait.training.run.model_card import write_card
from plait.training.run.provenance import PROCESSOR, RunOrigin
from plait.training.run.resume import run_named_by, trained_path
from plait.training.run.stopping import CALLBACK

log = logging.getLogger("plait")


def export_run(source: Path, destination: Path, dtype: str | None, merge: bool) -> None:
    """Exports a checkpoint or a run's newest undamaged one, or merges an adapter that a run has exported."""
    export_dtype(dtype)
    if destination.is_file() or any(destination.glob("*")):
        raise Refusal(f"{destination} already holds files. Export to a new or empty folder.")
    run, adapter_step = _run_of_adapter(source, merge) if holds_a_model(source) else (RunFolder(source), None)
    if run.recipe.is_file():
        if (step := find_last_valid(run, run.saved_steps(), verify)) is None:
            raise Refusal(f"The run in {run.path} has no checkpoint yet. output.save_every says when it saves one.")
        recipe, checkpoint = read_recipe(run.recipe), run.checkpoint(step)
        # An adapter would name that folder as its base. A hub model's has a commit, and needn't be downloaded.
        model = recipe.model
        if model.lora and model.pretrained and Path(model.name).is_dir() and (origin := RunOrigin.read(run)):
            origin.check_base(model)
        dtype = dtype or recipe.output.dtype
    else:
        verify(checkpoint := locate(source))
    merge = merge or _needs_merging(checkpoint)
    adapter = None if adapter_step is None else source
    export_checkpoint(checkpoint, ExportTarget(destination, export_dtype(dtype), merge), adapter)
    _add_card(checkpoint, destination, adapter_step)
    log.info("The model of %s is in %s", adapter or checkpoint, destination)


def _run_of_adapter(folder: Path, merge: bool) -> tuple[RunFolder, int]:
    """Returns the run whose `best/` or `exports/step-N/` this is, and its step. A checkpoint describes the rest."""
    if not (merge and (folder / ADAPTER_CONFIG).is_file()):
        remedy = "For a whole model, add --merge" if (folder / ADAPTER_CONFIG).is_file() else "Use or copy it as it is"
        raise Refusal(f"{folder} is an export already, which from_pretrained loads. {remedy}.")
    path = Path(os.path.normpath(folder.absolute()))
    for run in (RunFolder(parent) for parent in path.parents[:2] if RunFolder(parent).recipe.is_file()):
        if path == run.best and "step" in (record := run.read_best()):
            return run, record["step"]
        if path.parent == run.exports and (name := re.fullmatch(r"step-(\d+)", path.name)):
            return run, int(name[1])
        if path == run.model:
            raise Refusal(f"To merge the run's last adapter, give its own folder, {run.path}.")
    raise Refusal(f"{folder} isn't a run's best/ or exports/step-N/. Merge it with peft's merge_and_unload().")


def _needs_merging(checkpoint: Path) -> bool:
    """Returns whether an old checkpoint has changes that an adapter can't carry. Later ones say so themselves."""
    match CheckpointState.read(checkpoint).extra:
        case {"recipe": {"model": {"lora": dict(lora)} as model}, "config": config} as extra if "digests" not in extra:
            trained = json.loads((checkpoint / MODEL_FOLDER / "config.json").read_bytes())
            has_frozen_rows = trained.get("vocab_size") != config.get("vocab_size") and not lora["train_also"]
            return (
                has_frozen_rows
                or not model["pretrained"]
                or not all(map(ADAPTER_SAFE_SETTINGS.search, model["config"]))
            )
    return False


def _add_card(checkpoint: Path, destination: Path, adapter_step: int | None) -> None:
    """Adds a model card, unless a script saved the checkpoint through `Engine.save`, so that it has no recipe."""
    match extra := CheckpointState.read(checkpoint).extra:
        case {"recipe": {"model": {"name": str()}, "train": {}} as recipe, "step": step, "schedule": {"steps": steps}}:
            run, step = RunFolder(checkpoint.absolute().parent.parent), adapter_step or step
            write_card(destination, recipe, step, steps, run.metrics, has_images=PROCESSOR in extra.get("digests", ()))


@contextmanager
def newest_model(recipe: Recipe) -> Iterator[Recipe]:
    """Yields the recipe with a run's newest weights in place of the run that it names. All ranks enter it."""
    if (run := run_named_by(recipe.model)) is None:
        yield recipe
        return
    with ExitStack() as stack:
        newest = run_with_heartbeat(
            "eval", lambda: _with_newest_folder(recipe, run, stack) if dist.get_rank() == 0 else recipe
        )
        yield run_on_rank0("eval", lambda: newest)


def _with_newest_folder(recipe: Recipe, run: RunFolder, stack: ExitStack) -> Recipe:
    stored, named = read_recipe(run.recipe), trained_path(recipe.model)
    folder = _newest_folder(run, stack) if named == run.path else named
    newest = recipe.model_copy(deep=True)
    model, is_adapter = newest.model, (folder / ADAPTER_CONFIG).is_file()
    if not (model.lora and model.lora.adapter):
        if is_adapter:
            given = "the run" if named == run.path else named
            raise Refusal(f"The run in {run.path} has trained an adapter. Give {given} first, not as model.name.")
        model.name = str(folder)
    elif is_adapter:
        model.lora.adapter = str(folder)
        if origin := RunOrigin.read(run):
            origin.check_base(model.model_copy(update={"config": stored.model.config}))
    else:  # an adapter couldn't carry what the run has changed, so a whole model does
        model.name, model.revision, model.pretrained = str(folder), None, True
        model.lora = model.quantize = None
    return newest


def _newest_folder(run: RunFolder, stack: ExitStack) -> Path:
    """Returns the run's `model/`, or a temporary export of a checkpoint that is newer than that."""
    status, steps = run.read_status(), run.saved_steps()
    has_ended_with_it = status.get("status") == "finished" or status.get("reason") == CALLBACK
    if holds_a_model(run.model) and (has_ended_with_it or not steps):
        return run.model
    if (step := find_last_valid(run, steps, verify)) is None:
        raise Refusal(f"The run in {run.path} has no model or checkpoint yet. output.save_every says when it saves.")
    log.info("Using the checkpoint of step %d, which is the run's newest.", step)
    parent = run.path if os.access(run.path, os.W_OK) else None  # which has room for models, and all ranks see
    with explain_write_errors("The model", run.path):
        folder = Path(stack.enter_context(TemporaryDirectory(prefix=".model-", dir=parent))).absolute()
    export_checkpoint(run.checkpoint(step), ExportTarget(folder, export_dtype(read_recipe(run.recipe).output.dtype)))
    return folder
