"""Causal attention over all rows of a lane in one GPU kernel.

It is an operator of its own, so that a compiled block sees no row lengths and needn't be compiled again for others.
"""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from plait import compat, fast_paths
from plait.fast_paths import FastPath
from plait.kernels import selective_checkpoint
from plait.self_test import is_close, passes_self_test

CUDNN_MULTIPLE = 256
"""cuDNN builds a kernel for each new shape, so it gets only round lengths, which come again."""
MIN_SAVED_SEQLEN = 1024
"""Attention over shorter rows is so small a part of a block's work that recompute may as well redo it."""
_TOLERANCE = 2e-2


class CuSeqlens(NamedTuple):
    """Where each row starts and the last one ends: on the GPU, and where the host can read it without waiting."""

    bounds: Tensor
    host_bounds: Tensor

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device) -> "CuSeqlens":
        host = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device="cpu")
        rows = cls(host.pin_memory().to(device, non_blocking=True), host)
        for bounds in rows:
            compat.mark_dynamic(bounds, dim=0)
        return rows


def runs_on(device: torch.device, dtype: torch.dtype) -> bool:
    is_fit = device.type == "cuda" and dtype.itemsize == 2
    return is_fit and fast_paths.is_allowed(FastPath.FLASH_ATTENTION) and _flash_agrees(device, dtype)


def can_save_output(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether recompute may keep attention's results."""
    return runs_on(device, dtype) and _keeping_agrees(device, dtype)


def objection_to(query: Tensor, key: Tensor, value: Tensor, dropout: float) -> str | None:
    """It has no sizes in its words, since a compiled block may know those only as symbols."""
    width = query.shape[-1]
    if not query.dtype == key.dtype == value.dtype != torch.float32:
        return "the model widens its queries, keys or values to fp32"
    if width != value.shape[-1]:
        return "the model's keys and values differ in width"
    if width % 8:
        return "the width of the model's heads isn't a multiple of 8"
    if width > (192 if dropout else 256):
        return "the model's heads are wider than 256, or than 192 with dropout"
    return None


def attend(
    states_THD: Sequence[Tensor], rows: CuSeqlens, scale: float | None, window: int | None, dropout: float
) -> Tensor:
    """A token sees the last `window` tokens of its row, itself included."""
    return _forward(*states_THD, *rows, scale, window, dropout)[0]


@torch.library.custom_op("plait::attend", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,))
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor,
    host_bounds: Tensor,
    scale: float | None,
    window: int | None,
    dropout: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and for backward the softmax's log-sums and dropout's random state."""
    longest, for_cudnn = _survey(query, host_bounds, window, dropout)

    def compute() -> Any:
        states = [each.contiguous() for each in (query, key, value)]
        fast_paths.record_run(FastPath.CUDNN_ATTENTION if for_cudnn else FastPath.FLASH_ATTENTION)
        if not for_cudnn:
            return compat.flash_forward(states, bounds, longest, scale, window, dropout)
        return *_cudnn_forward(states, longest, scale), query.new_empty(2, dtype=torch.uint64)

    is_dear = selective_checkpoint.is_active() and fast_paths.applies(
        FastPath.KEPT_ATTENTION, _against_keeping(longest, window, dropout)
    )
    results: Any = (
        selective_checkpoint.save_or_reuse(compute)
        if is_dear and fast_paths.is_allowed(FastPath.KEPT_ATTENTION)
        else compute()
    )
    return results


@torch.library.custom_op("plait::attend_backward", mutates_args=())
def _backward(
    slopes: Tensor,
    results: Sequence[Tensor],
    states: Sequence[Tensor],
    bounds: Tensor,
    host_bounds: Tensor,
    scale: float | None,
    window: int | None,
    dropout: float,
) -> tuple[Tensor, Tensor, Tensor]:
    slopes, *states = (each.contiguous() for each in (slopes, *states))
    longest, for_cudnn = _survey(states[0], host_bounds, window, dropout)
    if not for_cudnn:
        return compat.flash_backward(slopes, results, states, bounds, longest, scale, window, dropout)
    return _cudnn_backward(slopes, results, states, longest, scale)


@_forward.register_fake
def _forward_shapes(query: Tensor, *_: Any) -> tuple[Tensor, ...]:
    log_sums = query.new_empty((query.shape[1], query.shape[0]), dtype=torch.float32)
    return query.new_empty(query.shape), log_sums, query.new_empty(2, dtype=torch.uint64)


@_backward.register_fake
def _backward_shapes(slopes: Tensor, results: Any, states: Sequence[Tensor], *_: Any) -> tuple[Tensor, ...]:
    return tuple(each.new_empty(each.shape) for each in states)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*output, *inputs[:5])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.options = inputs[5:]


def _differentiate(ctx: Any, slopes: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    found = [None] * 3 if slopes is None else _backward(slopes, saved[:3], saved[3:6], *saved[6:], *ctx.options)
    return *found, *[None] * 5


_forward.register_autograd(_differentiate, setup_context=_keep)


def _survey(query: Tensor, host_bounds: Tensor, window: int | None, dropout: float) -> tuple[int, bool]:
    """The longest row, and whether these rows suit cuDNN, which is the faster where it runs."""
    longest = max(2, int(host_bounds.diff().max()))  # flash attention takes single tokens for decoding
    is_even = longest % CUDNN_MULTIPLE == 0 and longest * (len(host_bounds) - 1) == len(query)
    path = FastPath.CUDNN_ATTENTION
    suits = fast_paths.applies(path, _against_cudnn(query, longest if is_even else None, window, dropout))
    return longest, suits and fast_paths.is_allowed(path) and _cudnn_agrees(query.device, query.dtype, query.shape[-1])


def _against_cudnn(query: Tensor, length: int | None, window: int | None, dropout: float) -> str | None:
    """`length` is that of all rows, if they have one that is round."""
    if not _is_hopper_or_later(query.device):
        return "it is the faster only on NVIDIA's GPUs from Hopper on"
    if query.shape[-1] not in (64, 128):
        return f"the model's heads are {query.shape[-1]} wide, and it takes 64 or 128"
    if dropout:
        return "the model's attention has dropout"
    if torch.are_deterministic_algorithms_enabled():
        return "torch is set to use deterministic algorithms"
    if window is not None and window < (length or CUDNN_MULTIPLE):
        return f"the model's attention has a window of {window} tokens"
    return None if length else f"no micro-batch has rows of one length that is a multiple of {CUDNN_MULTIPLE}"


def _against_keeping(longest: int, window: int | None, dropout: float) -> str | None:
    if dropout:
        return "the model's attention has dropout"
    if window is not None and window < MIN_SAVED_SEQLEN:
        return f"the model's attention has a window of {window} tokens, and it pays from {MIN_SAVED_SEQLEN:,}"
    return None if longest >= MIN_SAVED_SEQLEN else f"no row reaches {MIN_SAVED_SEQLEN:,} tokens"


@cache
def _is_hopper_or_later(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.cuda is not None and torch.cuda.get_device_capability(device)[0] >= 9


def _cudnn_forward(states: Sequence[Tensor], length: int, scale: float | None) -> tuple[Tensor, Tensor]:
    output, log_sums = compat.cudnn_forward([_by_row(each, length) for each in states], scale)
    return _by_token(output), log_sums.view(output.shape[1], -1)  # only in the shape that flash's have


def _cudnn_backward(
    slopes: Tensor, results: Sequence[Tensor], states: Sequence[Tensor], length: int, scale: float | None
) -> Any:
    slopes, output, *states = (_by_row(each, length) for each in (slopes, results[0], *states))
    log_sums = results[1].view(*output.shape[:3], 1)
    return tuple(map(_by_token, compat.cudnn_backward(slopes, output, log_sums, states, scale)))


def _by_row(states_THD: Tensor, length: int) -> Tensor:
    return states_THD.unflatten(0, (-1, length)).transpose(1, 2)


def _by_token(states_RHLD: Tensor) -> Tensor:
    return states_RHLD.transpose(1, 2).flatten(0, 1).contiguous()


@cache
def _flash_agrees(device: torch.device, dtype: torch.dtype) -> bool:
    """Against torch's attention under a dense mask, in fp32."""
    lengths = [150, 1, 37, 2]

    def trial(window: int | None) -> bool:
        slopes, *states = _random_states(sum(lengths), 64, device, dtype)
        row_of = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
        mask = (row_of[:, None] == row_of).tril().triu(1 - (window or len(row_of))).to(device)
        query, key, value = (each.requires_grad_().float().transpose(0, 1) for each in states)
        expected = torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=0.2, enable_gqa=True)
        outputs = attend(states, CuSeqlens.of(lengths, device), 0.2, window, 0.0), expected.transpose(0, 1)
        return _are_near(*([output, *torch.autograd.grad(output, states, slopes)] for output in outputs))

    return passes_self_test(FastPath.FLASH_ATTENTION, lambda: trial(None) and trial(5), device)


