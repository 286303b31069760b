"""True fp64. Stock models cast to fp32 in norms and softmax, which would leave errors of 1e-7."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class _NoNarrowing(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is torch.Tensor.float:
            return args[0].double()
        widened = {key: _widen(value) for key, value in (kwargs or {}).items()}
        return func(*map(_widen, args), **widened)


def _widen(value: Any) -> Any:
    return torch.float64 if value is torch.float32 else value


@contextmanager
def exactly(dtype: torch.dtype) -> Iterator[None]:
    """If `dtype` is fp64, turn every cast to fp32 into one to fp64."""
    if dtype == torch.float64:
        with _NoNarrowing():
            yield
    else:
        yield


def at_least_fp32(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32
