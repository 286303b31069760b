"""The divergence of a student's distribution from a teacher's, with both heads run on a chunk of tokens at a time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import log, log1p
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from plait.kernels.fp64 import at_least_fp32
from plait.kernels.lm_head import LMHead, VocabShard, accumulate_wgrad, chunked_backward

CHUNK_DIVISOR = 2
"""A divergence has twice the buffers of a cross-entropy, so its chunks have half the tokens."""
_LEAST_LOGPROB = -1e4
"""This stands for the -inf of a banned token, whose probability is 0 either way."""


def token_divergences(
    student: LMHead, hidden: Tensor, teacher: LMHead, teacher_hidden: Tensor, beta: float
) -> tuple[Tensor, Tensor]:
    """Return each token's generalized JSD and, without a gradient, its forward KL. Backward recomputes the chunks."""
    student = replace(student, chunk_divisor=CHUNK_DIVISOR)
    pair = _HeadPair(student, teacher, _to_shards_of(student.vocabulary, teacher.vocabulary), beta)
    return _TokenDivergences.apply(pair, teacher_hidden, hidden, *student.autograd_inputs)


@dataclass(frozen=True)
class _HeadPair:
    """Below, p is the student's distribution, q the teacher's, and m the mixture (1 - beta) p + beta q."""

    student: LMHead
    teacher: LMHead
    reshard: Callable[[Tensor], Tensor]
    beta: float

    def teacher_logprobs(self, hidden: Tensor) -> Tensor:
        with accumulate_wgrad({}, self.teacher.product):  # its product is faster
            return self.logprobs(self.reshard(self.teacher.logits(hidden)))

    def logprobs(self, logits: Tensor, may_overwrite: bool = False) -> Tensor:
        """Normalize over the tokens that both heads have. The others only pad the larger vocabulary."""
        vocabulary = self.student.vocabulary
        own = vocabulary.own
        if (shared := len(_overlap(own, range(self.teacher.vocabulary.size)))) < len(own):
            logits = nn.functional.pad(logits[:, :shared], (0, len(own) - shared), value=torch.finfo(logits.dtype).min)
        return vocabulary.log_softmax(logits, may_overwrite).clamp_min_(_LEAST_LOGPROB)

    def terms(self, log_p: Tensor, log_q: Tensor) -> Tensor:
        """Return this shard's terms of the divergence and of the forward KL."""
        forward = _kl(log_q, log_p)
        if self.beta in (0, 1):
            return torch.stack([_kl(log_p, log_q) if self.beta else forward, forward])
        log_m = self._mixture(log_p, log_q)
        return torch.stack([self.beta * _kl(log_q, log_m) + (1 - self.beta) * _kl(log_p, log_m), forward])

    def logits_grad(self, log_p: Tensor, log_q: Tensor) -> Tensor:
        """It is p - q for the forward KL, and otherwise a multiple of p (log p/m - KL(p, m)). Overwrites its inputs."""
        if self.beta == 0:
            return log_p.exp_().sub_(log_q.exp_())
        weight, log_m = (1, log_q) if self.beta == 1 else (1 - self.beta, self._mixture(log_p, log_q))
        log_ratios = log_m.neg_().add_(log_p)
        p = log_p.exp_()
        terms = log_ratios.mul_(p)
        kl = self.student.vocabulary.group.all_reduce(terms.sum(-1, keepdim=True))
        return terms.addcmul_(p, kl, value=-1).mul_(weight)

    def _mixture(self, log_p: Tensor, log_q: Tensor) -> Tensor:
        return torch.logaddexp(log_p, log_q + log(self.beta / (1 - self.beta))).add_(log1p(-self.beta))


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    return (log_p - log_q).mul_(log_p.exp()).sum(-1)


class _TokenDivergences(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pair: _HeadPair, teacher_hidden: Tensor, hidden: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
        ctx.pair, student = pair, pair.student
        ctx.save_for_backward(hidden, teacher_hidden)
        terms = hidden.new_zeros((2, len(hidden)), dtype=at_least_fp32(hidden.dtype))
        for chunk in student.chunks(hidden):
            with accumulate_wgrad({}, student.product):
                log_p = pair.logprobs(student.logits(hidden[chunk]))
            terms[:, chunk] = pair.terms(log_p, pair.teacher_logprobs(teacher_hidden[chunk]))
            del log_p
        divergences, forward_kl = (each.clone() for each in student.vocabulary.group.all_reduce(terms))
        ctx.mark_non_differentiable(forward_kl)
        return divergences, forward_kl

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, teacher_hidden), pair = ctx.saved_tensors, ctx.pair

        def logits_grad(logits: Tensor, chunk: slice, may_overwrite: bool) -> Tensor:
            log_p, log_q = pair.logprobs(logits, may_overwrite), pair.teacher_logprobs(teacher_hidden[chunk])
            return pair.logits_grad(log_p, log_q).mul_(grad_output[chunk, None])

        return None, None, *chunked_backward(pair.student, hidden, logits_grad)


def _to_shards_of(student: VocabShard, teacher: VocabShard) -> Callable[[Tensor], Tensor]:
    """Return a function from this rank's logits of the teacher to those of the tokens that it has of the student.

    Tensor ranks cut vocabularies of different sizes at different places, and then exchange what lies between the cuts.
    """
    group, edges = teacher.group, [student.own.start, student.own.stop, teacher.own.start, teacher.own.stop]
    by_rank = group.all_gather(torch.tensor(edges, device="cpu")).tolist()
    wanted = [_overlap(range(*each[:2]), range(teacher.size)) for each in by_rank]
    held = [range(*each[2:]) for each in by_rank]
    has_all = all(len(_overlap(own, other)) == len(own) for own, other in zip(wanted, held, strict=True))

    def columns(logits: Tensor, tokens: range) -> Tensor:
        own = _overlap(tokens, teacher.own)
        return logits.narrow(1, own.start - teacher.own.start if own else 0, len(own))

    def exchange(logits: Tensor) -> Tensor:
        parts = [columns(logits, tokens).T for tokens in wanted]
        sizes = [len(_overlap(wanted[group.rank], tokens)) for tokens in held]
        return group.all_to_all(torch.cat(parts), [*map(len, parts)], sizes).T.contiguous()

    return (lambda logits: columns(logits, wanted[group.rank])) if has_all else exchange


def _overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))
