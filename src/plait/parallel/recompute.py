"""Activation checkpointing, which layouts and plans call `recompute`.

A checkpointed module saves only its inputs in forward, and computes its other activations again in backward.
"""

import copy
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from math import ceil
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, noop_context_fn

from plait import compat
from plait.kernels import selective_checkpoint
from plait.kernels.fp64 import force_fp64
from plait.kernels.override import Forward, wrap_forward
from plait.kernels.routing import RoutingReplay
from plait.parallel.activation_offload import ActivationOffload
from plait.parallel.pipeline.stage import mutable_arguments, with_arguments
from plait.parallel.routers import RouterRecord, records_in

_decisions: ContextVar[dict[object, bool] | None] = ContextVar("decisions", default=None)


def first_run_decisions() -> dict[object, bool]:
    """Return the place for decisions that change which tensors are saved, and so must hold for a recomputation too.

    In a pipeline, other micro-batches run between the two.
    """
    return {} if (decisions := _decisions.get()) is None else decisions


@contextmanager
def _deciding_alike(decisions: dict[object, bool]) -> Iterator[None]:
    token = _decisions.set(decisions)
    try:
        yield
    finally:
        _decisions.reset(token)


def select_evenly(blocks: list[str], share: float) -> list[str]:
    """Return at least `share` of the blocks, evenly spaced from the first."""
    count = ceil(round(share * len(blocks), 6))
    return [blocks[index * len(blocks) // count] for index in range(count)]


def checkpoint_modules(
    modules: Sequence[nn.Module],
    dtype: torch.dtype,
    copy_inputs: bool = False,
    save_attention: bool = False,
    offload: ActivationOffload | None = None,
) -> None:
    """Checkpoint each module's `forward` inside its hooks, so that FSDP has gathered the weights before it reruns.

    Args:
        copy_inputs: for modules that no probe has tried, which may write into their inputs.
        save_attention: save the output of flash attention over long sequences, in place of computing it again.
        offload: keeps what is saved on the host.
    """

    def wrapper(routers: list[RouterRecord], offload: ActivationOffload | None, forward: Forward) -> Forward:
        def checkpointed(*args: Any, **kwargs: Any) -> Any:
            if not torch.is_grad_enabled():
                return forward(*args, **kwargs)
            # Later layers write into what they share with this one, and its rerun must see what its first run saw.
            shared = mutable_arguments(args, kwargs)
            results = deque[selective_checkpoint.Results]()
            saved = offload and offload.saving(with_arguments(args, kwargs, dict.fromkeys(shared)), results)
            args, kwargs = with_arguments(args, kwargs, _shallow_copies(shared))
            if saved:
                args, kwargs = saved.with_placeholders((args, kwargs))
            replay, decisions = RoutingReplay() if routers else None, first_run_decisions()

            def run(kwargs: dict[str, Any], *args: Any) -> Any:
                if saved:
                    args, kwargs = saved.with_inputs((args, kwargs))
                own = shared or _shallow_copies(mutable_arguments(args, kwargs))
                args, kwargs = with_arguments(args, kwargs, own)
                shared.clear()  # only the first run writes into the originals
                routing = _routing_alike(replay, routers) if replay else nullcontext()
                with force_fp64(dtype), routing, _deciding_alike(decisions):
                    return forward(*(compat.with_copies(args, lambda tensor: True) if copy_inputs else args), **kwargs)

            context_fn = (
                partial(selective_checkpoint.checkpoint_contexts, results) if save_attention else noop_context_fn
            )
            output = checkpoint(run, kwargs, *args, use_reentrant=False, context_fn=context_fn)
            if saved:
                saved.after_forward(output)
            return output

        return checkpointed

    # A module inside a checkpointed one saves its input only in that one's recomputation.
    nested = {inner for module in modules for inner in module.modules() if inner is not module}
    for module in modules:
        wrap_forward(module, partial(wrapper, records_in(module), None if module in nested else offload))


@contextmanager
def _routing_alike(replay: RoutingReplay, routers: list[RouterRecord]) -> Iterator[None]:
    try:
        with replay:
            yield
    finally:
        for record in routers if replay.is_replaying else ():
            record.clear()  # nobody reads a rerun's logits, which would keep its activations alive


def _shallow_copies(arguments: dict[int | str, Any]) -> dict[int | str, Any]:
    return {key: copy.copy(value) for key, value in arguments.items()}


def disable_hf_checkpointing(model: nn.Module) -> bool:
    """Switch transformers' own gradient checkpointing off, and return whether it was on."""
    enabled = [module for module in model.modules() if getattr(module, "gradient_checkpointing", False)]
    for module in enabled:
        vars(module)["gradient_checkpointing"] = False
    return bool(enabled)
