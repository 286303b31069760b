"""What only a GPU runs, by its documented meaning. This tests how plait calls those kernels, and not the kernels."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise

import torch
from torch.utils._pytree import tree_map_only
from triton.runtime.interpreter import InterpretedFunction

from tests.emulator.runtime import host_view

INTERPRETED_ROWS = 8
"""Triton's interpreter takes about 20 ms for each, so launches with more get the formula."""

_aten = torch.library.Library("aten", "IMPL")


def _uploaded(*tensors):
    return tuple(tensor.contiguous().to("cuda", non_blocking=True) for tensor in tensors)


def _causal_attention(query, key, value, scale, window_left=None, drop=lambda weights: weights):
    """On [..., heads, tokens, width], in fp32. Returns the output and the log-sums of the softmax."""
    key, value = (each.float().repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in (key, value))
    length = query.shape[-2]
    is_seen = (
        torch.ones(length, length, dtype=torch.bool).tril().triu(-(length if window_left is None else window_left))
    )
    scores = (query.float() @ key.mT * (scale or query.shape[-1] ** -0.5)).masked_fill(~is_seen, -torch.inf)
    return (drop(scores.softmax(-1)) @ value).to(query.dtype), scores.logsumexp(-1)


def _varlen_attention(query, key, value, *, cu_seqlens, dropout, seed, scale, window_left):
    generator = torch.Generator().manual_seed(seed)

    def drop(weights):
        return weights * (torch.rand(weights.shape, generator=generator) >= dropout) / (1 - dropout)

    lengths = [end - start for start, end in pairwise(host_view(cu_seqlens).tolist())]
    rows = zip(*(each.transpose(0, 1).split(lengths, dim=1) for each in (query, key, value)), strict=True)
    found = [_causal_attention(*row, scale, window_left, drop if dropout else lambda each: each) for row in rows]
    output, log_sums = (torch.cat(parts, dim=1) for parts in zip(*found, strict=True))
    return output.transpose(0, 1), log_sums


def _gradients(attention, states, grad_output):
    def differentiate():
        leaves = [host_view(each).requires_grad_() for each in states]
        return torch.autograd.grad(attention(*leaves)[0], leaves, host_view(grad_output))

    with ThreadPoolExecutor(1) as thread:  # inside a kernel, this thread's autograd is switched off
        return _uploaded(*thread.submit(differentiate).result())


def _flash(query, cu_seqlens, longest, dropout, is_causal, seed, scale=None, window_size_left=None, **_):
    assert is_causal, "only causal attention is emulated"
    assert query.dtype.itemsize == 2, "FlashAttention only supports fp16 and bf16"
    assert query.shape[-1] % 8 == 0 and query.shape[-1] <= 256, "head_size must be a multiple of 8, up to 256"
    assert cu_seqlens.is_cuda and cu_seqlens.dtype == torch.int32, "cu_seqlens must be int32, on the GPU"
    assert longest >= host_view(cu_seqlens).diff().max(), "max_seqlen is too small"
    options = {"cu_seqlens": cu_seqlens, "dropout": dropout, "seed": seed, "scale": scale}
    return partial(_varlen_attention, window_left=window_size_left, **options)


def _flash_forward(query, key, value, cu_seqlens, _, longest, __, dropout, is_causal, debug, **options):
    seed = int(host_view(torch.randint(2**62, (), device="cuda"))) if dropout else 0
    attention = _flash(query, cu_seqlens, longest, dropout, is_causal, seed, **options)
    rng_state = torch.tensor([seed, 0]).view(torch.uint64)
    return _uploaded(*attention(*map(host_view, (query, key, value))), rng_state, torch.empty(()), torch.empty(0))


