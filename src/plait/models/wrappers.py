"""Training a multimodal wrapper, on text alone or with images.

The wrapper keeps its class, its forward and its names. A tiny copy shows which of its modules the inputs never reach,
such as an audio tower, and those are emptied. Their tensors stay in the weights files until an export copies them.
"""

import inspect
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, suppress
from functools import cache, wraps
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM, AutoModelForMultimodalLM, PreTrainedModel
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
)

from plait import compat, seeds
from plait.errors import Refusal, first_line
from plait.models.structure import copy_module, drop_modules, find_layers, meta_copy, named_tensors
from plait.models.tiny import CannotShrink, shrink, silence_transformers
from plait.models.vision import NoImages, set_vision
from plait.models.vision_probe import find_vision, with_modules
from plait.names import enclosing, unwrapped

_TOKENS = torch.arange(3, 12, device="cpu")[None]


def auto_class(config: Any, trust_remote_code: bool = False) -> Any:
    """Return the auto class that builds a checkpoint as it is published: with its wrapper, if it has one."""
    has_own_code = trust_remote_code and "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or ())
    is_causal = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type) in (config.architectures or ())
    is_wrapped = config.model_type in MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES and not (has_own_code or is_causal)
    return AutoModelForMultimodalLM if is_wrapped else AutoModelForCausalLM


def is_wrapper(model: Any) -> bool:
    """transformers lists its own wrappers. One that brings its code is known by its text model's config."""
    if not isinstance(model, PreTrainedModel):
        return False
    return model.config.model_type in MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES or hasattr(model.config, "text_config")


def is_causal_lm(model: Any) -> bool:
    """Return whether `AutoModelForCausalLM` builds this model's class, as it does for a few wrappers."""
    model_type = model.config.model_type
    is_listed = type(model).__name__ == MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type)
    return is_listed or model_type not in MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES or model.is_remote_code()


def text_model(model: Any, adapted: Collection[str] = (), images: bool | None = False) -> Any:
    """Return a wrapper as a language model, in a copy on the meta device. Any other model is returned as it is.

    Its forward takes `input_ids` alone, or with `images` also those. `None` means images if it can take them. It has
    only the tensors that these inputs reach, unless an adapter has changed others, by the names in `adapted`.
    """
    if not is_wrapper(model):
        if images:
            raise _no_images(model, "it has no vision tower")
        return model
    name, failures = type(model).__name__, []
    if model.config.is_encoder_decoder:
        raise Refusal(f"{name} is an encoder-decoder model, and plait trains only decoders. Take a decoder-only model.")
    for kind in _candidate_classes(model):
        text = meta_copy(model)
        text.__class__ = kind
        try:
            with silence_transformers():
                tiny = shrink(text)
                unreached = _unreached_paths(text, tiny, [{"input_ids": _TOKENS}])
        except CannotShrink as reason:
            failures.append(str(reason))
            continue
        if images is not False:
            try:
                with silence_transformers(), seeds.keyed("vision"):
                    unreached = _keep_vision(text, tiny, unreached)
            except CannotShrink as reason:
                if images:
                    raise _no_images(model, str(reason)) from None
                set_vision(text, str(_no_images(model, str(reason))))
        if not any(enclosing(unwrapped(name), map(unwrapped, unreached)) for name in adapted):
            drop_modules(text, unreached)
        return text
    if is_causal_lm(model):
        no_images = _no_images(model, f"a tiny copy of it doesn't run ({next(iter(failures), 'on text')})")
        if images:
            raise no_images
        if images is None:
            set_vision(model, str(no_images))
        return model  # its class vouches that it runs on text
    raise Refusal(
        f"{name} can't be trained on text alone: a tiny copy of it doesn't run as a causal language model "
        f"({next(iter(failures), 'its forward needs other inputs')}). Take the language model that it was built on."
    )


def _keep_vision(model: Any, tiny: Any, beyond_text: list[str]) -> list[str]:
    """Note on `model` how it takes images, and return what neither text nor images reach."""
    vision, row = find_vision(tiny)
    unreached = _unreached_paths(model, tiny, [{"input_ids": _TOKENS}, row.inputs(torch.float32)], beyond_text)
    modules = [path for path in beyond_text if path not in unreached]
    if any(enclosing(path, find_layers(model)) for path in modules):
        raise CannotShrink("its decoder has layers that only images reach, so ranks without an image would skip them")
    set_vision(model, with_modules(vision, tiny, modules, row))
    return unreached


def _no_images(model: Any, reason: str) -> NoImages:
    return NoImages(
        f"{type(model).__name__} can't be given images: {reason}. Train it on text alone, or take a model that has "
        "images in the table of model types."
    )


# --- Wrappers whose own forward needs more than tokens ---

_MODALITIES = "mm_token_type_ids"


def _candidate_classes(model: Any) -> Iterator[type]:
    """Yield classes under which the wrapper may run on `input_ids` alone, those nearest to its own first."""
    own: type = type(model)
    inputs = inspect.signature(model.forward).parameters
    required = {name for name, each in inputs.items() if each.default is each.empty and each.kind < each.VAR_POSITIONAL}
    if required <= {"input_ids"}:
        yield own
        if _MODALITIES in inputs:
            yield _with_text_modality(own)
    for path, module in model.named_modules():
        if path and isinstance(module, PreTrainedModel) and module.can_generate():
            inner: type = type(module)
            yield _delegating(own, path, inner)


