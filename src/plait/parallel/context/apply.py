"""Applying context parallel to one rank's model.

A model whose attention goes through transformers' interface gets only its shard of the ids and positions, and needs
little else. Any other gets them whole, makes its masks from them, and has its blocks' inputs sharded by hooks. In both,
recurrent layers exchange inside their scans, and a module that mixes tokens in a way of its own works on all-gathered
sequences.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from plait import compat
from plait.data.packing import MicroBatch
from plait.distributed.comm import Group
from plait.kernels.override import wrap_forward
from plait.kernels.recurrent.intercept import mixes_tokens_in_scans, on_whole_sequences
from plait.models import roles
from plait.models.mixer_sizes import is_depthwise
from plait.models.positions import rotary_threshold
from plait.names import parent
from plait.parallel.context.shard import ContextShard
from plait.parallel.output import TokenSharder
from plait.parallel.tensor.layers import forward_arguments, hook_input, hook_output


@dataclass(frozen=True)
class ContextSplit:
    """How a model's sequences are sharded, as the probe has found."""

    shards_inputs: bool = True
    """Whether the model gets only a rank's own ids and positions, and attention exchanges the rest."""
    gathered: frozenset[str] = frozenset()
    """The classes of the modules in blocks that work on whole sequences."""
    attends_on_shards: bool = False
    """Whether attention works on shards although the inputs are whole, as where a model numbers tokens by itself."""
    token_dim: int = -2
    """Where the tokens are in a block's input, if hooks shard it."""

    @property
    def exchanges_attention(self) -> bool:
        return self.shards_inputs or self.attends_on_shards


def _outermost(module: nn.Module, classes: frozenset[str]) -> list[nn.Module]:
    if type(module).__name__ in classes:
        return [module]
    return [found for child in module.children() for found in _outermost(child, classes)]


class ContextParallel(TokenSharder):
    """Its hooks lie inside tensor parallel's on a gathered module, and around them on a block."""

    def __init__(self, model: Any, blocks: Mapping[str, nn.Module], group: Group, split: ContextSplit) -> None:
        self._group, self._split = group, split
        self.gathers_kv: bool | None = None
        """If it is set, it decides attention's algorithm in place of the costs. `plait check` tries both."""
        self._shard: ContextShard | None = None
        """It is `None` while the model generates, when each rank has whole rows."""
        for module in {own for block in blocks.values() for own in _outermost(block, split.gathered)}:
            self._gather_for(module)
        if not split.shards_inputs:
            self._shard_blocks(blocks)
        elif rotary_threshold(model.config):
            for module in model.modules():
                if hasattr(module, "rope_type") and "position_ids" in forward_arguments(module):
                    self._show_longest_position(module)

    def shard(self, micro_batch: MicroBatch) -> ContextShard:
        return ContextShard(
            micro_batch, self._group, self._split.shards_inputs, self._split.exchanges_attention, self.gathers_kv
        )

    @contextmanager
    def activate(self, shard: Any) -> Iterator[None]:
        self._shard = shard if isinstance(shard, ContextShard) else None
        try:
            yield
        finally:
            self._shard = None

    def _gather_for(self, module: nn.Module) -> None:
        hook_input(module, self._all_gather)
        if "residual" in forward_arguments(module):
            hook_input(module, self._all_gather, name="residual")
        if self._split.shards_inputs and "position_ids" in forward_arguments(module):
            hook_input(module, partial(self._all_gather, dim=-1), name="position_ids")
        hook_output(module, self._own, prepend=True)
        if mixes_tokens_in_scans(module):
            wrap_forward(module, on_whole_sequences)

    def _shard_blocks(self, blocks: Mapping[str, nn.Module]) -> None:
        dim = self._split.token_dim
        for first in {parent(name): name for name in reversed(list(blocks))}.values():
            hook_input(blocks[first], partial(self._own, dim=dim), prepend=True)
        for block in blocks.values():
            for argument in set(roles.PER_TOKEN_ARGUMENTS).intersection(forward_arguments(block)):
                hook_input(block, self._own, name=argument, prepend=True)
            self._shard_padding_masks(block)
            for child in block.children():  # a router may pick a token's experts by its id
                is_sharded = self._split.gathered.isdisjoint(type(module).__name__ for module in child.modules())
                if is_sharded and "input_ids" in forward_arguments(child):
                    hook_input(child, partial(self._own, dim=-1), name="input_ids", prepend=True)
        for last in {parent(name): name for name in blocks}.values():
            # The model may give the result its input's shape.
            hook_output(blocks[last], partial(self._all_gather, dim=dim))

    def _shard_padding_masks(self, module: nn.Module) -> None:
        """A recurrent layer multiplies its tokens by the `[batch, length]` mask."""
        if type(module).__name__ in self._split.gathered:
            return
        if any(map(is_depthwise, module.children())):
            for argument in {"attention_mask", "conv_mask"}.intersection(forward_arguments(module)):
                hook_input(module, lambda mask: self._own(mask, dim=1) if mask.ndim == 2 else mask, name=argument)
        for child in module.children():
            self._shard_padding_masks(child)

    def _show_longest_position(self, rotary: nn.Module) -> None:
        """LongRoPE picks its table by the largest position that it gets, which lies on one rank only."""

        def append(positions: Tensor) -> Tensor:
            if self._shard is None:
                return positions
            return torch.cat([positions, self._shard.positions.max().expand(*positions.shape[:-1], 1)], dim=-1)

        def drop(_: nn.Module, args: Any, tables: Any) -> Any:
            return self._shard and compat.with_copies(tables, lambda table: True, lambda table: table[..., :-1, :])

        hook_input(rotary, append, name="position_ids")
        rotary.register_forward_hook(drop)

    def _own(self, whole: Tensor, dim: int = -2) -> Tensor:
        return self._shard.zigzag.own(whole, dim) if self._shard else whole

    def _all_gather(self, shard: Tensor, dim: int = -2) -> Tensor:
        return self._shard.zigzag.all_gather(shard, dim) if self._shard else shard
