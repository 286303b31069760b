"""Group relative policy optimisation (Shao et al., 2024): a sample's advantage is over the others of its prompt."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

import plait
from plait.config.recipe import RewardedSection, setting
from plait.config.values import Amount, Count, Positive
from plait.training.objectives.base import Traits, register_objective
from plait.training.objectives.on_policy import OnPolicy, clipped_surrogate

if TYPE_CHECKING:
    from torch import Tensor

    from plait.training.setup import Setup


class GRPOSettings(RewardedSection):
    group_size: Annotated[int, Field(ge=2)] = setting(8, "8")
    beta: Amount = setting(0.0, "0.04")
    num_iterations: Count = setting(1, "2")
    epsilon: Positive = setting(0.2, "0.2")
    epsilon_high: Positive | None = setting(None, "0.28")
    scale_rewards: Literal["group", "batch", "none"] = setting("group", "none")


@register_objective("grpo")
class GRPO(OnPolicy):
    Settings = GRPOSettings

    @classmethod
    def traits(cls, settings: GRPOSettings) -> Traits:
        return Traits(
            dropout=False,
            has_reference=settings.beta > 0,
            samples_per_prompt=settings.group_size,
            updates=settings.num_iterations,
            scoring_passes=(settings.beta > 0) + (settings.num_iterations > 1),
            replays_head=True,
        )

    def __init__(self, setup: Setup, reward: Any, **settings: Any) -> None:
        self.settings = GRPOSettings(**settings)
        self.engine = setup.policy()
        self.rollouts = setup.rollouts(reward)
        self.reference = setup.reference() if self.settings.beta else None

    def step(self, batch: dict[str, Any]) -> plait.Result:
        settings = self.settings
        rollout = self.rollouts(batch, per_prompt=settings.group_size)
        groups = rollout["rewards"].view(-1, settings.group_size)
        rollout["advantages"] = group_advantages(groups, settings.scale_rewards).view(-1, 1)
        if self.reference:
            rollout["ref_logprobs"] = self.reference(rollout, self.logprobs)
        if settings.num_iterations > 1:
            rollout["old_logprobs"] = self.engine.score(rollout, self.logprobs)
        updates = [self.engine.step(rollout, self.loss) for _ in range(settings.num_iterations)]
        return self.summarize(updates, rollout, reward_std=groups.std(1).mean().item())

    def loss(self, out: plait.Output, rows: dict[str, Any]) -> plait.Loss:
        settings, out = self.settings, out.at_temperature(self.rollouts.temperature)
        metrics = {"entropy": out.entropy.sum()}
        log_ratios = out.logprobs - rows.get("old_logprobs", out.logprobs.detach())
        advantages = rows["advantages"].to(log_ratios.dtype) * out.mask
        high = settings.epsilon_high or settings.epsilon
        losses, is_clipped = clipped_surrogate(log_ratios, advantages, settings.epsilon, high)
        if settings.beta:
            ref_log_ratios = rows["ref_logprobs"] - out.logprobs
            # Even where it is 1, the importance ratio makes the gradient that of the KL divergence.
            kl = (ref_log_ratios.expm1() - ref_log_ratios) * log_ratios.exp()
            losses, metrics["kl"] = losses + settings.beta * kl, kl.sum()
        return plait.Loss(
            losses.sum() + out.balancing_loss.sum(), out.mask.sum(), metrics | {"clip_share": is_clipped.sum()}
        )


def group_advantages(groups: Tensor, scale: str) -> Tensor:
    """Centres the rewards of each prompt, which are a row of `groups`, and divides by the deviation `scale` names."""
    shifted = groups - groups[:, :1]  # so that equal rewards give exactly 0, whatever their mean rounds to
    centred = shifted - shifted.mean(1, keepdim=True)
    if scale == "none":
        return centred
    return centred / ((groups.std(1, keepdim=True) if scale == "group" else groups.std()) + 1e-4)
