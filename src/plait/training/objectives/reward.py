"""A reward model: one score at a row's last token, which is to be higher for the chosen row (Bradley and Terry)."""

from typing import Any

import torch
from torch.nn.functional import logsigmoid

from plait.engine.output import Output
from plait.engine.results import Loss
from plait.training.objectives.objective import Objective
from plait.training.setup import Setup


class RewardModelling(Objective):
    reads, adds_eos = "pairs", False

    def __init__(self, setup: Setup, center_rewards_coefficient: float) -> None:
        self.engine = setup.policy(num_labels=1, dropout=False)
        self.centering = center_rewards_coefficient

    def loss(self, out: Output, rows: dict[str, Any]) -> Loss:
        scores = out.heads["score"][..., 0].gather(1, rows["attention_mask"].sum(1, keepdim=True) - 1)
        chosen, rejected = scores.to(torch.promote_types(scores.dtype, torch.float32)).view(-1, 2).unbind(1)
        losses = -logsigmoid(chosen - rejected) + self.centering * (chosen + rejected).square()
        metrics = {"accuracy": (chosen > rejected).sum(), "margin": (chosen - rejected).sum()}
        return Loss(losses.sum(), len(losses), metrics)
