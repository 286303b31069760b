"""A faster backward pass for experts whose weights are stacked in one parameter.

transformers takes `stack[expert]` in a loop, and the backward of each such index fills a tensor of the whole stack's
size, so its time grows with the square of the number of experts. One `unbind` gives the same values and gradients.
"""

from functools import cache
from typing import Any

import torch
from torch import nn

from plait.kernels.override import Forward, SubstituteFunctions, wrap_forward


def unbind_expert_weights(experts: nn.Module) -> None:
    """Make `stack[expert]` in the module's forward read from a single `unbind` of the stack."""

    def wrapper(forward: Forward) -> Forward:
        def with_unbound_weights(*args: Any, **kwargs: Any) -> Any:
            stacks = {stack for stack in experts.parameters(recurse=False) if stack.requires_grad}
            if not (stacks and torch.is_grad_enabled()):
                return forward(*args, **kwargs)
            unbind = cache(torch.unbind)

            def getitem(tensor: torch.Tensor, index: Any) -> torch.Tensor:
                is_one_expert = tensor in stacks and _is_scalar_index(index) and torch.is_grad_enabled()
                return unbind(tensor)[index] if is_one_expert else tensor[index]

            with SubstituteFunctions({torch.Tensor.__getitem__: getitem}):
                return forward(*args, **kwargs)

        return with_unbound_weights

    wrap_forward(experts, wrapper)


def _is_scalar_index(index: Any) -> bool:
    return type(index) is int or (torch.is_tensor(index) and index.ndim == 0 and index.dtype == torch.long)
