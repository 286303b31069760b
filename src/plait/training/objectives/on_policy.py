"""What PPO and GRPO share: they learn from the model's own samples, by a clipped objective."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch

from plait.engine.loss import Result
from plait.parallel.output import Output
from plait.training.objectives.base import Objective
from plait.training.rl.rollouts import Rollouts


class OnPolicy(Objective):
    reads = "prompts"
    rollouts: Rollouts

    def evaluate(self, batch: dict[str, Any]) -> Result:
        rolled = self.rollouts(batch, for_evaluation=True)
        reward, tokens = rolled["rewards"].mean().item(), int(rolled["attention_mask"].sum())
        return Result(loss=-reward, count=len(rolled["rewards"]), tokens=tokens, metrics={"reward": reward})

    def logprobs(self, out: Output, rows: dict[str, Any]) -> torch.Tensor:
        return out.at_temperature(self.rollouts.temperature).logprobs

    def summary(self, updates: Sequence[Result], rolled: dict[str, Any], **metrics: float) -> Result:
        """Means over a step's updates, and what its samples earned."""
        made = [update for update in updates if not update.skipped] or updates
        count = sum(update.count for update in updates)
        metrics |= {name: sum(update.metrics[name] for update in updates) / count for name in updates[0].metrics}
        return replace(
            made[0],
            loss=sum(update.loss * update.count for update in updates) / count,
            grad_norm=fmean(update.grad_norm or 0 for update in made),
            tokens=int(rolled["attention_mask"].sum()),
            metrics={
                "reward": rolled["rewards"].mean().item(),
                "completion_length": rolled["completion_mask"].sum().item() / len(rolled["rewards"]),
                **metrics,
            },
        )


def clipped(
    gains: torch.Tensor, advantages: torch.Tensor, low: float, high: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's loss, from its gain in log-probability since it was drawn; and whether the clip holds it."""
    ratios = gains.exp()
    free, held = -advantages * ratios, -advantages * ratios.clamp(1 - low, 1 + high)
    return torch.maximum(free, held), held > free
