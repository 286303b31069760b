"""Putting whole tensors into a stock folder, one block at a time."""

import json
import logging
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from plait.engine.export.description import Description, write_files
from plait.engine.export.tensor_file import TensorFile
from plait.errors import PlaitError, Refusal
from plait.models.config import has_tokenizer, open_tokenizer
from plait.models.tree import find_blocks
from plait.names import enclosing

log = logging.getLogger("plait")

EXTRAS_FILE = "extras.safetensors"
"""Extra heads, and tensors that a plan's replacements added."""

_STAGING = ".export-"
_FILE_BYTES = 2 * 2**30


def in_groups(names: Iterable[str], model: Any | None) -> list[list[str]]:
    """A conversion may need several tensors at once, but never from two blocks."""
    blocks = find_blocks(model) if model is not None else []
    groups: dict[str | None, list[str]] = {}
    for name in names:
        groups.setdefault(enclosing(name, blocks) if blocks else name, []).append(name)
    return list(groups.values())


def remove_leftovers(folder: Path) -> None:
    """Those of exports that were killed."""
    for staging in folder.glob(f"{_STAGING}*"):
        shutil.rmtree(staging)


class Writer:
    """Writes beside the folder's files and moves its own in at the end, so a failure loses nothing.

    `model` is the stock one on the meta device, which knows the keys that its weight files use.
    """

    def __init__(
        self, description: Description, model: Any | None, folder: Path, dtype: torch.dtype | None, stack: ExitStack
    ) -> None:
        _refuse_foreign(folder)
        folder.mkdir(parents=True, exist_ok=True)
        self._description, self._model, self._folder, self._dtype = description, model, folder, dtype
        self._staging = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=_STAGING, dir=folder)))
        self._files = [TensorFile(self._staging / "0")]
        self._extras = TensorFile(self._staging / EXTRAS_FILE)

    def add(self, tensors: dict[str, torch.Tensor]) -> None:
        stock: dict[str, torch.Tensor] = {}
        for name, tensor in tensors.items():
            if name in self._description.dtypes:
                stock |= dict.fromkeys([name, *self._description.repeats.get(name, ())], self._cast(name, tensor))
            else:
                self._extras.add(name, tensor)
        if stock and self._files[-1].bytes >= _FILE_BYTES:
            self._files[-1].finish()
            self._files.append(TensorFile(self._staging / str(len(self._files))))
        stored = revert_weight_conversion(self._model, stock) if isinstance(self._model, PreTrainedModel) else stock
        for key, tensor in sorted(stored.items()):
            self._files[-1].add(key, tensor)

    def finish(self) -> None:
        self._finish_weights()
        self._write_configs()
        self._write_tokenizer()
        written = {file.relative_to(self._staging) for file in self._staging.rglob("*") if file.is_file()}
        for name in sorted(written, key=lambda name: name.name == "config.json"):  # it marks a folder as a model
            (self._folder / name).parent.mkdir(exist_ok=True)
            (self._staging / name).replace(self._folder / name)
        for pattern in ("model.safetensors*", "model-*-of-*.safetensors", EXTRAS_FILE):
            for file in self._folder.glob(pattern):
                if Path(file.name) not in written:
                    file.unlink()  # an earlier export's, which transformers might load instead

    def _finish_weights(self) -> None:
        self._files[-1].finish()
        count = len(self._files)
        names = [f"model-{number + 1:05}-of-{count:05}.safetensors" for number in range(count)]
        for file, name in zip(self._files, names, strict=True):
            file.path.rename(self._staging / (name if count > 1 else "model.safetensors"))
        if count > 1:
            weight_map = {key: name for name, file in zip(names, self._files, strict=True) for key in file.blanks}
            index = {"metadata": {"total_size": sum(file.bytes for file in self._files)}, "weight_map": weight_map}
            (self._staging / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
        if self._extras.blanks:
            self._extras.finish()

    def _cast(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point():
            return tensor
        cast = tensor.to(self._dtype or self._description.dtypes[name])
        if tensor.isnan().any():
            raise PlaitError(f"{name} holds NaN, so nothing was exported. Check the optimizer's settings.")
        if cast.isinf().count_nonzero() > tensor.isinf().count_nonzero():
            log.warning("%s is too large for %s, and is stored as %s.", name, cast.dtype, tensor.dtype)
            return tensor
        return cast

    def _write_configs(self) -> None:
        def retyped(settings: dict[str, Any]) -> dict[str, Any]:
            return settings | ({"dtype": str(self._dtype).removeprefix("torch.")} if settings.get("dtype") else {})

        write_files(self._staging, self._description.files)
        if self._dtype and (config := self._staging / "config.json").exists():
            config.write_text(json.dumps(json.loads(config.read_bytes(), object_hook=retyped), indent=2) + "\n")

    def _write_tokenizer(self) -> None:
        """One that is already in the folder may be the user's own, so it stays."""
        files = self._description.tokenizer_files
        if not has_tokenizer(str(self._folder), None):
            write_files(self._staging, files)
        elif files:
            with tempfile.TemporaryDirectory(prefix="plait-") as own, suppress(Refusal):
                write_files(Path(own), self._description.files | files)
                ours, present = (open_tokenizer(str(folder), None, False) for folder in (own, self._folder))
                if ours is not None and present is not None and ours.get_vocab() != present.get_vocab():
                    log.warning("%s keeps the tokenizer that it had, which isn't the model's.", self._folder)


def _refuse_foreign(folder: Path) -> None:
    config = folder / "config.json"
    if folder.is_file() or (config.exists() and b'"model_type"' not in config.read_bytes()):
        raise Refusal(f"{folder} holds something other than a model. Export to a new or empty folder.")
