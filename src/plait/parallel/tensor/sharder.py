"""From a plan's `split` edits to this rank's shards, with every rank's shards recorded in the sharding table."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction

import torch
from torch import nn

from plait.distributed.comm import Group
from plait.errors import Refusal, nearest
from plait.kernels.lm_head import VocabShard
from plait.models import linear, roles
from plait.models.mixer_sizes import is_depthwise, mixer_sizes, norm_groups
from plait.models.structure import get_tensor, set_tensor, tensors_with_names, wrap_like
from plait.names import enclosing, is_inside, leaf, parent
from plait.parallel.replace import ModuleMap
from plait.parallel.sharding import ShardingTable, by_any_name
from plait.parallel.tensor.layers import all_reduce_statistics, forward_arguments, select_spans, shard_argument
from plait.parallel.tensor.mixers import fit_split, localize_mixer
from plait.plan.edits import COPY_TO_TP, REDUCE_FROM_TP, SYNC_STATISTICS, Edits, Partition, Split, Sync, Whole
from plait.plan.plan import of_kind


@dataclass(frozen=True)
class ShardSpec:
    """A plan's split, resolved for a tensor of known shape and a known number of ranks."""

    split: Split
    partition: Partition

    @property
    def dim(self) -> int:
        return self.split.dim

    def vocab_shard(self, group: Group) -> VocabShard:
        """Return this rank's tokens, for an embedding or head that is sharded along the vocabulary."""
        return VocabShard(self.partition.size, self.partition.spans(group.rank)[0], group)


class Sharder:
    """Replaces a model's tensors by the shards of one tensor-parallel rank, and keeps the table in step."""

    def __init__(self, root: nn.Module, modules: ModuleMap, table: ShardingTable, rank: int) -> None:
        self.root, self.modules, self._table, self._rank = root, modules, table, rank
        self._specs = by_any_name(table)  # read only for names and paths, which sharding doesn't change
        self._paths = tensors_with_names(root)
        self._names = {get_tensor(root, spec.path): name for name, spec in table.items()}

    def prepare(self, edits: Edits, group: Group) -> dict[str, ShardSpec]:
        """Resolve the splits over `group`, and tell modules their new sizes. Returns the spec for each tensor name."""
        specs, argument_splits = resolve_splits(edits, self.root, self.modules, self._table, group.size)
        for name, split in argument_splits:
            shard_argument(self.modules[name], split, group)
        for name, sync in of_kind(edits, Sync):
            if sync == SYNC_STATISTICS and (features := split_features(name, specs)):
                module = self.modules.innermost(name)
                all_reduce_statistics(module, norm_groups(module, features.size), features, group)
        mixers = self._mixers(specs)
        for path, convolutions in mixers.items():
            localize_mixer(self.root.get_submodule(path), convolutions, group.rank)
        by_module: dict[nn.Module, list[ShardSpec]] = {}
        for name, spec in self.without_ties(specs).items():
            for module in [] if enclosing(self._specs[name].path, mixers) else self._modules_around(name):
                by_module.setdefault(module, []).append(spec)
        for module, inner_specs in by_module.items():
            _update_size_attributes(module, inner_specs, group.rank)
        return specs

    def without_ties(self, specs: dict[str, ShardSpec]) -> dict[str, ShardSpec]:
        """Keep one name for each tied tensor."""
        return dict({self._specs[name].name: (name, spec) for name, spec in specs.items()}.values())

    def tensor(self, name: str) -> torch.Tensor:
        return get_tensor(self.root, self._specs[name].path)

    def paths(self, name: str) -> list[str]:
        """Return every place under the root that holds the tensor."""
        return self._paths[self.tensor(name)]

    def shard(self, tensor: torch.Tensor, dim: int, spans_of: Callable[[int], list[range]]) -> None:
        """Shard a dimension that is still whole. Each rank keeps `spans_of(rank)`, in contiguous storage of its own."""
        name, paths = self._names.pop(tensor), self._paths.pop(tensor)
        shard = wrap_like(tensor, select_spans(tensor.detach(), dim, spans_of(self._rank)))
        for path in paths:
            set_tensor(self.root, path, shard)
        self._names[shard], self._paths[shard] = name, paths
        self._table[name] = self._table[name].split("tensor", dim, spans_of)

    def mark_partial(self, parameters: Iterable[torch.Tensor]) -> None:
        """Record that each rank gets only a partial gradient of these parameters, which must be summed each step."""
        for parameter in parameters:
            name = self._names[parameter]
            self._table[name] = self._table[name].partial("tensor")

    def _mixers(self, specs: dict[str, ShardSpec]) -> dict[str, dict[nn.Module, Partition]]:
        """Return the path of each mixer whose depthwise convolutions are split, and how those are."""
        mixers: dict[str, dict[nn.Module, Partition]] = {}
        for name, spec in self.without_ties(specs).items():
            path = parent(self._specs[name].path)
            if is_depthwise(layer := self.root.get_submodule(path)):
                mixers.setdefault(parent(path), {})[layer] = spec.partition
        return {path: own for path, own in mixers.items() if mixer_sizes(self.root.get_submodule(path))}

    def _modules_around(self, name: str) -> list[nn.Module]:
        """Return the modules that may count a tensor's heads: its layer, that layer's parent, and their wrappers."""
        outermost, path = self.modules.get(parent(parent(name))), self._specs[name].path
        around: list[nn.Module] = []
        while (path := parent(path)) and outermost not in around:
            around.append(self.root.get_submodule(path))
        return around if outermost in around else around[:2]


