"""A reward model: one score at a row's last token, which is to be higher for the chosen row (Bradley and Terry)."""

from typing import Any

import torch
from torch.nn.functional import logsigmoid

from plait.engine.loss import Loss
from plait.parallel.output import Output
from plait.training.objectives.base import Objective
from plait.training.setup import Setup


class RewardModelling(Objective):
    reads, adds_eos = "pairs", False

    def __init__(self, setup: Setup, center_rewards_coefficient: float) -> None:
        self.engine = setup.policy(num_labels=1, dropout=False)
        self.pad = self.engine.pad_token_id
        self.centering = center_rewards_coefficient

    def loss(self, out: Output, rows: dict[str, Any]) -> Loss:
        scores = out.heads["score"][..., 0].gather(1, self._scored(rows))
        chosen, rejected = scores.to(torch.promote_types(scores.dtype, torch.float32)).view(-1, 2).unbind(1)
        losses = -logsigmoid(chosen - rejected) + self.centering * (chosen + rejected).square()
        metrics = {"accuracy": (chosen > rejected).sum(), "margin": (chosen - rejected).sum()}
        return Loss(losses.sum(), len(losses), metrics)

    def _scored(self, rows: dict[str, Any]) -> torch.Tensor:
        """Stock transformers takes a row's last token that isn't the padding, which may well be the EOS."""
        is_read = rows["attention_mask"].bool() & (self.pad is None or rows["input_ids"] != self.pad)
        places: torch.Tensor = torch.arange(is_read.shape[1], device=is_read.device) * is_read
        return places.argmax(1, keepdim=True)
