"""Finding the routed experts of a mixture, and what they keep for each expert."""

import re
from typing import Any

import torch
from torch import nn

from plait.models.structure import named_tensors


def find_experts(model: nn.Module) -> dict[str, Any]:
    """Return, by name, the modules that stack a block's experts and run through transformers' experts interface."""
    return {name: module for name, module in model.named_modules() if is_experts(module)}


def is_experts(module: nn.Module) -> bool:
    # `use_experts_implementation` sets these attributes. A dropped tower's modules have them, but no weights.
    if not (hasattr(module, "has_gate") and hasattr(module, "is_transposed")):
        return False
    # A quantized stack is an attribute of the class, and reading it would dequantize it.
    return hasattr(type(module), "down_proj") or getattr(module, "down_proj", None) is not None


def is_mixture(model: nn.Module) -> bool:
    """Return whether a model has routed experts, even in code of its own."""
    return any(
        is_experts(module) or (re.search(r"(Experts|MoE|MoeBlock)$", type(module).__name__) and [*module.parameters()])
        for module in model.modules()
    )


def fewest_experts(model: nn.Module) -> int:
    """Return the fewest experts that a block has, or 0 if none go through transformers' experts interface."""
    return min((experts.num_experts for experts in find_experts(model).values()), default=0)


def is_stacked(tensor: torch.Tensor, experts: int) -> bool:
    return tensor.ndim > 1 and len(tensor) == experts


def stacked_tensors(experts: Any) -> dict[str, torch.Tensor]:
    """Return the tensors in an experts module that have a slice for each expert: weights, biases, norms and LoRA's."""
    return {name: own for name, own in named_tensors(experts) if is_stacked(own, experts.num_experts)}


def experts_of_rank(experts: int, ranks: int, rank: int) -> range:
    """Return the experts that an expert-parallel rank holds. Their numbers differ by at most one."""
    return range(experts * rank // ranks, experts * (rank + 1) // ranks)


def rank_of_expert(experts: int, ranks: int, ids: torch.Tensor) -> torch.Tensor:
    """The inverse of `experts_of_rank`."""
    return ((ids + 1) * ranks - 1) // experts
