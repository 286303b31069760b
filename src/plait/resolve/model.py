"""Opening a model on the meta device, with its tokenizer, its adapters and its frozen parameters settled."""

import copy
import json
import logging
import os
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedTokenizerBase, ProcessorMixin
from transformers.utils import GENERATION_CONFIG_NAME

from plait.config import extras
from plait.config.layout import Layout, tensor_mesh_shape
from plait.config.lora import Lora
from plait.config.quantization import QuantType, check_quantize
from plait.config.values import one_or_many
from plait.errors import Refusal, nearest
from plait.kernels.fp64 import at_least_fp32
from plait.models.adapters import adapted_names
from plait.models.classifier import classifies_text_alone
from plait.models.config import PROCESSOR_TEMPLATE, fetch_processor, open_config, tokenizer_of_adapter
from plait.models.hub import fetch_optional
from plait.models.moe import selection_biases
from plait.models.quantization.qlora import unquantized_stacks
from plait.models.quantization.saved import BASE_QUANTIZATION, SavedQuantization
from plait.models.ref import ModelRef
from plait.models.source import WeightLoader
from plait.models.structure import dropped_modules, find_blocks, find_layers, get_tensor, head_name, tensors_with_names
from plait.models.vision import NoImages, get_vision, set_vision
from plait.names import enclosing, is_inside, select_parameters
from plait.plan.plan import Plan
from plait.resolve.trainable_tokens import choose_trainable_tokens, stop_tokens

log = logging.getLogger("plait")


@dataclass(frozen=True)
class ModelSpec:
    """Which model is trained and how it is changed. The fields mean what `Engine`'s arguments of those names do."""

    model: ModelRef | nn.Module
    lora: Lora | None = None
    freeze: str | Sequence[str] = ()
    num_labels: int | None = None
    tokenizer: Any | None = None
    plan: Callable[[Plan], object] | None = None
    moves_router_bias: bool = False
    quantize: str | None = None
    images: bool | None = False
    train_vision: bool = False


def open_model(spec: ModelSpec, dtype: torch.dtype) -> WeightLoader:
    """Build the model on the meta device. A continued adapter brings its tokenizer, unless the spec has one."""
    check_quantize(spec.quantize)
    model, adapter = spec.model, spec.lora.adapter if spec.lora else None
    adapter_tokenizer = tokenizer_of_adapter(adapter, isinstance(model, ModelRef) and model.trust_remote_code)
    if isinstance(model, ModelRef) and adapter_tokenizer is not None:
        model = _with_vocabulary_of(adapter_tokenizer, model)
    if spec.train_vision and spec.images is False:
        raise Refusal("model.train_vision=true trains the vision tower, but there are no images. Drop it.")
    adapted, images = adapted_names(adapter) if adapter else (), spec.train_vision or spec.images
    source = WeightLoader(model, dtype, at_least_fp32(dtype), spec.num_labels, adapted, images)
    if spec.num_labels is not None and get_vision(source.hf_model) and classifies_text_alone(source.hf_model):
        reason = (
            f"transformers has no classifier of {type(source.hf_model).__name__}, and that of its text model alone "
            "can't be given images. Train it on text, or take a model whose classifier has the tower, such as Gemma 3."
        )
        if images:
            raise NoImages(reason)
        source = WeightLoader(model, dtype, at_least_fp32(dtype), spec.num_labels, adapted)
        set_vision(source.hf_model, reason)
    if spec.lora is None and not spec.train_vision:
        source.freeze_tower(dtype)
    if adapter and source.whole_model is not source.hf_model:
        _take_processor_of(adapter, source)
    if (tokenizer := adapter_tokenizer if spec.tokenizer is None else spec.tokenizer) is not None:
        _set_tokenizer(source, tokenizer, _adapter_stop_tokens(adapter) if adapter else [])
    if spec.lora is not None:
        source.apply_lora(spec.lora, spec.train_vision)
        choose_trainable_tokens(source, spec.lora.train_tokens)
    _quantize(source, spec.quantize, adapter)
    if spec.num_labels is not None:
        _freeze_lm_head(source.hf_model)
    _freeze_parameters(source, spec.freeze)
    if spec.moves_router_bias:
        for name in selection_biases(source.hf_model):
            get_tensor(source.hf_model, name).requires_grad_(False)
            source.in_fp32 |= {name}  # in 16 bits its small steps would be rounded away
    return source


def refuse_unsupported_config(model: Any, layout: Layout) -> None:
    """Refuse config options under which the ranks' models would drift apart."""
    settings = {} if isinstance(model, nn.Sequential) else vars(model.config.get_text_config(decoder=True))
    for key in ("layerdrop", "decoder_layerdrop"):
        if settings.get(key) and layout.ranks > 1:
            raise Refusal(f"With {key}, ranks would skip different blocks. Set model.config.{key}=0.")
    if get_vision(model) and tensor_mesh_shape(layout):
        raise NoImages(
            f"layout.tensor_mode={layout.tensor_mode} shards the embeddings, so images have no place to go. "
            "Set layout.tensor_mode=1d."
        )
    if (every := settings.get("rescale_every")) and (layout.pipeline > 1 or every < len(find_blocks(model))):
        raise Refusal("With rescale_every, evaluating would rewrite the weights. Set model.config.rescale_every=0.")


def _with_vocabulary_of(tokenizer: Any, ref: ModelRef) -> ModelRef:
    """Grow the embeddings by the tokens that an adapter's tokenizer has added to the model's own."""
    config = open_config(ref.name, ref.revision, ref.trust_remote_code, ref.config)
    text = config.get_text_config(decoder=True)
    if len(tokenizer) <= text.vocab_size or len(tokenizer) <= len(ref.tokenizer() or ()):
        return ref
    edits: dict[str, Any] = {"vocab_size": len(tokenizer)}
    edits = edits if text is config else {"text_config": ref.config.get("text_config", {}) | edits}
    return replace(ref, config={**ref.config, **edits})


