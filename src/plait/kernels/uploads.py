"""Host-to-device copies that don't block the host."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from plait import compat
from plait.kernels.override import intercept


class Indices(NamedTuple):
    """Indices on the device, and the same on the host, which can read them without a sync."""

    on_device: torch.Tensor
    on_host: np.ndarray


def upload(values: np.ndarray | torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy values to the device, through pinned memory if that is a GPU."""
    tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    if tensor.is_cpu and device.type == "cuda":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def upload_batched(arrays: Sequence[np.ndarray], device: torch.device) -> list[torch.Tensor]:
    """Upload several integer arrays in one copy."""
    flat = upload(np.concatenate([array.ravel() for array in arrays], dtype=np.int64), device)
    parts = flat.split([array.size for array in arrays])
    return [part.view(array.shape) for part, array in zip(parts, arrays, strict=True)]


def upload_attributes(owner: object, device: torch.device) -> None:
    """Upload the tensors that an object of transformers holds. It would move them itself, with a sync for each."""
    if device.type != "cpu":
        vars(owner).update(compat.with_copies(vars(owner), lambda each: each.is_cpu, lambda each: upload(each, device)))


def avoid_scalar_uploads(module: nn.Module) -> None:
    """Have a module make scalars with `torch.full`. Eager attention and its masks use `torch.tensor`, which syncs."""

    def tensor(data: Any, **options: Any) -> torch.Tensor:
        is_number = type(data) in (bool, int, float)
        return torch.full((), data, **options) if is_number else torch.tensor(data, **options)

    intercept(module, {torch.tensor: tensor})
