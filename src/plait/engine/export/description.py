"""All that a stock folder has besides the values of its tensors. It is plain data, so a checkpoint can carry it."""

import copy
import logging
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.dynamic_module_utils import custom_object_save

from plait.errors import Refusal, first_line
from plait.models.source import Source
from plait.models.tree import tensor_at, tensors_with_names

log = logging.getLogger("plait")

Files = dict[str, bytes]


@dataclass(frozen=True)
class Description:
    dtypes: dict[str, torch.dtype]
    """Those in which the stock model's tensors came."""
    repeats: dict[str, list[str]]
    """An `nn.Sequential` has only its `state_dict()`, in which a tied tensor stands under these names too."""
    files: Files
    tokenizer_files: Files

    @classmethod
    def of(cls, source: Source) -> "Description":
        model = source.stock
        dtypes = {name: source.stored_dtypes.get(name, source.main_dtype) for name in model.state_dict()}
        if isinstance(model, nn.Sequential):
            return cls(dtypes, {first: others for first, *others in tensors_with_names(model).values()}, {}, {})
        files = _written_by(lambda folder: _save_configs(model, source.main_dtype, folder))
        return cls(dtypes, {}, files, _written_by(lambda folder: _save_tokenizer(source, folder)))


def read_files(folder: Path) -> Files:
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def write_files(folder: Path, files: Files) -> None:
    for name, contents in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(contents)


def _written_by(save: Callable[[Path], None]) -> Files:
    with tempfile.TemporaryDirectory(prefix="plait-") as folder:
        save(Path(folder))
        return read_files(Path(folder))


def _save_configs(model: Any, dtype: torch.dtype, folder: Path) -> None:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    ties = model.get_expanded_tied_weights_keys(all_submodels=True).items()
    is_untied = any(tensor_at(model, one) is not tensor_at(model, other) for one, other in ties)
    for part in (config, config.get_text_config(decoder=True)):
        part.dtype = dtype
        if is_untied:
            part.tie_word_embeddings = False
    if model.is_remote_code():
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    # Not save_pretrained, which refuses many published configs for flags that have no effect.
    model.generation_config.to_json_file(folder / "generation_config.json")


def _save_tokenizer(source: Source, folder: Path) -> None:
    try:
        if source.origin and (tokenizer := source.origin.tokenizer()) is not None:
            tokenizer.save_pretrained(folder)
    except Refusal as error:
        log.warning("No tokenizer is stored with the model. %s", first_line(error))
