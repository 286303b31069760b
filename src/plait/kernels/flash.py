"""Attention over packed sequences as one operator, whose memory grows only in step with their length.

It takes the fastest kernel that can run its inputs and has passed a self-test: cuDNN, flash attention, memory-efficient
attention, or else blocks of plain matmuls. It is a custom operator, so that a compiled block sees neither that choice
nor the sequence lengths, and needn't be compiled again for others. Tensors are `[tokens, heads, head_dim]` (THD).
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from plait import compat, fast_paths
from plait.fast_paths import FastPath
from plait.kernels import blockwise_attention, cpu_attention, selective_checkpoint
from plait.kernels.blockwise_attention import AttentionOptions, Results
from plait.kernels.fp64 import at_least_fp32
from plait.kernels.fused_attention import CUDNN, CUDNN_MULTIPLE, EFFICIENT, FLASH, FusedKernel
from plait.kernels.prefix_attention import PrefixKernel, SeenKeys
from plait.kernels.uploads import upload
from plait.self_test import is_close, passes_self_test

T = TypeVar("T")

DEVICES = ("cuda",)
"""The types of device on which all attention goes through the operator."""
MIN_SAVED_SEQLEN = 1024
"""Attention over shorter sequences is so cheap that activation checkpointing may as well recompute it."""
_MIN_BYTES_IN_PARTS = 2**30
_TOLERANCE = 2e-2


class CuSeqlens(NamedTuple):
    """The cumulative sequence lengths, on the device and also on the host, which can read them without a sync."""

    on_device: Tensor
    on_host: Tensor

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device) -> "CuSeqlens":
        on_host = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device="cpu")
        source = on_host.pin_memory() if device.type == "cuda" else on_host.clone()
        both = cls(source.to(device, non_blocking=True), on_host)
        for tensor in both:
            compat.mark_dynamic(tensor, dim=0)
        return both


class Lookahead(NamedTuple):
    """Lets each token of a block, such as an image, see the block's later tokens too.

    Read backwards, those are earlier ones. So they take a second causal pass with a short sequence for each block,
    which any kernel can run, and the two logsumexps weigh the results.
    """

    queries: Tensor
    """The indices of each block's tokens but its last, backwards."""
    keys: Tensor
    """Those of its tokens but its first, backwards."""
    cu_seqlens: Tensor
    host_cu_seqlens: Tensor

    @classmethod
    def of(cls, blocks: Sequence[np.ndarray], device: torch.device) -> "Lookahead":
        """Each block has the indices of two or more tokens of one sequence, in their order."""
        queries, keys = (
            upload(np.concatenate([own[part] for own in blocks]), device) for part in (np.s_[-2::-1], np.s_[:0:-1])
        )
        for tensor in (queries, keys):
            compat.mark_dynamic(tensor, dim=0)
        return cls(queries, keys, *CuSeqlens.of([len(own) - 1 for own in blocks], device))

    def call(self, qkv: Sequence[Tensor], first: AttentionOptions) -> tuple[list[Tensor], AttentionOptions]:
        """Return the inputs of the second pass. A window hides no later token."""
        options = first._replace(cu_seqlens=self.cu_seqlens, bounds=self.host_cu_seqlens.tolist(), window=None)
        return [qkv[0][self.queries], qkv[1][self.keys], qkv[2][self.keys]], options


