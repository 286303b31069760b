"""Reading a model's weight files, and mapping their keys to its `state_dict()` through transformers' conversions."""

import copy
import hashlib
import json
import pickle
import re
import zipfile
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from plait import compat
from plait.errors import Refusal, first_line
from plait.models.hub import fetch
from plait.models.structure import named_tensors

_NAMES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_DIGEST_SAMPLES, _DIGEST_SAMPLE_BYTES = 1024, 4096


@dataclass(frozen=True)
class StoredTensor:
    """One tensor on disk."""

    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    def read(self, index: Any = ...) -> torch.Tensor:
        # The file is mapped anew for each read, so that pages already copied don't stay resident.
        if self.file.suffix == ".bin":
            return _unpickle(self.file)[self.key][index].clone()
        with safe_open(self.file, framework="pt") as tensors:
            return tensors.get_slice(self.key)[index]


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
            return [StoredTensor(file, key, tuple(value.shape), value.dtype) for key, value in _unpickle(file).items()]
        with safe_open(file, framework="pt") as tensors:
            views = {key: tensors.get_tensor(key) for key in tensors.keys()}  # noqa: SIM118
            return [StoredTensor(file, key, tuple(view.shape), view.dtype) for key, view in views.items()]
    except (SafetensorError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise _damaged(file, error) from error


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


@dataclass
class _WeightConversion:
    """Stored tensors that are merged, split or reordered on their way into the model."""

    converter: Any
    first_name: str
    sources: list[tuple[str, StoredTensor]] = field(default_factory=list)

    def run(self, model: Any, meta: bool = False) -> dict[str, torch.Tensor]:
        converter = copy.deepcopy(self.converter)
        for pattern, stored in self.sources:
            make_meta = partial(torch.empty, stored.shape, dtype=stored.dtype, device="meta")
            converter.add_tensor(self.first_name, stored.key, pattern, make_meta if meta else stored.read)
        results = converter.convert(self.first_name, model=model, config=model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}


class PretrainedWeights:
    """Reads slices of stored weights. Only a tensor that needs converting is read whole."""

    def __init__(self, model: Any, files: list[Path]) -> None:
        self._model = model
        self._sources: dict[str, StoredTensor | _WeightConversion] = {}
        self.meta_tensors: dict[str, torch.Tensor] = {}
        """The shape and dtype of each tensor that the files have."""
        self.unused: dict[str, StoredTensor] = {}
        """The stored tensors that the model has no place for, by their keys."""
        self._match([stored for file in files for stored in list_tensors(file)])

    def read(self, name: str, indices: list[tuple[slice, ...]]) -> list[torch.Tensor]:
        source = self._sources[name]
        if isinstance(source, StoredTensor):
            return [source.read(index or ...) for index in indices]
        full = source.run(self._model)[name]
        return [full[index] for index in indices]

    def _match(self, tensors: list[StoredTensor]) -> None:
        model = self._model
        wanted, known = model.state_dict(), dict(named_tensors(model))
        transforms = get_model_conversion_mapping(model)
        renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        ignored = re.compile("|".join(compat.keys_ignored_on_load(model)))
        conversions: dict[str, _WeightConversion] = {}
        for stored in sorted(tensors, key=lambda stored: dot_natural_key(stored.key)):
            name, pattern = rename_source_key(stored.key, renamings, converters, model.base_model_prefix, wanted)
            if name not in wanted and stored.key in wanted:
                name, pattern = stored.key, None
            if name not in wanted:
                if name not in known and not ignored.search(name):
                    self.unused[stored.key] = stored
            elif pattern is None:
                self._sources[name] = stored
                self.meta_tensors[name] = torch.empty(stored.shape, dtype=stored.dtype, device="meta")
            else:
                conversion = conversions.setdefault(name, _WeightConversion(by_pattern[pattern], name))
                conversion.sources.append((pattern, stored))
        for conversion in conversions.values():
            try:
                blanks = conversion.run(model, meta=True)
            except (RuntimeError, ValueError, KeyError, IndexError) as error:
                raise Refusal(
                    f"{conversion.first_name} can't be put together from its parts in the weights files "
                    f"({first_line(error)}). Fetch or copy them again."
                ) from error
            self.meta_tensors.update(blanks)
            self._sources.update(dict.fromkeys(blanks, conversion))
        compat.remember_conversions(model, [transform for transform in transforms if transform.was_used()])
