"""plait's function for transformers' experts interface, which runs all of a block's experts in two grouped products.

A token is copied to one row for each expert that the router has chosen. The rows are sorted by expert, go through the
experts, and are put back and summed with the router's weights. The host never reads how many an expert has got.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from transformers.integrations.moe import ExpertsInterface

from plait.compat import experts as hf
from plait.kernels.grouped_mm import Groups, grouped_mm

GROUPED_EXPERTS = "plait_grouped"

Dispatcher = Callable[[Tensor, Groups], Tensor]
"""Stands in for `run_experts` where other ranks hold some of the experts. It is a module's attribute `dispatcher`."""


class Permutation(NamedTuple):
    order: Tensor
    """For each new row, the old one."""
    inverse: Tensor

    @classmethod
    def sorting(cls, keys: Tensor) -> Self:
        order = keys.argsort(stable=True)
        return cls(order, torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device)))

    def apply(self, rows: Tensor, copies: int = 1) -> Tensor:
        """Permute the rows, after repeating each so many times."""
        return _Permute.apply(rows, self.order, self.inverse, copies)

    def undo(self, rows: Tensor) -> Tensor:
        return _Permute.apply(rows, self.inverse, self.order, 1)


class _Permute(torch.autograd.Function):
    """Backward gathers too. Autograd would scatter with atomic adds, whose order, and so whose rounding, varies."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse: Tensor, copies: int) -> Tensor:
        ctx.copies = copies
        ctx.save_for_backward(inverse)
        return rows.index_select(0, order if copies == 1 else order // copies)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        grad = grad_output.index_select(0, *ctx.saved_tensors)
        return grad if ctx.copies == 1 else grad.unflatten(0, (-1, ctx.copies)).sum(1), None, None, None


class _WeightedSum(torch.autograd.Function):
    """Sums each token's sorted rows. It multiplies in place, or fp32 weights would make fp32 copies of all rows."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weights, order, inverse)
        return rows.index_select(0, inverse).mul_(weights.reshape(-1, 1)).unflatten(0, weights.shape).sum(1)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        rows, weights, order, inverse = ctx.saved_tensors
        grad = grad_output.index_select(0, order // weights.shape[1])
        grad_weights = (grad * rows).sum(1, dtype=torch.promote_types(rows.dtype, weights.dtype))[inverse]
        return grad.mul_(weights.flatten()[order, None]), grad_weights.view_as(weights), None, None


def grouped_experts(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    chosen = top_k_index.flatten().long()
    by_expert = Permutation.sorting(chosen)
    # `bincount` would wait for the device to learn its result's size.
    groups = Groups(chosen.new_zeros(experts.num_experts).index_add_(0, chosen, torch.ones_like(chosen)))
    rows = by_expert.apply(hidden_states, copies=top_k_index.shape[-1])
    rows = experts.dispatcher(rows, groups) if hasattr(experts, "dispatcher") else run_experts(experts, rows, groups)
    return _WeightedSum.apply(rows, top_k_weights, *by_expert).to(hidden_states.dtype)


def run_experts(experts: Any, rows: Tensor, groups: Groups) -> Tensor:
    """Pass each group of rows through one of the experts that this rank holds."""
    projected = project(experts, "gate_up_proj" if experts.has_gate else "up_proj", rows, groups)
    output = project(experts, "down_proj", hf.activate(experts, projected), groups)
    return hf.post_norm(experts, output, groups.ids(len(rows))) if hf.has_post_norm(experts) else output


def project(experts: Any, name: str, rows: Tensor, groups: Groups) -> Tensor:
    """Multiply by the stacked weight of this name, and add LoRA's term and the bias."""
    weight = getattr(experts, name)
    output = grouped_mm(rows.to(weight.dtype), weight if experts.is_transposed else weight.mT, groups)
    if (adapter := getattr(experts, "lora_adapter", None)) and adapter.adapts(name):
        down, up = experts.lora_A[name].to(weight.dtype), experts.lora_B[name].to(weight.dtype)
        low_rank = grouped_mm(experts.lora_dropout(rows.to(weight.dtype)), down.mT, groups)
        output = output + grouped_mm(low_rank * adapter.scales[name], up.mT, groups)
    if not experts.has_bias:
        return output
    # As a product, so that its gradient is summed in fp32 and in a fixed order.
    bias = getattr(experts, f"{name}_bias")
    return output + grouped_mm(bias.new_ones(len(rows), 1), bias[:, None], groups)


ExpertsInterface.register(GROUPED_EXPERTS, grouped_experts)
