"""Collectives that autograd can pass through. Each is one move in forward and its adjoint in backward."""

from collections.abc import Callable
from typing import Any

import torch

from plait.distributed.group import Group

TensorOp = Callable[[torch.Tensor], torch.Tensor]


def with_adjoint(tensor: torch.Tensor, forward: TensorOp, backward: TensorOp) -> torch.Tensor:
    return _WithAdjoint.apply(tensor, forward, backward)


def reduce_from_tp_region(partial: torch.Tensor, group: Group) -> torch.Tensor:
    """From a term on each rank to their sum on all."""
    return with_adjoint(partial, group.sum, _unchanged)


def copy_to_tp_region(shared: torch.Tensor, group: Group) -> torch.Tensor:
    """For a tensor that all ranks have, and that each uses for its own part of the work."""
    return with_adjoint(shared, _unchanged, group.sum)


def alias(tensor: torch.Tensor) -> torch.Tensor:
    """The same numbers in the same storage, as a result that may be written into."""
    return with_adjoint(tensor, _unchanged, _unchanged)


def _unchanged(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


class _WithAdjoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, forward: TensorOp, backward: TensorOp) -> torch.Tensor:
        ctx.backward_move = backward
        # Autograd forbids writing into a view that a function returns, and models do write into their inputs.
        return forward(tensor).detach()

    @staticmethod
    def backward(ctx: Any, slopes: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return ctx.backward_move(slopes), None, None
