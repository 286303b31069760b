"""Copies to the device that the host doesn't wait for."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from plait import compat
from plait.kernels.override import intercept


class Indices(NamedTuple):
    """Indices on the device, and the same where the host can read them without waiting."""

    on_device: torch.Tensor
    on_host: np.ndarray


def upload(values: np.ndarray | torch.Tensor, device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    if tensor.is_cpu and device.type == "cuda":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def upload_batched(arrays: Sequence[np.ndarray], device: torch.device) -> list[torch.Tensor]:
    """Arrays of whole numbers, in one copy."""
    flat = upload(np.concatenate([array.ravel() for array in arrays], dtype=np.int64), device)
    parts = flat.split([array.size for array in arrays])
    return [part.view(array.shape) for part, array in zip(parts, arrays, strict=True)]


def upload_attributes(owner: object, device: torch.device) -> None:
    """Move the tensors that an object of transformers holds, which it would do itself with a wait for each."""
    if device.type != "cpu":
        vars(owner).update(compat.with_copies(vars(owner), lambda each: each.is_cpu, lambda each: upload(each, device)))


def avoid_scalar_uploads(module: nn.Module) -> None:
    """Eager attention and its masks make numbers with `torch.tensor` in each pass, which is a copy that blocks."""

    def tensor(data: Any, **options: Any) -> torch.Tensor:
        is_number = type(data) in (bool, int, float)
        return torch.full((), data, **options) if is_number else torch.tensor(data, **options)

    intercept(module, {torch.tensor: tensor})
