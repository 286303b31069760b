"""Experts whose weights lie in one stack, with one gradient for all of them.

Stock code takes `stack[expert]` in a loop, and the backward of each fills a tensor of the whole stack's size. So its
time grows with the square of the number of experts. Pieces of one `unbind` have the same values and gradients.
"""

from functools import cache
from typing import Any

import torch
from torch import nn

from plait.kernels.override import intercepting


def unbind_expert_weights(experts: nn.Module) -> None:
    forward = experts.forward

    def unstacking(*args: Any, **kwargs: Any) -> Any:
        stacks = {stack for stack in experts.parameters(recurse=False) if stack.requires_grad}
        if not (stacks and torch.is_grad_enabled()):
            return forward(*args, **kwargs)
        pieces = cache(torch.unbind)

        def pick(tensor: torch.Tensor, index: Any) -> torch.Tensor:
            is_piece = tensor in stacks and _is_one_number(index) and torch.is_grad_enabled()
            return pieces(tensor)[index] if is_piece else tensor[index]

        with intercepting({torch.Tensor.__getitem__: pick}):
            return forward(*args, **kwargs)

    experts.forward = unstacking


def _is_one_number(index: Any) -> bool:
    return type(index) is int or (torch.is_tensor(index) and index.ndim == 0 and index.dtype == torch.long)
