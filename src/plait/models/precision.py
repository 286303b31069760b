"""The tensors that transformers keeps in fp32 in a model of 16 bits, such as a router's weight and bias."""

import copy
from contextlib import suppress

import torch
from torch import nn
from transformers import PreTrainedModel

from plait import compat
from plait.models.tree import tensors_with_names
from plait.models.twin import quiet


def kept_in_fp32(model: nn.Module, dtype: torch.dtype) -> frozenset[str]:
    """By name, as `from_pretrained` has them: those that the class lists, and those that it builds in fp32."""
    if dtype.itemsize >= 4 or not isinstance(model, PreTrainedModel):
        return frozenset()
    built = set()
    with suppress(Exception), quiet(), torch.device("meta"):  # a user's own subclass may take other arguments
        narrow = compat.construct(type(model), copy.deepcopy(model.config), dtype)
        built = {name for name, tensor in narrow.state_dict().items() if tensor.dtype == torch.float32}
    is_listed = compat.listed_for_fp32(model, dtype)
    return frozenset(
        name
        for tensor, names in tensors_with_names(model).items()
        if tensor.is_floating_point() and (names[0] in built or is_listed(names[0]))
        for name in names
    )
