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
from plait.errors import PlaitError, RankLost, Refusal, explain_write_errors, first_line
from plait.training.monitor.metrics import read_metrics
from plait.training.run.lock import LEASE_FILE, LOCK_FILE, locked

BEST_RECORD = "best.json"
_LOCK_TIMEOUT = 2
"""The ranks of a run that was killed a moment ago may still hold the lock."""


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def new(cls, model: str) -> "RunFolder":
        """Names a new folder without making it, since a refusal should leave nothing behind."""
        return cls(Path("runs", f"{Path(model).name}-{datetime.now():%Y%m%d-%H%M%S}-{token_hex(2)}").absolute())

    @property
    def as_word(self) -> str:
        """The path, quoted for a command that a message suggests."""
        return shlex.quote(str(self.path))

    @property
    def recipe(self) -> Path:
        return self.path / "recipe.yaml"

    @property
    def choices(self) -> Path:
        return self.path / "choices.json"

    @property
    def named_template(self) -> Path:
        return self.path / "named_template.json"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def baseline(self) -> Path:
        """The evaluation before the first step. Readers of `metrics` count on a step from 1 and a loss in each line."""
        return self.path / "baseline.json"

    @property
    def outlook(self) -> Path:
        return self.path / "outlook.json"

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
    def best(self) -> Path:
        return self.path / "best"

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
        """Returns the steps that have a checkpoint, newest first."""
        names = (re.fullmatch(r"step-(0|[1-9]\d*)", path.name) for path in self.checkpoints.glob("step-*"))
        return sorted((int(name[1]) for name in names if name), reverse=True)

    def holds_a_run(self) -> bool:
        """Returns whether a run is here. It refuses a folder that can't be written to, or that holds anything else."""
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
        own_files = (
            lock,
            self.path / LEASE_FILE,
            self.status,
            self.report,
            *map(_partial_file, (self.status, self.recipe)),
        )
        leftovers = own_files if lock.exists() else ()
        if any(path not in leftovers for path in self.path.glob("*")):
            free = next(other for number in count(2) if not (other := Path(f"{self.path}-{number}")).exists())
            raise Refusal(
                f"output.dir={self.path} already holds other files. Choose a new folder, such as output.dir={free}."
            )
        return False

    def locked(self, patience: float = _LOCK_TIMEOUT) -> AbstractContextManager[None]:
        return locked(self.path, patience)

    def write_recipe(self, recipe: Recipe) -> None:
        replace_file(self.recipe, yaml.safe_dump(recipe.model_dump(), sort_keys=False, allow_unicode=True))

    def write_choices(self, choices: Mapping[str, Any]) -> None:
        """Records which of the recipe's settings plait has chosen, and not the user."""
        replace_file(self.choices, json.dumps(choices, indent=2) + "\n")

    def read_choices(self) -> dict[str, Any]:
        return _read_json(self.choices)

    def append_metrics(self, metrics: Mapping[str, Any]) -> None:
        with explain_write_errors("The metrics", self.metrics), self.metrics.open("a", encoding="utf-8") as file:
            file.write(_as_line(metrics))

    def write_baseline(self, scores: Mapping[str, float]) -> None:
        replace_file(self.baseline, _as_line({"step": 0, **scores}))

    def read_baseline(self) -> dict[str, Any]:
        """Returns the evaluation before the first step as a line of step 0, which is empty if there was none."""
        line = _read_json(self.baseline)
        return line and line | {"step": 0}

    def write_outlook(self, counts: Mapping[str, int]) -> None:
        replace_file(self.outlook, json.dumps(counts, indent=2) + "\n")

    def read_outlook(self) -> dict[str, Any]:
        return _read_json(self.outlook)

    def read_best(self) -> dict[str, Any]:
        """Returns the `metric`, `step` and `value` that `best/` was chosen by, or nothing."""
        return _read_json(self.best / BEST_RECORD)

    def append_samples(self, samples: Sequence[Mapping[str, Any]]) -> None:
        if samples:
            with explain_write_errors("The samples", self.samples), self.samples.open("a", encoding="utf-8") as file:
                file.writelines(json.dumps(sample) + "\n" for sample in samples)

    def flush_metrics(self) -> None:
        """Syncs the metrics to disk before a save. It ignores errors, since the save matters more."""
        with suppress(OSError), self.metrics.open("a") as file:
            os.fsync(file.fileno())

    def metrics_of(self, step: int) -> dict[str, Any]:
        """Returns a step's line of metrics, which is empty if there is none."""
        return next((line for line in read_metrics(self.metrics) if line["step"] == step), {})

    def truncate_metrics(self, steps: int) -> None:
        """Removes the metrics and samples of later steps, which will run again. At step 0 the baseline goes too."""
        for file in (self.metrics, *filter(Path.exists, [self.samples])):
            _keep_lines(file, steps or -1)
        if not steps:
            self.baseline.unlink(missing_ok=True)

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
        """Writes `status.json`. `failed_in` lists the user's files that an error has passed through."""
        saved = self.saved_steps()
        fields = {"status": status, "requeue": requeue, "reason": reason, "saved_step": saved[0] if saved else None}
        replace_file(self.status, json.dumps(fields | ({"failed_in": failed_in} if failed_in else {}), indent=2) + "\n")

    def note_failure(self, error: BaseException) -> None:
        """Records a failure if it can. It asks for a requeue only if the trouble lay with a machine."""
        with suppress(Exception):
            if isinstance(error, KeyboardInterrupt):
                self.write_status("stopped", False, "SIGINT")
            elif isinstance(error, Stopped):
                self.write_status("stopped", True, str(error))
            else:
                self.write_status("failed", isinstance(error, RankLost), first_line(error), user_files_in(error))

    def note_failure_of_ranks(self, error: BaseException) -> None:
        """Records the failure of ranks that were killed, unless another job has taken the lock since."""
        if self.read_status().get("status") == "running":
            with suppress(OSError, PlaitError), self.locked(patience=0):
                self.note_failure(error)

    def note_early_stop(self, reason: str) -> None:
        """Records a stop that came before any rank took the folder, so that a job script learns of it."""
        with suppress(OSError, PlaitError), self.locked(patience=0):
            self.write_status("stopped", True, reason)


