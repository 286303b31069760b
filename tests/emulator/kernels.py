"""What only a GPU runs, by its documented meaning. This tests how plait calls those kernels, and not the kernels."""

from functools import partial

import torch
from torch.utils._pytree import tree_map_only
from triton.runtime.interpreter import InterpretedFunction

from tests.emulator import grouped_mm
from tests.emulator.runtime import host_view

INTERPRETED_ROWS = 8
"""Triton's interpreter takes about 20 ms for each, so launches with more get the formula."""
FORMULAS = {each.__name__: each for each in (grouped_mm.grouped_fprop, grouped_mm.grouped_wgrad)}
"""These Triton kernels are interpreted only in their own tests, which empty this."""

_aten = torch.library.Library("aten", "IMPL")


def _uploaded(*tensors):
    return tuple(tensor.contiguous().to("cuda", non_blocking=True) for tensor in tensors)


def _scores(query, key, scale, window_left):
    """With more keys than queries, flash attention aligns the causal mask to the bottom right."""
    length = key.shape[-2]
    is_seen = (
        torch.ones(length, length, dtype=torch.bool).tril().triu(-(length if window_left is None else window_left))
    )[-query.shape[-2] :]
    return (query @ key.mT * scale).masked_fill(~is_seen, -torch.inf)


def _for_each_head(query, *others):
    return [each.float().repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in (query, *others)]


def _attention(query, key, value, scale, window_left=None, dropout=lambda shape: 1):
    """Causal, on [..., heads, tokens, width], in fp32. Returns the output and the log-sums of the softmax."""
    dtype, (query, key, value) = query.dtype, _for_each_head(query, key, value)
    scores = _scores(query, key, scale, window_left)
    return (scores.softmax(-1) * dropout(scores.shape) @ value).to(dtype), scores.logsumexp(-1)


def _gradients(grad_output, output, log_sums, *states, scale, window_left=None, dropout=lambda shape: 1):
    """As the real kernels do, this takes the softmax from the given output and log-sums, and doesn't check them."""
    query, key, value, grad_output, output = _for_each_head(*states, grad_output, output)
    weights = (_scores(query, key, scale, window_left) - log_sums[..., None]).exp()
    kept = dropout(weights.shape)
    grad_scores = scale * weights * (grad_output @ value.mT * kept - (grad_output * output).sum(-1, keepdim=True))
    grads = grad_scores @ key, grad_scores.mT @ query, (weights * kept).mT @ grad_output
    pairs = zip(grads, states, strict=True)
    return [grad.unflatten(-3, (own.shape[-3], -1)).sum(-3).to(own.dtype) for grad, own in pairs]


def _flash(function, tensors, sizes, dropout, is_causal, seed, scale, window_size_left=None, **_):
    """Call `function` on each sequence. The last three of `tensors` are the queries, keys and values."""
    query = tensors[-3]
    assert is_causal, "only causal attention is emulated"
    assert query.dtype.itemsize == 2, "FlashAttention only supports fp16 and bf16"
    assert query.shape[-1] % 8 == 0 and query.shape[-1] <= 256, "head_size must be a multiple of 8, up to 256"
    assert all(each.shape[-1] == query.shape[-1] for each in tensors if each.ndim == 3), "head sizes must be equal"
    assert all(each.is_cuda and each.dtype == torch.int32 for each in sizes[:2]), "cu_seqlens must be int32, on the GPU"
    of_queries, of_keys = (host_view(each).diff().tolist() for each in sizes[:2])
    assert sizes[2] >= max(of_queries) and sizes[3] >= max(of_keys), "max_seqlen is too small"
    lengths, generator = [*[of_queries] * (len(tensors) - 2), of_keys, of_keys], torch.Generator().manual_seed(seed)

    def kept(shape):
        return (torch.rand(shape, generator=generator) >= dropout) / (1 - dropout) if dropout else 1

    def heads_first(tensor):
        return tensor.transpose(0, 1) if tensor.ndim == 3 else tensor

    split = (heads_first(host_view(each)).split(own, dim=1) for each, own in zip(tensors, lengths, strict=True))
    rows = zip(*split, strict=True)
    found = [function(*row, scale=scale, window_left=window_size_left, dropout=kept) for row in rows]
    return [heads_first(torch.cat(parts, dim=1)) for parts in zip(*found, strict=True)]


