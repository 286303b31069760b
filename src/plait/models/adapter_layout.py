"""peft's keys and shapes for the adapters of stacked experts and routers, which only an adapter's file has.

plait has `MODULE.lora_A.WEIGHT` as [experts, rank, in] and `MODULE.lora_B.WEIGHT` as [experts, out, rank]. peft joins
all experts in two matrices, and wraps the module once for each weight, so its keys tell them apart only by depth.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from plait.models.lora_layers import LORA_WEIGHTS, lora_names
from plait.models.structure import get_tensor
from plait.names import leaf, parent

Tensors = dict[str, torch.Tensor]


def peft_keys(weights: Sequence[str]) -> dict[str, str]:
    """Map plait's names for the matrices of `weights`, which are in the model's order, to peft's keys."""
    keys, depths = {}, Counter(map(parent, weights))
    for weight in weights:
        depths[parent(weight)] -= 1  # a module's first weight has the innermost wrapper
        for name, own in zip(lora_names(weight), LORA_WEIGHTS, strict=True):
            keys[name] = f"{parent(weight)}{'.base_layer' * depths[parent(weight)]}.{own}"
    return keys


def join_experts(name: str, matrix: torch.Tensor) -> torch.Tensor:
    """Return peft's A, [experts * rank, in], or its B, [out, rank * experts]. The experts vary fastest in B only."""
    if matrix.ndim == 2:
        return matrix
    return matrix.flatten(0, 1) if _is_down(name) else matrix.permute(1, 2, 0).flatten(1)


def stack_experts(name: str, matrix: torch.Tensor, experts: int | None) -> torch.Tensor:
    """Undo `join_experts`, as a view. `experts` is `None` for a weight that is no stack."""
    if experts is None:
        return matrix
    return matrix.unflatten(0, (experts, -1)) if _is_down(name) else matrix.unflatten(1, (-1, experts)).permute(2, 0, 1)


def count_experts(model: Any, weight: str) -> int | None:
    tensor = get_tensor(model, weight)
    return len(tensor) if tensor.ndim == 3 else None


def to_peft(tensors: Mapping[str, torch.Tensor], weights: Sequence[str]) -> Tensors:
    keys = peft_keys(weights)
    return {keys.get(name, name): join_experts(name, own) if name in keys else own for name, own in tensors.items()}


def from_peft(tensors: Mapping[str, torch.Tensor], weights: Sequence[str], model: Any) -> Tensors:
    keys, converted = peft_keys(weights), dict(tensors)
    stored = {name: converted.pop(key) for name, key in keys.items()}
    return converted | {
        name: stack_experts(name, stored[name], count_experts(model, weight))
        for weight in weights
        for name in lora_names(weight)
    }


def _is_down(name: str) -> bool:
    return leaf(parent(name)) == "lora_A"
