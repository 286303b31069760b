"""Fusions: the plan's, of sibling projections or of a bias and its activation, and on the CPU norms and SwiGLU.

Each module stays where the model's own forward calls it, and only its work moves.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers.activations import SiLUActivation

from plait import compat, fast_paths
from plait.errors import Refusal
from plait.fast_paths import FastPath
from plait.kernels.fp64 import force_fp64
from plait.kernels.override import replace_forward
from plait.kernels.pointwise import RMSNorm, as_rms_norm, fuse_rms_norm, fuse_silu_gate
from plait.models import linear
from plait.models.dora import get_dora_adapter
from plait.models.lora_layers import in_weight_order
from plait.models.structure import get_tensor
from plait.names import parent
from plait.parallel.linear import linear_forward
from plait.parallel.sharding import ParamSpec, ShardingTable, concatenate
from plait.plan.edits import Edits, Fuse, Recompute, Split
from plait.plan.plan import of_kind

_FEWEST_PARAMETERS = 2**19
"""In smaller blocks, the Python around a fused norm, gate or adapter takes longer than the passes that it saves."""


def check_fusions(edits: Edits, modules: Mapping[str, nn.Module]) -> None:
    """Refuse the fusions that the modules' types and shapes rule out. The probe tries the others."""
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
        elif not linear.is_linear(first) or others[1:] or not _is_activation(others[0]):
            kinds = ", ".join(f"{name} ({type(modules[name]).__name__})" for name in names)
            raise Refusal(f"The plan fuses {kinds}. It takes linear layers of one kind, or one and its activation.")
        elif first.bias is None:
            raise Refusal(f"The plan fuses {names[0]} with its activation, but it has no bias. Drop that fuse.")


def fuse_modules(edits: Edits, root: nn.Module, modules: Mapping[str, nn.Module], table: ShardingTable) -> None:
    """Apply the `Fuse` edits, and record in the table where each fused weight now lies."""
    for names in _fusions(edits):
        members: list[Any] = [modules[name] for name in names]
        if linear.is_linear(members[1]):
            specs = {get_tensor(root, spec.path): spec for spec in table.values()}
            _fuse_linears(members, [specs[member.weight] for member in members], table)
        else:
            _fuse_bias_activation(*members)


def stock_modules(modules: Iterable[nn.Module]) -> Iterator[nn.Module]:
    """Yield the modules and those inside them, up to a user's own code, which may take second derivatives."""
    for module in filter(_is_stock, modules):
        yield module
        if "forward" not in vars(module):  # a patch may intercept the functions that they call
            yield from stock_modules(module.children())


def should_fuse_adapters(device: str, recomputes: bool, block_parameters: int) -> bool:
    """A GPU without compiled blocks mostly waits for Python, so there it pays only by shortening the recomputation."""
    return (device == "cpu" or recomputes) and block_parameters >= _FEWEST_PARAMETERS


def should_fuse_pointwise(device: str, dtype: torch.dtype, block_parameters: int) -> bool:
    return device == "cpu" and dtype.itemsize >= 4 and block_parameters >= _FEWEST_PARAMETERS


def fuse_pointwise(modules: Iterable[nn.Module]) -> None:
    """Fuse the RMSNorms and SwiGLUs among the modules. A norm whose statistics span ranks has its forward patched."""
    for module in modules:
        if "forward" not in vars(module) and (fused := fusable_norm(module)):
            fuse_rms_norm(module, fused)
            fast_paths.record_run(FastPath.FUSED_POINTWISE)
        elif (silu := fusable_gate(module)) and "forward" not in vars(silu):
            fuse_silu_gate(silu)
            fast_paths.record_run(FastPath.FUSED_POINTWISE)


def fusable_norm(module: nn.Module) -> RMSNorm | None:
    return as_rms_norm(module) if _is_stock(module) and "Norm" in type(module).__name__ else None


def fusable_gate(module: nn.Module) -> nn.Module | None:
    """Return the activation of an MLP that has nothing but linear layers, SiLU and dropout."""
    others = [child for child in module.children() if not (linear.is_linear(child) or isinstance(child, nn.Dropout))]
    # A hook may want the gradient of the activation's output, which the fused product passes by.
    is_silu = len(others) == 1 and type(others[0]) in (nn.SiLU, SiLUActivation) and not compat.has_hooks(others[0])
    return others[0] if is_silu and _is_stock(module) and any(map(linear.is_linear, module.children())) else None


