"""Odds ratio preference optimisation (Hong et al., 2024): supervised training that also shuns the rejected side."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import plait
from plait.config.recipe import Section, setting
from plait.config.values import Amount
from plait.training.objectives.base import (
    PAIR_METRICS,
    Objective,
    Traits,
    balancing_loss_of_pairs,
    mean_by_row,
    pair_metrics,
    register_objective,
    with_nll_weight,
)

if TYPE_CHECKING:
    from plait.training.setup import Setup


class ORPOSettings(Section):
    beta: Amount = setting(0.1, "0.1")
    train_on_prompts: bool = setting(True, "false")


@register_objective("orpo")
class ORPO(Objective):
    Settings = ORPOSettings
    reads = "pairs"

    @classmethod
    def traits(cls, settings: ORPOSettings) -> Traits:
        metrics = (*PAIR_METRICS, "nll_loss", "log_odds_chosen")
        return Traits(
            dropout=False, replays_head=True, trains_on_prompts=settings.train_on_prompts, eval_metrics=metrics
        )

    def __init__(self, setup: Setup, beta: float, train_on_prompts: bool = True) -> None:
        self.engine, self.beta, self.train_on_prompts = setup.policy(), beta, train_on_prompts

    def prepare(self, batch: dict[str, Any]) -> dict[str, Any]:
        """As in TRL, the cross-entropy covers a chosen row's prompt too, unless that has the marks of an image."""
        import torch

        from plait.data.batch import NO_TARGET
        from plait.data.images.rows import IMAGE_INPUTS

        labels = batch["labels"]
        if not self.train_on_prompts:
            return batch | {"completion_mask": labels != NO_TARGET}
        images = batch.get(IMAGE_INPUTS) or [None] * len(labels)
        learns_prompt = torch.tensor([row % 2 == 0 and own is None for row, own in enumerate(images)])
        is_added = learns_prompt[:, None] & batch["attention_mask"].bool() & (labels == NO_TARGET)
        added = {"labels": batch["input_ids"].where(is_added, labels), "completion_mask": labels != NO_TARGET}
        return with_nll_weight(batch | added)

    def loss(self, out: plait.Output, rows: dict[str, Any]) -> plait.Loss:
        import torch

        means = mean_by_row(out.logprobs, out.mask & rows["completion_mask"])
        below_one = means.clamp(max=-torch.finfo(means.dtype).eps)  # a certain or empty completion has infinite odds
        chosen, rejected = (means - below_one.expm1().neg().log()).view(-1, 2).unbind(1)
        nll = -out.logprobs[::2].sum(1) * rows["nll_weight"] if self.train_on_prompts else -means[::2]
        losses = nll - self.beta * torch.nn.functional.logsigmoid(chosen - rejected) + balancing_loss_of_pairs(out)
        metrics = pair_metrics(*(self.beta * means).view(-1, 2).unbind(1))
        metrics |= {"nll_loss": nll.sum(), "log_odds_chosen": (chosen - rejected).sum()}
        return plait.Loss(losses.sum(), len(losses), metrics)
