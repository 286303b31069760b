"""Looking inside the functions that transformers' `use_kernel_func_from_hub_with_fallback` makes."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property, wraps
from types import CellType, ModuleType
from typing import Any

from torch import nn

_MARK = "is_wrapped_by_plait"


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


def wrap_kernel_functions(
    module: ModuleType, packages: Collection[str], wrapper: Callable[[KernelFunction], Callable[..., Any]]
) -> bool:
    """Wrap a module's functions for these packages, unless that has been done, and return whether it has any."""
    has_any = False
    for name, value in list(vars(module).items()):
        holder = _holder(value)
        function = value if holder is None else holder.cell_contents
        if (found := as_kernel_function(function)) and found.package in packages:
            function = wraps(function)(wrapper(found))
            vars(function)[_MARK] = True
            if holder is None:
                setattr(module, name, function)
            else:
                holder.cell_contents = function
        has_any |= inspect.isfunction(function) and _MARK in vars(function)
    return has_any


def has_kernelized_functions(layer: nn.Module) -> bool:
    """Return whether `kernelize` has replaced a function for this layer, which holds them apart from its children."""
    tables = [value for key, value in vars(layer).items() if isinstance(value, dict) and key != "_modules"]
    return any(isinstance(each, nn.Module) and "forward" in vars(each) for table in tables for each in table.values())


def installed_packages(module: ModuleType) -> dict[str, bool]:
    """Map each package whose kernels a module calls to whether transformers has found it."""
    packages: dict[str, bool] = {}
    for value in vars(module).values():
        function = value if (holder := _holder(value)) is None else holder.cell_contents
        is_wrapped = inspect.isfunction(function) and _MARK in vars(function)
        if found := as_kernel_function(vars(function)["__wrapped__"] if is_wrapped else function):
            packages[found.package] = packages.get(found.package, False) or found.is_installed
    return packages


def as_kernel_function(function: Any) -> KernelFunction | None:
    cells, names = _cells(function), ("func_name", "package", "implementation", "torch_function")
    if not cells.keys() >= set(names):
        return None
    name, package, implementation, fallback = (cells[name].cell_contents for name in names)
    return KernelFunction(name, package, implementation is not fallback, function, fallback)


def _holder(value: Any) -> CellType | None:
    """The `kernels` package puts a function into an `nn.Module`, which must stay: models are pickled by its name."""
    return _cells(type(value).forward).get("func") if isinstance(value, nn.Module) else None


def _cells(function: Any) -> dict[str, CellType]:
    if not inspect.isfunction(function):
        return {}
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
