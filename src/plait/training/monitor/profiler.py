"""Records the step that `train.profile` names, and writes each rank's trace and a table of where the time goes."""

import gzip
import json
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile

from plait import phases
from plait.distributed.sync import all_gather_call, run_on_all, run_on_rank0, run_with_heartbeat
from plait.errors import PlaitError, first_line
from plait.training.monitor.trace_summary import TraceSummary, format_table, summarize_trace
from plait.training.run.folder import RunFolder, replace_file

log = logging.getLogger("plait")

_WARM_UP = 2
"""The first steps compile, make the optimizer's state and grow the heap."""
_SILENT = "6"
"""Kineto announces each rank's start and stop at a level above its errors, which only a GPU's tracing has."""


class Profiler:
    def __init__(self, wanted: bool | int, done: int, steps: int, folder: RunFolder, device: torch.device) -> None:
        self._step = min(done + _WARM_UP + 1, steps) if wanted is True else int(wanted)
        self._folder, self._device = folder.profile(self._step), device
        self._recorded: profile | None = None
        is_missed = self._step and done < steps and not done < self._step <= steps
        if is_missed and dist.get_rank() == 0 and not self._folder.exists():
            log.warning("train.profile=%s has no effect: steps %d to %d are to run.", wanted, done + 1, steps)

    @contextmanager
    def around(self, step: int) -> Iterator[None]:
        """Records the step inside it, if that is the one to profile."""
        if step != self._step:
            yield
            return
        if self._device.type == "cpu":
            os.environ.setdefault("KINETO_LOG_LEVEL", _SILENT)
        activities = [ProfilerActivity.CPU]
        if self._device.type == "cuda":
            activities.append(ProfilerActivity.CUDA)
        recording = profile(activities=activities)
        with ExitStack() as stack:

            def start() -> None:
                self._synchronize()
                with warnings.catch_warnings(action="ignore"):  # about cycles, of which there is one
                    stack.enter_context(recording)

            run_on_all("train", start)  # or a slow start would look like a slow rank
            with phases.marking():
                yield
                self._synchronize()
        self._recorded = recording

    def write(self) -> None:
        """Writes the profile if a step has just been recorded. One that can't be written doesn't end the run."""
        if (recorded := self._recorded) is None:
            return
        self._recorded = None
        summary = run_with_heartbeat("train", lambda: _write_trace(recorded, self._folder))
        ranks = all_gather_call("train", lambda: summary)
        run_on_rank0("train", lambda: self._write_table(ranks))

    def _write_table(self, ranks: list[TraceSummary | str]) -> None:
        try:
            if failure := next((rank for rank in ranks if isinstance(rank, str)), None):
                raise PlaitError(failure)
            text = format_table(self._step, [rank for rank in ranks if isinstance(rank, TraceSummary)])
            log.info("%s\n\nThe table and the traces are in %s", text, self._folder)
            replace_file(self._folder / "table.txt", f"{text}\n")
        except PlaitError as error:
            log.warning("The profile of step %d is not whole, and the run goes on: %s", self._step, error)

    def _synchronize(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)


def _write_trace(recorded: profile, folder: Path) -> TraceSummary | str:
    """Writes this rank's trace. Returns its summary, or what went wrong."""
    file = folder / f"rank-{dist.get_rank()}.json.gz"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        recorded.export_chrome_trace(str(file))
        with gzip.open(file, "rt", encoding="utf-8", errors="replace") as text:
            return summarize_trace(json.load(text, strict=False))
    except (OSError, RuntimeError, ValueError) as error:
        return f"{file}: {first_line(error)}"
