"""What can be read from a model's module tree: its tensors, its blocks, its backbone and its head."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from plait import compat
from plait.models.vision import get_vision, is_vision
from plait.names import enclosing, is_inside, leaf, parent

M = TypeVar("M", bound=nn.Module)

_TOKENS = "input_ids"
_DROPPED = "dropped_by_plait"


def named_tensors(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield parameters and buffers, a tied one under each of its names."""
    yield from module.named_parameters(remove_duplicate=False)
    yield from module.named_buffers(remove_duplicate=False)


def tensors_with_names(module: nn.Module) -> dict[torch.Tensor, list[str]]:
    """Map each parameter and buffer to all of its names. A tied one has several."""
    found: dict[torch.Tensor, list[str]] = {}
    for name, tensor in named_tensors(module):
        found.setdefault(tensor, []).append(name)
    return found


def wrap_like(old: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    """Return `data` as a parameter if `old` is one."""
    return nn.Parameter(data, requires_grad=old.requires_grad) if isinstance(old, nn.Parameter) else data


def get_tensor(root: nn.Module, path: str) -> torch.Tensor:
    tensor: torch.Tensor = attrgetter(path)(root)  # `get_submodule` would look each name up twice
    return tensor


def set_tensor(module: nn.Module, name: str, tensor: torch.Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(attrgetter(owner)(module) if owner else module, attribute, tensor)


def untie(module: nn.Module, name: str) -> None:
    """Give `name` a tensor of its own, in a model on the meta device."""
    tied = get_tensor(module, name)
    set_tensor(module, name, wrap_like(tied, torch.empty_like(tied)))


def map_tensors(module: nn.Module, change: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Like `Module.to`, but tensors that were tied stay tied on every device."""
    for tensor, names in tensors_with_names(module).items():
        changed = wrap_like(tensor, change(tensor))
        for name in names:
            set_tensor(module, name, changed)


def meta_copy(module: M) -> M:
    """Copy a module to the meta device, without copying any values."""
    blanks = {
        id(old): wrap_like(old, torch.empty(old.shape, dtype=old.dtype, device="meta"))
        for _, old in named_tensors(module)
    }
    return copy_module(module, blanks)


def copy_module(module: M, memo: dict[int, Any] | None = None) -> M:
    """Return `copy.deepcopy(module, memo)`, which alone spends most of its time on empty dicts of hooks."""
    return copy.deepcopy(module, empty_containers(module) | (memo or {}))


def empty_containers(root: nn.Module) -> dict[int, Any]:
    """Return a memo for `copy.deepcopy`, with a new container for each empty one among the modules' attributes."""
    values = (value for module in root.modules() for value in vars(module).values())
    return {id(value): type(value)() for value in values if type(value) in (OrderedDict, dict, set) and not value}


def drop_modules(model: nn.Module, paths: Iterable[str]) -> None:
    """Remove the tensors at or under `paths`. A module stays, empty, since a forward may still ask for its class."""
    modules, tensors = dict(model.named_modules(remove_duplicate=False)), dict(named_tensors(model))
    vars(model)[_DROPPED] = tuple(dict.fromkeys([*dropped_modules(model), *paths]))
    for path in dropped_modules(model):
        if path in modules:
            compat.clear_module(modules[path])
        elif path in tensors:
            setattr(modules[parent(path)], leaf(path), None)


def dropped_modules(model: nn.Module) -> tuple[str, ...]:
    paths: tuple[str, ...] = vars(model).get(_DROPPED, ())
    return paths


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def find_blocks(model: nn.Module) -> list[str]:
    """Name the repeated transformer blocks in order, but for those of a tower that is given images."""
    return [name for name in _all_blocks(model) if not is_vision(model, name)]


def find_tower_blocks(model: nn.Module) -> list[str]:
    return [name for name in _all_blocks(model) if is_vision(model, name)]


def _all_blocks(model: nn.Module) -> list[str]:
    if isinstance(model, nn.Sequential):
        return [name for name, layer in model.named_children() if count_parameters(layer)]
    declared, dropped = compat.block_class_names(model), dropped_modules(model)
    lists = {name: module for name, module in model.named_modules() if isinstance(module, nn.ModuleList)}
    blocks: list[str] = []
    for name, module in model.named_modules():
        is_block = isinstance(module, GradientCheckpointingLayer) or type(module).__name__ in declared
        is_block = is_block and name not in dropped
        if is_block and name.rpartition(".")[0] in lists and not (blocks and is_inside(name, blocks[-1])):
            blocks.append(name)
    lists = {name: own for name, own in lists.items() if not is_vision(model, name)}
    if not lists or not all(is_vision(model, name) for name in blocks):
        return blocks
    largest = max(lists, key=lambda name: count_parameters(lists[name]))
    children = lists[largest].named_children()
    return blocks + [f"{largest}.{index}" for index, child in children if not isinstance(child, nn.ModuleList)]


def find_layers(model: Any) -> list[str]:
    """Name the decoder's layers, which every token passes in turn, and between which a pipeline's split points lie."""
    if isinstance(model, nn.Sequential):
        return [name for name, _ in model.named_children()]
    lists: dict[str, list[str]] = {}
    for name in find_blocks(model):
        lists.setdefault(parent(name), []).append(name)
    in_decoder = set(model.get_decoder().modules())
    towers = [name for name, own in model.named_modules() if getattr(own, "main_input_name", _TOKENS) != _TOKENS]

    def merit(name: str) -> tuple[bool, bool, int]:
        holder = model.get_submodule(name)
        return holder in in_decoder, not enclosing(name, towers), count_parameters(holder)

    main = max(lists, key=merit, default="")
    return lists.get(main, [])


def get_hidden_size(model: Any) -> int:
    if isinstance(model, nn.Sequential):
        return max((min(parameter.shape) for parameter in model.parameters() if parameter.ndim > 1), default=1)
    return int(model.get_input_embeddings().weight.shape[-1])


def candidate_backbones(model: Any) -> list[str]:
    """Name the modules that may be all of the model but its head. Only the probe can tell which is."""
    names = {module: name for name, module in model.named_modules() if name}
    # A wrapper looks tokens up outside its decoder, and would do so again for each chunk of the head.
    inner, outer = model.get_decoder(), model.base_model
    is_wrapped = dropped_modules(model) or get_vision(model)
    found = [names.get(module) for module in ((outer, inner) if is_wrapped else (inner, outer))]
    # transformers finds neither if `base_model_prefix` is wrong, so try what holds the embeddings too.
    found.append(parent(names.get(model.get_input_embeddings(), "")))
    return [name for name in dict.fromkeys(found) if name]


def head_name(model: Any) -> str | None:
    head = None if isinstance(model, nn.Sequential) else model.get_output_embeddings()
    return next((name for name, module in model.named_modules() if module is head), None)


def vocabulary_size(model: Any) -> int:
    return int(model.get_input_embeddings().weight.shape[0])


def output_size(model: Any) -> int:
    """Return how many tokens the head scores. Llama 3.2 Vision has a few more that it can only read."""
    return min(vocabulary_size(model), getattr(model.get_output_embeddings(), "out_features", vocabulary_size(model)))
