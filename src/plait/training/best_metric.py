"""The metric that `output.best` names: whether a run will have it, and which way is better. This needs no torch."""

from collections.abc import Collection
from dataclasses import dataclass
from math import isfinite
from typing import Literal

from plait.config.recipe import Recipe, RewardedSection
from plait.errors import Refusal, did_you_mean, list_some
from plait.training.metric_names import eval_source_names, reward_names
from plait.training.objectives.registry import built_in_objectives

Mode = Literal["min", "max"]

_HIGHER = ("accuracy", "reward", "margin", "chosen_reward", "log_odds_chosen")
_LOWER = ("loss", "kl", "cross_entropy", "rejected_reward", "truncated_share")
_LOWER_OF_TOOLS = ("tools/failure_frequency", "tools/overflow_frequency")


@dataclass(frozen=True)
class Criterion:
    """What a run ranks its models by. Only values under equal criteria can be compared."""

    metric: str
    mode: Mode
    data: str
    """A digest of the rows and of the user's code that the metric is measured with."""

    def is_better(self, value: float | None, than: float | None) -> bool:
        if value is None or not isfinite(value):
            return False
        return than is None or (value < than if self.mode == "min" else value > than)


def check_best(recipe: Recipe) -> None:
    """Refuses `output.best` and `train.patience` where the recipe alone shows that they can't work."""
    metric, patience = recipe.output.best, recipe.train.patience
    if metric is None:
        if patience:
            raise Refusal(
                "train.patience counts evaluations without a better output.best, which isn't set. "
                "Set output.best=eval_loss, or drop it with train.patience=null."
            )
        return
    if not recipe.data.eval:
        raise Refusal(
            f"output.best={metric} needs rows to evaluate. Set data.eval to a file, or to a share such as 0.05."
        )
    if patience and not recipe.train.eval_every:
        raise Refusal(
            "train.patience counts evaluations, but without train.eval_every the run evaluates only at its end. "
            "Set that, such as train.eval_every=100."
        )
    if (known := known_metrics(recipe)) is not None:
        check_among(metric, known)
    mode_of(recipe)


def known_metrics(recipe: Recipe) -> list[str] | None:
    """Returns all metrics that an evaluation may have, or `None` if the user's code decides that."""
    objective, settings = built_in_objectives().get(recipe.train.objective), recipe.objective_settings
    if objective is None or (isinstance(settings, RewardedSection) and settings.environment):
        return None
    if (own := objective.traits(settings).eval_metrics) is None:
        return None
    sources = eval_source_names(recipe.data)
    by_source = [f"loss/{name}" for name in sources if sources[1:]]
    return [f"eval_{name}" for name in ("loss", *by_source, *own, *_reward_weights(recipe))]


def _reward_weights(recipe: Recipe) -> dict[str, float]:
    names = reward_names(each.name for each in recipe.rewards)
    return {f"reward/{name}": each.weight for name, each in zip(names, recipe.rewards, strict=True)}


def check_among(metric: str, names: Collection[str]) -> None:
    if metric not in names:
        advice = did_you_mean(metric, names) or f" Choose among {list_some(list(names), 20)}."
        raise Refusal(f"output.best={metric} is not a metric of this run's evaluations.{advice}")


def mode_of(recipe: Recipe) -> Mode:
    """Returns `output.best_mode`, or else the direction that the metric's name implies."""
    if recipe.output.best_mode:
        return recipe.output.best_mode
    name = str(recipe.output.best).removeprefix("eval_")
    if name.startswith("reward/"):
        return "min" if _reward_weights(recipe).get(name, 1) < 0 else "max"
    if name in _HIGHER:
        return "max"
    if name in (*_LOWER, *_LOWER_OF_TOOLS) or name.startswith("loss/") or name.endswith("_loss"):
        return "min"
    raise Refusal(
        f"plait can't tell whether a lower or a higher output.best={recipe.output.best} is better. "
        "Set output.best_mode=min or output.best_mode=max."
    )
