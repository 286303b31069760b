"""Writes what has changed in the weights as patch files, in the format of vLLM's `sparse_disk` transfer.

A patch has flat indices into tensors of the server's checkpoint, and their new values.
"""

import json
import tempfile
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import torch
from safetensors.torch import save

_SLICE = 2**22
"""How many values are compared at once."""
_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def patch_path(folder: Path, version: int) -> Path:
    return folder / f"patch-{version:012d}.safetensors"


def encode(patches: dict[str, tuple[torch.Size, list[torch.Tensor], list[torch.Tensor]]]) -> bytes:
    """Returns the file for each key's shape, slices of indices and slices of values. Like dtypes share a group."""
    groups: dict[tuple[torch.dtype, torch.dtype], int] = {}
    entries, parts = [], defaultdict[str, list[torch.Tensor]](list)
    for key, (shape, indices, values) in patches.items():
        group = groups.setdefault((indices[0].dtype, values[0].dtype), len(groups))
        entries.append({"name": key, "shape": list(shape), "group": group, "count": sum(map(len, indices))})
        parts[f"{group}.indices"] += indices
        parts[f"{group}.values"] += values
    tensors = {name: torch.cat(own) for name, own in parts.items()}
    return save(tensors, {"format": "sparse_disk/1", "patches": json.dumps(entries)})


class _Files:
    """Collects values, and writes them out before they would exceed a file's bytes."""

    def __init__(self, prefix: Path, most_bytes: int) -> None:
        self._prefix, self._most_bytes = prefix, most_bytes
        self._patches: dict[str, tuple[torch.Size, list[torch.Tensor], list[torch.Tensor]]] = {}
        self._bytes = 0
        self._written: list[Path] = []

    def add(self, key: str, shape: torch.Size, indices: torch.Tensor, values: torch.Tensor) -> None:
        indices = indices.to(torch.int32 if shape.numel() <= 2**31 else torch.int64)
        each = indices.itemsize + values.itemsize
        while len(indices):
            if self._bytes + each > self._most_bytes:
                self._flush()
            count = min(len(indices), max(1, (self._most_bytes - self._bytes) // each))
            _, own_indices, own_values = self._patches.setdefault(key, (shape, [], []))
            own_indices.append(indices[:count])
            own_values.append(values[:count])
            indices, values, self._bytes = indices[count:], values[count:], self._bytes + count * each

    def take(self) -> list[Path]:
        self._flush()
        written, self._written = self._written, []
        return written

    def _flush(self) -> None:
        if self._patches:
            self._written.append(Path(f"{self._prefix}-{len(self._written)}"))
            self._written[-1].write_bytes(encode(self._patches))
        self._patches, self._bytes = {}, 0


class PatchWriter:
    """Writes the values that differ from those sent before, which it keeps in a temporary file and not in memory.

    A small update hides in the server's rounding, so nothing would show that a part of it is lost. So it also writes
    markers, which the server applies first: they put a NaN into each row that changes, and the patches overwrite it.
    """

    def __init__(self, folder: Path, most_bytes: int) -> None:
        self._markers, self._patches = _Files(folder / "markers", most_bytes), _Files(folder / "values", most_bytes)
        self._sent = tempfile.TemporaryFile(prefix="plait-")  # noqa: SIM115
        self._offsets: dict[str, int] = {}
        self._changed: list[str] = []

    def add(self, key: str, tensor: torch.Tensor, may_change: bool = True) -> None:
        """A tensor that is new is written whole. One that may not change isn't kept."""
        flat, is_known = tensor.detach().contiguous().view(-1), key in self._offsets
        width = max(1, tensor.shape[-1] if tensor.ndim else 1)
        if may_change and not is_known:
            self._offsets[key] = self._sent.seek(0, 2)
        step, has_changed = max(1, _SLICE // width) * width, False
        for start in range(0, len(flat), step):
            values = flat[start : start + step]
            bits, place = values.view(_BITS[flat.itemsize]), self._offsets.get(key, 0) + start * flat.itemsize
            found = (bits != self._read(place, bits)).nonzero().view(-1) if is_known else torch.arange(len(bits))
            if not len(found):
                continue
            has_changed = True
            if may_change:
                self._sent.seek(place)
                self._sent.write(bits.numpy().data)
            last_in_rows = found[torch.unique_consecutive(found // width, return_counts=True)[1].cumsum(0) - 1]
            self._markers.add(key, tensor.shape, start + last_in_rows, flat.new_full(last_in_rows.shape, torch.nan))
            self._patches.add(key, tensor.shape, start + found, values[found])
        if has_changed:
            self._changed.append(key)

    def take(self) -> tuple[list[Path], list[Path], list[str]]:
        """Returns the files of markers, those of values, and the keys that they change."""
        changed, self._changed = self._changed, []
        return self._markers.take(), self._patches.take(), changed

    def close(self) -> None:
        with suppress(OSError):  # on a full disk it fails to flush, and closes all the same
            self._sent.close()

    def _read(self, place: int, like: torch.Tensor) -> torch.Tensor:
        before = torch.empty_like(like)
        self._sent.seek(place)
        self._sent.readinto(before.numpy().data)
        return before
