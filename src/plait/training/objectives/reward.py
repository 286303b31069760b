"""A Bradley-Terry reward model: one score at a row's last token, which should be higher for the chosen row."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import plait
from plait.config.recipe import Section, setting
from plait.config.values import Amount
from plait.training.objectives.base import Objective, Traits, balancing_loss_of_pairs, register_objective

if TYPE_CHECKING:
    from plait.training.setup import Setup


class RewardSettings(Section):
    center_rewards_coefficient: Amount = setting(0.0, "0.01")


@register_objective("reward")
class RewardModelling(Objective):
    Settings = RewardSettings
    reads, adds_eos = "pairs", False

    @classmethod
    def traits(cls, settings: RewardSettings) -> Traits:
        return Traits(dropout=False, reads_logits=False, eval_metrics=("accuracy", "margin"))

    def __init__(self, setup: Setup, center_rewards_coefficient: float) -> None:
        self.engine = setup.policy(num_labels=1)
        self.pad_token_id = self.engine.pad_token_id
        self.centering = center_rewards_coefficient

    def loss(self, out: plait.Output, rows: dict[str, Any]) -> plait.Loss:
        import torch

        # transformers scores a row's last token that isn't the padding token, which may well be the EOS.
        is_text = rows["attention_mask"].bool() & (self.pad_token_id is None or rows["input_ids"] != self.pad_token_id)
        last = (torch.arange(is_text.shape[1], device=is_text.device) * is_text).argmax(1, keepdim=True)
        scores = out.heads["score"][..., 0].gather(1, last)
        chosen, rejected = scores.to(torch.promote_types(scores.dtype, torch.float32)).view(-1, 2).unbind(1)
        losses = -torch.nn.functional.logsigmoid(chosen - rejected) + self.centering * (chosen + rejected).square()
        losses = losses + balancing_loss_of_pairs(out)
        metrics = {"accuracy": (chosen > rejected).sum(), "margin": (chosen - rejected).sum()}
        return plait.Loss(losses.sum(), len(losses), metrics)
