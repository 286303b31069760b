"""A safetensors file, written one tensor at a time. The library's own writer needs them all in memory at once."""

import json
import shutil
from functools import cache
from pathlib import Path

import safetensors.torch
import torch


class TensorFile:
    """The header comes first and lists every tensor, so until `finish` their bytes wait in files beside it."""

    def __init__(self, path: Path, notes: dict[str, str] | None = None) -> None:
        self.path, self._notes = path, notes or {}
        self.blanks: dict[str, torch.Tensor] = {}

    @property
    def bytes(self) -> int:
        return sum(blank.nbytes for blank in self.blanks.values())

    def add(self, key: str, tensor: torch.Tensor) -> None:
        self.blanks[key] = tensor.to("meta")
        with self._waiting(tensor.itemsize).open("ab") as file:
            file.write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)

    def finish(self) -> None:
        header: dict[str, object] = {"__metadata__": {"format": "pt"} | self._notes}
        start = 0
        # Wide dtypes go first, so that every tensor is aligned.
        for key, blank in sorted(self.blanks.items(), key=lambda item: -item[1].itemsize):
            span = [start, start := start + blank.nbytes]
            header[key] = {"dtype": _name_of(blank.dtype), "shape": list(blank.shape), "data_offsets": span}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with self.path.open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for width in sorted({blank.itemsize for blank in self.blanks.values()}, reverse=True):
                with self._waiting(width).open("rb") as waiting:
                    shutil.copyfileobj(waiting, file, 2**22)
                self._waiting(width).unlink()

    def _waiting(self, width: int) -> Path:
        return self.path.with_name(f"{self.path.name}.{width}")


@cache
def _name_of(dtype: torch.dtype) -> str:
    ((_, described),) = safetensors.deserialize(safetensors.torch.save({"one": torch.zeros(1, dtype=dtype)}))
    return described["dtype"]
