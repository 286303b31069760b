"""One kernel in place of activations that transformers spells out in eight."""

import torch
from torch import nn
from transformers.activations import AccurateGELUActivation, FastGELUActivation, NewGELUActivation

_SPELLED_OUT = (AccurateGELUActivation, FastGELUActivation, NewGELUActivation)


def fused_gelu(old: nn.Module) -> nn.Module:
    return nn.GELU(approximate="tanh")


def fusable_activations(model: nn.Module) -> list[str]:
    """The modules for which `fused_gelu` gives the same values."""
    points = torch.linspace(-6, 6, 101, dtype=torch.float64)
    return [
        name
        for name, module in model.named_modules()
        if type(module) in _SPELLED_OUT
        and torch.allclose(module.forward(points), fused_gelu(module)(points), rtol=0, atol=1e-11)
    ]
