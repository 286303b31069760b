"""The rules that fill in what a layout leaves open. They read sizes, never clocks, so ranks and runs agree."""

from dataclasses import replace
from typing import Any

import torch

from plait.distributed import memory
from plait.engine.trial import Way
from plait.errors import Refusal
from plait.kernels.attention import BY_ROW
from plait.layout import Layout, bytes_of, grid_shape
from plait.models.routers import wants_balancing
from plait.models.tree import count_parameters, find_blocks, hidden_width

PRECISIONS = {"fp64": torch.float64, "fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

_STATE_SHARE = 0.5
"""Of a device's memory, for parameters, gradients and optimizer state."""
_USABLE_SHARE = 0.8
_MEASURED_SHARE = 0.9
"""What is usable once a step has been measured. The allocator loses some to gaps."""
_MOST_TOKENS = {"cpu": 1024, "cuda": 16384}
_FEWEST_TOKENS = {"cpu": 256, "cuda": 2048}
_VALUES_PER_WIDTH = 24
"""Activations that a block keeps for a token, in units of the hidden size."""
_UNSPLIT_VALUES = 6
"""Those of them around the norms, which every tensor rank has whole."""
_GATHERED_VALUES = 2
"""The inputs of attention and MLP, which stay whole even under sequence parallel."""
_FEWEST_TO_COMPILE = 50_000_000
"""Parameters in the blocks. A smaller model has often finished before it would be compiled."""


def choose_precision(wanted: str | None, device: torch.device) -> str:
    if wanted is None:
        has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return "bf16" if has_bf16 else "fp32"
    if not isinstance(wanted, str) or wanted not in PRECISIONS:
        raise Refusal(f"precision is {wanted!r}; it takes one of {', '.join(map(repr, PRECISIONS))}.")
    return wanted


def export_dtype(wanted: torch.dtype | str | None) -> torch.dtype | None:
    known = {name: dtype for short, dtype in PRECISIONS.items() for name in (short, str(dtype).removeprefix("torch."))}
    if wanted is not None and (name := str(wanted).removeprefix("torch.")) not in known:
        raise Refusal(f"dtype is {wanted!r}; it takes one of {', '.join(map(repr, PRECISIONS))}, or torch's.")
    return None if wanted is None else known[name]


def choose_layout(
    layout: Layout,
    model: Any,
    dtype: torch.dtype,
    device: torch.device,
    capacity: int,
    trains: bool,
    rounds_frozen: bool = False,
) -> Layout:
    """The lowest ZeRO stage that fits, then the largest micro-batch, and recompute if even a small one doesn't.

    With `rounds_frozen`, frozen weights are kept only in `dtype`.
    """
    shards, holders = layout.data_ranks // layout.replicas, layout.tensor * layout.pipeline
    share = layout.tensor_depth / holders
    sizes = [
        share * _state_bytes(model, zero, shards, dtype, trains, rounds_frozen, layout.offload) for zero in range(4)
    ]
    if layout.offload == "auto" and sizes[3] > _STATE_SHARE * capacity:
        sizes[3] = 0
    zero = layout.zero
    if zero is None:
        # Stage 1 moves no more bytes than stage 0, and divides the optimizer's work.
        stages = {"none": (1, 2) if shards > 1 else (0,), "optimizer": (2,)}.get(layout.offload, ())
        zero = next((stage for stage in stages if sizes[stage] <= _STATE_SHARE * capacity), 3)
    room = max(0.0, _USABLE_SHARE * capacity - sizes[zero])

    fewest = layout.micro_batch_tokens or _FEWEST_TOKENS[device.type]
    recompute = layout.recompute
    if recompute is None:
        whole = fewest * _bytes_per_token(replace(layout, recompute=0), model, dtype, device, trains)
        recompute = 1.0 if trains and whole > room else 0.0
    layout = replace(layout, zero=zero, recompute=recompute)
    # A pipeline idles while it fills and drains, so it wants many micro-batches more than large ones.
    tokens = (_MOST_TOKENS if layout.pipeline == 1 else _FEWEST_TOKENS)[device.type]
    while tokens > fewest and tokens * _bytes_per_token(layout, model, dtype, device, trains) > room:
        tokens //= 2
    return replace(layout, micro_batch_tokens=layout.micro_batch_tokens or tokens)


def room_left(
    layout: Layout, model: Any, dtype: torch.dtype, device: torch.device, tokens: int, streamed: int
) -> float:
    """For `offload=auto`, after micro-batches of so many tokens. Later ones may be full.

    The CPU has no memory of its own to measure, so `streamed` bytes and the estimate for all tokens stand in.
    """
    budget = bytes_of(layout.device_memory) or memory.capacity(device)
    used, seen = streamed, 0
    if device.type == "cuda":
        budget = min(budget, memory.free_memory(device) + torch.cuda.memory_allocated(device))
        used, seen = memory.peak(device), tokens
    unseen = max(0, (layout.micro_batch_tokens or 0) - seen)
    return _MEASURED_SHARE * budget - used - unseen * _bytes_per_token(layout, model, dtype, device, trains=True)


def _bytes_per_token(layout: Layout, model: Any, dtype: torch.dtype, device: torch.device, trains: bool) -> float:
    """Of activations: those that the blocks keep, and those of the block that runs."""
    unsplit = 0 if grid_shape(layout) else _GATHERED_VALUES if layout.sequence_parallel else _UNSPLIT_VALUES
    values, recompute = unsplit + (_VALUES_PER_WIDTH - unsplit) / layout.tensor, layout.recompute or 0
    # A recomputed block keeps its input, and where flash attention runs, that one's output.
    survivors = 2 if device.type == "cuda" and dtype.itemsize == 2 else 1
    kept = max(1, len(find_blocks(model))) * ((1 - recompute) * values + recompute * survivors) if trains else 0
    return (kept + values) * hidden_width(model) * dtype.itemsize


def compiling_pays(model: Any, way: Way, layout: Layout, dtype: torch.dtype, device: torch.device) -> bool:
    """Blocks that are split, cut or listened to by the balancing loss have hooks that must run as they are."""
    is_plain = way.attention == BY_ROW and layout.tensor == layout.pipeline == 1 and not wants_balancing(model)
    size = sum(count_parameters(model.get_submodule(name)) for name in find_blocks(model))
    return device.type == "cuda" and dtype.itemsize == 2 and is_plain and size >= _FEWEST_TO_COMPILE


def _state_bytes(
    model: Any, zero: int, shards: int, dtype: torch.dtype, trains: bool, rounds_frozen: bool, offload: str
) -> float:
    """With Adam: a master copy of each parameter, and a gradient and two moments of each that trains."""
    master = max(4, dtype.itemsize)
    total = count_parameters(model)
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad and trains)
    rounded = sum(each.numel() for each in model.parameters() if rounds_frozen and not each.requires_grad)
    rounded *= dtype.itemsize < master
    if offload != "none":
        copies = 0 if offload == "parameters" else dtype.itemsize * total / (shards if zero == 3 else 1)
        return copies + (master * trained if zero < 2 else 0)
    divisible = master * (total - rounded + 3 * trained) + (dtype.itemsize * rounded if zero == 3 else 0)
    sharded = divisible / (shards if zero else 1)
    return sharded + (dtype.itemsize * total if zero < 3 else 0) + (master * trained if zero == 1 else 0)
