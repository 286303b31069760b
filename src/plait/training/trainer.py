"""The training loop, which takes the steps of a run that `fit` has set up.

Whether a run ends by its last step, a signal, a callback or an error, its last finished step is saved if possible.
"""

import logging
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from plait.config.recipe import Recipe
from plait.config.values import in_steps, is_code_reference, parse_duration
from plait.data.feed import Feed
from plait.distributed import memory
from plait.distributed.interrupts import Stopped
from plait.distributed.recovery import gather_after_failure
from plait.distributed.sync import all_gather_floats, reporting_lost_ranks, run_on_rank0
from plait.engine.checkpoint.state import plain_copy
from plait.engine.loss import Result
from plait.engine.savepoint import Savepoint
from plait.errors import PlaitError, first_line, is_out_of_memory
from plait.phases import phase
from plait.training.callbacks import Callback, CallbackHandler, RunState
from plait.training.evaluate import NotFinite
from plait.training.evaluator import Evaluator
from plait.training.look_ahead import look_ahead, with_next
from plait.training.monitor.loggers import make_loggers
from plait.training.monitor.profiler import Profiler
from plait.training.monitor.step_metrics import SKIPPED, is_finite, metrics_line, not_finite_error
from plait.training.monitor.utilization import Utilization
from plait.training.objectives.base import Objective
from plait.training.rl import timeout
from plait.training.run.best import BestKeeper
from plait.training.run.checkpoints import CheckpointManager
from plait.training.run.folder import RunFolder
from plait.training.run.model_card import write_card
from plait.training.run.provenance import (
    PROCESSOR,
)
from plait.training.run.stopping import CALLBACK, STOP_REASONS, TIME_LIMIT, StopRequest
from plait.training.state import PendingWork, StepState, TrainerState

if TYPE_CHECKING:
    from plait.training.rl.vllm.server import Server

log = logging.getLogger("plait")


class _StepStatus(NamedTuple):
    """What the ranks agree on after each step."""

    peak_memory: int
    elapsed: float
    """The seconds since training began, by rank 0's clock."""
    stop_reason: str | None
    is_save_done: bool


