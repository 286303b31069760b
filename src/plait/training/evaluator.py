"""What a run does at each evaluation."""

from collections.abc import Callable

from plait.config.recipe import Recipe
from plait.data.dataset import Dataset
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
        metrics = {}
        if self._rows is not None:
            when = f"after step {step}"
            means, _ = evaluate(self._objective, self._rows, self._recipe.train.batch_size, when, before_batch)
            metrics = {f"eval_{name}": mean for name, mean in means.items()}
        return metrics
