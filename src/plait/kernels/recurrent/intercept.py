"""Taking over the functions in which recurrent layers mix tokens.

transformers' recurrent layers all do that in a few functions of their model's module, which stand for the kernels of
causal-conv1d, flash-linear-attention and mamba-ssm. Only those need the boundaries. A layer's own forward, with its
projections and their hooks, runs once on all packed tokens.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from plait import compat
from plait.compat.hub_kernels import KernelFunction, has_kernelized_functions, wrap_kernel_functions
from plait.kernels.override import Forward, wrap_forward
from plait.kernels.recurrent.scans import SCANS, Sequences, ShardedSequences, run_packed

_PACKAGES = ("causal_conv1d", "fla", "mamba_ssm")
_WHOLE_LAYERS = ("mamba_inner_fn", "mamba_split_conv1d_scan_combined")
"""These read the weights of a layer's projections, and so would skip LoRA and tensor parallel's collectives."""


class _Pass(threading.local):
    """torch.compile can't read a `ContextVar`, and the dispatchers also run in models that aren't plait's."""

    is_running = False
    sequences: Sequences | None = None
    """It is `None` in a pass that is neither packed nor sharded."""


_pass = _Pass()


def intercept_scans(model: nn.Module) -> bool:
    """Put a dispatcher in the place of each such function of the model, and return whether it has any.

    The dispatchers stay, and call transformers' own functions outside `recurrent_pass`.
    """
    names = {base.__module__ for module in model.modules() for base in type(module).__mro__}
    modules = [sys.modules[name] for name in names if name.startswith("transformers.models.")]
    return sum(wrap_kernel_functions(module, _PACKAGES, _dispatcher) for module in modules) > 0


def mixes_tokens_in_scans(module: nn.Module) -> bool:
    """Return whether a recurrent layer lies in this module. Each has a short convolution."""
    return any(isinstance(each, nn.Conv1d) for each in module.modules())


def bypasses_dispatchers(module: nn.Module) -> bool:
    """Return whether a recurrent layer calls a hub's kernels, which would run over the ends of sequences."""
    return has_kernelized_functions(module) and mixes_tokens_in_scans(module)


@contextmanager
def recurrent_pass(sequences: Sequences | None) -> Iterator[None]:
    before = _pass.is_running, _pass.sequences
    _pass.is_running, _pass.sequences = True, sequences
    try:
        yield
    finally:
        _pass.is_running, _pass.sequences = before


def on_whole_sequences(forward: Forward) -> Forward:
    """Wrap the forward of a module whose input has been all-gathered, so that its scans exchange nothing."""

    def run(*args: Any, **kwargs: Any) -> Any:
        if not isinstance(_pass.sequences, ShardedSequences):
            return forward(*args, **kwargs)
        with recurrent_pass(_pass.sequences.whole):
            return forward(*args, **kwargs)

    return run


@contextmanager
def keeping_sequences(modules: list[nn.Module]) -> Iterator[None]:
    """Make the boundaries an argument of the wrappers that the modules get in this block.

    Activation checkpointing then saves them for backward, which runs after other micro-batches and in another thread.
    """

    def inner(forward: Forward) -> Forward:
        def run(*args: Any, packed_sequences: Sequences | None, **kwargs: Any) -> Any:
            with recurrent_pass(packed_sequences):
                return forward(*args, **kwargs)

        return run

    def outer(forward: Forward) -> Forward:
        return lambda *args, **kwargs: forward(*args, packed_sequences=_pass.sequences, **kwargs)

    for module in modules:
        wrap_forward(module, inner)
    yield
    for module in modules:
        wrap_forward(module, outer)


def _dispatcher(function: KernelFunction) -> Callable[..., Any]:
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        if _pass.sequences is not None and function.name in SCANS:
            return run_packed(function, _pass.sequences, args, kwargs)
        if _pass.is_running and function.name in _WHOLE_LAYERS:
            return None  # as without the kernel, so the layer goes on step by step
        # transformers 5.17 would give the tiny model's CPU tensors to an installed GPU kernel.
        has_boundaries = kwargs.get("seq_idx") is not None or kwargs.get("cu_seqlens") is not None
        if function.is_installed and not has_boundaries and compat.tensors_in((args, kwargs))[0].is_cpu:
            return function.fallback(*args, **kwargs)
        return function.stock(*args, **kwargs)

    return dispatch
