# mypy: disable-error-code="no-untyped-def"
"""The Triton kernel behind `softmax.score`. Triton reads annotations as its own, so the pointers have none."""

import triton
import triton.language as tl


@triton.jit
def score_rows(
    logits, targets, of_picked, of_entropy, picked, entropies, slopes, SIZE: tl.constexpr, BLOCK: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    logits += row * SIZE
    largest, total, weighted = -1e30, 0.0, 0.0
    for start in range(0, SIZE, BLOCK):
        values = _load(logits, start + tl.arange(0, BLOCK), SIZE)
        raised = tl.maximum(largest, tl.max(values))
        shrink, terms = tl.exp(largest - raised), tl.exp(values - raised)
        total = total * shrink + tl.sum(terms)
        weighted = weighted * shrink + tl.sum(terms * values)
        largest = raised
    log_sum = largest + tl.log(total)
    entropy = log_sum - weighted / total
    target = tl.load(targets + row)
    tl.store(picked + row, tl.load(logits + target).to(tl.float32) - log_sum)
    tl.store(entropies + row, entropy)

    if of_picked is not None or of_entropy is not None:
        # d log p_t = onehot - p, and d H = -p (log p + H).
        weight = 0.0
        if of_picked is not None:
            weight = tl.load(of_picked + row)
        for start in range(0, SIZE, BLOCK):
            places = start + tl.arange(0, BLOCK)
            logprobs = _load(logits, places, SIZE) - log_sum
            found = weight * (tl.where(places == target, 1.0, 0.0) - tl.exp(logprobs))
            if of_entropy is not None:
                found -= tl.load(of_entropy + row) * (tl.exp(logprobs) * (logprobs + entropy))
            tl.store(slopes + row * SIZE + places, found, mask=places < SIZE)


@triton.jit
def _load(logits, places, SIZE: tl.constexpr):
    """A banned token has -inf, which times its probability of 0 would be NaN."""
    values = tl.load(logits + places, mask=places < SIZE, other=float("-inf")).to(tl.float32)
    return tl.where(values < -1e30, -1e30, values)
