"""Short chunks for the recurrent layers of a tiny model."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from plait.models.tiny.config import CHUNK


@contextmanager
def short_chunks(model: nn.Module) -> Iterator[None]:
    """Shorten the chunks of recurrent layers whose chunk size is a function's default, which no config reaches.

    At 64 tokens no sample of a tiny model would cross a chunk's end, and each would cost as much as a whole chunk. The
    patch holds for all models of the same code, so only tiny models may run inside.
    """
    modules = filter(None, map(inspect.getmodule, {*map(type, model.modules())}))
    originals = {
        (module, name): own for module in modules for name, own in vars(module).items() if _has_default_chunks(own)
    }
    try:
        for (module, name), function in originals.items():
            setattr(module, name, _shortened(function))
        yield
    finally:
        for (module, name), function in originals.items():
            setattr(module, name, function)


def _signature(function: Any) -> inspect.Signature:
    """transformers wraps a function in a module if a hub's kernel may take its place."""
    return inspect.signature(function.forward if isinstance(function, nn.Module) else function)


def _has_default_chunks(value: Any) -> bool:
    if not (inspect.isfunction(value) or isinstance(value, nn.Module)):
        return False
    parameter = _signature(value).parameters.get("chunk_size")
    return parameter is not None and type(parameter.default) is int


def _shortened(function: Callable[..., Any]) -> Callable[..., Any]:
    position = list(_signature(function).parameters).index("chunk_size")

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **({"chunk_size": CHUNK} if len(args) <= position else {}) | kwargs)

    return call
