"""What a run does at each evaluation."""

import logging
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import torch

from plait.config.recipe import Recipe
from plait.data.dataset import Dataset
from plait.distributed.sync import run_on_rank0
from plait.engine.savepoint import Savepoint
from plait.training.evaluate import evaluate
from plait.training.monitor.samples import PromptSamples
from plait.training.objectives.base import Objective
from plait.training.run.folder import RunFolder
from plait.training.sample_prompts import SamplePrompts

log = logging.getLogger("plait")


class Evaluator:
    """Evaluates the model as it is after a step. Every rank makes the same calls."""

    def __init__(
        self, objective: Objective, recipe: Recipe, rows: Dataset | None, prompts: SamplePrompts | None = None
    ) -> None:
        self._objective, self._recipe, self._rows, self._prompts = objective, recipe, rows, prompts
        self._folder = RunFolder(Path(str(recipe.output.dir)))
        self._written = PromptSamples(self._folder.samples, {})

    @property
    def is_enabled(self) -> bool:
        """Whether an evaluation has anything to do."""
        return self._rows is not None or self._prompts is not None

    def is_missing(self, step: int, line: Mapping[str, Any]) -> bool:
        """Tells whether the evaluation after a step with this line of metrics has yet to be made."""
        if self._rows is not None:
            return "eval_loss" not in line
        return self._prompts is not None and not (line and self._written.count(step))

    def run(self, step: int, before_batch: Callable[[], None]) -> dict[str, float]:
        """Returns what to add to the step's line of metrics. `before_batch` raises if the run has to stop."""
        metrics = self.measure(step, before_batch)
        if self._prompts is not None:
            before_batch()
            samples = self._prompts.complete(self._objective.engine)
            run_on_rank0("train", lambda: self._write(step, samples))
        return metrics

    def _write(self, step: int, samples: list[dict[str, Any]]) -> None:
        """A resumed run may repeat an evaluation, whose samples the file then has already."""
        self._folder.append_samples([{"step": step, **own} for own in samples[self._written.count(step) :]])
        log.info("step %d  sample 1 of %d: %.200r", step, len(samples), samples[0]["completion"])

    def measure(self, step: int, before_batch: Callable[[], None]) -> dict[str, float]:
        """Returns the metrics on `data.eval`, and does nothing else."""
        if self._rows is None:
            return {}
        when = f"after step {step}" if step else "before the first step"
        means, _ = evaluate(self._objective, self._rows, self._recipe, when, before_batch)
        return {f"eval_{name}": mean for name, mean in means.items()}

    @contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        """Training goes on as if the evaluations inside had never been, even if an objective draws random numbers."""
        objective, device = self._objective, self._objective.engine.device
        savepoint, state = Savepoint(objective.engine), objective.state
        python_state, numpy_state = random.getstate(), np.random.get_state()
        objective.state = deepcopy(state)
        try:
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                yield
        finally:
            savepoint.roll_back()
            objective.state = state
            random.setstate(python_state)
            np.random.set_state(numpy_state)
