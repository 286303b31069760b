"""Importance sampling, for samples from a server whose probabilities aren't quite the policy's (Yao et al., 2025)."""

from math import inf

import torch
from torch import Tensor

from plait.config.recipe import RolloutSection


def importance_weights(
    logprobs: Tensor, sampler_logprobs: Tensor, mask: Tensor, settings: RolloutSection
) -> tuple[Tensor, dict[str, Tensor]]:
    """Returns a factor for each token's loss, and metrics as sums over the tokens.

    `logprobs` are the policy's before the step's first update.
    """
    differences = (logprobs.detach() - sampler_logprobs) * mask
    metrics = {"sampling/logp_difference": differences.abs().sum()}
    if not settings.vllm_importance_sampling_correction:
        return torch.ones_like(differences), metrics
    level, remedy = settings.vllm_importance_sampling_mode.split("_")
    ratios = (differences if level == "token" else differences.sum(1, keepdim=True)).exp()
    low, high = settings.vllm_importance_sampling_clip_min or 0, settings.vllm_importance_sampling_clip_max or inf
    is_outside = (ratios < low) | (ratios > high)
    weights = (ratios.clamp(low, high) if remedy == "truncate" else ratios.masked_fill(is_outside, 0)) * mask
    return weights, metrics | {"sampling/ratio": weights.sum(), "sampling/modified_share": (is_outside * mask).sum()}
