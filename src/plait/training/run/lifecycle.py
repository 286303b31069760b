"""What the ranks do to a run's folder as the run begins and ends."""

import logging
import os
import time
from contextlib import ExitStack
from dataclasses import asdict
from datetime import date
from pathlib import Path
from typing import Any

import torch.distributed as dist

from plait.config.recipe import LayoutSection, Recipe
from plait.distributed.sync import run_on_all, run_on_rank0
from plait.engine.checkpoint.folder import verify
from plait.engine.checkpoint.state import CheckpointState
from plait.engine.engine import Engine
from plait.engine.export.writers import remove_leftovers
from plait.errors import Refusal
from plait.training.data_stats import format_count
from plait.training.recipes import read_recipe
from plait.training.run import resume
from plait.training.run.best import clean_up_best, log_best
from plait.training.run.checkpoints import clean_up_checkpoints, find_last_valid
from plait.training.run.folder import RunFolder
from plait.training.run.stopping import CALLBACK, CTRL_C, PATIENCE
from plait.training.state import TrainerState

log = logging.getLogger("plait")

_SECONDS_TO_SHOW_UP = 30
"""A network file system may remember for a while that a folder wasn't there."""
_AUTO_LAYOUT_KEYS = (
    "zero",
    "recompute",
    "recompute_attention",
    "offload_activations",
    "tile_tokens",
    "micro_batch_tokens",
)
"""plait chooses these from the ranks and their memory, which may be others when the run is resumed."""


def claim_folder(recipe: Recipe, lock: ExitStack) -> tuple[Recipe, bool]:
    """Locks `output.dir` if it holds a run. Returns the recipe to train with, and whether a run is being resumed.

    That recipe pins what could otherwise change while the run lasts: the model's commit, and the date.
    """
    folder = RunFolder(Path(str(recipe.output.dir)))
    if is_resumed := folder.holds_a_run():
        lock.enter_context(folder.locked())
        if not folder.saved_steps():
            _refuse_lost_checkpoints(folder)
        recipe = resume.continue_recipe(recipe, read_recipe(folder.recipe), folder)
    recipe = resume.pin_revision(recipe)
    recipe.data = recipe.data.model_copy(update={"date": recipe.data.date or date.today().isoformat()})
    return recipe, is_resumed


def _refuse_lost_checkpoints(folder: RunFolder) -> None:
    if folder.model.exists():
        raise Refusal(
            f"The run in {folder.path} has a model but no checkpoint, so it can't be resumed. To train on from "
            f"those weights, set model.name={folder.model} and a new output.dir."
        )
    if step := folder.read_status().get("saved_step"):
        raise Refusal(
            f"The run in {folder.path} had saved step {step}, but {folder.checkpoints} holds no checkpoint now. "
            "Put it back, or begin anew in another output.dir."
        )


def read_last_checkpoint(folder: RunFolder) -> dict[str, Any]:
    """Returns the trainer's part of the newest undamaged checkpoint, or `{}` if there is none. All ranks call it."""

    def verify_on_all(path: Path) -> None:
        run_on_all("train", lambda: verify(path, dist.get_rank(), dist.get_world_size()))

    run_on_all("train", lambda: check_shared(folder))
    if (step := find_last_valid(folder, run_on_rank0("train", folder.saved_steps), verify_on_all)) is None:
        log.warning("The run in %s never reached a checkpoint, so it starts again from its first step.", folder.path)
        return {}
    path = folder.checkpoint(step)
    saved: dict[str, Any] = run_on_all("train", lambda: CheckpointState.read(path).extra)
    if saved["step"] != step:
        raise Refusal(f"{path} holds step {saved['step']}. Give it its own name again, or move it out of the run.")
    return saved


def with_engine_choices(recipe: Recipe, engine: Engine) -> tuple[Recipe, dict[str, Any]]:
    """Returns the recipe as the run stores it, with all that the engine has chosen, and the layout's choices alone."""
    left_open = [key for key in _AUTO_LAYOUT_KEYS if getattr(recipe.layout, key) is None]
    stored = recipe.model_copy(deep=True)
    stored.layout = LayoutSection(**asdict(engine.layout) | {"share_prefixes": bool(engine.layout.share_prefixes)})
    stored.train = stored.train.model_copy(update={"precision": engine.precision, "device": engine.device.type})
    stored.train.accept_changes = False  # it holds for one start only
    return stored, {f"layout.{key}": getattr(engine.layout, key) for key in left_open}


def begin_run(
    folder: RunFolder, recipe: Recipe, choices: dict[str, Any], state: TrainerState, lock: ExitStack | None
) -> None:
    """Marks the run as running, and removes what lies beyond its checkpoint. A new run passes `lock`, to take it."""
    if lock is not None:
        lock.enter_context(folder.locked())
        if folder.holds_a_run():
            raise Refusal(f"Another run has begun in {folder.path} meanwhile. Choose another output.dir.")
    resume.store_recipe(folder, recipe, choices)
    folder.write_status("running", requeue=True)  # which is what a kill leaves behind
    folder.truncate_metrics(state.step)
    clean_up_checkpoints(folder, state.step)
    for export in (folder.model, *folder.exports.glob("*")):
        remove_leftovers(export)
    clean_up_best(folder)
    length = format_count(state.total_steps, "steps")
    if state.step == state.total_steps:
        log.info("The run in %s has done its %s. For more, raise train.steps.", folder.path, length)
    elif state.is_out_of_patience:
        log.info("The run in %s has finished early.", folder.path)
    elif state.step:
        log.info("Resuming after step %d of %d in %s", state.step, state.total_steps, folder.path)
    else:
        log.info("Training for %s into %s", length, folder.path)


def check_shared(folder: RunFolder) -> None:
    """Refuses a folder that rank 0 has written to, but that this rank doesn't see."""
    deadline = time.monotonic() + _SECONDS_TO_SHOW_UP
    while not folder.recipe.exists():
        if time.monotonic() > deadline:
            raise Refusal(
                f"Rank {dist.get_rank()}, on {os.uname().nodename}, doesn't see {folder.path}. "
                "Set output.dir to a folder on storage that all machines share."
            )
        time.sleep(0.5)


def end_run(folder: RunFolder, state: TrainerState, stop_reason: str | None) -> None:
    """Writes the status of a run that has finished or stopped, and tells the user."""
    if stop_reason is None:
        folder.write_status("finished", False, PATIENCE if state.is_out_of_patience else None)
        if state.best and state.is_out_of_patience:
            log.info(
                "%s hasn't improved in %s, so the run ends after step %d of %d. To go on, raise %s.",
                *(state.best.criterion.metric, format_count(state.best.waited, "evaluations")),
                *(state.step, state.total_steps, PATIENCE),
            )
        log.info("The model is in %s", folder.model)
    else:
        folder.write_status("stopped", stop_reason not in (CTRL_C, CALLBACK), stop_reason)
        cause = "Ctrl-C" if stop_reason == CTRL_C else stop_reason
        log.warning("Stopped by %s after step %d. To go on: plait train %s", cause, state.step, folder.as_word)
    if state.best and (stop_reason is None or state.best.value is not None):
        log_best(folder, state.best)
