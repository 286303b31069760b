"""Loading a model from a hub name, a folder or a module: first its structure on the meta device, then its weights."""

import copy
import logging
import os
import re
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import mode
from typing import Any, Literal

import torch
from torch import nn
from transformers import GenerationConfig, PreTrainedModel

from plait import compat
from plait.config.lora import Lora
from plait.errors import Refusal, first_line, list_some
from plait.models.adapters import Adapters
from plait.models.classifier import SCORE_WEIGHT
from plait.models.config import all_configs, fetch_processor, fetch_tokenizer, open_config, open_tokenizer
from plait.models.files import StoredTensor, find_weight_files, list_tensors, release_files, weights_digest
from plait.models.hub import commit_of, fetch, is_commit
from plait.models.init import init_tensors
from plait.models.quantized import dequantized, pop_quantization, refuse_quantized_module
from plait.models.structure import (
    dropped_modules,
    get_tensor,
    head_name,
    map_tensors,
    meta_copy,
    named_tensors,
    set_tensor,
    tensors_with_names,
    vocabulary_size,
    wrap_like,
)
from plait.models.tiny import make_tiny_model, random_tokens, silence_transformers
from plait.models.weights import PretrainedWeights
from plait.models.wrappers import auto_class, is_wrapper, text_model
from plait.names import enclosing, parent

log = logging.getLogger("plait")

Index = tuple[slice, ...]


@dataclass(frozen=True)
class ModelRef:
    """A model's name or folder, and how to open it."""

    name: str
    revision: str | None = None
    trust_remote_code: bool = False
    config: Mapping[str, Any] = field(default_factory=dict)
    pretrained: bool | Literal["partly"] = True

    def build_on_meta(self, dtype: torch.dtype = torch.float32) -> Any:
        """Build the model on the meta device, with no values, and inside its wrapper if it is published in one."""
        config = open_config(self.name, self.revision, self.trust_remote_code, self.config)
        pop_quantization(config, self.name)
        stored_dtypes = [(part, part.dtype) for part in all_configs(config)]
        try:
            with torch.device("meta"), compat.without_timm():
                model = auto_class(config, self.trust_remote_code).from_config(
                    config,
                    dtype=dtype,
                    trust_remote_code=self.trust_remote_code,
                    attn_implementation="eager",
                    experts_implementation="eager",
                )
        except Exception as error:
            edited = f" with model.config={dict(self.config)}" if self.config else ""
            raise Refusal(
                f"model.name={self.name}{edited} can't be built as a causal language model: {first_line(error)}"
            ) from error
        for part, stored_dtype in stored_dtypes:
            part.dtype = stored_dtype
        model.config.dtype = config.dtype
        if file := fetch(self.name, "generation_config.json", revision=self.revision):
            model.generation_config = GenerationConfig.from_pretrained(file.parent)
            model.generation_config.update(
                **{key: value for key, value in self.config.items() if key.endswith("_token_id")}
            )
        return model

    def pinned(self) -> "ModelRef":
        """Return this reference, fixed to the commit that its branch on the hub has now."""
        return replace(self, revision=commit_of(self.name, self.revision))

    def stored_tensors(self) -> list[StoredTensor]:
        """List the tensors of the weights files. Those of a quantized model are dequantized as they are read."""
        tensors = [stored for file in find_weight_files(self.name, self.revision) for stored in list_tensors(file)]
        if not tensors:
            return []
        return dequantized(tensors, open_config(self.name, self.revision, self.trust_remote_code, {}), self.name)

    def digest(self) -> str | None:
        """Return a hash of the weights files, or `None` if the model starts from fresh weights."""
        return weights_digest(find_weight_files(self.name, self.revision)) if self.pretrained else None

    def tokenizer(self) -> Any | None:
        return open_tokenizer(self.name, self.revision, self.trust_remote_code)


def make_model_ref(model: str | os.PathLike[str] | nn.Module, **options: Any) -> ModelRef | nn.Module:
    """Turn a name or folder into a `ModelRef`. A model already built is returned as it is, and takes no options."""
    if isinstance(model, str | os.PathLike):
        return ModelRef(os.path.expanduser(model), **options)  # noqa: PTH111
    defaults = vars(ModelRef(""))
    if given := [key for key, value in options.items() if value != defaults[key]]:
        raise Refusal(f"{given[0]}= applies to a model's name or folder, not to a model already built.")
    return model


def refuse_gradient_hooks(module: nn.Module) -> None:
    if hooked := [name for name, tensor in named_tensors(module) if compat.has_gradient_hooks(tensor)]:
        raise Refusal(
            f"The engine trains a copy, on which the gradient hooks of {list_some(hooked)} would never run. "
            "Remove them. To hold parameters still, pass freeze=; to edit gradients, do so in the optimizer's step."
        )


