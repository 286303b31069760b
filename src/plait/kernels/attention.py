"""Variable-length attention over packed sequences, and the switches that keep torch's own attention (SDPA) fast.

This plugs into transformers' attention and mask interfaces, so windows and chunks follow from the model's own mask
function, and no dense mask is made. The operator in `flash.py` takes all sequences at once. Only plain causal attention
on the CPU goes to SDPA, one sequence after the other.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from itertools import chain, groupby, product, repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.backends import cuda
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from plait import compat, fast_paths
from plait.cpu.dropout import causal_attention
from plait.distributed.comm import uncompiled
from plait.fast_paths import FastPath
from plait.kernels import flash
from plait.kernels.prefix_attention import SeenKeys
from plait.self_test import passes_self_test

_CPU_KERNEL_BLOCK = 512
_QUERIES_AT_ONCE = 64

VARLEN_ATTENTION = "plait_by_row"
"""The name of this `attn_implementation` in transformers' registries."""

Distribute = Callable[["Attention", list[Tensor], Tensor | None], Tensor]
"""Runs attention for queries, keys, values and sinks, where other ranks have the rest of each sequence."""

_packed_lengths: ContextVar[tuple[Sequence[Sequence[int]], Distribute | None]] = ContextVar("packed_lengths")


@contextmanager
def packed_lengths(lengths: Sequence[Sequence[int]], distribute: Distribute | None = None) -> Iterator[None]:
    """Tell the masks made inside this block the lengths of the sequences at each index of the batch dimension."""
    token = _packed_lengths.set((lengths, distribute))
    try:
        yield
    finally:
        _packed_lengths.reset(token)


_prefixes: ContextVar[Sequence[range]] = ContextVar("prefixes", default=())


@contextmanager
def after_prefixes(prefixes: Sequence[range]) -> Iterator[None]:
    """Tell the masks made inside this block which earlier tokens each packed sequence goes on from, if any does."""
    token = _prefixes.set(prefixes)
    try:
        yield
    finally:
        _prefixes.reset(token)


_DENSE_ARGUMENTS = ("position_bias", "indices", "block_indices")


class VarlenMask:
    """Stands in for a mask tensor. Blocks get it as an argument, so a checkpointed block sees the same in backward."""

    ndim = 4

    def __init__(self, mask_function: Any, device: torch.device, local_size: int | None = None, **options: Any) -> None:
        by_index, distribute = _packed_lengths.get()
        self.attend_across_ranks = distribute and uncompiled(
            partial(_attend_across_ranks, distribute, weakref.proxy(self)), _like_output
        )
        self.shape = (len(by_index), 1, options["q_length"], options["kv_length"])
        self.lengths = [*chain.from_iterable(by_index)]
        self.window: int | None = None
        self.rule: Callable[[slice, slice], Tensor] | None = None
        """It makes a block of a mask that is neither causal nor local, nor made of two-way blocks."""
        self.lookahead: flash.Lookahead | None = None
        extra, prefixes = _rules_beyond_causal(mask_function), _prefixes.get()
        if local_size and extra == {"sliding_window_overlay"}:
            self.window = local_size
        elif local_size and extra == {"chunked_overlay"}:
            self.lengths, prefixes = _in_chunks(self.lengths, prefixes, local_size)
        elif extra and (two_way := read_two_way_mask(mask_function, self.lengths)):
            self.window = two_way.window
            self.lookahead = flash.Lookahead.of(two_way.blocks, device) if two_way.blocks else None
        elif extra:
            self.rule = partial(_mask_block, mask_function, self.shape[2], device, options.get("use_vmap", False))
        self.seen: SeenKeys | None = None
        if any(prefixes):
            if self.rule or self.lookahead:
                raise NotImplementedError("Only causal masks, with or without a window or chunks, take a prefix.")
            near = [own[max(0, len(own) + 1 - self.window) :] for own in prefixes] if self.window else prefixes
            self.seen = SeenKeys.of(self.lengths, near, device)
        uses_operator = device.type in flash.DEVICES or self.seen is not None
        self.cu_seqlens = flash.CuSeqlens.of(self.lengths, device) if uses_operator else None

    def __getitem__(self, index: tuple[slice, ...]) -> "VarlenMask":
        """Models cut a mask down to the queries whose logits are wanted, which here are all of them."""
        if any(own.indices(size) != (0, size, 1) for own, size in zip(index, self.shape, strict=False)):
            raise NotImplementedError("Varlen attention takes no part of a mask.")
        return self


