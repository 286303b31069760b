"""What each rank does in a run: take the folder, start or resume, train, and say how it ended."""

import logging
import os
import time
from contextlib import ExitStack
from dataclasses import asdict
from datetime import date
from pathlib import Path
from typing import Any

import torch.distributed as dist

from plait.data.dataset import Dataset
from plait.distributed import job
from plait.distributed.collectives import reporting_lost_ranks, run_on_all, run_on_rank0
from plait.engine.checkpoint.contents import CheckpointState
from plait.engine.checkpoint.folder import verify
from plait.engine.engine import Engine
from plait.engine.export.writer import remove_leftovers
from plait.errors import Refusal
from plait.training import changes, migration
from plait.training.checkpoints import find_last_valid, tidy
from plait.training.inputs import Inputs
from plait.training.journal import StepState
from plait.training.loop import Trainer
from plait.training.objectives.choice import ObjectiveFactory
from plait.training.objectives.objective import Objective
from plait.training.observer import Observer
from plait.training.progress import TrainerState
from plait.training.provenance import ChangeLog, code_of, weights_of
from plait.training.recipe import LayoutSection, Recipe
from plait.training.record import RunOrigin
from plait.training.remarks import counted
from plait.training.revision import pinned
from plait.training.run_folder import RunFolder
from plait.training.settings import read_recipe
from plait.training.setup import Setup
from plait.training.stopping import CALLBACK, CTRL_C, TIME_LIMIT, StopRequest

log = logging.getLogger("plait")

_SECONDS_TO_SHOW_UP = 30
"""A network file system may remember for a while that a folder wasn't there."""
_FITTED = ("zero", "recompute", "micro_batch_tokens")
"""The fields of a layout whose rules read the ranks and their memory, which a resumed run may have changed."""


def fit(recipe: Recipe, observer: Observer, stop: StopRequest) -> Path:
    with stop.listening(), ExitStack() as lock:
        recipe, is_resumed = run_on_rank0("train", lambda: _claim(recipe, lock))
        folder = RunFolder(Path(str(recipe.output.dir)))
        recipe = run_on_rank0("train", lambda: _settled(recipe))
        extra = _last_saved(folder) if is_resumed else None
        accepted = ChangeLog(folder, extra["step"] if extra else 0, recipe.train.accept_changes)
        digests = run_on_rank0("train", lambda: code_of(recipe))
        run_on_all("train", lambda: accepted.compare(digests, (extra or {}).get("digests", {})))
        choice = ObjectiveFactory(recipe)
        recipe, (inputs, rows, eval_rows) = _read(recipe, choice, folder)
        progress = (
            run_on_all("train", lambda: TrainerState.resumed(extra, recipe, rows, inputs.config, accepted))
            if extra
            else TrainerState.new(recipe, rows, inputs.config)
        )
        journal = StepState()
        objective = choice.build(Setup(recipe, inputs, journal))
        engine = objective.engine
        weights = run_on_rank0("train", lambda: weights_of(journal.other_models))
        run_on_all("train", lambda: accepted.compare(weights, progress.digests))
        progress.digests = digests | weights
        if extra:
            _load(objective, extra, journal, folder)
        choices = _choices(recipe, engine)
        recipe = _as_chosen(recipe, engine)

        def begin() -> None:
            record = RunOrigin.of(recipe.model, journal.first_weights is not None, inputs.config, progress.rows)
            _begin(folder, recipe, choices, progress, None if is_resumed else lock)
            record.write(folder)
            accepted.record()

        run_on_rank0("train", begin)
        try:
            with job.on_watchdog_exit(folder.note_failure), reporting_lost_ranks():
                run_on_all("train", lambda: _check_shared(folder))
                reason = Trainer(objective, journal, recipe, folder, progress, observer, stop).run(rows, eval_rows)
                run_on_rank0("train", lambda: _end(folder, progress, reason))
        except BaseException as error:
            if engine.rank == 0:
                folder.note_failure(error)
            raise
        if reason not in (None, CTRL_C, TIME_LIMIT, CALLBACK):
            job.request_restart_unless_signalled(stop.signal_name is not None)
    return folder.path


def _settled(recipe: Recipe) -> Recipe:
    """With what would otherwise move while the run lasts: the model's commit, and the day."""
    recipe = pinned(recipe)
    recipe.data = recipe.data.model_copy(update={"date": recipe.data.date or date.today().isoformat()})
    return recipe


def _read(
    recipe: Recipe, choice: ObjectiveFactory, folder: RunFolder
) -> tuple[Recipe, tuple[Inputs, Dataset, Dataset | None]]:
    def read(recipe: Recipe) -> tuple[Inputs, Dataset, Dataset | None]:
        inputs = run_on_all("train", lambda: Inputs(recipe))
        return inputs, *inputs.rows(*choice.reading)

    is_migrated = run_on_rank0("train", lambda: migration.applies_to(folder))
    return migration.leaving_out(recipe, read) if is_migrated else (recipe, read(recipe))


