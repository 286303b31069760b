"""The optimizers that `optimizer.name` can choose. A new one is a new entry of `OPTIMIZERS`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from plait.config.recipe import OptimizerSection


@dataclass(frozen=True)
class OptimizerSpec:
    class_name: str
    """The optimizer's class, as `module:name`. It is text so that reading a recipe doesn't import torch."""
    options: tuple[str, ...]
    """The keys of the recipe's section that the class takes, besides `lr` and `weight_decay`."""
    num_states: Callable[["OptimizerSection"], int]
    """How many tensors of a parameter's size the optimizer keeps, for the memory estimate."""
    is_adaptive: bool = True
    """Whether it moves each weight by about the learning rate, whatever the size of the gradient."""


OPTIMIZERS = {
    "adamw": OptimizerSpec("torch.optim:AdamW", ("betas", "eps"), lambda settings: 2),
    "adam": OptimizerSpec("torch.optim:Adam", ("betas", "eps"), lambda settings: 2),
    "sgd": OptimizerSpec("torch.optim:SGD", ("momentum",), lambda settings: int(settings.momentum > 0), False),
}
