"""An embedding that adds its few rows of gradient to the head's, where autograd would make a second whole matrix."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from plait.kernels.override import overriding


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
