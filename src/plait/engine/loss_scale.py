"""Keeping fp16's gradients within its range."""

from math import ceil, log2

import torch


class LossScaler:
    """fp16's gradient scale: halved at an overflow, doubled after a stretch without one. Otherwise it is 1."""

    _STRETCH = 1000

    def __init__(self, dtype: torch.dtype) -> None:
        self.is_dynamic = dtype == torch.float16
        self.value = 2.0**14 if self.is_dynamic else 1.0
        self._good_steps = 0

    def for_sum_over(self, targets: int) -> float:
        """Backward starts from a sum, whose count isn't known yet. A power of two near it keeps the range."""
        return self.value / 2 ** ceil(log2(max(1, targets))) if self.is_dynamic else 1.0

    def note(self, overflowed: bool) -> None:
        self._good_steps = 0 if overflowed else self._good_steps + 1
        if overflowed:
            self.value = max(1.0, self.value / 2)  # any lower, and good gradients would vanish unnoticed
        elif self.is_dynamic and self._good_steps % self._STRETCH == 0:
            self.value *= 2

    def state(self) -> tuple[float, int] | None:
        return (self.value, self._good_steps) if self.is_dynamic else None

    def restore(self, state: tuple[float, int] | None) -> None:
        if self.is_dynamic and state is not None:
            self.value, self._good_steps = state