def _flash_forward(query, key, value, *rest, **options):
    *sizes, dropout, is_causal, _ = rest
    seed = int(host_view(torch.randint(2**62, (), device="cuda"))) if dropout else 0
    results = _flash(_attention, (query, key, value), sizes, dropout, is_causal, seed, **options)
    return _uploaded(*results, torch.tensor([seed, 0]).view(torch.uint64), torch.empty(()), torch.empty(0))


def _flash_backward(grad_output, query, key, value, output, log_sums, *rest, **options):
    *sizes, dropout, is_causal, rng_state, _ = rest
    seed = int(host_view(rng_state).view(torch.int64)[0])
    tensors = grad_output, output, log_sums, query, key, value
    return _uploaded(*_flash(_gradients, tensors, sizes, dropout, is_causal, seed, **options))


def _cudnn_forward(query, key, value, bias, with_log_sums, dropout=0.0, is_causal=False, debug=False, *, scale):
    assert is_causal and bias is None and not dropout, "only plain causal attention is emulated"
    assert query.shape[2] == key.shape[2], "it would align its mask to the top left"
    output, log_sums = _uploaded(*_attention(*map(host_view, (query, key, value)), scale))
    unused, length = query.new_empty(0), query.shape[2]
    return output, log_sums[..., None], unused, unused, length, length, unused, unused, unused


def _cudnn_backward(grad_output, query, key, value, output, log_sums, *_, scale):
    assert log_sums.is_contiguous(), "cuDNN's log-sums must be as it gave them"
    tensors = grad_output, output, log_sums[..., 0], query, key, value
    return _uploaded(*_gradients(*map(host_view, tensors), scale=scale))


def _check_efficient(states, bias, dropout, is_causal):
    assert is_causal and bias is None and not dropout, "only plain causal attention is emulated"
    assert states[0].shape[2] == states[1].shape[2], "it would align its mask to the top left"
    assert states[0].dtype != torch.float64, "cutlassF: no kernel found to launch!"
    assert len({each.shape[1] for each in states}) == 1, "it has no grouped queries"
    assert all(each.stride(-1) == 1 and each.shape[-1] * each.itemsize % 16 == 0 for each in states), "unaligned"


def _efficient_forward(query, key, value, bias, with_log_sums, dropout=0.0, is_causal=False, *, scale):
    _check_efficient((query, key, value), bias, dropout, is_causal)
    output, log_sums = _attention(*map(host_view, (query, key, value)), scale)
    log_sums = torch.nn.functional.pad(log_sums, (0, -query.shape[2] % 32), value=torch.inf)
    return *_uploaded(output, log_sums), *torch.zeros(2, dtype=torch.int64)


def _efficient_backward(grad_output, query, key, value, bias, output, log_sums, *rest, scale):
    _, _, dropout, _, is_causal = rest
    _check_efficient((query, key, value), bias, dropout, is_causal)
    assert log_sums.is_contiguous() and log_sums.shape[2] % 32 == 0, "LSE is not correctly aligned"
    assert output.transpose(1, 2).is_contiguous(), "the kernel assumes the strides of its own output"
    tensors = grad_output, output, log_sums[..., : query.shape[2]], query, key, value
    return *_uploaded(*_gradients(*map(host_view, tensors), scale=scale)), query.new_empty(0)


def _addmm_into(total, left, right, dtype, *, beta=1, alpha=1, out):
    return out.copy_(torch.addmm(total, left.to(dtype), right.to(dtype), beta=beta, alpha=alpha))


def _softmax(on_cpu, values, dim, half_to_float):
    """Only CUDA widens inside the kernel."""
    own = host_view(values)
    return _uploaded(on_cpu(own.float() if half_to_float else own, dim, False))[0]


def _softmax_backward(on_cpu, grad_output, output, dim, input_dtype):
    return _uploaded(on_cpu(host_view(grad_output), host_view(output), dim, output.dtype).to(input_dtype))[0]


def _histc(values, bins=100, min=0, max=0):
    """Only CUDA counts integers."""
    return _uploaded(host_view(values).double().histc(bins, min, max).to(values.dtype))[0]


