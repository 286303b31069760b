"""Proximal policy optimisation (Schulman et al., 2017), with a value head and a KL penalty in each token's reward."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

import plait
from plait.config.recipe import RewardedSection, setting
from plait.config.values import Amount, Count, Positive
from plait.training.objectives.base import Traits, register_objective
from plait.training.objectives.on_policy import OnPolicy, clipped_surrogate, eval_metrics

if TYPE_CHECKING:
    from torch import Tensor

    from plait.training.setup import Setup


class PPOSettings(RewardedSection):
    epochs: Count = setting(4, "4")
    beta: Amount = setting(0.05, "0.05")
    num_mini_batches: Count = setting(1, "2")
    cliprange: Positive = setting(0.2, "0.2")
    cliprange_value: Positive = setting(0.2, "0.2")
    vf_coef: Amount = setting(0.1, "0.1")
    gamma: Annotated[Amount, Field(le=1)] = setting(1.0, "1")
    lam: Annotated[Amount, Field(le=1)] = setting(0.95, "0.95")


@register_objective("ppo")
class PPO(OnPolicy):
    Settings = PPOSettings

    @classmethod
    def traits(cls, settings: PPOSettings) -> Traits:
        return Traits(
            dropout=False,
            has_reference=settings.beta > 0,
            samples_per_prompt=1,
            updates=settings.epochs,
            scoring_passes=1 + (settings.beta > 0),
            replays_head=True,
            eval_metrics=eval_metrics(settings.has_tools),
            heads=("value",),
        )

    def __init__(self, setup: Setup, reward: Any, **settings: Any) -> None:
        from torch import nn

        self.settings = PPOSettings(**settings)
        value_head = nn.Linear(setup.hidden_size, 1)
        for parameter in value_head.parameters():
            nn.init.zeros_(parameter)
        self.engine = setup.policy(heads={"value": value_head})
        self.rollouts = setup.rollouts(reward, **self.settings.tool_keywords)
        self.reference = setup.reference() if self.settings.beta else None

    def step(self, batch: dict[str, Any]) -> plait.Result:
        settings, rollout = self.settings, self.rollouts(batch)
        mask = rollout["completion_mask"]
        logprobs, values = self.engine.score(rollout, lambda out, rows: (self.logprobs(out, rows), _values(out)))
        kl = logprobs - self.reference(rollout, self.logprobs) if self.reference else logprobs.new_zeros(logprobs.shape)
        is_last = mask & (mask.cumsum(1) == mask.sum(1, keepdim=True))
        rewards = (rollout["rewards"][:, None] * is_last - settings.beta * kl).to(values.dtype)
        advantages = estimate_advantages(rewards, values, mask, settings.gamma, settings.lam)
        rollout |= {"old_logprobs": logprobs, "old_values": values}
        rollout |= {"returns": advantages + values, "advantages": whiten(advantages, mask)}
        count = min(settings.num_mini_batches, len(mask))
        mini_batches = [{key: value[first::count] for key, value in rollout.items()} for first in range(count)]
        updates = [self.engine.step(each, self.loss) for _ in range(settings.epochs) for each in mini_batches]
        return self.summarize(updates, rollout, **{"kl": kl[mask].mean().item()} if settings.beta else {})

    def loss(self, out: plait.Output, rows: dict[str, Any]) -> plait.Loss:
        settings, out = self.settings, out.at_temperature(self.rollouts.temperature)
        entropy, log_ratios = out.entropy, out.logprobs - rows["old_logprobs"]
        losses, is_clipped = clipped_surrogate(log_ratios, rows["advantages"], settings.cliprange, settings.cliprange)
        losses, sampling = self.rollouts.correct(losses, rows["old_logprobs"], rows, out.mask)
        values, old_values, returns = _values(out), rows["old_values"], rows["returns"]
        clipped = values.clamp(old_values - settings.cliprange_value, old_values + settings.cliprange_value)
        value_loss = (values - returns).square().maximum((clipped - returns).square()).sum() / 2
        metrics = {"entropy": entropy.sum(), "clip_share": is_clipped.sum(), "value_loss": value_loss}
        total = losses.sum() + settings.vf_coef * value_loss + out.balancing_loss.sum()
        return plait.Loss(total, out.mask.sum(), metrics | sampling)


def _values(out: plait.Output) -> Tensor:
    """Returns, at each new token, the value of the state in which it was sampled."""
    import torch

    values = out.heads["value"][..., 0].roll(1, dims=1) * out.mask
    return values.to(torch.promote_types(values.dtype, torch.float32))


def estimate_advantages(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float) -> Tensor:
    """Runs generalised advantage estimation. Rewards and values must be 0 outside the mask.

    A tool's tokens are no steps: the state after a call is the one in which the next reply begins.
    """
    from torch.nn.functional import pad

    steps = (~mask).byte().argsort(dim=1, stable=True)[:, : int(mask.sum(1).max())]
    rewards, values = rewards.gather(1, steps), values.gather(1, steps)
    advantages = rewards + gamma * pad(values[:, 1:], (0, 1)) - values
    for position in reversed(range(steps.shape[1] - 1)):
        advantages[:, position] += gamma * lam * advantages[:, position + 1]
    return advantages.new_zeros(mask.shape).scatter(1, steps, advantages)


def whiten(values: Tensor, mask: Tensor) -> Tensor:
    """Gives the values inside the mask a mean of 0 and a variance of 1."""
    import torch

    variance, mean = torch.var_mean(values[mask], correction=int(mask.sum() > 1))
    return (values - mean) * (variance + 1e-8).rsqrt() * mask
