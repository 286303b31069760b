"""Loading a model from a hub name, a folder or a module: first its structure on the meta device, then its weights."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from statistics import mode
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from plait.config import extras
from plait.config.lora import Lora
from plait.config.quantization import QuantType
from plait.errors import Refusal, first_line
from plait.models.adapters import Adapters
from plait.models.built import check_built
from plait.models.classifier import SCORE_WEIGHT
from plait.models.config import fetch_processor, fetch_tokenizer, is_tokenizer_in_memory
from plait.models.experts import find_experts
from plait.models.files import StoredTensor, release_files
from plait.models.hub import is_commit
from plait.models.init import init_tensors
from plait.models.lora_layers import base_weight_name
from plait.models.precision import kept_in_fp32
from plait.models.pretrained import Pretrained
from plait.models.quantization.checkpoints import declared_types, pop_quantization
from plait.models.quantization.qlora import Quantization, quantizable_weights
from plait.models.ref import ModelRef
from plait.models.structure import (
    dropped_modules,
    find_layers,
    get_tensor,
    map_tensors,
    meta_copy,
    named_tensors,
    output_size,
    tensors_with_names,
    untie,
    vocabulary_size,
)
from plait.models.vision import get_vision
from plait.models.weights import keys_as_saved
from plait.models.wrappers import is_wrapper, text_model
from plait.names import enclosing

log = logging.getLogger("plait")

Index = tuple[slice, ...]


class WeightLoader:
    """Holds `hf_model`, the language model on the meta device, and reads slices of its tensors on request."""

    def __init__(
        self,
        model: ModelRef | nn.Module,
        compute_dtype: torch.dtype,
        master_dtype: torch.dtype,
        labels: int | None = None,
        adapted: Collection[str] = (),
        images: bool | None = False,
    ) -> None:
        """`adapted` names the tensors of an adapter that is continued, and `images` is as in `text_model`."""
        self.labels = labels
        """A classifier's `num_labels`, or `None` for a language model."""
        self.adapters: Adapters | None = None
        self.quantization: Quantization | None = None
        self.tokenizer: Any | None = None
        """A tokenizer that exports get in place of the model's own."""
        self.origin = model.pinned() if isinstance(model, ModelRef) else None
        self.values: dict[str, torch.Tensor] = {}
        """The values of a model already built. They may differ between ranks; those of rank 0 count."""
        self.stored_keys: list[str] = []
        """All keys of the weights files."""
        self.transposed_shapes: dict[str, tuple[int, ...]] = {}
        """The stacks of experts that the files have transposed."""
        self.unread: list[StoredTensor] = []
        """What the files have beyond the tensors of `hf_model`."""
        self.rounded: frozenset[str] = frozenset()
        """The names of a frozen tower's weights that ranks hold in a narrower dtype than they came in."""
        self.processor_files: dict[str, bytes] = {}
        self.save_processor: Callable[[Path], object] | None = None
        """Writes the processor that exports get in place of those files, into a folder that has the tokenizer."""
        self._pretrained: Pretrained | None = None
        whole = self._copy(model) if self.origin is None else self._build(self.origin, compute_dtype)
        self.stored_dtypes = {name: tensor.dtype for name, tensor in self.values.items()}
        saved_names = set(whole.state_dict())
        saved = {tensor for name, tensor in named_tensors(whole) if name in saved_names}
        map_tensors(whole, lambda old: old.to(master_dtype) if old in saved and old.is_floating_point() else old)
        self.whole_model, self.hf_model = whole, text_model(whole, adapted, images)
        """They are one and the same, but that `hf_model` lacks the parts of a wrapper that no input reaches."""
        dropped = saved_names - self.hf_model.state_dict().keys()
        self._dropped = [names[0] for names in tensors_with_names(whole).values() if dropped.issuperset(names)]
        self._dropped_values = self._copies_of(self._dropped)
        if self.origin is not None and self.origin.pretrained:
            self._pretrained = files = Pretrained(self.origin, whole, self.hf_model, labels is not None)
            self.stored_keys, self.unread = list(files.weights.stored), files.unread
            self.transposed_shapes, stored = files.weights.transposed_shapes(), files.weights.meta_tensors
            sources = files.stored_as | {name: name for name in self._dropped if name in stored}
            self.stored_dtypes = {name: stored[key].dtype for name, key in sources.items()}
        self.in_fp32 = kept_in_fp32(self.hf_model, compute_dtype)
        """The names of the tensors that are never cast to the dtype of the computation."""

    def _build(self, origin: ModelRef, dtype: torch.dtype) -> Any:
        whole = origin.build_on_meta(dtype)  # buffers that it computes get the dtype that it gives them at this one
        if is_wrapper(whole):
            self.processor_files = fetch_processor(origin.name, origin.revision)
        # The hub may be out of reach by the first save.
        if is_commit(origin.revision) and not is_tokenizer_in_memory(
            origin.name, origin.revision, origin.trust_remote_code
        ):
            fetch_tokenizer(origin.name, origin.revision)
            _ = self.own_tokenizer
        return whole

    def _copy(self, model: Any) -> Any:
        model = check_built(model)
        self.values, whole = dict(named_tensors(model)), meta_copy(model)
        if isinstance(whole, PreTrainedModel):  # transformers may leave it in a model that it has dequantized
            pop_quantization(whole.config, type(whole).__name__)
            if find_experts(whole):
                whole.set_experts_implementation("eager")  # as one opened by name has it, until the probe has chosen
                self.stored_keys = keys_as_saved(whole)  # or a checkpoint wouldn't know whether experts came stacked
        return whole

    @property
    def main_dtype(self) -> torch.dtype:
        """The dtype in which most tensors came."""
        floating = [dtype for dtype in self.stored_dtypes.values() if dtype.is_floating_point]
        return mode(floating) if floating else self.hf_model.config.dtype or torch.float32

    @cached_property
    def own_tokenizer(self) -> Any | None:
        """The model's own tokenizer. An engine runs without one, so a broken one is only warned of."""
        try:
            return self.origin.tokenizer() if self.origin else None
        except Refusal as error:
            log.warning("Exports have no tokenizer, unless you pass tokenizer=. %s", first_line(error))
            return None

    def freeze_tower(self, dtype: torch.dtype) -> None:
        """It needs no master copy. Where `dtype` would round it, exports copy it as they do a tower that is dropped."""
        if (vision := get_vision(self.hf_model)) is None:
            return
        tower = {name: own for name, own in self.hf_model.named_parameters() if vision.in_tower(name)}
        for parameter in tower.values():
            parameter.requires_grad_(False)
        self.rounded = rounded = frozenset(
            name
            for name, parameter in tower.items()
            if parameter.is_floating_point() and dtype.itemsize < 4 and name not in self.in_fp32
            if (name in self.values or self.is_in_files(name)) and self.stored_dtypes[name] != dtype
        )
        self._dropped_values |= self._copies_of(rounded)
        if files := self._pretrained:
            self.unread += [
                files.weights.stored[key] for key, own in files.weights.mapping.names.items() if own in rounded
            ]

    def _copies_of(self, names: Iterable[str]) -> dict[str, torch.Tensor]:
        return {name: self.values[name].detach().to("cpu", copy=True) for name in sorted(names) if name in self.values}

    def apply_lora(self, lora: Lora, train_vision: bool) -> None:
        dropped = dropped_modules(self.hf_model)
        towers = [name for name, _ in self.whole_model.named_modules() if enclosing(name, dropped)]
        firsts = {name: names[0] for names in tensors_with_names(self.hf_model).values() for name in names}
        self.adapters = Adapters.of(lora, self.hf_model, towers, train_vision)
        for name, *_ in tensors_with_names(self.hf_model).values():
            if (first := firsts[name]) != name:  # the adapter has untied it, and it starts as the copy that it was
                if self.whole_model is not self.hf_model:
                    untie(self.whole_model, name)
                if self._pretrained and first in self._pretrained.stored_as:
                    self._pretrained.stored_as[name] = self._pretrained.stored_as[first]
                    self.stored_dtypes[name] = self.stored_dtypes[first]
        if self._pretrained:
            self._pretrained.weights.stop_rounding()
        self.adapters.freeze_base(self.hf_model)
        self.values |= self.adapters.stored
        self.in_fp32 |= set(self.adapters.magnitudes)  # 16 bits would round away their difference from the norms

    def quantize(self, type: QuantType | None, before: Collection[str] | None = None) -> None:
        """Have the weights under the adapters held quantized, but for those of modules that are trained whole.

        Files in bitsandbytes' format need no `type`. They keep their own, in just the weights that they have it in.
        `before` names those that a continued adapter was trained on. A tower that only it has kept stays as it was.
        """
        if self.adapters is None:
            if type is None:
                return
            raise Refusal(
                f"model.quantize={type.name} holds weights frozen, so only adapters can train on them. "
                "Set model.lora.rank=8 too, or drop model.quantize to train all weights."
            )
        whole, layers = self.adapters.config.modules_to_save or (), find_layers(self.hf_model)
        has_towers = before is not None and is_wrapper(self.hf_model)
        weights = {
            name: transposed
            for name, transposed in quantizable_weights(self.hf_model).items()
            if not (get_tensor(self.hf_model, name).requires_grad or name in self.in_fp32 or enclosing(name, whole))
            and base_weight_name(name) == name
            and (not has_towers or name in (before or ()) or enclosing(name, layers))
        }
        if self.origin and (packed := self._packed_types(self.origin, weights)):
            own = mode(packed.values())
            if type and type.name != own.name:
                raise Refusal(
                    f"model.name={self.origin.name} is stored in {own.name}, and model.quantize={type.name} would "
                    f"round it a second time. Drop model.quantize to train on {own.name}, or use the model's "
                    "unquantized release."
                )
            extras.require("bitsandbytes", f"LoRA on a model that is stored in {own.name}")
            kept = {name: transposed for name, transposed in weights.items() if packed.get(name) == own}
            self.quantization = Quantization(own, kept, torch.float32)
        elif type:
            extras.require("bitsandbytes", f"model.quantize={type.name}")
            if not weights:
                raise Refusal("model.quantize finds no frozen linear layer or expert in this model's blocks. Drop it.")
            as_stored = [name for name in weights if name in self.values or self.is_in_files(name)]
            self.quantization = Quantization.of(type, weights, {name: self.stored_dtypes[name] for name in as_stored})

    def _packed_types(self, origin: ModelRef, names: Collection[str]) -> dict[str, QuantType]:
        """Return those that are stored in bitsandbytes' format. For a plan, which opens no weights, the config says."""
        if files := self._pretrained:
            types = {name: files.weights.packed_type(name) for name in names if self.is_in_files(name)}
            return {name: type for name, type in types.items() if type}
        return declared_types(origin.stored_config(), names)

    @property
    def packed_names(self) -> set[str]:
        """The names of the tensors that the files have in bitsandbytes' format, wholly or in part."""
        files = self._pretrained
        return {files.weights.mapping.names[key] for key in files.weights.packed} if files else set()

    def release(self) -> None:
        """Drop the values once they are loaded, so that the caller's model may be freed."""
        self.values.clear()
        release_files()
        if self.adapters:
            self.adapters.stored.clear()
        else:
            self._pretrained = None  # only a merge reads the weights files again

    def dropped_values(self, seed: int) -> dict[str, torch.Tensor]:
        """Return the tensors that `hf_model` lacks and no file has: those of a built model, or fresh ones."""
        if self.origin is None or self.origin.pretrained is True:
            return self._dropped_values
        fresh = init_tensors(self.whole_model, [name for name in self._dropped if name not in self.stored_dtypes], seed)
        return {name: value.to(self.main_dtype) if value.is_floating_point() else value for name, value in fresh}

    def is_in_files(self, name: str) -> bool:
        """Return whether a tensor starts as just what the weights files hold under its name."""
        if not (files := self._pretrained) or files.stored_as.get(name) != name or name in self.values:
            return False
        return files.weights.meta_tensors[name].shape == get_tensor(self.hf_model, name).shape

    def files_have(self, name: str, values: torch.Tensor) -> bool:
        """Return whether the weights files under an adapter have just these values for a tensor."""
        if not (files := self._pretrained) or name not in files.weights.meta_tensors:
            return False
        return torch.equal(files.weights.read(name, [()])[0].to(values.dtype), values)

    def stored_score(self) -> torch.Tensor | None:
        """Return the stored head, if the model or adapter is a classifier already."""
        stored = self._pretrained.weights.stored.get(SCORE_WEIGHT) if self._pretrained else None
        return self.values.get(SCORE_WEIGHT, stored.read() if stored else None)

    def read(self, wanted: Mapping[str, list[Index]], seed: int) -> Iterator[tuple[str, list[torch.Tensor]]]:
        """Yield the wanted slices of each tensor, from the files if they have it, and else freshly initialised."""
        shapes = {name: tensor.shape for name, tensor in named_tensors(self.hf_model)}
        files, fresh = self._pretrained, []
        for name, indices in wanted.items():
            if files and (key := files.stored_as.get(name)) and files.weights.meta_tensors[key].shape == shapes[name]:
                yield name, files.weights.read(key, indices)
            else:
                fresh.append(name)
        for name, full in self.adapters.fresh_values(fresh, seed) if self.adapters else ():
            fresh.remove(name)
            yield name, [full[index] for index in wanted[name]]
        for name, full in init_tensors(self.whole_model, fresh, seed):
            if files and name in files.stored_as:
                (kept,) = files.weights.read(files.stored_as[name], [()])
                if len(full) in (vocabulary_size(self.hf_model), output_size(self.hf_model)):
                    # Trained logits may all lie far below zero, where a new token's would swamp them.
                    full += kept.mean(0, dtype=full.dtype)
                full[: len(kept)] = kept
            yield name, [full[index] for index in wanted[name]]
