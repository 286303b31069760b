"""Kahneman-Tversky optimisation (Ethayarajh et al., 2024): each completion is desirable or not, and has no rival."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import plait
from plait.config.recipe import Section, setting
from plait.config.values import Amount, Positive
from plait.training.objectives.base import Objective, Traits, mean_by_row, register_objective

if TYPE_CHECKING:
    from torch import Tensor

    from plait.training.setup import Setup

log = logging.getLogger("plait")

_MOST_IN_FAVOUR = 1.33
"""The paper advises that the desirable rows weigh from 1 to 4/3 times as much as the undesirable ones, in all."""


class KTOSettings(Section):
    beta: Positive = setting(0.1, "0.1")
    loss_type: Literal["kto", "apo_zero_unpaired"] = setting("kto", "apo_zero_unpaired")
    desirable_weight: Amount = setting(1.0, "1.33")
    undesirable_weight: Amount = setting(1.0, "1")


@register_objective("kto")
class KTO(Objective):
    Settings = KTOSettings
    reads = "unpaired"

    @classmethod
    def traits(cls, settings: KTOSettings) -> Traits:
        has_kl = settings.loss_type == "kto"
        return Traits(
            dropout=False,
            has_reference=True,
            scoring_passes=3 if has_kl else 1,
            replays_head=True,
            least_batch_size=2 if has_kl else 1,
            eval_metrics=("chosen_reward", "rejected_reward", "margin", *["kl"] * has_kl),
        )

    def __init__(self, setup: Setup, **settings: Any) -> None:
        self.settings, self.max_length = KTOSettings(**settings), setup.max_length
        if advice := balance_advice(*setup.labels, self.settings):
            log.warning(advice)
        self.engine = setup.policy()
        self.reference = setup.reference()
        self.state = {"step": 0.0, "evaluate": 0.0}
        """The last KL estimate of each."""

    def step(self, batch: dict[str, Any]) -> plait.Result:
        return super().step(self._with_kl(batch, "step"))

    def evaluate(self, batch: dict[str, Any]) -> plait.Result:
        return super().evaluate(self._with_kl(batch, "evaluate"))

    def evaluate_parts(self, batch: dict[str, Any], parts: Sequence[Tensor]) -> list[plait.Result]:
        return self._evaluate_prepared(self.prepare(self._with_kl(batch, "evaluate")), parts)

    def _with_kl(self, batch: dict[str, Any], call: str) -> dict[str, Any]:
        """The estimate is one number for the whole batch. A lone last row has no other's completion to take."""
        if self.settings.loss_type == "kto" and len(batch["input_ids"]) > 1:
            rows = mismatched(batch, self.max_length)
            log_ratios = self.engine.score(rows, _logprobs) - self.reference(rows, _logprobs)
            self.state[call] = log_ratios.sum(1).mean().clamp(min=0).item()
        return batch | {"kl": self.state[call]}

    def prepare(self, batch: dict[str, Any]) -> dict[str, Any]:
        return batch | {"ref_logprobs": self.reference(batch, _logprobs)}

    def loss(self, out: plait.Output, rows: dict[str, Any]) -> plait.Loss:
        settings, is_desirable = self.settings, rows["label"]
        rewards = settings.beta * (out.logprobs - rows["ref_logprobs"]).sum(1)
        gains = rewards - settings.beta * rows["kl"]
        losses = (settings.desirable_weight * gains.neg().sigmoid()).where(
            is_desirable, settings.undesirable_weight * gains.sigmoid()
        )
        losses = losses + mean_by_row(out.balancing_loss, out.mask)
        metrics = {
            "chosen_reward": (rewards * is_desirable).sum(),
            "rejected_reward": (rewards * ~is_desirable).sum(),
            "desirable_share": is_desirable.sum(),
            "undesirable_share": (~is_desirable).sum(),
        }
        kl = {"kl": rows["kl"] * len(losses)} if settings.loss_type == "kto" else {}
        return plait.Loss(losses.sum(), len(losses), metrics | kl)

    def derive_metrics(self, means: dict[str, float]) -> dict[str, float]:
        """Each reward is a mean over the rows of its label, if there are any."""
        means = dict(means)
        for name, label in (("chosen_reward", "desirable"), ("rejected_reward", "undesirable")):
            total, share = means.pop(name, 0), means.pop(f"{label}_share", 0)
            means |= {name: total / share} if share else {}
        if "chosen_reward" in means and "rejected_reward" in means:
            means["margin"] = means["chosen_reward"] - means["rejected_reward"]
        return means


def _logprobs(out: plait.Output, rows: dict[str, Any]) -> Tensor:
    return out.logprobs


def mismatched(batch: dict[str, Any], max_length: int) -> dict[str, Any]:
    """Returns each prompt, with its images, followed by the completion of the row before it."""
    import torch
    from torch.nn.utils.rnn import pad_sequence

    from plait.data.batch import NO_TARGET
    from plait.data.images.rows import IMAGE_INPUTS

    padding = {"input_ids": 0, "attention_mask": 0, "labels": NO_TARGET}
    ends = batch["attention_mask"].sum(1)
    starts = (batch["labels"] == NO_TARGET).cumprod(1).sum(1).minimum(ends).tolist()

    def swap(values: Tensor, row: int) -> Tensor:
        return torch.cat([values[row, : starts[row]], values[row - 1, starts[row - 1] : ends[row - 1]]])[:max_length]

    return {
        key: pad_sequence([swap(batch[key], row) for row in range(len(ends))], True, value)
        for key, value in padding.items()
    } | {IMAGE_INPUTS: batch.get(IMAGE_INPUTS)}


def balance_advice(desirable: int, undesirable: int, settings: KTOSettings) -> str | None:
    """Says which weights suit these numbers of rows, unless those are set."""
    if not (desirable or undesirable):
        return None
    if not (desirable and undesirable):
        risk = "Check the labels." if desirable else "Check the labels, and keep optimizer.lr low."
        return f"Every row of data.train is {'desirable' if desirable else 'undesirable'}, but KTO needs both. {risk}"
    up, down = settings.desirable_weight, settings.undesirable_weight
    even_up, even_down = undesirable * down / desirable, desirable * up / undesirable
    ups = round(even_up, 2), round(even_up * _MOST_IN_FAVOUR, 2)
    downs = round(even_down / _MOST_IN_FAVOUR, 2), round(even_down, 2)
    if ups[0] <= up <= ups[1] or downs[0] <= down <= downs[1]:
        return None
    return (
        f"data.train has {desirable:,} desirable and {undesirable:,} undesirable rows, which the weights don't "
        f"balance. Set either kto.desirable_weight between {ups[0]:g} and {ups[1]:g}, or kto.undesirable_weight "
        f"between {downs[0]:g} and {downs[1]:g}, but not both."
    )
