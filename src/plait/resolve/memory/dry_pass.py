"""A forward pass that computes nothing with the weights, and counts its multiplications and its tensors' bytes.

The meta device alone won't do for a vision tower, whose shapes depend on the values of grids, masks and even pixels.
"""

import weakref
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from plait import compat

_MOST_REAL_VALUES = 2**22
"""A larger result, such as a mask over all patches, gets no values unless an input is as large."""


class Work(NamedTuple):
    """The multiply-adds of a forward pass and of its backward."""

    products: float = 0
    attention: float = 0
    backward_products: float = 0
    backward_attention: float = 0
    written_bytes: float = 0

    def plus(self, other: "Work", times: float = 1) -> "Work":
        return Work(*(own + times * more for own, more in zip(self, other, strict=True)))


class DryPass(TorchFunctionMode):
    """What follows from the inputs alone is computed on the CPU, and all that a weight touches on the meta device.

    Args:
        weights: are on the meta device, and their bytes aren't counted.
        adapted: those of them that require a gradient only to stand for their adapters.
    """

    def __init__(self, weights: Iterable[Tensor], adapted: Collection[Tensor] = ()) -> None:
        super().__init__()
        self.work, self.live, self.peak, self.largest = Work(), 0, 0, 0
        self._known = weakref.WeakSet(weight.untyped_storage() for weight in weights)
        self._adapted = set(adapted)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__get__":
            return func(*args)
        tensors = compat.tensors_in((args, kwargs))
        if name == "scaled_dot_product_attention":
            result = self._attend(*tensors)
        elif any(tensor.is_meta for tensor in tensors):
            try:
                result = _call_on("meta", func, args, kwargs)
            except (RuntimeError, NotImplementedError):  # it needs the values of an index or a mask
                result = func(*args, **kwargs)
        else:
            result = _with_values_if_small(func, args, kwargs, tensors)
        self._count_product(name, tensors, result)
        for tensor in compat.tensors_in(result):
            self.track(tensor)
        return result

    def track(self, tensor: Tensor) -> Tensor:
        """Count a tensor's storage for as long as it lives. This serves as autograd's hook for saved tensors too."""
        if (storage := tensor.untyped_storage()) not in self._known:
            self._known.add(storage)
            size = storage.nbytes()
            self.live += size
            self.peak, self.largest = max(self.peak, self.live), max(self.largest, size)
            self.work = self.work.plus(Work(written_bytes=size))
            weakref.finalize(storage, self._free, size)
        return tensor

    def _free(self, size: int) -> None:
        self.live -= size

    def _count_product(self, name: str, tensors: list[Tensor], result: Any) -> None:
        if name in ("linear", "conv1d", "conv2d", "conv3d"):
            depth = tensors[1].shape[1:].numel()
        elif name in ("matmul", "__matmul__", "mm", "bmm"):
            depth = tensors[0].shape[-1]
        else:
            return
        grads = sum(each.requires_grad and each not in self._adapted for each in tensors[:2]) * result.requires_grad
        self.work = self.work.plus(Work(products=1, backward_products=grads), result.numel() * depth)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
        """The meta device would write out the scores, which the fused kernels don't."""
        *batch, heads, length, _ = query.shape
        like = torch.empty(*batch, length, heads, value.shape[-1], dtype=query.dtype, device="meta")
        if mask is not None and mask.dtype == torch.bool:
            mask = self.track(torch.empty(mask.shape, dtype=query.dtype, device="meta"))
        output = stand_in(like, [query, key, value, *([] if mask is None else [mask])], saves_output=True)
        macs = (query.numel() + output.numel()) * key.shape[-2]
        # Backward makes the scores again, and four products with them.
        self.work = self.work.plus(Work(attention=1, backward_attention=2.5 * output.requires_grad), macs)
        return output.transpose(-2, -3)


class _StandIn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, like: Tensor, saves_output: bool, *saved: Tensor) -> Tensor:
        output = torch.empty(like.shape, dtype=like.dtype, device="meta")
        ctx.save_for_backward(*saved, *([output] if saves_output else []))
        return output


def stand_in(like: Tensor, saved: Iterable[Tensor], saves_output: bool = False) -> Tensor:
    """Return a new tensor, whose graph holds `saved` if `like` or one of them requires a gradient."""
    output: Tensor = _StandIn.apply(like, saves_output, *saved)
    return output


def _with_values_if_small(func: Callable[..., Any], args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
    with suppress(RuntimeError, NotImplementedError, TypeError):  # its shape depends on values
        blank = _call_on("meta", func, args, kwargs)
        if isinstance(blank, Tensor) and blank.numel() > max([_MOST_REAL_VALUES, *map(Tensor.numel, tensors)]):
            return blank
    return _call_on("cpu", func, args, kwargs)


def _call_on(device: str, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    def moved(own: Any) -> Any:
        if type(own) in (list, tuple):
            return type(own)(map(moved, own))
        if isinstance(own, torch.device):
            return torch.device(device)
        return own.to(device) if isinstance(own, Tensor) and own.ndim else own  # a scalar may be a size

    with torch.device(device):
        return func(*moved(args), **{key: moved(own) for key, own in kwargs.items()})
