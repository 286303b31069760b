"""What each parameter is for, which some optimizers go by. They read it from the tensor, as Megatron's do."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import nn

from plait.models.experts import is_experts
from plait.models.lora_layers import TOKEN_ROWS
from plait.models.structure import head_name, tensors_with_names
from plait.names import enclosing, leaf, parent

Role = Literal["matrix", "embedding", "head", "other"]
"""A `matrix` is the weight of a hidden linear map, or a stack of them. Norms, biases and convolutions are `other`."""

_LORA = re.compile(r"(^|\.)lora_[AB](\.|$)")


def parameter_roles(model: nn.Module) -> dict[str, Role]:
    """Return the role of each of a whole model's parameters, under each of its names."""
    modules, heads = dict(model.named_modules(remove_duplicate=False)), output_layers(model)
    return {
        name: role_of(names, tensor.ndim, modules, heads)
        for tensor, names in tensors_with_names(model).items()
        if isinstance(tensor, nn.Parameter)
        for name in names
    }


def set_role(tensor: torch.Tensor, role: Role, full_shape: Sequence[int]) -> None:
    vars(tensor).update(role=role, full_shape=torch.Size(full_shape))


def get_role(tensor: torch.Tensor) -> Role:
    """A tensor that has been given no role is judged by its shape alone."""
    return getattr(tensor, "role", "matrix" if tensor.ndim == 2 else "other")


def get_full_shape(tensor: torch.Tensor) -> torch.Size:
    return getattr(tensor, "full_shape", tensor.shape)


def output_layers(model: Any) -> list[str]:
    """Return the LM head, or the last module of an `nn.Sequential` that has a matrix."""
    if isinstance(model, nn.Sequential):
        return [parent(name) for name, own in model.named_parameters(remove_duplicate=False) if own.ndim == 2][-1:]
    return list(filter(None, [head_name(model)]))


def role_of(names: Sequence[str], ndim: int, modules: Mapping[str, nn.Module], heads: Iterable[str]) -> Role:
    """Judge a tensor by all of its names, and by the modules that they lie in."""
    owners = [modules.get(parent(name)) for name in names]
    if names[0].endswith(TOKEN_ROWS) or any(isinstance(owner, nn.Embedding | nn.EmbeddingBag) for owner in owners):
        return "embedding"
    if any(enclosing(name, heads) for name in names):
        return "head"
    kind = type(owners[0]).__name__
    if _LORA.search(names[0]):
        is_matrix = ndim in (2, 3)
    elif ndim == 3:  # a stack of vectors has two dimensions, and a convolution lies in a module of its own
        is_matrix = (owners[0] is not None and is_experts(owners[0])) or bool(re.search("Expert|Linear", kind))
    else:
        is_matrix = ndim == 2 and leaf(names[0]).endswith("weight") and not re.search("Norm|Embed", kind)
    return "matrix" if is_matrix else "other"