def _load(objective: Objective, extra: dict[str, Any], journal: StepState, folder: RunFolder) -> None:
    if extra["first_weights"] != journal.first_weights:
        raise changes.refusal(folder, "the weights of model.name, which are the reference, have changed")
    objective.engine.load(folder.checkpoint(extra["step"]))
    objective.state = extra["objective"]


def _choices(recipe: Recipe, engine: Engine) -> dict[str, Any]:
    return {f"layout.{key}": getattr(engine.layout, key) for key in _FITTED if getattr(recipe.layout, key) is None}


def _as_chosen(recipe: Recipe, engine: Engine) -> Recipe:
    chosen = recipe.model_copy(deep=True)
    chosen.layout = LayoutSection(**asdict(engine.layout))
    chosen.train = chosen.train.model_copy(update={"precision": engine.precision, "device": engine.device.type})
    chosen.train.accept_changes = False  # it holds for one start
    return chosen


def _claim(recipe: Recipe, lock: ExitStack) -> tuple[Recipe, bool]:
    folder = RunFolder(Path(str(recipe.output.dir)))
    if not folder.holds_a_run():
        return recipe, False
    lock.enter_context(folder.locked())
    if not folder.saved_steps() and folder.model.exists():
        raise Refusal(
            f"The run in {folder.path} has a model but no checkpoint, so it can't be resumed. To train on from "
            f"those weights, set model.name={folder.model} and a new output.dir."
        )
    if not folder.saved_steps() and (step := folder.read_status().get("saved_step")):
        raise Refusal(
            f"The run in {folder.path} had saved step {step}, but {folder.checkpoints} holds no checkpoint now. "
            "Put it back, or begin anew in another output.dir."
        )
    return changes.continued(recipe, read_recipe(folder.recipe), folder), True


def _last_saved(folder: RunFolder) -> dict[str, Any] | None:
    def verify_together(path: Path) -> None:
        run_on_all("train", lambda: verify(path, dist.get_rank(), dist.get_world_size()))

    run_on_all("train", lambda: _check_shared(folder))
    if (step := find_last_valid(folder, run_on_rank0("train", folder.saved_steps), verify_together)) is None:
        log.warning("The run in %s never reached a checkpoint, so it starts again from its first step.", folder.path)
        return None
    path = folder.checkpoint(step)
    extra: dict[str, Any] = run_on_all("train", lambda: CheckpointState.read(path).extra)
    if extra["step"] != step:
        raise Refusal(f"{path} holds step {extra['step']}. Give it its own name again, or move it out of the run.")
    return extra


def _begin(
    folder: RunFolder, recipe: Recipe, choices: dict[str, Any], progress: TrainerState, lock: ExitStack | None
) -> None:
    """The first thing that changes the folder. Whatever is refused has been by now."""
    if lock is not None:
        lock.enter_context(folder.locked())
        if folder.holds_a_run():
            raise Refusal(f"Another run has begun in {folder.path} meanwhile. Choose another output.dir.")
    migration.keep_first_recipe(folder)
    folder.write_recipe(recipe)
    folder.write_choices(choices)
    folder.write_status("running", requeue=True)  # as a kill leaves it
    folder.keep_metrics(progress.step)
    tidy(folder, progress.step)
    for export in (folder.model, *folder.exports.glob("*")):
        remove_leftovers(export)
    steps = counted(progress.steps, "steps")
    if progress.step == progress.steps:
        log.info("The run in %s has done its %s. For more, raise train.steps.", folder.path, steps)
    elif progress.step:
        log.info("Resuming after step %d of %d in %s", progress.step, progress.steps, folder.path)
    else:
        log.info("Training for %s into %s", steps, folder.path)


def _check_shared(folder: RunFolder) -> None:
    until = time.monotonic() + _SECONDS_TO_SHOW_UP
    while not folder.recipe.exists():
        if time.monotonic() > until:
            raise Refusal(
                f"Rank {dist.get_rank()}, on {os.uname().nodename}, doesn't see {folder.path}. "
                "Set output.dir to a folder on storage that all machines share."
            )
        time.sleep(0.5)


def _end(folder: RunFolder, progress: TrainerState, reason: str | None) -> None:
    if reason is None:
        folder.write_status("finished", requeue=False)
        log.info("The model is in %s", folder.model)
    else:
        folder.write_status("stopped", reason not in (CTRL_C, CALLBACK), reason)
        cause = "Ctrl-C" if reason == CTRL_C else reason
        log.warning("Stopped by %s after step %d. To go on: plait train %s", cause, progress.step, folder.as_word)
