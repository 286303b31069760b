"""The edits that change what a model computes: LoRA, the plan's `replace`, and the user's extra heads.

They come before `parallelize`, and their result is the reference that the probe holds `parallelize` to.
"""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from plait import compat, seeds
from plait.compat import experts as hf_experts
from plait.distributed.mesh import MeshShape
from plait.errors import Refusal, list_some
from plait.kernels.experts import GROUPED_EXPERTS
from plait.kernels.override import Forward, intercept, wrap_forward
from plait.models.adapters import Adapters
from plait.models.built import refuse_gradient_hooks
from plait.models.experts import is_experts
from plait.models.lora_layers import get_trainable_tokens
from plait.models.moe import MoELayer, find_moe_layers, find_routers, has_balancing_loss
from plait.models.param_roles import output_layers
from plait.models.structure import (
    empty_containers,
    find_blocks,
    find_layers,
    get_hidden_size,
    get_tensor,
    head_name,
    named_tensors,
    set_tensor,
    tensors_with_names,
)
from plait.names import parent
from plait.parallel.sharding import ParamSpec, ShardingTable
from plait.plan.edits import Factory


class ModuleMap(dict[str, nn.Module]):
    """Maps each module name of the Hugging Face model to the module that now has its role, even inside a wrapper."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.wrapped: dict[str, nn.Module] = {}
        """The original modules that live on inside their replacements."""

    def innermost(self, name: str) -> nn.Module:
        return self.wrapped.get(name, self[name])


@dataclass(frozen=True)
class Architecture:
    """What is read from a model's structure before replacements can hide it. Modules are given by name."""

    blocks: list[str]
    layers: list[str]
    """The modules between which a pipeline can be split."""
    head: str | None
    hidden_size: int
    routers: dict[str, int]
    """The routers that the balancing loss reads, each with the index of the logits in its output."""
    moe_layers: list[MoELayer]
    output_layers: list[str]

    @classmethod
    def of(cls, model: Any) -> "Architecture":
        is_balanced = not isinstance(model, nn.Sequential) and has_balancing_loss(model)
        routers = find_routers(model) if is_balanced else {}
        blocks, layers = find_blocks(model), find_layers(model)
        hidden_size, moe_layers = get_hidden_size(model), find_moe_layers(model)
        return cls(blocks, layers, head_name(model), hidden_size, routers, moe_layers, output_layers(model))


@dataclass(frozen=True)
class EditedModel:
    """A model as it is to be trained, still whole."""

    tree: Any
    """A module with the children `model` and `heads`, so that its tensors have the paths that the root gives them."""
    modules: ModuleMap
    architecture: Architecture
    names: dict[str, list[str]]
    """By path, each tensor's names in checkpoints and exports. A tied tensor has several."""
    new: set[str]
    """The paths of the tensors that replacements and heads have brought."""
    saved: set[str]
    """The names that a `state_dict()` has."""

    def clone(self) -> "EditedModel":
        return copy.deepcopy(self, empty_containers(self.tree))

    def replicated_table(self, mesh: MeshShape) -> ShardingTable:
        """Return the sharding table in which every rank holds every tensor whole."""
        return {
            names[0]: ParamSpec.replicated(names, get_tensor(self.tree, path), path, names[0] in self.saved, mesh)
            for path, names in self.names.items()
        }


def edit_model(
    model: Any,
    adapters: Adapters | None,
    factories: Mapping[str, Factory],
    heads: Mapping[str, nn.Module],
    seed: int,
) -> EditedModel:
    """Attach LoRA and then replace modules, in place, while keeping track of each tensor's original name."""
    architecture = Architecture.of(model)
    if adapters:
        adapters.attach(model)
        for module in map(model.get_submodule, dict.fromkeys(map(parent, adapters.parameters))):
            wrap_forward(module, partial(_with_merged_weights, module))
    original, saved = tensors_with_names(model), set(model.state_dict())
    modules = replace_modules(model, factories, seed)

    refuse_gradient_hooks(nn.ModuleDict(heads))
    if heads and isinstance(model, nn.Sequential):
        raise Refusal("heads= is for a language model's hidden state. Make the head a layer of the nn.Sequential.")
    tree = nn.ModuleDict({"model": model, "heads": nn.ModuleDict(copy.deepcopy(dict(heads)))})
    saved |= {path.removeprefix("model.") for path in tree.state_dict()}

    present = tensors_with_names(tree)
    _refuse_lost_tensors(original, present, saved)
    names = {
        paths[0]: original.get(tensor) or [path.removeprefix("model.") for path in paths]
        for tensor, paths in present.items()
    }
    new = {paths[0] for tensor, paths in present.items() if tensor not in original}
    return EditedModel(tree, modules, architecture, names, new, saved)


def _with_merged_weights(module: Any, forward: Forward) -> Forward:
    return partial(_run_with_merged_weights, module, forward)  # no closure, which `deepcopy` would share


def _run_with_merged_weights(module: Any, forward: Forward, *args: Any, **kwargs: Any) -> Any:
    """Show a module's own code its weights plus LoRA's update, as peft does.

    That serves routers, which are small, and the experts of the probe's reference. Grouped products add their own term.
    """
    if is_experts(module) and hf_experts.get_implementation(module) == GROUPED_EXPERTS:
        return forward(*args, **kwargs)
    merged = module.lora_adapter.merged_weights(module)
    return compat.call_with_tensors(module, merged, lambda: forward(*args, **kwargs))


def replace_modules(model: nn.Module, factories: Mapping[str, Factory], seed: int) -> ModuleMap:
    """Put `factory(old)` in each named module's place. Inner modules go first, so a factory sees them replaced."""
    modules = ModuleMap(model.named_modules())
    for name in sorted(factories, key=lambda name: (-name.count("."), name)):
        old = model.get_submodule(name)
        old_tensors = dict(named_tensors(old))
        with seeds.keyed(seed, "replace", name):
            new = factories[name](old)
        if not isinstance(new, nn.Module):
            raise Refusal(f"The plan's replacement for {name} is a {type(new).__name__}; return an nn.Module.")
        # A new tensor with the name and shape of an old one stands for it, and so gets its values and its ties.
        kept = set(old_tensors.values())
        for tensor_name, tensor in list(named_tensors(new)):
            namesake = old_tensors.get(tensor_name)
            if tensor not in kept and namesake is not None and namesake.shape == tensor.shape:
                set_tensor(new, tensor_name, namesake)
        model.set_submodule(name, new)
        modules[name] = new
        if old in new.modules():
            modules.wrapped[name] = old
    return modules


def enable_trainable_tokens(model: nn.Module, device: torch.device) -> None:
    """Make LoRA's trained token rows take effect. An edited model needs this before it runs, and after any sharding."""
    for module in model.modules():
        if tokens := get_trainable_tokens(module):
            tokens.build_indices(device)
            if isinstance(module, nn.Embedding):
                intercept(module, {nn.functional.embedding: tokens.embedding})


def _refuse_lost_tensors(
    original: dict[torch.Tensor, list[str]], present: dict[torch.Tensor, list[str]], saved: set[str]
) -> None:
    if lost := [names[0] for tensor, names in original.items() if tensor not in present and names[0] in saved]:
        raise Refusal(
            f"The plan's replacements drop {list_some(lost)}, so no stock model could be exported. "
            "Keep the old module or its parameters inside the new one."
        )
    for tensor, paths in present.items():
        if tensor not in original and tensor.is_meta:
            raise Refusal(
                f"{paths[0].removeprefix('model.')} is new and has no values. "
                "Make it on the CPU, not from the old module's tensors."
            )