class WeightLoader:
    """Holds `hf_model`, the language model on the meta device, and reads slices of its tensors on request."""

    def __init__(
        self,
        model: ModelRef | nn.Module,
        compute_dtype: torch.dtype,
        master_dtype: torch.dtype,
        labels: int | None = None,
        adapted: Collection[str] = (),
    ) -> None:
        """`adapted` names the tensors of an adapter that is continued. If it has changed a tower, the towers stay."""
        self.labels = labels
        """A classifier's `num_labels`, or `None` for a language model."""
        self.adapters: Adapters | None = None
        self.tokenizer: Any | None = None
        """A tokenizer that exports get in place of the model's own."""
        self.origin = model.pinned() if isinstance(model, ModelRef) else None
        self.values: dict[str, torch.Tensor] = {}
        """The values of a model already built. They may differ between ranks; those of rank 0 count."""
        self.stored_keys: list[str] = []
        """All keys of the weights files."""
        self.unread: list[StoredTensor] = []
        """What the files have beyond the tensors of `hf_model`."""
        self.processor_files: dict[str, bytes] = {}
        self._pretrained: PretrainedWeights | None = None
        self._stored_as: dict[str, str] = {}
        if self.origin is not None:
            # Buffers that the model computes get the dtype that it gives them at this precision.
            whole = self.origin.build_on_meta(compute_dtype)
            if is_commit(self.origin.revision):  # the hub may be out of reach by the first save
                fetch_tokenizer(self.origin.name, self.origin.revision)
                _ = self.own_tokenizer
        elif isinstance(model, nn.Sequential) or (isinstance(model, PreTrainedModel) and hasattr(model, "generate")):
            model = as_distinct_layers(model) if isinstance(model, nn.Sequential) else model
            refuse_quantized_module(model)
            self.values = dict(named_tensors(model))
            if unfilled := [name for name, tensor in self.values.items() if tensor.is_meta]:
                raise Refusal(f"The model has no values for {list_some(unfilled)}. Pass its name or folder instead.")
            refuse_gradient_hooks(model)
            whole = meta_copy(model)
            if isinstance(whole, PreTrainedModel):  # transformers may leave it in a model that it has dequantized
                pop_quantization(whole.config, type(whole).__name__)
        else:
            lora_advice = " For LoRA, pass its base model and lora=." if hasattr(model, "peft_config") else ""
            raise Refusal(
                f"The model is a {type(model).__name__}. Pass a hub name, a folder, a causal language model "
                f"of transformers, such as AutoModelForCausalLM builds, or an nn.Sequential.{lora_advice}"
            )
        self.stored_dtypes = {name: tensor.dtype for name, tensor in self.values.items()}
        self._is_saved = set(whole.state_dict())
        saved = {tensor for name, tensor in named_tensors(whole) if name in self._is_saved}
        map_tensors(whole, lambda old: old.to(master_dtype) if old in saved and old.is_floating_point() else old)
        self.whole_model, self.hf_model = whole, text_model(whole, adapted)
        """They are one and the same, but that `hf_model` lacks the parts of a wrapper that text doesn't reach."""
        dropped = self._is_saved - self.hf_model.state_dict().keys()
        self._dropped = [names[0] for names in tensors_with_names(whole).values() if dropped.issuperset(names)]
        self._dropped_values = {
            name: self.values[name].detach().to("cpu", copy=True) for name in self._dropped if name in self.values
        }
        if self.origin is not None and is_wrapper(whole):
            self.processor_files = fetch_processor(self.origin.name, self.origin.revision)
        if self.origin is not None and self.origin.pretrained:
            self._open_weights(self.origin)
        self.in_fp32 = kept_in_fp32(self.hf_model, compute_dtype)
        """The names of the tensors that are never cast to the dtype of the computation."""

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

    def apply_lora(self, lora: Lora, seed: int) -> None:
        dropped = dropped_modules(self.hf_model)
        towers = [name for name, _ in self.whole_model.named_modules() if enclosing(name, dropped)]
        self.adapters = Adapters.of(lora, self.hf_model, towers)
        self.adapters.freeze_base(self.hf_model)
        self.values |= self.adapters.values(seed)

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
        if not self._pretrained or self._stored_as.get(name) != name or name in self.values:
            return False
        return self._pretrained.meta_tensors[name].shape == get_tensor(self.hf_model, name).shape

    def stored_score(self) -> torch.Tensor | None:
        """Return the stored head, if the model or adapter is a classifier already."""
        stored = self._pretrained.stored.get(SCORE_WEIGHT) if self._pretrained else None
        return self.values.get(SCORE_WEIGHT, stored.read() if stored else None)

    def read(self, wanted: Mapping[str, list[Index]], seed: int) -> Iterator[tuple[str, list[torch.Tensor]]]:
        """Yield the wanted slices of each tensor, from the files if they have it, and else freshly initialised."""
        shapes = {name: tensor.shape for name, tensor in named_tensors(self.hf_model)}
        fresh = []
        for name, indices in wanted.items():
            key = self._stored_as.get(name)
            if self._pretrained and key and self._pretrained.meta_tensors[key].shape == shapes[name]:
                yield name, self._pretrained.read(key, indices)
            else:
                fresh.append(name)
        for name, full in init_tensors(self.whole_model, fresh, seed):
            if self._pretrained and name in self._stored_as:
                (kept,) = self._pretrained.read(self._stored_as[name], [()])
                if len(full) == vocabulary_size(self.hf_model):
                    # Trained logits may all lie far below zero, where a new token's would swamp them.
                    full += kept.mean(0, dtype=full.dtype)
                full[: len(kept)] = kept
            yield name, [full[index] for index in wanted[name]]

    def _open_weights(self, origin: ModelRef) -> None:
        if not (tensors := origin.stored_tensors()):
            raise Refusal(
                f"model.name={origin.name} has no weights file (model.safetensors or pytorch_model.bin). "
                "To start from fresh weights, set model.pretrained=false."
            )
        self._pretrained = stored = PretrainedWeights(self.whole_model, tensors)
        self._untie_unequal_weights(stored)
        # A head that the user unties starts as the copy that it was.
        was_tied = compat.possible_ties(self.hf_model) if origin.config.get("tie_word_embeddings") is False else {}
        missing = []
        for tensor, names in tensors_with_names(self.hf_model).items():
            if key := next((name for name in (*names, was_tied.get(names[0])) if name in stored.meta_tensors), None):
                self._check_shape(origin, names, stored.meta_tensors[key])
                self._stored_as[names[0]] = key
                self.stored_dtypes[names[0]] = stored.meta_tensors[key].dtype
            elif self._must_be_stored(names[0], tensor):
                missing.append(names[0])
        if not self._stored_as:
            raise Refusal(
                f"No tensor in the weights of model.name={origin.name} belongs to this model; they have keys "
                f"such as {list_some(list(stored.stored), 2)}. To start from fresh weights, set model.pretrained=false."
            )
        if missing and origin.pretrained != "partly":
            undo = "undo what model.config adds, " if origin.config else ""
            raise Refusal(
                f"The weights of model.name={origin.name} lack {list_some(missing)}, which would be drawn at random. "
                f"Take a language model with all its weights, {undo}or set model.pretrained=partly to draw those."
            )
        self.stored_keys, self.unread = list(stored.stored), self._list_unread(origin, stored)
        self.stored_dtypes |= {
            name: stored.meta_tensors[name].dtype for name in self._dropped if name in stored.meta_tensors
        }
        dropped = dropped_modules(self.hf_model)
        unexpected = [key for key, name in stored.unexpected().items() if not enclosing(name, dropped)]
        if unused := [key for key in unexpected if not (self.labels and key == SCORE_WEIGHT)]:
            log.warning("In the weights, but not used by the model: %s.", list_some(unused))

    def _list_unread(self, origin: ModelRef, stored: PretrainedWeights) -> list[StoredTensor]:
        """List what an export copies. That leaves out a head that is trained anew, and what `model.config` removes."""
        removed = (
            replace(origin, config={}).build_on_meta().state_dict().keys() - self._is_saved if origin.config else ()
        )
        others = {*self.hf_model.state_dict(), *removed, *([SCORE_WEIGHT] if self.labels else [])}
        return [stored.stored[key] for key, name in stored.mapping.names.items() if name not in others]

    def _must_be_stored(self, name: str, tensor: torch.Tensor) -> bool:
        """A classifier has no use for the language model's head, and the model computes its masks and positions."""
        if name not in self._is_saved or (self.labels and parent(name) == head_name(self.hf_model)):
            return False
        if isinstance(tensor, nn.Parameter) and tensor.requires_grad:
            return True
        is_optional = any(re.search(pattern, name) for pattern in compat.keys_that_may_be_missing(self.hf_model))
        return tensor.dtype != torch.bool and not is_optional

    def _untie_unequal_weights(self, stored: PretrainedWeights) -> None:
        """As transformers does, believe the weights where the config ties tensors that are stored unequal."""
        for tensor, names in tensors_with_names(self.hf_model).items():
            keys = [name for name in names if name in stored.meta_tensors]
            for other in keys[1:]:
                if not torch.equal(stored.read(keys[0], [()])[0], stored.read(other, [()])[0]):
                    log.info("%s and %s are stored with different values, so they aren't tied.", keys[0], other)
                    for model in {self.hf_model, self.whole_model}:
                        set_tensor(model, other, wrap_like(tensor, copy.copy(tensor.data)))

    def _check_shape(self, origin: ModelRef, names: list[str], stored: torch.Tensor) -> None:
        name, wanted = names[0], get_tensor(self.hf_model, names[0])
        if wanted.shape == stored.shape:
            return
        mismatch = f"{name} is stored with shape {list(stored.shape)}, but the config asks for {list(wanted.shape)}."
        unedited = dict(named_tensors(replace(origin, config={}).build_on_meta()))
        if name in unedited and unedited[name].shape == wanted.shape:
            raise Refusal(f"{mismatch} Correct the config.json of model.name={origin.name}, or set model.config.")
        modules, head = (
            [self.hf_model.get_submodule(parent(own)) for own in names],
            self.hf_model.get_output_embeddings(),
        )
        is_table = any(isinstance(module, nn.Embedding) or module is head for module in modules)
        if not (is_table and wanted.shape[1:] == stored.shape[1:] and len(wanted) > len(stored)):
            raise Refusal(
                f"{mismatch} model.config can only make a table longer: undo the change, or set model.pretrained=false."
            )
        log.info("%s keeps its %d rows and draws %d more.", name, len(stored), len(wanted) - len(stored))


