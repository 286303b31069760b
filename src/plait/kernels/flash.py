"""Causal attention over packed sequences in one GPU kernel: torch's flash attention, or cuDNN's where that is faster.

It is a custom operator, so that a compiled block sees no sequence lengths and needn't be compiled again for others.
Tensors are `[tokens, heads, head_dim]` (THD), except for cuDNN, which takes `[batch, heads, length, head_dim]` (BHLD).
"""

from collections.abc import Callable, Sequence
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

DEVICES = ("cuda",)
"""The types of device that have these kernels."""
CUDNN_MULTIPLE = 256
"""cuDNN builds a kernel for each new shape, so it gets only multiples of this length, which come again."""
MIN_SAVED_SEQLEN = 1024
"""Attention over shorter sequences is so cheap that activation checkpointing may as well recompute it."""
_TOLERANCE = 2e-2


class CuSeqlens(NamedTuple):
    """The cumulative sequence lengths, on the GPU and also on the host, which can read them without a sync."""

    on_device: Tensor
    on_host: Tensor

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device) -> "CuSeqlens":
        on_host = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device="cpu")
        both = cls(on_host.pin_memory().to(device, non_blocking=True), on_host)
        for tensor in both:
            compat.mark_dynamic(tensor, dim=0)
        return both


def is_available(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether flash attention runs on this device and dtype, and has passed its self-test there."""
    is_supported = device.type in DEVICES and dtype.itemsize == 2
    return is_supported and fast_paths.is_allowed(FastPath.FLASH_ATTENTION) and _flash_passes_self_test(device, dtype)


def can_save_output(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether selective activation checkpointing may save attention's output."""
    return is_available(device, dtype) and _saving_passes_self_test(device, dtype)


def skip_reason(query: Tensor, key: Tensor, value: Tensor, dropout: float) -> str | None:
    """Say why the kernel can't take these inputs. The text has no sizes, which a compiled block knows as symbols."""
    head_dim = query.shape[-1]
    if not query.dtype == key.dtype == value.dtype != torch.float32:
        return "the model widens its queries, keys or values to fp32"
    if head_dim != value.shape[-1]:
        return "the model's keys and values differ in width"
    if head_dim % 8:
        return "the width of the model's heads isn't a multiple of 8"
    if head_dim > (192 if dropout else 256):
        return "the model's heads are wider than 256, or than 192 with dropout"
    return None


def attend(
    qkv_THD: Sequence[Tensor], cu_seqlens: CuSeqlens, scale: float | None, window: int | None, dropout: float
) -> Tensor:
    """Let each token attend to the last `window` tokens of its sequence, itself included, or to all earlier ones."""
    return _forward(*qkv_THD, *cu_seqlens, scale, window, dropout)[0]


# --- The operators ---


@torch.library.custom_op("plait::attend", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,))
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens: Tensor,
    host_cu_seqlens: Tensor,
    scale: float | None,
    window: int | None,
    dropout: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the output, and for backward the softmax's logsumexp and dropout's random state."""
    max_seqlen, use_cudnn = _choose_kernel(query, host_cu_seqlens, window, dropout)

    def compute() -> Any:
        qkv = [each.contiguous() for each in (query, key, value)]
        fast_paths.record_run(FastPath.CUDNN_ATTENTION if use_cudnn else FastPath.FLASH_ATTENTION)
        if not use_cudnn:
            return compat.flash_forward(qkv, cu_seqlens, max_seqlen, scale, window, dropout)
        return *_cudnn_forward(qkv, max_seqlen, scale), query.new_empty(2, dtype=torch.uint64)

    should_save = (
        selective_checkpoint.is_active()
        and fast_paths.applies(FastPath.KEPT_ATTENTION, _saving_skip_reason(max_seqlen, window, dropout))
        and fast_paths.is_allowed(FastPath.KEPT_ATTENTION)
    )
    results: Any = selective_checkpoint.save_or_reuse(compute) if should_save else compute()
    return results


@torch.library.custom_op("plait::attend_backward", mutates_args=())
def _backward(
    grad_output: Tensor,
    results: Sequence[Tensor],
    qkv: Sequence[Tensor],
    cu_seqlens: Tensor,
    host_cu_seqlens: Tensor,
    scale: float | None,
    window: int | None,
    dropout: float,
) -> tuple[Tensor, Tensor, Tensor]:
    grad_output, *qkv = (each.contiguous() for each in (grad_output, *qkv))
    max_seqlen, use_cudnn = _choose_kernel(qkv[0], host_cu_seqlens, window, dropout)
    if not use_cudnn:
        return compat.flash_backward(grad_output, results, qkv, cu_seqlens, max_seqlen, scale, window, dropout)
    return _cudnn_backward(grad_output, results, qkv, max_seqlen, scale)


@_forward.register_fake
def _forward_shapes(query: Tensor, *_: Any) -> tuple[Tensor, ...]:
    logsumexp = query.new_empty((query.shape[1], query.shape[0]), dtype=torch.float32)
    return query.new_empty(query.shape), logsumexp, query.new_empty(2, dtype=torch.uint64)


@_backward.register_fake
def _backward_shapes(grad_output: Tensor, results: Any, qkv: Sequence[Tensor], *_: Any) -> tuple[Tensor, ...]:
    return tuple(each.new_empty(each.shape) for each in qkv)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*output, *inputs[:5])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.options = inputs[5:]


def _autograd_backward(ctx: Any, grad_output: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    if grad_output is None:
        return (None,) * 8
    saved = ctx.saved_tensors
    return *_backward(grad_output, saved[:3], saved[3:6], *saved[6:], *ctx.options), *[None] * 5


_forward.register_autograd(_autograd_backward, setup_context=_setup_context)


def _choose_kernel(query: Tensor, host_cu_seqlens: Tensor, window: int | None, dropout: float) -> tuple[int, bool]:
    """Return the longest sequence's length, and whether to use cuDNN, which is the faster where it runs."""
    max_seqlen = max(2, int(host_cu_seqlens.diff().max()))  # flash attention takes a length of 1 for decoding
    is_uniform = max_seqlen % CUDNN_MULTIPLE == 0 and max_seqlen * (len(host_cu_seqlens) - 1) == len(query)
    path = FastPath.CUDNN_ATTENTION
    use_cudnn = (
        fast_paths.applies(path, _cudnn_skip_reason(query, max_seqlen if is_uniform else None, window, dropout))
        and fast_paths.is_allowed(path)
        and _cudnn_passes_self_test(query.device, query.dtype, query.shape[-1])
    )
    return max_seqlen, use_cudnn


