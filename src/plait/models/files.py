"""A model's weights files: finding them, listing their tensors, and reading slices of those."""

import hashlib
import json
import pickle
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from plait.errors import Refusal, first_line
from plait.models.hub import fetch

_NAMES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_DIGEST_SAMPLES, _DIGEST_SAMPLE_BYTES = 1024, 4096


@dataclass(frozen=True)
class StoredTensor:
    """A tensor under the key that its file gives it. Its values are read on request."""

    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    read_slice: Callable[[Any], torch.Tensor]

    def read(self, index: Any = ...) -> torch.Tensor:
        return self.read_slice(index)


def find_weight_files(name: str, revision: str | None) -> list[Path]:
    """List the weight files of a folder or a hub model, downloading them if need be. There may be none."""
    first = fetch(name, *_NAMES, revision=revision)
    if first is None or first.suffix != ".json":
        return [first] if first else []
    try:
        parts = sorted(set(json.loads(first.read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise _damaged(first, error) from error
    files = {part: fetch(name, part, revision=revision) for part in parts}
    if missing := [part for part, file in files.items() if file is None]:
        raise Refusal(f"model.name={name} lacks its weights file {missing[0]}. Fetch or copy it again.")
    return [file for file in files.values() if file]


def weights_digest(files: list[Path]) -> str:
    """Hash samples from all over each file, which tells one fine-tune from another without reading gigabytes."""
    digest = hashlib.sha256()
    for file in files:
        with file.open("rb") as opened:
            size = file.stat().st_size
            for start in range(0, size, max(_DIGEST_SAMPLE_BYTES, size // _DIGEST_SAMPLES)):
                opened.seek(start)
                digest.update(opened.read(_DIGEST_SAMPLE_BYTES))
    return digest.hexdigest()


def list_tensors(file: Path) -> list[StoredTensor]:
    try:
        if file.suffix == ".bin":
            views = _unpickle(file)
        else:
            with safe_open(file, framework="pt") as tensors:
                views = {key: tensors.get_tensor(key) for key in tensors.keys()}  # noqa: SIM118
    except (SafetensorError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise _damaged(file, error) from error
    return [StoredTensor(key, tuple(view.shape), view.dtype, _reader(file, key, view)) for key, view in views.items()]


def _reader(file: Path, key: str, view: torch.Tensor) -> Callable[[Any], torch.Tensor]:
    # A packed mixture has a shape for each expert's matrix. Opening the file again for each would take minutes.
    if key.endswith(".weight_shape"):
        return view.clone().__getitem__
    return partial(_read, file, key)


def _read(file: Path, key: str, index: Any) -> torch.Tensor:
    # The file is mapped anew for each read, so that pages already copied don't stay resident.
    if file.suffix == ".bin":
        return _unpickle(file)[key][index].clone()
    with safe_open(file, framework="pt") as tensors:
        return tensors.get_slice(key)[index]


def release_files() -> None:
    """Free the file that had to be read whole, if there is one."""
    _read_whole.cache_clear()


def _damaged(file: Path, error: Exception) -> Refusal:
    return Refusal(f"{file} is damaged ({first_line(error)}). Fetch or copy it again.")


def _unpickle(file: Path) -> dict[str, torch.Tensor]:
    if zipfile.is_zipfile(file):
        return torch.load(file, map_location="cpu", mmap=True, weights_only=True)
    return _read_whole(file, file.stat().st_ctime_ns)


@lru_cache(maxsize=1)
def _read_whole(file: Path, version: int) -> dict[str, torch.Tensor]:
    """What torch wrote before 1.6 can't be mapped."""
    return torch.load(file, map_location="cpu", weights_only=True)