# --- Tensors that stay in fp32 ---


def kept_in_fp32(model: nn.Module | None, dtype: torch.dtype) -> frozenset[str]:
    """Name the tensors that `from_pretrained` keeps in fp32: those that the class lists, and those it builds so."""
    if dtype.itemsize >= 4 or not isinstance(model, PreTrainedModel):
        return frozenset()
    is_listed, built = compat.listed_for_fp32(model, dtype), _built_in_fp32(model, dtype)
    unlisted = {name for name, _ in model.named_parameters() if name in built and not is_listed(name)}
    if unlisted and _fails_as_built(model, dtype):
        built -= unlisted
    return frozenset(
        name
        for tensor, names in tensors_with_names(model).items()
        if tensor.is_floating_point() and (names[0] in built or is_listed(names[0]))
        for name in names
    )


def _built_in_fp32(model: Any, dtype: torch.dtype) -> set[str]:
    # A user's own subclass may take other arguments.
    with suppress(Exception), silence_transformers(), torch.device("meta"):
        built = compat.construct(type(model), copy.deepcopy(model.config), dtype)
        return {name for name, tensor in built.state_dict().items() if tensor.dtype == torch.float32}
    return set()


def _fails_as_built(model: Any, dtype: torch.dtype) -> bool:
    """Old models, such as XLNet and Reformer, build parameters in fp32 by oversight, and can't run with them so."""
    if (tiny_model := make_tiny_model(model)) is None:
        return False
    is_listed, built = compat.listed_for_fp32(tiny_model, dtype), _built_in_fp32(tiny_model, dtype)
    for name, parameter in tiny_model.named_parameters():
        if parameter.is_floating_point() and not (name in built or is_listed(name)):
            parameter.data = parameter.data.to(dtype)
    with suppress(RuntimeError), silence_transformers(), torch.no_grad(), torch.random.fork_rng(devices=[]):
        tiny_model(input_ids=random_tokens(tiny_model, (1, 8)), use_cache=False)
        return False
    return True


