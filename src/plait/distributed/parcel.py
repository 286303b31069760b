"""Any value taken apart into its tensors and the rest, so that the tensors can travel as they are."""

import pickle
from collections.abc import Callable
from io import BytesIO
from typing import Any, NamedTuple

import cloudpickle
import torch


class FlatTree(NamedTuple):
    wrapping: bytes
    tensors: list[torch.Tensor]

    @classmethod
    def of(cls, value: Any) -> "FlatTree":
        packer = _Packer(file := BytesIO())
        packer.dump(value)
        return cls(file.getvalue(), list(packer.places))

    def opened(self) -> Any:
        return _Unpacker(self).load()

    @property
    def differentiable(self) -> list[torch.Tensor]:
        return [tensor for tensor in self.tensors if tensor.requires_grad]

    def through(self, change: Callable[[list[torch.Tensor]], list[torch.Tensor]]) -> "FlatTree":
        """With `change` applied to the tensors that need a gradient."""
        changed = iter(change(self.differentiable))
        return FlatTree(self.wrapping, [next(changed) if each.requires_grad else each for each in self.tensors])


class _Packer(cloudpickle.Pickler):
    def __init__(self, file: BytesIO) -> None:
        super().__init__(file)
        self.places: dict[torch.Tensor, int] = {}

    def persistent_id(self, value: Any) -> int | None:
        return self.places.setdefault(value, len(self.places)) if isinstance(value, torch.Tensor) else None


class _Unpacker(pickle.Unpickler):
    def __init__(self, parcel: FlatTree) -> None:
        super().__init__(BytesIO(parcel.wrapping))
        self._tensors = parcel.tensors

    def persistent_load(self, place: int) -> torch.Tensor:
        return self._tensors[place]
