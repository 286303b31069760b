"""The steps of a run, and its one way out: whatever ends it, the last finished step is saved if it can be."""

import logging
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from plait.data.dataset import Dataset
from plait.distributed import memory
from plait.distributed.collectives import all_gather_call, reporting_lost_ranks, run_on_rank0
from plait.distributed.interrupts import Stopped
from plait.distributed.regrouping import gather_after_failure
from plait.engine.checkpoint.contents import CheckpointState, plain_copy
from plait.engine.results import Result
from plait.engine.savepoint import Savepoint
from plait.errors import PlaitError, first_line
from plait.phases import phase
from plait.training import overdue
from plait.training.checkpoints import CheckpointManager
from plait.training.durations import Interval
from plait.training.evaluation import NotFinite, evaluate
from plait.training.journal import StepState
from plait.training.loggers.choice import Loggers
from plait.training.model_card import write_card
from plait.training.objectives.objective import Objective
from plait.training.observer import Observer
from plait.training.profile.profiler import Profiler
from plait.training.progress import TrainerState
from plait.training.recipe import Recipe
from plait.training.run_folder import RunFolder
from plait.training.step_metrics import LEFT_OUT, is_finite, metrics_of, not_finite
from plait.training.stopping import CALLBACK, TIME_LIMIT, StopRequest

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
        with ExitStack() as outputs, overdue.rescuing(self._rescue):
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
        batches = rows.epochs(train.batch_size, self._recipe.data.shuffle, train.seed, skipped=progress.step)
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
            places = rows.places(recipe.train.batch_size, recipe.data.shuffle, recipe.train.seed, step)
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
