"""A column of the data in a batch, whose rows can be picked and moved as those of the batch's tensors are."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

_MOVES = ("to", "cpu", "cuda", "clone", "detach", "contiguous", "pin_memory")
_DESCRIBES = ("shape", "size", "ndim", "dim", "device")
_REARRANGES = ("cat", "concat", "chunk", "split", "flip", "roll", "repeat", "repeat_interleave", "index_select")


class Column(list[Any]):
    """A list that acts as a tensor of shape `[rows, 1]` in all but arithmetic, so one loop can treat a whole batch."""

    def __getitem__(self, index: Any) -> Any:
        rows = index[0] if isinstance(index, tuple) else index
        if isinstance(rows, list) or (isinstance(rows, torch.Tensor | np.ndarray) and rows.ndim):
            return _rearranged(torch.Tensor.__getitem__, self, rows)
        rows = slice(None) if rows is ... else rows
        return Column(super().__getitem__(rows)) if isinstance(rows, slice) else super().__getitem__(rows)

    def __getattr__(self, name: str) -> Any:
        if name in _MOVES:
            return lambda *args, **kwargs: Column(self)
        if name in _DESCRIBES:
            return getattr(torch.empty(len(self), 1, device="cpu"), name)
        if name in _REARRANGES:
            return partial(_rearranged, getattr(torch.Tensor, name), self)
        raise AttributeError(f"A column of the data is a list, and has no `{name}`. self.numbers() makes it a tensor.")

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if function.__name__ in _REARRANGES:
            return _rearranged(function, *args, **kwargs or {})
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})


def _rearranged(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run the function on the rows' numbers, and put each row's value where its number has gone."""
    values: list[Any] = []

    def numbered(given: Any) -> Any:
        if isinstance(given, Column):
            values.extend(given)
            return torch.arange(len(values) - len(given), len(values), device="cpu")[:, None]
        if isinstance(given, list | tuple):
            return [numbered(each) for each in given]
        return given.cpu() if isinstance(given, torch.Tensor) else given

    def column(numbers: torch.Tensor) -> Column:
        return Column(values[number] for number in (numbers[:, 0] if numbers.ndim > 1 else numbers).tolist())

    result = function(*numbered(args), **{key: numbered(given) for key, given in kwargs.items()})
    return tuple(map(column, result)) if isinstance(result, tuple) else column(result)
