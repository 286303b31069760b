"""Copying tokens to rows that are sorted by destination (permute), and summing each token's rows again (unpermute).

Each is the other's backward, and both gather. Autograd would scatter with atomic adds, whose order, and so whose
rounding, varies.
"""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn


class Permutation(NamedTuple):
    slots: Tensor
    """For each row, its place among all tokens' choices."""
    tokens: Tensor
    """For each row, its token."""
    by_token: Tensor
    """The rows, in the order of their tokens."""
    choices: int
    offsets: Tensor | None
    """Where each token's rows begin in that order, unless each has a row for all of its choices."""

    @classmethod
    def of(cls, destinations: Tensor, limit: int, rows: int | None = None) -> Self:
        """Sort `[tokens, choices]` by value. If some are `limit`, which means nowhere, `rows` counts the others."""
        slots, choices, offsets = destinations.flatten().argsort(stable=True)[:rows], destinations.shape[1], None
        if rows is not None:
            counts = (destinations < limit).sum(1)
            offsets = counts.cumsum(0) - counts
        return cls(slots, slots // choices, slots.argsort(), choices, offsets)

    def permute(self, tokens: Tensor) -> Tensor:
        return _Permute.apply(tokens, self)

    def unpermute(self, rows: Tensor, weights: Tensor | None = None) -> Tensor:
        """Sum each token's rows, times its choices' `weights`."""
        return _Unpermute.apply(rows, None if weights is None else weights.flatten().index_select(0, self.slots), self)


def _sum_by_token(rows: Tensor, weights: Tensor | None, order: Permutation) -> Tensor:
    if order.offsets is None:  # the compiler fuses these. In place, fp32 weights make no fp32 copy of the rows.
        own = rows.index_select(0, order.by_token)
        own = own if weights is None else own.mul_(weights[order.by_token, None])
        return own.unflatten(0, (-1, order.choices)).sum(1)
    if not len(rows):
        return rows.new_zeros(len(order.offsets), rows.shape[1])
    if weights is not None and weights.dtype != rows.dtype:
        rows, weights = torch.mul(rows, weights[:, None], out=torch.empty_like(rows)), None
    weights = None if weights is None else weights.detach()[order.by_token]
    return nn.functional.embedding_bag(
        order.by_token, rows.detach(), order.offsets, mode="sum", per_sample_weights=weights
    )


class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, order: Permutation) -> Tensor:
        ctx.order = order
        return tokens.index_select(0, order.tokens)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return _sum_by_token(grad_output, None, ctx.order), None


class _Unpermute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor | None, order: Permutation) -> Tensor:
        ctx.order = order
        ctx.save_for_backward(None if weights is None else rows, weights)
        return _sum_by_token(rows, weights, order)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weights), grad = ctx.saved_tensors, grad_output.index_select(0, ctx.order.tokens)
        if weights is None:
            return grad, None, None
        grad_weights = (grad * rows).sum(1, dtype=torch.promote_types(rows.dtype, weights.dtype))
        return grad.mul_(weights[:, None]), grad_weights, None
