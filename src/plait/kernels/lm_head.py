"""The head and its loss in chunks of tokens, so that the logits of a whole micro-batch never exist."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from plait import fast_paths
from plait.cpu import onednn
from plait.distributed.comm import Group, reduce_from_tp_region
from plait.fast_paths import FastPath
from plait.kernels import softmax
from plait.kernels.fp64 import at_least_fp32
from plait.kernels.override import overriding
from plait.self_test import is_close, passes_self_test


@dataclass(frozen=True)
class VocabShard:
    size: int
    own: range
    """The tokens whose logits this rank has."""
    group: Group

    @classmethod
    def unsharded(cls, size: int) -> "VocabShard":
        return cls(size, range(size), Group())

    def locate(self, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Each token's place among this rank's, and whether it is one of them. The others get place 0."""
        is_here = (tokens >= self.own.start) & (tokens < self.own.stop)
        return (tokens - self.own.start).where(is_here, 0), is_here

    def log_softmax(self, logits: torch.Tensor, is_spare: bool = False) -> torch.Tensor:
        """Only one number a token crosses the ranks. Spare logits may be overwritten."""
        largest = logits.amax(-1, keepdim=True) if self.group.size > 1 else None
        if is_spare and logits.is_cpu and logits.dtype == at_least_fp32(logits.dtype):
            logprobs = torch.log_softmax(logits, -1, out=logits)
        else:
            logprobs = logits.log_softmax(-1, dtype=at_least_fp32(logits.dtype))
        if largest is None:
            return logprobs
        own_log_sum = largest - logprobs.amax(-1, keepdim=True)
        return logprobs.add_(self.group.all_gather(own_log_sum).log_softmax(0)[self.group.rank])

    def entropy(self, logprobs: torch.Tensor) -> torch.Tensor:
        return self.group.all_reduce(torch.special.entr(logprobs.exp()).sum(-1))

    def all_gather_logits(self, logits: torch.Tensor) -> torch.Tensor:
        """All ranks' logits side by side."""
        if self.group.size == 1:
            return logits
        return reduce_from_tp_region(nn.functional.pad(logits, (self.own.start, self.size - self.own.stop)), self.group)


Sums = dict[torch.Tensor, torch.Tensor]
"""Gradients by parameter, added up in at least fp32."""


@contextmanager
def accumulate_wgrad(sums: Sums, layer: nn.Module | None) -> Iterator[None]:
    """Make a linear layer add its weight's gradient to `sums`. Autograd would make a new one for each chunk."""
    if type(layer) is not nn.Linear or "multiplication" in vars(layer):
        fast_paths.applies(FastPath.FUSED_HEAD_GRADIENT, "the head isn't a plain linear layer, or a grid splits it")
        yield
        return

    def forward(states: torch.Tensor) -> torch.Tensor:
        return _Product.apply(states, layer.bias, layer, sums)

    with overriding(layer, forward):
        yield


def is_bare_product(logits: torch.Tensor) -> bool:
    """Whether nothing was done to the product's result, so that backward doesn't need its values."""
    node: Any = logits.grad_fn
    while node is not None and node.name().startswith(("Squeeze", "Alias", "Slice", "View", "IndexCopy")):
        node = node.next_functions[0][0]
    return hasattr(node, "sums") and logits.is_contiguous()


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, states: torch.Tensor, bias: torch.Tensor | None, layer: nn.Linear, sums: Sums
    ) -> torch.Tensor:
        ctx.weight, ctx.sums = layer.weight, sums
        ctx.save_for_backward(states)
        return onednn.matmul(states, layer.weight.T, bias).detach()  # a view couldn't be written into

    @staticmethod
    def backward(ctx: Any, slopes: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        weight, flat = ctx.weight, slopes.flatten(0, -2)
        if fast_paths.applies(FastPath.FUSED_HEAD_GRADIENT, None if weight.requires_grad else "the head is frozen"):
            states, total = ctx.saved_tensors[0].flatten(0, -2), ctx.sums.get(weight)
            may_fuse = (
                flat.is_cuda and weight.dtype.itemsize == 2 and fast_paths.is_allowed(FastPath.FUSED_HEAD_GRADIENT)
            )
            if may_fuse and _adding_agrees(flat.device, weight.dtype):
                ctx.sums[weight] = _add_in_fp32(total, flat.T, states)
            elif total is None:
                ctx.sums[weight] = onednn.matmul_transposed(flat, states).to(at_least_fp32(weight.dtype))
            elif total.dtype == weight.dtype:
                onednn.matmul_transposed(flat, states, total)
            else:
                total.add_(flat.T @ states)
        return onednn.matmul(slopes, weight), flat.sum(0) if ctx.needs_input_grad[1] else None, None, None


def _add_in_fp32(total: torch.Tensor | None, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """cuBLAS adds a product of 16-bit matrices straight into the sum."""
    fast_paths.record_run(FastPath.FUSED_HEAD_GRADIENT)
    if total is None:
        return torch.mm(left, right, out_dtype=torch.float32)
    return torch.addmm(total, left, right, out_dtype=torch.float32, out=total)


@cache
def _adding_agrees(device: torch.device, dtype: torch.dtype) -> bool:
    def trial() -> bool:
        left, right = torch.randn(2, 64, 64, device=device, dtype=dtype)
        twice = _add_in_fp32(_add_in_fp32(None, left.T, right), left.T, right)
        return is_close(twice, 2 * left.T.double() @ right.double(), 1e-4)

    return passes_self_test(FastPath.FUSED_HEAD_GRADIENT, trial, device)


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
        return fast_paths.applies(FastPath.FUSED_LOSS, objection) and softmax.is_supported(logits)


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
        return head.vocabulary.group.all_reduce(total)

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
        return head.vocabulary.group.all_reduce(picked), entropies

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


@contextmanager
def share_tied_gradient(table: Any, head: Any) -> Iterator[dict[Tensor, Tensor]]:
    """Once `table` has run, the dict has an alias of its weight. A gradient that is sent there gets written into."""
    aliases: dict[Tensor, Tensor] = {}
    if not _can_share(table, head):
        yield aliases
        return

    def look_up(input: Tensor) -> Tensor:
        rows, alias = _LookUp.apply(input, table.weight, table.padding_idx)
        if alias.requires_grad:  # under no_grad it would swallow the head's gradient
            aliases[table.weight] = alias
        return rows

    with overriding(table, look_up):
        yield aliases


def _can_share(table: Any, head: Any) -> bool:
    if type(table) is not nn.Embedding or "forward" in vars(table) or table.weight is not getattr(head, "weight", None):
        return False
    is_plain = table.max_norm is None and not table.scale_grad_by_freq and not table.sparse
    # On a GPU, index_add_ adds in no fixed order.
    return is_plain and table.weight.is_cpu and table.weight.requires_grad and torch.is_grad_enabled()


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor, padding: int | None) -> tuple[Tensor, Tensor]:
        ctx.shape, ctx.padding = weight.shape, -1 if padding is None else padding
        ctx.save_for_backward(tokens)
        ctx.set_materialize_grads(False)
        return nn.functional.embedding(tokens, weight), weight.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_rows: Tensor | None, total: Tensor | None) -> tuple[None, Tensor | None, None]:
        if of_rows is not None:
            (tokens,) = ctx.saved_tensors
            counts = tokens != ctx.padding
            total = of_rows.new_zeros(ctx.shape) if total is None else total
            total.index_add_(0, tokens[counts], of_rows[counts])
        return None, total, None
