"""Group relative policy optimisation (Shao et al., 2024): a sample is as good as it beats the others of its prompt."""

from dataclasses import InitVar, dataclass
from typing import Any

import torch

from plait.engine.loss import Loss, Result
from plait.parallel.output import Output
from plait.training.objectives.on_policy import OnPolicy, clipped
from plait.training.setup import Setup


@dataclass
class GRPO(OnPolicy):
    setup: InitVar[Setup]
    reward: Any
    group_size: int
    beta: float
    num_iterations: int
    epsilon: float
    epsilon_high: float | None
    scale_rewards: str

    def __post_init__(self, setup: Setup) -> None:
        self.engine = setup.policy(dropout=False)
        self.rollouts = setup.rollouts(self.reward)
        self.reference = setup.reference() if self.beta else None

    def step(self, batch: dict[str, Any]) -> Result:
        rolled = self.rollouts(batch, per_prompt=self.group_size)
        groups = rolled["rewards"].view(-1, self.group_size)
        rolled["advantages"] = advantages(groups, self.scale_rewards).view(-1, 1)
        if self.reference:
            rolled["reference"] = self.reference(rolled, self.logprobs)
        if self.num_iterations > 1:
            rolled["drawn"] = self.engine.score(rolled, self.logprobs)
        updates = [self.engine.step(rolled, self.loss) for _ in range(self.num_iterations)]
        return self.summary(updates, rolled, reward_std=groups.std(1).mean().item())

    def loss(self, out: Output, rows: dict[str, Any]) -> Loss:
        out = out.at_temperature(self.rollouts.temperature)
        metrics = {"entropy": out.entropy.sum()}
        gains = out.logprobs - rows.get("drawn", out.logprobs.detach())
        weights = rows["advantages"].to(gains.dtype) * out.mask
        losses, is_clipped = clipped(gains, weights, self.epsilon, self.epsilon_high or self.epsilon)
        if self.beta:
            behind = rows["reference"] - out.logprobs
            kl = (behind.expm1() - behind) * gains.exp()  # even at 1, the ratio makes the gradient that of the KL
            losses, metrics["kl"] = losses + self.beta * kl, kl.sum()
        return Loss(losses.sum(), out.mask.sum(), metrics | {"clip_share": is_clipped.sum()})


def advantages(groups: torch.Tensor, scale: str) -> torch.Tensor:
    shifted = groups - groups[:, :1]  # so that equal rewards give exactly 0, whatever their mean rounds to
    centred = shifted - shifted.mean(1, keepdim=True)
    if scale == "none":
        return centred
    return centred / ((groups.std(1, keepdim=True) if scale == "group" else groups.std()) + 1e-4)