def _flash_backward(grad_output, query, key, value, output, log_sums, cu_seqlens, _, longest, *rest, **options):
    _, dropout, is_causal, rng_state, _ = rest
    seed = int(host_view(rng_state).view(torch.int64)[0])
    attention = _flash(query, cu_seqlens, longest, dropout, is_causal, seed, **options)
    # The real kernel takes the softmax from these, so it is wrong if they are another call's.
    for given, own in zip((output, log_sums), attention(*map(host_view, (query, key, value))), strict=True):
        torch.testing.assert_close(host_view(given), own, rtol=0.05, atol=0.05, equal_nan=True)
    return _gradients(attention, (query, key, value), grad_output)


def _cudnn_forward(query, key, value, bias, with_log_sums, dropout=0.0, is_causal=False, debug=False, *, scale=None):
    assert is_causal and bias is None and not dropout, "only plain causal attention is emulated"
    output, log_sums = _uploaded(*_causal_attention(*map(host_view, (query, key, value)), scale))
    unused, length = query.new_empty(0), query.shape[2]
    return output, log_sums[..., None], unused, unused, length, length, unused, unused, unused


def _cudnn_backward(grad_output, query, key, value, *_, scale=None):
    return _gradients(partial(_causal_attention, scale=scale), (query, key, value), grad_output)


def _addmm_into(total, left, right, dtype, *, beta=1, alpha=1, out):
    return out.copy_(torch.addmm(total, left.to(dtype), right.to(dtype), beta=beta, alpha=alpha))


def _softmax(on_cpu, values, dim, half_to_float):
    """Only CUDA widens inside the kernel."""
    own = host_view(values)
    return _uploaded(on_cpu(own.float() if half_to_float else own, dim, False))[0]


def _softmax_backward(on_cpu, grad_output, output, dim, input_dtype):
    return _uploaded(on_cpu(host_view(grad_output), host_view(output), dim, output.dtype).to(input_dtype))[0]


def score_rows(logits, targets, of_picked, of_entropy, picked, entropies, grad_logits, size):
    """What plait's Triton kernel of this name computes."""
    logprobs = logits.float().log_softmax(-1)
    probabilities = logprobs.exp()
    picked.copy_(logprobs.gather(1, targets[:, None])[:, 0])
    entropies.copy_(torch.special.entr(probabilities).sum(-1))
    gradient = torch.zeros_like(logprobs)
    if of_picked is not None:
        gradient.addcmul_(of_picked[:, None], probabilities, value=-1)
        gradient.scatter_add_(1, targets[:, None], of_picked[:, None])
    if of_entropy is not None:
        gradient += of_entropy[:, None] * (torch.special.entr(probabilities) - probabilities * entropies[:, None])
    if grad_logits.numel():
        grad_logits.copy_(gradient)


def _launch_triton(kernel, *args, grid, interpret=InterpretedFunction.run, **options):
    assert all(each.is_cuda for each in args if isinstance(each, torch.Tensor)), "Triton can't read a CPU tensor"
    args = tree_map_only(torch.Tensor, host_view, args)
    if kernel.fn.__name__ == score_rows.__name__ and grid[0] > INTERPRETED_ROWS:
        return score_rows(*args)
    return interpret(kernel, *args, grid=grid, **options)


def _compile(function=None, compile=torch.compile, **options):
    """dynamo and AOTAutograd run as they are. Inductor would need the GPU."""
    return compile(function, **options | {"backend": "aot_eager", "options": None})


def install():
    kernels = {
        "_flash_attention_forward": _flash_forward,
        "_flash_attention_backward": _flash_backward,
        "_scaled_dot_product_cudnn_attention": _cudnn_forward,
        "_scaled_dot_product_cudnn_attention_backward": _cudnn_backward,
        "mm.dtype": lambda left, right, dtype: left.to(dtype) @ right.to(dtype),
        "addmm.dtype_out": _addmm_into,
    }
    for name in ("_softmax", "_log_softmax"):
        kernels[name] = partial(_softmax, getattr(torch, name))
        kernels[f"{name}_backward_data"] = partial(_softmax_backward, getattr(torch, f"{name}_backward_data"))
    for name, kernel in kernels.items():
        _aten.impl(name, kernel, "CUDA")
    InterpretedFunction.run = _launch_triton
    torch.compile = _compile
