"""Rollouts that a server samples one step ahead, and the correction for that (Yao et al., 2025)."""

from collections.abc import Mapping
from concurrent.futures import Future
from math import inf
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from plait import seeds
from plait.config.recipe import RolloutSection
from plait.training.rl.episodes import Episode
from plait.training.rl.rollouts import Rollouts

if TYPE_CHECKING:
    from plait.training.rl.vllm.server import Server


class _Ahead(NamedTuple):
    """Episodes for the next step."""

    batch: dict[str, Any]
    per_prompt: int
    seed: int
    future: Future[list[Episode]] | None


class ServerRollouts(Rollouts):
    def __init__(self, server: "Server", *others: Any) -> None:
        super().__init__(*others)
        self._server = server
        self._ahead: _Ahead | None = None

    def __call__(self, batch: dict[str, Any], per_prompt: int = 1, for_evaluation: bool = False) -> dict[str, Any]:
        server, state = self._server, self._step_state
        seed = self._next_seed(for_evaluation)
        server.send_weights(batch)
        # Only a step's first call on its own batch can be foreseen, and not one on prompts that an objective picks.
        is_regular = not for_evaluation and state.num_rollouts == 1 and batch is state.batch
        ahead = self._ahead if is_regular else None
        if not (ahead and ahead.batch is batch and (ahead.per_prompt, ahead.seed) == (per_prompt, seed)):
            if ahead and self._tools:  # they were for a step that drew no samples
                unused = server.result(ahead.future)
                self._tools.toolbox.release([own.environment for own in unused if own.environment is not None])
            ahead = self._begin(batch, per_prompt, seed)
        rollout = self.to_batch(batch, server.result(ahead.future), for_evaluation)
        if is_regular:  # only now, so that no tool runs beside a reward
            self._ahead = None
            if server.settings.overlap and state.next_batch:
                self._ahead = self._begin(state.next_batch, per_prompt, seeds.derive(self._seed, state.step + 1, 1))
        return rollout

    def correct(
        self, losses: Tensor, logprobs: Tensor, rows: Mapping[str, Any], mask: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        weights, metrics = importance_weights(logprobs, rows["sampler_logprobs"], mask, self._server.settings)
        return losses * weights, metrics

    def _begin(self, batch: dict[str, Any], per_prompt: int, seed: int) -> _Ahead:
        future = self._server.begin(lambda: self.play(batch, per_prompt, seed, lambda call, work: work()))
        return _Ahead(batch, per_prompt, seed, future)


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
