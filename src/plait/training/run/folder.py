"""A run's folder: its recipe, its metrics and its status, and the lock that keeps a second run out."""

import json
import math
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import count
from pathlib import Path
from secrets import token_hex
from typing import Any, Literal

import yaml

from plait.config.recipe import Recipe
from plait.config.user_code import user_files_in
from plait.distributed.interrupts import Stopped
from plait.errors import PlaitError, RankLost, Refusal, first_line, writing
from plait.training.monitor.metrics import read_metrics
from plait.training.run.lock import LEASE_FILE, LOCK_FILE, locked

_SECONDS_FOR_THE_DYING = 2
"""The ranks of a run that was killed a moment ago may still hold the lock."""


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def new(cls, model: str) -> "RunFolder":
        """Named now and made later, since a refusal leaves nothing behind."""
        return cls(Path("runs", f"{Path(model).name}-{datetime.now():%Y%m%d-%H%M%S}-{token_hex(2)}").absolute())

    @property
    def as_word(self) -> str:
        """For a command that a message suggests."""
        return shlex.quote(str(self.path))

    @property
    def recipe(self) -> Path:
        return self.path / "recipe.yaml"

    @property
    def choices(self) -> Path:
        return self.path / "choices.json"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def samples(self) -> Path:
        return self.path / "samples.jsonl"

    @property
    def status(self) -> Path:
        return self.path / "status.json"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    @property
    def wandb(self) -> Path:
        return self.path / "wandb"

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def exports(self) -> Path:
        return self.path / "exports"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step}"

    def profile(self, step: int) -> Path:
        return self.path / "profiles" / f"step-{step}"

    def saved_steps(self) -> list[int]:
        """Newest first."""
        names = (re.fullmatch(r"step-(0|[1-9]\d*)", path.name) for path in self.checkpoints.glob("step-*"))
        return sorted((int(name[1]) for name in names if name), reverse=True)

    def holds_a_run(self) -> bool:
        """Refuses a folder that can't be written to, or that holds anything else."""
        existing = next(path for path in (self.path, *self.path.parents) if path.exists())
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise Refusal(
                f"output.dir={self.path} can't be made: {existing} is not a folder that can be written to. "
                "Choose another."
            )
        lock = self.path / LOCK_FILE
        # A user's own folder may well have a recipe.yaml.
        if self.recipe.exists() and any(map(Path.exists, (lock, self.status, self.checkpoints))):
            return True
        own = (lock, self.path / LEASE_FILE, self.status, self.report, *map(_unfinished, (self.status, self.recipe)))
        leftovers = own if lock.exists() else ()
        if any(path not in leftovers for path in self.path.glob("*")):
            free = next(other for number in count(2) if not (other := Path(f"{self.path}-{number}")).exists())
            raise Refusal(
                f"output.dir={self.path} already holds other files. Choose a new folder, such as output.dir={free}."
            )
        return False

    def locked(self, patience: float = _SECONDS_FOR_THE_DYING) -> AbstractContextManager[None]:
        return locked(self.path, patience)

    def write_recipe(self, recipe: Recipe) -> None:
        replace_file(self.recipe, yaml.safe_dump(recipe.model_dump(), sort_keys=False, allow_unicode=True))

    def write_choices(self, choices: Mapping[str, Any]) -> None:
        """Those of the recipe's settings that a rule gave, and not the user."""
        replace_file(self.choices, json.dumps(choices, indent=2) + "\n")

    def read_choices(self) -> dict[str, Any]:
        return _read_json(self.choices)

    def append_metrics(self, metrics: Mapping[str, Any]) -> None:
        """JSON has no infinity, so the norm of an fp16 step that overflowed is null."""
        finite = {key: None if _is_unbounded(value) else value for key, value in metrics.items()}
        with writing("The metrics", self.metrics), self.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(finite) + "\n")

    def append_samples(self, samples: Sequence[Mapping[str, Any]]) -> None:
        if samples:
            with writing("The samples", self.samples), self.samples.open("a", encoding="utf-8") as file:
                file.writelines(json.dumps(sample) + "\n" for sample in samples)

    def flush_metrics(self) -> None:
        """Before a save, which matters more."""
        with suppress(OSError), self.metrics.open("a") as file:
            os.fsync(file.fileno())

    def metrics_of(self, step: int) -> dict[str, Any]:
        """Empty if there are none."""
        return next((line for line in read_metrics(self.metrics) if line["step"] == step), {})

    def truncate_metrics(self, steps: int) -> None:
        """Later steps will run again."""
        for file in (self.metrics, *filter(Path.exists, [self.samples])):
            _keep_lines(file, steps)

    def drop_metrics_of(self, last_step: int) -> None:
        _keep_lines(self.metrics, last_step - 1)

    def read_status(self) -> dict[str, Any]:
        return _read_json(self.status)

    def write_status(
        self,
        status: Literal["running", "finished", "stopped", "failed"],
        requeue: bool,
        reason: str | None = None,
        failed_in: Sequence[str] = (),
    ) -> None:
        """`failed_in` are the users' files that the error has passed through."""
        saved = self.saved_steps()
        fields = {"status": status, "requeue": requeue, "reason": reason, "saved_step": saved[0] if saved else None}
        replace_file(self.status, json.dumps(fields | ({"failed_in": failed_in} if failed_in else {}), indent=2) + "\n")

    def note_failure(self, error: BaseException) -> None:
        """Another try helps only if the trouble lay with a machine. The error matters more than this note of it."""
        with suppress(Exception):
            if isinstance(error, KeyboardInterrupt):
                self.write_status("stopped", False, "SIGINT")
            elif isinstance(error, Stopped):
                self.write_status("stopped", True, str(error))
            else:
                self.write_status("failed", isinstance(error, RankLost), first_line(error), user_files_in(error))

    def note_failure_of_ranks(self, error: BaseException) -> None:
        """Ranks that were killed couldn't say so. The status of another job, which has the lock, stays."""
        if self.read_status().get("status") == "running":
            with suppress(OSError, PlaitError), self.locked(patience=0):
                self.note_failure(error)

    def note_early_stop(self, reason: str) -> None:
        """A job script must learn of a stop that came before any rank took the folder."""
        with suppress(OSError, PlaitError), self.locked(patience=0):
            self.write_status("stopped", True, reason)


def holds_a_model(folder: Path) -> bool:
    """Returns whether a folder holds a model or an adapter that `from_pretrained` loads."""
    return any((folder / name).is_file() for name in ("config.json", "adapter_config.json"))


def _keep_lines(file: Path, steps: int) -> None:
    """A kill may have left half a line."""
    kept = []
    for line in file.read_bytes().splitlines() if file.exists() else ():
        with suppress(ValueError, KeyError, TypeError):
            if json.loads(line)["step"] <= steps:
                kept.append(f"{line.decode()}\n")
    replace_file(file, "".join(kept))


def _read_json(file: Path) -> dict[str, Any]:
    """Empty if there is none."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(file.read_bytes()))
    return {}


def _is_unbounded(value: Any) -> bool:
    return isinstance(value, float) and not math.isfinite(value)


def _unfinished(file: Path) -> Path:
    return file.with_name(f".{file.name}.partial")


def replace_file(file: Path, text: str) -> None:
    with writing(file.name, file.parent), _unfinished(file).open("w", encoding="utf-8") as new:
        new.write(text)
        new.flush()
        os.fsync(new.fileno())
    _unfinished(file).replace(file)
