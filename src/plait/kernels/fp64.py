"""Computing wholly in fp64. Models cast to fp32 in their norms and softmax, which would leave errors of 1e-7."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_FP32 = torch.float32


class _ForceFp64(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is torch.Tensor.float:
            return args[0].double()
        # This runs for every operator, and few of them name a dtype or return fp32.
        for value in args:
            if value is _FP32:
                args = tuple(map(_widen, args))
        widened = {key: _widen(value) for key, value in kwargs.items()} if kwargs else {}
        result = (_conv1d if func is torch.conv1d else func)(*args, **widened)
        is_fp32 = isinstance(result, torch.Tensor) and result.dtype is _FP32
        return result.double() if is_fp32 and _has_only_integers(args) else result


def _has_only_integers(args: tuple[Any, ...]) -> bool:
    """Integers that meet a number become fp32 without a cast. `(1.0 - mask) * finfo(fp64).min` would then be NaN."""
    tensors = [value for value in args if isinstance(value, torch.Tensor)]
    return bool(tensors) and not any(tensor.is_floating_point() or tensor.is_complex() for tensor in tensors)


def _conv1d(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> torch.Tensor:
    """In fp64 torch convolves one group at a time, and recurrent layers have a group for each of their channels."""
    is_plain = stride in (1, (1,)) and dilation in (1, (1,)) and not isinstance(padding, str)
    if not (is_plain and groups == len(weight) == input.shape[-2]):
        return torch.conv1d(input, weight, bias, stride, padding, dilation, groups)
    margin = padding if isinstance(padding, int) else padding[0]
    windows = torch.nn.functional.pad(input, (margin, margin)).unfold(-1, weight.shape[-1], 1)
    sums = (windows * weight).sum(-1)
    return sums if bias is None else sums + bias[:, None]


def _widen(value: Any) -> Any:
    return torch.float64 if value is _FP32 else value


@contextmanager
def force_fp64(dtype: torch.dtype) -> Iterator[None]:
    """If `dtype` is fp64, turn every cast to fp32 into one to fp64."""
    if dtype == torch.float64:
        with _ForceFp64():
            yield
    else:
        yield


def at_least_fp32(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which to add up values of `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32
