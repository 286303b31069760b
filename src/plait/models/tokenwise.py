"""Guessing which modules work on each token alone: MLPs, routed experts and norms. The probe checks the guess."""

import inspect
import re
from collections.abc import Iterator
from typing import Any

from torch import nn

from plait.models import linear
from plait.models.experts import is_experts
from plait.models.moe import find_routers, router_modules
from plait.models.structure import find_blocks, find_layers
from plait.names import parent

_SEES_OTHER_TOKENS = r"mask|position|cache|past|kwargs"
"""A module with such an argument is attention or a recurrent layer, or holds one."""


def find_tokenwise(model: Any) -> list[str]:
    """Name the outermost such modules in the blocks, and the norms beside the list of layers.

    A router is never inside one, since its choices are recorded and replayed once for each call of its block.
    """
    if isinstance(model, nn.Sequential):
        return []
    routers = {model.get_submodule(name) for name in [*router_modules(model), *find_routers(model)]}

    def inside(name: str) -> Iterator[str]:
        for key, child in model.get_submodule(name).named_children():
            if is_experts(child) or is_norm(child) or (_is_mlp(child) and routers.isdisjoint(child.modules())):
                yield f"{name}.{key}"
            else:
                yield from inside(f"{name}.{key}")

    found = [name for block in find_blocks(model) for name in inside(block)]
    for decoder in {parent(parent(layer)) for layer in find_layers(model)}:
        children = model.get_submodule(decoder).named_children()
        found += [f"{decoder}.{key}".lstrip(".") for key, child in children if is_norm(child)]
    return found


def is_norm(module: nn.Module) -> bool:
    """torch's own layer norm is left out. It is one kernel, which saves only its input and two numbers a token."""
    kind = type(module)
    is_named = re.search(r"(RMS|Rms|Layer|L2)Norm", kind.__name__) is not None
    return is_named and kind is not nn.LayerNorm and not any(module.children())


def _is_mlp(module: nn.Module) -> bool:
    inner = list(module.modules())
    if isinstance(module, nn.ModuleList | nn.ModuleDict) or any(map(_may_mix_tokens, inner)):
        return False
    return sum(linear.is_linear(child) for child in module.children()) > 1 and not linear.is_linear(module)


def _may_mix_tokens(module: nn.Module) -> bool:
    if isinstance(module, nn.Conv1d | nn.Embedding) or is_experts(module):
        return True
    return any(re.search(_SEES_OTHER_TOKENS, name) for name in inspect.signature(type(module).forward).parameters)