def _in_chunks(lengths: Sequence[int], prefixes: Sequence[range], size: int) -> tuple[list[int], list[range]]:
    """Cut sequences where their positions reach a multiple of `size`. A first chunk may begin in the prefix."""
    chunks, seen = [], []
    for length, prefix in zip(lengths, prefixes or repeat(range(0)), strict=False):
        before = prefix[len(prefix) // size * size :]
        for start in range(-len(before), length, size):
            chunks.append(min(start + size, length) - max(0, start))
            seen.append(before if start < 0 else range(0))
    return chunks, seen


def _make_mask(attention_mask: Any = None, **options: Any) -> VarlenMask | None:
    """Some wrappers make the mask themselves, and their text model asks for one again.

    They also make one when only their LM head runs, which is outside `packed_lengths`.
    """
    if isinstance(attention_mask, VarlenMask):
        return attention_mask
    return None if _packed_lengths.get(None) is None else VarlenMask(**options)


def _mask_block(
    mask_function: Any, width: int, device: torch.device, use_vmap: bool, queries: slice, keys: slice
) -> Tensor:
    """The slices count tokens through the whole micro-batch, which is `width` tokens wide."""
    batch_index = queries.start // width
    return sdpa_mask(
        batch_size=1,
        q_length=queries.stop - queries.start,
        kv_length=keys.stop - keys.start,
        q_offset=queries.start % width,
        kv_offset=keys.start % width,
        mask_function=lambda batch, head, query, key: mask_function(batch + batch_index, head, query, key),
        allow_is_causal_skip=False,
        use_vmap=use_vmap,
        device=device,
    )[0, 0]


def varlen_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: VarlenMask, **options: Any
) -> tuple[Tensor, None]:
    """Attend within each packed sequence. The signature is that of transformers' attention functions.

    As in eager attention, the mask alone says which keys a query sees.
    """
    if key.shape[2] != query.shape[2] or any(options.get(name) is not None for name in _DENSE_ARGUMENTS):
        raise NotImplementedError("Varlen attention takes no cached keys, position bias or choice of keys.")
    mask, scale = attention_mask, options.get("scaling") or query.shape[3] ** -0.5
    settings = scale, options.get("dropout") or 0.0, options.get("softcap")
    qkv_BLHD, sinks = [states.transpose(1, 2) for states in (query, key, value)], options.get("s_aux")
    if mask.attend_across_ranks:
        return mask.attend_across_ranks(qkv_BLHD, sinks, *settings), None
    return Attention(mask, *settings)(qkv_BLHD, sinks), None


def _attend_across_ranks(
    distribute: Distribute, mask: VarlenMask, qkv_BLHD: list[Tensor], sinks: Tensor | None, *settings: Any
) -> Tensor:
    return distribute(Attention(mask, *settings), qkv_BLHD, sinks)


def _like_output(qkv_BLHD: list[Tensor], *_: Any) -> Tensor:
    query, _key, value = qkv_BLHD
    return query.new_empty(*query.shape[:3], value.shape[3])


class Attention:
    """One layer's attention over whole sequences, for any of its heads."""

    def __init__(self, mask: VarlenMask, scale: float, dropout: float, softcap: float | None) -> None:
        self.mask, self.scale, self.dropout, self.softcap = mask, scale, dropout, softcap

    def __call__(self, qkv_BLHD: list[Tensor], sinks: Tensor | None) -> Tensor:
        mask, qkv_THD = self.mask, [states.flatten(0, 1) for states in qkv_BLHD]
        is_plain = self.softcap is None and sinks is None
        if mask.cu_seqlens is None and is_plain and _cpu_has_kernel(mask, *qkv_THD[1:]):
            output = _attend_by_sequence(qkv_THD, mask.lengths, self.scale, self.dropout)
        else:
            output = flash.attend(
                qkv_THD,
                mask.cu_seqlens or flash.CuSeqlens.of(mask.lengths, qkv_THD[0].device),
                self.scale,
                window=mask.window,
                softcap=self.softcap,
                sinks=sinks,
                dropout=self.dropout,
                mask=mask.rule,
                lookahead=mask.lookahead,
                seen=mask.seen,
            )
        return output.unflatten(0, qkv_BLHD[0].shape[:2])


