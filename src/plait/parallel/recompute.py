"""Recompute: keep a module's inputs in forward, and make its other activations again in backward."""

from collections.abc import Callable, Iterable
from math import ceil
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, noop_context_fn

from plait import compat
from plait.kernels import selective_checkpoint
from plait.kernels.fp64 import force_fp64


def select_evenly(blocks: list[str], share: float) -> list[str]:
    """At least `share` of the blocks, evenly spaced from the first."""
    count = ceil(round(share * len(blocks), 6))
    return [blocks[number * len(blocks) // count] for number in range(count)]


def checkpoint_modules(
    modules: Iterable[nn.Module], dtype: torch.dtype, is_probed: bool = True, keeps_dear: bool = False
) -> None:
    """Wraps `forward` itself, inside any hooks, so that FSDP has gathered the weights before a replay.

    A module that no probe has tried may write into its inputs, so it gets copies.
    With `keeps_dear`, flash attention over long rows isn't run again.
    """
    for module in modules:
        module.forward = _recomputed(module.forward, dtype, is_probed, keeps_dear)


def _recomputed(
    forward: Callable[..., Any], dtype: torch.dtype, is_probed: bool, keeps_dear: bool
) -> Callable[..., Any]:
    contexts = selective_checkpoint.checkpoint_contexts if keeps_dear else noop_context_fn

    def replayable(kwargs: dict[str, Any], *args: Any) -> Any:
        with force_fp64(dtype):
            return forward(*(args if is_probed else compat.with_copies(args, lambda tensor: True)), **kwargs)

    def recomputing(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        return checkpoint(replayable, kwargs, *args, use_reentrant=False, context_fn=contexts)

    return recomputing


def disable_hf_checkpointing(model: nn.Module) -> bool:
    """Switch transformers' own gradient checkpointing off, and say whether it was on."""
    switched_on = [module for module in model.modules() if getattr(module, "gradient_checkpointing", False)]
    for module in switched_on:
        vars(module)["gradient_checkpointing"] = False
    return bool(switched_on)
