"""Builds a recipe's optimizer, and sets its learning rates."""

import pkgutil
from dataclasses import dataclass, replace
from math import ceil, cos, pi, sqrt
from typing import Any

from torch import nn, optim

from plait.config.optimizers import OPTIMIZERS, OptimizerSpec
from plait.config.recipe import OptimizerSection
from plait.engine.engine import Engine, count_updates, token_row_scale
from plait.models.lora_layers import TOKEN_ROWS
from plait.training.param_groups import PEAK_LR, Names, param_groups
from plait.training.user_optimizer import call_function, measure_spec

_WSD_DECAY_SHARE = 0.2
_INVERSE_SQRT_STEPS = 10_000
"""That schedule's time scale where there is no warm-up to give it, as in transformers."""
_FIRST_ROW_UPDATE = 0.2
"""How far the first update moves a new token's row, as a share of the size of a trained row's values."""


def optimizer_spec(settings: OptimizerSection) -> OptimizerSpec:
    """Returns what the estimate needs to know of the optimizer, or refuses one that can't be built."""
    if settings.name not in OPTIMIZERS:
        return measure_spec(settings)
    settings.spec.check_installed(settings.name)
    return settings.spec


def make_optimizer(
    settings: OptimizerSection, named: list[tuple[str, nn.Parameter]], names: Names | None = None
) -> optim.Optimizer:
    """Builds the optimizer of a rank's shards. `names` are the whole model's, which `optimizer.groups` matches."""
    groups = param_groups(settings, named, names)
    if settings.name not in OPTIMIZERS:
        return call_function(settings, groups)
    spec = optimizer_spec(settings)
    return pkgutil.resolve_name(spec.class_name)(groups, lr=settings.lr, **settings.arguments, **spec.fixed_arguments)


@dataclass(frozen=True)
class LRSchedule:
    """The learning-rate curve of a run. It counts the run's steps, of which each may make several updates."""

    steps: int
    warmup: int
    height: float = 1.0
    """Scales the part of the curve that lies above `min_lr` after the warm-up. See `with_length`."""

    @classmethod
    def of(cls, settings: OptimizerSection, steps: int) -> "LRSchedule":
        return cls(steps, ceil(round(settings.warmup * steps, 6)) if settings.warmup < 1 else int(settings.warmup))

    def rate(self, settings: OptimizerSection, done: int) -> float:
        """Returns what `optimizer.lr` has become after `done` steps. The last rate is never zero."""
        if done < self.warmup:
            from_zero = settings.warmup_from_zero and self.steps > 1  # or the run would train nothing
            return settings.lr * (done + (not from_zero)) / self.warmup
        return settings.min_lr + (settings.lr - settings.min_lr) * self._decay(settings, done)

    def apply(self, optimizer: optim.Optimizer, settings: OptimizerSection, done: int) -> None:
        """Sets each group's rate to its own peak rate times the schedule's factor, which is `rate / optimizer.lr`."""
        unit = settings if settings.lr else settings.model_copy(update={"lr": 1.0})  # only some groups may train
        rate = self.rate(unit, done)
        for group in optimizer.param_groups:
            # In this order, a group that peaks at `optimizer.lr` gets exactly `rate`. So do those of old checkpoints.
            group["lr"] = rate * (group.get(PEAK_LR, settings.lr) / unit.lr)

    def with_length(self, settings: OptimizerSection, steps: int, done: int) -> "LRSchedule":
        """Returns the curve for a new length. Without `reschedule`, it is lowered to pass through the last rate."""
        if settings.reschedule:
            return LRSchedule.of(settings, steps)
        new = replace(self, steps=steps)
        if steps <= self.steps or done <= self.warmup:
            return new
        return replace(new, height=self.height * self._decay(settings, done - 1) / new._decay(settings, done - 1))

    def _decay(self, settings: OptimizerSection, done: int) -> float:
        progress = min(1.0, (done - self.warmup) / max(1, self.steps - self.warmup))
        scale = self.warmup or _INVERSE_SQRT_STEPS
        curves = {
            "inverse_sqrt": sqrt(scale / (scale + max(0, done - self.warmup))),
            "constant": 1.0,
            "cosine": (1 + cos(pi * progress)) / 2,
            "linear": 1 - progress,
            "wsd": min(1.0, (1 - progress) / _WSD_DECAY_SHARE),
        }
        return self.height * curves[settings.schedule]


def record_peak_rates(optimizer: optim.Optimizer) -> None:
    """Notes the groups that were given rates of their own, for the schedule to scale. Others get `optimizer.lr`."""
    for group in optimizer.param_groups:
        if group.get("lr") not in (None, optimizer.defaults.get("lr")):
            group[PEAK_LR] = float(group["lr"])


def boost_token_rows(engine: Engine, settings: OptimizerSection) -> None:
    """Raises the rate of the token rows that train beside LoRA, unless they were given one of their own.

    An untrained row has to move by about its own size before the model predicts its token. Adam moves each value by
    about the rate, so at a fine-tune's rate that would take thousands of steps. The boost lasts only while the
    optimizer steps, so the rate that is reported and saved is the schedule's.
    """
    optimizer, row_size = engine.optimizer, token_row_scale(engine)
    if not (optimizer and row_size and settings.lr and settings.spec.is_adaptive):
        return
    scheduled: list[tuple[dict[str, Any], float]] = []

    def boost(optimizer: optim.Optimizer, *_: object) -> None:
        wanted = _FIRST_ROW_UPDATE * row_size / sqrt(1 + count_updates(engine))
        scheduled[:] = [(group, group["lr"]) for group in filter(_is_boosted, optimizer.param_groups)]
        for group, rate in scheduled:
            group["lr"] = rate * max(1.0, wanted / settings.lr)

    def restore(*_: object) -> None:
        for group, rate in scheduled:
            group["lr"] = rate

    if any(map(_is_boosted, optimizer.param_groups)):
        optimizer.register_step_pre_hook(boost)
        optimizer.register_step_post_hook(restore)


def _is_boosted(group: dict[str, Any]) -> bool:
    return PEAK_LR not in group and all(name.endswith(TOKEN_ROWS) for name in group.get("param_names") or [""])
