"""Attention over packed rows: in one kernel on a GPU, else row by row.

A dense mask over a whole lane would be 8 times slower.
This plugs into transformers' attention and mask interfaces, so windows follow from the model's own mask rule.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, cached_property
from itertools import chain, groupby
from typing import Any

import torch
from torch import nn
from torch.backends import cuda
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from plait import compat, fast_paths
from plait.cpu.dropout import causal_attention
from plait.fast_paths import FastPath
from plait.kernels import flash
from plait.self_test import passes_self_test

VARLEN_ATTENTION = "plait_by_row"
_OVERLAID = "the model lays a rule of its own over the causal mask"

_lanes: ContextVar[Sequence[Sequence[int]]] = ContextVar("lanes")


@contextmanager
def packed_lengths(lanes: Sequence[Sequence[int]]) -> Iterator[None]:
    """Tell the masks made inside this block the lengths of the rows in each lane."""
    token = _lanes.set(lanes)
    try:
        yield
    finally:
        _lanes.reset(token)


class VarlenMask:
    """Stands in for a mask. Blocks get it as an argument, so recompute sees the same rows as forward did."""

    def __init__(self, mask_function: Any, local_size: int | None = None, **options: Any) -> None:
        self._mask_function, self._options, self._lanes = mask_function, options, _lanes.get()
        self._is_overlaid = options.get("use_vmap", False)
        self.local_size = local_size
        self.rows: flash.CuSeqlens | None = None
        """For the kernel that takes all rows at once, where it runs."""
        is_plain = fast_paths.applies(FastPath.FLASH_ATTENTION, _OVERLAID if self._is_overlaid else None)
        if is_plain and flash.runs_on(options["device"], options.get("dtype", torch.float32)):
            self.rows = flash.CuSeqlens.of([*chain.from_iterable(self._lanes)], options["device"])

    @cached_property
    def runs(self) -> list[tuple[int, int, torch.Tensor | None]]:
        """Neighbours of one length share a call: their count, their length, and a mask unless it is causal."""
        rows = []
        for lane, lengths in enumerate(self._lanes):
            start = 0
            for length in lengths:
                rows.append((lane, start, length))
                start += length
        runs = []
        for length, neighbours in groupby(rows, key=lambda row: row[2]):
            places = list(neighbours)
            mask = None
            if self._is_overlaid or (self.local_size is not None and length > self.local_size):
                mask = torch.cat([_row_mask(self._mask_function, *place, self._options) for place in places])
            runs.append((len(places), length, mask))
        return runs


def _row_mask(mask_function: Any, lane: int, start: int, length: int, options: dict[str, Any]) -> torch.Tensor:
    return sdpa_mask(
        batch_size=1,
        q_length=length,
        kv_length=length,
        q_offset=start,
        kv_offset=start,
        mask_function=lambda batch, head, query, key: mask_function(batch + lane, head, query, key),
        allow_is_causal_skip=False,
        use_vmap=options.get("use_vmap", False),
        device=options["device"],
    )


def varlen_attention(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: VarlenMask,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    lanes, _, lane_length, _ = query.shape
    states_THD = [states.transpose(1, 2).flatten(0, 1) for states in (query, key, value)]
    rows, window, dropout = attention_mask.rows, attention_mask.local_size, options.get("dropout") or 0.0
    objection = None if rows is None else _against_flash(module, window, options)
    if rows is not None and not (objection := objection or flash.objection_to(query, key, value, dropout)):
        output = flash.attend(states_THD, rows, options.get("scaling"), window, dropout)
    else:
        output = _attend_in_turn(module, states_THD, attention_mask, options, objection)
    return output.unflatten(0, (lanes, lane_length)), None


@torch.compiler.disable  # it would be compiled again for each new set of lengths
def _attend_in_turn(
    module: nn.Module, states_THD: list[torch.Tensor], masks: VarlenMask, options: dict[str, Any], objection: str | None
) -> torch.Tensor:
    fast_paths.applies(FastPath.FLASH_ATTENTION, objection)  # noted here, where no compiler follows
    sizes = [count * length for count, length, _ in masks.runs]
    outputs = []
    for (count, length, mask), *run in zip(masks.runs, *(states.split(sizes) for states in states_THD), strict=True):
        states_RHLD = [states.unflatten(0, (count, length)).transpose(1, 2) for states in run]
        outputs.append(_attend(module, states_RHLD, mask, options).flatten(0, 1))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _against_flash(module: nn.Module, window: int | None, options: dict[str, Any]) -> str | None:
    # A local mask may also be one of chunks, so the module must name the same window.
    if window is not None and window != options.get("sliding_window"):
        return "the model's attention is local, and names no sliding window"
    if not _is_plain(module, options):
        return "the model's attention has a soft cap, sinks or a position bias, or isn't causal"
    return None


def _is_plain(module: nn.Module, options: dict[str, Any]) -> bool:
    """Whether attention is causal, with nothing done to its scores but scaling."""
    is_causal = getattr(module, "is_causal", True) and options.get("is_causal") is not False
    return is_causal and all(options.get(key) is None for key in ("softcap", "s_aux", "position_bias"))


def _attend(
    module: nn.Module, states: list[torch.Tensor], mask: torch.Tensor | None, options: dict[str, Any]
) -> torch.Tensor:
    query, key, value = states
    if options.get("softcap") is None and options.get("s_aux") is None:
        if options.get("dropout") and query.is_cpu and mask is None and _is_plain(module, options):
            return causal_attention(query, key, value, options.get("scaling"), options["dropout"])
        return sdpa_attention_forward(module, *states, mask, **options)[0]
    # No fused kernel has soft caps or sinks, so the model's own eager code runs on the row.
    if mask is None:
        mask = query.new_ones((1, 1, query.shape[2], query.shape[2]), dtype=torch.bool).tril()
    bias = query.new_zeros(mask.shape).masked_fill(~mask, torch.finfo(query.dtype).min)
    eager = sys.modules[type(module).forward.__module__].eager_attention_forward
    return eager(module, *states, bias, **options)[0]


AttentionInterface.register(VARLEN_ATTENTION, varlen_attention)
AttentionMaskInterface.register(VARLEN_ATTENTION, VarlenMask)


@contextmanager
def disable_cudnn_sdpa() -> Iterator[None]:
    """On Hopper and later SDPA prefers cuDNN, which builds a plan for each new shape. The other back ends need none.

    The switch holds for all threads, so a replay in backward takes the back end that forward took.
    """
    was_enabled = cuda.cudnn_sdp_enabled()
    if cuda.math_sdp_enabled():  # a caller who has turned that off might be left with no back end
        cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        cuda.enable_cudnn_sdp(was_enabled)


@contextmanager
def assume_padding(has_padding: bool) -> Iterator[None]:
    """Tell transformers' masks for SDPA whether any row is padded, which they would wait for the GPU to find out."""
    stock = AttentionMaskInterface()["sdpa"]
    known: dict[str, Any] = {"allow_is_causal_skip": False} if has_padding else {"attention_mask": None}
    AttentionMaskInterface.register("sdpa", lambda *args, **options: stock(*args, **options | known))
    try:
        yield
    finally:
        AttentionMaskInterface.register("sdpa", stock)


