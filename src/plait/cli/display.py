"""Shows the command's log, progress and errors on standard error, and prints a check's verdict."""

import logging
import os
import sys
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from functools import cache
from io import StringIO
from typing import IO, Any, cast

from rich.cells import cell_len
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Column

from plait.errors import PlaitError, RankLost, printable
from plait.tools.check.verdict import Verdict, as_json_line
from plait.training.callbacks import Callback, RunState

_SECONDS_BETWEEN_LINES = 10
_STEPS_AVERAGED = 20
_SHOWN = ("accuracy", "reward", "kl")
_DETAILS = ("truncated_share", "entropy", "no_signal_share", "clip_share")
"""A log's line has them all, after each of several rewards. A terminal has those that fit beside the bar."""
_BAR_WIDTH = 20


class _Stderr:
    """Standard error that never fails, so a run outlives a closed terminal, a dead `tee` or a log on a full disk."""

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
    """Prints text on standard error, with any control characters spelt out."""
    console().print(printable(text), style=style, soft_wrap=True)


def format_scores(scores: Mapping[str, float]) -> str:
    def form(name: str) -> str:
        return "," if isinstance(scores[name], int) else ".2f" if name == "perplexity" else "z.4f"

    return printable("  ".join(f"{name} {value:{form(name)}}" for name, value in scores.items()))


class _LogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        show(record.getMessage(), "yellow" if record.levelno >= logging.WARNING else None)


def set_up_logging() -> None:
    """Shows plait's log on standard error. The command and each of its ranks call this first."""
    log = logging.getLogger("plait")
    log.handlers, log.propagate = [_LogHandler()], False
    log.setLevel(log.level or logging.INFO)
    # peft imports bitsandbytes, which then warns that it lacks a kernel for inference that no run needs.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)


class ProgressBar(Callback):
    """Shows a bar on a terminal. Elsewhere, as in a job's log, it prints a line every few seconds."""

    def on_start(self, run: RunState) -> None:
        steps, self._last_line = run.total_steps, float("-inf")
        self._recent: deque[Mapping[str, Any]] = deque(maxlen=_STEPS_AVERAGED)
        columns = (
            MofNCompleteColumn(table_column=Column(no_wrap=True, min_width=2 * len(str(steps)) + 1)),
            BarColumn(bar_width=_BAR_WIDTH),
            TextColumn("{task.description}", markup=False, table_column=Column()),
        )
        self._bar = Progress(*columns, console=console(), auto_refresh=False, disable=not console().is_terminal)
        self._bar.start()
        self._task = self._bar.add_task("", total=steps, completed=run.step)

    def on_step(self, run: RunState, metrics: dict[str, Any]) -> None:
        self._recent.append(metrics)
        step, seconds = metrics["step"], sum(recent["seconds"] for recent in self._recent)
        speed = sum(recent["tokens"] for recent in self._recent) / seconds
        left = timedelta(seconds=round((run.total_steps - step) * seconds / len(self._recent)))
        loss = f"skipped ({metrics['skipped']})" if "skipped" in metrics else f"loss {metrics['loss']:z.4f}"
        loss = "  ".join([loss, *(f"{name} {metrics[name]:z.4f}" for name in _SHOWN if name in metrics)])
        status = f"{loss}  {speed:,.0f} tokens/s  {metrics['peak_memory'] / 2**30:.2f} GiB  {left} left"
        mfu = sum(recent["mfu"] * recent["seconds"] for recent in self._recent if "mfu" in recent) / seconds
        details = [*_details(metrics), f"  mfu {mfu:.1%}"]
        if console().is_terminal:
            room = console().width - _BAR_WIDTH - 2 * len(str(run.total_steps)) - 3
            for detail in details:
                status += detail if cell_len(status + detail) <= room else ""
            self._bar.update(self._task, completed=step, description=status, refresh=True)
        elif step == run.total_steps or time.monotonic() > self._last_line + _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            show(f"step {step}/{run.total_steps}  {status}{''.join(details)}")

    def on_baseline(self, run: RunState, metrics: dict[str, Any]) -> None:
        self.on_evaluate(run, metrics)

    def on_evaluate(self, run: RunState, metrics: dict[str, Any]) -> None:
        scores = {name.removeprefix("eval_"): value for name, value in metrics.items()}
        show(f"step {run.step}/{run.total_steps}  eval {format_scores(scores)}")

    def on_end(self, run: RunState, status: str) -> None:
        self._bar.stop()


def _details(metrics: Mapping[str, Any]) -> list[str]:
    rewards = [name for name in metrics if name.startswith("reward/")]
    names = [*(rewards if rewards[1:] else ()), *_DETAILS]
    return [printable(f"  {name} {metrics[name]:z.3f}") for name in names if metrics.get(name) is not None]


def print_verdict(verdict: Verdict, as_json: bool) -> None:
    """Prints once for all ranks. A launcher ends all ranks as soon as one fails, so none leaves before that."""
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
