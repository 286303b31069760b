"""Taking over the functions in which recurrent layers mix tokens.

transformers' recurrent layers all do that in a few functions of their model's module, which stand for the kernels of
causal-conv1d, flash-linear-attention and mamba-ssm. Only those need the boundaries. A layer's own forward, with its
projections and their hooks, runs once on all packed tokens.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import nn

from plait import compat
from plait.compat.hub_kernels import KernelFunction, wrap_kernel_functions
from plait.kernels.override import Forward, wrap_forward
from plait.kernels.recurrent.scans import SCANS, run_packed
from plait.kernels.recurrent.sequences import PackedSequences

_PACKAGES = ("causal_conv1d", "fla", "mamba_ssm")
_WHOLE_LAYERS = ("mamba_inner_fn", "mamba_split_conv1d_scan_combined")
"""These read the weights of a layer's projections, and so would skip LoRA and tensor parallel's collectives."""

_sequences: ContextVar[PackedSequences | None] = ContextVar("packed_sequences")
"""It is set during plait's passes, to `None` in those that aren't packed."""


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


@contextmanager
def recurrent_pass(sequences: PackedSequences | None) -> Iterator[None]:
    token = _sequences.set(sequences)
    try:
        yield
    finally:
        _sequences.reset(token)


@contextmanager
def keeping_sequences(modules: list[nn.Module]) -> Iterator[None]:
    """Make the boundaries an argument of the wrappers that the modules get in this block.

    Activation checkpointing then saves them for backward, which runs after other micro-batches and in another thread.
    """

    def inner(forward: Forward) -> Forward:
        def run(*args: Any, packed_sequences: PackedSequences | None, **kwargs: Any) -> Any:
            with recurrent_pass(packed_sequences):
                return forward(*args, **kwargs)

        return run

    def outer(forward: Forward) -> Forward:
        return lambda *args, **kwargs: forward(*args, packed_sequences=_sequences.get(None), **kwargs)

    for module in modules:
        wrap_forward(module, inner)
    yield
    for module in modules:
        wrap_forward(module, outer)


def _dispatcher(function: KernelFunction) -> Callable[..., Any]:
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        sequences = _sequences.get(False)
        if isinstance(sequences, PackedSequences) and function.name in SCANS:
            return run_packed(function, sequences, args, kwargs)
        if sequences is not False and function.name in _WHOLE_LAYERS:
            return None  # as without the kernel, so the layer goes on step by step
        # transformers 5.17 would give the tiny model's CPU tensors to an installed GPU kernel.
        if function.is_installed and compat.tensors_in((args, kwargs))[0].is_cpu:
            return function.fallback(*args, **kwargs)
        return function.stock(*args, **kwargs)

    return dispatch
