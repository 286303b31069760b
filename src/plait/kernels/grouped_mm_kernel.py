# mypy: disable-error-code="no-untyped-def"
"""The Triton kernels behind `grouped_mm`, for the GPUs and dtypes for which torch has none.

They read the groups' offsets on the device, so the host doesn't wait. Triton reads annotations as its own, so the
pointers have none.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_MAX_TILE = 128
_MIN_TILE = 16
_STEP_BYTES = 64
"""How much of the summed dimension a step loads. Three stages then fit into any GPU's 48 KiB of shared memory."""
_BAND = tl.constexpr(8)
"""This many tiles of rows run side by side, so that they share the weights that they bring into the L2 cache."""


def fprop(x_TM: Tensor, w_EMN: Tensor, offsets: Tensor) -> Tensor:
    """Multiply each group of the contiguous rows by its matrix, which may have any strides."""
    (groups, m, n), y_TN = w_EMN.shape, x_TM.new_empty(len(x_TM), w_EMN.shape[2])
    row_tiles = len(x_TM) // _MAX_TILE + groups  # at most, since each group may end in a partial tile
    sizes = {"M": m, "N": n, "MAX_GROUPS": triton.next_power_of_2(max(groups, _MIN_TILE))}
    strides = dict(zip(("STRIDE_E", "STRIDE_M", "STRIDE_N"), w_EMN.stride(), strict=True))
    tiles = {"TILE_T": _MAX_TILE, "TILE_N": _tile(n)}
    grid = (row_tiles * triton.cdiv(n, _tile(n)),)
    grouped_fprop[grid](x_TM, w_EMN, y_TN, offsets, groups, **sizes, **strides, **tiles, **_options(x_TM))
    return y_TN


def wgrad(x_TM: Tensor, y_TN: Tensor, offsets: Tensor) -> Tensor:
    """Return `x.T @ y` for each group of the contiguous rows."""
    m, n = x_TM.shape[1], y_TN.shape[1]
    grad_EMN = x_TM.new_empty(len(offsets), m, n)
    grid = triton.cdiv(n, _tile(n)), triton.cdiv(m, _tile(m)), len(offsets)
    grouped_wgrad[grid](x_TM, y_TN, grad_EMN, offsets, M=m, N=n, TILE_M=_tile(m), TILE_N=_tile(n), **_options(x_TM))
    return grad_EMN


def _tile(size: int) -> int:
    return int(min(_MAX_TILE, triton.next_power_of_2(max(size, _MIN_TILE))))


def _options(rows: Tensor) -> dict[str, Any]:
    is_fp32 = rows.dtype == torch.float32
    precision = "tf32" if is_fp32 and torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"
    return {
        "STEP": _STEP_BYTES // rows.itemsize,
        "PRECISION": precision,
        "num_warps": 8 if is_fp32 else 4,
        "num_stages": 3,
    }


@triton.jit
def grouped_fprop(
    x,
    w,
    y,
    offsets,
    groups,
    M: tl.constexpr,
    N: tl.constexpr,
    MAX_GROUPS: tl.constexpr,
    STRIDE_E: tl.constexpr,
    STRIDE_M: tl.constexpr,
    STRIDE_N: tl.constexpr,
    TILE_T: tl.constexpr,
    TILE_N: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
):
    program, column_tiles = tl.program_id(0), (N + TILE_N - 1) // TILE_N
    row_tiles = tl.num_programs(0) // column_tiles
    row_tile, column_tile = tl.swizzle2d(
        program // column_tiles, program % column_tiles, row_tiles, column_tiles, _BAND
    )

    # Each group's tiles follow those of the groups before it.
    each = tl.arange(0, MAX_GROUPS)
    starts = tl.load(offsets + each - 1, mask=(each > 0) & (each < groups), other=0)
    ends = tl.load(offsets + each, mask=each < groups, other=0)
    tiles = (ends - starts + TILE_T - 1) // TILE_T
    group = tl.sum((tl.cumsum(tiles, 0) <= row_tile).to(tl.int32), 0)
    if group < groups:
        tile_in_group = row_tile - tl.sum(tl.where(each < group, tiles, 0), 0)
        start = tl.sum(tl.where(each == group, starts, 0), 0) + tile_in_group * TILE_T
        rows = start.to(tl.int64) + tl.arange(0, TILE_T)[:, None]
        columns = column_tile * TILE_N + tl.arange(0, TILE_N)[None, :]
        is_row, is_column = rows < tl.load(offsets + group), columns < N
        steps = tl.arange(0, STEP)
        left = x + rows * M + steps[None, :]
        right = w + group.to(tl.int64) * STRIDE_E + steps[:, None] * STRIDE_M + columns * STRIDE_N
        total = tl.zeros((TILE_T, TILE_N), tl.float32)
        for done in range(0, M, STEP):
            total = tl.dot(
                tl.load(left, mask=is_row & (steps[None, :] < M - done), other=0.0),
                tl.load(right, mask=is_column & (steps[:, None] < M - done), other=0.0),
                total,
                input_precision=PRECISION,
            )
            left += STEP
            right += STEP * STRIDE_M
        tl.store(y + rows * N + columns, total, mask=is_row & is_column)


@triton.jit
def grouped_wgrad(
    x,
    y,
    grad,
    offsets,
    M: tl.constexpr,
    N: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
):
    group = tl.program_id(2)
    start, end = tl.load(offsets + group - 1, mask=group > 0, other=0), tl.load(offsets + group)
    features = tl.program_id(1) * TILE_M + tl.arange(0, TILE_M)[:, None]
    columns = tl.program_id(0) * TILE_N + tl.arange(0, TILE_N)[None, :]
    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for first in range(start, end, STEP):
        rows = (first + tl.arange(0, STEP)).to(tl.int64)
        total = tl.dot(
            tl.load(x + rows[None, :] * M + features, mask=(rows[None, :] < end) & (features < M), other=0.0),
            tl.load(y + rows[:, None] * N + columns, mask=(rows[:, None] < end) & (columns < N), other=0.0),
            total,
            input_precision=PRECISION,
        )
    tl.store(grad + (group.to(tl.int64) * M + features) * N + columns, total, mask=(features < M) & (columns < N))