def can_save_output(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether selective activation checkpointing may save attention's output."""
    return device.type in DEVICES and dtype.itemsize == 2 and _saving_passes_self_test(device, dtype)


def attend(
    qkv_THD: Sequence[Tensor],
    cu_seqlens: CuSeqlens,
    scale: float,
    *,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    mask: Callable[[slice, slice], Tensor] | None = None,
    lookahead: Lookahead | None = None,
    seen: SeenKeys | None = None,
) -> Tensor:
    """Let each token attend to the last `window` tokens of its sequence, itself included, or to all earlier ones.

    Args:
        sinks: a further score for each head, which takes its share of every softmax and has no value.
        mask: says which keys are seen instead, as in `AttentionOptions`.
        lookahead: the later tokens that are seen as well, if there is no `mask`.
        seen: the prefixes that sequences go on from, if there is neither of those and no dropout.
    """
    if mask is None:
        indices = *cu_seqlens, *(lookahead or [None] * 4), *(seen or [None] * 3)
        return _forward_op(*qkv_THD, sinks, *indices, scale, window, softcap, dropout)[0]
    options = _options(*cu_seqlens, scale, None, softcap, dropout, mask)
    return _AttentionWithMask.apply(options, sinks, *qkv_THD)


def _options(cu_seqlens: Tensor, host_cu_seqlens: Tensor, *others: Any) -> AttentionOptions:
    return AttentionOptions(cu_seqlens, host_cu_seqlens.tolist(), *others)


# --- Forward and backward, with any kernel ---


def _forward(kernel: Any, qkv: Sequence[Tensor], sinks: Tensor | None, options: AttentionOptions) -> Results:
    """Sinks only add a term to the softmax's denominator, so they rescale what any kernel gives."""
    output, logsumexp, rng_state = kernel.forward([each.contiguous() for each in qkv], options)
    if sinks is None:
        return output, logsumexp, rng_state
    with_sinks = torch.logaddexp(logsumexp, sinks[:, None].to(logsumexp.dtype))
    return output.mul_((logsumexp - with_sinks).exp().T[..., None]), with_sinks, rng_state


def _backward(
    kernel: Any,
    grad_output: Tensor,
    results: Sequence[Tensor],
    qkv: Sequence[Tensor],
    sinks: Tensor | None,
    options: AttentionOptions,
) -> list[Tensor]:
    """Return the gradients of queries, keys, values and any sinks.

    Kernels take the softmax's weights from the logsumexp and the output, which both include the sinks.
    """
    output, logsumexp, _ = results
    grad_sinks = []
    if sinks is not None:
        weights = (sinks[:, None] - logsumexp).exp()
        grad_sinks = [-(weights * (grad_output.to(weights.dtype) * output).sum(-1).T).sum(1).to(sinks.dtype)]
    return [*_backward_by_heads(kernel, grad_output, results, qkv, options), *grad_sinks]


def backward_parts(query_bytes: float, kv_heads: int) -> int:
    """Return over how many groups of heads a fused kernel's backward runs. Fewer than 4 would copy what they save."""
    return min(kv_heads, 8) if query_bytes >= _MIN_BYTES_IN_PARTS and kv_heads >= 4 else 1


def _backward_by_heads(
    kernel: Any, grad_output: Tensor, results: Sequence[Tensor], qkv: Sequence[Tensor], options: AttentionOptions
) -> list[Tensor]:
    """A fused kernel sums the queries' gradient in fp32, and makes the keys' and values' for each query head.

    That takes four times the queries' bytes, so over long rows it gets a few heads at a time.
    """
    query, key, _ = qkv
    kv_heads, group = key.shape[1], query.shape[1] // key.shape[1]
    can_split = isinstance(kernel, FusedKernel) and not options.dropout  # whose masks go by a head's index
    parts = backward_parts(key.nbytes * group, kv_heads) if can_split else 1
    if parts == 1:
        return [*kernel.backward(grad_output.contiguous(), results, [each.contiguous() for each in qkv], options)]
    grads = [each.new_empty(each.shape) for each in qkv]
    for start, stop in pairwise(kv_heads * index // parts for index in range(parts + 1)):
        heads = slice(start * group, stop * group)
        spans = heads, slice(start, stop), slice(start, stop)
        own_results = results[0][:, heads].contiguous(), results[1][heads].clone(), results[2]
        own_qkv = [each[:, span].contiguous() for each, span in zip(qkv, spans, strict=True)]
        found = kernel.backward(grad_output[:, heads].contiguous(), own_results, own_qkv, options)
        for index, span in enumerate(spans):
            grads[index][:, span] = found[index]
        del found  # or they would live beside the next part's
    return grads


def _choose_kernel(qkv: Sequence[Tensor], sinks: Tensor | None, options: AttentionOptions) -> Any:
    """Backward must choose as forward did, so the choice depends only on shapes and options."""
    query, _, value = qkv
    for kernel in (CUDNN, FLASH, EFFICIENT) if query.is_cuda else ():
        if (
            fast_paths.applies(kernel.path, kernel.skip_reason(qkv, options))
            and fast_paths.is_allowed(kernel.path)
            and _passes_self_test(kernel, query.device, query.dtype, query.shape[2], value.shape[2], sinks is not None)
        ):
            fast_paths.record_run(kernel.path)
            return kernel
    has_cpu_kernel = query.is_cpu and sinks is None and cpu_attention.supports(qkv, options)
    return cpu_attention if has_cpu_kernel else blockwise_attention


def _kernel_for(
    qkv: Sequence[Tensor], sinks: Tensor | None, options: AttentionOptions, seen: SeenKeys | None
) -> tuple[Any, AttentionOptions]:
    if seen is None:
        return _choose_kernel(qkv, sinks, options), options
    kernel = _choose_kernel(qkv, sinks, options := seen.widen(options))
    takes_fewer_queries = kernel is FLASH or kernel is cpu_attention
    return PrefixKernel(seen.indices, kernel.forward, partial(_backward_by_heads, kernel), takes_fewer_queries), options


def _saving_skip_reason(options: AttentionOptions) -> str | None:
    if options.dropout:
        return "the model's attention has dropout"
    if options.window is not None and options.window < MIN_SAVED_SEQLEN:
        return f"the model's attention has a window of {options.window} tokens, and it pays from {MIN_SAVED_SEQLEN:,}"
    return None if max(options.lengths) >= MIN_SAVED_SEQLEN else f"no row reaches {MIN_SAVED_SEQLEN:,} tokens"


def forward(
    qkv: Sequence[Tensor],
    sinks: Tensor | None,
    options: AttentionOptions,
    lookahead: Lookahead | None = None,
    seen: SeenKeys | None = None,
) -> Any:
    """Run the fastest kernel outside autograd, or take the results that a checkpointed block has saved."""

    def compute() -> Results:
        kernel, own_options = _kernel_for(qkv, sinks, options, seen)
        results = _forward(kernel, qkv, sinks, own_options)
        return _looking_ahead(results, qkv, options, lookahead) if lookahead else results

    should_save = (
        selective_checkpoint.is_active()
        and fast_paths.applies(FastPath.KEPT_ATTENTION, _saving_skip_reason(options))
        and fast_paths.is_allowed(FastPath.KEPT_ATTENTION)
    )
    return selective_checkpoint.save_or_reuse(compute) if should_save else compute()


def backward(
    grad_output: Tensor,
    results: Sequence[Tensor],
    qkv: Sequence[Tensor],
    sinks: Tensor | None,
    options: AttentionOptions,
    lookahead: Lookahead | None = None,
    seen: SeenKeys | None = None,
) -> list[Tensor]:
    kernel, options = _kernel_for(qkv, sinks, options, seen)
    if lookahead is None:
        return _backward(kernel, grad_output, results, qkv, sinks, options)
    # Given the merged output and logsumexp, each pass finds its own part of the softmax.
    (output, logsumexp, rng_states), options = results, options._replace(is_partial=True)
    grads = _backward(kernel, grad_output, (output, logsumexp, rng_states[:2]), qkv, sinks, options)
    (own_qkv, own_options), queries, keys = lookahead.call(qkv, options), lookahead.queries, lookahead.keys
    own_results = output[queries], logsumexp[:, queries].contiguous(), rng_states[-2:]
    found = backward(grad_output[queries], own_results, own_qkv, None, own_options)
    for grad, indices, own in zip(grads, (queries, keys, keys), found, strict=False):
        grad[indices] += own
    return grads


def _looking_ahead(results: Results, qkv: Sequence[Tensor], options: AttentionOptions, lookahead: Lookahead) -> Results:
    """Merge the second pass into the first one's results. With dropout, these then have the random states of both."""
    (output, logsumexp, rng_state), queries = results, lookahead.queries
    own_qkv, own_options = lookahead.call(qkv, options)
    own, own_logsumexp, own_state = _forward(_choose_kernel(own_qkv, None, own_options), own_qkv, None, own_options)
    before = logsumexp[:, queries]
    share = (own_logsumexp - before).sigmoid().T[..., None]
    output[queries] = torch.lerp(output[queries].to(share.dtype), own.to(share.dtype), share).to(output.dtype)
    logsumexp[:, queries] = torch.logaddexp(before, own_logsumexp)
    if options.dropout:
        rng_state = torch.cat([each.view(torch.long) for each in (rng_state, own_state)]).view(torch.uint64)
    return output, logsumexp, rng_state


# --- The operators ---
#
# They take a `Lookahead` as its four fields, and `SeenKeys` as their three.


@torch.library.custom_op("plait::attend", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,))
def _forward_op(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    cu_seqlens: Tensor,
    host_cu_seqlens: Tensor,
    queries: Tensor | None,
    keys: Tensor | None,
    of_blocks: Tensor | None,
    host_of_blocks: Tensor | None,
    seen: Tensor | None,
    of_seen: Tensor | None,
    host_of_seen: Tensor | None,
    scale: float,
    window: int | None,
    softcap: float | None,
    dropout: float,
) -> tuple[Tensor, Tensor, Tensor]:
    options = _options(cu_seqlens, host_cu_seqlens, scale, window, softcap, dropout)
    lookahead = _unless_none(Lookahead, queries, keys, of_blocks, host_of_blocks)
    return forward([query, key, value], sinks, options, lookahead, _unless_none(SeenKeys, seen, of_seen, host_of_seen))


@torch.library.custom_op("plait::attend_backward", mutates_args=())
def _backward_op(
    grad_output: Tensor,
    results: Sequence[Tensor],
    qkv: Sequence[Tensor],
    sinks: Tensor | None,
    cu_seqlens: Tensor,
    host_cu_seqlens: Tensor,
    queries: Tensor | None,
    keys: Tensor | None,
    of_blocks: Tensor | None,
    host_of_blocks: Tensor | None,
    seen: Tensor | None,
    of_seen: Tensor | None,
    host_of_seen: Tensor | None,
    scale: float,
    window: int | None,
    softcap: float | None,
    dropout: float,
) -> list[Tensor]:
    options = _options(cu_seqlens, host_cu_seqlens, scale, window, softcap, dropout)
    lookahead = _unless_none(Lookahead, queries, keys, of_blocks, host_of_blocks)
    seen_keys = _unless_none(SeenKeys, seen, of_seen, host_of_seen)
    return backward(grad_output, results, qkv, sinks, options, lookahead, seen_keys)


def _unless_none(kind: Callable[..., T], *fields: Any) -> T | None:
    return None if fields[0] is None else kind(*fields)


@_forward_op.register_fake
def _forward_shapes(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> tuple[Tensor, ...]:
    (tokens, heads), (_, _, _, queries, *_, dropout) = query.shape[:2], others
    logsumexp = query.new_empty((heads, tokens), dtype=at_least_fp32(query.dtype))
    rng_state = query.new_empty(4 if dropout and queries is not None else 2, dtype=torch.uint64)
    return query.new_empty(tokens, heads, value.shape[2]), logsumexp, rng_state


@_backward_op.register_fake
def _backward_shapes(
    grad_output: Tensor, results: Any, qkv: Sequence[Tensor], sinks: Tensor | None, *_: Any
) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in (*qkv, sinks) if each is not None]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*output, *inputs[:13])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.options = inputs[13:]


