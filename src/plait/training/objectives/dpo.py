"""Direct preference optimisation (Rafailov et al., 2023), and SimPO (Meng et al., 2024), which needs no reference."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

import plait
from plait.config.recipe import Section, setting
from plait.config.values import Amount, Positive
from plait.errors import Refusal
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


class DPOSettings(Section):
    beta: Positive = setting(0.1, "0.1")
    loss_type: Literal["sigmoid", "hinge", "ipo", "apo_zero", "apo_down", "simpo"] = setting("sigmoid", "ipo")
    simpo_gamma: Amount = setting(0.5, "0.5")
    cpo_alpha: Amount = setting(0.0, "1")


@register_objective("dpo")
class DPO(Objective):
    Settings = DPOSettings
    reads = "pairs"

    @classmethod
    def traits(cls, settings: DPOSettings) -> Traits:
        has_reference = settings.loss_type != "simpo"
        if has_reference and (idle := settings.model_dump(include={"simpo_gamma", "cpo_alpha"}, exclude_defaults=True)):
            raise Refusal(
                f"dpo.{min(idle)} would have no effect, since dpo.loss_type is {settings.loss_type}. "
                "Set dpo.loss_type=simpo, or drop it."
            )
        return Traits(
            dropout=False,
            has_reference=has_reference,
            scoring_passes=int(has_reference),
            replays_head=True,
            eval_metrics=PAIR_METRICS,
        )

    def __init__(self, setup: Setup, **settings: Any) -> None:
        self.settings = DPOSettings(**settings)
        self.engine = setup.policy()
        self.reference = None if self.settings.loss_type == "simpo" else setup.reference()

    def prepare(self, batch: dict[str, Any]) -> dict[str, Any]:
        if self.reference is None:
            return with_nll_weight(batch)
        return batch | {"ref_logprobs": self.reference(batch, lambda out, rows: out.logprobs)}

    def loss(self, out: plait.Output, rows: dict[str, Any]) -> plait.Loss:
        from torch.nn.functional import logsigmoid

        settings, beta = self.settings, self.settings.beta
        if self.reference is None:
            scores = mean_by_row(out.logprobs, out.mask).view(-1, 2)
        else:
            scores = (out.logprobs - rows["ref_logprobs"]).sum(1).view(-1, 2)
        chosen, rejected = (beta * scores).unbind(1)
        if settings.loss_type == "ipo":
            per_token = scores / out.mask.sum(1).view(-1, 2).clamp(min=1)
            losses = (per_token[:, 0] - per_token[:, 1] - 1 / (2 * beta)).square()
        elif settings.loss_type == "hinge":
            losses = (1 - (chosen - rejected)).relu()
        elif settings.loss_type == "apo_zero":
            losses = (-chosen).sigmoid() + rejected.sigmoid()
        elif settings.loss_type == "apo_down":
            losses = chosen.sigmoid() + (rejected - chosen).sigmoid()
        elif settings.loss_type == "simpo":
            nll = -out.logprobs[::2].sum(1) * rows["nll_weight"]
            losses = settings.cpo_alpha * nll - logsigmoid(chosen - rejected - settings.simpo_gamma)
        else:
            losses = -logsigmoid(chosen - rejected)
        losses = losses + balancing_loss_of_pairs(out)
        return plait.Loss(losses.sum(), len(losses), pair_metrics(chosen, rejected))
