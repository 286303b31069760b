"""A fused cross-entropy: one GPU kernel turns 16-bit logits into scores and their gradient, with no fp32 copy.

A shard of the vocabulary takes two, `summarize` and `differentiate`, between which the ranks compare their summaries.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from plait import fast_paths
from plait.fast_paths import FastPath
from plait.self_test import is_close, passes_self_test

_LAUNCH = {"BLOCK": 8192, "num_warps": 16}


class Scores(NamedTuple):
    target_logprobs: Tensor
    entropies: Tensor
    grad_logits: Tensor
    """It is empty unless one of the first two has a gradient."""
    predictions: Tensor
    """Each row's argmax."""


class Summary(NamedTuple):
    """Of each row of a shard's logits, in fp32."""

    logsumexps: Tensor
    largest: Tensor
    argmax: Tensor
    means: Tensor
    """Under the shard's own softmax."""


def is_supported(logits: Tensor, is_shard: bool = False) -> bool:
    """Return whether the kernels take these logits, and have passed their self-test for that dtype and size."""
    path = FastPath.FUSED_LOSS
    is_16_bit = logits.is_cuda and fast_paths.applies(path, None if logits.itemsize == 2 else "the logits are in fp32")
    return (
        is_16_bit
        and fast_paths.is_allowed(path)
        and _kernel_passes_self_test(logits.device, logits.dtype, logits.shape[1], is_shard)
    )


def score(
    logits: Tensor, targets: Tensor, grad_logprobs: Tensor | None = None, grad_entropy: Tensor | None = None
) -> Scores:
    from plait.kernels.softmax_kernel import score_rows  # only torch's GPU builds bring Triton

    fast_paths.record_run(FastPath.FUSED_LOSS)
    rows, size = logits.shape
    target_logprobs, entropies = (logits.new_empty(rows, dtype=torch.float32) for _ in range(2))
    grad_logits = logits.new_empty(0 if grad_logprobs is None and grad_entropy is None else logits.shape)
    scores = Scores(target_logprobs, entropies, grad_logits, logits.new_empty(rows, dtype=torch.int64))
    score_rows[(rows,)](*_contiguous(logits, targets, grad_logprobs, grad_entropy), *scores, size, **_LAUNCH)
    return scores


def summarize(logits: Tensor) -> Summary:
    from plait.kernels.softmax_kernel import summarize_rows

    fast_paths.record_run(FastPath.FUSED_LOSS)
    rows, size = logits.shape
    summaries = logits.new_empty(len(Summary._fields), rows, dtype=torch.float32)
    summarize_rows[(rows,)](logits.contiguous(), summaries, size, **_LAUNCH)
    return Summary(*summaries)


def differentiate(
    logits: Tensor,
    targets: Tensor,
    grad_logprobs: Tensor | None,
    grad_entropy: Tensor | None,
    logsumexps: Tensor,
    entropies: Tensor | None,
) -> Tensor:
    """Return the gradient of a shard's logits, given the whole vocabulary's `logsumexps` and `entropies`.

    `targets` count from the shard's first token, and may lie outside it.
    """
    from plait.kernels.softmax_kernel import differentiate_rows

    grad_logits = logits.new_empty(logits.shape)
    inputs = _contiguous(logits, targets, grad_logprobs, grad_entropy, logsumexps, entropies)
    differentiate_rows[(len(logits),)](*inputs, grad_logits, logits.shape[1], **_LAUNCH)
    return grad_logits


def _contiguous(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if each is None else each.contiguous() for each in tensors]


@cache
def _kernel_passes_self_test(device: torch.device, dtype: torch.dtype, size: int, is_shard: bool) -> bool:
    def in_two_kernels(logits: Tensor, targets: Tensor, grad_logprobs: Tensor, grad_entropy: Tensor) -> Scores:
        """The targets are the largest logits."""
        logsumexps, largest, argmax, means = summarize(logits)
        grad_logits = differentiate(logits, targets, grad_logprobs, grad_entropy, logsumexps, logsumexps - means)
        return Scores(largest - logsumexps, logsumexps - means, grad_logits, argmax.long())

    def test() -> bool:
        logits = (4 * torch.randn(3, size, device=device)).to(dtype).float().requires_grad_()
        targets, weights = logits.argmax(-1), torch.randn(2, 3, device=device)
        logprobs = logits.log_softmax(-1)
        scores = logprobs.gather(1, targets[:, None])[:, 0], -(logprobs.exp() * logprobs).sum(-1)
        expected = *scores, *torch.autograd.grad(scores, logits, tuple(weights))
        *found, predictions = (in_two_kernels if is_shard else score)(logits.detach().to(dtype), targets, *weights)
        return all(map(is_close, found, expected, (1e-4, 1e-4, 1e-2))) and torch.equal(predictions, targets)

    return passes_self_test(FastPath.FUSED_LOSS, test, device)
