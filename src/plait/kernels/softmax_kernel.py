# mypy: disable-error-code="no-untyped-def"
"""The Triton kernels behind `softmax.py`. Triton reads annotations as its own, so the pointers have none."""

import triton
import triton.language as tl


@triton.jit
def score_rows(
    logits,
    targets,
    grad_logprobs,
    grad_entropy,
    target_logprobs,
    entropies,
    grad_logits,
    predictions,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    logsumexp, mean, _, argmax = _reduce(logits + row * SIZE, SIZE, BLOCK)
    target, entropy = tl.load(targets + row), logsumexp - mean
    tl.store(target_logprobs + row, tl.load(logits + row * SIZE + target).to(tl.float32) - logsumexp)
    tl.store(entropies + row, entropy)
    tl.store(predictions + row, argmax)
    if grad_logprobs is not None or grad_entropy is not None:
        _store_gradient(logits, grad_logprobs, grad_entropy, grad_logits, row, target, logsumexp, entropy, SIZE, BLOCK)


@triton.jit
def summarize_rows(logits, summaries, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    row, rows = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    logsumexp, mean, largest, argmax = _reduce(logits + row * SIZE, SIZE, BLOCK)
    tl.store(summaries + row, logsumexp)
    tl.store(summaries + rows + row, largest)
    tl.store(summaries + 2 * rows + row, argmax.to(tl.float32))
    tl.store(summaries + 3 * rows + row, mean)


@triton.jit
def differentiate_rows(
    logits,
    targets,
    grad_logprobs,
    grad_entropy,
    logsumexps,
    entropies,
    grad_logits,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    target, logsumexp, entropy = tl.load(targets + row), tl.load(logsumexps + row), 0.0
    if grad_entropy is not None:
        entropy = tl.load(entropies + row)
    _store_gradient(logits, grad_logprobs, grad_entropy, grad_logits, row, target, logsumexp, entropy, SIZE, BLOCK)


@triton.jit
def _reduce(logits, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """Return a row's logsumexp, its mean under its own softmax, its maximum and its argmax."""
    largest, total, weighted, best_block = -1e30, 0.0, 0.0, 0
    for start in range(0, SIZE, BLOCK):
        values = _load(logits, start + tl.arange(0, BLOCK), SIZE)
        new_largest = tl.maximum(largest, tl.max(values))
        best_block = tl.where(new_largest > largest, start // BLOCK, best_block)
        rescale, terms = tl.exp(largest - new_largest), tl.exp(values - new_largest)
        total = total * rescale + tl.sum(terms)
        weighted = weighted * rescale + tl.sum(terms * values)
        largest = new_largest
    # Reading one block again costs less than carrying an index through every block's reduction.
    candidates = best_block * BLOCK + tl.arange(0, BLOCK)
    argmax = tl.min(tl.where(_load(logits, candidates, SIZE) == largest, candidates, SIZE))
    return largest + tl.log(total), weighted / total, largest, argmax


@triton.jit
def _store_gradient(
    logits,
    grad_logprobs,
    grad_entropy,
    grad_logits,
    row,
    target,
    logsumexp,
    entropy,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """d log p_t = onehot - p, and d H = -p (log p + H)."""
    weight = 0.0
    if grad_logprobs is not None:
        weight = tl.load(grad_logprobs + row)
    for start in range(0, SIZE, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        logprobs = _load(logits + row * SIZE, columns, SIZE) - logsumexp
        grad = weight * (tl.where(columns == target, 1.0, 0.0) - tl.exp(logprobs))
        if grad_entropy is not None:
            grad -= tl.load(grad_entropy + row) * (tl.exp(logprobs) * (logprobs + entropy))
        tl.store(grad_logits + row * SIZE + columns, grad, mask=columns < SIZE)


@triton.jit
def _load(logits, columns, SIZE: tl.constexpr):
    """Load logits as finite fp32. A banned token has -inf, which times its probability of 0 would be NaN."""
    values = tl.load(logits + columns, mask=columns < SIZE, other=float("-inf")).to(tl.float32)
    return tl.where(values < -1e30, -1e30, values)