class Trainer:
    """The training loop. Every rank runs it and makes the same calls, but only rank 0 logs and calls callbacks."""

    def __init__(
        self,
        objective: Objective,
        recipe: Recipe,
        feed: Feed,
        evaluator: Evaluator,
        state: TrainerState,
        step_state: StepState,
        callbacks: Sequence[Callback],
        stop: StopRequest,
        utilization: Utilization,
        server: "Server | None" = None,
    ) -> None:
        self._objective, self._engine, self._recipe = objective, objective.engine, recipe
        self._feed, self._evaluator, self._utilization = feed, evaluator, utilization
        self._state, self._step_state, self._server, self._stop = state, step_state, server, stop
        self._folder = folder = RunFolder(Path(str(recipe.output.dir)))
        self._callbacks = CallbackHandler([*make_loggers(recipe, folder), *callbacks])
        self._checkpoints = CheckpointManager(
            self._engine, folder, recipe.output.keep, state.step, self._callbacks.save
        )
        self._eval_interval = _Interval(in_steps(recipe.train.eval_every, feed.steps_per_epoch))
        self._save_interval = _Interval(in_steps(recipe.output.save_every, feed.steps_per_epoch))
        self._export_interval = _Interval(in_steps(recipe.output.export_every, feed.steps_per_epoch))
        self._best = BestKeeper(recipe, state.best, self._export) if state.best else None
        self._start_time = time.monotonic()
        self._rollback: tuple[Savepoint, Any] | None = None
        """While the objective is at work, this has the engine's and the objective's state from before."""

    def run(self) -> str | None:
        """Trains, saves and exports. Returns the reason why the run has stopped early, if it has."""
        self._stop.note_training()
        status = "failed"
        with timeout.rescuing(self._save_after_failure):
            try:
                with reporting_lost_ranks():
                    self._state.due = run_on_rank0("train", self._start)
                    reason = self._finish(self._loop())
                status = "stopped" if reason else "finished"
                return reason
            except (Exception, SystemExit) as error:
                if (cause := self._save_after_failure(error)) is error:
                    raise
                raise cause from None
            finally:
                self._callbacks.end(status)  # after the save, since a logger's last upload may take long

    def _start(self) -> PendingWork:
        """Starts the callbacks on rank 0. Returns the checkpoint's pending work, less what has been done since."""
        state, folder = self._state, self._folder
        line = folder.metrics_of(state.step)
        evaluation = state.due.evaluation and self._evaluator.is_missing(state.step, line)
        metrics = state.due.metrics if evaluation or not line else None
        if metrics:
            folder.drop_metrics_of(state.step)
        state.due = PendingWork(metrics, evaluation, state.due.export and not self._export_folder.exists())
        self._callbacks.start(RunState(folder=folder.path, step=state.step, total_steps=state.total_steps))
        return state.due

    def _loop(self) -> str | None:
        """Takes steps until the last one, or until there is a reason to stop, which it returns."""
        state, train = self._state, self._recipe.train
        batches = self._feed.batches(state.step)
        unused = {step - state.step - 1 for step in train.skip_steps}
        batches = look_ahead(self._objective, islice(batches, max(state.total_steps - state.step, 0)), unused)
        if self._server:
            batches = with_next(batches, unused, self._step_state)
        profiler = Profiler(train.profile, state.step, state.total_steps, self._folder, self._engine.device)
        try:
            # The time limit waits for one step, or a job with a slow start would be requeued for ever.
            self._raise_if_signalled()
            if state.step == 0 and train.eval_on_start and self._evaluator.is_enabled:
                if self._callbacks_ask_to_stop():
                    return CALLBACK
                self._evaluate_baseline()
            self._evaluate_log_and_export()
            self._rank_resumed_step()
            while not state.is_finished:
                if self._callbacks_ask_to_stop():
                    return CALLBACK
                with profiler.around(state.step + 1):
                    status = self._step(batches)
                if status.is_save_done:
                    self._checkpoints.wait()  # raises the save's error, if it had one
                if state.is_finished or status.stop_reason:
                    self._save(keep_extra=True)  # an evaluation or an export may take longer than the job has left
                if status.stop_reason and not (state.is_finished and status.stop_reason == TIME_LIMIT):
                    profiler.write()
                    return status.stop_reason
                self._evaluate_log_and_export()
                if not state.is_finished and self._save_interval.is_due(state.step, status.elapsed):
                    self._save(wait=False)
                profiler.write()
        except Stopped as stopped:
            self._roll_back()
            return str(stopped)
        return None

    def _step(self, batches: Iterator[dict[str, Any]]) -> _StepStatus:
        """Trains on the next batch. The step counts as finished only once all ranks have reported their status."""
        state, train, start_time = self._state, self._recipe.train, time.perf_counter()
        step = state.step + 1
        with phase("data"):
            batch = next(batches)
        self._step_state.begin(step)
        self._utilization.begin_step()
        with self._savepoint():
            result = SKIPPED if step in train.skip_steps else self._update(step, batch)
            status = self._all_gather_status()
        state.step, state.updates = step, state.updates + (not result.skipped)
        is_eval_step = state.is_finished or self._eval_interval.is_due(step, status.elapsed)
        seconds = time.perf_counter() - start_time
        state.due = PendingWork(
            metrics=metrics_line(step, result, seconds, status.peak_memory, self._utilization.of_step(seconds)),
            evaluation=is_eval_step and self._evaluator.is_enabled,
            export=self._export_interval.is_due(step, status.elapsed),
        )
        if self._engine.rank == 0:
            self._folder.append_samples([{"step": step, **sample} for sample in self._step_state.samples])
        return status

    def _update(self, step: int, batch: dict[str, Any]) -> Result:
        engine, recipe = self._engine, self._recipe
        if engine.optimizer:
            self._state.schedule.apply(engine.optimizer, recipe.optimizer, self._state.updates)
        loss_scale = engine.loss_scale
        result = self._objective.step(batch)
        if not isinstance(result, Result):
            raise PlaitError(f"The objective's step returned a {type(result).__name__}; return what engine.step does.")
        if not is_finite(result, loss_scale):
            raise not_finite_error(result, step, self._feed.locations(step), recipe)
        if self._server:
            result = replace(result, metrics={**result.metrics, **self._server.pop_metrics()})
        if result.lr is not None and (recipe.optimizer.groups or is_code_reference(recipe.optimizer.name)):
            # The engine reports the first group of some rank, which depends on the layout.
            return replace(result, lr=self._state.schedule.rate(recipe.optimizer, self._state.updates))
        return result

    def _evaluate_baseline(self) -> None:
        """Evaluates the model before its first step, so that curves start there."""
        try:
            with self._evaluator.leaving_no_trace():
                scores = self._evaluator.run(0, self._raise_if_signalled)
        except NotFinite as error:  # a user's loss may have no value until the model has moved
            log.warning("%s The run goes on without a baseline.", error)
            return
        if scores and self._engine.rank == 0:
            self._folder.write_baseline(scores)
            self._callbacks.baseline(scores)
        if self._best:
            self._best.note_baseline(scores)

    def _rank_resumed_step(self) -> None:
        """A checkpoint may have been saved before its evaluation was ranked, or under another `output.best`."""
        step = self._state.step
        if self._best is None or self._best.state.last_step == step:
            return
        if self._best.state.last_step is None:
            with self._evaluator.leaving_no_trace():
                scores = self._evaluator.measure(step, self._raise_if_signalled)
        else:
            scores = run_on_rank0("train", lambda: self._folder.metrics_of(step))
        if "eval_loss" in scores:
            self._best.rank(step, scores, self._raise_if_signalled)

    def _evaluate_log_and_export(self) -> None:
        """Does the work that is pending after the last finished step."""
        due, scores = self._state.due, {}
        if due.evaluation:
            assert due.metrics
            with self._savepoint():
                scores = self._evaluator.run(self._state.step, self._raise_if_signalled)
            due.metrics |= scores
            due.evaluation = False
        self._log_metrics()
        if self._best and scores:  # only now, since the model's card quotes the line
            self._best.rank(self._state.step, scores, self._raise_if_signalled)
        if due.export:
            self._raise_if_signalled()
            self._export(self._export_folder)
            due.export = False

    def _finish(self, reason: str | None) -> str | None:
        """Saves the last step, and exports the model unless the run is to be resumed. Returns the final reason."""
        self._save()
        self._log_metrics()
        self._checkpoints.close()
        if reason and self._callbacks_ask_to_stop():
            reason = CALLBACK
        if reason is None or (reason == CALLBACK and self._state.step):  # whoever stops early wants the model
            if not self._state.updates:
                raise PlaitError(
                    "Every step was skipped, so nothing was trained. See `skipped` in the metrics: `empty` means that "
                    "a batch had no targets, as when GRPO drops every completion as truncated or without signal, and "
                    "`overflow` that fp16 didn't suffice, as train.precision=bf16 does."
                )
            self._export(self._folder.model)
        self._callbacks_ask_to_stop()  # raises a callback's error over the last step or checkpoint
        return reason

    # Output

    def _log_metrics(self) -> None:
        if (metrics := self._state.due.metrics) and self._engine.rank == 0:
            self._folder.append_metrics(metrics)
            self._state.due.metrics = None
            self._callbacks.step(metrics)

    def _save(self, wait: bool = True, keep_extra: bool = False) -> None:
        self._state.position = self._feed.position(self._state.step)
        extra = self._state.to_checkpoint(self._recipe, self._objective.state)
        self._checkpoints.save(self._state.step, extra, wait, keep_extra)

    def _export(self, folder: Path) -> None:
        recipe, step, steps = self._recipe.model_dump(mode="json"), self._state.step, self._state.total_steps
        self._engine.export(folder, dtype=self._recipe.output.dtype)
        has_images = PROCESSOR in self._state.digests
        run_on_rank0("train", lambda: write_card(folder, recipe, step, steps, self._folder.metrics, has_images))

    @property
    def _export_folder(self) -> Path:
        return self._folder.exports / f"step-{self._state.step}"

    # Agreement between the ranks. It takes a few numbers, so nothing is pickled unless a rank has an error.

    def _all_gather_status(self) -> _StepStatus:
        self._stop.note_training()
        peak, elapsed = memory.peak(self._engine.device), time.monotonic() - self._start_time
        status = [peak, elapsed, STOP_REASONS.index(self._stop.reason), self._checkpoints.is_idle]
        peaks, clocks, reasons, are_idle = zip(*all_gather_floats("train: status", lambda: status), strict=True)
        return _StepStatus(int(max(peaks)), clocks[0], _first_reason(reasons), all(are_idle))

    def _raise_if_signalled(self) -> None:
        signals = all_gather_floats("train: signals", lambda: [STOP_REASONS.index(self._stop.signal_name)])
        if name := _first_reason([signal for (signal,) in signals]):
            raise Stopped(name)

    def _callbacks_ask_to_stop(self) -> bool:
        """If a callback has failed instead, all ranks raise its error."""
        return bool(all_gather_floats("train: callbacks", lambda: [self._callbacks.should_stop()])[0][0])

    # Failures

    @contextmanager
    def _savepoint(self) -> Iterator[None]:
        """After an exception, `_roll_back` undoes what was done inside this, unless that was an update."""
        state = self._objective.state if self._engine.rank == 0 else None  # only rank 0's is saved
        self._rollback = Savepoint(self._engine), None if state is None else plain_copy("The objective's state", state)
        yield
        self._rollback = None

    def _roll_back(self) -> int | None:
        """Returns how many updates this rank is beyond the last finished step, or `None` in the middle of one."""
        if self._rollback is None:
            return 0
        (savepoint, state), self._rollback = self._rollback, None
        if (updates := savepoint.roll_back()) == 0:
            self._objective.state = state
        return updates

    def _save_after_failure(self, error: BaseException) -> BaseException:
        """Saves what can be saved. Returns the error to raise, which is another rank's if that caused this one."""
        if is_out_of_memory(error):
            traceback.clear_frames(error.__traceback__)  # they hold the failed pass's tensors
        if self._engine.device.type == "cuda":
            torch.cuda.set_device(self._engine.device)  # this may be another thread
        state = self._state
        step, updates = state.step, self._roll_back()
        cause, positions = gather_after_failure(error, (step, updates))
        try:
            if positions is None:
                raise PlaitError("the ranks can't reach each other")
            if updates is None or any(position != (step, updates) for position in positions):
                raise PlaitError("an update has left the weights half changed")
            if updates and step:
                # Updates can't be undone, and earlier steps must not be lost for that. So the failed step counts.
                state.step, state.updates = step + 1, state.updates + 1
                state.due = PendingWork(metrics_line(state.step, SKIPPED, 0, 0) | {"skipped": "failed"})
            self._save_last_step(cause)
        except Exception as failure:
            if self._folder.saved_steps()[:1] != [step] and step:
                log.warning("Step %d couldn't be saved: %s.", step, first_line(failure).rstrip("."))
        return cause

    def _save_last_step(self, cause: BaseException) -> None:
        state = self._state
        with suppress(Exception):  # an earlier save has failed, but this one may not
            self._checkpoints.wait()
        try:
            self._save(keep_extra=True)
        finally:
            with suppress(Exception):
                self._log_metrics()
        self._checkpoints.wait()
        if state.step:
            log.info("Step %d is saved, and `plait train %s` goes on from there.", state.step, self._folder.as_word)
        only_evaluation_failed = state.due.evaluation and state.is_finished and state.updates
        if run_on_rank0("train", lambda: only_evaluation_failed and not isinstance(cause, NotFinite)):
            self._export(self._folder.model)


def _first_reason(indices: Sequence[float]) -> str | None:
    return STOP_REASONS[int(next(filter(None, indices), 0))]


class _Interval:
    """Says when something is due: every so many steps, or, given a duration as text, every so often."""

    def __init__(self, every: int | str | None) -> None:
        self._every, self._last = every, 0.0

    def is_due(self, step: int, elapsed: float) -> bool:
        if not isinstance(self._every, str):
            return self._every is not None and step % self._every == 0
        if is_due := elapsed - self._last >= parse_duration(self._every):
            self._last = elapsed
        return is_due
