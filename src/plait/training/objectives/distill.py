"""Distillation of a teacher's whole distribution, on the data or on the student's samples (Agarwal et al., 2024)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BeforeValidator, Field

import plait
from plait.config.recipe import Section, setting
from plait.config.values import Amount, Name, Positive
from plait.errors import Refusal
from plait.training.objectives.base import Objective, Traits, average_metrics, register_objective, rows_of

if TYPE_CHECKING:
    from torch import Tensor

    from plait.training.setup import Setup

_ZeroToOne = Annotated[float, Field(ge=0, le=1)]


class DistillSettings(Section):
    teacher: Name | None = setting(None, "openai-community/gpt2")
    temperature: Positive = setting(1.0, "2")
    on_policy: Annotated[_ZeroToOne, BeforeValidator(lambda x: float(x) if isinstance(x, bool) else x)] = setting(
        0.0, "0.5"
    )
    beta: _ZeroToOne = setting(0.0, "0.5")
    cross_entropy_weight: Amount = setting(0.0, "0.5")


@register_objective("distill")
class Distill(Objective):
    Settings = DistillSettings

    @classmethod
    def traits(cls, settings: DistillSettings) -> Traits:
        if settings.teacher is None:
            raise Refusal("distill.teacher is required. Set it to a model's name or folder.")
        if settings.on_policy == 1 and settings.cross_entropy_weight:
            raise Refusal(
                "distill.cross_entropy_weight applies to the data's completions, and distill.on_policy=true trains on "
                "none. Drop it, or set distill.on_policy to a share below 1."
            )
        return Traits(
            dropout=False,
            teacher=settings.teacher,
            samples_per_prompt=int(settings.on_policy > 0),
            replays_head=True,
            reads="prompts" if settings.on_policy == 1 else None,
            eval_metrics=("kl", *["cross_entropy"] * bool(settings.cross_entropy_weight)),
        )

    def __init__(self, setup: Setup, **settings: Any) -> None:
        self.settings = DistillSettings(**settings)
        self.engine, self.teacher = setup.policy(), setup.teacher()
        self.rollouts = setup.rollouts(temperature=self.settings.temperature) if self.settings.on_policy else None
        self._setup = setup

    def step(self, batch: dict[str, Any]) -> plait.Result:
        # The steps on samples are evenly spaced, and follow from the step's number, so a resumed run has the same.
        step, share = self._setup.step_state.step, Fraction(str(self.settings.on_policy))
        return self._run(self.engine.step, batch, int(step * share) > int((step - 1) * share))

    def evaluate(self, batch: dict[str, Any]) -> plait.Result:
        return self._run(self.engine.evaluate, batch, self.settings.on_policy == 1, for_evaluation=True)

    def evaluate_parts(self, batch: dict[str, Any], parts: Sequence[Tensor]) -> list[plait.Result]:
        if self.settings.on_policy == 1 and self.rollouts:
            batch = self.rollouts(batch, for_evaluation=True)
        return [self._run(self.engine.evaluate, rows_of(batch, part), False, for_evaluation=True) for part in parts]

    def _run(self, call: Any, batch: dict[str, Any], is_on_policy: bool, for_evaluation: bool = False) -> plait.Result:
        metrics = {}
        if is_on_policy and self.rollouts:
            prompts = batch if self.settings.on_policy == 1 else self._setup.prompts_of(batch)
            if prompts:
                batch = self.rollouts(prompts, for_evaluation=for_evaluation)
                metrics = {"completion_length": batch["completion_mask"].sum().item() / len(batch["input_ids"])}
        result = average_metrics(call(batch, self.divergence if metrics else self.loss, teacher=self.teacher))
        return result if for_evaluation else replace(result, metrics=result.metrics | metrics)

    def divergence(self, out: plait.Output, rows: dict[str, Any]) -> plait.Loss:
        losses, kl = out.at_temperature(self.settings.temperature).divergence(self.settings.beta)
        return plait.Loss(losses.sum() + out.balancing_loss.sum(), out.mask.sum(), {"kl": kl.sum()})

    def loss(self, out: plait.Output, rows: dict[str, Any]) -> plait.Loss:
        """On the data's own completions, their cross-entropy may be added."""
        loss = self.divergence(out, rows)
        if not (weight := self.settings.cross_entropy_weight):
            return loss
        total = -out.logprobs.sum()
        return plait.Loss(loss.sum + weight * total, loss.count, {**loss.metrics, "cross_entropy": total})
