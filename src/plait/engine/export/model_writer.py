"""A whole model's folder, for stock `from_pretrained`."""

import json
from contextlib import ExitStack
from statistics import mode
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from plait.engine.export.description import ONLY_MERGED, ExportMetadata, write_files
from plait.engine.export.writer import ExportTarget, ExportWriter
from plait.kernels.fp64 import at_least_fp32
from plait.models import linear
from plait.models.adapters import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Adapters
from plait.models.classifier import SCORE_WEIGHT, classifier_names
from plait.models.low_rank import LORA_WEIGHTS
from plait.models.token_rows import TOKEN_ROWS
from plait.names import parent

_FILE_BYTES = 2 * 2**30


class ModelWriter(ExportWriter):
    """`model` is the stock one on the meta device, which knows the keys that its weight files use."""

    marker = "config.json"
    outdated = ("model.safetensors*", "model-*-of-*.safetensors", ADAPTER_CONFIG, ADAPTER_WEIGHTS)

    def __init__(
        self, description: ExportMetadata, target: ExportTarget, stack: ExitStack, model: Any, merged: Adapters | None
    ) -> None:
        super().__init__(description, target, stack, model)
        self._model, self._merged, self._dtypes = model, merged, description.dtypes
        self._files = [self._weights_file("0")]
        self._unwanted: set[str] = set()
        if self._labels:
            self._unwanted = self._dtypes.keys() - classifier_names(model, self._labels)
            self._dtypes = self._dtypes | {SCORE_WEIGHT: mode(self._dtypes.values())}

    def wants(self, name: str) -> bool:
        return name not in self._unwanted

    def _add_own(self, tensors: dict[str, torch.Tensor]) -> None:
        stock: dict[str, torch.Tensor] = {}
        repeats = {} if self._merged else self._description.repeats
        for name in filter(self._dtypes.__contains__, tensors):
            cast = self._cast(name, self._with_adapter(name, tensors), self._dtypes[name])
            stock |= dict.fromkeys([name, *repeats.get(name, ())], cast)
        if stock and self._files[-1].bytes >= _FILE_BYTES:
            self._files[-1].finish()
            self._files.append(self._weights_file(str(len(self._files))))
        stored = revert_weight_conversion(self._model, stock) if isinstance(self._model, PreTrainedModel) else stock
        for key, tensor in sorted(stored.items()):
            self._files[-1].add(key, tensor)

    def _with_adapter(self, name: str, tensors: dict[str, torch.Tensor]) -> torch.Tensor:
        layer = parent(name)
        if self._merged is None or name != f"{layer}.weight":
            return tensors[name]
        if tokens := self._merged.rows.get(layer):
            rows = tensors[f"{layer}.{TOKEN_ROWS}"]
            return tensors[name].to(rows.dtype).index_copy(0, torch.tensor(tokens), rows)
        if layer not in self._merged.layers:
            return tensors[name]
        down, up = (tensors[f"{layer}.{own}"] for own in LORA_WEIGHTS)
        change = (up @ down).to(at_least_fp32(tensors[name].dtype)) * self._merged.scale(layer)
        return tensors[name] + (change.T if linear.output_dim(self._model.get_submodule(layer)) else change)

    def _finish_own(self) -> None:
        self._files[-1].finish()
        count = len(self._files)
        names = [f"model-{number + 1:05}-of-{count:05}.safetensors" for number in range(count)]
        for file, name in zip(self._files, names, strict=True):
            file.path.rename(self._staging / (name if count > 1 else "model.safetensors"))
        if count > 1:
            weight_map = {key: name for name, file in zip(names, self._files, strict=True) for key in file.blanks}
            index = {"metadata": {"total_size": sum(file.bytes for file in self._files)}, "weight_map": weight_map}
            (self._staging / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
        self._write_configs()

    def _write_configs(self) -> None:
        def retyped(settings: dict[str, Any]) -> dict[str, Any]:
            return settings | ({"dtype": str(self._dtype).removeprefix("torch.")} if settings.get("dtype") else {})

        files = self._description.files
        write_files(self._staging, {name: files[name] for name in files.keys() - {ADAPTER_CONFIG, ONLY_MERGED}})
        if self._dtype and (config := self._staging / "config.json").exists():
            config.write_text(json.dumps(json.loads(config.read_bytes(), object_hook=retyped), indent=2) + "\n")