@cache
def _cudnn_agrees(device: torch.device, dtype: torch.dtype, width: int) -> bool:
    """Against flash attention, which has been tried by now."""
    length = CUDNN_MULTIPLE

    def trial() -> bool:
        slopes, *states = _random_states(2 * length, width, device, dtype)
        options = CuSeqlens.of([length] * 2, device).bounds, length, 0.2, None, 0.0
        found, expected = _cudnn_forward(states, length, 0.2), compat.flash_forward(states, *options)
        return _are_near(
            [found[0], *_cudnn_backward(slopes, found, states, length, 0.2)],
            [expected[0], *compat.flash_backward(slopes, expected, states, *options)],
        )

    return passes_self_test(FastPath.CUDNN_ATTENTION, trial, device)


@cache
def _keeping_agrees(device: torch.device, dtype: torch.dtype) -> bool:
    """Against a pass that isn't recomputed. Two calls show whether each gets its own results back."""
    lengths = [MIN_SAVED_SEQLEN, 5]

    def trial() -> bool:
        slopes, *states = _random_states(sum(lengths), 64, device, dtype)
        rows = CuSeqlens.of(lengths, device)

        def twice(query: Tensor, *others: Tensor) -> Tensor:
            return attend([query + attend([query, *others], rows, 0.2, None, 0.0), *others], rows, 0.2, None, 0.0)

        plain = twice(*(each.requires_grad_() for each in states))
        recomputed = checkpoint(
            twice, *states, use_reentrant=False, context_fn=selective_checkpoint.checkpoint_contexts
        )
        return _are_near(*(torch.autograd.grad(output, states, slopes) for output in (recomputed, plain)))

    return passes_self_test(FastPath.KEPT_ATTENTION, trial, device)


def _random_states(tokens: int, width: int, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """Slopes, queries, keys and values."""
    return [torch.randn(tokens, heads, width, device=device, dtype=dtype) for heads in (4, 4, 2, 2)]


def _are_near(found: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    return all(is_close(*pair, _TOLERANCE) for pair in zip(found, expected, strict=True))
