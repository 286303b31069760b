"""The matmuls of all experts as one operator, in which each group of rows is multiplied by a matrix of its own.

It takes the first kernel that can run its inputs and has passed a self-test: torch's, a Triton kernel, or else a loop.
It is a custom operator, so that a compiled block sees neither that choice nor the sizes of the groups. T counts rows,
E groups, M input features and N output features.
"""

from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from plait import fast_paths
from plait.fast_paths import FastPath
from plait.self_test import is_close, passes_self_test

_MAX_TORCH_GROUPS = 1023
_ALIGNMENT = 16
"""In bytes. torch's kernel wants each row of a matrix to begin at a multiple of this."""
_TOLERANCE = 1e-2


class Groups:
    """How many rows each group has. The numbers stay on the device."""

    def __init__(self, sizes: Tensor) -> None:
        self.offsets = sizes.cumsum(0, dtype=torch.int32)
        """Where each group ends."""

    def ids(self, rows: int) -> Tensor:
        """Return each row's group."""
        each_row = torch.arange(rows, dtype=torch.int32, device=self.offsets.device)
        return torch.searchsorted(self.offsets, each_row, right=True)


def grouped_mm(x_TM: Tensor, w_EMN: Tensor, groups: Groups) -> Tensor:
    """Return each row times its group's matrix. The groups cover all rows, and any of them may be empty."""
    return _fprop_op(x_TM, w_EMN, groups.offsets)


class _Kernel(NamedTuple):
    fprop: Callable[[Tensor, Tensor, Tensor], Tensor]
    """`(x_TM, w_EMN, offsets)` to `[T, N]`. With the transposed weights it is dgrad."""
    wgrad: Callable[[Tensor, Tensor, Tensor], Tensor]
    """`(x_TM, y_TN, offsets)` to `[E, M, N]`."""


# --- torch's kernel ---


def _torch_skip_reason(rows: Tensor, groups: int) -> str | None:
    """Elsewhere torch runs a loop, for which each product copies the offsets to the host."""
    if torch.version.cuda is None or _major_capability(rows.device) not in (9, 10):
        return "it is for compute capabilities 9 and 10, such as an H100's or a B200's"
    if rows.dtype != torch.bfloat16:
        return "it is for bf16"
    return f"it takes up to {_MAX_TORCH_GROUPS:,} experts" if groups > _MAX_TORCH_GROUPS else None


@cache
def _major_capability(device: torch.device) -> int:
    return torch.cuda.get_device_capability(device)[0]


def _torch_fprop(x_TM: Tensor, w_EMN: Tensor, offsets: Tensor) -> Tensor:
    padded = _aligned(w_EMN.mT, dims=2).mT if _is_transposed(w_EMN) else _aligned(w_EMN, dims=2)
    return nn.functional.grouped_mm(_aligned(x_TM), padded, offs=offsets)[:, : w_EMN.shape[2]].contiguous()


def _torch_wgrad(x_TM: Tensor, y_TN: Tensor, offsets: Tensor) -> Tensor:
    # Groups may have any size only if both tensors are row-major. Otherwise a device-side assert wants multiples of 8.
    grad = nn.functional.grouped_mm(_aligned(x_TM).T, _aligned(y_TN), offs=offsets)
    if _major_capability(grad.device) != 9:  # for an empty group, Blackwell's kernel stores a stale accumulator
        grad.masked_fill_((offsets.diff(prepend=offsets.new_zeros(1)) == 0)[:, None, None], 0)
    return grad[:, : x_TM.shape[1], : y_TN.shape[1]].contiguous()


def _aligned(tensor: Tensor, dims: int = 1) -> Tensor:
    """Return the tensor in row-major order at an aligned address, with zeros that align its last `dims` sizes."""
    if _is_aligned(tensor, dims):
        return tensor
    multiple = _ALIGNMENT // tensor.itemsize
    padded = tensor.new_zeros([*tensor.shape[:-dims], *(size + -size % multiple for size in tensor.shape[-dims:])])
    padded[tuple(map(slice, tensor.shape))] = tensor
    return padded


