"""The tensors that no rank holds as they came, such as a vision tower or an MTP layer. Saving copies them."""

import json
from collections.abc import Collection, Iterable
from functools import cached_property
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors import safe_open

from plait.distributed.sync import run_on_rank0
from plait.engine.checkpoint.folder import UNTRAINED
from plait.engine.export.tensor_file import TensorFile
from plait.models.files import StoredTensor, list_tensors
from plait.models.source import WeightLoader
from plait.models.weights import KeyMapping, PretrainedWeights


class UntrainedTensors:
    """They go by the keys that they are stored under. Only rank 0 reads their values."""

    def __init__(self, source: WeightLoader, seed: int, are_left_in_base: bool) -> None:
        """With `are_left_in_base`, a checkpoint only names those that the weights files have, as it does under LoRA."""
        self.source, self._seed, self._are_left_in_base = source, seed, are_left_in_base
        self._in_files = source.unread if dist.get_rank() == 0 else []
        self._digest = source.origin.digest() if source.origin and self._in_files else None

    @cached_property
    def tensors(self) -> list[StoredTensor]:
        values = self.source.dropped_values(self._seed)
        return [
            *self._in_files,
            *_in_memory(KeyMapping(self.source.whole_model, ()).to_stored(values) if values else {}),
        ]

    def state_dict(self) -> dict[str, torch.Tensor]:
        """Return those that are tensors of the model, under their names, on every rank."""
        if (whole := self.source.whole_model) is self.source.hf_model:
            return {}
        state: dict[str, torch.Tensor] = {}

        def read() -> dict[str, tuple[torch.Size, torch.dtype]]:
            weights = PretrainedWeights(whole, self.tensors)
            state.update({name: weights.read(name, [()])[0].clone() for name in weights.meta_tensors})
            return {name: (tensor.shape, tensor.dtype) for name, tensor in state.items()}

        for name, (shape, dtype) in run_on_rank0("full_state_dict", read).items():
            state[name] = state[name].contiguous() if name in state else torch.empty(shape, dtype=dtype)
            dist.broadcast(state[name].view(-1).view(torch.uint8), src=0)
        return state

    def save(self, checkpoint: Path) -> list[Path]:
        if not self.tensors:
            return []
        in_base = dict.fromkeys(stored.key for stored in self._in_files if self._are_left_in_base)
        file = TensorFile(checkpoint / UNTRAINED, {"in_base": json.dumps(list(in_base)), "source": self._digest or ""})
        for stored in self.tensors:
            if stored.key not in in_base:
                file.add(stored.key, stored.read())
        file.finish()
        return [file.path]

    def load(self, checkpoint: Path, towers: Iterable[tuple[str, torch.Tensor]]) -> None:
        """Take those of a checkpoint that began from other weights. They are copied, since it may soon be pruned.

        `towers` yields, by name, those that the checkpoint's own engine held, and so may have trained.
        """
        source = self.source
        if (file := checkpoint / UNTRAINED).exists() and (digest := _header(file)["source"]) != self._digest:
            held = source.hf_model.state_dict().keys() - source.rounded
            tensors = self._without(read_untrained(checkpoint, source.unread), held)
            self.tensors = _in_memory({stored.key: stored.read().clone() for stored in tensors})
            self._in_files, self._digest = [], digest or None
        if source.whole_model is source.hf_model:
            return
        own = PretrainedWeights(source.whole_model, self.tensors)
        plain = {name for key, name in own.mapping.names.items() if key not in own.mapping.converters}
        changed = {
            name: values
            for name, values in towers
            if name not in plain or not torch.equal(own.read(name, [()])[0].to(values.dtype), values)
        }
        if changed:
            new = _in_memory(KeyMapping(source.whole_model, source.stored_keys).to_stored(changed))
            self.tensors = self._without(self.tensors, changed.keys()) + new
            self._in_files, self._digest = self._without(self._in_files, changed.keys()), None

    def _without(self, tensors: list[StoredTensor], names: Collection[str]) -> list[StoredTensor]:
        if not tensors:
            return []
        by_key = KeyMapping(self.source.whole_model, (stored.key for stored in tensors)).names
        return [stored for stored in tensors if by_key[stored.key] not in names]


def read_untrained(checkpoint: Path, base: list[StoredTensor]) -> list[StoredTensor]:
    if not (file := checkpoint / UNTRAINED).exists():
        return []
    in_base = set(json.loads(_header(file)["in_base"]))
    return [*list_tensors(file), *(stored for stored in base if stored.key in in_base)]


def _header(file: Path) -> dict[str, str]:
    with safe_open(file, "pt") as opened:
        return opened.metadata()


def _in_memory(values: dict[str, torch.Tensor]) -> list[StoredTensor]:
    return [StoredTensor(key, tuple(value.shape), value.dtype, value.__getitem__) for key, value in values.items()]
