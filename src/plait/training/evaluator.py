"""What a run does at each evaluation."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy

import numpy as np
import torch

from plait.config.recipe import Recipe
from plait.data.dataset import Dataset
from plait.engine.savepoint import Savepoint
from plait.training.evaluate import evaluate
from plait.training.objectives.base import Objective


class Evaluator:
    """Evaluates the model as it is after a step. Every rank makes the same calls."""

    def __init__(self, objective: Objective, recipe: Recipe, rows: Dataset | None) -> None:
        self._objective, self._recipe, self._rows = objective, recipe, rows

    @property
    def is_enabled(self) -> bool:
        """Whether an evaluation has anything to do."""
        return self._rows is not None

    def run(self, step: int, before_batch: Callable[[], None]) -> dict[str, float]:
        """Returns what to add to the step's line of metrics. `before_batch` raises if the run has to stop."""
        return self.measure(step, before_batch)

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
