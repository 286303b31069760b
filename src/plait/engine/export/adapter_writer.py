"""An adapter's folder, for stock peft."""

from contextlib import ExitStack
from typing import Any

import torch
from transformers.utils import GENERATION_CONFIG_NAME

from plait.engine.export.description import ExportMetadata, write_files
from plait.engine.export.writer import ExportTarget, ExportWriter
from plait.models.adapters import ADAPTER_CONFIG, ADAPTER_WEIGHTS, KEY_PREFIX
from plait.names import enclosing


class AdapterWriter(ExportWriter):
    """Tensors keep the precision that they were trained in, since they are small."""

    marker = ADAPTER_CONFIG
    outdated = (GENERATION_CONFIG_NAME,)

    def __init__(self, description: ExportMetadata, target: ExportTarget, stack: ExitStack, model: Any = None) -> None:
        super().__init__(description, target, stack, model)
        self._whole = (description.adapter_config or {}).get("modules_to_save") or ()
        self._file = self._weights_file(ADAPTER_WEIGHTS)

    def wants(self, name: str) -> bool:
        return name not in self._description.dtypes or enclosing(name, self._whole) is not None

    def _add_own(self, tensors: dict[str, torch.Tensor]) -> None:
        for name, tensor in tensors.items():
            for key in (name, *self._description.repeats.get(name, ())):
                self._file.add(KEY_PREFIX + key, self._cast(name, tensor, tensor.dtype))

    def _finish_own(self) -> None:
        self._file.finish()
        files = self._description.files  # peft doesn't read the stop tokens, but the model card's code does
        write_files(self._staging, {name: files[name] for name in files.keys() & {self.marker, GENERATION_CONFIG_NAME}})
