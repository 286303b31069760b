"""A recipe's optimizer and learning-rate schedule."""

from dataclasses import dataclass, replace
from math import ceil, cos, pi, sqrt

from torch import nn, optim

from plait.engine.engine import Engine, row_size_of, updates_of
from plait.models.lora_layers import TOKEN_ROWS
from plait.config.recipe import OptimizerSection

_WSD_DECAY_SHARE = 0.2


def make_optimizer(settings: OptimizerSection, named: list[tuple[str, nn.Parameter]]) -> optim.Optimizer:
    matrices = [(name, piece) for name, piece in named if piece.ndim > 1]
    vectors = [(name, piece) for name, piece in named if piece.ndim <= 1]
    groups = [
        {"params": pieces, "weight_decay": decay}
        for pieces, decay in ((matrices, settings.weight_decay), (vectors, 0.0))
        if pieces
    ]
    if settings.name == "sgd":
        return optim.SGD(groups, lr=settings.lr, momentum=settings.momentum)
    kind = optim.AdamW if settings.name == "adamw" else optim.Adam
    return kind(groups, lr=settings.lr, betas=(settings.betas[0], settings.betas[1]), eps=settings.eps)


@dataclass(frozen=True)
class LRSchedule:
    steps: int
    warmup: int
    height: float = 1.0
    """Of the curve after the warm-up, above `min_lr`. See `with_length`."""

    @classmethod
    def of(cls, settings: OptimizerSection, steps: int) -> "LRSchedule":
        return cls(steps, ceil(round(settings.warmup * steps, 6)) if settings.warmup < 1 else int(settings.warmup))

    def rate(self, settings: OptimizerSection, done: int) -> float:
        """For the update after `done` earlier ones. Neither the first nor the last is zero."""
        if done < self.warmup:
            return settings.lr * (done + 1) / self.warmup
        return settings.min_lr + (settings.lr - settings.min_lr) * self._share(settings, done)

    def with_length(self, settings: OptimizerSection, steps: int, done: int) -> "LRSchedule":
        """Without `reschedule`, the new curve is lowered until it passes through the rate of the last update."""
        if settings.reschedule:
            return LRSchedule.of(settings, steps)
        new = replace(self, steps=steps)
        if steps <= self.steps or done <= self.warmup:
            return new
        return replace(new, height=self.height * self._share(settings, done - 1) / new._share(settings, done - 1))

    def _share(self, settings: OptimizerSection, done: int) -> float:
        progress = min(1.0, (done - self.warmup) / max(1, self.steps - self.warmup))
        shares = {
            "constant": 1.0,
            "cosine": (1 + cos(pi * progress)) / 2,
            "linear": 1 - progress,
            "wsd": min(1.0, (1 - progress) / _WSD_DECAY_SHARE),
        }
        return self.height * shares[settings.schedule]


# The learning rate of the rows that train beside LoRA.
#
# An untrained row has to move by about its own size before the model says its token. Adam moves each number by about
# the rate, so at a fine-tune's that would take thousands of steps.


_FIRST_STEP = 0.2
"""Of the size of a trained row's numbers."""


def with_rows_apart(settings: OptimizerSection, named: list[tuple[str, nn.Parameter]]) -> optim.Optimizer:
    """The recipe's optimizer, with the rows in a last group that has no weight decay."""
    rows = [(name, piece) for name, piece in named if name.endswith(TOKEN_ROWS)]
    others = [(name, piece) for name, piece in named if not name.endswith(TOKEN_ROWS)]
    optimizer = make_optimizer(settings, others or rows)
    if rows and others:
        optimizer.add_param_group({"params": rows})
    if rows:
        optimizer.param_groups[-1]["weight_decay"] = 0.0
    return optimizer


def speed_up_rows(engine: Engine, settings: OptimizerSection) -> None:
    """Only during an update, so that all groups have the one rate that is set, reported and saved."""
    optimizer, size = engine.optimizer, row_size_of(engine)
    if not (optimizer and size and settings.lr and settings.name != "sgd"):
        return
    rates: list[float] = []

    def speed_up(own: optim.Optimizer, *_: object) -> None:
        wanted = _FIRST_STEP * size / sqrt(1 + updates_of(engine))
        rates.append(own.param_groups[-1]["lr"])
        own.param_groups[-1]["lr"] = rates[-1] * max(1.0, wanted / settings.lr)

    def slow_down(own: optim.Optimizer, *_: object) -> None:
        own.param_groups[-1]["lr"] = rates.pop()

    if any(name.endswith(TOKEN_ROWS) for name in optimizer.param_groups[-1].get("param_names", ())):
        optimizer.register_step_pre_hook(speed_up)
        optimizer.register_step_post_hook(slow_down)
