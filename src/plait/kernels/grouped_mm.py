"""Grouped matrix products: consecutive groups of rows, each times a matrix of its own.

T counts rows, E groups, M input features and N output features.
"""

from functools import cached_property
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

_ALIGNMENT = 16
"""torch's `grouped_mm` takes only matrices whose rows are a multiple of this many bytes."""


class Groups:
    """How many rows each group has. The numbers stay on the device unless a loop needs them."""

    def __init__(self, sizes: Tensor) -> None:
        self.sizes = sizes
        self.offsets = sizes.cumsum(0, dtype=torch.int32)
        """Where each group ends."""

    @cached_property
    def slices(self) -> list[slice]:
        return [slice(start, stop) for start, stop in pairwise([0, *self.offsets.tolist()])]

    def ids(self, rows: int) -> Tensor:
        """Return each row's group."""
        return torch.repeat_interleave(self.sizes, output_size=rows)


def grouped_mm(x_TM: Tensor, w_EMN: Tensor, groups: Groups) -> Tensor:
    """Return each row times its group's matrix. The groups cover all rows, and any of them may be empty."""
    return _GroupedMM.apply(x_TM, w_EMN, groups)


class _GroupedMM(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x_TM: Tensor, w_EMN: Tensor, groups: Groups) -> Tensor:
        ctx.groups = groups
        ctx.save_for_backward(x_TM if ctx.needs_input_grad[1] else None, w_EMN)
        return _fprop(x_TM, w_EMN, groups)

    @staticmethod
    def backward(ctx: Any, y_TN: Tensor) -> tuple[Tensor | None, ...]:
        x_TM, w_EMN = ctx.saved_tensors
        grad_input = _fprop(y_TN, w_EMN.mT, ctx.groups) if ctx.needs_input_grad[0] else None
        if not ctx.needs_input_grad[1]:
            return grad_input, None, None
        # In the weight's own order, which saves autograd a copy.
        is_stored_transposed = w_EMN.mT.is_contiguous()
        grad_weight = _wgrad(y_TN, x_TM, ctx.groups).mT if is_stored_transposed else _wgrad(x_TM, y_TN, ctx.groups)
        return grad_input, grad_weight, None


def _fprop(x_TM: Tensor, w_EMN: Tensor, groups: Groups) -> Tensor:
    if _has_kernel(x_TM, *w_EMN.shape[1:]):
        return torch.nn.functional.grouped_mm(x_TM.contiguous(), w_EMN, offs=groups.offsets)
    y_TN = x_TM.new_empty(len(x_TM), w_EMN.shape[2])
    for rows, w_MN in zip(groups.slices, w_EMN, strict=True):
        torch.mm(x_TM[rows], w_MN, out=y_TN[rows])
    return y_TN


def _wgrad(x_TM: Tensor, y_TN: Tensor, groups: Groups) -> Tensor:
    if _has_kernel(x_TM, x_TM.shape[1], y_TN.shape[1]):
        return torch.nn.functional.grouped_mm(x_TM.contiguous().T, y_TN.contiguous(), offs=groups.offsets)
    w_EMN = x_TM.new_empty(len(groups.offsets), x_TM.shape[1], y_TN.shape[1])
    for rows, w_MN in zip(groups.slices, w_EMN, strict=True):
        torch.mm(x_TM[rows].T, y_TN[rows], out=w_MN)
    return w_EMN


def _has_kernel(x_TM: Tensor, *widths: int) -> bool:
    is_aligned = all(width * x_TM.itemsize % _ALIGNMENT == 0 for width in widths)
    return is_aligned and x_TM.dtype != torch.float64 and len(x_TM) > 0
