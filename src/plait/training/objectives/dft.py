"""Dynamic fine-tuning (Wu et al., 2025): cross-entropy in which each token is weighted by its own probability."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import plait
from plait.config.recipe import Section, setting
from plait.config.values import Amount, Name
from plait.errors import Refusal
from plait.training.objectives.base import Objective, Traits, average_metrics, register_objective

if TYPE_CHECKING:
    from plait.training.setup import Setup


class DFTSettings(Section):
    teacher: Name | None = setting(None, "distilbert/distilgpt2")
    kl_weight: Amount = setting(0.0, "0.1")


@register_objective("dft")
class DFT(Objective):
    Settings = DFTSettings

    @classmethod
    def traits(cls, settings: DFTSettings) -> Traits:
        if bool(settings.teacher) != bool(settings.kl_weight):
            raise Refusal("dft.kl_weight is the weight of the KL divergence from dft.teacher. Set both, or neither.")
        metrics = ("cross_entropy", *["kl"] * bool(settings.teacher))
        return Traits(replays_head=True, teacher=settings.teacher, eval_metrics=metrics)

    def __init__(self, setup: Setup, teacher: str | None, kl_weight: float) -> None:
        self.engine, self.kl_weight = setup.policy(), kl_weight
        self.teacher = setup.teacher() if teacher else None

    def step(self, batch: dict[str, Any]) -> plait.Result:
        return average_metrics(self.engine.step(batch, self.loss, teacher=self.teacher))

    def evaluate(self, batch: dict[str, Any]) -> plait.Result:
        return average_metrics(self.engine.evaluate(batch, self.loss, teacher=self.teacher))

    def loss(self, out: plait.Output, rows: dict[str, Any]) -> plait.Loss:
        total = -(out.logprobs.detach().exp() * out.logprobs).sum() + out.balancing_loss.sum()
        metrics = {"cross_entropy": -out.logprobs.sum()}
        if self.teacher:
            divergence, kl = out.divergence()
            total, metrics["kl"] = total + self.kl_weight * divergence.sum(), kl.sum()
        return plait.Loss(total, out.mask.sum(), metrics)
