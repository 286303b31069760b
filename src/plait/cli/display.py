"""What the command shows on standard error: remarks, progress and errors."""

import logging
import os
import sys
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from io import StringIO
from typing import IO, Any, cast

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Column

from plait.errors import PlaitError, RankLost, printable
from plait.tools.check.verdict import Verdict, as_json_line
from plait.training.callbacks import Observer

_SECONDS_BETWEEN_LINES = 10
_STEPS_AVERAGED = 20
_SHOWN = ("accuracy", "reward", "kl")


class _Stderr:
    """A run outlives its display: a terminal that closes, a `tee` that got the same signal, or a log on a full disk."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @property
    def _stream(self) -> Any:
        return getattr(sys.stderr, "rich_proxied_file", sys.stderr) or StringIO()  # a bar puts a proxy in its place

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError:
            # Whoever else writes there, as Python does when it exits, would fail too.
            os.dup2(null := os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
            os.close(null)
        return len(text)


@cache
def console() -> Console:
    return Console(file=cast(IO[str], _Stderr()), markup=False, emoji=False, highlight=False)


def show(text: str, style: str | None = None) -> None:
    console().print(printable(text), style=style, soft_wrap=True)


def described(scores: Mapping[str, float]) -> str:
    def form(name: str) -> str:
        return "," if isinstance(scores[name], int) else ".2f" if name == "perplexity" else "z.4f"

    return printable("  ".join(f"{name} {value:{form(name)}}" for name, value in scores.items()))


class _Remarks(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        show(record.getMessage(), "yellow" if record.levelno >= logging.WARNING else None)


class Display(Observer):
    """A bar on a terminal; elsewhere, as in a job's log, a line every few seconds."""

    def enter_process(self) -> None:
        log = logging.getLogger("plait")
        log.handlers, log.propagate = [_Remarks()], False
        log.setLevel(log.level or logging.INFO)

    @contextmanager
    def training(self, done: int, steps: int) -> Iterator[None]:
        self._steps, self._last_line = steps, float("-inf")
        self._recent: deque[Mapping[str, Any]] = deque(maxlen=_STEPS_AVERAGED)
        columns = (
            MofNCompleteColumn(table_column=Column(no_wrap=True, min_width=2 * len(str(steps)) + 1)),
            BarColumn(bar_width=20),
            TextColumn("{task.description}", table_column=Column()),
        )
        with Progress(*columns, console=console(), auto_refresh=False, disable=not console().is_terminal) as self._bar:
            self._task = self._bar.add_task("", total=steps, completed=done)
            yield

    def stepped(self, metrics: Mapping[str, Any]) -> None:
        self._recent.append(metrics)
        step, seconds = metrics["step"], sum(recent["seconds"] for recent in self._recent)
        speed = sum(recent["tokens"] for recent in self._recent) / seconds
        left = timedelta(seconds=round((self._steps - step) * seconds / len(self._recent)))
        loss = f"skipped ({metrics['skipped']})" if "skipped" in metrics else f"loss {metrics['loss']:z.4f}"
        loss = "  ".join([loss, *(f"{name} {metrics[name]:z.4f}" for name in _SHOWN if name in metrics)])
        status = f"{loss}  {speed:,.0f} tokens/s  {metrics['peak_memory'] / 2**30:.2f} GiB  {left} left"
        if console().is_terminal:
            self._bar.update(self._task, completed=step, description=status, refresh=True)
        elif step == self._steps or time.monotonic() > self._last_line + _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            show(f"step {step}/{self._steps}  {status}")
        if scores := {name.removeprefix("eval_"): metrics[name] for name in metrics if name.startswith("eval_")}:
            show(f"step {step}/{self._steps}  eval {described(scores)}")


def print_verdict(verdict: Verdict, as_json: bool) -> None:
    """A launcher ends all ranks as soon as one fails, so none leaves before the report is out."""
    import torch.distributed as dist

    from plait.distributed import job
    from plait.distributed.sync import all_gather_call

    report = as_json_line(verdict) if as_json else "\n".join(map(printable, str(verdict).splitlines()))
    if not job.running_ranks():
        print(report)
    elif verdict.errors:
        if dist.get_rank() == 0:
            print(report, flush=True)
        with suppress(RankLost):
            all_gather_call("check", lambda: None)
    else:  # only a rank that has crashed knows why, and rank 0 may still wait for it
        if job.should_show_error():
            print(report, flush=True)
        job.fail(PlaitError(verdict.first_difference), 1)
