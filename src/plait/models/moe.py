"""The routers of a mixture of experts, and the loss by which the model balances them."""

import inspect
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from plait.errors import Refusal
from plait.models.structure import named_tensors
from plait.names import leaf, parent

_SELECTION_BIASES = ("e_score_correction_bias", "expert_bias", "balancing_biases")
"""A router's plain `bias` isn't one: it also changes the experts' weights, and is trained by its gradient."""


@dataclass(frozen=True)
class MoELayer:
    """A router with its experts. Modules and tensors are given by name."""

    router: str
    """The module that chooses each token's experts."""
    num_experts: int
    """It is 0 if the router's choices are no indices of experts, as with product keys."""
    bias: str | None
    """What the router adds to its scores to choose by, and leaves out of the experts' weights."""


def router_modules(model: nn.Module) -> list[str]:
    """Name the modules that hold the routers' weights."""
    routers = []
    for name, module in () if isinstance(model, nn.Sequential) else model.named_modules():
        children = dict(module.named_children())
        pattern = r"router(_gate)?|gate" if "experts" in children else r"router(_gate)?"
        router = next((child for child in children if re.fullmatch(pattern, child)), None)
        if router and [*children[router].parameters()]:  # a dropped tower has no weights
            routers.append(f"{name}.{router}")
    return routers


def find_moe_layers(model: nn.Module) -> list[MoELayer]:
    layers = []
    for router in router_modules(model):
        name, module = parent(router), model.get_submodule(parent(router))
        biases = (own for own, _ in named_tensors(module) if leaf(own) in _SELECTION_BIASES)
        bias = next((f"{name}.{own}" for own in biases), None)
        experts = _count_experts(dict(module.named_children()))
        layers.append(MoELayer(name if _calls_topk(module) else router, experts, bias))
    return layers


def _calls_topk(module: nn.Module) -> bool:
    """In some models the router gives only logits, and the module around it chooses."""
    owners = (kind for kind in type(module).__mro__ if kind is not nn.Module)
    methods = (inspect.unwrap(each) for kind in owners for each in vars(kind).values() if inspect.isfunction(each))
    return any("topk" in method.__code__.co_names for method in methods if inspect.isfunction(method))


def _count_experts(children: dict[str, nn.Module]) -> int:
    for name, child in children.items():
        if name == "experts" and isinstance(child, nn.ModuleList | nn.ModuleDict):
            return len(child)
        if name == "experts" or (type(child).__name__.endswith("Experts") and "shared" not in name):
            stacked = next((len(own) for own in child.parameters() if own.ndim == 3), 0)
            return int(getattr(child, "num_experts", stacked))
    return 0


def selection_biases(model: nn.Module) -> list[str]:
    """Name the biases that balancing moves, or refuse a model that has none."""
    layers = find_moe_layers(model)
    if biases := [layer.bias for layer in layers if layer.bias and layer.num_experts]:
        return biases
    lack = "no such bias" if layers else "no routers"
    other = ", and balance with model.config.output_router_logits=true" if layers and find_routers(model) else ""
    raise Refusal(
        "model.moe_router_bias_update_rate moves the bias by which a router such as DeepSeek V3's chooses its experts, "
        f"but {type(model).__name__} has {lack}. Set it to 0{other}."
    )


def has_balancing_loss(model: Any) -> bool:
    return bool(vars(model.config.get_text_config(decoder=True)).get("output_router_logits"))


def find_routers(model: Any) -> dict[str, int]:
    """Map the name of each router to the index of its logits in its output, as the model's output recorder has it."""
    declared = (getattr(module, "can_record_outputs", {}).get("router_logits", []) for module in model.modules())
    recorders = [each for own in declared for each in (own if isinstance(own, list) else [own])]
    routers = {}
    for name, module in model.named_modules():
        for recorder in recorders:
            kind, layer = getattr(recorder, "target_class", recorder), getattr(recorder, "layer_name", None)
            if isinstance(kind, type) and isinstance(module, kind) and (layer or "").strip(".") in name:
                routers[name] = getattr(recorder, "index", 1)
    return routers


def balancing_loss(model: Any, input_ids: torch.Tensor, **inputs: Any) -> torch.Tensor:
    """Return the auxiliary loss that the model's forward adds, coefficient included. This disables its own loss."""
    model.loss_function = _no_loss
    return model(
        input_ids=input_ids, labels=input_ids, **inputs, output_router_logits=True, use_cache=False, return_dict=True
    ).loss


def _no_loss(logits: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return logits.new_zeros((), dtype=torch.promote_types(logits.dtype, torch.float32))