# Numbering packed rows for transformers' masks, without waiting for the GPU.
#
# The stock code reads the numbers back to see whether every lane is one row. That would stop the host at each
# micro-batch, and with it the gathers that run ahead. Only SDPA has a use for the answer.


@contextmanager
def sync_free_masks(attention: str, device: torch.device) -> Iterator[None]:
    is_fit = attention != "sdpa" and device.type == "cuda" and fast_paths.is_allowed(FastPath.MASKS_WITHOUT_SYNC)
    if not (is_fit and _sequence_ids_pass_self_test(device)):
        yield
        return
    stock = compat.swap_packed_sequence_finder(_row_numbers)
    try:
        yield
    finally:
        compat.swap_packed_sequence_finder(stock)


def _row_numbers(position_ids: torch.Tensor) -> torch.Tensor:
    fast_paths.record_run(FastPath.MASKS_WITHOUT_SYNC)
    return (position_ids.diff(prepend=position_ids[:, :1] - 1) != 1).cumsum(-1)


@cache
def _sequence_ids_pass_self_test(device: torch.device) -> bool:
    def trial() -> bool:
        positions = torch.tensor([[0, 1, 2, 0, 0, 1], [0, 1, 2, 3, 4, 5]], device=device)
        compat.swap_packed_sequence_finder(stock := compat.swap_packed_sequence_finder(_row_numbers))
        return torch.equal(_row_numbers(positions), stock(positions))

    return passes_self_test(FastPath.MASKS_WITHOUT_SYNC, trial, device)
