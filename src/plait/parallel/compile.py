"""`torch.compile` for each block, which fuses its pointwise operations. Blocks of a kind share one compilation."""

import copy
import logging
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import partial
from inspect import isroutine
from typing import Any

import torch
from torch import nn

from plait import compat, fast_paths
from plait.config.layout import Layout
from plait.distributed.comm import alias
from plait.errors import first_line
from plait.fast_paths import FastPath
from plait.kernels import routing, selective_checkpoint
from plait.kernels.fp64 import at_least_fp32
from plait.kernels.override import Forward, wrap_forward
from plait.kernels.recurrent.intercept import mixes_tokens_in_scans
from plait.models.experts import is_experts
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
    if (parameters := parameters or count_block_parameters(model)) < _MIN_PARAMETERS:
        return f"the model's blocks have {parameters:,} parameters, and it pays from {_MIN_PARAMETERS:,}"
    return None


def count_block_parameters(model: Any) -> int:
    return sum(count_parameters(model.get_submodule(name)) for name in find_blocks(model))


def compile_blocks(blocks: Iterable[nn.Module], only: Collection[nn.Module] | None = None) -> None:
    """Compile each block's `forward` inside FSDP's hooks, or `only` these modules of it.

    Passes without gradients stay eager.
    """
    if switch := compat.compiler_switch():
        fast_paths.applies(FastPath.COMPILE, f"{switch} switches it off")
        return
    status = _SharedStatus()
    for block in blocks:
        for part in _traceable_parts(block) if only is None else [own for own in block.modules() if own in only]:
            if _dispatches(part):  # only what these experts compute between the two all-to-alls
                dispatcher: Any = part.dispatcher
                dispatcher.run_experts = _CompiledForward(part, status, dispatcher.run_experts)
            else:
                _hide_patched_forwards(part)
                wrap_forward(part, partial(_CompiledForward, part, status))


def _traceable_parts(module: nn.Module) -> list[nn.Module]:
    """Return the module, or if it has recurrent kernels or expert parallel's collectives, the modules around those.

    Each rank decides alone when to compile and test a part, so no part may hold a collective.
    """
    if is_experts(module) or not (mixes_tokens_in_scans(module) or _dispatches(module)):
        return [module]
    children = (child for child in module.children() if count_parameters(child) and not mixes_tokens_in_scans(child))
    return [part for child in children for part in _traceable_parts(child)]


def _dispatches(module: nn.Module) -> bool:
    return any(is_experts(inner) and hasattr(inner, "dispatcher") for inner in module.modules())


def _hide_patched_forwards(part: nn.Module) -> None:
    """dynamo guards on the identity of a `forward` such as a `partial`, and would compile each block anew."""
    for module in part.modules():
        if "forward" in vars(module) and not isroutine(module.forward):
            wrap_forward(module, lambda forward: lambda *args, **kwargs: forward(*args, **kwargs))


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
        if not torch.is_grad_enabled():
            return self._eager(*args, **kwargs)
        hidden = compat.tensors_in((args, kwargs))[0]
        reason_to_skip = None if hidden.shape[:-1].numel() >= _MIN_TOKENS else _TOO_SHORT
        if fast_paths.applies(FastPath.COMPILE, reason_to_skip) and fast_paths.is_allowed(FastPath.COMPILE):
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
        dim = _token_dim(tensors[0])
        for tensor in tensors:
            if tensor.shape[dim : dim + 1] == tensors[0].shape[dim : dim + 1]:
                compat.mark_dynamic(tensor, dim=dim)
        for shared in mutable_arguments(args, kwargs).values():  # such as keys and values, with their heads first
            for tensor in compat.tensors_in(shared if isinstance(shared, list) else dict(shared)):
                if tensor.shape[-2:-1] == tensors[0].shape[1:2]:
                    compat.mark_dynamic(tensor, dim=tensor.ndim - 2)
        with compat.recompile_limit(_MAX_GRAPHS):
            return self._compiled(*args, **kwargs)

    def _compare_with_eager(self, inputs: Any, hidden: torch.Tensor) -> bool | None:
        """Return whether the compiled block matches, or `None` if eager code overflows on these inputs."""
        # Compiled code rounds otherwise, which near a tie would send a token to another expert.
        replay = routing.RoutingReplay()

        def measure(run: Callable[..., Any]) -> list[list[torch.Tensor]]:
            with routing.paused(), replay:
                return self._measure(run, inputs, hidden)

        expected = measure(self._eager)
        if not all(tensor.isfinite().all() for group in expected for tensor in group):
            return None

        def trial() -> bool:
            return all(map(_are_close, measure(self._run_compiled), expected))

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
            outputs = [output for output in compat.tensors_in(run(*args, **kwargs)) if output.is_floating_point()]
            if not (differentiable := [output for output in outputs if output.requires_grad]):
                return [outputs]
            scale = hidden.shape[_token_dim(hidden)] ** -0.5
            grad_outputs = [torch.randn_like(output) * scale for output in differentiable]
            found = iter(
                torch.autograd.grad(differentiable, [*groups[0], *groups[1]], grad_outputs, materialize_grads=True)
            )
        return [[output.detach() for output in outputs], *([next(found) for _ in group] for group in groups)]


def _token_dim(hidden: torch.Tensor) -> int:
    """Routers and experts get their tokens without a batch dimension."""
    return 1 if hidden.ndim > 2 else 0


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
    largest = max(map(_norm, expected), default=0.0)
    return all(_norm(one - other) <= _TOLERANCE * largest for one, other in zip(found, expected, strict=True))


def _norm(tensor: torch.Tensor) -> float:
    """It makes no copy in fp32, which for a block's experts would take gigabytes."""
    return float(torch.linalg.vector_norm(tensor, dtype=at_least_fp32(tensor.dtype)))
