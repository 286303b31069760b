"""Direct preference optimisation (Rafailov et al., 2023)."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

import plait
from plait.config.recipe import Section, setting
from plait.config.values import Positive
from plait.training.objectives.base import Objective, Traits, balancing_loss_of_pairs, register_objective

if TYPE_CHECKING:
    from plait.training.setup import Setup


class DPOSettings(Section):
    beta: Positive = setting(0.1, "0.1")
    loss_type: Literal["sigmoid", "hinge", "ipo"] = setting("sigmoid", "ipo")


@register_objective("dpo")
class DPO(Objective):
    Settings = DPOSettings
    reads = "pairs"

    @classmethod
    def traits(cls, settings: DPOSettings) -> Traits:
        return Traits(dropout=False, has_reference=True, scoring_passes=1, replays_head=True)

    def __init__(self, setup: Setup, beta: float, loss_type: str) -> None:
        self.engine = setup.policy()
        self.reference = setup.reference()
        self.beta, self.loss_type = beta, loss_type

    def prepare(self, batch: dict[str, Any]) -> dict[str, Any]:
        return batch | {"ref_logprobs": self.reference(batch, lambda out, rows: out.logprobs)}

    def loss(self, out: plait.Output, rows: dict[str, Any]) -> plait.Loss:
        from torch.nn.functional import logsigmoid

        log_ratios = (out.logprobs - rows["ref_logprobs"]).sum(1).view(-1, 2)
        chosen, rejected = (self.beta * log_ratios).unbind(1)
        if self.loss_type == "ipo":
            per_token = log_ratios / out.mask.sum(1).view(-1, 2).clamp(min=1)
            losses = (per_token[:, 0] - per_token[:, 1] - 1 / (2 * self.beta)).square()
        elif self.loss_type == "hinge":
            losses = (1 - (chosen - rejected)).relu()
        else:
            losses = -logsigmoid(chosen - rejected)
        losses = losses + balancing_loss_of_pairs(out)
        metrics = {"accuracy": chosen > rejected, "chosen_reward": chosen, "rejected_reward": rejected}
        return plait.Loss(losses.sum(), len(losses), {name: values.sum() for name, values in metrics.items()})
