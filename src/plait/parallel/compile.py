"""`torch.compile` for each block, which fuses its pointwise operations. Blocks of a kind share one compilation.

A block with collectives is traced as one graph too, which `piecewise.py` then cuts at them.
"""

import copy
import logging
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from inspect import isroutine
from itertools import chain
from typing import Any

import torch
from torch import fx, nn

from plait import compat, fast_paths
from plait.config.layout import Layout, tensor_mesh_shape
from plait.distributed.comm import alias, trace_uncompiled, uncompiled
from plait.errors import first_line
from plait.fast_paths import FastPath
from plait.kernels import routing, selective_checkpoint
from plait.kernels.fp64 import at_least_fp32
from plait.kernels.override import Forward, wrap_forward
from plait.kernels.recurrent.intercept import mixes_tokens_in_scans
from plait.models.experts import is_experts
from plait.models.lora_layers import get_lora_adapter
from plait.models.structure import count_parameters, find_blocks
from plait.parallel.piecewise import compile_pieces
from plait.parallel.pipeline.stage import mutable_arguments, with_arguments
from plait.parallel.recompute import first_run_decisions
from plait.self_test import isolated, passes_self_test

log = logging.getLogger("plait")

_MIN_TOKENS = 1024
"""A job whose micro-batches are all shorter doesn't wait for the compiler."""
_TOO_SHORT = f"no micro-batch reaches {_MIN_TOKENS:,} tokens"
_TOLERANCE = 0.05
_OPTIONS: dict[str, Any] = {"fallback_random": True}
"""With torch's own random functions, dropout draws the same masks as in eager mode."""
_MAX_GRAPHS = 64
"""All kinds of block of all models enter through one function of transformers, and so share its limit."""
_MIN_PARAMETERS = 50_000_000
"""A model with fewer parameters in its blocks has often finished training before it would be compiled."""


def should_compile(model: Any, layout: Layout, dtype: torch.dtype, device: str, parameters: int | None) -> bool:
    """Decide for an engine, and record the reason in the report of fast paths."""
    return fast_paths.applies(FastPath.COMPILE, reason_not_to_compile(model, layout, dtype, device, parameters))


def is_worth_compiling(model: Any, dtype: torch.dtype, device: str) -> bool:
    return reason_not_to_compile(model, Layout(), dtype, device) is None


def has_compilable_blocks(layout: Layout) -> bool:
    return tensor_mesh_shape(layout) is None


def reason_not_to_compile(
    model: Any, layout: Layout, dtype: torch.dtype, device: str, parameters: int | None = None
) -> str | None:
    """Return why compiling is off, or `None`. For a tiny model, pass the full model's block `parameters`."""
    if device != "cuda" or dtype.itemsize != 2:
        return "it is for bf16 and fp16 on GPUs"
    if not has_compilable_blocks(layout):
        return f"under {layout.tensor_mode.upper()} tensor parallel each norm and linear layer has collectives inside"
    if (parameters := parameters or count_block_parameters(model)) < _MIN_PARAMETERS:
        return f"the model's blocks have {parameters:,} parameters, and it pays from {_MIN_PARAMETERS:,}"
    return None


def count_block_parameters(model: Any) -> int:
    return sum(count_parameters(model.get_submodule(name)) for name in find_blocks(model))


def compile_blocks(
    blocks: Iterable[nn.Module],
    only: Collection[nn.Module] | None = None,
    checkpointed: Collection[nn.Module] = (),
    in_pieces: bool = False,
    sequence_shards: int = 1,
) -> None:
    """Compile each block's `forward` inside FSDP's hooks, or `only` these modules of it.

    Passes without gradients stay eager. Each rank decides alone when to compile and test, since it reaches the same
    collectives in the same order either way.

    Args:
        checkpointed: the modules that activation checkpointing will wrap.
        in_pieces: whether the blocks make `uncompiled` calls.
        sequence_shards: the number of ranks over which sequence parallel shards a block's input.
    """
    if switch := compat.compiler_switch():
        fast_paths.applies(FastPath.COMPILE, f"{switch} switches it off")
        return
    compat.prefer_older_graphs()
    torch.compiler.allow_in_graph(trace_uncompiled)
    shared = _Shared(in_pieces, sequence_shards)
    for block in blocks:
        for module in block.modules():
            _leave_uncompiled(module, shared)
        parts = _traceable_parts(block, checkpointed) if only is None else filter(only.__contains__, block.modules())
        for part in parts:
            if not _dispatches(part):
                _hide_patched_forwards(part)
                wrap_forward(part, partial(_CompiledForward, part, shared))