def _saving_skip_reason(max_seqlen: int, window: int | None, dropout: float) -> str | None:
    if dropout:
        return "the model's attention has dropout"
    if window is not None and window < MIN_SAVED_SEQLEN:
        return f"the model's attention has a window of {window} tokens, and it pays from {MIN_SAVED_SEQLEN:,}"
    return None if max_seqlen >= MIN_SAVED_SEQLEN else f"no row reaches {MIN_SAVED_SEQLEN:,} tokens"


# --- cuDNN ---


def _cudnn_skip_reason(query: Tensor, length: int | None, window: int | None, dropout: float) -> str | None:
    """`length` is that of all sequences, if they share one that is a multiple of `CUDNN_MULTIPLE`."""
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


@cache
def _is_hopper_or_later(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.cuda is not None and torch.cuda.get_device_capability(device)[0] >= 9


def _cudnn_forward(qkv: Sequence[Tensor], length: int, scale: float | None) -> tuple[Tensor, Tensor]:
    output, logsumexp = compat.cudnn_forward([_to_bhld(each, length) for each in qkv], scale)
    return _to_thd(output), logsumexp.view(output.shape[1], -1)  # in flash attention's shape, but not in its order


def _cudnn_backward(
    grad_output: Tensor, results: Sequence[Tensor], qkv: Sequence[Tensor], length: int, scale: float | None
) -> Any:
    grad_output, output, *qkv = (_to_bhld(each, length) for each in (grad_output, results[0], *qkv))
    logsumexp = results[1].view(*output.shape[:3], 1)
    return tuple(map(_to_thd, compat.cudnn_backward(grad_output, output, logsumexp, qkv, scale)))


def _to_bhld(states_THD: Tensor, length: int) -> Tensor:
    return states_THD.unflatten(0, (-1, length)).transpose(1, 2)


def _to_thd(states_BHLD: Tensor) -> Tensor:
    return states_BHLD.transpose(1, 2).flatten(0, 1).contiguous()


# --- Self-tests ---


@cache
def _flash_passes_self_test(device: torch.device, dtype: torch.dtype) -> bool:
    """Compare flash attention with SDPA under a dense mask, in fp32."""
    lengths = [150, 1, 37, 2]

    def test(window: int | None) -> bool:
        grad_output, *qkv = _random_inputs(sum(lengths), 64, device, dtype)
        sequence_ids = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
        mask = (sequence_ids[:, None] == sequence_ids).tril().triu(1 - (window or len(sequence_ids))).to(device)
        query, key, value = (each.requires_grad_().float().transpose(0, 1) for each in qkv)
        expected = torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=0.2, enable_gqa=True)
        outputs = attend(qkv, CuSeqlens.of(lengths, device), 0.2, window, 0.0), expected.transpose(0, 1)
        return _all_close(*([output, *torch.autograd.grad(output, qkv, grad_output)] for output in outputs))

    return _passes(FastPath.FLASH_ATTENTION, lambda: test(None) and test(5), device)


