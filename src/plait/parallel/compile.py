"""Compiling blocks, which fuses their norms, activations and rotary tables. Blocks of a kind share one compilation."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from plait import compat, fast_paths
from plait.config.layout import Layout
from plait.errors import first_line
from plait.fast_paths import FastPath
from plait.kernels import selective_checkpoint
from plait.models.moe import has_balancing_loss
from plait.models.structure import count_parameters, find_blocks
from plait.self_test import isolated, passes_self_test

log = logging.getLogger("plait")

_MIN_TOKENS = 1024
"""A job whose micro-batches are all shorter doesn't wait for the compiler."""
_TOO_SHORT = f"no micro-batch reaches {_MIN_TOKENS:,} tokens"
_TOLERANCE = 0.05
_MIN_PARAMETERS = 50_000_000
"""Parameters in the blocks. A smaller model has often finished before it would be compiled."""


def is_worth_compiling(model: Any, layout: Layout, dtype: torch.dtype, device: str) -> bool:
    return reason_not_to_compile(model, layout, dtype, device) is None


def reason_not_to_compile(
    model: Any, layout: Layout, dtype: torch.dtype, device: str, parameters: int | None = None
) -> str | None:
    """For a twin, `parameters` are those in the blocks of the model that it stands for."""
    if device != "cuda" or dtype.itemsize != 2:
        return "it is for bf16 and fp16 on GPUs"
    # Such blocks have hooks that must run as they are.
    if layout.tensor * layout.pipeline > 1:
        return "the layout has a tensor or pipeline axis"
    if has_balancing_loss(model):
        return "the balancing loss reads the routers inside the blocks"
    if (parameters := parameters or count_block_parameters(model)) < _MIN_PARAMETERS:
        return f"the model's blocks have {parameters:,} parameters, and it pays from {_MIN_PARAMETERS:,}"
    return None


def count_block_parameters(model: Any) -> int:
    return sum(count_parameters(model.get_submodule(name)) for name in find_blocks(model))


def compile_blocks(blocks: Iterable[nn.Module]) -> None:
    """Wraps `forward` itself, inside FSDP's hooks. Passes without gradients run the stock code."""
    if switch := compat.compiler_switch():
        fast_paths.applies(FastPath.COMPILE, f"{switch} switches it off")
        return
    verdict = _SharedStatus()
    for block in blocks:
        block.forward = _Compiled(block, verdict)


@dataclass
class _SharedStatus:
    """Once one block has failed, the others don't spend a compilation each on finding the same."""

    has_failed: bool = False


class _Compiled:
    """A compiled twin would be other code than this, so each block is tried itself, on its first inputs."""

    def __init__(self, block: nn.Module, verdict: _SharedStatus) -> None:
        self._block, self._stock, self._verdict = block, block.forward, verdict
        # With torch's own random functions, dropout draws the stock masks.
        self._fast = torch.compile(block.forward, fullgraph=True, options={"fallback_random": True})
        self._agrees: bool | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        hidden = compat.tensors_in((args, kwargs))[0]
        objection = None if hidden.shape[:-1].numel() >= _MIN_TOKENS else _TOO_SHORT
        if (
            torch.is_grad_enabled()
            and fast_paths.applies(FastPath.COMPILE, objection)
            and fast_paths.is_allowed(FastPath.COMPILE)
        ):
            if self._agrees is None:
                self._agrees = not self._verdict.has_failed and self._try((args, kwargs), hidden)
            try:
                if self._agrees:
                    output = self._run_fast(*args, **kwargs)
                    fast_paths.record_run(FastPath.COMPILE)
                    return output
            except compat.compile_errors() as error:  # on inputs of a new kind
                log.warning("torch.compile is off for a block: %s", first_line(error))
                fast_paths.record_failure(
                    FastPath.COMPILE, f"it has failed for a block: {first_line(error).rstrip('.')}"
                )
                self._agrees = False
        return self._stock(*args, **kwargs)

    def _run_fast(self, *args: Any, **kwargs: Any) -> Any:
        # Behind frozen embeddings, the first block would need a compilation of its own.
        if args and not args[0].requires_grad and any(each.requires_grad for each in self._block.parameters()):
            args = args[0].detach().requires_grad_(), *args[1:]
        tensors = compat.tensors_in((args, kwargs))
        for tensor in tensors:
            if tensor.shape[1:2] == tensors[0].shape[1:2]:
                compat.mark_dynamic(tensor, dim=1)
        return self._fast(*args, **kwargs)

    def _try(self, inputs: Any, hidden: torch.Tensor) -> bool | None:
        """`None` if the stock code overflows on these inputs, which then tell nothing."""
        expected = self._measure(self._stock, inputs, hidden)
        if not all(tensor.isfinite().all() for group in expected for tensor in group):
            return None

        def trial() -> bool:
            return all(map(_are_near, self._measure(self._run_fast, inputs, hidden), expected))

        self._verdict.has_failed = not passes_self_test(FastPath.COMPILE, trial, hidden.device)
        return not self._verdict.has_failed

    def _measure(self, run: Callable[..., Any], inputs: Any, hidden: torch.Tensor) -> list[list[torch.Tensor]]:
        """The outputs; and under random slopes, the gradients of the inputs and those of the parameters."""
        with isolated(hidden.device), selective_checkpoint.paused():
            # Copies that end the graph, and that a block may write into.
            args, kwargs = inputs = compat.with_copies(inputs, lambda tensor: True, _cut_off)
            groups = [
                [tensor for tensor in group if tensor.requires_grad]
                for group in (compat.tensors_in(inputs), self._block.parameters())
            ]
            outputs = compat.tensors_in(run(*args, **kwargs))
            if not (ends := [output for output in outputs if output.requires_grad]):
                return [outputs]
            slopes = [torch.randn_like(end) * hidden.shape[1] ** -0.5 for end in ends]
            found = iter(torch.autograd.grad(ends, [*groups[0], *groups[1]], slopes, materialize_grads=True))
        return [[output.detach() for output in outputs], *([next(found) for _ in group] for group in groups)]


def _cut_off(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad).clone()


def _are_near(found: list[torch.Tensor], expected: list[torch.Tensor]) -> bool:
    """Relative to the largest, since a gradient that is 0 in theory, as that of a key's bias, is all rounding."""
    largest = max((tensor.float().norm().item() for tensor in expected), default=0.0)
    errors = ((one.float() - other.float()).norm().item() for one, other in zip(found, expected, strict=True))
    return all(error <= _TOLERANCE * largest for error in errors)
