"""These rules fill in what a layout leaves open. They read sizes, never clocks, so that ranks and runs agree."""

import logging
from dataclasses import replace
from math import inf
from typing import Any

import torch

from plait.config.layout import Layout, format_bytes, parse_bytes
from plait.distributed import memory
from plait.errors import Refusal
from plait.resolve.memory.peak import MemoryEstimate, estimate_peak_memory
from plait.resolve.memory.remedies import remedies
from plait.resolve.memory.stats import ModelStats
from plait.resolve.memory.workload import BatchStats, MicroBatchStats, estimate_micro_batches, num_batch_shards
from plait.resolve.probe.expert import allowed_expert_ranks

log = logging.getLogger("plait")

PRECISIONS = {"fp64": torch.float64, "fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

_STATE_FRACTION = 0.5
"""Parameters, gradients and optimizer state may take this much of a device's memory."""
_USABLE_FRACTION = 0.8
"""The rules fill only this much, since they know neither what the probe will find nor all the rows."""
MAX_MEMORY_FRACTION = 0.9
"""This much is usable once those are known. The allocator loses the rest to fragmentation."""
_SAVING_WORTH_NAMING = 0.05
SMALLER_IMAGES = "data.image_processor makes images smaller, by settings such as max_pixels or do_image_splitting."
_UNKNOWN_IMAGE_SHARE = 0.5
"""If a model may be given images and its rows aren't known, this much of a micro-batch is taken to be image tokens."""
MAX_MICRO_BATCH_TOKENS = {"cpu": 1024, "cuda": 16384}
MIN_MICRO_BATCH_TOKENS = {"cpu": 256, "cuda": 2048}
"""Both limits are for one context rank."""
TILE_TOKENS = {"cpu": 1024, "cuda": 4096}


def choose_precision(wanted: str | None, device: torch.device) -> str:
    if wanted is None:
        has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return "bf16" if has_bf16 else "fp32"
    if not isinstance(wanted, str) or wanted not in PRECISIONS:
        raise Refusal(f"precision is {wanted!r}; it takes one of {', '.join(map(repr, PRECISIONS))}.")
    return wanted


def export_dtype(wanted: torch.dtype | str | None) -> torch.dtype | None:
    """Parse the `dtype` of an export, which may be given by plait's name, by torch's name or as itself."""
    known = {name: dtype for short, dtype in PRECISIONS.items() for name in (short, str(dtype).removeprefix("torch."))}
    if wanted is not None and (name := str(wanted).removeprefix("torch.")) not in known:
        raise Refusal(f"dtype is {wanted!r}; it takes one of {', '.join(map(repr, PRECISIONS))}, or torch's.")
    return None if wanted is None else known[name]


def choose_layout(layout: Layout, stats: ModelStats, capacity: int, host_capacity: float = inf) -> Layout:
    """Take the lowest ZeRO stage that fits, then the largest micro-batch. Recompute if even a small one won't fit.

    Only if that isn't enough are blocks tiled, then activations offloaded into the host's `host_capacity`, and then
    attention recomputed.
    """
    given, min_tokens = layout, layout.micro_batch_tokens or layout.context * MIN_MICRO_BATCH_TOKENS[stats.device]
    layout = replace(layout, tile_tokens=layout.tile_tokens or 0, offload_activations=bool(layout.offload_activations))
    layout = replace(layout, recompute_attention=bool(layout.recompute_attention))
    if layout.share_prefixes is None and stats.workload.repeats_prompts:
        layout = replace(layout, share_prefixes=True)

    def holds_state(candidate: Layout) -> bool:
        return sum(_estimate_when_full(stats, candidate, tokens=0).tensors) <= _STATE_FRACTION * capacity

    def fits(candidate: Layout, tokens: int = min_tokens) -> bool:
        return _estimate_when_full(stats, candidate, tokens).on_device <= _USABLE_FRACTION * capacity

    if layout.zero is None:
        # Stage 1 moves no more bytes than stage 0, and divides the optimizer's work.
        is_sharded = layout.shard_ranks > 1
        stages = {"none": (1, 2) if is_sharded else (0,), "optimizer": (2,)}.get(layout.offload, ())
        candidates = (replace(layout, zero=stage) for stage in stages)
        layout = next(filter(holds_state, candidates), replace(layout, zero=3))
        # With one shard, stage 3 saves only the 16-bit copy, and casts the weights anew for each use.
        unsharded = replace(layout, zero=0, recompute=layout.recompute or 0)
        largest = layout.micro_batch_tokens or layout.context * MAX_MICRO_BATCH_TOKENS[stats.device]
        if stages == (0,) and layout.zero and fits(unsharded, largest):
            layout = replace(layout, zero=0)
    # Activations shouldn't take the room in which `auto` could keep the weights.
    offload = layout.offload
    if offload == "auto" and holds_state(kept := replace(layout, offload="optimizer")):
        layout = kept
    if layout.recompute is None:
        layout = replace(
            layout, recompute=float(stats.workload.trains and (layout.offload_activations or not fits(layout)))
        )
    # A pipeline idles while it fills and drains, so it wants many micro-batches more than large ones.
    limits = MAX_MICRO_BATCH_TOKENS if layout.pipeline == 1 else MIN_MICRO_BATCH_TOKENS
    tokens = layout.micro_batch_tokens or layout.context * limits[stats.device]
    while tokens > min_tokens and not fits(layout, tokens):
        tokens //= 2
    layout = replace(layout, offload=offload, micro_batch_tokens=tokens)
    return _fit_longest_row(layout, given, stats, capacity, host_capacity)


def _fit_longest_row(layout: Layout, given: Layout, stats: ModelStats, capacity: int, host_capacity: float) -> Layout:
    """A micro-batch can't be smaller than a row. While it doesn't fit, take each open option that saves memory."""
    # A script's rows aren't known, but the size that it gives its micro-batches may be that of one.
    tokens = given.micro_batch_tokens
    rows = stats.workload.known_rows or (BatchStats(1, tokens, tokens) if tokens else None)
    if rows is None or not stats.workload.trains:
        return layout
    micro, tile = estimate_micro_batches(rows, layout), TILE_TOKENS[stats.device]

    def peak(candidate: Layout) -> float:
        return estimate_peak_memory(stats, candidate, micro).peak_within(MAX_MEMORY_FRACTION * host_capacity)

    # Recompute and ZeRO 3 slow every step, so they wait for a sure miss. The larger tile leaves most rows whole.
    options: list[tuple[str, Any, float]] = [
        ("recompute", 1.0, 1),
        ("tile_tokens", max(tile, (layout.micro_batch_tokens or 0) // layout.context), MAX_MEMORY_FRACTION),
        ("tile_tokens", tile, MAX_MEMORY_FRACTION),
        ("offload_activations", stats.device != "cpu", MAX_MEMORY_FRACTION),
        ("recompute_attention", True, MAX_MEMORY_FRACTION),
        ("zero", 3, 1),
    ]
    for key, value, fraction in options:
        if getattr(given, key) is None and peak(layout) > fraction * capacity:
            layout = min(layout, replace(layout, **{key: value}), key=peak)
    if layout.recompute_attention and given.recompute_attention is None and given.zero is None:
        # On so long a row ZeRO 3 costs far less time than attention does, so it is preferred if it is enough alone.
        sharded = replace(layout, zero=3, recompute_attention=False)
        return sharded if peak(sharded) <= MAX_MEMORY_FRACTION * capacity else layout
    return layout


def warn_if_too_large(layout: Layout, stats: ModelStats, capacity: int, given: Layout | None = None) -> None:
    """`given` is the layout before its open fields were chosen."""
    if (rows := stats.workload.rows) is None:
        return
    micro = estimate_micro_batches(stats.workload.at_worst(rows), layout)
    if (needed := estimate_peak_memory(stats, layout, micro).peak) > capacity:
        log.warning(
            "This layout is unlikely to fit: a rank needs about %s, and has %s.%s To see other layouts, give "
            "`plait plan` the same arguments, and then layout=null --ranks %d --memory %s --hardware here.",
            *(format_bytes(needed), format_bytes(capacity)),
            expert_advice(stats, layout, micro)
            + image_advice(stats, layout)
            + _remedy_advice(stats, given or layout, capacity, rows),
            *(layout.ranks, format_bytes(capacity).replace(" ", "")),
        )


def _remedy_advice(stats: ModelStats, given: Layout, capacity: int, rows: BatchStats) -> str:
    for remedy in remedies(stats):
        changed = remedy.applied_to(stats)
        layout = choose_layout(given, changed, capacity)
        needed = estimate_peak_memory(changed, layout, estimate_micro_batches(stats.workload.at_worst(rows), layout))
        if needed.peak <= MAX_MEMORY_FRACTION * capacity:
            return f" With {remedy}, it would need about {format_bytes(needed.peak)}."
    return ""


def expert_advice(stats: ModelStats, layout: Layout, micro: MicroBatchStats) -> str:
    """Return a sentence, with a space before it, on the `layout.expert` that saves the most, if any saves much."""
    sizes = {layout.expert, *allowed_expert_ranks(stats.model, layout)}
    peaks = {size: estimate_peak_memory(stats, replace(layout, expert=size), micro).peak for size in sorted(sizes)}
    best = min(peaks, key=peaks.__getitem__)
    if peaks[best] > (1 - _SAVING_WORTH_NAMING) * peaks[layout.expert]:
        return ""
    return f" With layout.expert={best}, it would need about {format_bytes(peaks[best])}."


def image_advice(stats: ModelStats, layout: Layout) -> str:
    """Return a sentence, with a space before it, on images of half the height and width, if those save much."""
    if not (rows := stats.workload.rows) or not rows.images.most:
        return ""
    now, smaller = (
        estimate_peak_memory(stats, layout, estimate_micro_batches(stats.workload.at_worst(own), layout)).peak
        for own in (rows, rows.with_images_scaled(1 / 4))
    )
    if smaller > (1 - _SAVING_WORTH_NAMING) * now:
        return ""
    return f" With a quarter of the image tokens, it would need about {format_bytes(smaller)}. {SMALLER_IMAGES}"


def offload_headroom(layout: Layout, stats: ModelStats, device: torch.device, tokens: int, streamed: int) -> float:
    """Return the bytes that `offload=auto` may fill after micro-batches of `tokens`, given that later ones may be full.

    The CPU has no memory of its own to measure, so `streamed` bytes and the estimate for all tokens stand in.
    """
    budget = parse_bytes(layout.device_memory) or memory.capacity(device)
    used, seen = streamed, 0.0
    if device.type == "cuda":
        budget = min(budget, memory.free_memory(device) + torch.cuda.memory_allocated(device))
        used, seen = memory.peak(device), tokens / num_batch_shards(layout) / layout.context
    full = _full_micro_batches(stats, layout, layout.micro_batch_tokens or 0)
    if rows := stats.workload.known_rows:
        longest = estimate_micro_batches(rows, layout)
        full = full._replace(max_tokens=max(full.max_tokens, longest.max_tokens), length=longest.length)
    so_far = full._replace(max_tokens=seen, max_image_tokens=0)  # the steps so far may have had no image
    now, later = (estimate_peak_memory(stats, layout, each).tensors for each in (so_far, full))
    return MAX_MEMORY_FRACTION * budget - used - max(0, sum(later) - sum(now))


def _estimate_when_full(stats: ModelStats, layout: Layout, tokens: int) -> MemoryEstimate:
    return estimate_peak_memory(stats, layout, _full_micro_batches(stats, layout, tokens))


def _full_micro_batches(stats: ModelStats, layout: Layout, tokens: int) -> MicroBatchStats:
    """Assume enough micro-batches to fill a pipeline, each with `tokens` or with one row that is longer."""
    rows, number = stats.workload.rows, 2 * layout.pipeline
    own = tokens / num_batch_shards(layout) / layout.context
    if rows is None or not tokens:
        micro = MicroBatchStats(number, own, own, min(tokens, MIN_MICRO_BATCH_TOKENS[stats.device]))
        share = _UNKNOWN_IMAGE_SHARE
        return micro._replace(max_image_tokens=share * tokens, row_image_tokens=share * micro.length)
    real = estimate_micro_batches(rows, replace(layout, micro_batch_tokens=tokens))
    return real._replace(number=max(number, real.number), max_tokens=max(own, real.max_tokens))
