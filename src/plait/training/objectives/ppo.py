"""Proximal policy optimisation (Schulman et al., 2017), with a value head and a KL penalty in each token's reward."""

from dataclasses import InitVar, dataclass
from typing import Any

import torch
from torch import nn

from plait.engine.loss import Loss, Result
from plait.parallel.output import Output
from plait.training.objectives.on_policy import OnPolicy, clipped
from plait.training.setup import Setup


@dataclass
class PPO(OnPolicy):
    setup: InitVar[Setup]
    reward: Any
    epochs: int
    beta: float
    num_mini_batches: int
    cliprange: float
    cliprange_value: float
    vf_coef: float
    gamma: float
    lam: float

    def __post_init__(self, setup: Setup) -> None:
        value_head = nn.Linear(setup.hidden_size, 1)
        for parameter in value_head.parameters():
            nn.init.zeros_(parameter)
        self.engine = setup.policy(heads={"value": value_head}, dropout=False)
        self.rollouts = setup.rollouts(self.reward)
        self.reference = setup.reference() if self.beta else None

    def step(self, batch: dict[str, Any]) -> Result:
        rolled = self.rollouts(batch)
        mask = rolled["completion_mask"]
        drawn, values = self.engine.score(rolled, lambda out, rows: (self.logprobs(out, rows), _values(out)))
        kl = drawn - self.reference(rolled, self.logprobs) if self.reference else torch.zeros_like(drawn)
        is_last = mask & (mask.cumsum(1) == mask.sum(1, keepdim=True))
        rewards = (rolled["rewards"][:, None] * is_last - self.beta * kl).to(values.dtype)
        gains = advantages(rewards, values, mask, self.gamma, self.lam)
        rolled |= {"drawn": drawn, "values": values, "returns": gains + values, "advantages": whitened(gains, mask)}

        count = min(self.num_mini_batches, len(mask))
        parts = [{key: value[first::count] for key, value in rolled.items()} for first in range(count)]
        updates = [self.engine.step(part, self.loss) for _ in range(self.epochs) for part in parts]
        return self.summary(updates, rolled, **{"kl": kl[mask].mean().item()} if self.beta else {})

    def loss(self, out: Output, rows: dict[str, Any]) -> Loss:
        out = out.at_temperature(self.rollouts.temperature)
        entropy, gains = out.entropy, out.logprobs - rows["drawn"]
        of_policy, is_clipped = clipped(gains, rows["advantages"], self.cliprange, self.cliprange)
        free = _values(out)
        held = free.clamp(rows["values"] - self.cliprange_value, rows["values"] + self.cliprange_value)
        of_values = torch.maximum((free - rows["returns"]).square(), (held - rows["returns"]).square()).sum() / 2
        metrics = {"entropy": entropy.sum(), "clip_share": is_clipped.sum(), "value_loss": of_values}
        return Loss(of_policy.sum() + self.vf_coef * of_values, out.mask.sum(), metrics)


def _values(out: Output) -> torch.Tensor:
    """At each new token, the value of the state in which it was drawn."""
    values = out.heads["value"][..., 0].roll(1, dims=1) * out.mask
    return values.to(torch.promote_types(values.dtype, torch.float32))


def advantages(
    rewards: torch.Tensor, values: torch.Tensor, mask: torch.Tensor, gamma: float, lam: float
) -> torch.Tensor:
    """Generalised advantage estimation. Rewards and values are 0 outside the mask."""
    surprises = rewards + gamma * nn.functional.pad(values[:, 1:], (0, 1)) - values
    for place in reversed(range(mask.shape[1] - 1)):
        surprises[:, place] += gamma * lam * surprises[:, place + 1]
    return surprises * mask


def whitened(values: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    variance, mean = torch.var_mean(values[mask], correction=int(mask.sum() > 1))
    return (values - mean) * (variance + 1e-8).rsqrt() * mask
