"""A fused cross-entropy: one GPU kernel turns 16-bit logits into scores and their gradient, with no fp32 copy."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from plait import fast_paths
from plait.fast_paths import FastPath
from plait.self_test import is_close, passes_self_test


class Scores(NamedTuple):
    target_logprobs: Tensor
    entropies: Tensor
    grad_logits: Tensor
    """It is empty unless one of the first two has a gradient."""
    predictions: Tensor
    """Each row's argmax."""


def is_supported(logits: Tensor) -> bool:
    """Return whether the kernel takes these logits, and has passed its self-test for their dtype and size."""
    path = FastPath.FUSED_LOSS
    is_16_bit = logits.is_cuda and fast_paths.applies(path, None if logits.itemsize == 2 else "the logits are in fp32")
    return (
        is_16_bit
        and fast_paths.is_allowed(path)
        and _kernel_passes_self_test(logits.device, logits.dtype, logits.shape[1])
    )


def score(
    logits: Tensor, targets: Tensor, grad_logprobs: Tensor | None = None, grad_entropy: Tensor | None = None
) -> Scores:
    from plait.kernels.softmax_kernel import score_rows  # only torch's GPU builds bring Triton

    fast_paths.record_run(FastPath.FUSED_LOSS)
    rows, size = logits.shape
    target_logprobs, entropies = (logits.new_empty(rows, dtype=torch.float32) for _ in range(2))
    grad_logits = logits.new_empty(0 if grad_logprobs is None and grad_entropy is None else logits.shape)
    inputs = (None if each is None else each.contiguous() for each in (logits, targets, grad_logprobs, grad_entropy))
    scores = Scores(target_logprobs, entropies, grad_logits, logits.new_empty(rows, dtype=torch.int64))
    score_rows[(rows,)](*inputs, *scores, size, BLOCK=8192, num_warps=16)
    return scores


@cache
def _kernel_passes_self_test(device: torch.device, dtype: torch.dtype, size: int) -> bool:
    def test() -> bool:
        logits = (4 * torch.randn(3, size, device=device)).to(dtype).float().requires_grad_()
        targets, weights = logits.argmax(-1), torch.randn(2, 3, device=device)
        logprobs = logits.log_softmax(-1)
        scores = logprobs.gather(1, targets[:, None])[:, 0], -(logprobs.exp() * logprobs).sum(-1)
        expected = *scores, *torch.autograd.grad(scores, logits, tuple(weights))
        *found, predictions = score(logits.detach().to(dtype), targets, *weights)
        return all(map(is_close, found, expected, (1e-4, 1e-4, 1e-2))) and torch.equal(predictions, targets)

    return passes_self_test(FastPath.FUSED_LOSS, test, device)
