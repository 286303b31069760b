"""plait's function for transformers' experts interface, which runs all of a block's experts in two grouped products.

A token is copied to one row for each expert that the router has chosen. The rows are sorted by expert, go through the
experts, and are put back and summed with the router's weights. The host never reads how many an expert has got.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import ExpertsInterface

from plait.compat import experts as hf
from plait.kernels.grouped_mm import Groups, grouped_mm
from plait.kernels.permute import Permutation
from plait.kernels.quantized import quantized_grouped_mm, quantized_weight

GROUPED_EXPERTS = "plait_grouped"


def grouped_experts(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    if dispatcher := getattr(experts, "dispatcher", None):  # other ranks hold some of the experts
        return dispatcher(hidden_states, top_k_index, top_k_weights)
    order = Permutation.of(top_k_index, experts.num_experts)
    rows = run_experts(experts, order.permute(hidden_states), Groups(count_choices(top_k_index, experts.num_experts)))
    return order.unpermute(rows, top_k_weights).to(hidden_states.dtype)


def count_choices(chosen: Tensor, minlength: int) -> Tensor:
    """This is `bincount`, which would wait for the device to learn its result's size."""
    chosen = chosen.flatten().long()
    return chosen.new_zeros(minlength).index_add_(0, chosen, torch.ones_like(chosen))


def run_experts(experts: Any, rows: Tensor, groups: Groups) -> Tensor:
    """Pass each group of rows through one of the experts that this rank holds."""
    projected = project(experts, "gate_up_proj" if experts.has_gate else "up_proj", rows, groups)
    output = project(experts, "down_proj", hf.activate(experts, projected), groups)
    return hf.post_norm(experts, output, groups.ids(len(rows))) if hf.has_post_norm(experts) else output


def project(experts: Any, name: str, rows: Tensor, groups: Groups) -> Tensor:
    """Multiply by the stacked weight of this name, and add LoRA's term and the bias."""
    if quantized := quantized_weight(experts, name):
        rows = rows.to(quantized.dtype)
        output = quantized_grouped_mm(rows, experts, quantized, groups)
    else:
        weight = getattr(experts, name)
        rows = rows.to(weight.dtype)
        output = grouped_mm(rows, weight if experts.is_transposed else weight.mT, groups)
    if (adapter := getattr(experts, "lora_adapter", None)) and adapter.adapts(name):
        down, up = experts.lora_A[name].to(rows.dtype), experts.lora_B[name].to(rows.dtype)
        low_rank = grouped_mm(experts.lora_dropout(rows), down.mT, groups)
        output = output + grouped_mm(low_rank * adapter.scales[name], up.mT, groups)
    if not experts.has_bias:
        return output
    # As a product, so that its gradient is summed in fp32 and in a fixed order.
    bias = getattr(experts, f"{name}_bias")
    return output + grouped_mm(bias.new_ones(len(rows), 1), bias[:, None], groups)


ExpertsInterface.register(GROUPED_EXPERTS, grouped_experts)
