"""Direct preference optimisation (Rafailov et al., 2023)."""

from typing import Any

from torch.nn.functional import logsigmoid

from plait.engine.loss import Loss
from plait.parallel.output import Output
from plait.training.objectives.base import Objective
from plait.training.setup import Setup


class DPO(Objective):
    reads = "pairs"

    def __init__(self, setup: Setup, beta: float, loss_type: str) -> None:
        self.engine = setup.policy(dropout=False)
        self.reference = setup.reference()
        self.beta, self.loss_type = beta, loss_type

    def prepare(self, batch: dict[str, Any]) -> dict[str, Any]:
        return batch | {"reference": self.reference(batch, lambda out, rows: out.logprobs)}

    def loss(self, out: Output, rows: dict[str, Any]) -> Loss:
        gains = (out.logprobs - rows["reference"]).sum(1).view(-1, 2)
        chosen, rejected = (self.beta * gains).unbind(1)
        if self.loss_type == "ipo":
            per_token = gains / out.mask.sum(1).view(-1, 2).clamp(min=1)
            losses = (per_token[:, 0] - per_token[:, 1] - 1 / (2 * self.beta)).square()
        else:
            losses = (1 - (chosen - rejected)).relu() if self.loss_type == "hinge" else -logsigmoid(chosen - rejected)
        metrics = {"accuracy": chosen > rejected, "chosen_reward": chosen, "rejected_reward": rejected}
        return Loss(losses.sum(), len(losses), {name: values.sum() for name, values in metrics.items()})
