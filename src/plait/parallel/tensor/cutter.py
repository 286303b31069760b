"""Cutting a model's tensors down to one rank's shards, and entering every rank's in the table."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import torch
from torch import nn

from plait.models.tree import get_tensor, set_tensor, tensors_with_names, wrap_like
from plait.names import parent
from plait.parallel.replace import ModuleMap
from plait.parallel.tensor import shards
from plait.plan.table import Shard, ShardingTable, by_any_name


class Sharder:
    """`tree` is what the table's paths start from, and `modules` are by stock name."""

    def __init__(
        self,
        tree: nn.Module,
        modules: ModuleMap,
        table: ShardingTable,
        rank: int,
        tensor_rank_of: Callable[[int], int],
    ) -> None:
        self.tree, self.modules, self.table = tree, modules, table
        self._tensor_rank_of, self._own = tensor_rank_of, tensor_rank_of(rank)
        self._paths = tensors_with_names(tree)
        self._names = {get_tensor(tree, entry.path): name for name, entry in table.items()}

    def paths(self, name: str) -> list[str]:
        return self._paths[get_tensor(self.tree, self.table[name].path)]

    def cut(self, tensor: torch.Tensor, dim: int, spans_of: Callable[[int], list[range]]) -> None:
        """Each tensor rank keeps some spans of a dimension that is still whole, in contiguous storage of its own."""
        name, paths = self._names.pop(tensor), self._paths.pop(tensor)
        shard = wrap_like(tensor, shards.take(tensor.detach(), dim, spans_of(self._own)))
        for path in paths:
            set_tensor(self.tree, path, shard)
        self._names[shard], self._paths[shard] = name, paths
        holdings = []
        for held in self.table[name].holdings:
            offset = 0
            for span in filter(None, spans_of(self._tensor_rank_of(held.rank))):
                box, local = (
                    held.box.along(dim, span.start, span.stop),
                    held.local.along(dim, offset, offset + len(span)),
                )
                holdings.append(Shard(held.rank, box, local))
                offset += len(span)
        self.table[name] = replace(self.table[name], holdings=tuple(holdings), is_summed=True)

    def sum_gradients(self, parameters: Iterable[torch.Tensor]) -> None:
        """Their copies do different work."""
        for name in map(self._names.__getitem__, parameters):
            self.table[name] = replace(self.table[name], is_summed=True)

    def restate_counts(self, cuts: dict[str, shards.ShardSpec], rank: int) -> None:
        entries = by_any_name(self.table)
        owners: dict[nn.Module, list[shards.ShardSpec]] = {}
        for name, cut in {entries[name].name: (name, cut) for name, cut in cuts.items()}.values():
            for owner in self._around(name, entries[name].path):
                owners.setdefault(owner, []).append(cut)
        for owner, own_cuts in owners.items():
            shards.restate_counts(owner, own_cuts, rank)

    def _around(self, name: str, path: str) -> list[nn.Module]:
        """The modules that may count a tensor's heads: its holder, its parent, and any wrappers of theirs."""
        outermost = self.modules.get(parent(parent(name)))
        around: list[nn.Module] = []
        while (path := parent(path)) and outermost not in around:
            around.append(self.tree.get_submodule(path))
        return around if outermost in around else around[:2]
