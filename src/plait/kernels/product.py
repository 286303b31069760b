"""The product with the vocabulary's weight, for a head that runs it once for each chunk."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import nn

from plait import compat
from plait.kernels.check import holds, is_near
from plait.kernels.fp64 import at_least_fp32
from plait.kernels.override import overriding

Sums = dict[torch.Tensor, torch.Tensor]
"""Gradients by parameter, added up in at least fp32."""


@contextmanager
def adding_into(sums: Sums, layer: nn.Module | None) -> Iterator[None]:
    """Make a linear layer add its weight's gradient to `sums`. Autograd would make a new one for each chunk."""
    if type(layer) is not nn.Linear or "multiplication" in vars(layer):
        yield
        return

    def forward(states: torch.Tensor) -> torch.Tensor:
        return _Product.apply(states, layer.bias, layer, sums)

    with overriding(layer, forward):
        yield


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, states: torch.Tensor, bias: torch.Tensor | None, layer: nn.Linear, sums: Sums
    ) -> torch.Tensor:
        ctx.weight, ctx.sums = layer.weight, sums
        ctx.save_for_backward(states)
        # For a weight this tall, oneDNN is half as fast again as torch's default on the CPU.
        if states.is_cpu and states.dtype == torch.float32 and _onednn_agrees():
            return compat.onednn_linear(states, layer.weight, bias)
        return nn.functional.linear(states, layer.weight, bias)

    @staticmethod
    def backward(ctx: Any, slopes: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        weight, flat = ctx.weight, slopes.flatten(0, -2)
        if weight.requires_grad:
            states, total = ctx.saved_tensors[0].flatten(0, -2), ctx.sums.get(weight)
            if flat.is_cuda and weight.dtype.itemsize == 2 and _adding_agrees(flat.device, weight.dtype):
                ctx.sums[weight] = _add_in_fp32(total, flat.T, states)
            elif total is None:
                ctx.sums[weight] = (flat.T @ states).to(at_least_fp32(weight.dtype))
            elif total.dtype == weight.dtype:
                total.addmm_(flat.T, states)
            else:
                total.add_(flat.T @ states)
        return slopes @ weight, flat.sum(0) if ctx.needs_input_grad[1] else None, None, None


def _add_in_fp32(total: torch.Tensor | None, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """cuBLAS adds a product of 16-bit matrices straight into the sum."""
    if total is None:
        return torch.mm(left, right, out_dtype=torch.float32)
    return torch.addmm(total, left, right, out_dtype=torch.float32, out=total)


@cache
def _adding_agrees(device: torch.device, dtype: torch.dtype) -> bool:
    def trial() -> bool:
        left, right = torch.randn(2, 64, 64, device=device, dtype=dtype)
        twice = _add_in_fp32(_add_in_fp32(None, left.T, right), left.T, right)
        return is_near(twice, 2 * left.T.double() @ right.double(), 1e-4)

    return holds("Adding up the head's gradient inside its product", trial, device)


@cache
def _onednn_agrees() -> bool:
    states, weight, bias = torch.linspace(0, 90, 71 * 37, dtype=torch.float32).sin().view(71, 37).split([33, 37, 1])
    try:
        product = compat.onednn_linear(states[None], weight, bias[0])
    except (AttributeError, RuntimeError):
        return False
    return torch.allclose(product, nn.functional.linear(states[None], weight, bias[0]), rtol=0, atol=1e-5)
