"""`torch.compile` for each block, which fuses its pointwise operations. Blocks of a kind share one compilation."""

import copy
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from plait import compat, fast_paths
from plait.config.layout import Layout
from plait.distributed.comm import alias
from plait.errors import first_line
from plait.fast_paths import FastPath
from plait.kernels import selective_checkpoint
from plait.kernels.override import Forward, wrap_forward
from plait.kernels.recurrent.intercept import mixes_tokens_in_scans
from plait.models.moe import has_balancing_loss
from plait.models.structure import count_parameters, find_blocks
from plait.parallel.pipeline.stage import mutable_arguments, with_arguments
from plait.self_test import isolated, passes_self_test

log = logging.getLogger("plait")

_MIN_TOKENS = 1024
"""A job whose micro-batches are all shorter doesn't wait for the compiler."""
_TOO_SHORT = f"no micro-batch reaches {_MIN_TOKENS:,} tokens"
_TOLERANCE = 0.05
_MAX_GRAPHS = 64
"""All kinds of block of all models enter through one function of transformers, and so share its limit."""
_MIN_PARAMETERS = 50_000_000
"""A model with fewer parameters in its blocks has often finished training before it would be compiled."""


def should_compile(model: Any, layout: Layout, dtype: torch.dtype, device: str, parameters: int | None) -> bool:
    """Decide for an engine, and record the reason in the report of fast paths."""
    return fast_paths.applies(FastPath.COMPILE, reason_not_to_compile(model, layout, dtype, device, parameters))


def is_worth_compiling(model: Any, layout: Layout, dtype: torch.dtype, device: str) -> bool:
    return reason_not_to_compile(model, layout, dtype, device) is None


def reason_not_to_compile(
    model: Any, layout: Layout, dtype: torch.dtype, device: str, parameters: int | None = None
) -> str | None:
    """Return why compiling is off, or `None`. For a tiny model, pass the full model's block `parameters`."""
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
    """Compile each block's `forward`, inside FSDP's hooks. Passes without gradients stay eager."""
    if switch := compat.compiler_switch():
        fast_paths.applies(FastPath.COMPILE, f"{switch} switches it off")
        return
    status = _SharedStatus()
    for block in blocks:
        for part in _traceable_parts(block):
            wrap_forward(part, partial(_CompiledForward, part, status))


def _traceable_parts(block: nn.Module) -> list[nn.Module]:
    """A recurrent layer's kernels can't be traced, so its block's norms and MLP are compiled one by one."""
    if not mixes_tokens_in_scans(block):
        return [block]
    return [child for child in block.children() if count_parameters(child) and not mixes_tokens_in_scans(child)]


@dataclass
class _SharedStatus:
    """Once one block has failed, the others don't spend a compilation each on finding the same."""

    has_failed: bool = False


