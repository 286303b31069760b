"""The class that every objective derives from. As it stands, it is supervised training."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from plait.data.columns import RowKind
from plait.engine.loss import Result

if TYPE_CHECKING:
    from plait.training.setup import Setup


class Objective:
    """Every rank has one, and makes the same calls on it. Its section of the recipe comes as keyword arguments."""

    reads: ClassVar[RowKind] = "examples"
    """What the rows of the data are taken as."""
    adds_eos: ClassVar[bool] = True
    """Whether the texts of pairs end in an EOS."""
    loss: Any = None
    """A method `loss(out, rows)`, as `Engine.step` takes it; by default cross-entropy."""
    state: Any = None
    """Plain data and tensors, which are saved with each checkpoint and are put back on resuming."""

    def __init__(self, setup: "Setup") -> None:
        self.engine = setup.policy()

    def prepare(self, batch: dict[str, Any]) -> dict[str, Any]:
        """The batch with whatever else the loss needs, such as another model's scores."""
        return batch

    def step(self, batch: dict[str, Any]) -> Result:
        """One batch with all its updates. The result's metrics are logged as they are."""
        return _averaged(self.engine.step(self.prepare(batch), self.loss))

    def evaluate(self, batch: dict[str, Any]) -> Result:
        """The same for a batch of data.eval, with no update. The run weighs the batches by their counts."""
        return _averaged(self.engine.evaluate(self.prepare(batch), self.loss))


def _averaged(result: Result) -> Result:
    return replace(result, metrics={name: total / (result.count or 1) for name, total in result.metrics.items()})
