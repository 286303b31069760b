"""Initialising weights and computed buffers with the model's own `_init_weights`, alike under every layout."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from plait import compat, seeds
from plait.errors import Refusal
from plait.models.structure import find_blocks, named_tensors, set_tensor, wrap_like
from plait.names import enclosing, is_inside


def init_tensors(model: Any, names: Iterable[str], seed: int) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the full initial values of some tensors of a model on the meta device.

    One block exists at a time, and each tensor outside the blocks on its own. A value depends on the seed and
    the names of its modules alone.
    """
    blocks = find_blocks(model)
    units: dict[str, list[str]] = {}
    for name in names:
        units.setdefault(enclosing(name, blocks) or name, []).append(name)
    for unit, wanted in units.items():
        yield from _init_unit(model, unit, wanted, seed).items()


@torch.no_grad()
def _init_unit(model: Any, unit: str, wanted: list[str], seed: int) -> dict[str, torch.Tensor]:
    before = dict(named_tensors(model))
    # One call may draw several of a block's tensors from one stream, so a block is drawn whole or not at all.
    draws = any(isinstance(before[name], nn.Parameter) for name in wanted)
    placeholders = {
        name: _placeholder(before[name]) for name in before if (is_inside(name, unit) if draws else name in wanted)
    }
    for name, placeholder in placeholders.items():
        set_tensor(model, name, placeholder)
    try:
        for name, module, owner in _children_first(model, "", model, unit):
            with seeds.keyed(seed, "weights", unit, name):
                compat.init_weights(owner, module)
        after = dict(named_tensors(model))
    finally:
        for name, tensor in named_tensors(model):
            if name in before and tensor is not before[name]:
                set_tensor(model, name, before[name])
    for name in wanted:
        if _is_unfilled(after[name], placeholders[name]):
            raise Refusal(
                f"{name} isn't in the model's weights, and its initialiser gives it no value. "
                "Build the model in Python and hand it to plait.Engine."
            )
    return {name: after[name].detach() for name in wanted}


def _placeholder(tensor: torch.Tensor) -> torch.Tensor:
    # Parameters are drawn in fp32 at every precision, so that precisions start from the same weights.
    floating = tensor.is_floating_point()
    dtype = torch.float32 if floating and isinstance(tensor, nn.Parameter) else tensor.dtype
    return wrap_like(tensor, torch.full(tensor.shape, torch.nan if floating else 0, dtype=dtype))


def _is_unfilled(value: torch.Tensor, placeholder: torch.Tensor) -> bool:
    if value.is_floating_point():
        return bool(value.isnan().any())
    return value is placeholder and not compat.tensor_version(value) and not value.any()


def _children_first(
    module: nn.Module, name: str, owner: nn.Module, unit: str
) -> Iterator[tuple[str, nn.Module, nn.Module]]:
    """Yield the modules inside `unit` and above it, each with the nearest model, whose initialiser applies."""
    owner = module if isinstance(module, PreTrainedModel) else owner
    for child_name, child in module.named_children():
        path = f"{name}.{child_name}" if name else child_name
        if is_inside(path, unit) or is_inside(unit, path):
            yield from _children_first(child, path, owner, unit)
    yield name, module, owner
