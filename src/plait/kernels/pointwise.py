"""RMSNorm and SwiGLU for the CPU, where no compiler fuses them. Each saves only its inputs for backward."""

import copy
import inspect
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from plait import compat
from plait.kernels.fp64 import force_fp64
from plait.kernels.override import replace_forward
from plait.self_test import isolated

RMSNorm = Callable[[Tensor, Tensor], Tensor]
"""It takes the input and the weight."""

_proven_norms: dict[object, RMSNorm | None] = {}


def fuse_rms_norm(norm: Any, fused: RMSNorm) -> None:
    def forward(*args: Any, **kwargs: Any) -> Any:
        (input,), weight = (*args, *kwargs.values()), norm.weight
        is_tested = input.dtype == weight.dtype and input.shape[-1:] == weight.shape and input.ndim in (2, 3, 4)
        return fused(input, weight) if is_tested and input.numel() else stock(*args, **kwargs)

    stock = replace_forward(norm, forward)


def as_rms_norm(module: nn.Module) -> RMSNorm | None:
    """Return the fused norm that gives a module's values and gradients, if one does. The module may be on meta."""
    weight = getattr(module, "weight", None)
    if weight is None or weight.ndim != 1 or len([*module.parameters(), *module.buffers(), *module.children()]) != 1:
        return None
    settings = {name: value for name, value in vars(module).items() if not name.startswith("_")}
    key = type(module).forward, len(weight), repr(settings)
    if key not in _proven_norms:
        epsilons = [value for name, value in settings.items() if "eps" in name and isinstance(value, float)]
        guesses = (partial(_rms_norm, eps, offset) for eps, offset in product(epsilons, (0, 1)))
        _proven_norms[key] = next((guess for guess in guesses if _matches(module, len(weight), guess)), None)
    return _proven_norms[key]


def _matches(module: nn.Module, width: int, guess: RMSNorm) -> bool:
    if len(inspect.signature(type(module).forward).parameters) != 2:
        return False
    stand_in, cpu = copy.copy(module), torch.device("cpu")
    with isolated(cpu), force_fp64(torch.float64):
        weight = torch.randn(width, dtype=torch.float64, device=cpu, requires_grad=True)
        vars(stand_in)["weight"] = weight
        # The smallest tokens show where epsilon lies, and the largest would show a clamp.
        sizes = torch.logspace(-6, 4, 6, dtype=torch.float64, device=cpu)[:, None]
        for shape in [(6,), (2, 3), (1, 3, 2)]:
            input = (sizes * torch.randn(6, width, dtype=torch.float64, device=cpu)).view(*shape, width)
            inputs, grad_output = (input.requires_grad_(), weight), torch.randn_like(input)
            try:
                expected, found = (
                    [output, *torch.autograd.grad(output, inputs, grad_output)]
                    for output in (type(module).forward(stand_in, input), guess(*inputs))
                )
                if not all(map(partial(torch.allclose, rtol=1e-9, atol=1e-11), found, expected)):
                    return False
            except Exception:  # it takes other shapes, so it is some other norm
                return False
    return True


def _rms_norm(eps: float, offset: int, input: Tensor, weight: Tensor) -> Tensor:
    output: Tensor = _RMSNorm.apply(input, weight + offset if offset else weight, eps)
    return output


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, eps: float) -> Tensor:
        rstd = torch.linalg.vector_norm(input, dim=-1, keepdim=True).square_().div_(len(weight)).add_(eps).rsqrt_()
        ctx.save_for_backward(input, weight, rstd)
        return (input * rstd).mul_(weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        """torch has one kernel for layer norm's backward. With means of 0, it only subtracts one term too many."""
        input, weight, rstd = ctx.saved_tensors
        rstd, wanted = rstd.contiguous(), [*ctx.needs_input_grad[:2], False]
        grad_input, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad_output, input, weight.shape, torch.zeros_like(rstd), rstd, weight, None, wanted
        )
        if grad_input is not None:
            grad_input += (grad_output @ weight[:, None]).mul_(rstd).div_(len(weight))
        return grad_input, grad_weight, None


def fuse_silu_gate(silu: nn.Module) -> None:
    """Have a product with this activation's output compute that again in backward, in place of saving it."""

    def forward(input: Tensor) -> Tensor:
        output = nn.functional.silu(input)
        if not output.requires_grad:
            return output
        gate = output.as_subclass(_Gate)
        gate.input, gate.version = input, compat.tensor_version(gate)
        return gate

    if not getattr(silu, "inplace", False):
        replace_forward(silu, forward)


class _Gate(Tensor):
    """SiLU's output. To all but `*` it is a plain tensor, so nothing has to be known of the code that uses it."""

    __torch_function__ = nn.Parameter.__torch_function__  # results are plain tensors
    input: Tensor
    version: int

    def __mul__(self, other: Any) -> Tensor:
        is_alike = isinstance(other, Tensor) and (other.shape, other.dtype) == (self.shape, self.dtype)
        if not is_alike or compat.tensor_version(self) != self.version:
            return torch.mul(self, other)
        gated: Tensor = _SwiGLU.apply(self.input, other, self.detach())
        return gated

    __rmul__ = __mul__


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, values: Tensor, gate: Tensor) -> Tensor:
        ctx.save_for_backward(input, values)
        return gate * values

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        input, values = ctx.saved_tensors
        grad_input = grad_output * values
        torch.ops.aten.silu_backward(grad_input, input, grad_input=grad_input)
        return grad_input, nn.functional.silu(input).mul_(grad_output) if ctx.needs_input_grad[1] else None, None
