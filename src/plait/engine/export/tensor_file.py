"""Writing a safetensors file that is larger than memory."""

import json
import shutil
from functools import cache
from pathlib import Path

import safetensors.torch
import torch


class TensorFile:
    """A safetensors file, written one tensor at a time. The library's own writer needs them all in memory at once.

    The header comes first and lists every tensor, so until `finish` their bytes wait in files beside it.
    """

    def __init__(self, path: Path, header_metadata: dict[str, str] | None = None) -> None:
        self.path, self._header_metadata = path, header_metadata or {}
        self.meta_tensors: dict[str, torch.Tensor] = {}
        self.bytes = 0

    def add(self, key: str, tensor: torch.Tensor) -> None:
        self.meta_tensors[key] = tensor.to("meta")
        self.bytes += tensor.nbytes
        with self._waiting(tensor.itemsize).open("ab") as file:
            file.write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)

    def finish(self) -> None:
        header: dict[str, object] = {"__metadata__": {"format": "pt"} | self._header_metadata}
        start = 0
        # Wide dtypes go first, so that every tensor is aligned.
        for key, meta in sorted(self.meta_tensors.items(), key=lambda item: -item[1].itemsize):
            span = [start, start := start + meta.nbytes]
            header[key] = {"dtype": _name_of(meta.dtype), "shape": list(meta.shape), "data_offsets": span}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with self.path.open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for width in sorted({meta.itemsize for meta in self.meta_tensors.values()}, reverse=True):
                with self._waiting(width).open("rb") as waiting:
                    shutil.copyfileobj(waiting, file, 2**22)
                self._waiting(width).unlink()

    def _waiting(self, width: int) -> Path:
        return self.path.with_name(f"{self.path.name}.{width}")


@cache
def _name_of(dtype: torch.dtype) -> str:
    ((_, described),) = safetensors.deserialize(safetensors.torch.save({"one": torch.zeros(1, dtype=dtype)}))
    return described["dtype"]