def split_features(module: str, specs: dict[str, ShardSpec]) -> Partition | None:
    """Return how the features inside a module are split, if they are: as its narrowest split tensor is."""
    inside = [spec.partition for name, spec in specs.items() if is_inside(name, module)]
    return min(inside, key=lambda partition: partition.size, default=None)


def _update_size_attributes(module: nn.Module, specs: list[ShardSpec], rank: int) -> None:
    """Tell a module how many heads, or what intermediate size, the layers inside it now have."""
    if by_heads := [spec.partition for spec in specs if spec.split.heads]:
        partition = min(by_heads, key=lambda partition: min(partition.counts))
        kv_heads = min(partition.counts)
        if kv_heads == partition.queries:
            kv_heads //= roles.queries_per_shared_head(module)
        query_share = Fraction(len(partition.queries_of(rank)), partition.queries)
        roles.scale_head_counts(module, query_share, Fraction(sum(partition.repeats(rank, kv_heads)), kv_heads))
    else:
        partition = specs[0].partition
        roles.scale_intermediate_size(module, Fraction(len(partition.queries_of(rank)), partition.queries))


def resolve_splits(
    edits: Edits, root: nn.Module, modules: Mapping[str, nn.Module], table: ShardingTable, ranks: int
) -> tuple[dict[str, ShardSpec], list[tuple[str, Split]]]:
    """Return each split tensor's spec by name, and the splits of `forward` arguments. Refuses splits that can't be."""
    table = by_any_name(table)
    specs, argument_splits = {}, []
    for module, split in of_kind(edits, Split):
        name = f"{module}.{split.tensor}"
        if name not in table and split.heads and split.tensor in forward_arguments(modules[module]):
            argument_splits.append((module, split))
            continue
        shape = _shape(name, module, table)
        specs[name] = spec = _shard_spec(name, _fitted(split, root, table[name].path), shape, ranks)
        layer = root.get_submodule(parent(table[name].path))
        layer = modules.get(parent(name), layer) if table[name].aliases else layer
        is_column = linear.is_linear(layer) and leaf(name) == "weight" and split.dim == linear.output_dim(layer)
        if is_column and (bias := f"{parent(name)}.bias") in table:
            specs.setdefault(bias, ShardSpec(replace(spec.split, tensor="bias", dim=0), spec.partition))
    for name, spec in specs.items():
        if leaf(name) == "bias":
            continue
        for alias in (table[name].name, *table[name].aliases):
            if alias not in specs or (specs[alias].dim, specs[alias].partition) != (spec.dim, spec.partition):
                raise Refusal(f"The plan has {spec.split} for {name}, which is tied to {alias}. Split both alike.")
    for module, sync in of_kind(edits, Sync):
        if sync.is_of_parameter:
            _shape(f"{module}.{sync.what}", module, table)
    return specs, argument_splits


def _fitted(split: Split, root: nn.Module, path: str) -> Split:
    """Read the sizes of a split's named parts from the mixer around the tensor at `path`."""
    while split.part_names and (path := parent(path)):
        if sizes := mixer_sizes(root.get_submodule(path)):
            return fit_split(split, sizes)
    return split


def _shape(name: str, module: str, table: ShardingTable) -> tuple[int, ...]:
    if name not in table:
        inside = [known for known in table if is_inside(known, module)]
        raise Refusal(
            f"The plan names {name}, which is no parameter. The nearest are {nearest(name, inside or table, most=3)}."
        )
    return table[name].shape


def _shard_spec(name: str, split: Split, shape: tuple[int, ...], ranks: int) -> ShardSpec:
    try:
        if split.dim >= len(shape):
            raise Refusal(f"it has no dimension {split.dim}")
        return ShardSpec(split, split.partition(shape[split.dim], ranks))
    except Refusal as cause:
        raise Refusal(f"The plan has {split} for {name}, of shape {list(shape)}: {cause}.") from None


def check_pairing(edits: Edits, modules: Mapping[str, nn.Module], blocks: list[str]) -> None:
    """Refuse a split without its sync, or a sync without a split. What this can't see is left to the probe."""
    splits, syncs = of_kind(edits, Split), of_kind(edits, Sync)
    for kept, _ in of_kind(edits, Whole):
        if name := next((name for name, _ in splits if is_inside(name, kept)), None):
            raise Refusal(f"The plan splits {name}, and also keeps {kept} whole. Drop one of the two.")
    for name, split in splits:
        for needed in _required_syncs(modules[name], split):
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


def _required_syncs(module: nn.Module, split: Split) -> list[Sync]:
    if split.tensor != "weight":
        return []
    if linear.is_linear(module):
        return [COPY_TO_TP if split.dim == linear.output_dim(module) else REDUCE_FROM_TP]
    return [REDUCE_FROM_TP] if isinstance(module, nn.Embedding) and split.dim == 0 else []
