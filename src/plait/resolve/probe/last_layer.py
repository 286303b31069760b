"""Finding the linear layers in the last layer that only need to run on the tokens before targets.

Of the other tokens the last attention reads the keys and values, and a loss on the targets reads nothing.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from plait.config.layout import tensor_mesh_shape
from plait.kernels.fp64 import force_fp64
from plait.models import linear
from plait.models.experts import find_experts
from plait.models.moe import find_routers, router_modules
from plait.models.structure import count_parameters, find_layers
from plait.models.tiny import random_tokens
from plait.names import enclosing, leaf
from plait.resolve.probe.cache import note_trial_error
from plait.resolve.probe.context import OtherAxes
from plait.resolve.probe.runner import ExecutionConfig, ParityRunner

_FEWEST_PARAMETERS = 2**18
"""In a smaller layer, picking the tokens costs as much as it saves."""
_LENGTH, _PROMPT = 12, 6
_ADAPTERS = ("lora_A", "lora_B")


def probe_last_layer(
    model: Any, runner: ParityRunner, execution: ExecutionConfig, others: OtherAxes, replaced: list[str]
) -> frozenset[str]:
    """Return their names within that layer. `replaced` names the modules that the user's plan replaces."""
    layout, layers = replace(others.layout, expert=1), find_layers(model)
    if layout.context > 1 or tensor_mesh_shape(layout) or execution.backbone is None or not (layers and runner.layers):
        return frozenset()
    # A router counts all tokens, for its bias and for the metrics.
    routes = any(enclosing(name, layers[-1:]) for name in [*router_modules(model), *find_routers(model)])
    last, tiny_last = model.get_submodule(layers[-1]), runner.tiny.get_submodule(runner.layers[-1])
    if routes or find_experts(last) or count_parameters(last) < _FEWEST_PARAMETERS:
        return frozenset()
    is_edited_apart = runner.layers[-1] != layers[-1] and any(enclosing(name, runner.layers[-1:]) for name in replaced)
    if is_edited_apart or not are_alike(last, tiny_last) or _repeats_linear_layers(model):
        return frozenset()  # the tiny model's last layer can't stand for the real one
    try:
        names, with_prompts = _unread_in_prompts(runner, _linears(tiny_last)), runner.with_prompts()
    except Exception as error:
        note_trial_error(error)
        return frozenset()
    stage_deps = others.stage_deps if layout.pipeline > 1 else None
    holds = names and not with_prompts.fault(execution, others.edits, layout, stage_deps, only_at_targets=names)
    return names if holds else frozenset()


def are_alike(layer: nn.Module, other: nn.Module) -> bool:
    return _linears(layer).keys() == _linears(other).keys()


def _linears(layer: nn.Module) -> dict[str, nn.Module]:
    return {name: own for name, own in layer.named_modules() if linear.is_linear(own) and leaf(name) not in _ADAPTERS}


def _repeats_linear_layers(model: nn.Module) -> bool:
    """A user may have put one module in several layers, of which a model built from the config knows nothing."""
    linears = [own for _, own in model.named_modules(remove_duplicate=False) if linear.is_linear(own)]
    return len(set(linears)) < len(linears)


def _unread_in_prompts(runner: ParityRunner, linears: dict[str, nn.Module]) -> frozenset[str]:
    """Name the layers whose outputs get a gradient from the targets, but none at all before them."""
    outputs: dict[str, torch.Tensor] = {}

    def keep(name: str, _: nn.Module, args: Any, output: torch.Tensor) -> None:
        if output.shape[:-1] == (1, _LENGTH):
            outputs[name] = output

    hooks = [own.register_forward_hook(partial(keep, name)) for name, own in linears.items() if linear.is_plain(own)]
    try:
        with force_fp64(runner.dtype):
            logits = runner.tiny(input_ids=random_tokens(runner.tiny, (1, _LENGTH)), use_cache=False).logits
    finally:
        for hook in hooks:
            hook.remove()
    read = {name: output for name, output in outputs.items() if output.requires_grad}
    loss = logits[:, _PROMPT:].square().sum()
    grads = torch.autograd.grad(loss, list(read.values()), materialize_grads=True) if read else ()
    return frozenset(name for name, grad in zip(read, grads, strict=True) if grad.any() and not grad[:, :_PROMPT].any())
