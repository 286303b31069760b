"""Which stage has which blocks and tensors, and making a rank's model hold only those."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from plait.distributed.comm import alias
from plait.distributed.mesh import Mesh
from plait.errors import PlaitError
from plait.models.lora_layers import base_weight_name
from plait.models.structure import get_tensor, set_tensor, tensors_with_names, wrap_like
from plait.names import enclosing, unnumbered
from plait.parallel.pipeline.p2p import FlatTree
from plait.parallel.sharding import ShardingTable


@dataclass(frozen=True)
class StageDeps:
    """What a probe has found out about cutting a model. The sets name parameters outside the blocks, unnumbered."""

    before: frozenset[str] = frozenset()
    beside: frozenset[str] = frozenset()
    """Those that feed later blocks directly, so that every stage needs them."""
    after: frozenset[str] = frozenset()
    sends_all: bool = True
    """Whether all that a block returns must cross a cut, or only the first of it."""


@dataclass(frozen=True)
class Stage:
    index: int
    earlier: list[str]
    own: list[str]
    is_last: bool
    sends_all: bool


@dataclass(frozen=True)
class StagePartition:
    blocks: list[str]
    cuts: list[int] = field(default_factory=list)
    """How many blocks lie before each stage but the first."""
    crossing: StageDeps = field(default_factory=StageDeps)

    @cached_property
    def stages(self) -> list[Stage]:
        spans, blocks = pairwise([0, *self.cuts, len(self.blocks)]), self.blocks
        return [
            Stage(index, blocks[:start], blocks[start:stop], index == len(self.cuts), self.crossing.sends_all)
            for index, (start, stop) in enumerate(spans)
        ]

    def users(self, names: list[str], tensor: torch.Tensor) -> set[int]:
        """The stages that need a tensor, which has several names if it is tied."""
        found: set[int] = set()
        for name in map(base_weight_name, names):
            kind = unnumbered(name)
            if block := enclosing(name, self.blocks):
                found.add(sum(cut <= self.blocks.index(block) for cut in self.cuts))
            elif kind in self.crossing.beside or not isinstance(tensor, nn.Parameter):
                found.update(range(len(self.stages)))
            elif kind in self.crossing.after or name.startswith("heads."):
                found.update([len(self.cuts), *[0] * (kind in self.crossing.before)])
            else:
                found.add(0)
        return found


def keep_own_stages(
    root: nn.Module, table: ShardingTable, staging: StagePartition, mesh: Mesh, dtype: torch.dtype
) -> set[torch.Tensor]:
    """Enter the stages in the table. Returns the placeholders that now stand for the other ranks' tensors."""
    paths, absent = tensors_with_names(root), set()
    tensors = {name: get_tensor(root, entry.path) for name, entry in table.items()}
    for name, entry in list(table.items()):
        holders = {stage % mesh.shape.pipeline for stage in staging.users([name, *entry.aliases], tensors[name])}
        holdings = tuple(held for held in entry.shards if mesh.coordinate_of(held.rank).pipeline in holders)
        table[name] = replace(entry, shards=holdings)
        if mesh.coordinate.pipeline not in holders:
            absent.add(tensors[name])
    placeholders = {tensor: placeholder(tensor, dtype, mesh.device) for tensor in absent}
    for tensor, stand_in in placeholders.items():
        for path in paths[tensor]:
            set_tensor(root, path, stand_in)
    return set(placeholders.values())


def placeholder(tensor: torch.Tensor, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Zeros that take no memory. A later stage embeds its tokens with them, to make its masks and tables."""
    is_computed_with = isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
    zero = torch.zeros((), dtype=dtype if is_computed_with else tensor.dtype, device=device)
    return wrap_like(tensor, zero.expand(tensor.shape)).requires_grad_(False)


class StageCall:
    def __init__(self, stage: Stage, arrived: FlatTree | None) -> None:
        self.stage = stage
        self.leaving: FlatTree | None = None
        self.caching: dict[str, Any] = {"use_cache": False}
        """Arguments of the model's forward. In generation each stage has a cache of its own."""
        self._leaves = arrived.differentiable if arrived else []
        # Blocks may write into their inputs, which autograd forbids for leaves.
        contents: Any = arrived.through(lambda own: [*map(alias, own)]).opened() if arrived else (None, [])
        self._output = contents[0]
        self.carried: list[torch.Tensor] = contents[1]
        """What the stages collect for the last one."""

    @contextmanager
    def confining(self, model: nn.Module) -> Iterator[None]:
        """Inside, the model's forward runs only this stage's blocks. Except on the last stage it ends after them."""
        calls: dict[str, Callable[..., Any]] = dict.fromkeys(self.stage.earlier, lambda *args, **kwargs: self._output)
        if not self.stage.is_last:
            calls[self.stage.own[-1]] = partial(self._leave_after, model.get_submodule(self.stage.own[-1]))
        blocks = {name: model.get_submodule(name) for name in calls}
        try:
            for name, call in calls.items():
                model.set_submodule(name, _StandIn(blocks[name], call))
            with suppress(_Left):
                yield
        finally:
            for name, block in blocks.items():
                model.set_submodule(name, block)
        if self.leaving is None and not self.stage.is_last:
            raise PlaitError(f"The model's forward never calls {self.stage.own[-1]}, where a stage ends.")

    def slopes(self) -> list[torch.Tensor | None]:
        """After backward, the gradients of what has arrived."""
        return [leaf.grad for leaf in self._leaves]

    def _leave_after(self, block: nn.Module, *args: Any, **kwargs: Any) -> None:
        output = block(*args, **kwargs)
        if type(output) in (tuple, list) and not self.stage.sends_all:
            output = type(output)([output[0], *[None] * (len(output) - 1)])
        self.leaving = FlatTree.of((output, self.carried))
        raise _Left


class _Left(BaseException):
    """No error, so no `except Exception` in a model may stop it."""


class _StandIn(nn.Module):
    """Has a block's attributes, which models read, and none of its hooks."""

    def __init__(self, block: nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        vars(self).update(_block=block, forward=call)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_block"], name)
