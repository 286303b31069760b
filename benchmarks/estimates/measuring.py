"""The peak memory and the step time of a short run, from its metrics.jsonl."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import plait
from plait.errors import PlaitError
from plait.training.recipes import read_recipe

STEPS = 3
"""The first makes the optimizer's state and faults its pages in, and isn't timed."""


class Measured(NamedTuple):
    peak_memory: int
    step_seconds: float


def measure(words: Sequence[str]) -> Measured:
    """Runs are cut short after their last step, since saving and export aren't measured."""
    with tempfile.TemporaryDirectory(prefix="plait-estimates-") as folder:
        words = [*words, f"train.steps={STEPS + 1}", f"output.dir={folder}/run"]
        metrics = Path(folder, "run", "metrics.jsonl")
        if (recipe := read_recipe(None, words)).layout.as_layout().ranks == 1:
            _in_a_process_of_its_own(words, metrics)
        else:
            with suppress(_Enough):
                plait.train(recipe.model_dump(), callbacks=[_stop_after_enough])
        steps = [json.loads(line) for line in metrics.read_text().splitlines()[:STEPS]]
    return Measured(steps[-1]["peak_memory"], min(step["seconds"] for step in steps[1:]))


class _Enough(Exception):
    pass


def _stop_after_enough(metrics: Mapping[str, Any]) -> None:
    if metrics["step"] == STEPS:
        raise _Enough


def _in_a_process_of_its_own(words: Sequence[str], metrics: Path) -> None:
    """A single rank would run in this one, and count its memory."""
    with subprocess.Popen([sys.executable, "-m", "plait", "train", *words], stderr=subprocess.PIPE, text=True) as run:
        while not metrics.exists() or metrics.read_text().count("\n") < STEPS:
            if run.poll() is not None:
                raise PlaitError(run.communicate()[1])
            time.sleep(0.2)
        run.kill()
