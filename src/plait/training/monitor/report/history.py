"""Reads all that a report shows of one run from its folder, in whatever state that is."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from plait.config.layout import Layout
from plait.errors import Refusal, first_line, list_some
from plait.training.monitor.metrics import curve_values, read_metrics
from plait.training.monitor.redaction import redact_message, redact_recipe
from plait.training.monitor.samples import PromptSamples, Sample, read_rollouts
from plait.training.recipes import read_recipe
from plait.training.run.folder import RunFolder

_EVALUATIONS_SHOWN, _SAMPLES_SHOWN = 6, 12
_STEPS_TIMED = 20
_DAMAGED = (KeyError, TypeError, ValueError, OverflowError)


class Curve(NamedTuple):
    steps: np.ndarray
    values: np.ndarray


class Best(NamedTuple):
    """The evaluation that `best/` was chosen by."""

    metric: str
    step: int
    value: float


class Outlook(NamedTuple):
    """What the run has said as it started. The tokens are 0 if they weren't known."""

    trainable: int
    parameters: int
    steps: int
    tokens: int


class SettingValue(NamedTuple):
    shown: Any = None
    given: Any = None
    """The value before redaction, which is used only to tell whether runs differ."""


@dataclass
class History:
    name: str
    status: dict[str, Any]
    layout: Layout | None = None
    settings: dict[str, SettingValue] = field(default_factory=dict)
    """The recipe's settings, by their dotted keys."""
    reason: str | None = None
    """The redacted reason why the run has ended."""
    curves: dict[str, Curve] = field(default_factory=dict)
    outlook: Outlook | None = None
    best: Best | None = None
    rollouts: list[Sample] = field(default_factory=list)
    samples: dict[tuple[int | None, str], list[Sample]] = field(default_factory=dict)
    """Some completions of `train.sample_prompts` over time, by their prompt's number and text."""
    step: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    warnings: list[str] = field(default_factory=list)
    """A sentence on each thing that couldn't be read."""

    @classmethod
    def of(cls, path: Path, name: str) -> "History":
        folder = _run_at(path)
        history = cls(name, folder.read_status())
        recipe = history._read_recipe(folder.recipe)
        history._read_metrics(folder.metrics, folder.read_baseline())
        with suppress(*_DAMAGED):
            record = folder.read_outlook()
            history.outlook = Outlook(*(int(float(record[name])) for name in Outlook._fields))
        with suppress(*_DAMAGED):
            record = folder.read_best()
            history.best = Best(str(record["metric"]), int(record["step"]), float(record["value"]))
        if recipe:
            history.rollouts = read_rollouts(folder.samples, recipe)
            history._read_samples(PromptSamples(folder.samples, recipe))
        return history

    def last(self, metric: str) -> float | None:
        return float(self.curves[metric].values[-1]) if metric in self.curves else None

    def total(self, metric: str) -> float | None:
        return float(self.curves[metric].values.sum()) if metric in self.curves else None

    def most(self, metric: str) -> float | None:
        return float(self.curves[metric].values.max()) if metric in self.curves else None

    @property
    def seconds_left(self) -> float | None:
        """At the speed of the latest steps."""
        if not self.outlook or "seconds" not in self.curves or self.status.get("status") == "finished":
            return None
        return max(0, self.outlook.steps - self.step) * float(self.curves["seconds"].values[-_STEPS_TIMED:].mean())

    def mean_over_time(self, metric: str) -> float | None:
        """Weighs each step by its seconds."""
        if metric not in self.curves or "seconds" not in self.curves:
            return None
        own, seconds = self.curves[metric], self.curves["seconds"]
        _, in_own, in_seconds = np.intersect1d(own.steps, seconds.steps, return_indices=True)
        weights = seconds.values[in_seconds]
        return float(own.values[in_own] @ weights / weights.sum()) if weights.sum() > 0 else None

    def _read_samples(self, samples: PromptSamples) -> None:
        """Takes evaluations that lie evenly between the first and the last, and the best."""
        if not (steps := samples.steps()):
            return
        shown = {steps[round(index)] for index in np.linspace(0, len(steps) - 1, _EVALUATIONS_SHOWN)}
        for step in sorted(shown | ({self.best.step} if self.best else set())):
            for sample in samples.of(step, _SAMPLES_SHOWN):
                self.samples.setdefault((sample.number, sample.prompt), []).append(sample)

    def _read_recipe(self, file: Path) -> dict[str, Any] | None:
        try:
            recipe = read_recipe(file)
        except Refusal as error:
            self.warnings.append(f"Its settings and layout are left out. {redact_message(first_line(error), {})}")
            # Without the recipe, nothing tells which words of a failure or of a sample are secret.
            self.reason = "see status.json" if self.status.get("status") == "failed" else self.status.get("reason")
            return None
        given = recipe.model_dump()
        self.layout, self.settings = recipe.layout.as_layout(), dict(_flat(redact_recipe(given), given))
        self.reason = redact_message(str(self.status.get("reason") or ""), given)
        return given

    def _read_metrics(self, file: Path, baseline: dict[str, Any]) -> None:
        damaged: list[int] = []
        columns: dict[str, tuple[array[int], array[float]]] = defaultdict(lambda: (array("q"), array("d")))
        for metrics in chain([baseline] if baseline else [], read_metrics(file, damaged.append)):
            self.step = max(self.step, metrics["step"])
            if metrics.get("skipped"):
                self.skipped[str(metrics["skipped"])] += 1
            for metric, value in curve_values(metrics).items():
                steps, values = columns[metric]
                steps.append(metrics["step"])
                values.append(value)
        self.curves = {
            metric: _in_order(np.array(column[0]), np.array(column[1])) for metric, column in columns.items()
        }
        if damaged:
            self.warnings.append(
                f"In {file.name}, these lines are left out: {list_some(list(map(str, damaged)))}. "
                'A line holds one object of numbers, such as {"step": 1, "loss": 2.5}, in UTF-8.'
            )


def is_run(path: Path) -> bool:
    return RunFolder(path).metrics.exists() or RunFolder(path).status.exists()


def _run_at(path: Path) -> RunFolder:
    if (folder := RunFolder(path)).recipe.exists() or is_run(path):
        return folder
    near = [*path.absolute().parents[:2], *(sorted(path.glob("*/")) if path.is_dir() else ())] if path.exists() else []
    runs = [RunFolder(other).as_word for other in near if is_run(other)]
    problem = f"is not a run's folder: it has no {folder.metrics.name}" if path.exists() else "doesn't exist"
    raise Refusal(f"{path} {problem}. Give {f'a run, such as {runs[0]}' if runs else 'the output.dir of a run'}.")


def _in_order(steps: np.ndarray, values: np.ndarray) -> Curve:
    """Sorts a curve by step. If a step is there twice, the later line counts."""
    unique, indices = np.unique(steps[::-1], return_index=True)
    return Curve(unique, values[::-1][indices])


def _flat(shown: Mapping[str, Any], given: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, SettingValue]]:
    for key, value in shown.items():
        if isinstance(value, Mapping):
            yield from _flat(value, given[key], f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", SettingValue(value, given[key])
