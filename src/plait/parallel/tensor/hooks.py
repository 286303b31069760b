"""Changing what a module gets, gives or sees of its own parameters, while its forward stays its own."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

TensorFn = Callable[[torch.Tensor], torch.Tensor]


def forward_arguments(module: nn.Module) -> list[str]:
    return list(inspect.signature(type(module).forward).parameters)[1:]


def hook_input(module: nn.Module, change: TensorFn, others: TensorFn | None = None, name: str | None = None) -> None:
    """`change` gets the argument `name`, by default the first, and `others` each further tensor."""
    names = forward_arguments(module)
    place = names.index(name) if name else 0

    def hook(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        # A wrapper that takes **kwargs has no name for its first argument.
        key = None if place < len(args) else names[place] if name or names[place] in kwargs else next(iter(kwargs))

        def changed(value: Any, is_main: bool) -> Any:
            chosen = change if is_main else others
            return _each_tensor(value, chosen) if chosen else value

        return (
            tuple(changed(value, number == place) for number, value in enumerate(args)),
            {own: changed(value, own == key) for own, value in kwargs.items()},
        )

    module.register_forward_pre_hook(hook, with_kwargs=True)


def hook_output(module: nn.Module, change: TensorFn) -> None:
    """`change` gets the output, or the first of several."""

    def hook(_: nn.Module, args: Any, output: Any) -> Any:
        return change(output) if isinstance(output, torch.Tensor) else type(output)([change(output[0]), *output[1:]])

    module.register_forward_hook(hook)


def scale_parameters(module: nn.Module, factors: dict[str, float]) -> None:
    """Make the module's forward see some of its parameters times a factor."""
    forward = module.forward

    def weighed(*args: Any, **kwargs: Any) -> Any:
        # An ordinary attribute hides a parameter of its name.
        vars(module).update({name: getattr(module, name) * factor for name, factor in factors.items()})
        try:
            return forward(*args, **kwargs)
        finally:
            for name in factors:
                del vars(module)[name]

    module.forward = weighed


def _each_tensor(value: Any, change: TensorFn) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_each_tensor(inner, change) for inner in value)
    return change(value) if isinstance(value, torch.Tensor) else value
