"""Dropout for the CPU, where torch draws a whole double for each element and keeps its mask as floats."""

from typing import Any

import numpy as np
import torch
from torch import nn

_LEVELS = 2**16
_QUERIES_AT_ONCE = 64


def dropout(values: torch.Tensor, rate: float) -> torch.Tensor:
    """Apply dropout. The rate is rounded to a 65,536th and the scale follows it, so the mean stays exact."""
    threshold = round(rate * _LEVELS)
    if not (values.is_cpu and 0 < threshold < _LEVELS):
        return nn.functional.dropout(values, rate)
    # Seeded from torch's generator, which the engine seeds and activation checkpointing restores.
    bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(-(-values.numel() // 4))
    kept = torch.from_numpy(bits.view(np.uint16)[: values.numel()] >= threshold).view(torch.uint8)
    return _MaskAndScale.apply(values, kept.view(values.shape), _LEVELS / (_LEVELS - threshold))


class _MaskAndScale(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, kept: torch.Tensor, scale: float) -> torch.Tensor:
        ctx.save_for_backward(kept)
        ctx.scale = scale
        return kept.to(values.dtype).mul_(values).mul_(scale)

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return ctx.saved_tensors[0].to(grad_output.dtype).mul_(grad_output).mul_(ctx.scale), None, None


class Dropout(nn.Dropout):
    """An `nn.Dropout` that draws 16 bits for each element, and saves its mask as bytes."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return dropout(input, self.p) if self.training else input


def make_cpu_dropout(old: nn.Module) -> nn.Module:
    assert isinstance(old, nn.Dropout)
    return Dropout(old.p)


def find_dropouts(model: nn.Module) -> list[str]:
    """List the modules that `make_cpu_dropout` can replace."""
    return [name for name, module in model.named_modules() if type(module) is nn.Dropout and module.p]


def causal_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None, rate: float
) -> torch.Tensor:
    """Attend with dropout, from `[batch, heads, length, head_dim]` to `[batch, length, heads, head_dim]`.

    torch's fused kernel has no dropout on the CPU, and its fallback computes the half that the mask hides.
    """
    groups = query.shape[1] // key.shape[1]
    key, value = (
        states.repeat_interleave(groups, dim=1) if groups > 1 else states.contiguous() for states in (key, value)
    )
    query = query * (query.shape[-1] ** -0.5 if scale is None else scale)
    outputs, seen = [], 0
    for queries in query.split(_QUERIES_AT_ONCE, dim=2):
        causal_bias = queries.new_full((queries.shape[2], seen + queries.shape[2]), -torch.inf).triu(seen + 1)
        seen += queries.shape[2]
        weights = (queries @ key[:, :, :seen].mT).add_(causal_bias).softmax(-1)
        outputs.append((dropout(weights, rate) @ value[:, :, :seen]).transpose(1, 2))
    return torch.cat(outputs, dim=1)
