"""Variable-length attention over packed sequences, and the switches that keep torch's own attention (SDPA) fast.

On a GPU one flash attention kernel takes all sequences, and elsewhere they are attended to one after the other. A dense
mask over the packed length would be 8 times slower. This plugs into transformers' attention and mask interfaces, so
sliding windows follow from the model's own mask function.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, cached_property
from itertools import chain, groupby
from typing import Any

import torch
from torch import Tensor, nn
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
"""The name of this `attn_implementation` in transformers' registries."""

_packed_lengths: ContextVar[Sequence[Sequence[int]]] = ContextVar("packed_lengths")


@contextmanager
def packed_lengths(lengths: Sequence[Sequence[int]]) -> Iterator[None]:
    """Tell the masks made inside this block the lengths of the sequences at each index of the batch dimension."""
    token = _packed_lengths.set(lengths)
    try:
        yield
    finally:
        _packed_lengths.reset(token)


class VarlenMask:
    """Stands in for a mask tensor. Blocks get it as an argument, so a checkpointed block sees the same in backward."""

    def __init__(self, mask_function: Any, local_size: int | None = None, **options: Any) -> None:
        self._mask_function, self._options, self._lengths = mask_function, options, _packed_lengths.get()
        self._has_overlay = options.get("use_vmap", False)
        self.local_size = local_size
        self.cu_seqlens: flash.CuSeqlens | None = None
        """The sequences' boundaries, if flash attention can run on this device and dtype."""
        device, dtype = options["device"], options.get("dtype", torch.float32)
        if self._has_overlay:
            fast_paths.applies(FastPath.FLASH_ATTENTION, "the model lays a rule of its own over the causal mask")
        elif device.type in flash.DEVICES and flash.is_available(device, dtype):
            self.cu_seqlens = flash.CuSeqlens.of([*chain.from_iterable(self._lengths)], device)

    @cached_property
    def groups(self) -> list[tuple[int, int, Tensor | None]]:
        """Neighbouring sequences of one length share a call. Each group has a count, a length and any dense mask."""
        sequences = []
        for batch_index, lengths in enumerate(self._lengths):
            start = 0
            for length in lengths:
                sequences.append((batch_index, start, length))
                start += length
        groups = []
        for length, neighbours in groupby(sequences, key=lambda sequence: sequence[2]):
            members = list(neighbours)
            mask = None
            if self._has_overlay or (self.local_size is not None and length > self.local_size):
                mask = torch.cat([self._dense_mask(*member) for member in members])
            groups.append((len(members), length, mask))
        return groups

    def _dense_mask(self, batch_index: int, start: int, length: int) -> Tensor:
        return sdpa_mask(
            batch_size=1,
            q_length=length,
            kv_length=length,
            q_offset=start,
            kv_offset=start,
            mask_function=lambda batch, head, query, key: self._mask_function(batch + batch_index, head, query, key),
            allow_is_causal_skip=False,
            use_vmap=self._has_overlay,
            device=self._options["device"],
        )


def varlen_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: VarlenMask, **options: Any
) -> tuple[Tensor, None]:
    """Attend within each packed sequence. The signature is that of transformers' attention functions."""
    batch_size, _, packed_length, _ = query.shape
    qkv_THD = [states.transpose(1, 2).flatten(0, 1) for states in (query, key, value)]
    cu_seqlens, window, dropout = attention_mask.cu_seqlens, attention_mask.local_size, options.get("dropout") or 0.0
    skip_reason = None
    if cu_seqlens is not None:
        skip_reason = _flash_skip_reason(module, window, options) or flash.skip_reason(query, key, value, dropout)
    if cu_seqlens is not None and skip_reason is None:
        output = flash.attend(qkv_THD, cu_seqlens, options.get("scaling"), window, dropout)
    else:
        output = _attend_by_sequence(module, qkv_THD, attention_mask, options, skip_reason)
    return output.unflatten(0, (batch_size, packed_length)), None


AttentionInterface.register(VARLEN_ATTENTION, varlen_attention)
AttentionMaskInterface.register(VARLEN_ATTENTION, VarlenMask)