class _CompiledForward:
    """A compiled tiny model would be other code, so each block is compared with eager on its own first inputs."""

    def __init__(self, block: nn.Module, status: _SharedStatus, forward: Forward) -> None:
        self._block, self._eager, self._status = block, forward, status
        # With torch's own random functions, dropout draws the same masks as in eager mode.
        self._compiled = torch.compile(forward, fullgraph=True, options={"fallback_random": True})
        self._matches: bool | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        hidden = compat.tensors_in((args, kwargs))[0]
        reason_to_skip = None if hidden.shape[:-1].numel() >= _MIN_TOKENS else _TOO_SHORT
        if (
            torch.is_grad_enabled()
            and fast_paths.applies(FastPath.COMPILE, reason_to_skip)
            and fast_paths.is_allowed(FastPath.COMPILE)
        ):
            if self._matches is None:
                self._matches = not self._status.has_failed and self._compare_with_eager((args, kwargs), hidden)
            try:
                if self._matches:
                    output = self._run_compiled(*args, **kwargs)
                    fast_paths.record_run(FastPath.COMPILE)
                    return output
            except compat.compile_errors() as error:  # on inputs of a new kind
                log.warning("torch.compile is off for a block: %s", first_line(error))
                fast_paths.record_failure(
                    FastPath.COMPILE, f"it has failed for a block: {first_line(error).rstrip('.')}"
                )
                self._matches = False
        return self._eager(*args, **kwargs)

    def _run_compiled(self, *args: Any, **kwargs: Any) -> Any:
        # Behind frozen embeddings, the first block would need a compilation of its own.
        if args and not args[0].requires_grad and any(each.requires_grad for each in self._block.parameters()):
            args = args[0].detach().requires_grad_(), *args[1:]
        tensors = compat.tensors_in((args, kwargs))
        for tensor in tensors:
            if tensor.shape[1:2] == tensors[0].shape[1:2]:
                compat.mark_dynamic(tensor, dim=1)
        for shared in mutable_arguments(args, kwargs).values():  # such as keys and values, with their heads first
            for tensor in compat.tensors_in(shared if isinstance(shared, list) else dict(shared)):
                if tensor.shape[-2:-1] == tensors[0].shape[1:2]:
                    compat.mark_dynamic(tensor, dim=tensor.ndim - 2)
        with compat.recompile_limit(_MAX_GRAPHS):
            return self._compiled(*args, **kwargs)

    def _compare_with_eager(self, inputs: Any, hidden: torch.Tensor) -> bool | None:
        """Return whether the compiled block matches, or `None` if eager code overflows on these inputs."""
        expected = self._measure(self._eager, inputs, hidden)
        if not all(tensor.isfinite().all() for group in expected for tensor in group):
            return None

        def trial() -> bool:
            return all(map(_are_close, self._measure(self._run_compiled, inputs, hidden), expected))

        self._status.has_failed = not passes_self_test(FastPath.COMPILE, trial, hidden.device)
        return not self._status.has_failed

    def _measure(self, run: Callable[..., Any], inputs: Any, hidden: torch.Tensor) -> list[list[torch.Tensor]]:
        """Return the outputs, and for a random `grad_output` the inputs' gradients and the parameters'."""
        with isolated(hidden.device), selective_checkpoint.paused():
            # The copies end the graph, and a block may write into them.
            args, kwargs = inputs = compat.with_copies(inputs, lambda tensor: True, _detached_copy)
            shared = mutable_arguments(args, kwargs)
            args, kwargs = with_arguments(args, kwargs, {key: copy.copy(value) for key, value in shared.items()})
            groups = [
                [tensor for tensor in group if tensor.requires_grad]
                for group in (compat.tensors_in(inputs), self._block.parameters())
            ]
            outputs = compat.tensors_in(run(*args, **kwargs))
            if not (differentiable := [output for output in outputs if output.requires_grad]):
                return [outputs]
            grad_outputs = [torch.randn_like(output) * hidden.shape[1] ** -0.5 for output in differentiable]
            found = iter(
                torch.autograd.grad(differentiable, [*groups[0], *groups[1]], grad_outputs, materialize_grads=True)
            )
        return [[output.detach() for output in outputs], *([next(found) for _ in group] for group in groups)]


def _detached_copy(tensor: torch.Tensor) -> torch.Tensor:
    """The strides stay, or a slice such as Gemma's per-layer input would cost each kind of block a second graph."""
    values = tensor.detach()
    own = (
        values.clone()
        if 0 in values.stride()
        else values.new_empty_strided(values.shape, values.stride()).copy_(values)
    )
    return alias(own.requires_grad_()) if tensor.requires_grad else own


def _are_close(found: list[torch.Tensor], expected: list[torch.Tensor]) -> bool:
    """Errors are relative to the largest tensor, since a gradient that should be 0 (a key's bias) is all rounding."""
    largest = max((tensor.float().norm().item() for tensor in expected), default=0.0)
    errors = ((one.float() - other.float()).norm().item() for one, other in zip(found, expected, strict=True))
    return all(error <= _TOLERANCE * largest for error in errors)
