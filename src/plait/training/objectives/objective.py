"""The class that every objective derives from. As it stands, it is supervised training."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from plait.engine.results import Result

if TYPE_CHECKING:
    from plait.training.setup import Setup

Batch = dict[str, Any]
Reads = Literal["examples", "pairs", "pairs without EOS", "prompts"]


class Objective:
    """Every rank has one, and makes the same calls on it. Its section of the recipe comes as keyword arguments."""

    reads: ClassVar[Reads] = "examples"
    """What the rows of the data are taken as."""
    loss: Any = None
    """A method `loss(out, rows)`, as `Engine.step` takes it; by default cross-entropy."""
    state: Any = None
    """Plain data and tensors, which are saved with each checkpoint and are put back on resuming."""

    def __init__(self, setup: "Setup") -> None:
        self.engine = setup.policy()

    def prepare(self, batch: Batch) -> Batch:
        """The batch with whatever else the loss needs, such as another model's scores."""
        return batch

    def step(self, batch: Batch) -> Result:
        """One batch with all its updates. The result's metrics are logged as they are."""
        result = self.engine.step(self.prepare(batch), self.loss)
        return replace(result, metrics={name: total / (result.count or 1) for name, total in result.metrics.items()})

    def evaluate(self, batch: Batch) -> Mapping[str, float]:
        """Sums for a batch of data.eval, and their `count`. The run adds all batches up, and divides once."""
        result = self.engine.evaluate(self.prepare(batch), self.loss)
        return {"count": result.count, "loss": result.loss * result.count, **result.metrics}
