"""What every batch is: named values, most of them with an entry for each row."""

import hashlib
import json
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from plait.errors import Refusal
from plait.kernels.uploads import upload


class BaseBatch:
    def __init__(self, given: dict[str, Any], size: int) -> None:
        self.given, self.size = given, size
        self.groups = self._groups()

    def fingerprint(self) -> bytes:
        text = json.dumps([self.groups, sorted(self._comparable().items())], default=_digest, skipkeys=True)
        return hashlib.blake2b(text.encode(), digest_size=16).digest()

    def select(self, indices: list[int], device: torch.device) -> dict[str, Any]:
        """Every key of the batch for some of its rows. What has no entry per row is passed whole."""
        return {key: self._select(value, indices, device) for key, value in self._selectable().items()}

    def _comparable(self) -> dict[str, Any]:
        return self.given

    def _selectable(self) -> dict[str, Any]:
        return self.given

    def _select(self, value: Any, indices: list[int], device: torch.device) -> Any:
        if isinstance(value, Mapping):
            return {key: self._select(inner, indices, device) for key, inner in value.items()}
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            value = torch.as_tensor(value)
        if isinstance(value, torch.Tensor):
            own = value[indices] if value.ndim and len(value) == self.size else value
            return upload(own, device)
        if isinstance(value, list | tuple | np.ndarray) and len(value) == self.size:
            return [value[index] for index in indices]
        return value

    def _groups(self) -> list[list[int]]:
        """The indices of rows that must reach a loss together."""
        keys: Any = self.given.get("group", range(self.size))
        keys = keys.tolist() if isinstance(keys, torch.Tensor | np.ndarray) else keys
        if (
            not isinstance(keys, Sequence)
            or len(keys) != self.size
            or not all(isinstance(key, Hashable) for key in keys)
        ):
            raise Refusal(f"The batch's `group` must have one number or name for each of its {self.size} rows.")
        groups: dict[Hashable, list[int]] = {}
        for index, key in enumerate(keys):
            groups.setdefault(key.item() if isinstance(key, torch.Tensor) else key, []).append(index)
        return list(groups.values())


def _digest(value: Any) -> Any:
    """What stands for a value in a batch's fingerprint. Objects of other kinds aren't compared."""
    if isinstance(value, torch.Tensor):
        data = (
            torch.empty(value.shape, dtype=value.dtype).copy_(value.detach()).flatten().view(torch.uint8).numpy().data
        )
        return [value.shape, hashlib.blake2b(data).hexdigest()]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else None
