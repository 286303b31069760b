"""Writes TensorBoard's event files, one for each start of a run."""

import os
import time
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from plait.config.recipe import Recipe
from plait.training.callbacks import Callback, RunState
from plait.training.monitor.metrics import curve_name, curve_values, read_metrics
from plait.training.run.folder import RunFolder

_FILE = "events.out.tfevents.{}.plait"
_LENGTH_BYTES, _CHECKSUM_BYTES = 8, 4


class TensorBoardLogger(Callback):
    """This doesn't use `SummaryWriter`, whose thread would hide a full disk, and lose the last steps to a kill."""

    def __init__(self, folder: RunFolder, recipe: Recipe) -> None:
        self._folder = folder

    def on_start(self, run: RunState) -> None:
        folder = self._folder
        # A resumed run may still owe the line of its last step, whose old event then has to go too.
        done = run.step if folder.metrics_of(run.step) else run.step - 1
        folder.tensorboard.mkdir(exist_ok=True)
        earlier = sorted(folder.tensorboard.glob(_FILE.format("[0-9]" * 6)))
        logged = max((_truncate_after(file, done) for file in earlier), default=-1)
        number = int(earlier[-1].name.split(".")[-2]) + 1 if earlier else 1
        self._records = RecordWriter((folder.tensorboard / _FILE.format(f"{number:06}")).open("xb"))
        self._write(file_version="brain.Event:2")
        # A TensorBoard that is running has already read the steps that were removed, and this makes it drop them.
        self._write(step=logged + 1, session_log=SessionLog(status=SessionLog.START))
        if logged < done:
            for metrics in chain([folder.read_baseline()], read_metrics(folder.metrics)):
                if metrics and metrics["step"] > logged:
                    self.on_step(run, metrics)

    def on_baseline(self, run: RunState, metrics: dict[str, Any]) -> None:
        self.on_step(run, metrics | {"step": 0})

    def on_step(self, run: RunState, metrics: dict[str, Any]) -> None:
        values = [
            Summary.Value(tag=curve_name(key), simple_value=value) for key, value in curve_values(metrics).items()
        ]
        self._write(step=metrics["step"], summary=Summary(value=values))

    def on_end(self, run: RunState, status: str) -> None:
        self._records.close()

    def _write(self, **fields: Any) -> None:
        self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._records.flush()


def _truncate_after(file: Path, step: int) -> int:
    """Removes later steps, which will run again, and a record that a kill has torn. Returns the last step, or -1."""
    size, kept, last = file.stat().st_size, 0, -1
    with file.open("rb") as stream, suppress(DecodeError):
        while header := stream.read(_LENGTH_BYTES + _CHECKSUM_BYTES):
            length = int.from_bytes(header[:_LENGTH_BYTES], "little")
            if not length or stream.tell() + length + _CHECKSUM_BYTES > size:
                break
            event = Event.FromString(stream.read(length))
            if event.step > step and not event.HasField("file_version"):
                break
            kept, last = stream.seek(_CHECKSUM_BYTES, os.SEEK_CUR), event.step if event.HasField("summary") else last
    if kept < size:
        os.truncate(file, kept)
    return last
