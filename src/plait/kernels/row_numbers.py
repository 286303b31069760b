"""Numbering packed rows for transformers' masks, without waiting for the GPU.

The stock code reads the numbers back to see whether every lane is one row. That would stop the host at each
micro-batch, and with it the gathers that run ahead. Only SDPA has a use for the answer.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from plait import compat
from plait.kernels import paths
from plait.kernels.check import passes_self_test
from plait.kernels.paths import FastPath


@contextmanager
def sync_free_masks(attention: str, device: torch.device) -> Iterator[None]:
    is_fit = attention != "sdpa" and device.type == "cuda" and paths.is_allowed(FastPath.MASKS_WITHOUT_SYNC)
    if not (is_fit and _sequence_ids_pass_self_test(device)):
        yield
        return
    stock = compat.swap_packed_sequence_finder(_row_numbers)
    try:
        yield
    finally:
        compat.swap_packed_sequence_finder(stock)


def _row_numbers(position_ids: torch.Tensor) -> torch.Tensor:
    paths.record_run(FastPath.MASKS_WITHOUT_SYNC)
    return (position_ids.diff(prepend=position_ids[:, :1] - 1) != 1).cumsum(-1)


@cache
def _sequence_ids_pass_self_test(device: torch.device) -> bool:
    def trial() -> bool:
        positions = torch.tensor([[0, 1, 2, 0, 0, 1], [0, 1, 2, 3, 4, 5]], device=device)
        compat.swap_packed_sequence_finder(stock := compat.swap_packed_sequence_finder(_row_numbers))
        return torch.equal(_row_numbers(positions), stock(positions))

    return passes_self_test(FastPath.MASKS_WITHOUT_SYNC, trial, device)
