"""Which stage has which blocks and tensors, and making a rank's model hold only those."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise

import torch
from torch import nn

from plait.distributed.mesh import Mesh
from plait.models.low_rank import base_weight_name
from plait.models.tree import get_tensor, set_tensor, tensors_with_names, wrap_like
from plait.names import enclosing, unnumbered
from plait.plan.table import ShardingTable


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
        holdings = tuple(held for held in entry.holdings if mesh.place_of(held.rank).pipeline in holders)
        table[name] = replace(entry, holdings=holdings)
        if mesh.place.pipeline not in holders:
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
