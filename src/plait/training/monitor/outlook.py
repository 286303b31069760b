"""What a run says as it starts: how much it trains, on how much, and when it expects to end."""

import logging
from datetime import datetime, timedelta
from statistics import fmean
from typing import Any

from plait.data.dataset import Dataset
from plait.engine.engine import Engine, count_parameters
from plait.training.callbacks import Callback, RunState
from plait.training.data_stats import format_count
from plait.training.run.folder import RunFolder

log = logging.getLogger("plait")

_STEPS_TIMED, _SECONDS_TIMED = 4, 10
"""The end is estimated once either is reached."""


class Outlook(Callback):
    def __init__(self, engine: Engine, rows: Any, batch_size: int, evaluates: bool) -> None:
        self._engine, self._rows, self._batch_size, self._evaluates = engine, rows, batch_size, evaluates
        self._seconds: list[float] = []
        self._has_estimated = False

    def on_start(self, run: RunState) -> None:
        if run.step == run.total_steps:
            return
        trainable, total = count_parameters(self._engine)
        log.info("Parameters: %s trainable of %s (%.3g%%).", f"{trainable:,}", f"{total:,}", 100 * trainable / total)
        length, tokens = self._length(run.total_steps)
        log.info("Length: %s.", length)
        counts = {"trainable": trainable, "parameters": total, "steps": run.total_steps, "tokens": tokens}
        RunFolder(run.folder).write_outlook(counts)

    def on_step(self, run: RunState, metrics: dict[str, Any]) -> None:
        left = run.total_steps - run.step
        if self._has_estimated or not left or "skipped" in metrics:
            return
        self._seconds.append(metrics["seconds"])
        timed = self._seconds[1:]  # the first step compiles, and allocates the optimizer's state
        if len(timed) >= _STEPS_TIMED or sum(timed) >= _SECONDS_TIMED or left == 1:
            self._has_estimated, each = True, fmean(timed or self._seconds)
            besides = ", plus the evaluations" if self._evaluates else ""
            log.info("Expected end: %s, at %.3g s a step%s.", _time_in(left * each), each, besides)

    def _length(self, steps: int) -> tuple[str, int]:
        """Describes the run's length. Returns its tokens too, or 0 if they aren't known."""
        rows = self._rows
        things = rows.reads if rows.reads in ("pairs", "prompts") else "rows"
        length = f"{format_count(steps, 'steps')} of {format_count(self._batch_size, things)}"
        if not isinstance(rows, Dataset):
            return f"{length}, whose tokens are counted as they stream in", 0
        whole, rest = divmod(steps, rows.steps_per_epoch(self._batch_size))  # an epoch's last step may be short
        epochs = whole + rest * self._batch_size / sum(rows.samples_per_epoch)
        tokens = round(epochs * sum(rows.samples_per_epoch) * rows.mean_tokens())
        length += f", which is {epochs:.3g} epoch{'s' * (epochs != 1)} and about {format_count(tokens, 'tokens')}"
        return (f"{length} before their completions", 0) if things == "prompts" else (length, tokens)


def _time_in(seconds: float) -> str:
    now = datetime.now().astimezone()
    wait = timedelta(seconds=min(round(seconds), 10**10))  # train.steps may stand for "until the time limit"
    end = now + wait
    return f"{end:%H:%M} (in {wait})" if end.date() == now.date() else f"{end:%Y-%m-%d %H:%M} (in {wait})"