def _foreach_copy_(targets, sources, non_blocking=False):
    """CUDA's kernel takes 16-bit floats through fp32, which turns every NaN into the same one."""
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source, non_blocking)
        if target.is_cuda and target.dtype in (torch.bfloat16, torch.float16):
            host_view(target).masked_fill_(host_view(target).isnan(), torch.nan)


def score_rows(logits, targets, of_picked, of_entropy, picked, entropies, grad_logits, predictions, size):
    """What plait's Triton kernel of this name computes."""
    logprobs = logits.float().log_softmax(-1)
    probabilities = logprobs.exp()
    picked.copy_(logprobs.gather(1, targets[:, None])[:, 0])
    entropies.copy_(torch.special.entr(probabilities).sum(-1))
    predictions.copy_(logits.argmax(-1))
    gradient = torch.zeros_like(logprobs)
    if of_picked is not None:
        gradient.addcmul_(of_picked[:, None], probabilities, value=-1)
        gradient.scatter_add_(1, targets[:, None], of_picked[:, None])
    if of_entropy is not None:
        gradient += of_entropy[:, None] * (torch.special.entr(probabilities) - probabilities * entropies[:, None])
    if grad_logits.numel():
        grad_logits.copy_(gradient)


def summarize_rows(logits, summaries, size):
    values = logits.float().clamp(min=-1e30)
    largest, argmax = values.max(-1)
    torch.stack([values.logsumexp(-1), largest, argmax, (values.softmax(-1) * values).sum(-1)], out=summaries)


def differentiate_rows(logits, targets, of_picked, of_entropy, logsumexps, entropies, grad_logits, size):
    logprobs = logits.float().clamp(min=-1e30) - logsumexps[:, None]
    gradient = torch.zeros_like(logprobs)
    if of_picked is not None:
        gradient += of_picked[:, None] * ((torch.arange(size) == targets[:, None]).float() - logprobs.exp())
    if of_entropy is not None:
        gradient -= of_entropy[:, None] * logprobs.exp() * (logprobs + entropies[:, None])
    grad_logits.copy_(gradient)


_FOR_MANY_ROWS = {each.__name__: each for each in (score_rows, summarize_rows, differentiate_rows)}


def _launch_triton(kernel, *args, grid, interpret=InterpretedFunction.run, **options):
    assert all(each.is_cuda for each in args if isinstance(each, torch.Tensor)), "Triton can't read a CPU tensor"
    args = tree_map_only(torch.Tensor, host_view, args)
    if kernel.fn.__name__ in _FOR_MANY_ROWS and grid[0] > INTERPRETED_ROWS:
        return _FOR_MANY_ROWS[kernel.fn.__name__](*args)
    if kernel.fn.__name__ in FORMULAS:
        return FORMULAS[kernel.fn.__name__](*args)
    return interpret(kernel, *args, grid=grid, **options)


def _compile(function=None, compile=torch.compile, **options):
    """dynamo and AOTAutograd run as they are. Inductor would need the GPU."""
    is_own = callable(options.get("backend"))
    return compile(function, **options if is_own else options | {"backend": "aot_eager", "options": None})


def _compile_graph(graph, inputs, options=None):
    return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


def install():
    kernels = {
        "_flash_attention_forward": _flash_forward,
        "_flash_attention_backward": _flash_backward,
        "_scaled_dot_product_cudnn_attention": _cudnn_forward,
        "_scaled_dot_product_cudnn_attention_backward": _cudnn_backward,
        "_scaled_dot_product_efficient_attention": _efficient_forward,
        "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
        "_grouped_mm": grouped_mm.torch_grouped_mm,
        "_foreach_copy_": _foreach_copy_,
        "histc": _histc,
        "mm.dtype": lambda left, right, dtype: left.to(dtype) @ right.to(dtype),
        "bmm.dtype": lambda left, right, dtype: left.to(dtype) @ right.to(dtype),
        "addmm.dtype_out": _addmm_into,
    }
    for name in ("_softmax", "_log_softmax"):
        kernels[name] = partial(_softmax, getattr(torch, name))
        kernels[f"{name}_backward_data"] = partial(_softmax_backward, getattr(torch, f"{name}_backward_data"))
    for name, kernel in kernels.items():
        _aten.impl(name, kernel, "CUDA")
    InterpretedFunction.run = _launch_triton
    torch.compile, torch._inductor.compile = _compile, _compile_graph