@cache
def _with_text_modality(wrapper: Any) -> type:
    """Return a subclass of `wrapper` whose forward marks every token as text, as its processor would."""

    @wraps(wrapper.forward)
    def forward(self: nn.Module, input_ids: torch.Tensor, **inputs: Any) -> Any:
        # Only training needs it, but the probe must see the same mask. With a KV cache it would have to cover the past.
        if self.training or inputs.get("use_cache") is False:
            inputs.setdefault(_MODALITIES, torch.zeros_like(input_ids))
        return wrapper.forward(self, input_ids, **inputs)

    return _subclass(wrapper, {"forward": forward})


_DELEGATED = ("forward", "generate", "get_input_embeddings", "get_output_embeddings", "get_decoder")


@cache
def _delegating(wrapper: type, path: str, inner: type) -> type:
    """Return a subclass of `wrapper` that stands for the language model at `path`, and keeps the wrapper's names."""

    def delegate(method: str) -> Callable[..., Any]:
        @wraps(getattr(inner, method))
        def call(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            return getattr(self.get_submodule(path), method)(*args, **kwargs)

        return call

    members: dict[str, Any] = {method: delegate(method) for method in _DELEGATED}
    members["main_input_name"] = "input_ids"
    members["base_model"] = property(lambda self: self.get_submodule(path).base_model)
    return _subclass(wrapper, members)


def _subclass(wrapper: type, members: dict[str, Any]) -> type:
    # transformers takes a class from another module for custom code, whose keys it doesn't convert.
    return type(wrapper.__name__, (wrapper,), members | {"__module__": wrapper.__module__})


# --- Finding what the inputs never reach ---


class _Trace(TorchFunctionMode):
    """Records the parameters that a forward computes with, and those that it only asks for their dtype or device."""

    def __init__(self) -> None:
        super().__init__()
        self.used: set[torch.Tensor] = set()
        self.inspected: set[torch.Tensor] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        found = self.used if compat.tensors_in(result) else self.inspected
        found.update(each for each in compat.tensors_in((args, kwargs)) if isinstance(each, nn.Parameter))
        return result


@torch.no_grad()
def _unreached_paths(
    model: Any, tiny: Any, examples: list[dict[str, torch.Tensor]], among: list[str] | None = None
) -> list[str]:
    """List the modules and parameters of `model` without which its tiny copy gives the same logits on the examples."""
    called = set[nn.Module]()
    with ExitStack() as hooks, _Trace() as trace, seeds.keyed("wrapper"):
        for module in tiny.modules():
            hooks.enter_context(module.register_forward_pre_hook(lambda module, _: called.add(module)))
        _logits(tiny.train(), examples[0])
        logits = [_logits(tiny.eval(), inputs) for inputs in examples]
    other_end = {"input_ids": _TOKENS.where(_TOKENS.max() > _TOKENS, 3)}
    if not torch.allclose(_logits(tiny, other_end)[:, :-1], logits[0][:, :-1], atol=1e-4):
        raise CannotShrink("its tokens attend to later ones")
    for needed in (trace.used, trace.used | trace.inspected):
        paths, dropped = _paths_without(model, tiny, called, needed), copy_module(tiny)
        paths = [path for path in paths if among is None or path in among]
        drop_modules(dropped, paths)
        with suppress(CannotShrink):
            if all(torch.equal(_logits(dropped, inputs), own) for inputs, own in zip(examples, logits, strict=True)):
                return paths
    return []


def _paths_without(model: Any, tiny: Any, called: set[nn.Module], needed: set[torch.Tensor]) -> list[str]:
    """List the largest parts of `model` that, in its tiny copy, have no `called` module and no `needed` parameter."""

    def is_reached(module: nn.Module) -> bool:
        return not (called.isdisjoint(module.modules()) and needed.isdisjoint(module.parameters()))

    modules, tensors, layers = dict(tiny.named_modules()), dict(named_tensors(tiny)), set(find_layers(model))
    # The tiny model has fewer layers, so those go by their class. Text skips the ones that attend to images.
    tiny_layers = [modules[name] for name in find_layers(tiny)]
    skipped = {*map(type, tiny_layers)} - {type(layer) for layer in tiny_layers if is_reached(layer)}

    def search(module: nn.Module, prefix: str) -> Iterator[str]:
        for name, _ in module.named_parameters(prefix.rstrip("."), recurse=False):
            if name in tensors and tensors[name] not in needed:
                yield name
        for name, child in ((prefix + name, child) for name, child in module.named_children()):
            if name in layers:
                yield from [name] if type(child) in skipped else []
            elif name in modules and is_reached(modules[name]):
                yield from search(child, f"{name}.")
            elif name in modules and (child.state_dict() or isinstance(child, compat.TimmTower)):
                yield name

    return list(search(model, ""))


def _logits(tiny: Any, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
    try:
        logits: torch.Tensor = tiny(**inputs, use_cache=False, return_dict=True).logits
    except Exception as error:  # a model that isn't made for text fails in any number of ways
        raise CannotShrink(f"{type(error).__name__}: {first_line(error).rstrip('.')}") from error
    return logits
