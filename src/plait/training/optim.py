"""Builds a recipe's optimizer, and sets its learning rates."""

import pkgutil
from dataclasses import dataclass, replace
from math import ceil, cos, pi, sqrt

from torch import nn, optim

from plait.config.recipe import OptimizerSection
from plait.engine.engine import Engine, count_updates, token_row_scale
from plait.models.lora_layers import TOKEN_ROWS

_WSD_DECAY_SHARE = 0.2
_PEAK_LR = "peak_lr"
"""The key of a parameter group that keeps the rate which the group was built with. Checkpoints save it."""
_FIRST_ROW_UPDATE = 0.2
"""How far the first update moves a new token's row, as a share of the size of a trained row's values."""


def make_optimizer(settings: OptimizerSection, named: list[tuple[str, nn.Parameter]]) -> optim.Optimizer:
    """Builds the optimizer. Weight decay skips vectors, and the token rows that train beside LoRA, which come last."""
    token_rows = [(name, value) for name, value in named if name.endswith(TOKEN_ROWS)]
    others = [(name, value) for name, value in named if not name.endswith(TOKEN_ROWS)]
    groups = [
        {"params": [(name, value) for name, value in others if value.ndim > 1], "weight_decay": settings.weight_decay},
        {"params": [(name, value) for name, value in others if value.ndim <= 1], "weight_decay": 0.0},
        {"params": token_rows, "weight_decay": 0.0},
    ]
    options = {key: getattr(settings, key) for key in settings.spec.options}
    options = {key: tuple(value) if isinstance(value, list) else value for key, value in options.items()}
    optimizer_class = pkgutil.resolve_name(settings.spec.class_name)
    return optimizer_class([group for group in groups if group["params"]], lr=settings.lr, **options)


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
        """Returns what `optimizer.lr` has become after `done` steps. Neither the first nor the last rate is zero."""
        if done < self.warmup:
            return settings.lr * (done + 1) / self.warmup
        return settings.min_lr + (settings.lr - settings.min_lr) * self._decay(settings, done)

    def apply(self, optimizer: optim.Optimizer, settings: OptimizerSection, done: int) -> None:
        """Sets each group's rate to its own peak rate times the schedule's factor, which is `rate / optimizer.lr`."""
        rate = self.rate(settings, done)
        for group in optimizer.param_groups:
            # In this order, a group that peaks at `optimizer.lr` gets exactly `rate`. So do those of old checkpoints.
            group["lr"] = rate * (group.get(_PEAK_LR, settings.lr) / settings.lr) if settings.lr else 0.0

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
        curves = {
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
            group[_PEAK_LR] = float(group["lr"])


def boost_token_rows(engine: Engine, settings: OptimizerSection) -> None:
    """Raises the rate of the token rows that train beside LoRA.

    An untrained row has to move by about its own size before the model predicts its token. Adam moves each value by
    about the rate, so at a fine-tune's rate that would take thousands of steps. The boost lasts only while the
    optimizer steps, so the rate that is reported and saved is the schedule's.
    """
    optimizer, row_size = engine.optimizer, token_row_scale(engine)
    if not (optimizer and row_size and settings.lr and settings.spec.is_adaptive):
        return
    scheduled: list[float] = []

    def boost(optimizer: optim.Optimizer, *_: object) -> None:
        wanted = _FIRST_ROW_UPDATE * row_size / sqrt(1 + count_updates(engine))
        scheduled.append(optimizer.param_groups[-1]["lr"])
        optimizer.param_groups[-1]["lr"] = scheduled[-1] * max(1.0, wanted / settings.lr)

    def restore(optimizer: optim.Optimizer, *_: object) -> None:
        optimizer.param_groups[-1]["lr"] = scheduled.pop()

    if any(name.endswith(TOKEN_ROWS) for name in optimizer.param_groups[-1].get("param_names", ())):
        optimizer.register_step_pre_hook(boost)
        optimizer.register_step_post_hook(restore)
