"""The steps of a run, and its one way out: whatever ends it, the last finished step is saved if it can be."""

import logging
import os
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from plait.data.dataset import Dataset
from plait.distributed import job, memory
from plait.distributed.interrupts import Stopped
from plait.distributed.recovery import gather_after_failure
from plait.distributed.sync import all_gather_call, reporting_lost_ranks, run_on_all, run_on_rank0
from plait.engine.checkpoint.folder import verify
from plait.engine.checkpoint.state import CheckpointState, plain_copy
from plait.engine.engine import Engine
from plait.engine.export.writers import remove_leftovers
from plait.engine.loss import Result
from plait.engine.savepoint import Savepoint
from plait.errors import PlaitError, Refusal, first_line
from plait.phases import phase
from plait.training.callbacks import Observer
from plait.training.data_stats import counted
from plait.training.evaluate import NotFinite, evaluate
from plait.training.inputs import Inputs
from plait.training.monitor.loggers import Loggers
from plait.training.monitor.profiler import Profiler
from plait.training.monitor.step_metrics import LEFT_OUT, is_finite, metrics_of, not_finite
from plait.training.objectives.base import Objective
from plait.training.objectives.registry import ObjectiveFactory
from plait.config.recipe import LayoutSection, Recipe
from plait.training.recipes import read_recipe
from plait.training.rl import timeout
from plait.training.run import migration, resume
from plait.training.run.checkpoints import CheckpointManager, find_last_valid, tidy
from plait.training.run.folder import RunFolder
from plait.training.run.model_card import write_card
from plait.training.run.provenance import ChangeLog, RunOrigin, code_of, weights_of
from plait.training.run.resume import pinned
from plait.training.run.stopping import CALLBACK, CTRL_C, TIME_LIMIT, StopRequest
from plait.training.setup import Setup
from plait.training.state import StepState, TrainerState
from plait.config.values import Interval

log = logging.getLogger("plait")


class _News(NamedTuple):
    """What a rank tells the others after a step."""

    peak_memory: int
    clock: float
    stop_reason: str | None
    has_saved: bool


@dataclass
class _Due:
    """What is still to follow the last step. Checkpoints hold it, so that a resumed run makes up for it."""

    metrics: dict[str, Any] | None = None
    """Its line, until rank 0 has recorded that."""
    evaluation: bool = False
    export: bool = False