@torch.compiler.disable  # it would be compiled again for each new set of lengths
def _attend_by_sequence(
    module: nn.Module, qkv_THD: list[Tensor], masks: VarlenMask, options: dict[str, Any], skip_reason: str | None
) -> Tensor:
    if skip_reason is not None:
        fast_paths.applies(FastPath.FLASH_ATTENTION, skip_reason)  # recorded here, where the compiler doesn't trace
    sizes = [count * length for count, length, _ in masks.groups]
    outputs = []
    for (count, length, mask), *group in zip(masks.groups, *(states.split(sizes) for states in qkv_THD), strict=True):
        qkv_BHLD = [states.unflatten(0, (count, length)).transpose(1, 2) for states in group]
        outputs.append(_attend(module, qkv_BHLD, mask, options).flatten(0, 1))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _attend(module: nn.Module, qkv: list[Tensor], mask: Tensor | None, options: dict[str, Any]) -> Tensor:
    query, key, value = qkv
    if options.get("softcap") is None and options.get("s_aux") is None:
        if options.get("dropout") and query.is_cpu and mask is None and _is_plain_causal(module, options):
            return causal_attention(query, key, value, options.get("scaling"), options["dropout"])
        return sdpa_attention_forward(module, *qkv, mask, **options)[0]
    # No fused kernel has soft caps or sinks, so the model's own eager code runs on the sequence.
    if mask is None:
        mask = query.new_ones((1, 1, query.shape[2], query.shape[2]), dtype=torch.bool).tril()
    bias = query.new_zeros(mask.shape).masked_fill(~mask, torch.finfo(query.dtype).min)
    eager = sys.modules[type(module).forward.__module__].eager_attention_forward
    return eager(module, *qkv, bias, **options)[0]


def _flash_skip_reason(module: nn.Module, window: int | None, options: dict[str, Any]) -> str | None:
    # A local mask may also be one of chunks, so the module must name the same window.
    if window is not None and window != options.get("sliding_window"):
        return "the model's attention is local, and names no sliding window"
    if not _is_plain_causal(module, options):
        return "the model's attention has a soft cap, sinks or a position bias, or isn't causal"
    return None


def _is_plain_causal(module: nn.Module, options: dict[str, Any]) -> bool:
    """Return whether attention is causal, with nothing done to its scores but scaling."""
    is_causal = getattr(module, "is_causal", True) and options.get("is_causal") is not False
    return is_causal and all(options.get(key) is None for key in ("softcap", "s_aux", "position_bias"))


# --- SDPA and masks on shapes that change from call to call ---


@contextmanager
def disable_cudnn_sdpa() -> Iterator[None]:
    """Keep SDPA from choosing cuDNN, which it prefers from Hopper on, and which builds a plan for each new shape.

    The switch holds for all threads, so a checkpointed block takes the same backend in backward as in forward.
    """
    was_enabled = cuda.cudnn_sdp_enabled()
    if cuda.math_sdp_enabled():  # a caller who has turned that off might be left with no backend
        cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        cuda.enable_cudnn_sdp(was_enabled)


@contextmanager
def assume_padding(has_padding: bool) -> Iterator[None]:
    """Tell transformers' masks for SDPA whether any sequence is padded. They would sync with the GPU to find out."""
    original = AttentionMaskInterface()["sdpa"]
    known: dict[str, Any] = {"allow_is_causal_skip": False} if has_padding else {"attention_mask": None}
    AttentionMaskInterface.register("sdpa", lambda *args, **options: original(*args, **options | known))
    try:
        yield
    finally:
        AttentionMaskInterface.register("sdpa", original)


@contextmanager
def sync_free_masks(attention: str, device: torch.device) -> Iterator[None]:
    """Have transformers number packed sequences without syncing with the GPU.

    Its own code reads the numbers back to see whether anything is packed at all. That would stop the host at each
    micro-batch, and with it FSDP's prefetching. Only SDPA has a use for the answer.
    """
    is_wanted = attention != "sdpa" and device.type == "cuda" and fast_paths.is_allowed(FastPath.MASKS_WITHOUT_SYNC)
    if not (is_wanted and _sequence_ids_pass_self_test(device)):
        yield
        return
    original = compat.swap_packed_sequence_finder(_sequence_ids)
    try:
        yield
    finally:
        compat.swap_packed_sequence_finder(original)


def _sequence_ids(position_ids: Tensor) -> Tensor:
    fast_paths.record_run(FastPath.MASKS_WITHOUT_SYNC)
    return (position_ids.diff(prepend=position_ids[:, :1] - 1) != 1).cumsum(-1)


@cache
def _sequence_ids_pass_self_test(device: torch.device) -> bool:
    def test() -> bool:
        positions = torch.tensor([[0, 1, 2, 0, 0, 1], [0, 1, 2, 3, 4, 5]], device=device)
        compat.swap_packed_sequence_finder(original := compat.swap_packed_sequence_finder(_sequence_ids))
        return torch.equal(_sequence_ids(positions), original(positions))

    return passes_self_test(FastPath.MASKS_WITHOUT_SYNC, test, device)
