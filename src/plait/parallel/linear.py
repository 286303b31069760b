"""A linear layer's product, for those who change how it is computed, or when its weight gets its gradient."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from plait.cpu import onednn
from plait.models import linear


class LinearImpl:
    """The three products of `y = x @ w` and its gradients, here on one rank."""

    def fprop(self, x_TM: torch.Tensor, w_MN: torch.Tensor) -> torch.Tensor:
        return onednn.matmul(x_TM, w_MN)

    def dgrad(self, y_TN: torch.Tensor, w_MN: torch.Tensor) -> torch.Tensor:
        return onednn.matmul(y_TN, w_MN.T)

    def wgrad(self, x_TM: torch.Tensor, y_TN: torch.Tensor) -> torch.Tensor:
        return onednn.matmul_transposed(x_TM, y_TN)


@dataclass(frozen=True)
class TransposedImpl(LinearImpl):
    """For a weight that is laid out as the other algorithm's, but multiplied from its other side."""

    other: LinearImpl

    def fprop(self, x_TM: torch.Tensor, w_MN: torch.Tensor) -> torch.Tensor:
        return self.other.dgrad(x_TM, w_MN.T)

    def dgrad(self, y_TN: torch.Tensor, w_MN: torch.Tensor) -> torch.Tensor:
        return self.other.fprop(y_TN, w_MN.T)

    def wgrad(self, x_TM: torch.Tensor, y_TN: torch.Tensor) -> torch.Tensor:
        return self.other.wgrad(y_TN, x_TM).T


class DeferredWeightGrad(NamedTuple):
    """A weight's gradient before it is computed. That takes no values of the weight, so ZeRO-3 needn't gather it."""

    multiplication: "LinearForward"
    weight: torch.Tensor
    states: torch.Tensor
    slopes: torch.Tensor

    def gradient(self) -> torch.Tensor:
        algorithm, states, slopes = self.multiplication.algorithm, self.states.detach(), self.slopes.detach()
        if self.multiplication.is_stored_transposed and self.multiplication.is_local:
            return algorithm.wgrad(slopes, states)  # in the weight's own order, which saves autograd a copy
        return self.multiplication.as_matrix(algorithm.wgrad(states, slopes))


class LinearForward:
    def __init__(self, layer: Any) -> None:
        self._layer = layer
        self.is_stored_transposed = linear.output_dim(layer) == 0
        self.algorithm = LinearImpl()
        self.owed: list[DeferredWeightGrad] | None = None
        """Where to note the weight's gradient, if it is put off."""

    def __call__(self, states: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        weight = self._layer.weight
        can_wait = weight.is_leaf and weight.requires_grad and not torch.is_autocast_enabled(states.device.type)
        owed = self.owed if can_wait else None
        if owed is None and self.is_local and not onednn.can_multiply(states, weight):
            return self.affine(states, weight, bias)
        return _LinearFunction.apply(states, weight, bias, self, owed)

    @property
    def is_local(self) -> bool:
        return type(self.algorithm) is LinearImpl

    def affine(self, states: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        if self.is_local:  # in one call, which rounds once
            return onednn.matmul(states, self.as_matrix(weight), bias)
        product = self.algorithm.fprop(_flat(states), self.as_matrix(weight))
        return (product if bias is None else product.add_(bias)).reshape(*states.shape[:-1], product.shape[-1])

    def as_matrix(self, weight: torch.Tensor) -> torch.Tensor:
        """From the order in which it is stored to `[inputs, outputs]`, and back."""
        return weight.T if self.is_stored_transposed else weight


def linear_forward(layer: Any) -> LinearForward:
    """It becomes the layer's forward when it is first asked for."""
    if "multiplication" not in vars(layer):
        layer.multiplication = own = LinearForward(layer)
        layer.forward = lambda input: own(input, layer.bias)
    return layer.multiplication


def enable_onednn(blocks: Iterable[Any], device: torch.device, dtype: torch.dtype) -> None:
    """Take over the products of the layers for which oneDNN may be faster."""
    for block in blocks if device.type == "cpu" and dtype == torch.float32 else ():
        for layer in block.modules():
            if linear.is_plain(layer) and onednn.is_worthwhile(layer.weight):
                linear_forward(layer)


class _LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        states: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        how: LinearForward,
        owed: list[DeferredWeightGrad] | None,
    ) -> torch.Tensor:
        ctx.weight, ctx.how, ctx.owed = weight, how, owed
        ctx.save_for_backward(states)
        return how.affine(states, weight, bias).detach()  # a view couldn't be written into

    @staticmethod
    def backward(ctx: Any, slopes: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (states,), how, of_states, of_weight = ctx.saved_tensors, ctx.how, None, None
        if ctx.needs_input_grad[0]:
            of_states = how.algorithm.dgrad(_flat(slopes), how.as_matrix(ctx.weight)).reshape(states.shape)
        debt = DeferredWeightGrad(how, ctx.weight, _flat(states), _flat(slopes))
        if ctx.owed is not None:
            ctx.owed.append(debt)
        elif ctx.needs_input_grad[1]:
            of_weight = debt.gradient()
        return of_states, of_weight, _flat(slopes).sum(0) if ctx.needs_input_grad[2] else None, None, None


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    return torch.atleast_2d(tensor).flatten(0, -2)


class WeightGradStore:
    def __init__(self, blocks: Iterable[nn.Module]) -> None:
        self._owed: dict[nn.Module, list[DeferredWeightGrad]] = {block: [] for block in blocks}
        for block, owed in self._owed.items():
            for layer in block.modules():
                if linear.is_plain(layer):
                    linear_forward(layer).owed = owed

    def take(self, blocks: Iterable[nn.Module]) -> dict[nn.Module, list[DeferredWeightGrad]]:
        """What the last backward pass through these blocks has left to do."""
        taken = {block: self._owed[block].copy() for block in blocks}
        for block in taken:
            self._owed[block].clear()
        return taken
