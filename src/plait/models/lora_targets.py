"""What `model.lora.targets` means in a mixture, whose experts and routers are no linear layers but bare weights."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from torch import nn

from plait.errors import Refusal
from plait.models import linear
from plait.models.experts import find_experts
from plait.names import enclosing, leaf, parent

Spellings = dict[str, list[tuple[str, ...]]]
"""For each weight, the ways to name it. A fused weight can be named by all of its parts."""

WITHOUT_EXPERTS = "model.lora.experts=false"

_PARTS: Spellings = {"gate_up_proj": [("gate_proj", "up_proj"), ("w1", "w3")], "down_proj": [("w2",)]}
"""The linear layers that a stacked weight stands for, by the names that checkpoints and peft have for them."""


def peft_default_targets(model: Any) -> tuple[str, ...]:
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as by_type

    for config in (model.config, model.config.get_text_config(decoder=True)):
        if config.model_type in by_type:
            return tuple(by_type[config.model_type])
    raise Refusal(f"peft has no default layers for {model.config.model_type}. Set model.lora.targets=all-linear.")


def expert_spellings(model: nn.Module) -> Spellings:
    return {
        f"{name}.{own}": _spellings(name, own)
        for name, experts in find_experts(model).items()
        for own in ("gate_up_proj" if experts.has_gate else "up_proj", "down_proj")
    }


def router_spellings(model: nn.Module) -> Spellings:
    """A router lies beside its experts. One that is a linear layer is adapted as any other."""
    return {
        f"{name}.weight": [(name,), (f"{name}.weight",)]
        for block in dict.fromkeys(map(parent, find_experts(model)))
        for own, module in model.get_submodule(block).named_children()
        if _has_bare_matrix(module) and (name := f"{block}.{own}")
    }


def eager_expert_spellings(model: nn.Module) -> Spellings:
    """Return the weights of experts that bypass transformers' experts interface, and so can't have adapters."""
    grouped = find_experts(model)
    return {
        f"{name}.{own}": _spellings(name, own)
        for name, module in model.named_modules()
        if "Expert" in type(module).__name__ and not enclosing(name, grouped)
        for own, weight in module.named_parameters(recurse=False)
        if weight.ndim > 1
    }


def all_names(spellings: Iterable[list[tuple[str, ...]]]) -> list[str]:
    return [name for own in spellings for parts in reversed(own) for name in parts]


def count_parts(spellings: Mapping[str, list[tuple[str, ...]]], named: Collection[str]) -> dict[str, int]:
    """Return the weights that are `named`, each with the number of layers that it stands for."""
    counts = {}
    for weight, own in spellings.items():
        if parts := next((parts for parts in own if all(name in named for name in parts)), None):
            counts[weight] = len(parts)
        elif parts := next((parts for parts in own if any(name in named for name in parts)), None):
            raise Refusal(
                f"model.lora.targets has only one of {' and '.join(map(leaf, parts))}, which are one weight in "
                f"{parent(weight)}. Name both, or set {WITHOUT_EXPERTS} to leave the routed experts as they are."
            )
    return counts


def _spellings(experts: str, weight: str) -> list[tuple[str, ...]]:
    return [tuple(f"{experts}.{part}" for part in parts) for parts in [*_PARTS.get(weight, []), (weight,)]]


def _has_bare_matrix(module: Any) -> bool:
    is_layer = linear.is_linear(module) or isinstance(module, nn.Embedding)
    return not is_layer and getattr(getattr(module, "weight", None), "ndim", 0) == 2