AttentionInterface.register(VARLEN_ATTENTION, varlen_attention)
AttentionMaskInterface.register(VARLEN_ATTENTION, _make_mask)


def _cpu_has_kernel(mask: VarlenMask, key: Tensor, value: Tensor) -> bool:
    """Otherwise SDPA would need a dense mask, or write out all scores."""
    is_causal = mask.rule is None and (mask.window is None or mask.window >= max(mask.lengths))
    return is_causal and mask.lookahead is None and key.shape[-1] == value.shape[-1]


def _attend_by_sequence(qkv_THD: list[Tensor], lengths: list[int], scale: float, dropout: float) -> Tensor:
    """Neighbouring sequences of one length share a call."""
    runs = [(len(list(run)), length) for length, run in groupby(lengths)]
    has_kernel = all(states.is_cpu and states.numel() and states.stride(2) == 1 for states in qkv_THD)
    if has_kernel and not dropout and len(calls := list(_cpu_calls(runs))) > len(runs):
        output: Tensor = _AttentionInCalls.apply(calls, scale, *qkv_THD)
        return output
    sizes, outputs = [count * length for count, length in runs], []
    for shape, *run in zip(runs, *(states.split(sizes) for states in qkv_THD), strict=True):
        query, key, value = (states.unflatten(0, shape).transpose(1, 2) for states in run)
        if dropout:
            output = causal_attention(query, key, value, scale, dropout)
        else:
            output = nn.functional.scaled_dot_product_attention(
                query, key, value, is_causal=True, scale=scale, enable_gqa=True
            ).transpose(1, 2)
        outputs.append(output.flatten(0, 1))
    return outputs[0].contiguous() if len(outputs) == 1 else torch.cat(outputs)


