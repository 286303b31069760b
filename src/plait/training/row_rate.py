"""The learning rate of the rows that train beside LoRA.

An untrained stop token starts ten or more logits too low. Adam moves each number of its row by about the rate, and so
the logit by about the rate times the width: at a fine-tune's rate it would take a thousand steps to catch up.
"""

from torch import nn, optim

from plait.models.token_rows import ROWS
from plait.training.optimizer import make_optimizer
from plait.training.recipe import OptimizerSection


def with_faster_rows(settings: OptimizerSection, named: list[tuple[str, nn.Parameter]], width: int) -> optim.Optimizer:
    """The recipe's optimizer, in which the rows' rate follows the schedule from at least `1 / width`."""
    rows = [(name, piece) for name, piece in named if name.endswith(ROWS)]
    if not rows or settings.name == "sgd" or not settings.lr:
        return make_optimizer(settings, named)
    others = [(name, piece) for name, piece in named if not name.endswith(ROWS)]
    optimizer, factor = make_optimizer(settings, others or rows), max(1.0, 1 / (width * settings.lr))
    if others:
        optimizer.add_param_group({"params": rows})
    optimizer.param_groups[-1]["weight_decay"] = 0.0
    rates: list[float] = []

    # Only during the update, so that all groups have the one rate that is set, reported and saved.
    def speed_up(own: optim.Optimizer, *_: object) -> None:
        rates.append(own.param_groups[-1]["lr"])
        own.param_groups[-1]["lr"] = rates[-1] * factor

    def slow_down(own: optim.Optimizer, *_: object) -> None:
        own.param_groups[-1]["lr"] = rates.pop()

    optimizer.register_step_pre_hook(speed_up)
    optimizer.register_step_post_hook(slow_down)
    return optimizer
