"""Putting other modules in the place of stock ones, without losing track of the stock tensors."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from plait import seeds
from plait.errors import Refusal
from plait.models.structure import named_tensors, set_tensor
from plait.plan.edits import Factory


class ModuleMap(dict[str, nn.Module]):
    """The module that now stands for each stock name, wherever a wrapper has moved it."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.wrapped: dict[str, nn.Module] = {}
        """The stock modules that live on inside their replacements."""

    def innermost(self, name: str) -> nn.Module:
        return self.wrapped.get(name, self[name])


def replace_modules(model: nn.Module, factories: Mapping[str, Factory], seed: int) -> ModuleMap:
    """Inner modules go first, so a factory sees its module with those already replaced."""
    modules = ModuleMap(model.named_modules())
    for name in sorted(factories, key=lambda name: (-name.count("."), name)):
        old = model.get_submodule(name)
        stock = dict(named_tensors(old))
        with seeds.keyed(seed, "replace", name):
            new = factories[name](old)
        if not isinstance(new, nn.Module):
            raise Refusal(f"The plan's replacement for {name} is a {type(new).__name__}; return an nn.Module.")
        kept = set(stock.values())
        for own_name, tensor in list(named_tensors(new)):
            namesake = stock.get(own_name)
            if tensor not in kept and namesake is not None and namesake.shape == tensor.shape:
                set_tensor(new, own_name, namesake)
        model.set_submodule(name, new)
        modules[name] = new
        if old in new.modules():
            modules.wrapped[name] = old
    return modules