class _CpuCall(NamedTuple):
    """The queries from `start` to `stop` of some `sequences`, which have one length and begin at token `first`."""

    first: int
    sequences: int
    length: int
    start: int
    stop: int

    def queries(self, states_THD: Tensor) -> Tensor:
        return self._view(states_THD, self.start)

    def keys(self, states_THD: Tensor) -> Tensor:
        return self._view(states_THD, 0)

    def inputs(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        return [self.queries(query), self.keys(key), self.keys(value)]

    def options(self, scale: float, dtype: torch.dtype) -> dict[str, Any]:
        """The kernel's own causal mask can't be shifted, so later queries get a bias."""
        bias = _causal_bias(dtype)[self.start - self.stop :, -self.stop :] if self.start else None
        return {"dropout_p": 0.0, "is_causal": bias is None, "attn_mask": bias, "scale": scale}

    def _view(self, states_THD: Tensor, start: int) -> Tensor:
        """Return `[sequences, heads, tokens, head_dim]`."""
        own = states_THD.narrow(0, self.first, self.sequences * self.length).unflatten(0, (self.sequences, -1))
        return own[:, start : self.stop].transpose(1, 2)


def _cpu_calls(runs: list[tuple[int, int]]) -> Iterator[_CpuCall]:
    """The CPU's kernel skips masked keys only in whole blocks, so a shorter sequence is given to it in parts."""
    first = 0
    for count, length in runs:
        step = _QUERIES_AT_ONCE if 1.5 * _QUERIES_AT_ONCE < length <= _CPU_KERNEL_BLOCK else max(1, length)
        for start in range(0, length, step):
            yield _CpuCall(first, count, length, start, min(length, start + step))
        first += count * length


class _AttentionInCalls(torch.autograd.Function):
    """Autograd would save each call's output beside the whole, and pad each call's gradients to whole sequences."""

    @staticmethod
    def forward(ctx: Any, calls: list[_CpuCall], scale: float, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        output, logsumexps = query.new_empty(query.shape), []
        for call in calls:
            inputs = call.inputs(query, key, value)
            own, logsumexp = compat.cpu_flash_forward(*inputs, **call.options(scale, query.dtype))
            call.queries(output).copy_(own)
            logsumexps.append(logsumexp)
        ctx.calls, ctx.scale = calls, scale
        ctx.save_for_backward(query, key, value, output, *logsumexps)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, *logsumexps = ctx.saved_tensors
        grad_query = query.new_empty(query.shape)
        grad_key, grad_value = key.new_zeros(key.shape), value.new_zeros(value.shape)
        for call, logsumexp in zip(ctx.calls, logsumexps, strict=True):
            inputs = call.queries(grad_output), *call.inputs(query, key, value), call.queries(output), logsumexp
            own = compat.cpu_flash_backward(*inputs, **call.options(ctx.scale, query.dtype))
            call.queries(grad_query).copy_(own[0])
            call.keys(grad_key).add_(own[1])
            call.keys(grad_value).add_(own[2])
        return None, None, grad_query, grad_key, grad_value


@cache
@torch.inference_mode(False)
def _causal_bias(dtype: torch.dtype) -> Tensor:
    """The last rows of a causal mask. Its lower right corner is the mask of any part."""
    bias = torch.full((_QUERIES_AT_ONCE, _CPU_KERNEL_BLOCK), -torch.inf, dtype=dtype, device="cpu")
    return bias.triu_(_CPU_KERNEL_BLOCK - _QUERIES_AT_ONCE + 1)


# --- Reading mask functions, which transformers nests as closures ---

_CAUSAL, _WINDOW, _BLOCKS = "causal_mask_function", "sliding_window_overlay", "blockwise_overlay"
_CAUSAL_RULES = {_CAUSAL, "and_masks", "packed_sequence_mask_function", "remap_positions_for_packed_sequence"}
"""The parts that leave each sequence with a plain causal mask."""


def _rules_beyond_causal(mask_function: Any) -> set[str]:
    return set(map(_name, _nested(mask_function))) - _CAUSAL_RULES


class TwoWayMask(NamedTuple):
    """A causal mask under which a token also sees the later tokens of its block, such as an image."""

    window: int | None
    blocks: list[np.ndarray]
    """The flat indices of each block's tokens, if it has several."""


def read_two_way_mask(mask_function: Any, lengths: Sequence[int]) -> TwoWayMask | None:
    """Return the mask in that form, if it has it. This waits for the device, which has the blocks' numbers."""
    if _rules_beyond_causal(mask_function) - {_WINDOW} != {"or_masks", _BLOCKS}:
        return None
    held = {
        rule: [_held(own)[0] for own in _nested(mask_function) if _name(own) == rule] for rule in (_BLOCKS, _WINDOW)
    }
    (numbers, *more), windows = held[_BLOCKS], held[_WINDOW]
    if more or windows[1:] or numbers.numel() != sum(lengths):
        return None
    blocks, window = _blocks(numbers.cpu().numpy().ravel(), lengths), next(iter(windows), None)
    outgrows_window = window is not None and any(own[-1] - own[0] >= window for own in blocks)
    for is_earlier, is_near, shares_block in product((False, True), repeat=3):
        is_possible = is_near or (window is not None and is_earlier and (outgrows_window or not shares_block))
        facts = {_CAUSAL: is_earlier, _WINDOW: is_near, _BLOCKS: shares_block}
        if is_possible and _sees(mask_function, facts) != (is_near and (is_earlier or shares_block)):
            return None
    return TwoWayMask(window, blocks)


def _blocks(numbers: np.ndarray, lengths: Sequence[int]) -> list[np.ndarray]:
    """A token outside all blocks has a negative number. Two sequences share no block, whatever their numbers."""
    tokens = np.flatnonzero(numbers >= 0)
    keys = np.repeat(np.arange(len(lengths)), lengths)[tokens] * (int(numbers.max()) + 1) + numbers[tokens]
    order = np.argsort(keys, kind="stable")
    return [own for own in np.split(tokens[order], 1 + np.flatnonzero(np.diff(keys[order]))) if len(own) > 1]


def _sees(mask_function: Any, facts: Mapping[str, bool]) -> bool:
    """Evaluate a mask for a query and a key of one sequence, given what each of its rules says about them."""
    if (name := _name(mask_function)) in facts:
        return facts[name]
    return (any if name == "or_masks" else all)(_sees(part, facts) for part in _parts(mask_function))


def _name(function: Any) -> str:
    name: str = getattr(function, "__qualname__", "")
    return name.partition(".")[0]


def _held(function: Any) -> list[Any]:
    return [cell.cell_contents for cell in getattr(function, "__closure__", None) or ()]


def _parts(function: Any) -> Iterator[Any]:
    return filter(callable, chain.from_iterable(own if isinstance(own, tuple) else [own] for own in _held(function)))


def _nested(function: Any) -> Iterator[Any]:
    yield function
    for part in _parts(function):
        yield from _nested(part)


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