@cache
def _cudnn_passes_self_test(device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    """Compare cuDNN with flash attention, which has passed its own test by now."""
    length = CUDNN_MULTIPLE

    def test() -> bool:
        grad_output, *qkv = _random_inputs(2 * length, head_dim, device, dtype)
        options = CuSeqlens.of([length] * 2, device).on_device, length, 0.2, None, 0.0
        actual, expected = _cudnn_forward(qkv, length, 0.2), compat.flash_forward(qkv, *options)
        return _all_close(
            [actual[0], *_cudnn_backward(grad_output, actual, qkv, length, 0.2)],
            [expected[0], *compat.flash_backward(grad_output, expected, qkv, *options)],
        )

    return _passes(FastPath.CUDNN_ATTENTION, test, device)


@cache
def _saving_passes_self_test(device: torch.device, dtype: torch.dtype) -> bool:
    """Compare a checkpointed pass with a plain one. Two calls show whether each gets its own saved output back."""
    lengths = [MIN_SAVED_SEQLEN, 5]

    def test() -> bool:
        grad_output, *qkv = _random_inputs(sum(lengths), 64, device, dtype)
        options = CuSeqlens.of(lengths, device), 0.2, None, 0.0

        def twice(query: Tensor, *others: Tensor) -> Tensor:
            return attend([query + attend([query, *others], *options), *others], *options)

        plain = twice(*(each.requires_grad_() for each in qkv))
        recomputed = checkpoint(twice, *qkv, use_reentrant=False, context_fn=selective_checkpoint.checkpoint_contexts)
        return _all_close(*(torch.autograd.grad(output, qkv, grad_output) for output in (recomputed, plain)))

    return _passes(FastPath.KEPT_ATTENTION, test, device)


def _passes(path: FastPath, test: Callable[[], bool], device: torch.device) -> bool:
    with selective_checkpoint.paused():  # the first use may be inside a checkpointed block
        return passes_self_test(path, test, device)


def _random_inputs(tokens: int, head_dim: int, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """Return a grad_output, queries, keys and values."""
    return [torch.randn(tokens, heads, head_dim, device=device, dtype=dtype) for heads in (4, 4, 2, 2)]


def _all_close(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    return all(is_close(*pair, _TOLERANCE) for pair in zip(actual, expected, strict=True))
