"""Supervised training: cross-entropy on each row's targets, which is the engine's built-in loss."""

from typing import Any

from plait.training.objectives.base import Objective, Traits, register_objective


@register_objective("sft")
class SFT(Objective):
    @classmethod
    def traits(cls, settings: Any) -> Traits:
        return Traits(is_sft=True, eval_metrics=("accuracy", "balancing_loss"))