# --- nn.Sequential ---


def as_distinct_layers(model: nn.Sequential) -> nn.Sequential:
    """Turn a layer that is used twice into two with tied tensors, which may lie on different stages."""
    _refuse_unless_plain(model)
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for name, layer in model.named_modules(remove_duplicate=False):
        if name and "." not in name:
            tied = {id(tensor): tensor for _, tensor in named_tensors(layer)}
            layers[name] = copy.deepcopy(layer, tied) if layer in layers.values() else layer
    return nn.Sequential(layers)


def _refuse_unless_plain(model: nn.Sequential) -> None:
    has_tensors = any("." not in name for name, _ in named_tensors(model))
    if type(model).forward is not nn.Sequential.forward or compat.has_hooks(model) or has_tensors:
        raise Refusal(
            f"The {type(model).__name__} has a forward, hooks or tensors of its own, beside its layers. "
            "Move those into a layer."
        )
    if not any(parameter.numel() for parameter in model.parameters()):
        raise Refusal("The nn.Sequential has no parameters. Give it layers whose sizes are known, not lazy ones.")
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
            raise Refusal(f"Layer {name} has sparse gradients, which ranks can't add up. Build it with sparse=False.")
        if compat.is_batch_norm(module):
            raise Refusal(
                f"Layer {name} is a {type(module).__name__}, whose numbers depend on how a batch is split. "
                "Use nn.GroupNorm or nn.LayerNorm."
            )
