"""From 16-bit logits to their scores and slopes in one GPU kernel, with no fp32 copy of them."""

from functools import cache

import torch
from torch import Tensor

from plait import fast_paths
from plait.fast_paths import FastPath
from plait.self_test import is_close, passes_self_test


def is_supported(logits: Tensor) -> bool:
    path = FastPath.FUSED_LOSS
    is_fit = logits.is_cuda and fast_paths.applies(path, None if logits.itemsize == 2 else "the logits are in fp32")
    return is_fit and fast_paths.is_allowed(path) and _agrees(logits.device, logits.dtype, logits.shape[1])


def score(
    logits: Tensor, targets: Tensor, of_picked: Tensor | None = None, of_entropy: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Each target's log-probability, each entropy and, given the slopes of either, those of the logits."""
    from plait.kernels.softmax_kernel import score_rows  # only torch's GPU builds bring Triton

    fast_paths.record_run(FastPath.FUSED_LOSS)
    rows, size = logits.shape
    picked, entropies = (logits.new_empty(rows, dtype=torch.float32) for _ in range(2))
    slopes = logits.new_empty(0 if of_picked is None and of_entropy is None else logits.shape)
    given = (None if each is None else each.contiguous() for each in (logits, targets, of_picked, of_entropy))
    score_rows[(rows,)](*given, picked, entropies, slopes, size, BLOCK=8192, num_warps=16)
    return picked, entropies, slopes


@cache
def _agrees(device: torch.device, dtype: torch.dtype, size: int) -> bool:
    def trial() -> bool:
        logits = (4 * torch.randn(3, size, device=device)).to(dtype).float().requires_grad_()
        targets, weights = logits.argmax(-1), torch.randn(2, 3, device=device)
        logprobs = logits.log_softmax(-1)
        scores = logprobs.gather(1, targets[:, None])[:, 0], -(logprobs.exp() * logprobs).sum(-1)
        expected = *scores, *torch.autograd.grad(scores, logits, tuple(weights))
        return all(map(is_close, score(logits.detach().to(dtype), targets, *weights), expected, (1e-4, 1e-4, 1e-2)))

    return passes_self_test(FastPath.FUSED_LOSS, trial, device)