def _traceable_parts(module: nn.Module, checkpointed: Collection[nn.Module]) -> list[nn.Module]:
    """Return the module, or if it has recurrent kernels or checkpointed modules inside, the modules in it."""
    has_checkpoints = any(inner in checkpointed for inner in module.modules() if inner is not module)
    if is_experts(module) or not (mixes_tokens_in_scans(module) or has_checkpoints):
        return [module]
    children = (child for child in module.children() if count_parameters(child) and not mixes_tokens_in_scans(child))
    return [part for child in children for part in _traceable_parts(child, checkpointed)]


def _dispatches(module: nn.Module) -> bool:
    return is_experts(module) and hasattr(module, "dispatcher")


def _leave_uncompiled(module: Any, shared: "_Shared") -> None:
    """Take a module out of the graph if it sends tokens to other ranks' experts, or defers its wgrad."""
    if _dispatches(module):
        # The sizes depend on the routing. What the experts compute between the two all-to-alls is compiled apart.
        module.dispatcher.run_experts = _CompiledForward(module, shared, module.dispatcher.run_experts)
        module.uncompiled_call = uncompiled(partial(nn.Module.__call__, module), trains=_trains(module))
        module.__class__ = _with_uncompiled_call(module.__class__)
    elif (owner := vars(module).get("linear_forward")) and owner.deferred is not None:
        if get_lora_adapter(module):  # its matrices' wgrads are too small to be worth a cut each
            for inner in module.modules():
                if inner is not module and "linear_forward" in vars(inner):
                    inner.linear_forward.deferred = None
        if owner.fused or any(each.requires_grad for each in module.parameters(recurse=False) if each.ndim == 2):
            like = partial(_linear_output, module)
            wrap_forward(module, partial(uncompiled, like=like, is_local=True, trains=True))


@cache
def _with_uncompiled_call(kind: type[nn.Module]) -> type[nn.Module]:
    """The experts are an FSDP unit of their own, so their hooks must stay out of the graph too."""

    def call(module: Any, *args: Any, **kwargs: Any) -> Any:
        return module.uncompiled_call(*args, **kwargs)

    return type(kind.__name__, (kind,), {"__call__": call, "__module__": kind.__module__})


def _linear_output(layer: Any, input: torch.Tensor) -> torch.Tensor:
    return input.new_empty(*input.shape[:-1], layer.out_features if isinstance(layer, nn.Linear) else layer.nf)


def _trains(module: nn.Module) -> bool:
    return any(each.requires_grad for each in module.parameters())


def _hide_patched_forwards(part: nn.Module) -> None:
    """dynamo guards on the identity of a `forward` such as a `partial`, and would compile each block anew."""
    for module in part.modules():
        if "forward" in vars(module) and not isroutine(module.forward):
            wrap_forward(module, lambda forward: lambda *args, **kwargs: forward(*args, **kwargs))


@dataclass
class _Shared:
    """What a model's blocks have in common."""

    in_pieces: bool
    sequence_shards: int
    has_failed: bool = False
    """Once one block has failed, the others don't spend a compilation each on finding the same."""


