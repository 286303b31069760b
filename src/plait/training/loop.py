"""The steps of a run, and what the ranks agree to do between them."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from math import isfinite
from pathlib import Path
from typing import Any, NamedTuple

from plait.data.dataset import Dataset
from plait.distributed import memory
from plait.distributed.collectives import everywhere, from_first, together
from plait.engine.engine import updates_of
from plait.engine.results import Result
from plait.errors import PlaitError, RankLost
from plait.phases import phase
from plait.training.checkpoints import Saver
from plait.training.durations import Cadence
from plait.training.evaluation import evaluate
from plait.training.journal import Journal
from plait.training.loggers.choice import Loggers
from plait.training.model_card import write_card
from plait.training.objectives.objective import Objective
from plait.training.observer import Observer
from plait.training.profile.profiler import Profiler
from plait.training.progress import Progress
from plait.training.recipe import Recipe
from plait.training.rewards import RewardFailed
from plait.training.run_folder import RunFolder
from plait.training.stopping import CALLBACK, Stop

log = logging.getLogger("plait")


class _News(NamedTuple):
    """What a rank tells the others after a step."""

    peak_memory: int
    clock: float
    stop_reason: str | None
    has_saved: bool


class Loop:
    def __init__(
        self,
        objective: Objective,
        journal: Journal,
        recipe: Recipe,
        folder: RunFolder,
        progress: Progress,
        observer: Observer,
        stop: Stop,
    ) -> None:
        self._objective, self._journal = objective, journal
        self._engine, self._recipe, self._folder = objective.engine, recipe, folder
        self._progress, self._observer, self._stop = progress, observer, stop
        self._saver = Saver(self._engine, folder, recipe.output.keep, progress.step, observer.saved)
        self._loggers = Loggers(recipe, folder)
        self._asks_observer = from_first("train", lambda: observer.has_a_say)
        self._saves, self._exports = Cadence(recipe.output.save_every), Cadence(recipe.output.export_every)
        self._began = time.monotonic()

    def run(self, rows: Dataset, eval_rows: Dataset | None) -> str | None:
        """Returns why it has stopped early, if it has."""
        progress = self._progress
        # The last good state may be on its way to the disk. Loggers close after it, since an upload may take long.
        with ExitStack() as loggers, _on_failure(self._saver.wait):
            with ExitStack() as display:
                from_first("train", lambda: self._begin(loggers, display))
                reason = self._steps(rows, eval_rows)
            self._save(wait=True)
            self._saver.close()
        is_finished = progress.step == progress.steps
        if is_finished or (reason == CALLBACK and progress.step):  # whoever stops early wants the model
            if not progress.updates:
                log.warning("Every step was skipped, so the weights are unchanged. See `skipped` in the metrics.")
            self._export(self._folder.model)
        self._ask_observer()  # for an error over the last checkpoint
        return None if is_finished else reason

    def _begin(self, loggers: ExitStack, display: ExitStack) -> None:
        done, steps = self._progress.step, self._progress.steps
        loggers.enter_context(self._loggers.opened(done, steps))
        self._observer.started(self._folder.path, done, steps)
        display.enter_context(self._observer.training(done, steps))

    def _steps(self, rows: Dataset, eval_rows: Dataset | None) -> str | None:
        progress, train = self._progress, self._recipe.train
        batches = rows.epochs(train.batch_size, self._recipe.data.shuffle, train.seed, skipped=progress.step)
        profiler = Profiler(train.profile, progress.step, progress.steps, self._folder, self._engine.device)
        self._stop.note_training()
        # The time limit waits for one step, or a job with a slow start would be requeued for ever.
        reason = next(filter(None, together("train", lambda: self._stop.signal_name)), None)
        reason = self._ask_observer() or reason
        while progress.step < progress.steps and reason is None:
            with profiler.around(progress.step + 1):
                began = time.perf_counter()
                with phase("data"):
                    batch = next(batches)
                result = self._step(batch)
                news = self._agree()
                metrics = _metrics(progress.step, result, time.perf_counter() - began, news.peak_memory)
            is_last, reason = progress.step == progress.steps, news.stop_reason
            if eval_rows and (is_last or progress.step % (train.eval_every or progress.steps) == 0):
                metrics |= self._evaluate(eval_rows, metrics)
            everywhere("train", partial(self._record, metrics))
            self._store(news, goes_on=not (is_last or reason))
            profiler.write()
            reason = self._ask_observer() or reason
        return reason

    def _ask_observer(self) -> str | None:
        """The reason to stop, if it wants to."""
        with _on_failure(partial(self._save, wait=True)):
            return CALLBACK if self._asks_observer and from_first("train", self._observer.wants_stop) else None

    def _step(self, batch: dict[str, Any]) -> Result:
        engine, progress = self._engine, self._progress
        for group in engine.optimizer.param_groups if engine.optimizer else ():
            group["lr"] = progress.schedule.rate(self._recipe.optimizer, progress.updates)
        self._journal.turn_to(progress.step + 1)
        updates = updates_of(engine)
        try:
            result = self._objective.step(batch)
        except RewardFailed:
            if updates_of(engine) == updates and self._objective.state is None:  # the step has changed nothing yet
                self._save(wait=True)
            raise
        if not isinstance(result, Result):
            raise PlaitError(f"The objective's step returned a {type(result).__name__}; return what engine.step does.")
        _stop_unless_finite(result, progress.step + 1, engine.precision)
        progress.step += 1
        progress.updates += not result.skipped
        return result

    def _evaluate(self, rows: Dataset, metrics: dict[str, Any]) -> dict[str, float]:
        def keep_the_step() -> None:
            everywhere("train", partial(self._record, metrics))
            self._save(wait=True)

        with _on_failure(keep_the_step):
            means, _ = evaluate(self._objective, rows, self._recipe.train.batch_size, f"after step {metrics['step']}")
        return {f"eval_{name}": mean for name, mean in means.items()}

    def _agree(self) -> _News:
        self._stop.note_training()
        own = _News(
            memory.peak(self._engine.device), time.monotonic() - self._began, self._stop.reason, self._saver.is_idle
        )
        peaks, clocks, reasons, have_saved = zip(*together("train", lambda: own), strict=True)
        return _News(max(peaks), clocks[0], next(filter(None, reasons), None), all(have_saved))

    def _record(self, metrics: dict[str, Any]) -> None:
        samples = [{"step": metrics["step"], **sample} for sample in self._journal.samples]
        if self._engine.rank == 0:
            self._folder.append_samples(samples)
            self._folder.append_metrics(metrics)
            self._loggers.log(metrics)
            self._observer.stepped(metrics)

    def _store(self, news: _News, goes_on: bool) -> None:
        """The export comes first, so that a run resumed from this step hasn't missed it."""
        step = self._progress.step
        if news.has_saved:
            self._saver.wait()  # for its error
        if self._exports.is_due(step, news.clock):
            with _on_failure(partial(self._save, wait=True)):  # nothing is wrong with the run's own state
                self._export(self._folder.exports / f"step-{step}")
        if goes_on and self._saves.is_due(step, news.clock):
            self._save(wait=False)

    def _export(self, folder: Path) -> None:
        recipe, step, steps = self._recipe.model_dump(mode="json"), self._progress.step, self._progress.steps
        self._engine.export(folder, dtype=self._recipe.output.dtype)
        from_first("train", lambda: write_card(folder, recipe, step, steps, self._folder.metrics))

    def _save(self, wait: bool) -> None:
        extra = self._progress.as_extra(self._recipe) | {"objective": self._objective.state}
        extra["first_weights"] = self._journal.first_weights
        self._saver.save(self._progress.step, extra, wait)


