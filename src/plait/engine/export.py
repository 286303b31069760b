"""Writing a folder that stock `from_pretrained` loads, one block at a time."""

import copy
import json
import logging
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import nn
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save

from plait.distributed.collectives import from_first
from plait.distributed.mesh import Mesh
from plait.engine.build import Built
from plait.engine.tensors import gather
from plait.errors import PlaitError, Refusal, first_line
from plait.models.config import open_tokenizer
from plait.models.source import Source
from plait.models.tree import find_blocks, tensor_at, tensors_with_names
from plait.names import enclosing
from plait.plan.table import Entry

log = logging.getLogger("plait")

EXTRAS_FILE = "extras.safetensors"
"""Extra heads, and tensors that a plan's replacements added."""

_FILE_BYTES = 2 * 2**30


def export(built: Built, source: Source, mesh: Mesh, folder: Path, dtype: torch.dtype | None) -> None:
    """Rank 0 writes beside the folder's files and moves its own in at the end, so a failure loses nothing."""
    with ExitStack() as stack:
        writers: list[_Writer] = []
        writer = _LayersWriter if isinstance(source.stock, nn.Sequential) else _Writer
        from_first("export", lambda: writers.append(writer(source, folder, dtype, stack)))
        blocks = find_blocks(source.stock)
        # A conversion may need several tensors at once, but never from two blocks.
        by_block: dict[str | None, list[Entry]] = {}
        for entry in built.table.values():
            if entry.saved:
                block = enclosing(entry.name, blocks)
                by_block.setdefault(block, []).append(entry)
        for entries in by_block.values():
            gathered = {entry.name: whole.cpu() for entry, whole in gather(built.root, entries, mesh) if writers}
            from_first("export", lambda: writers[0].add(gathered))  # noqa: B023
        from_first("export", lambda: writers[0].finish())


class _Writer:
    def __init__(self, source: Source, folder: Path, dtype: torch.dtype | None, stack: ExitStack) -> None:
        _refuse_foreign(folder)
        folder.mkdir(parents=True, exist_ok=True)
        self._source, self._folder, self._dtype = source, folder, dtype
        self._staging = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=".export-", dir=folder)))
        self._stock_names = set(source.stock.state_dict())
        self._pending: dict[str, torch.Tensor] = {}
        self._extras: dict[str, torch.Tensor] = {}
        self._files: list[list[str]] = []
        self._bytes = 0

    def add(self, tensors: dict[str, torch.Tensor]) -> None:
        stock = {name: self._cast(name, tensor) for name, tensor in tensors.items() if name in self._stock_names}
        self._extras |= {name: tensor for name, tensor in tensors.items() if name not in self._stock_names}
        if sum(tensor.nbytes for tensor in self._pending.values()) >= _FILE_BYTES:
            self._flush()
        for key, tensor in self._as_stored(stock).items():
            # Converted tensors may be views of one another, which safetensors refuses.
            is_own = key in stock and stock[key] is tensor
            self._pending[key] = tensor if is_own else tensor.clone(memory_format=torch.contiguous_format)

    def finish(self) -> None:
        self._flush()
        count = len(self._files)
        names = [f"model-{number + 1:05}-of-{count:05}.safetensors" for number in range(count)]
        for number, name in enumerate(names):
            (self._staging / str(number)).rename(self._staging / (name if count > 1 else "model.safetensors"))
        if count > 1:
            weight_map = {key: name for name, keys in zip(names, self._files, strict=True) for key in keys}
            index = {"metadata": {"total_size": self._bytes}, "weight_map": weight_map}
            (self._staging / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
        if self._extras:
            save_file(self._extras, self._staging / EXTRAS_FILE, metadata={"format": "pt"})
        self._write_description()
        self._write_tokenizer()
        (ordinary := self._staging / "ordinary").touch()
        for file in self._staging.glob("*.safetensors"):
            shutil.copymode(ordinary, file)  # safetensors lets only the owner read them
        ordinary.unlink()
        written = {file.name for file in self._staging.iterdir()}
        for name in written:
            (self._staging / name).replace(self._folder / name)
        for pattern in ("model.safetensors*", "model-*-of-*.safetensors", EXTRAS_FILE):
            for file in self._folder.glob(pattern):
                if file.name not in written:
                    file.unlink()  # an earlier export's, which transformers might load instead

    def _as_stored(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return revert_weight_conversion(self._source.stock, tensors)

    def _flush(self) -> None:
        save_file(self._pending, self._staging / str(len(self._files)), metadata={"format": "pt"})
        self._files.append(list(self._pending))
        self._bytes += sum(tensor.nbytes for tensor in self._pending.values())
        self._pending = {}

    def _cast(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point():
            return tensor
        cast = tensor.to(self._dtype or self._source.stored_dtypes.get(name, self._source.main_dtype))
        if tensor.isnan().any():
            raise PlaitError(f"{name} holds NaN, so nothing was exported. Check the optimizer's settings.")
        if cast.isinf().sum() > tensor.isinf().sum():
            log.warning("%s is too large for %s, and is stored as %s.", name, cast.dtype, tensor.dtype)
            return tensor
        return cast

    def _write_description(self) -> None:
        model: Any = self._source.stock
        config = copy.deepcopy(model.config)
        config.architectures = [type(model).__name__]
        ties = model.get_expanded_tied_weights_keys(all_submodels=True).items()
        is_untied = any(tensor_at(model, one) is not tensor_at(model, other) for one, other in ties)
        for part in (config, config.get_text_config(decoder=True)):
            part.dtype = self._dtype or self._source.main_dtype
            if is_untied:
                part.tie_word_embeddings = False
        if model.is_remote_code():
            custom_object_save(model, self._staging, config=config)
        config.save_pretrained(self._staging)
        # Not save_pretrained, which refuses many published configs for flags that have no effect.
        model.generation_config.to_json_file(self._staging / "generation_config.json")

    def _write_tokenizer(self) -> None:
        """One that is already in the folder may be the user's own, so it stays."""
        origin = self._source.origin
        try:
            tokenizer = origin.tokenizer() if origin else None
            present = open_tokenizer(str(self._folder), None, bool(origin and origin.trust_remote_code))
        except Refusal as error:
            log.warning("No tokenizer is exported. %s", first_line(error))
            return
        if tokenizer is not None and present is None:
            tokenizer.save_pretrained(self._staging)
        elif tokenizer is not None and present is not None and present.get_vocab() != tokenizer.get_vocab():
            log.warning(
                "%s keeps the tokenizer that it had, which isn't the one of %s.", self._folder, tokenizer.name_or_path
            )


class _LayersWriter(_Writer):
    """An `nn.Sequential` has only its `state_dict()`, in which a tied tensor stands under each of its names."""

    def _as_stored(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        tied = tensors_with_names(self._source.stock).values()
        return {name: tensors[names[0]] for names in tied if names[0] in tensors for name in names}

    def _write_description(self) -> None:
        pass


def _refuse_foreign(folder: Path) -> None:
    config = folder / "config.json"
    if folder.is_file() or (config.exists() and b'"model_type"' not in config.read_bytes()):
        raise Refusal(f"{folder} holds something other than a model. Export to a new or empty folder.")
