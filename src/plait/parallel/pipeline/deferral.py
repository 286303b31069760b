"""Putting off the gradients of linear layers' weights, which no other stage waits for, into time that would be idle."""

from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from plait.models import linear


class Owed(NamedTuple):
    """Paying needs no values of the weight, so ZeRO-3 needn't gather it again."""

    weight: torch.Tensor
    is_transposed: bool
    states: torch.Tensor
    slopes: torch.Tensor

    def pay(self) -> None:
        states, slopes = (each.detach().reshape(-1, each.shape[-1]) for each in (self.states, self.slopes))
        self.weight.backward(states.T @ slopes if self.is_transposed else slopes.T @ states)


class Deferral:
    def __init__(self, blocks: Iterable[nn.Module]) -> None:
        self._owed: dict[nn.Module, list[Owed]] = {block: [] for block in blocks}
        for block, owed in self._owed.items():
            for layer in block.modules():
                if linear.is_plain(layer):
                    layer.forward = partial(_product, layer, owed)

    def take(self, blocks: Iterable[nn.Module]) -> dict[nn.Module, list[Owed]]:
        """What the last backward pass through these blocks has left to do."""
        taken = {block: self._owed[block].copy() for block in blocks if block in self._owed}
        for block in taken:
            self._owed[block].clear()
        return taken


def _product(layer: Any, owed: list[Owed], states: torch.Tensor) -> torch.Tensor:
    if layer.weight.is_leaf and layer.weight.requires_grad and not torch.is_autocast_enabled(states.device.type):
        return _Product.apply(states, layer.weight, layer.bias, bool(linear.output_dim(layer)), owed)
    return type(layer).forward(layer, states)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        states: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        is_transposed: bool,
        owed: list[Owed],
    ) -> torch.Tensor:
        ctx.weight, ctx.is_transposed, ctx.owed = weight, is_transposed, owed
        ctx.save_for_backward(states)
        return nn.functional.linear(states, weight.T if is_transposed else weight, bias).detach()  # so as to be no view

    @staticmethod
    def backward(ctx: Any, slopes: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        ctx.owed.append(Owed(ctx.weight, ctx.is_transposed, ctx.saved_tensors[0], slopes))
        needs_states, _, needs_bias, *_ = ctx.needs_input_grad
        of_states = slopes @ (ctx.weight.T if ctx.is_transposed else ctx.weight) if needs_states else None
        return of_states, None, slopes.reshape(-1, slopes.shape[-1]).sum(0) if needs_bias else None, None, None