def _is_aligned(tensor: Tensor, dims: int) -> bool:
    # `is_contiguous` ignores the stride of a single row, and the kernel doesn't.
    is_dense = tensor.is_contiguous() and tensor.stride(-2) == tensor.shape[-1]
    in_bytes = (tensor.data_ptr(), *(size * tensor.itemsize for size in tensor.shape[-dims:]))
    return is_dense and not any(own % _ALIGNMENT for own in in_bytes)


def _is_transposed(w_EMN: Tensor) -> bool:
    return w_EMN.stride(2) != 1 and w_EMN.stride(1) == 1


# --- The Triton kernel ---


def _triton_skip_reason(rows: Tensor, groups: int) -> str | None:
    if rows.dtype == torch.float64:
        return "it has no fp64"
    return "it is for GPUs from Ampere on" if _major_capability(rows.device) < 8 else None


def _triton_fprop(x_TM: Tensor, w_EMN: Tensor, offsets: Tensor) -> Tensor:
    from plait.kernels.grouped_mm_kernel import fprop  # only torch's GPU builds bring Triton

    return fprop(x_TM.contiguous(), w_EMN, offsets)


def _triton_wgrad(x_TM: Tensor, y_TN: Tensor, offsets: Tensor) -> Tensor:
    from plait.kernels.grouped_mm_kernel import wgrad

    return wgrad(x_TM.contiguous(), y_TN.contiguous(), offsets)


# --- The loop, for the CPU. On a GPU it waits for the offsets. ---


def _loop_fprop(x_TM: Tensor, w_EMN: Tensor, offsets: Tensor) -> Tensor:
    if _has_torch_loop(x_TM, w_EMN.mT if _is_transposed(w_EMN) else w_EMN):
        return nn.functional.grouped_mm(x_TM, w_EMN, offs=offsets)
    sizes, y_TN = _group_sizes(offsets), x_TM.new_empty(len(x_TM), w_EMN.shape[2])
    for size, x, w, y in zip(sizes, x_TM.split(sizes), w_EMN, y_TN.split(sizes), strict=True):
        if size:
            torch.mm(x, w, out=y)
    return y_TN


def _loop_wgrad(x_TM: Tensor, y_TN: Tensor, offsets: Tensor) -> Tensor:
    if _has_torch_loop(x_TM, y_TN):
        return nn.functional.grouped_mm(x_TM.T, y_TN, offs=offsets)
    sizes, grad_EMN = _group_sizes(offsets), _empty_wgrad(x_TM, y_TN, offsets)
    for x, y, grad in zip(x_TM.T.split(sizes, dim=1), y_TN.split(sizes), grad_EMN, strict=True):
        torch.mm(x, y, out=grad)
    return grad_EMN


def _has_torch_loop(*tensors: Tensor) -> bool:
    """On the CPU torch's `grouped_mm` is the same loop in C++, but it has no fp64 and wants aligned widths."""
    return all(own.is_cpu and own.dtype != torch.float64 and _is_aligned(own, dims=own.ndim - 1) for own in tensors)


def _group_sizes(offsets: Tensor) -> list[int]:
    return [end - start for start, end in pairwise([0, *offsets.tolist()])]


# --- The choice ---

_LOOP = _Kernel(_loop_fprop, _loop_wgrad)
_GPU_KERNELS = (
    (FastPath.TORCH_GROUPED_MM, _torch_skip_reason, _Kernel(_torch_fprop, _torch_wgrad)),
    (FastPath.TRITON_GROUPED_MM, _triton_skip_reason, _Kernel(_triton_fprop, _triton_wgrad)),
)