@contextmanager
def _on_failure(rescue: Callable[[], None]) -> Iterator[None]:
    """`rescue` takes all ranks, so it isn't tried once one is lost. The first error is the one that is raised."""
    try:
        yield
    except PlaitError as error:
        if not isinstance(error, RankLost):
            with suppress(PlaitError):
                rescue()
        raise


def _metrics(step: int, result: Result, seconds: float, peak_memory: int) -> dict[str, Any]:
    metrics = {
        "step": step,
        "loss": result.loss,
        "grad_norm": result.grad_norm,
        "lr": result.lr,
        "tokens": result.tokens,
    }
    metrics |= {"seconds": seconds, "peak_memory": peak_memory}
    metrics |= {name: float(value) for name, value in result.metrics.items() if name not in metrics}
    return metrics | ({"skipped": "empty" if result.empty else "overflow"} if result.skipped else {})


def _stop_unless_finite(result: Result, step: int, precision: str) -> None:
    """In fp16 a gradient that overflows only lowers the loss scale."""
    if isfinite(result.loss) and (precision == "fp16" or isfinite(result.grad_norm or 0)):
        return
    what = f"gradient norm is {result.grad_norm}" if isfinite(result.loss) else f"loss is {result.loss}"
    remedy = "check the model's weights" if step == 1 else "try a lower optimizer.lr"
    precise = ", or set train.precision=bf16" if precision == "fp16" else ""
    raise PlaitError(
        f"At step {step} the {what}, which is not finite, so the run has stopped. "
        f"For a run in a new output.dir, {remedy}{precise}."
    )
