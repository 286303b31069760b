"""The learning rate of the rows that train beside LoRA.

An untrained row has to move by about its own size before the model says its token. Adam moves each number by about
the rate, so at a fine-tune's that would take thousands of steps.
"""

from math import sqrt

from torch import nn, optim

from plait.engine.engine import Engine, row_size_of, updates_of
from plait.models.token_rows import TOKEN_ROWS
from plait.training.optimizer import make_optimizer
from plait.training.recipe import OptimizerSection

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