class _CompiledForward:
    """A compiled tiny model would be other code, so each block is compared with eager on its own first inputs.

    A block with collectives can't be run by one rank alone, so there each `_Piece` is compared instead.
    """

    def __init__(self, block: nn.Module, shared: _Shared, forward: Forward) -> None:
        self._block, self._eager, self._shared = block, forward, shared
        backend: Any = {"backend": _in_pieces} if shared.in_pieces else {"options": _OPTIONS}
        self._compiled = torch.compile(forward, fullgraph=True, **backend)
        self._matches: bool | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self._eager(*args, **kwargs)
        if self not in (decisions := first_run_decisions()):
            decisions[self] = self._should_run((args, kwargs))
        if decisions[self]:
            try:
                output = self._run_compiled(*args, **kwargs)
                fast_paths.record_run(FastPath.COMPILE)
                return output
            except compat.compile_errors() as error:  # on inputs of a new kind, and before any of the block has run
                log.warning("torch.compile is off for a block: %s", first_line(error))
                fast_paths.record_failure(
                    FastPath.COMPILE, f"it has failed for a block: {first_line(error).rstrip('.')}"
                )
                self._matches, self._shared.has_failed, decisions[self] = False, True, False
        return self._eager(*args, **kwargs)

    def _should_run(self, inputs: Any) -> bool:
        hidden, shared = compat.tensors_in(inputs)[0], self._shared
        reason_to_skip = None if hidden.shape[:-1].numel() * shared.sequence_shards >= _MIN_TOKENS else _TOO_SHORT
        if not (fast_paths.applies(FastPath.COMPILE, reason_to_skip) and fast_paths.is_allowed(FastPath.COMPILE)):
            return False
        if self._matches is None and (shared.has_failed or shared.in_pieces):
            self._matches = not shared.has_failed
        elif self._matches is None:
            self._matches = _compare(self._eager, self._run_compiled, inputs, list(self._block.parameters()))
            shared.has_failed = self._matches is False
        return bool(self._matches)

    def _run_compiled(self, *args: Any, **kwargs: Any) -> Any:
        # Behind frozen embeddings, the first block would need a compilation of its own. It gets one where its input's
        # gradient would cost a collective that an eager rank doesn't join.
        if args and not args[0].requires_grad and not self._shared.in_pieces and _trains(self._block):
            args = args[0].detach().requires_grad_(), *args[1:]
        tensors = compat.tensors_in((args, kwargs))
        dim = _token_dim(tensors[0])
        tokens = tensors[0].shape[dim]
        # Under sequence parallel only the input is a shard, whose last one is padded.
        shards = self._shared.sequence_shards
        lengths = {tokens, *range((tokens - 1) * shards + 1, tokens * shards + 1)}
        for tensor in tensors:
            if tensor.ndim > dim and tensor.shape[dim] in lengths:
                compat.mark_dynamic(tensor, dim=dim)
        for shared in mutable_arguments(args, kwargs).values():  # such as keys and values, with their heads first
            for tensor in compat.tensors_in(shared if isinstance(shared, list) else dict(shared)):
                if tensor.ndim > 1 and tensor.shape[-2] in lengths:
                    compat.mark_dynamic(tensor, dim=tensor.ndim - 2)
        with compat.recompile_limit(_MAX_GRAPHS):
            return self._compiled(*args, **kwargs)


def _in_pieces(graph: fx.GraphModule, inputs: list[Any]) -> Forward:
    return compile_pieces(graph, inputs, _Piece)


class _Piece:
    """What a block computes between two `uncompiled` calls. All blocks of a kind share it, and so its self-test."""

    def __init__(self, graph: fx.GraphModule, fakes: list[Any]) -> None:
        self._eager, self._compiled = graph.forward, compat.compile_subgraph(copy.deepcopy(graph), fakes, _OPTIONS)
        self._matches: bool | None = None

    def __call__(self, *args: Any) -> Any:
        if self not in (decisions := first_run_decisions()):
            if self._matches is None:
                weights = [each for each in args if isinstance(each, nn.Parameter)]
                self._matches = _compare(self._eager, self._compiled, (args, {}), weights, must_save_alike=True)
            decisions[self] = bool(self._matches)
        return (self._compiled if decisions[self] else self._eager)(*args)


