"""The short convolution and the gated delta rule in plain torch, on all packed sequences at once.

They serve the CPU, and a GPU without the makers' kernels. T counts tokens, C channels, H heads, K and V the widths of
keys and values, N chunks and L the tokens of a chunk.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.activations import ACT2FN

from plait.kernels.fp64 import at_least_fp32
from plait.kernels.recurrent.sequences import PackedSequences

_L2_EPSILON = 1e-6


def causal_conv1d(
    sequences: PackedSequences,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Tensor:
    """Convolve each channel of `[T, C]` with its row of `weight`."""
    dtype = at_least_fp32(weight.dtype)
    taps_WC = weight.T.flip(0).to(dtype).contiguous()
    output = _Convolution.apply(hidden_states, taps_WC, sequences, dilation)
    output = output if bias is None else output + bias
    return (output if activation is None else ACT2FN[activation](output)).to(hidden_states.dtype)


class _Convolution(torch.autograd.Function):
    """Adds up shifted copies of the input. torch's `conv1d` would transpose it, and can't stop at a boundary."""

    @staticmethod
    def forward(ctx: Any, x_TC: Tensor, taps_WC: Tensor, sequences: PackedSequences, dilation: int) -> Tensor:
        ctx.save_for_backward(x_TC, taps_WC)
        ctx.sequences, ctx.dilation = sequences, dilation
        output = x_TC * taps_WC[0]
        for tap, shift, crossing in _shifts(len(taps_WC), dilation, sequences):
            kept = output[crossing]
            output[shift:].addcmul_(x_TC[:-shift], taps_WC[tap])
            output.index_copy_(0, crossing, kept)
        return output

    @staticmethod
    def backward(ctx: Any, grad_TC: Tensor) -> tuple[Tensor | None, ...]:
        x_TC, taps_WC = ctx.saved_tensors
        grad_TC = grad_TC.clone(memory_format=torch.contiguous_format)
        grad_x, grad_taps = grad_TC * taps_WC[0], torch.zeros_like(taps_WC)
        if trains := ctx.needs_input_grad[1]:
            grad_taps[0] = (grad_TC * x_TC).sum(0)
        for tap, shift, crossing in _shifts(len(taps_WC), ctx.dilation, ctx.sequences):
            grad_TC.index_fill_(0, crossing, 0)  # a longer shift crosses at these tokens too
            grad_x[:-shift].addcmul_(grad_TC[shift:], taps_WC[tap])
            if trains:
                grad_taps[tap] = (grad_TC[shift:] * x_TC[:-shift]).sum(0)
        return grad_x.to(x_TC.dtype), grad_taps if trains else None, None, None


def _shifts(taps: int, dilation: int, sequences: PackedSequences) -> Iterator[tuple[int, int, Tensor]]:
    """Yield each tap that looks back, how far it does, and the tokens from which that leaves their sequence."""
    for tap in range(1, taps):
        yield tap, tap * dilation, sequences.first_tokens(tap * dilation)


def gated_delta_rule(
    sequences: PackedSequences,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> Tensor:
    """The chunkwise form from "Gated Delta Networks" (Yang, Kautz and Hatamizadeh, 2024), on `[T, H, ...]`.

    Each step takes the next chunk of every sequence that still has one. A first chunk reads no state, and a last one
    writes none, which on short rows is much of the work.
    """
    counts, sources, places = sequences.chunks(chunk_size)

    def in_chunks(tokens: Tensor) -> Tensor:
        chunks = tokens.index_select(0, sources).unflatten(0, (-1, chunk_size)).transpose(1, 2)
        return chunks.to(at_least_fp32(value.dtype)).contiguous()

    q_NHLK, k_NHLK, v_NHLV, g_NHL, beta_NHL = map(in_chunks, (query, key, value, g, beta))
    if use_qk_l2norm_in_kernel:
        q_NHLK, k_NHLK = _Normalize.apply(q_NHLK), _Normalize.apply(k_NHLK)
    if (repeats := value.shape[1] // key.shape[1]) > 1:
        q_NHLK, k_NHLK = (each.repeat_interleave(repeats, 1) for each in (q_NHLK, k_NHLK))
    scale, log_decay_NHL1 = key.shape[-1] ** -0.5, g_NHL.cumsum(-1)[..., None]
    # Zeros above the diagonal keep `exp` from overflowing there.
    decay_NHLL = (log_decay_NHL1 - log_decay_NHL1.mT).tril().exp().tril()
    scores_NHLL = q_NHLK @ k_NHLK.mT * (scale * decay_NHLL)
    overlaps_NHLL = k_NHLK @ k_NHLK.mT * (beta_NHL[..., None] * decay_NHLL)
    solve_NHLL = torch.linalg.solve_triangular(overlaps_NHLL, beta_NHL.diag_embed(), upper=False, unitriangular=True)

    parts = (each.split(counts) for each in (q_NHLK, k_NHLK, v_NHLV, scores_NHLL, solve_NHLL, log_decay_NHL1))
    state_NHKV, outputs = None, []
    for going_on, q, k, v, scores, solve, log_decay in zip([*counts[1:], 0], *parts, strict=True):
        decay = log_decay.exp()
        written = solve @ (v if state_NHKV is None else v.addcmul(k @ state_NHKV, -decay))
        within = scores @ written
        outputs.append(within if state_NHKV is None else within.addcmul(q @ state_NHKV, scale * decay))
        if going_on:
            to_end = (log_decay[:going_on, :, -1:] - log_decay[:going_on]).exp()
            update = k[:going_on].mT @ (written[:going_on] * to_end)
            state_NHKV = (
                update if state_NHKV is None else update.addcmul(state_NHKV[:going_on], decay[:going_on, :, -1:])
            )
    return torch.cat([each.transpose(1, 2) for each in outputs]).flatten(0, 1).index_select(0, places).to(query.dtype)


class _Normalize(torch.autograd.Function):
    """Scales vectors to length 1, and saves only the result, which the products after it save anyway."""

    @staticmethod
    def forward(ctx: Any, vectors: Tensor) -> Tensor:
        factor = (torch.linalg.vector_norm(vectors, dim=-1, keepdim=True).square() + _L2_EPSILON).rsqrt()
        ctx.save_for_backward(unit := vectors * factor, factor)
        return unit

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        unit, factor = ctx.saved_tensors
        return grad.addcmul(unit, -(grad * unit).sum(-1, keepdim=True)).mul_(factor)
