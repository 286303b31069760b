"""How many experts a module holds, and through how many of them a token goes."""

import inspect
from typing import Any, NamedTuple

from torch import nn

from plait.models.roles import expert_weights, find_size
from plait.models.tiny.config import CHOSEN_EXPERT_KEYS


class ExpertSizes(NamedTuple):
    experts: int
    active: int
    """The experts that a token is multiplied by."""
    stacks: tuple[str, ...]
    """The names, within the module, of the parameters that have a matrix for each expert."""
    is_routed: bool
    """Whether an expert gets only its own tokens. Some models run every expert on all, and zero what wasn't chosen."""


def expert_sizes_in(model: Any, block: str) -> dict[str, ExpertSizes]:
    """Return the sizes of each module in a block that stacks experts' weights, in transformers' way or in its own."""
    modules, found = dict(model.get_submodule(block).named_modules(prefix=block)), {}
    for name, module in modules.items():
        experts, stacks = _stacks(module)
        if stacks:
            is_routed = len(inspect.signature(type(module).forward).parameters) > 2  # self and the hidden states
            active = min(experts, _top_k(model, list(modules.values()))) if is_routed else experts
            found[name] = ExpertSizes(experts, active, stacks, is_routed)
    return found


def _stacks(module: nn.Module) -> tuple[int, tuple[str, ...]]:
    if named := expert_weights(module):
        return len(module.get_parameter(named[1])), (*named[0], named[1])
    if not (experts := find_size(vars(module), r"(moe_)?num_experts")):
        return 0, ()
    # A router's weight has one row for each expert. Experts whose matrices lie one below the other have many.
    return experts, tuple(
        name
        for name, own in module.named_parameters(recurse=False)
        if (own.ndim == 3 and len(own) == experts) or (own.ndim == 2 and len(own) > experts and not len(own) % experts)
    )


def _top_k(model: Any, modules: list[nn.Module]) -> int:
    """The block's router knows best, since a config may have a list with a number for each block."""
    places = [(vars(module), "top_k") for module in modules]
    if hasattr(model, "config"):
        places.append((vars(model.config.get_text_config(decoder=True)), CHOSEN_EXPERT_KEYS))
    return next(filter(None, (find_size(*place) for place in places)), 2)
