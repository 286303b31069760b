"""What PPO and GRPO share: both learn from the model's own samples, by a clipped surrogate loss."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import TYPE_CHECKING, Any

import plait
from plait.training.objectives.base import Objective, rows_of

if TYPE_CHECKING:
    from torch import Tensor

    from plait.training.rl.rollouts import Rollouts

_FAILURES = "tools/failure_frequency"
"""This metric is a share of the calls, and the tools' others are means over episodes."""


class OnPolicy(Objective):
    reads = "prompts"
    rollouts: Rollouts

    def evaluate(self, batch: dict[str, Any]) -> plait.Result:
        return self._measure(self.rollouts(batch, for_evaluation=True))

    def evaluate_parts(self, batch: dict[str, Any], parts: Sequence[Tensor]) -> list[plait.Result]:
        rollout = self.rollouts(batch, for_evaluation=True)
        return [self._measure(rows_of(rollout, part)) for part in parts]

    def _measure(self, rollout: dict[str, Any]) -> plait.Result:
        entropy = self.engine.evaluate(rollout, self._entropy)
        metrics = sample_metrics(rollout) | {"entropy": entropy.loss}
        counts = {name: int(rollout[name].isfinite().sum()) for name in metrics if name.startswith("reward/")}
        counts |= {_FAILURES: int(rollout["tool_calls"].sum())} if _FAILURES in metrics else {}
        return replace(
            entropy,
            loss=-metrics["reward"],
            count=len(rollout["rewards"]),
            metrics=metrics,
            metric_counts=counts | {"entropy": entropy.count},
        )

    def _entropy(self, out: plait.Output, rows: dict[str, Any]) -> plait.Loss:
        return plait.Loss(out.at_temperature(self.rollouts.temperature).entropy.sum(), out.mask.sum())

    def logprobs(self, out: plait.Output, rows: dict[str, Any]) -> Tensor:
        """Scores the tokens at the temperature that they were sampled with."""
        return out.at_temperature(self.rollouts.temperature).logprobs

    def summarize(self, updates: Sequence[plait.Result], rollout: dict[str, Any], **metrics: float) -> plait.Result:
        """Averages a step's updates into one result, and adds the metrics of its samples."""
        applied = [update for update in updates if not update.skipped] or updates
        count = sum(update.count for update in updates) or 1
        metrics |= {name: sum(update.metrics[name] for update in updates) / count for name in updates[0].metrics}
        imbalances = [update.expert_imbalance for update in updates if update.expert_imbalance is not None]
        return replace(
            applied[0],
            loss=sum(update.loss * update.count for update in updates) / count,
            grad_norm=fmean(update.grad_norm or 0 for update in applied),
            tokens=int(rollout["attention_mask"].sum()),
            expert_imbalance=fmean(imbalances) if imbalances else None,
            metrics=sample_metrics(rollout) | metrics,
        )


def eval_metrics(has_tools: bool) -> tuple[str, ...]:
    of_tools = ("turns", "tools/call_frequency", _FAILURES, "tools/overflow_frequency") if has_tools else ()
    return "reward", "completion_length", "truncated_share", "entropy", *of_tools


def sample_metrics(rollout: dict[str, Any]) -> dict[str, float]:
    """Returns means over the completions. A single reward's is over those that it has scored, and NaN if none."""
    return {
        "reward": rollout["rewards"].mean().item(),
        **{name: scores.nanmean().item() for name, scores in rollout.items() if name.startswith("reward/")},
        "completion_length": rollout["completion_mask"].sum().item() / len(rollout["rewards"]),
        "truncated_share": rollout["truncated"].double().mean().item(),
        **_tool_metrics(rollout),
    }


def _tool_metrics(rollout: dict[str, Any]) -> dict[str, float]:
    """The names of the frequencies of calls and failures are TRL's."""
    if "tool_overflow" not in rollout:
        return {}
    rows, calls = len(rollout["turns"]), int(rollout["tool_calls"].sum())
    return {
        "turns": int(rollout["turns"].sum()) / rows,
        "tools/call_frequency": calls / rows,
        _FAILURES: int(rollout["tool_failures"].sum()) / max(calls, 1),
        "tools/overflow_frequency": int(rollout["tool_overflow"].sum()) / rows,
    }


def clipped_surrogate(log_ratios: Tensor, advantages: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    """Returns each token's loss, and whether the clip has changed it."""
    ratios = log_ratios.exp()
    unclipped, clipped = -advantages * ratios, -advantages * ratios.clamp(1 - low, 1 + high)
    return unclipped.maximum(clipped), clipped > unclipped