def _quantize(source: WeightLoader, wanted: str | None, adapter: str | None) -> None:
    """A continued adapter stays on the base that it was trained on, unless this one's files have their own type."""
    is_packed = source.origin is not None and source.origin.quant_method() == "bitsandbytes"
    recorded = SavedQuantization.of_adapter(adapter) if adapter else None
    saved, before = None if wanted else recorded, recorded.weights if recorded else None
    if saved and not is_packed:
        extras.require("bitsandbytes", f"model.lora.adapter={adapter}, which was trained on a base in {saved.type},")
        log.info("The base is held in %s, as the adapter's %s says.", saved.type, BASE_QUANTIZATION)
        source.quantize(QuantType(saved.type, saved.block_size), before)
    elif wanted or is_packed:
        source.quantize(QuantType(wanted) if wanted else None, before)
    if (held := source.quantization) is None:
        if is_packed:
            log.info("The weights are dequantized, so that they can train. Under model.lora they stay quantized.")
        return
    if saved and (saved.quant_type != held.type or saved.weights != held.weights):
        log.warning(
            "The adapter was trained on a base in %s whose values this model's files can't give, so its losses will "
            "differ. For the same base, set model.name to the one in its adapter_config.json.",
            saved.type,
        )
    if stacks := unquantized_stacks(source.hf_model):
        log.warning(
            "%s and the other experts stay unquantized, since they don't go through transformers' experts interface.",
            stacks[0],
        )


def _adapter_stop_tokens(adapter: str) -> list[int]:
    file = fetch_optional(os.path.expanduser(adapter), GENERATION_CONFIG_NAME, None)  # noqa: PTH111
    return one_or_many(json.loads(file.read_bytes()).get("eos_token_id")) if file else []


def _take_processor_of(adapter: str, source: WeightLoader) -> None:
    """An adapter's processor has the settings that it was trained with. The template comes with its tokenizer."""
    files = fetch_processor(os.path.expanduser(adapter), None)  # noqa: PTH111
    if settings := {name: own for name, own in files.items() if name != PROCESSOR_TEMPLATE}:
        template = {name: own for name, own in source.processor_files.items() if name == PROCESSOR_TEMPLATE}
        source.processor_files = settings | template


def _set_tokenizer(source: WeightLoader, given: Any, more_stops: list[int]) -> None:
    tokenizer = getattr(given, "tokenizer", None) if isinstance(given, ProcessorMixin) else given
    if not (isinstance(tokenizer, PreTrainedTokenizerBase) and hasattr(source.hf_model, "generation_config")):
        raise Refusal("tokenizer= takes what AutoTokenizer or AutoProcessor loads, for a language model.")
    source.tokenizer = tokenizer = copy.deepcopy(tokenizer)
    if isinstance(given, ProcessorMixin):
        processor: Any = copy.copy(given)
        processor.tokenizer, source.save_processor = tokenizer, processor.save_pretrained
        tokenizer.chat_template = processor.chat_template or tokenizer.chat_template  # a folder has room for only one
    source.hf_model.generation_config = config = copy.deepcopy(source.hf_model.generation_config)
    stops = list(dict.fromkeys([*one_or_many(config.eos_token_id), *more_stops, *stop_tokens(tokenizer)]))
    config.eos_token_id = stops if stops[1:] else next(iter(stops), None)


def _freeze_lm_head(model: Any) -> None:
    """A classifier has no use for the head, unless its weight is tied to the embeddings."""
    if head := head_name(model):
        for tensor, names in tensors_with_names(model).items():
            if all(is_inside(name, head) for name in names):
                tensor.requires_grad_(False)


def _modules_by_role(model: Any, word: str) -> Collection[str] | None:
    """Returns the modules for a word of `model.freeze` that means the same in any model, or `None` for a glob."""
    if word == "projector" and (vision := get_vision(model)):
        return vision.projector
    if not (match := re.fullmatch(r"layers-but-(first|last|spaced)-([1-9]\d{0,5})", word)):
        return () if word == "projector" else None
    layers, count = find_layers(model), int(match[2])
    stride, left_over = divmod(len(layers), count)
    if match[1] == "spaced" and left_over:
        raise Refusal(f"model.freeze has {word}, but {count} doesn't divide the model's {len(layers)} layers.")
    kept = {"first": slice(count), "last": slice(-count, None), "spaced": slice(stride - 1, None, stride or 1)}
    return set(layers) - set(layers[kept[match[1]]])


def _freeze_parameters(source: WeightLoader, globs: str | Sequence[str]) -> None:
    """A glob may name a tower that has been dropped, which doesn't train anyway."""
    parameters = dict(source.hf_model.named_parameters(remove_duplicate=False))
    known = [*dict(source.whole_model.named_parameters(remove_duplicate=False)), *dropped_modules(source.hf_model)]
    for glob in [globs] if isinstance(globs, str) else globs:
        if (modules := _modules_by_role(source.hf_model, glob)) is not None:
            for name in (name for name in parameters if enclosing(name, modules)):
                parameters[name].requires_grad_(False)
            continue
        names = select_parameters(known, glob)
        if not names:
            raise Refusal(
                f"model.freeze has {glob!r}, which matches no parameter. "
                f"The nearest names are {nearest(glob, parameters, most=3)}."
            )
        for name in parameters.keys() & names:
            parameters[name].requires_grad_(False)