def _choose_kernel(rows: Tensor, groups: int) -> _Kernel:
    for path, skip_reason, kernel in _GPU_KERNELS if rows.is_cuda else ():
        if (
            fast_paths.applies(path, skip_reason(rows, groups))
            and fast_paths.is_allowed(path)
            and _passes_self_test(path, kernel, rows.device, rows.dtype)
        ):
            fast_paths.record_run(path)
            return kernel
    return _LOOP


@cache
def _passes_self_test(path: FastPath, kernel: _Kernel, device: torch.device, dtype: torch.dtype) -> bool:
    """Compare fprop, dgrad and wgrad with the loop's in fp32."""

    def test(sizes: list[int]) -> bool:
        offsets = Groups(torch.tensor(sizes, device=device)).offsets
        shapes = (sum(sizes), 144), (len(sizes), 144, 272), (sum(sizes), 272)
        inputs = [torch.randn(shape, device=device, dtype=dtype) for shape in shapes]

        def run(kernel: _Kernel, x: Tensor, w: Tensor, y: Tensor) -> list[Tensor]:
            return [kernel.fprop(x, w, offsets), kernel.fprop(y, w.mT, offsets), kernel.wgrad(x, y, offsets)]

        pairs = zip(run(kernel, *inputs), run(_LOOP, *(each.float() for each in inputs)), strict=True)
        return all(is_close(*pair, _TOLERANCE) for pair in pairs)

    # torch picks its tiles by the groups' mean size. The groups that are empty differ, so that stale memory shows.
    return passes_self_test(path, lambda: test([301, 0, 1, 259]) and test([0, 37, 2, 0]), device)


# --- The operators. No kernel gets to see a rank without rows, which torch's would refuse. ---


@torch.library.custom_op("plait::grouped_mm", mutates_args=())
def _fprop_op(x_TM: Tensor, w_EMN: Tensor, offsets: Tensor) -> Tensor:
    if not (x_TM.numel() and w_EMN.numel()):
        return _empty_output(x_TM, w_EMN, offsets).zero_()
    return _choose_kernel(x_TM, len(offsets)).fprop(x_TM, w_EMN, offsets)


@torch.library.custom_op("plait::grouped_mm_wgrad", mutates_args=())
def _wgrad_op(x_TM: Tensor, y_TN: Tensor, offsets: Tensor) -> Tensor:
    if not (x_TM.numel() and y_TN.numel()):
        return _empty_wgrad(x_TM, y_TN, offsets).zero_()
    return _choose_kernel(x_TM, len(offsets)).wgrad(x_TM, y_TN, offsets)


def _empty_output(x_TM: Tensor, w_EMN: Tensor, offsets: Tensor) -> Tensor:
    return x_TM.new_empty(x_TM.shape[0], w_EMN.shape[2])


def _empty_wgrad(x_TM: Tensor, y_TN: Tensor, offsets: Tensor) -> Tensor:
    return x_TM.new_empty(offsets.shape[0], x_TM.shape[1], y_TN.shape[1])


def _setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    x_TM, w_EMN, offsets = inputs
    ctx.save_for_backward(x_TM if w_EMN.requires_grad else None, w_EMN, offsets)  # frozen experts need no rows


def _backward(ctx: Any, y_TN: Tensor) -> tuple[Tensor | None, ...]:
    x_TM, w_EMN, offsets = ctx.saved_tensors
    grad_x = _fprop_op(y_TN, w_EMN.mT, offsets) if ctx.needs_input_grad[0] else None
    if x_TM is None:
        return grad_x, None, None
    # A gradient in the weight's own order saves autograd a copy.
    return grad_x, _wgrad_op(y_TN, x_TM, offsets).mT if _is_transposed(w_EMN) else _wgrad_op(x_TM, y_TN, offsets), None


_fprop_op.register_fake(_empty_output)
_wgrad_op.register_fake(_empty_wgrad)
_fprop_op.register_autograd(_backward, setup_context=_setup_context)
