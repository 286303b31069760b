"""The routers of a mixture of experts, and the loss by which the model balances them."""

from typing import Any

import torch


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


def balancing_loss(model: Any, ids: torch.Tensor) -> torch.Tensor:
    """Return the auxiliary loss that the model's forward adds, coefficient included. This disables its own loss."""
    model.loss_function = _no_loss
    return model(input_ids=ids, labels=ids, output_router_logits=True, use_cache=False, return_dict=True).loss


def _no_loss(logits: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return logits.new_zeros((), dtype=torch.promote_types(logits.dtype, torch.float32))
