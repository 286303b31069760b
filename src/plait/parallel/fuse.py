"""Fusing neighbours. Each module stays where the model's own forward calls it, and only its work moves."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from plait.errors import Refusal
from plait.kernels.fp64 import force_fp64
from plait.models import linear
from plait.models.structure import get_tensor
from plait.names import parent
from plait.parallel.linear import linear_forward
from plait.parallel.sharding import ParamSpec, ShardingTable, concatenate
from plait.plan.edits import Edits, Fuse, Recompute, Split
from plait.plan.plan import of_kind


def check_fusions(edits: Edits, modules: Mapping[str, nn.Module]) -> None:
    fusions = _fusions(edits)
    counts = Counter(name for names in fusions for name in names)
    if twice := [name for name, count in counts.items() if count > 1]:
        raise Refusal(f"The plan fuses {twice[0]} twice. Name it in one fuse.")
    for name, edit in edits:
        if name in counts and edit == Recompute():
            raise Refusal(f"The plan fuses {name} and also recomputes it alone. Recompute {parent(name)} instead.")
        if name in counts and isinstance(edit, Split) and edit.dim != linear.output_dim(modules[name]):
            raise Refusal(f"The plan fuses {name}, which is split along its inputs. Fuse the layers before it.")
    for names in fusions:
        first, *others = (modules[name] for name in names)
        alike = [linear.is_linear(other) and type(other) is type(first) for other in others]
        if linear.is_linear(first) and all(alike):
            if any(linear.in_features(other) != linear.in_features(first) for other in others):
                raise Refusal(f"The plan fuses {', '.join(names)}, whose inputs differ in width. Fuse only siblings.")
        elif not linear.is_linear(first) or others[1:] or _is_no_activation(others[0]):
            kinds = ", ".join(f"{name} ({type(modules[name]).__name__})" for name in names)
            raise Refusal(f"The plan fuses {kinds}. It takes linear layers of one kind, or one and its activation.")
        elif first.bias is None:
            raise Refusal(f"The plan fuses {names[0]} with its activation, but it has no bias. Drop that fuse.")


def fuse_modules(edits: Edits, tree: nn.Module, modules: Mapping[str, nn.Module], table: ShardingTable) -> None:
    for names in _fusions(edits):
        members: list[Any] = [modules[name] for name in names]
        if linear.is_linear(members[1]):
            entries = {get_tensor(tree, entry.path): entry for entry in table.values()}
            _join_weights(members, [entries[member.weight] for member in members], table)
            _OneProduct(members)
        else:
            _move_bias(*members)


def _is_no_activation(module: nn.Module) -> bool:
    """Backward runs the activation again, so it can have neither parameters nor randomness."""
    return bool(list(module.parameters())) or any(
        isinstance(inner, nn.Dropout | nn.RReLU) for inner in module.modules()
    )


def _fusions(edits: Edits) -> list[list[str]]:
    return [[f"{name}.{member}" for member in fuse.members] for name, fuse in of_kind(edits, Fuse)]


def _join_weights(layers: list[Any], entries: list[ParamSpec], table: ShardingTable) -> None:
    """The first layer gets all weights as one parameter. The table still tells them apart."""
    if tied := [entry.name for entry in entries if entry.aliases]:
        raise Refusal(f"The plan fuses {tied[0]}, which is tied to another tensor. Leave it out.")
    dim = linear.output_dim(layers[0])
    table.update({spec.name: spec for spec in concatenate(entries, dim)})
    joined = torch.cat([layer.weight.detach() for layer in layers], dim)
    trains = any(layer.weight.requires_grad for layer in layers)
    for layer in layers:
        layer.fused_outputs, layer.weight = linear.out_features(layer), None
    layers[0].weight = nn.Parameter(joined, requires_grad=trains)


class _OneProduct:
    """The layer that is called first multiplies for all, and the others pick up their columns."""

    def __init__(self, layers: list[Any]) -> None:
        self._layers, self._multiply = layers, linear_forward(layers[0])
        self._waiting: dict[int, torch.Tensor] = {}
        for number, layer in enumerate(layers):
            layer.forward = lambda states, number=number: self._output(number, states)

    def _output(self, number: int, states: torch.Tensor) -> torch.Tensor:
        if number not in self._waiting:
            widths = [layer.fused_outputs for layer in self._layers]
            product = self._multiply(states, self._bias(states))
            self._waiting = dict(enumerate(product.split(widths, dim=-1)))
        return self._waiting.pop(number)

    def _bias(self, states: torch.Tensor) -> torch.Tensor | None:
        if all(layer.bias is None for layer in self._layers):
            return None
        return torch.cat(
            [states.new_zeros(one.fused_outputs) if one.bias is None else one.bias for one in self._layers]
        )


def _move_bias(layer: Any, activation: Any) -> None:
    activate, multiply = activation.forward, linear_forward(layer)
    layer.forward = lambda states: multiply(states, None)
    activation.forward = lambda product: _BiasAndActivation.apply(product, layer.bias, activate)


class _BiasAndActivation(torch.autograd.Function):
    """Keeps only the product for backward, however many steps the activation is spelled out in."""

    @staticmethod
    def forward(
        ctx: Any, product: torch.Tensor, bias: torch.Tensor, activate: Callable[[torch.Tensor], torch.Tensor]
    ) -> torch.Tensor:
        ctx.activate = activate
        ctx.save_for_backward(product, bias)
        return activate(product + bias)

    @staticmethod
    def backward(ctx: Any, slopes: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
        product, bias = ctx.saved_tensors
        with torch.enable_grad(), force_fp64(product.dtype):
            shifted = (product + bias).detach().requires_grad_()
            (slopes,) = torch.autograd.grad(ctx.activate(shifted.clone()), shifted, slopes)
        return slopes, slopes.flatten(0, -2).sum(0), None
