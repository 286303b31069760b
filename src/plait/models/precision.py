"""Which of a model's tensors stay in fp32 when it computes in 16 bits."""

import copy
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from plait import compat
from plait.models.structure import (
    tensors_with_names,
)
from plait.models.tiny import make_tiny_model, random_tokens, silence_transformers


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
