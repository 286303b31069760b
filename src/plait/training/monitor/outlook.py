"""What a run says as it starts: how much it trains, on how much, and when it expects to end."""

import logging
from datetime import datetime, timedelta
from statistics import fmean
from typing import Any

from plait.data.dataset import Dataset
from plait.engine.engine import Engine, count_parameters
from plait.training.callbacks import Callback, RunState
from plait.training.data_stats import format_count

log = logging.getLogger("plait")

_STEPS_TIMED, _SECONDS_TIMED = 4, 10
"""The end is estimated once either is reached."""


class Outlook(Callback):
    def __init__(self, engine: Engine, rows: object, batch_size: int, evaluates: bool) -> None:
        self._engine, self._rows, self._batch_size, self._evaluates = engine, rows, batch_size, evaluates
        self._seconds: list[float] = []
        self._has_estimated = False

    def on_start(self, run: RunState) -> None:
        if run.step == run.total_steps:
            return
        trainable, total = count_parameters(self._engine)
        log.info("Parameters: %s trainable of %s (%.3g%%).", f"{trainable:,}", f"{total:,}", 100 * trainable / total)
        log.info("Length: %s.", self._length(run.total_steps))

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

    def _length(self, steps: int) -> str:
        rows = self._rows
        things = {"pairs": "pairs", "prompts": "prompts"}.get(getattr(rows, "reads", ""), "rows")
        length = f"{format_count(steps, 'steps')} of {format_count(self._batch_size, things)}"
        if not isinstance(rows, Dataset):
            return f"{length}, whose tokens are counted as they stream in"
        epochs = steps / rows.steps_per_epoch(self._batch_size)
        tokens = format_count(round(epochs * rows.tokens_per_epoch()), "tokens")
        besides = " before their completions" if things == "prompts" else ""
        return f"{length}, which is {epochs:.3g} epoch{'s' * (epochs != 1)} and about {tokens}{besides}"


def _time_in(seconds: float) -> str:
    now = datetime.now().astimezone()
    wait = timedelta(seconds=min(round(seconds), 10**10))  # train.steps may stand for "until the time limit"
    end = now + wait
    return f"{end:%H:%M} (in {wait})" if end.date() == now.date() else f"{end:%Y-%m-%d %H:%M} (in {wait})"
