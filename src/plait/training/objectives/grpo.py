"""Group relative policy optimisation (Shao et al., 2024): a sample's advantage is over the others of its prompt.

Its settings also give DAPO, Dr. GRPO, GSPO and CISPO.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BeforeValidator, Field

import plait
from plait.config.recipe import RewardedSection, setting
from plait.config.values import Amount, Count, Positive
from plait.training.objectives.base import Traits, register_objective
from plait.training.objectives.on_policy import OnPolicy, clipped_surrogate, eval_metrics

if TYPE_CHECKING:
    from torch import Tensor

    from plait.training.setup import Setup


def _scale_from_bool(value: Any) -> Any:
    return "group" if value is True else "none" if value is False else value


_Scale = Annotated[Literal["group", "batch", "none"], BeforeValidator(_scale_from_bool)]


class GRPOSettings(RewardedSection):
    group_size: Annotated[int, Field(ge=2)] = setting(8, "8")
    beta: Amount = setting(0.0, "0.04")
    num_iterations: Count = setting(1, "2")
    epsilon: Positive = setting(0.2, "0.2")
    epsilon_high: Positive | None = setting(None, "0.28")
    scale_rewards: _Scale = setting("group", "none")
    loss_type: Literal["dapo", "grpo", "bnpo", "dr_grpo", "cispo"] = setting("dapo", "dr_grpo")
    importance_sampling_level: Literal["token", "sequence"] = setting("token", "sequence")
    mask_truncated_completions: bool = setting(False, "true")
    dynamic_sampling: bool = setting(False, "true")
    max_sampling_rounds: Count = setting(4, "10")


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
            eval_metrics=eval_metrics(settings.has_tools),
        )

    def __init__(self, setup: Setup, reward: Any, **settings: Any) -> None:
        self.settings = GRPOSettings(**settings)
        self.engine = setup.policy()
        self.rollouts = setup.rollouts(reward, **self.settings.tool_keywords)
        self.reference = setup.reference() if self.settings.beta else None
        self.extra_batch = setup.extra_batch

    def step(self, batch: dict[str, Any]) -> plait.Result:
        from plait.training.rl.rollout_rows import select_rows

        settings, size = self.settings, self.settings.group_size
        rollout = sampled = self._sample(batch)
        has_signal = groups_with_signal(sampled["rewards"], size)
        if settings.dynamic_sampling:
            is_kept = has_signal & (has_signal.cumsum(0) <= len(batch["prompts"]))
            rollout = select_rows(sampled, is_kept.repeat_interleave(size))
        rollout["advantages"] = group_advantages(rollout["rewards"].view(-1, size), settings.scale_rewards).view(-1, 1)
        num_rows = len(rollout["rewards"])
        if settings.mask_truncated_completions:
            rollout = select_rows(rollout, ~rollout["truncated"])
        rollout["loss_weights"] = self._loss_weights(rollout["completion_mask"].sum(1, keepdim=True), num_rows)
        return self.summarize(
            self._train(rollout),
            sampled,
            reward_std=sampled["rewards"].view(-1, size).std(1).mean().item(),
            no_signal_share=(~has_signal).double().mean().item(),
        )

    def _sample(self, batch: dict[str, Any]) -> dict[str, Any]:
        """Dynamic sampling goes on with other prompts, until a batch's worth of groups has signal."""
        from plait.training.rl.rollout_rows import concat_rows

        settings, size = self.settings, self.settings.group_size
        sampled = self.rollouts(batch, per_prompt=size)
        for number in range(1, settings.max_sampling_rounds if settings.dynamic_sampling else 1):
            if groups_with_signal(sampled["rewards"], size).sum() >= len(batch["prompts"]):
                break
            sampled = concat_rows([sampled, self.rollouts(self.extra_batch(number), per_prompt=size)])
        return sampled

    def _loss_weights(self, lengths: Tensor, num_rows: int) -> Tensor:
        """The engine takes the mean over tokens. A weight for each row turns that into the mean of `loss_type`."""
        lengths = lengths.double()
        if self.settings.loss_type == "grpo":
            return lengths.sum() / (num_rows * lengths)
        if self.settings.loss_type == "dr_grpo":
            return (lengths.sum() / (num_rows * self.rollouts.max_new_tokens)).repeat(len(lengths), 1)
        return lengths.new_ones(lengths.shape)

    def _train(self, rollout: dict[str, Any]) -> list[plait.Result]:
        """Rows that add nothing to the gradient get only one forward pass, so that the metrics still cover them."""
        from plait.engine.engine import is_mixture
        from plait.training.rl.rollout_rows import idle_rows, select_rows

        # A KL term, a balancing loss and a router's bias learn from every row.
        if self.reference or is_mixture(self.engine) or not (is_idle := idle_rows(rollout)).any():
            return self._update(rollout)
        idle, active = self.engine.evaluate(select_rows(rollout, is_idle), self.loss), select_rows(rollout, ~is_idle)
        count = int(rollout["completion_mask"].sum())
        active["loss_weights"] *= (count - idle.count) / count
        return [
            replace(update, count=count, metrics={key: own + idle.metrics[key] for key, own in update.metrics.items()})
            for update in self._update(active)
        ]

    def _update(self, rollout: dict[str, Any]) -> list[plait.Result]:
        if self.reference:
            rollout["ref_logprobs"] = self.reference(rollout, self.logprobs)
        if self.settings.num_iterations > 1:
            rollout["old_logprobs"] = self.engine.score(rollout, self.logprobs)
        return [self.engine.step(rollout, self.loss) for _ in range(self.settings.num_iterations)]

    def loss(self, out: plait.Output, rows: dict[str, Any]) -> plait.Loss:
        settings, out = self.settings, out.at_temperature(self.rollouts.temperature)
        metrics = {"entropy": out.entropy.sum()}
        old_logprobs = rows.get("old_logprobs", out.logprobs.detach())
        log_weights = log_ratios = out.logprobs - old_logprobs
        if settings.importance_sampling_level == "sequence":
            log_weights = log_ratios.sum(1, keepdim=True) / out.mask.sum(1, keepdim=True)
        advantages = rows["advantages"].to(log_ratios.dtype) * out.mask
        high = settings.epsilon_high or settings.epsilon
        if settings.loss_type == "cispo":  # it caps a token's weight, and keeps its gradient
            weights = log_weights.detach().exp()
            losses = -weights.clamp(max=high) * advantages * out.logprobs
            is_clipped = (weights > high) & (advantages > 0)
        else:
            losses, is_clipped = clipped_surrogate(log_weights, advantages, settings.epsilon, high)
        losses, sampling = self.rollouts.correct(losses, old_logprobs, rows, out.mask)
        if settings.beta:
            ref_log_ratios = rows["ref_logprobs"] - out.logprobs
            # Even where it is 1, the importance ratio makes the gradient that of the KL divergence.
            kl = (ref_log_ratios.expm1() - ref_log_ratios) * log_ratios.exp()
            losses, metrics["kl"] = losses + settings.beta * kl, kl.sum()
        total = (losses * rows["loss_weights"].to(losses.dtype)).sum() + out.balancing_loss.sum()
        return plait.Loss(total, out.mask.sum(), metrics | sampling | {"clip_share": is_clipped.sum()})


def groups_with_signal(rewards: Tensor, size: int) -> Tensor:
    """Tells for each group whether its rewards differ."""
    groups = rewards.view(-1, size)
    return (groups != groups[:, :1]).any(1)


def group_advantages(groups: Tensor, scale: str) -> Tensor:
    """Centres the rewards of each prompt, which are a row of `groups`, and divides by the deviation `scale` names."""
    shifted = groups - groups[:, :1]  # so that equal rewards give exactly 0, whatever their mean rounds to
    centred = shifted - shifted.mean(1, keepdim=True)
    if scale == "none" or not len(groups):
        return centred
    return centred / ((groups.std(1, keepdim=True) if scale == "group" else groups.std()) + 1e-4)