def _is_stock(module: nn.Module) -> bool:
    return type(module).__module__.startswith(("torch.", "transformers."))


def _fusions(edits: Edits) -> list[list[str]]:
    return [[f"{name}.{member}" for member in fuse.members] for name, fuse in of_kind(edits, Fuse)]


def _is_activation(module: nn.Module) -> bool:
    """Backward runs the activation again, so it can have neither parameters nor randomness."""
    is_random = any(isinstance(inner, nn.Dropout | nn.RReLU) for inner in module.modules())
    return not is_random and not list(module.parameters())


def _fuse_linears(layers: list[Any], specs: list[ParamSpec], table: ShardingTable) -> None:
    """The first layer gets all the weights as one parameter. The table still tells them apart."""
    if tied := [spec.name for spec in specs if spec.aliases]:
        raise Refusal(f"The plan fuses {tied[0]}, which is tied to another tensor. Leave it out.")
    dim = linear.output_dim(layers[0])
    table.update({spec.name: spec for spec in concatenate(specs, dim)})
    weight = torch.cat([layer.weight.detach() for layer in layers], dim)
    requires_grad = any(layer.weight.requires_grad for layer in layers)
    fused = _FusedLinear(layers)
    for index, layer in enumerate(layers):
        linear_forward(layer).fused = partial(fused.output, index)
        layer.weight = None
        if adapter := get_dora_adapter(layer):
            adapter.base_weight, adapter.base_forward = fused.weight_of, fused.forward_of
    layers[0].weight = nn.Parameter(weight, requires_grad=requires_grad)


class _FusedLinear:
    """The layer that is called first runs one GEMM for all, and the others pick up their columns of it."""

    def __init__(self, layers: list[Any]) -> None:
        self._layers, self._first = layers, linear_forward(layers[0])
        self._widths = [linear.out_features(layer) for layer in layers]
        self._pending: dict[int, torch.Tensor] = {}

    def output(self, index: int, input: torch.Tensor) -> torch.Tensor:
        if index not in self._pending:
            output = self._first.multiply(input, self._bias(input))
            self._pending = dict(enumerate(output.split(self._widths, dim=-1)))
        return self._pending.pop(index)

    def weight_of(self, layer: Any) -> torch.Tensor:
        """Return one layer's part of the weight, as [out, in]."""
        return in_weight_order(layer, self._layers[0].weight).split(self._widths)[self._layers.index(layer)]

    def forward_of(self, layer: Any, input: torch.Tensor) -> torch.Tensor:
        """Return one layer's output for an input that its siblings don't get."""
        return self._first.multiply(input, self._bias(input)).split(self._widths, dim=-1)[self._layers.index(layer)]

    def _bias(self, input: torch.Tensor) -> torch.Tensor | None:
        if all(layer.bias is None for layer in self._layers):
            return None
        pairs = zip(self._layers, self._widths, strict=True)
        return torch.cat([input.new_zeros(width) if layer.bias is None else layer.bias for layer, width in pairs])


def _fuse_bias_activation(layer: Any, activation: nn.Module) -> None:
    def forward(input: torch.Tensor) -> torch.Tensor:
        return _BiasActivation.apply(input, layer.bias, activate)

    linear_forward(layer).skip_bias_add = True
    if adapter := get_dora_adapter(layer):
        adapter.bias_factor = 0.0
    activate = replace_forward(activation, forward)


class _BiasActivation(torch.autograd.Function):
    """Saves only its input for backward, however many operations the activation is spelled out in."""

    @staticmethod
    def forward(
        ctx: Any, input: torch.Tensor, bias: torch.Tensor, activate: Callable[[torch.Tensor], torch.Tensor]
    ) -> torch.Tensor:
        ctx.activate = activate
        ctx.save_for_backward(input, bias)
        return activate(input + bias)

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
        input, bias = ctx.saved_tensors
        with torch.enable_grad(), force_fp64(input.dtype):
            biased = (input + bias).detach().requires_grad_()
            (grad_input,) = torch.autograd.grad(ctx.activate(biased.clone()), biased, grad_output)
        return grad_input, grad_input.flatten(0, -2).sum(0), None
