"""Shapes of the two kinds of linear layer: `nn.Linear` stores its weight as [out, in], and `Conv1D` as [in, out]."""

from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D


def is_linear(module: nn.Module) -> bool:
    """A projector that `drop_modules` has emptied has no weight, and doesn't count."""
    has_weight = isinstance(module, nn.Linear | Conv1D) and hasattr(module, "weight")
    return has_weight and getattr(module.weight, "ndim", 2) == 2


def is_plain(module: nn.Module) -> bool:
    """Return whether the module is a linear layer and no subclass, whose forward might do more than multiply."""
    return type(module) in (nn.Linear, Conv1D)


def output_dim(layer: nn.Module) -> int:
    """Return the dimension of the weight that runs along the output features."""
    return int(isinstance(layer, Conv1D))


def in_features(layer: Any) -> int:
    return int(layer.weight.shape[1 - output_dim(layer)])


def out_features(layer: Any) -> int:
    return int(layer.weight.shape[output_dim(layer)])


def update_features(layer: nn.Module) -> None:
    """Set the layer's size attributes from the shape of its weight, after that has been sharded."""
    names = ("nx", "nf") if isinstance(layer, Conv1D) else ("in_features", "out_features")
    vars(layer).update(zip(names, (in_features(layer), out_features(layer)), strict=True))
