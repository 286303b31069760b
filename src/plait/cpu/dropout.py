"""Dropout for the CPU, where torch draws a whole double for each element and keeps its mask as floats."""

from typing import Any

import numpy as np
import torch
from torch import nn

_LEVELS = 2**16
_QUERIES_AT_ONCE = 64


def dropout(values: torch.Tensor, rate: float) -> torch.Tensor:
    """The rate is rounded to a 65,536th, and the scale follows the rounded rate, so the mean stays exact."""
    threshold = round(rate * _LEVELS)
    if not (values.is_cpu and 0 < threshold < _LEVELS):
        return nn.functional.dropout(values, rate)
    # Seeded from torch's generator, which the engine keys and recompute restores.
    bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(-(-values.numel() // 4))
    kept = torch.from_numpy(bits.view(np.uint16)[: values.numel()] >= threshold).view(torch.uint8)
    return _Masked.apply(values, kept.view(values.shape), _LEVELS / (_LEVELS - threshold))


class _Masked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, kept: torch.Tensor, scale: float) -> torch.Tensor:
        ctx.save_for_backward(kept)
        ctx.scale = scale
        return kept.to(values.dtype).mul_(values).mul_(scale)

    @staticmethod
    def backward(ctx: Any, slopes: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return ctx.saved_tensors[0].to(slopes.dtype).mul_(slopes).mul_(ctx.scale), None, None


class Dropout(nn.Dropout):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return dropout(input, self.p) if self.training else input


def make_cpu_dropout(old: nn.Module) -> nn.Module:
    assert isinstance(old, nn.Dropout)
    return Dropout(old.p)


def find_dropouts(model: nn.Module) -> list[str]:
    return [name for name, module in model.named_modules() if type(module) is nn.Dropout and module.p]


def causal_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None, rate: float
) -> torch.Tensor:
    """`[rows, heads, length, width]` to `[rows, length, heads, width]`.

    torch's fused kernel has no dropout on the CPU, and its fallback computes the half that the mask hides.
    """
    groups = query.shape[1] // key.shape[1]
    key, value = (
        states.repeat_interleave(groups, dim=1) if groups > 1 else states.contiguous() for states in (key, value)
    )
    query = query * (query.shape[-1] ** -0.5 if scale is None else scale)
    outputs, seen = [], 0
    for queries in query.split(_QUERIES_AT_ONCE, dim=2):
        hidden = queries.new_full((queries.shape[2], seen + queries.shape[2]), -torch.inf).triu(seen + 1)
        seen += queries.shape[2]
        weights = (queries @ key[:, :, :seen].mT).add_(hidden).softmax(-1)
        outputs.append((dropout(weights, rate) @ value[:, :, :seen]).transpose(1, 2))
    return torch.cat(outputs, dim=1)
