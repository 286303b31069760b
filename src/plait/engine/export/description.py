"""All that a stock folder has besides the values of its tensors. It is plain data, so a checkpoint can carry it."""

import copy
import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.dynamic_module_utils import custom_object_save

from plait.models.adapters import ADAPTER_CONFIG, Adapters
from plait.models.classifier import SCORE, classifier_config, is_classifier
from plait.models.padding import set_pad_token
from plait.models.source import WeightLoader
from plait.models.tree import get_tensor, tensors_with_names

Files = dict[str, bytes]

ONLY_MERGED = "only_merged.txt"
"""Among the files if no adapter can carry the model, with the reason."""


@dataclass(frozen=True)
class ExportMetadata:
    dtypes: dict[str, torch.dtype]
    """Those in which the stock model's tensors came."""
    repeats: dict[str, list[str]]
    """A tied tensor's other names, for what has no config to tie it by: an `nn.Sequential`, or an adapter."""
    files: Files
    tokenizer_files: Files
    is_tokenizer_given: bool = field(default=False, kw_only=True)
    """Or else it is the model's own."""

    @classmethod
    def of(cls, source: WeightLoader, beyond_an_adapter: str | None) -> "ExportMetadata":
        model = source.stock
        dtypes = {name: source.stored_dtypes.get(name, source.main_dtype) for name in model.state_dict()}
        repeats = {first: others for first, *others in tensors_with_names(model).values()}
        if isinstance(model, nn.Sequential):
            return cls(dtypes, repeats, {}, {})
        tokenizer = source.own_tokenizer if source.tokenizer is None else source.tokenizer
        files = _written_by(lambda folder: _save_configs(source, tokenizer, folder))
        tokenizer_files = _written_by(tokenizer.save_pretrained) if tokenizer is not None else {}
        files |= {ONLY_MERGED: beyond_an_adapter.encode()} if beyond_an_adapter else {}
        is_given = source.tokenizer is not None
        return cls(dtypes, repeats if source.adapters else {}, files, tokenizer_files, is_tokenizer_given=is_given)

    def is_adapter(self, merge: bool) -> bool:
        """Whether an export is one."""
        return ADAPTER_CONFIG in self.files and not (merge or ONLY_MERGED in self.files)

    @property
    def labels(self) -> int | None:
        """How many the model has, if it is to be a classifier."""
        config = json.loads(self.files.get("config.json", "{}"))
        return len(config.get("id2label", range(2))) if is_classifier(config.get("architectures") or ()) else None

    @property
    def pad_token_id(self) -> int | None:
        config = json.loads(self.files.get("config.json", "{}"))
        pad: int | None = config.get("text_config", config).get("pad_token_id")
        return pad

    @property
    def adapter_config(self) -> dict[str, Any] | None:
        return json.loads(self.files[ADAPTER_CONFIG]) if ADAPTER_CONFIG in self.files else None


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


def _save_configs(source: WeightLoader, tokenizer: Any | None, folder: Path) -> None:
    model, dtype = source.stock, source.main_dtype
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    if source.labels:
        config = classifier_config(model, source.labels)
        if tokenizer is not None:
            set_pad_token(config, tokenizer)
    if source.adapters:
        _save_adapter_config(source.adapters, source, folder)
    ties = model.get_expanded_tied_weights_keys(all_submodels=True).items()
    is_untied = any(get_tensor(model, one) is not get_tensor(model, other) for one, other in ties)
    for part in (config, config.get_text_config(decoder=True)):
        part.dtype = dtype
        if is_untied:
            part.tie_word_embeddings = False
    if model.is_remote_code():
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    if not source.labels:
        # Not save_pretrained, which refuses many published configs for flags that have no effect.
        model.generation_config.to_json_file(folder / "generation_config.json")


def _save_adapter_config(adapters: Adapters, source: WeightLoader, folder: Path) -> None:
    config, origin = copy.deepcopy(adapters.config), source.origin
    config.base_model_name_or_path = origin.name if origin else source.stock.name_or_path or None
    if origin and Path(origin.name).exists():
        config.base_model_name_or_path = str(Path(origin.name).absolute())
    config.revision, config.inference_mode = origin.revision if origin else None, True
    config.task_type = "SEQ_CLS" if source.labels else "CAUSAL_LM"
    if source.labels:
        config.modules_to_save = [*(config.modules_to_save or ()), SCORE]
    config.save_pretrained(str(folder))
