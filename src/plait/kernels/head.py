"""The head and its loss in chunks of tokens, so that the logits of a whole micro-batch never exist."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.autograd.function import once_differentiable

from plait.kernels import paths, softmax
from plait.kernels.fp64 import at_least_fp32
from plait.kernels.paths import FastPath
from plait.kernels.product import Sums, accumulate_wgrad, is_bare_product
from plait.kernels.vocabulary import VocabShard

# Enough tokens for an efficient matrix product, and no more: up to two buffers of this many logits are live.
_CHUNK_LOGITS = {"cpu": 2**24, "cuda": 2**28}


def count_chunks(tokens: int, vocabulary: int, ranks: int, device: str) -> int:
    """For a vocabulary that is split over so many ranks."""
    return -(-tokens // max(64, _CHUNK_LOGITS[device] * ranks // vocabulary))


@dataclass(frozen=True)
class LMHead:
    """Everything between a token's last hidden state and its logits."""

    logits: Callable[[torch.Tensor], torch.Tensor]
    parameters: list[nn.Parameter]
    product: nn.Module | None
    """The layer that multiplies by the vocabulary, if `logits` calls one."""
    vocabulary: VocabShard
    has_padding: bool = False
    """Whether some tokens, which have negative targets, weigh nothing."""
    aliases: Mapping[torch.Tensor, torch.Tensor] = field(default_factory=dict)
    """For some parameters, the tensor through which their gradient should go."""

    @property
    def receivers(self) -> list[torch.Tensor]:
        return [self.aliases.get(parameter, parameter) for parameter in self.parameters]

    def chunks(self, hidden: torch.Tensor) -> Iterator[slice]:
        """Equal chunks, since a short last one would cost a whole pass over the weights."""
        count = count_chunks(len(hidden), self.vocabulary.size, self.vocabulary.group.size, hidden.device.type)
        for chunk in range(count):
            yield slice(len(hidden) * chunk // count, len(hidden) * (chunk + 1) // count)

    def is_fused(self, logits: torch.Tensor) -> bool:
        """Whether one kernel takes these logits to their scores and slopes."""
        is_split = self.vocabulary.group.size > 1 or self.has_padding
        objection = "tensor ranks split the logits between them" if is_split else None
        return paths.applies(FastPath.FUSED_LOSS, objection) and softmax.is_supported(logits)


def cross_entropy_sum(head: LMHead, hidden: torch.Tensor, targets: torch.Tensor, scale: float) -> torch.Tensor:
    """The summed loss, with its gradient taken in the same pass.

    `scale` is the gradient that the sum will get. It is applied early, where fp16 would underflow without it.
    """
    if not torch.is_grad_enabled():
        return -token_scores(head, hidden, targets, entropy=False)[0].sum()
    return _CrossEntropySum.apply(head, targets, scale, hidden, *head.receivers)


def token_scores(
    head: LMHead, hidden: torch.Tensor, targets: torch.Tensor, entropy: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each target's log-probability and, if asked, its distribution's entropy. Backward runs the chunks again."""
    return _TokenScores.apply(head, targets, entropy, hidden, *head.receivers)


class _CrossEntropySum(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, head: LMHead, targets: torch.Tensor, scale: float, hidden: torch.Tensor, *_: torch.Tensor
    ) -> torch.Tensor:
        total = hidden.new_zeros((), dtype=at_least_fp32(hidden.dtype))

        def slope(logits: torch.Tensor, chunk: slice, is_spare: bool) -> torch.Tensor:
            if head.is_fused(logits):
                picked, _, slopes = softmax.score(logits, targets[chunk], total.new_full((len(logits),), -scale))
                total.sub_(picked.sum())
                return slopes
            logprobs = head.vocabulary.log_softmax(logits, is_spare)
            places, is_here = head.vocabulary.locate(targets[chunk, None])
            picked = logprobs.gather(1, places)
            total.sub_(picked.where(is_here, 0).sum())
            slopes = logprobs.exp_().scatter_(1, places, picked.expm1().where(is_here, picked.exp()))
            if head.has_padding:
                slopes.mul_(targets[chunk, None] >= 0)
            return slopes if scale == 1 else slopes.mul_(scale)

        ctx.gradients = _pull_back(head, hidden, slope)
        return head.vocabulary.group.sum(total)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, None, None, *vars(ctx).pop("gradients")  # let go, so that autograd needn't copy them


class _TokenScores(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, head: LMHead, targets: torch.Tensor, entropy: bool, hidden: torch.Tensor, *_: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        ctx.head = head
        ctx.save_for_backward(hidden, targets)
        ctx.set_materialize_grads(False)
        picked, entropies = (hidden.new_zeros(len(hidden), dtype=at_least_fp32(hidden.dtype)) for _ in range(2))
        for chunk in head.chunks(hidden):
            with accumulate_wgrad({}, head.product):
                picked[chunk], entropies[chunk] = _scores(head, head.logits(hidden[chunk]), targets[chunk], entropy)
        return head.vocabulary.group.sum(picked), entropies

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, of_picked: torch.Tensor | None, of_entropy: torch.Tensor | None
    ) -> tuple[torch.Tensor | None, ...]:
        hidden, targets = ctx.saved_tensors
        vocabulary = ctx.head.vocabulary

        def slope(logits: torch.Tensor, chunk: slice, is_spare: bool) -> torch.Tensor:
            if ctx.head.is_fused(logits):
                given = (None if slopes is None else slopes[chunk] for slopes in (of_picked, of_entropy))
                return softmax.score(logits, targets[chunk], *given)[2]
            # d log p_t = onehot - p, and d H = -p (log p + H).
            logprobs = vocabulary.log_softmax(logits, is_spare)
            weights = logprobs.new_zeros(len(logprobs), 1) if of_picked is None else of_picked[chunk, None]
            factor = -weights
            if of_entropy is not None:
                finite = logprobs.clamp_min(-1e4)  # a banned token has -inf, and probability 0
                factor = factor - of_entropy[chunk, None] * (finite + vocabulary.entropy(logprobs)[:, None])
            places, is_here = vocabulary.locate(targets[chunk, None])
            return logprobs.exp_().mul_(factor).scatter_add_(1, places, weights.where(is_here, 0))

        return None, None, None, *_pull_back(ctx.head, hidden, slope)


def _scores(head: LMHead, logits: torch.Tensor, targets: torch.Tensor, entropy: bool) -> tuple[torch.Tensor, Any]:
    if head.is_fused(logits):
        return softmax.score(logits, targets)[:2]
    logprobs = head.vocabulary.log_softmax(logits)
    del logits
    places, is_here = head.vocabulary.locate(targets[:, None])
    return logprobs.gather(1, places).where(is_here, 0)[:, 0], head.vocabulary.entropy(logprobs) if entropy else 0


def _pull_back(
    head: LMHead, hidden: torch.Tensor, slope: Callable[[torch.Tensor, slice, bool], torch.Tensor]
) -> list[torch.Tensor | None]:
    """The gradients of `hidden` and of the head's parameters, given `slope`, that of a chunk's logits.

    `slope` is told whether it may write into them.
    """
    sums: Sums = {}
    of_hidden = torch.empty_like(hidden)
    for chunk in head.chunks(hidden):
        with torch.enable_grad(), accumulate_wgrad(sums, head.product):
            part = hidden[chunk].detach().requires_grad_()
            logits = head.logits(part)
        is_spare = is_bare_product(logits)
        slopes = slope(logits.data if is_spare else logits.detach(), chunk, is_spare).to(logits.dtype)
        of_hidden[chunk], *found = torch.autograd.grad(logits, [part, *head.parameters], slopes, allow_unused=True)
        for parameter, gradient in zip(head.parameters, found, strict=True):
            if gradient is not None:
                sums[parameter] = gradient.to(at_least_fp32(gradient.dtype)) + sums.get(parameter, 0)
        del logits, slopes
    return [of_hidden, *(sums.pop(each).to(each.dtype) if each in sums else None for each in head.parameters)]
