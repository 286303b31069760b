"""Matrix products in fp32 through oneDNN. torch's default on x86 is MKL, which uses no AVX-512 on AMD's cores."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from plait import compat, fast_paths
from plait.cpu.kernel_caches import limit_kernel_caches
from plait.fast_paths import FastPath
from plait.self_test import is_close, passes_self_test

_SMALLEST_MATRIX = 2**16
"""With fewer elements than this, oneDNN's cost for each call outweighs its speed."""
_FEWEST_ROWS = 16
_PACKED_FOR_ROWS = 32
_STRIP = 1024
_LONGEST_WHOLE = 8192
"""A longer side, such as a vocabulary, is multiplied in strips that stay in the cache."""

limit_kernel_caches()


def is_worthwhile(matrix: Tensor) -> bool:
    """Return whether oneDNN can speed up products with a matrix of this size and dtype on this processor."""
    if matrix.dtype != torch.float32 or matrix.numel() < _SMALLEST_MATRIX:
        return False
    # Of the LM head's three products, the forward one is faster with only AVX2 too.
    return _has_avx512() or (matrix.shape[-1] > _LONGEST_WHOLE and matrix.stride(0) == 1 and _has_avx2())


def can_multiply(rows: Tensor, matrix: Tensor) -> bool:
    """Return whether `matmul` would use oneDNN for these two."""
    if not (rows.is_cpu and rows.dtype == matrix.dtype and is_worthwhile(matrix)) or torch.is_autocast_enabled("cpu"):
        return False
    return rows.shape[:-1].numel() >= _FEWEST_ROWS and _is_enabled()


def matmul(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `left @ right + bias`, through oneDNN where that is faster, and else through torch."""
    if _needs_grad(left, right) or not can_multiply(left, right):
        return left @ right if bias is None else torch.nn.functional.linear(left, right.T, bias)
    return _matmul(left, right, bias)


def matmul_narrow(rows: Tensor, matrix: Tensor) -> Tensor:
    """Return `rows @ matrix` without gradients, where the rows are the large operand, as beside LoRA's matrices."""
    return _gemm(rows, matrix) if can_multiply(matrix.T, rows) else rows @ matrix


def matmul_transposed(left: Tensor, right: Tensor, total: Tensor | None = None) -> Tensor:
    """Return `left.T @ right`, as for a weight's gradient. If `total` is given, add the product into it."""
    is_large = left.shape[1] * right.shape[1] >= _SMALLEST_MATRIX and len(left) >= _FEWEST_ROWS
    is_supported = left.is_cpu and left.dtype == right.dtype == torch.float32 and _has_avx512()
    if is_large and is_supported and not _needs_grad(left, right) and _is_enabled():
        return _matmul_transposed(left, right, total)
    return left.T @ right if total is None else total.addmm_(left.T, right)


def can_pack(weight: Tensor) -> bool:
    """Return whether `pack` speeds up products of few rows with this weight. It does so with only AVX2 too."""
    is_suited = weight.dtype == torch.float32 and weight.numel() >= _SMALLEST_MATRIX
    return is_suited and fast_paths.is_allowed(FastPath.ONEDNN) and _packing_matches_torch()


def pack(weight: Tensor) -> Callable[[Tensor, Tensor | None], Tensor]:
    """Copy an `[out, in]` weight into the order in which oneDNN reads it. The result takes an input and a bias.

    MKL and oneDNN otherwise reorder the weight for each product, which with few rows takes most of its time.
    """
    packed = compat.onednn_packed(weight.detach().contiguous(), _PACKED_FOR_ROWS)
    return lambda rows, bias: compat.onednn_linear(rows, packed, None if bias is None else bias.contiguous())


def _matmul(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    if len(right) <= _LONGEST_WHOLE or not right.is_contiguous():
        return _gemm(left, right, bias)
    total = _gemm(left[..., :_STRIP], right[:_STRIP], bias)
    for start in range(_STRIP, len(right), _STRIP):
        total += _gemm(left[..., start : start + _STRIP], right[start : start + _STRIP])
    return total


def _matmul_transposed(left: Tensor, right: Tensor, total: Tensor | None) -> Tensor:
    if total is None and left.shape[1] <= _LONGEST_WHOLE:
        return _gemm(_transpose(left), right)
    result = left.new_empty(left.shape[1], right.shape[1]) if total is None else total
    right = right.contiguous()
    for strip, columns in zip(result.split(_STRIP), left.split(_STRIP, dim=1), strict=True):
        (strip.copy_ if total is None else strip.add_)(_gemm(_transpose(columns), right))
    return result


def _gemm(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """oneDNN reads `right` in row-major or column-major order, and needs `left` row-major."""
    fast_paths.state.record.ran.add(FastPath.ONEDNN)
    # With gaps in a matrix, oneDNN would fall back on its reference code.
    dense = right if right.T.is_contiguous() else right.contiguous()
    return compat.onednn_linear(left, dense.T, None if bias is None else bias.contiguous())


def _transpose(matrix: Tensor) -> Tensor:
    """Return `matrix.T.contiguous()`, three times as fast: only `channel_shuffle` has a vectorised transposition."""
    pixel = matrix.contiguous().view(1, 1, 1, -1).permute(0, 3, 1, 2)
    return torch.channel_shuffle(pixel, len(matrix)).reshape(matrix.shape[::-1])


def _needs_grad(*tensors: Tensor) -> bool:
    """Autograd has no derivative for oneDNN's product."""
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _is_enabled() -> bool:
    return fast_paths.state.disabled is not FastPath.ONEDNN and _matches_torch()


@cache
def _has_avx512() -> bool:
    """With only AVX2, MKL is the faster one."""
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


@cache
def _has_avx2() -> bool:
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


@cache
def _matches_torch() -> bool:
    def test() -> bool:
        left, right, (bias, *_) = torch.randn(75, 37, dtype=torch.float32, device="cpu").split([37, 37, 1])
        exact, transposed = left.double() @ right.double(), left.T.contiguous()
        pairs = [
            (_matmul(left[None], right, bias)[0], exact + bias),
            (_matmul(left, right.T.contiguous().T), exact),
            (_matmul_transposed(transposed, right, _matmul_transposed(transposed, right, None)), 2 * exact),
        ]
        return all(is_close(actual, expected, 1e-6) for actual, expected in pairs)

    return passes_self_test(FastPath.ONEDNN, test, torch.device("cpu"))


@cache
def _packing_matches_torch() -> bool:
    def test() -> bool:
        rows, weight, (bias, *_) = torch.randn(43, 37, dtype=torch.float32, device="cpu").split([5, 37, 1])
        return is_close(pack(weight)(rows[:, None], bias)[:, 0], rows.double() @ weight.double().T + bias, 1e-6)

    return _has_avx2() and passes_self_test("Packing weights for oneDNN", test, torch.device("cpu"))
