"""Cutting a model's tensors down to one rank's shards, and entering every rank's in the table."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import torch
from torch import nn

from plait.errors import Refusal, nearest
from plait.models import linear
from plait.models.structure import get_tensor, set_tensor, tensors_with_names, wrap_like
from plait.names import enclosing, is_inside, leaf, parent
from plait.parallel.replace import ModuleMap
from plait.parallel.sharding import ShardingTable, by_any_name
from plait.parallel.tensor import layers
from plait.parallel.tensor.layers import ShardSpec, forward_arguments
from plait.plan.edits import COPY_TO_TP, REDUCE_FROM_TP, Edits, Split, Sync, Whole
from plait.plan.plan import of_kind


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
        self._own = tensor_rank_of(rank)
        self._paths = tensors_with_names(tree)
        self._names = {get_tensor(tree, entry.path): name for name, entry in table.items()}

    def paths(self, name: str) -> list[str]:
        return self._paths[get_tensor(self.tree, self.table[name].path)]

    def cut(self, tensor: torch.Tensor, dim: int, spans_of: Callable[[int], list[range]]) -> None:
        """Each tensor rank keeps some spans of a dimension that is still whole, in contiguous storage of its own."""
        name, paths = self._names.pop(tensor), self._paths.pop(tensor)
        shard = wrap_like(tensor, layers.take(tensor.detach(), dim, spans_of(self._own)))
        for path in paths:
            set_tensor(self.tree, path, shard)
        self._names[shard], self._paths[shard] = name, paths
        self.table[name] = self.table[name].split("tensor", dim, spans_of)

    def sum_gradients(self, parameters: Iterable[torch.Tensor]) -> None:
        """Their copies do different work."""
        for name in map(self._names.__getitem__, parameters):
            self.table[name] = self.table[name].partial("tensor")

    def restate_counts(self, cuts: dict[str, layers.ShardSpec], rank: int) -> None:
        entries = by_any_name(self.table)
        owners: dict[nn.Module, list[layers.ShardSpec]] = {}
        for name, cut in {entries[name].name: (name, cut) for name, cut in cuts.items()}.values():
            for owner in self._around(name, entries[name].path):
                owners.setdefault(owner, []).append(cut)
        for owner, own_cuts in owners.items():
            layers.restate_counts(owner, own_cuts, rank)

    def _around(self, name: str, path: str) -> list[nn.Module]:
        """The modules that may count a tensor's heads: its holder, its parent, and any wrappers of theirs."""
        outermost = self.modules.get(parent(parent(name)))
        around: list[nn.Module] = []
        while (path := parent(path)) and outermost not in around:
            around.append(self.tree.get_submodule(path))
        return around if outermost in around else around[:2]


def resolve_splits(
    edits: Edits, tree: nn.Module, modules: Mapping[str, nn.Module], table: ShardingTable, ranks: int
) -> tuple[dict[str, ShardSpec], list[tuple[str, Split]]]:
    """The cut of each tensor, by the name that the plan gives it; and the splits that are of arguments."""
    entries = by_any_name(table)
    cuts, of_arguments = {}, []
    for module, split in of_kind(edits, Split):
        name = f"{module}.{split.tensor}"
        if name not in entries and split.heads and split.tensor in forward_arguments(modules[module]):
            of_arguments.append((module, split))
            continue
        cuts[name] = cut = _cut(name, split, _shape(name, module, entries), ranks)
        layer = tree.get_submodule(parent(entries[name].path))
        layer = modules.get(parent(name), layer) if entries[name].aliases else layer
        is_by_outputs = linear.is_linear(layer) and leaf(name) == "weight" and split.dim == linear.output_dim(layer)
        if is_by_outputs and (bias := f"{parent(name)}.bias") in entries:
            cuts.setdefault(bias, ShardSpec(replace(split, tensor="bias", dim=0), cut.partition))
    for name, cut in cuts.items():
        for alias in (entries[name].name, *entries[name].aliases) if leaf(name) != "bias" else ():
            if alias not in cuts or (cuts[alias].dim, cuts[alias].partition) != (cut.dim, cut.partition):
                raise Refusal(f"The plan has {cut.split} for {name}, which is tied to {alias}. Split both alike.")
    for module, sync in of_kind(edits, Sync):
        if sync.is_of_parameter:
            _shape(f"{module}.{sync.what}", module, entries)
    return cuts, of_arguments


def _shape(name: str, module: str, entries: ShardingTable) -> tuple[int, ...]:
    if name not in entries:
        inside = [known for known in entries if is_inside(known, module)]
        raise Refusal(
            f"The plan names {name}, which is no parameter. The nearest are {nearest(name, inside or entries, most=3)}."
        )
    return entries[name].shape


def _cut(name: str, split: Split, shape: tuple[int, ...], ranks: int) -> ShardSpec:
    try:
        if split.dim >= len(shape):
            raise Refusal(f"it has no dimension {split.dim}")
        return ShardSpec(split, split.partition(shape[split.dim], ranks))
    except Refusal as cause:
        raise Refusal(f"The plan has {split} for {name}, of shape {list(shape)}: {cause}.") from None


def check_pairing(edits: Edits, modules: Mapping[str, nn.Module], blocks: list[str]) -> None:
    """Each split needs its syncs, and each sync a split. What this can't see is left to the probe."""
    splits, syncs = of_kind(edits, Split), of_kind(edits, Sync)
    for kept, _ in of_kind(edits, Whole):
        if name := next((name for name, _ in splits if is_inside(name, kept)), None):
            raise Refusal(f"The plan splits {name}, and also keeps {kept} whole. Drop one of the two.")
    for name, split in splits:
        for needed in _needs(modules[name], split):
            near = [
                (other, sync)
                for other, sync in syncs
                if sync.direction == needed.direction and not sync.is_of_parameter
            ]
            # A sync on the far side of a neighbour may do as well, which only the probe can tell.
            if not any(
                is_inside(name, other) if sync == needed else enclosing(other, blocks) == enclosing(name, blocks)
                for other, sync in near
            ):
                wrong = "its input's gradient" if needed == COPY_TO_TP else "its output"
                raise Refusal(
                    f"The plan has {split} for {name} without its sync, so each rank would have only one term of "
                    f"{wrong}. Add .sync({needed.what!r}, {needed.direction!r}) to it, or to a module around it."
                )
    for name, sync in syncs:
        if sync in (COPY_TO_TP, REDUCE_FROM_TP) and not any(is_inside(other, name) for other, _ in splits):
            raise Refusal(
                f"The plan has {sync} for {name}, but splits nothing in it, so the sum would count each rank's copy. "
                "Your first split or sync in a part takes the place of all built-in ones there: add the splits too."
            )


def _needs(module: nn.Module, split: Split) -> list[Sync]:
    if split.tensor != "weight":
        return []
    if linear.is_linear(module):
        return [COPY_TO_TP if split.dim == linear.output_dim(module) else REDUCE_FROM_TP]
    return [REDUCE_FROM_TP] if isinstance(module, nn.Embedding) and split.dim == 0 else []
