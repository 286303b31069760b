"""The optimizers that `optimizer.name` can choose. A new one is a new entry of `OPTIMIZERS`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

from plait.config import extras
from plait.config.layout import Layout
from plait.errors import Refusal

if TYPE_CHECKING:
    from plait.config.recipe import OptimizerSection


class ParamInfo(NamedTuple):
    """A whole parameter, as the memory estimate describes it."""

    shape: tuple[int, ...]
    role: str
    """`matrix` for a hidden matrix or a stack of them, and else `embedding`, `head` or `other`."""
    itemsize: int = 4
    """The bytes of one master value."""

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.itemsize


@dataclass(frozen=True)
class OptimizerSpec:
    class_name: str
    """The optimizer's class, as `module:name`. It is text so that reading a recipe doesn't import torch."""
    options: Mapping[str, Any]
    """The keys of the recipe's section that the class takes besides `lr` and `weight_decay`, with their defaults."""
    state_bytes: Callable[["OptimizerSection", ParamInfo], float]
    """The bytes of state that it keeps for a parameter."""
    runs_whole: Callable[[ParamInfo], bool] = lambda param: False
    """Whether one rank has to see all of a parameter, or of each matrix in a stack, to update it."""
    orthogonalizes: bool = False
    """Whether what it runs whole goes through Newton-Schulz, a matrix at a time."""
    is_blockwise: bool = False
    """Whether its state is quantized in blocks, so that only whole rows can be stepped."""
    is_adaptive: bool = True
    """Whether it moves each weight by about the learning rate, whatever the size of the gradient."""
    fixed_arguments: Mapping[str, Any] = field(default_factory=dict)
    package: str | None = None
    """An optional package that it needs, which one of the extras installs."""
    fixed_layout: Mapping[str, int] = field(default_factory=dict)
    """The settings of the layout that it needs. `layout_refusal` says why."""
    layout_refusal: str = ""

    @property
    def is_installed(self) -> bool:
        return self.package is None or extras.is_installed(self.package)

    def check_layout(self, layout: Layout) -> None:
        idle = {"zero"} if layout.shard_ranks == 1 else set()  # no stage shards anything then
        if any(getattr(layout, key) != self.fixed_layout[key] for key in self.fixed_layout.keys() - idle):
            raise Refusal(self.layout_refusal)

    def check_installed(self, name: str) -> None:
        if self.package:
            extras.require(self.package, f"optimizer.name={name}", instead="optimizer.name=adamw")


def _adam_bytes(settings: "OptimizerSection", param: ParamInfo) -> float:
    return 2 * param.nbytes


def _8bit_bytes(settings: "OptimizerSection", param: ParamInfo) -> float:
    """Two moments of a byte each, with an fp32 scale for each block of 256."""
    size = prod(param.shape)
    return size * (8 if param.role == "embedding" or size < 4096 else 2 + 8 / 256)


def _factored_bytes(settings: "OptimizerSection", param: ParamInfo) -> float:
    shape = param.shape
    return prod(shape[:-2]) * sum(shape[-2:]) * param.itemsize


_ADAM = {"betas": [0.9, 0.999], "eps": 1e-8}

OPTIMIZERS = {
    "adamw": OptimizerSpec("torch.optim:AdamW", _ADAM, _adam_bytes),
    "adam": OptimizerSpec("torch.optim:Adam", _ADAM, _adam_bytes),
    "sgd": OptimizerSpec(
        "torch.optim:SGD",
        {"momentum": 0.0},
        lambda settings, param: bool(settings.momentum) * param.nbytes,
        is_adaptive=False,
    ),
    "rmsprop": OptimizerSpec("torch.optim:RMSprop", {}, lambda settings, param: param.nbytes),
    "muon": OptimizerSpec(
        "plait.engine.optim.muon:Muon",
        _ADAM | {"momentum": 0.95},
        lambda settings, param: (1 if param.role == "matrix" else 2) * param.nbytes,
        runs_whole=lambda param: param.role == "matrix",
        orthogonalizes=True,
    ),
    "adamw8bit": OptimizerSpec(
        "plait.engine.optim.adamw8bit:ShardedAdamW8bit",
        _ADAM,
        _8bit_bytes,
        is_blockwise=True,
        package="bitsandbytes",
    ),
    # As Trainer runs it. torch's scales each step by its parameter's size, under which LoRA's B would stay near zero.
    "adafactor": OptimizerSpec(
        "transformers.optimization:Adafactor",
        {},
        _factored_bytes,
        runs_whole=lambda param: True,
        fixed_arguments={"scale_parameter": False, "relative_step": False},
    ),
}

LISTED_OPTIONS: dict[str, Any] = _ADAM | {"momentum": 0.0}
"""All options, with the values that a released plait has stored for optimizers that don't take them."""

USERS_OPTIMIZER = OptimizerSpec("", dict.fromkeys(LISTED_OPTIONS), _adam_bytes, is_adaptive=False)
"""What is assumed of `file.py:function` until it has been measured."""