def holds_a_model(folder: Path) -> bool:
    """Returns whether a folder holds a model or an adapter that `from_pretrained` loads."""
    return any((folder / name).is_file() for name in ("config.json", "adapter_config.json"))


def _keep_lines(file: Path, steps: int) -> None:
    """Keeps the lines up to step `steps`, and drops half a line that a kill may have left."""
    kept = []
    lines = file.read_bytes().splitlines() if file.exists() else []
    for line in lines:
        with suppress(ValueError, KeyError, TypeError):
            if json.loads(line)["step"] <= steps:
                kept.append(f"{line.decode()}\n")
    replace_file(file, "".join(kept))


def _read_json(file: Path) -> dict[str, Any]:
    """Returns an empty dict if the file is missing or damaged."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(file.read_bytes()))
    return {}


def _as_line(metrics: Mapping[str, Any]) -> str:
    """JSON has no infinity, so the norm of an fp16 step that overflowed is null."""
    return json.dumps({key: None if _is_not_finite(value) else value for key, value in metrics.items()}) + "\n"


def _is_not_finite(value: Any) -> bool:
    return isinstance(value, float) and not math.isfinite(value)


def _partial_file(file: Path) -> Path:
    return file.with_name(f".{file.name}.partial")


def replace_file(file: Path, text: str) -> None:
    """Replaces a file atomically."""
    with explain_write_errors(file.name, file.parent), _partial_file(file).open("w", encoding="utf-8") as new:
        new.write(text)
        new.flush()
        os.fsync(new.fileno())
    _partial_file(file).replace(file)