def _autograd_backward(ctx: Any, grad_output: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    grads = []
    if grad_output is not None:
        saved = ctx.saved_tensors
        grads = _backward_op(grad_output, saved[:3], saved[3:6], *saved[6:], *ctx.options)
    return *grads, *[None] * (17 - len(grads))


_forward_op.register_autograd(_autograd_backward, setup_context=_setup_context)


class _AttentionWithMask(torch.autograd.Function):
    """An operator can't take a function as an argument."""

    @staticmethod
    def forward(ctx: Any, options: AttentionOptions, sinks: Tensor | None, *qkv: Tensor) -> Tensor:
        results = forward(qkv, sinks, options)
        ctx.save_for_backward(sinks, *results, *qkv)
        ctx.options = options
        return results[0]

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        sinks, *saved = ctx.saved_tensors
        grads = _backward(blockwise_attention, grad_output, saved[:3], saved[3:], sinks, ctx.options)
        return None, None if sinks is None else grads[3], *grads[:3]


# --- Self-tests ---


@cache
def _passes_self_test(
    kernel: FusedKernel, device: torch.device, dtype: torch.dtype, head_dim: int, value_dim: int, has_sinks: bool
) -> bool:
    """Compare a kernel with blocks of plain matmuls in fp32, on heads of the model's own widths."""
    lengths = [CUDNN_MULTIPLE] * 2 if kernel is CUDNN else [150, 1, 37, 37, 2]

    def test(window: int | None, prefix: int = 0) -> bool:
        inputs = _random_inputs(sum(lengths), head_dim, value_dim, device, dtype)
        inputs[:2] = (each[prefix:] for each in inputs[:2])
        options = _options(*CuSeqlens.of(lengths, device), 1.6 * head_dim**-0.5, window)
        sinks = torch.arange(4.0, device=device) if has_sinks else None

        def run(kernel: Any, grad_output: Tensor, *qkv: Tensor) -> list[Tensor]:
            results = _forward(kernel, qkv, sinks, options)
            # The sinks' gradient comes from no kernel, and is a sum whose terms mostly cancel.
            return [results[0], *_backward(kernel, grad_output, results, qkv, sinks, options)[:3]]

        return _all_close(run(kernel, *inputs), run(blockwise_attention, *(each.float() for each in inputs)))

    return passes_self_test(
        kernel.path, lambda: test(None) and (kernel is not FLASH or (test(5, 70) and test(None, 70))), device
    )


@cache
def _saving_passes_self_test(device: torch.device, dtype: torch.dtype) -> bool:
    """Compare a checkpointed pass with a plain one. Two calls show whether each gets its own saved output back."""
    lengths = [MIN_SAVED_SEQLEN, 5]

    def test() -> bool:
        grad_output, *qkv = _random_inputs(sum(lengths), 64, 64, device, dtype)
        options = CuSeqlens.of(lengths, device), 0.2

        def twice(query: Tensor, *others: Tensor) -> Tensor:
            return attend([query + attend([query, *others], *options), *others], *options)

        plain = twice(*(each.requires_grad_() for each in qkv))
        recomputed = checkpoint(twice, *qkv, use_reentrant=False, context_fn=selective_checkpoint.checkpoint_contexts)
        return _all_close(*(torch.autograd.grad(output, qkv, grad_output) for output in (recomputed, plain)))

    with selective_checkpoint.paused():
        return passes_self_test(FastPath.KEPT_ATTENTION, test, device)


def _random_inputs(
    tokens: int, head_dim: int, value_dim: int, device: torch.device, dtype: torch.dtype
) -> list[Tensor]:
    """Return a grad_output, queries, keys and values."""
    shapes = (4, value_dim), (4, head_dim), (2, head_dim), (2, value_dim)
    return [torch.randn(tokens, *shape, device=device, dtype=dtype) for shape in shapes]


def _all_close(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    return all(is_close(*pair, _TOLERANCE) for pair in zip(actual, expected, strict=True))
