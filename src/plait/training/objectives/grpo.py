"""Group relative policy optimisation (Shao et al., 2024): a sample is as good as it beats the others of its prompt."""

from typing import Any

import torch

from plait.engine.output import Output
from plait.engine.results import Loss, Result
from plait.training.objectives.objective import Batch
from plait.training.objectives.on_policy import OnPolicy, clipped
from plait.training.recipe import GRPOSection
from plait.training.setup import Setup


class GRPO(OnPolicy):
    def __init__(self, setup: Setup, **settings: Any) -> None:
        self.settings = GRPOSection(**settings)
        self.engine = setup.policy(dropout=False)
        self.reference = setup.reference()
        self.rollouts = setup.rollouts(settings["reward"])

    def step(self, batch: Batch) -> Result:
        settings = self.settings
        rolled = self.rollouts(batch, per_prompt=settings.group_size)
        groups = rolled["rewards"].view(-1, settings.group_size)
        rolled["advantages"] = advantages(groups, settings.scale_rewards).view(-1, 1)
        if settings.beta:
            rolled["reference"] = self.reference(rolled, self.logprobs)
        if settings.num_iterations > 1:
            rolled["drawn"] = self.engine.score(rolled, self.logprobs)
        updates = [self.engine.step(rolled, self.loss) for _ in range(settings.num_iterations)]
        return self.summary(updates, rolled, reward_std=groups.std(1).mean().item())

    def loss(self, out: Output, rows: dict[str, Any]) -> Loss:
        settings, out = self.settings, out.at_temperature(self.rollouts.temperature)
        metrics = {"entropy": out.entropy.sum()}
        gains = out.logprobs - rows.get("drawn", out.logprobs.detach())
        weights = rows["advantages"].to(gains.dtype) * out.mask
        losses, is_clipped = clipped(gains, weights, settings.epsilon, settings.epsilon_high or settings.epsilon)
        if settings.beta:
            behind = rows["reference"] - out.logprobs
            kl = behind.expm1() - behind
            losses, metrics["kl"] = losses + settings.beta * kl, kl.sum()
        return Loss(losses.sum(), out.mask.sum(), metrics | {"clip_share": is_clipped.sum()})


def advantages(groups: torch.Tensor, scale: str) -> torch.Tensor:
    shifted = groups - groups[:, :1]  # so that equal rewards give exactly 0, whatever their mean rounds to
    centred = shifted - shifted.mean(1, keepdim=True)
    if scale == "none":
        return centred
    return centred / ((groups.std(1, keepdim=True) if scale == "group" else groups.std()) + 1e-4)