def _compare(
    eager: Forward, compiled: Forward, inputs: Any, weights: Sequence[torch.Tensor], must_save_alike: bool = False
) -> bool | None:
    """Return whether the compiled code matches, or `None` if eager code overflows on these inputs.

    A recomputation runs up to the last saved tensor. So that it passes the same collectives on all ranks,
    `must_save_alike` demands that both save something, or both nothing.
    """
    # Compiled code rounds otherwise, which near a tie would send a token to another expert.
    replay, device = routing.RoutingReplay(), next(each.device for each in compat.tensors_in(inputs) if each.ndim > 1)

    def measure(run: Forward) -> tuple[list[list[torch.Tensor]], bool]:
        with routing.paused(), replay, isolated(device), selective_checkpoint.paused():
            return _measure(run, inputs, weights)

    expected, eager_saves = measure(eager)
    if not all(tensor.isfinite().all() for group in expected for tensor in group):
        return None

    def trial() -> bool:
        found, saves = measure(compiled)
        # A trained linear layer saves its input, but a graph's copy of its autograd function hides that from hooks.
        saves_alike = saves == eager_saves or (saves and any(each.requires_grad and each.ndim == 2 for each in weights))
        return all(map(_are_close, found, expected)) and (saves_alike or not must_save_alike)

    return passes_self_test(FastPath.COMPILE, trial, device)


def _measure(run: Forward, inputs: Any, weights: Sequence[torch.Tensor]) -> tuple[list[list[torch.Tensor]], bool]:
    """Return each output, the inputs' and the weights' gradients for a random `grad_output`, and whether it saves."""
    # The copies end the graph, and a block may write into them.
    args, kwargs = inputs = compat.with_copies(inputs, lambda each: not isinstance(each, nn.Parameter), _detached_copy)
    shared = mutable_arguments(args, kwargs)
    args, kwargs = with_arguments(args, kwargs, {key: copy.copy(value) for key, value in shared.items()})
    activations = [each for each in compat.tensors_in(inputs) if not isinstance(each, nn.Parameter)]
    # The gradients of tensor parallel's placeholders are activations, which would dwarf the others.
    placeholders = [[each] for each in activations if _is_expanded(each)]
    groups = [[each for each in activations if not _is_expanded(each)], [*weights], *placeholders]
    groups = [[tensor for tensor in group if tensor.requires_grad] for group in groups]
    saves = False

    def save(tensor: torch.Tensor) -> torch.Tensor:
        nonlocal saves
        saves = True
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor):
        outputs = [output for output in compat.tensors_in(run(*args, **kwargs)) if output.is_floating_point()]
    measured = [[output.detach()] for output in outputs]
    if differentiable := [output for output in outputs if output.requires_grad]:
        scale = max(1, *(output.shape[:-1].numel() for output in differentiable)) ** -0.5
        grad_outputs = [
            torch.randn(each.shape, dtype=each.dtype, device=each.device) * scale for each in differentiable
        ]
        found = iter(torch.autograd.grad(differentiable, [*chain(*groups)], grad_outputs, materialize_grads=True))
        measured += [[next(found).detach() for _ in group] for group in groups]
    return measured, saves


def _token_dim(hidden: torch.Tensor) -> int:
    """Routers and experts get their tokens without a batch dimension."""
    return 1 if hidden.ndim > 2 else 0


def _detached_copy(tensor: torch.Tensor) -> torch.Tensor:
    """The strides stay, or a slice such as Gemma's per-layer input would cost each kind of block a second graph."""
    values = tensor.detach()
    own = values if _is_expanded(values) else values.new_empty_strided(values.shape, values.stride()).copy_(values)
    return alias(own.requires_grad_()) if tensor.requires_grad else own


def _is_expanded(tensor: torch.Tensor) -> bool:
    return any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _are_close(found: list[torch.Tensor], expected: list[torch.Tensor]) -> bool:
    """Errors are relative to the largest tensor, since a gradient that should be 0 (a key's bias) is all rounding."""
    largest = max(map(_norm, expected), default=0.0)
    return all(_norm(one - other) <= _TOLERANCE * largest for one, other in zip(found, expected, strict=True))


def _norm(tensor: torch.Tensor) -> float:
    """It makes no copy in fp32, which for a block's experts would take gigabytes."""
    return float(torch.linalg.vector_norm(tensor, dtype=at_least_fp32(tensor.dtype)))
