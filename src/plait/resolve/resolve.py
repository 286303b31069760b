"""What is settled on the stock model before it is built: what is refused, what is frozen, and the plan."""

import copy
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedTokenizerBase
from transformers.utils import GENERATION_CONFIG_NAME

from plait.config.layout import Layout
from plait.config.lora import Lora
from plait.cpu.dropout import find_dropouts, make_cpu_dropout
from plait.distributed.sync import all_gather_call, run_on_rank0
from plait.engine.optim import ALL_FROZEN
from plait.errors import Refusal, nearest
from plait.kernels.fp64 import at_least_fp32
from plait.kernels.fused import fusable_activations, fused_gelu
from plait.models.adapters import Adapters
from plait.models.config import open_config, tokenizer_of_adapter
from plait.models.hub import fetch, has_file
from plait.models.source import ModelRef, WeightLoader
from plait.models.structure import find_blocks, head_name, tensors_with_names
from plait.names import is_inside, matches
from plait.parallel.pipeline.partition import balanced_split_points
from plait.parallel.recompute import select_evenly
from plait.plan.plan import Plan, seal_defaults, set_tp_regions
from plait.resolve.probe.probe import cached_probe
from plait.resolve.trainable_tokens import choose_trainable_tokens, stop_tokens


def open_source(
    origin: ModelRef | nn.Module, dtype: torch.dtype, lora: Lora | None, labels: int | None, tokenizer: Any, seed: int
) -> WeightLoader:
    """An adapter that is continued brings its tokenizer, unless there is another."""
    adapter = lora.adapter if lora else None
    adapters_own = tokenizer_of_adapter(adapter, isinstance(origin, ModelRef) and origin.trust_remote_code)
    origin = with_adapter_vocabulary(origin, adapters_own) if isinstance(origin, ModelRef) else origin
    source = WeightLoader(origin, dtype, at_least_fp32(dtype), labels)
    if (tokenizer := adapters_own if tokenizer is None else tokenizer) is not None:
        _take_tokenizer(source, tokenizer, _stops_of(adapter) if adapter else [])
    if lora is not None:
        source.apply_lora(lora, seed)
        choose_trainable_tokens(source, lora.train_tokens)
    if labels is not None and (head := head_name(source.hf_model)):
        for tensor, names in tensors_with_names(source.hf_model).items():
            if all(is_inside(name, head) for name in names):
                tensor.requires_grad_(False)  # a classifier has no use for it
    return source


def with_adapter_vocabulary(origin: ModelRef, tokenizer: Any | None) -> ModelRef:
    """With rows for the tokens that an adapter's tokenizer has added to the model's own."""
    if tokenizer is None:
        return origin
    config = open_config(origin.name, origin.revision, origin.trust_remote_code, origin.config)
    text = config.get_text_config(decoder=True)
    if len(tokenizer) <= text.vocab_size or len(tokenizer) <= len(origin.tokenizer() or ()):
        return origin
    edits: dict[str, Any] = {"vocab_size": len(tokenizer)}
    edits = edits if text is config else {"text_config": origin.config.get("text_config", {}) | edits}
    return replace(origin, config={**origin.config, **edits})


def _stops_of(adapter: str) -> list[int]:
    name = os.path.expanduser(adapter)  # noqa: PTH111
    file = has_file(name, GENERATION_CONFIG_NAME, None) and fetch(name, GENERATION_CONFIG_NAME, revision=None)
    return _listed(json.loads(file.read_bytes()).get("eos_token_id")) if file else []


def _listed(stops: list[int] | int | None) -> list[int]:
    return stops if isinstance(stops, list) else [] if stops is None else [stops]


def _take_tokenizer(source: WeightLoader, tokenizer: Any, more_stops: list[int]) -> None:
    if not (isinstance(tokenizer, PreTrainedTokenizerBase) and hasattr(source.hf_model, "generation_config")):
        raise Refusal("tokenizer= takes what AutoTokenizer.from_pretrained returns, for a language model.")
    source.tokenizer = copy.deepcopy(tokenizer)
    source.hf_model.generation_config = config = copy.deepcopy(source.hf_model.generation_config)
    stops = list(dict.fromkeys([*_listed(config.eos_token_id), *more_stops, *stop_tokens(tokenizer)]))
    config.eos_token_id = stops if stops[1:] else next(iter(stops), None)


def make_plan(model: Any, layout: Layout, device: torch.device, edit: Callable[[Plan], object] | None) -> Plan:
    """The built-in plan, edited by the user's function."""
    plan = Plan([name for name, _ in model.named_modules() if name], copy.deepcopy(getattr(model, "config", None)))
    for name in fusable_activations(model):
        plan[name].replace(fused_gelu)
    for name in find_dropouts(model) if device.type == "cpu" else ():
        plan[name].replace(make_cpu_dropout)
    for name in select_evenly(find_blocks(model), layout.recompute or 0):
        plan[name].recompute()
    for name in balanced_split_points(model, layout):
        plan[name].cut()
    seal_defaults(plan)
    if edit is not None:
        if not callable(edit):
            raise Refusal("plan= takes a function that gets the built-in Plan and edits it.")
        if layout.tensor > 1:
            set_tp_regions(
                plan, run_on_rank0("Engine", lambda: cached_probe(model, plan, replace(layout, pipeline=1)).tensor.regions)
            )
        tables = all_gather_call("Engine", lambda: _edited(plan, edit))
        if len(set(tables)) > 1:
            raise Refusal("The plan differs between ranks. Its function must make the same edits on all of them.")
    return plan


def _edited(plan: Plan, edit: Callable[[Plan], object]) -> str:
    edit(plan)
    return str(plan)


def freeze_parameters(model: nn.Module, globs: str | Sequence[str]) -> None:
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for glob in [globs] if isinstance(globs, str) else globs:
        names = [name for name in parameters if fnmatchcase(name, glob) or matches(name, f"{glob}.**")]
        if not names:
            raise Refusal(
                f"model.freeze has {glob!r}, which matches no parameter. "
                f"The nearest names are {nearest(glob, parameters, most=3)}."
            )
        for name in names:
            parameters[name].requires_grad_(False)


def refuse_if_all_frozen(model: nn.Module, adapters: Adapters | None) -> None:
    if not (adapters or any(parameter.requires_grad for parameter in model.parameters())):
        raise Refusal(ALL_FROZEN)


def refuse_unsupported_config(model: Any, layout: Layout) -> None:
    settings = {} if isinstance(model, nn.Sequential) else vars(model.config.get_text_config(decoder=True))
    for key in ("layerdrop", "decoder_layerdrop"):
        if settings.get(key) and layout.ranks > 1:
            raise Refusal(f"With {key}, ranks would skip different blocks. Set model.config.{key}=0.")
    if (every := settings.get("rescale_every")) and (layout.pipeline > 1 or every < len(find_blocks(model))):
        raise Refusal("With rescale_every, evaluating would rewrite the weights. Set model.config.rescale_every=0.")
