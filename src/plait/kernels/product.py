"""The product with the vocabulary's weight, for a head that runs it once for each chunk."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import nn

from plait.kernels import onednn, paths
from plait.kernels.check import is_close, passes_self_test
from plait.kernels.fp64 import at_least_fp32
from plait.kernels.override import overriding
from plait.kernels.paths import FastPath

Sums = dict[torch.Tensor, torch.Tensor]
"""Gradients by parameter, added up in at least fp32."""


@contextmanager
def accumulate_wgrad(sums: Sums, layer: nn.Module | None) -> Iterator[None]:
    """Make a linear layer add its weight's gradient to `sums`. Autograd would make a new one for each chunk."""
    if type(layer) is not nn.Linear or "multiplication" in vars(layer):
        paths.applies(FastPath.FUSED_HEAD_GRADIENT, "the head isn't a plain linear layer, or a grid splits it")
        yield
        return

    def forward(states: torch.Tensor) -> torch.Tensor:
        return _Product.apply(states, layer.bias, layer, sums)

    with overriding(layer, forward):
        yield


def is_bare_product(logits: torch.Tensor) -> bool:
    """Whether nothing was done to the product's result, so that backward doesn't need its values."""
    node: Any = logits.grad_fn
    while node is not None and node.name().startswith(("Squeeze", "Alias", "Slice", "View", "IndexCopy")):
        node = node.next_functions[0][0]
    return hasattr(node, "sums") and logits.is_contiguous()


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, states: torch.Tensor, bias: torch.Tensor | None, layer: nn.Linear, sums: Sums
    ) -> torch.Tensor:
        ctx.weight, ctx.sums = layer.weight, sums
        ctx.save_for_backward(states)
        return onednn.matmul(states, layer.weight.T, bias).detach()  # a view couldn't be written into

    @staticmethod
    def backward(ctx: Any, slopes: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        weight, flat = ctx.weight, slopes.flatten(0, -2)
        if paths.applies(FastPath.FUSED_HEAD_GRADIENT, None if weight.requires_grad else "the head is frozen"):
            states, total = ctx.saved_tensors[0].flatten(0, -2), ctx.sums.get(weight)
            may_fuse = flat.is_cuda and weight.dtype.itemsize == 2 and paths.is_allowed(FastPath.FUSED_HEAD_GRADIENT)
            if may_fuse and _adding_agrees(flat.device, weight.dtype):
                ctx.sums[weight] = _add_in_fp32(total, flat.T, states)
            elif total is None:
                ctx.sums[weight] = onednn.matmul_transposed(flat, states).to(at_least_fp32(weight.dtype))
            elif total.dtype == weight.dtype:
                onednn.matmul_transposed(flat, states, total)
            else:
                total.add_(flat.T @ states)
        return onednn.matmul(slopes, weight), flat.sum(0) if ctx.needs_input_grad[1] else None, None, None


def _add_in_fp32(total: torch.Tensor | None, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """cuBLAS adds a product of 16-bit matrices straight into the sum."""
    paths.record_run(FastPath.FUSED_HEAD_GRADIENT)
    if total is None:
        return torch.mm(left, right, out_dtype=torch.float32)
    return torch.addmm(total, left, right, out_dtype=torch.float32, out=total)


@cache
def _adding_agrees(device: torch.device, dtype: torch.dtype) -> bool:
    def trial() -> bool:
        left, right = torch.randn(2, 64, 64, device=device, dtype=dtype)
        twice = _add_in_fp32(_add_in_fp32(None, left.T, right), left.T, right)
        return is_close(twice, 2 * left.T.double() @ right.double(), 1e-4)

    return passes_self_test(FastPath.FUSED_HEAD_GRADIENT, trial, device)
