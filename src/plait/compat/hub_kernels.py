"""Looking inside the functions that transformers' `use_kernel_func_from_hub_with_fallback` makes."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import nn


@dataclass(frozen=True)
class KernelFunction:
    """A function of a model's module, which runs a package's kernel if that is installed, and else plain torch."""

    name: str
    """The kernel's name in its package, which is the same for all models."""
    package: str
    is_installed: bool
    stock: Callable[..., Any]
    """What the model calls. It drops the keyword arguments that the kernel doesn't take."""
    fallback: Callable[..., Any]

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.fallback)


def as_kernel_function(value: Any) -> KernelFunction | None:
    # Where the `kernels` package is installed, it wraps the function in a module.
    own = _closure(_closure(type(value).forward).get("func") if isinstance(value, nn.Module) else value)
    if not own.keys() >= {"func_name", "package", "implementation", "torch_function"}:
        return None
    fallback = own["torch_function"]
    return KernelFunction(own["func_name"], own["package"], own["implementation"] is not fallback, value, fallback)


def _closure(function: Any) -> dict[str, Any]:
    if not inspect.isfunction(function):
        return {}
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells}