class Trainer:
    def __init__(
        self,
        objective: Objective,
        journal: StepState,
        recipe: Recipe,
        folder: RunFolder,
        progress: TrainerState,
        observer: Observer,
        stop: StopRequest,
    ) -> None:
        self._objective, self._journal = objective, journal
        self._engine, self._recipe, self._folder = objective.engine, recipe, folder
        self._progress, self._observer, self._stop = progress, observer, stop
        self._saver = CheckpointManager(self._engine, folder, recipe.output.keep, progress.step, observer.saved)
        self._loggers = Loggers(recipe, folder)
        self._asks_observer = run_on_rank0("train", lambda: observer.has_a_say)
        self._saves, self._exports = Interval(recipe.output.save_every), Interval(recipe.output.export_every)
        self._began = time.monotonic()
        self._due = _Due()
        self._before: tuple[Savepoint, Any] | None = None
        """While the objective works: the engine and the objective's state as they were."""

    def run(self, rows: Dataset, eval_rows: Dataset | None) -> str | None:
        """Returns why it has stopped early, if it has."""
        self._stop.note_training()
        # Loggers close after the save, since an upload may take long.
        with ExitStack() as outputs, timeout.rescuing(self._rescue):
            try:
                with reporting_lost_ranks():
                    self._due = run_on_rank0("train", lambda: self._begin(outputs, eval_rows is not None))
                    return self._leave(self._steps(rows, eval_rows))
            except (Exception, SystemExit) as error:
                if (cause := self._rescue(error)) is error:
                    raise
                raise cause from None

    def _begin(self, outputs: ExitStack, can_evaluate: bool) -> _Due:
        done, steps, due = self._progress.step, self._progress.steps, self._left_over(can_evaluate)
        if due.metrics:
            self._folder.drop_metrics_of(done)
        outputs.enter_context(self._loggers.opened(done - bool(due.metrics), steps))
        self._observer.started(self._folder.path, done, steps)
        outputs.enter_context(self._observer.training(done, steps))
        return due

    def _left_over(self, can_evaluate: bool) -> _Due:
        """What was due when the checkpoint was saved, and hasn't been done since."""
        if not (step := self._progress.step):
            return _Due()
        due = _Due(**CheckpointState.read(self._folder.checkpoint(step)).extra.get("due", {}))
        line = self._folder.metrics_of(step)
        evaluation = due.evaluation and can_evaluate and "eval_loss" not in line
        export = due.export and not self._export_folder.exists()
        return _Due(due.metrics if evaluation or not line else None, evaluation, export)

    def _steps(self, rows: Dataset, eval_rows: Dataset | None) -> str | None:
        progress, train = self._progress, self._recipe.train
        batches = rows.iter_batches(train.batch_size, self._recipe.data.shuffle, train.seed, skipped=progress.step)
        profiler = Profiler(train.profile, progress.step, progress.steps, self._folder, self._engine.device)
        try:
            # The time limit waits for one step, or a job with a slow start would be requeued for ever.
            self._stop_if_signalled()
            self._follow_up(eval_rows)
            while progress.step < progress.steps:
                if self._observer_wants_stop():
                    return CALLBACK
                with profiler.around(progress.step + 1):
                    news = self._step(batches, rows, eval_rows is not None)
                is_last = progress.step == progress.steps
                if news.has_saved:
                    self._saver.wait()  # for its error
                if is_last or news.stop_reason:
                    self._save(spare=True)  # an evaluation or an export may take longer than the job has left
                if news.stop_reason and not (is_last and news.stop_reason == TIME_LIMIT):
                    profiler.write()
                    return news.stop_reason
                self._follow_up(eval_rows)
                if not is_last and self._saves.is_due(progress.step, news.clock):
                    self._save(wait=False)
                profiler.write()
        except Stopped as stopped:
            self._go_back()
            return str(stopped)
        return None

    def _step(self, batches: Iterator[dict[str, Any]], rows: Dataset, can_evaluate: bool) -> _News:
        """The step is finished once all ranks have said so."""
        progress, began = self._progress, time.perf_counter()
        with phase("data"):
            batch = next(batches)
        step = progress.step + 1
        self._journal.turn_to(step)
        with self._revocably():
            result = LEFT_OUT if step in self._recipe.train.skip_steps else self._update(step, batch, rows)
            news = self._agree()
        progress.step, progress.updates = step, progress.updates + (not result.skipped)
        self._due = _Due(
            metrics_of(step, result, time.perf_counter() - began, news.peak_memory),
            can_evaluate and (step == progress.steps or step % (self._recipe.train.eval_every or progress.steps) == 0),
            self._exports.is_due(step, news.clock),
        )
        if self._engine.rank == 0:
            self._folder.append_samples([{"step": step, **sample} for sample in self._journal.samples])
        return news

    def _update(self, step: int, batch: dict[str, Any], rows: Dataset) -> Result:
        engine, recipe = self._engine, self._recipe
        for group in engine.optimizer.param_groups if engine.optimizer else ():
            group["lr"] = self._progress.schedule.rate(recipe.optimizer, self._progress.updates)
        loss_scale = engine.loss_scale
        result = self._objective.step(batch)
        if not isinstance(result, Result):
            raise PlaitError(f"The objective's step returned a {type(result).__name__}; return what engine.step does.")
        if not is_finite(result, loss_scale):
            places = rows.batch_locations(recipe.train.batch_size, recipe.data.shuffle, recipe.train.seed, step)
            raise not_finite(result, step, places, recipe)
        return result

    def _agree(self) -> _News:
        self._stop.note_training()
        own = _News(
            memory.peak(self._engine.device), time.monotonic() - self._began, self._stop.reason, self._saver.is_idle
        )
        peaks, clocks, reasons, have_saved = zip(*all_gather_call("train", lambda: own), strict=True)
        return _News(max(peaks), clocks[0], next(filter(None, reasons), None), all(have_saved))

    def _follow_up(self, eval_rows: Dataset | None) -> None:
        due, when = self._due, f"after step {self._progress.step}"
        if due.evaluation:
            assert due.metrics and eval_rows is not None
            batch_size = self._recipe.train.batch_size
            with self._revocably():
                means, _ = evaluate(self._objective, eval_rows, batch_size, when, self._stop_if_signalled)
            due.metrics |= {f"eval_{name}": mean for name, mean in means.items()}
            due.evaluation = False
        self._record()
        if due.export:
            self._stop_if_signalled()
            self._export(self._export_folder)
            due.export = False

    def _record(self) -> None:
        if (metrics := self._due.metrics) and self._engine.rank == 0:
            self._folder.append_metrics(metrics)
            self._due.metrics = None
            self._loggers.log(metrics)
            self._observer.stepped(metrics)

    def _stop_if_signalled(self) -> None:
        if name := next(filter(None, all_gather_call("train", lambda: self._stop.signal_name)), None):
            raise Stopped(name)

    def _observer_wants_stop(self) -> bool:
        return self._asks_observer and run_on_rank0("train", self._observer.wants_stop)

    @contextmanager
    def _revocably(self) -> Iterator[None]:
        """After an exception, `_go_back` undoes what was done inside, unless that was an update."""
        state = self._objective.state if self._engine.rank == 0 else None  # only that one is saved
        self._before = Savepoint(self._engine), state if state is None else plain_copy("The objective's state", state)
        yield
        self._before = None

    def _go_back(self) -> int | None:
        """How many updates this rank is beyond the last finished step; `None` if it is in the middle of one."""
        if self._before is None:
            return 0
        (savepoint, state), self._before = self._before, None
        if (updates := savepoint.roll_back()) == 0:
            self._objective.state = state
        return updates

    def _leave(self, reason: str | None) -> str | None:
        progress = self._progress
        self._save()
        self._record()
        self._saver.close()
        if reason and self._observer_wants_stop():
            reason = CALLBACK
        if reason is None or (reason == CALLBACK and progress.step):  # whoever stops early wants the model
            if not progress.updates:
                raise PlaitError(
                    "Every step was skipped, so nothing was trained. See `skipped` in the metrics: `empty` means that "
                    "a batch had no targets, and `overflow` that fp16 didn't suffice, as train.precision=bf16 does."
                )
            self._export(self._folder.model)
        self._observer_wants_stop()  # for an error over the last step or checkpoint
        return reason

    def _rescue(self, error: BaseException) -> BaseException:
        """Save what can be saved. Returns the error to raise: another rank's, if this one's only follows from that."""
        if isinstance(error, MemoryError) or "memory" in str(error):
            traceback.clear_frames(error.__traceback__)  # they hold the failed pass's tensors
        if self._engine.device.type == "cuda":
            torch.cuda.set_device(self._engine.device)  # this may be another thread
        step, updates = self._progress.step, self._go_back()
        cause, everyones = gather_after_failure(error, (step, updates))
        try:
            if everyones is None:
                raise PlaitError("the ranks can't reach each other")
            if updates is None or any(own != (step, updates) for own in everyones):
                raise PlaitError("an update has left the weights half changed")
            if updates and step:
                self._count_the_failed_step()
            self._keep_the_step(cause)
        except Exception as failure:
            if self._folder.saved_steps()[:1] != [step] and step:
                log.warning("Step %d couldn't be saved: %s.", step, first_line(failure).rstrip("."))
        return cause

    def _count_the_failed_step(self) -> None:
        """Its updates can't be undone, and the steps before it must not be lost for that. Its rest is left out."""
        progress = self._progress
        progress.step, progress.updates = progress.step + 1, progress.updates + 1
        self._due = _Due(metrics_of(progress.step, LEFT_OUT, 0, 0) | {"skipped": "failed"})

    def _keep_the_step(self, cause: BaseException) -> None:
        step = self._progress.step
        with suppress(Exception):  # an earlier save has failed, and this one may not
            self._saver.wait()
        try:
            self._save(spare=True)
        finally:
            with suppress(Exception):
                self._record()
        self._saver.wait()
        if step:
            log.info("Step %d is saved, and `plait train %s` goes on from there.", step, self._folder.as_word)
        only_evaluation_failed = self._due.evaluation and step == self._progress.steps and self._progress.updates
        if run_on_rank0("train", lambda: only_evaluation_failed and not isinstance(cause, NotFinite)):
            self._export(self._folder.model)

    @property
    def _export_folder(self) -> Path:
        return self._folder.exports / f"step-{self._progress.step}"

    def _export(self, folder: Path) -> None:
        recipe, step, steps = self._recipe.model_dump(mode="json"), self._progress.step, self._progress.steps
        self._engine.export(folder, dtype=self._recipe.output.dtype)
        run_on_rank0("train", lambda: write_card(folder, recipe, step, steps, self._folder.metrics))

    def _save(self, wait: bool = True, spare: bool = False) -> None:
        extra = self._progress.as_extra(self._recipe) | {"objective": self._objective.state, "due": asdict(self._due)}
        extra["first_weights"] = self._journal.first_weights
        self._saver.save(self._progress.step, extra, wait, spare)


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
        raise resume.refusal(folder, "the weights of model.name, which are the reference, have changed")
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
    return resume.continued(recipe, read_recipe(folder.recipe), folder), True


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
