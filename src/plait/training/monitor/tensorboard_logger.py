"""Writes TensorBoard's event files, one for each start of a run."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, groupby
from pathlib import Path
from textwrap import indent
from typing import Any

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary, SummaryMetadata
from tensorboard.compat.proto.tensor_pb2 import TensorProto
from tensorboard.summary.writer.record_writer import RecordWriter

from plait.config.recipe import Recipe
from plait.errors import printable
from plait.training.callbacks import Callback, RunState
from plait.training.monitor.metrics import curve_name, curve_values, read_metrics
from plait.training.monitor.samples import PromptSamples, Sample
from plait.training.run.folder import RunFolder

_FILE = "events.out.tfevents.{}.plait"
_LENGTH_BYTES, _CHECKSUM_BYTES = 8, 4


class TensorBoardLogger(Callback):
    """This doesn't use `SummaryWriter`, whose thread would hide a full disk, and lose the last steps to a kill."""

    def __init__(self, folder: RunFolder, recipe: Recipe) -> None:
        self._folder, self._samples = folder, PromptSamples(folder.samples, recipe.model_dump())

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
        if metrics["step"] == 1 and self._samples.count(0) and not self._folder.baseline.exists():
            self.on_baseline(run, {})
        values = [
            Summary.Value(tag=curve_name(key), simple_value=value) for key, value in curve_values(metrics).items()
        ]
        values += _texts(self._samples.of(metrics["step"]))
        self._write(step=metrics["step"], summary=Summary(value=values))

    def on_end(self, run: RunState, status: str) -> None:
        self._records.close()

    def _write(self, **fields: Any) -> None:
        self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._records.flush()


def _texts(samples: list[Sample]) -> Iterator[Any]:
    """Yields one text for each prompt. TensorBoard reads it as Markdown, in which what is indented stays as it is."""
    metadata = SummaryMetadata(plugin_data=SummaryMetadata.PluginData(plugin_name="text"))
    for number, group in groupby(samples, key=lambda sample: sample.number):
        own = list(group)
        parts = [("Prompt", own[0].prompt), *(("Completion", sample.completion) for sample in own)]
        text = "\n\n".join(f"**{title}**\n\n{indent(printable(part), '    ')}" for title, part in parts)
        tensor = TensorProto(dtype="DT_STRING", string_val=[text.encode()])
        yield Summary.Value(tag=f"samples/{number}", tensor=tensor, metadata=metadata)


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
