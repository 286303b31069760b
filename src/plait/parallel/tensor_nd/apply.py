"""Carrying out a plan on a grid. Its splits say how heads, inner widths and vocabularies are dealt out over q ranks.

Each split layer's other dimension is the hidden one, which the grid divides too. The products bring their own
collectives, so of the plan's syncs only those of statistics are left to do.
"""

from dataclasses import dataclass
from typing import Any

from torch import nn

from plait.distributed.comm import Group
from plait.kernels.override import intercept
from plait.models import linear
from plait.models.lora_layers import (
    LoraAdapter,
    TrainableTokens,
    get_lora_adapter,
    get_trainable_tokens,
    lora_weight_along,
)
from plait.models.structure import get_tensor
from plait.names import leaf, parent
from plait.parallel.linear import LinearImpl, TransposedImpl, linear_forward
from plait.parallel.output import TPState
from plait.parallel.sharding import by_any_name
from plait.parallel.tensor import layers as shards
from plait.parallel.tensor.layers import ShardSpec, scale_parameters
from plait.parallel.tensor.sharder import Sharder, resolve_splits
from plait.parallel.tensor_nd.layers import DistributedNorm, MeshActivations, MeshEmbedding
from plait.parallel.tensor_nd.matmul import DepthShards, Linear3D, SummaLinear, TensorMesh, chunk_range
from plait.plan.edits import SYNC_STATISTICS, Edits


@dataclass(frozen=True)
class TensorParallelND:
    cutter: Sharder
    grid: TensorMesh
    width: int
    """Of the hidden state."""

    def apply(self, edits: Edits, head: str | None) -> TPState:
        cutter, inner = self.cutter, self.grid.inner_features
        cuts, of_arguments = resolve_splits(edits, cutter.tree, cutter.modules, cutter.table, self.grid.side)
        for name, split in of_arguments:
            shards.cut_argument(cutter.modules[name], split, inner)
        cutter.restate_counts(cuts, inner.rank)
        entries = by_any_name(cutter.table)
        for name, cut in {entries[name].name: cut for name, cut in cuts.items()}.items():
            self._split(cutter.paths(name), cut)
        for name, edit in edits:
            if edit == SYNC_STATISTICS:
                self._share_statistics(cutter.modules[name])
        cutter.sum_gradients(cutter.modules[""].parameters())  # every rank sees other tokens or other features
        vocabulary = shards.vocab_shard(cuts[f"{head}.weight"], inner) if f"{head}.weight" in cuts else None
        return TPState(vocabulary, MeshActivations(self.grid, self.width))

    def _split(self, paths: list[str], cut: ShardSpec) -> None:
        grid = self.grid
        holders: list[Any] = [self.cutter.tree.get_submodule(parent(path)) for path in paths]
        tables = [holder for holder in holders if isinstance(holder, nn.Embedding)]
        layers = [holder for holder in holders if linear.is_linear(holder)]
        if leaf(paths[0]) != "weight" or not (tables or layers):
            self._deal(get_tensor(self.cutter.tree, paths[0]), cut, grid.inner_features)
            return
        # SUMMA has a weight's inputs along the rows. A table's are its ids, and a head that is tied to it must follow.
        opens = not tables and cut.dim == linear.output_dim(layers[0])
        inner, outer = (grid.column, grid.row) if opens and not grid.is_3d else (grid.row, grid.column)
        self._deal(holders[0].weight, cut, inner)
        self._divide(holders[0].weight, 1 - cut.dim, outer, is_sliced=grid.is_3d)
        for table in tables:
            slices = self._slices(dim=1) if grid.is_3d else None
            intercept(table, {nn.functional.embedding: MeshEmbedding(grid, shards.vocab_shard(cut, inner), slices)})
        for layer in layers:
            self._adapt(layer, cut, is_tied=bool(tables))
        for holder in holders:
            if rows := get_trainable_tokens(holder):
                self._split_rows(holder, rows, cut, inner if holder in tables else grid.inner_features)

    def _split_rows(self, layer: Any, rows: TrainableTokens, cut: ShardSpec, axis: Group) -> None:
        """They stay whole, and a rank uses its features of them. `axis` deals out the tokens of its ids or logits."""
        features = chunk_range(range(rows.values.shape[1]), self.grid.side, self.grid.column.rank)
        rows.own, rows.features = shards.vocab_shard(cut, axis).own, slice(features.start, features.stop)
        if linear.is_linear(layer):
            algorithm: Any = linear_forward(layer).algorithm
            rows.between = getattr(algorithm, "other", algorithm).added_up  # a tied head's is transposed

    def _adapt(self, layer: Any, cut: ShardSpec, is_tied: bool) -> None:
        grid, opens = self.grid, cut.dim == linear.output_dim(layer)
        linear_forward(layer).algorithm = self._algorithm(cut, opens, is_tied)
        if opens and cut.partition.is_uneven:
            shards.repeat_key_heads(layer, cut.partition, grid.inner_features.rank)
        if not opens and layer.bias is not None:
            self._divide(layer.bias, 0, grid.column)
        if not opens and cut.partition.has_padding_ranks:
            scale_parameters(layer, {"weight": float(not cut.partition.is_padding_rank(grid.row.rank))})
        if term := get_lora_adapter(layer):
            self._split_low_rank(layer, term, cut, opens)

    def _split_low_rank(self, layer: Any, term: LoraAdapter, cut: ShardSpec, opens: bool) -> None:
        """A has the features of the layer's input, and B those of its output. Only what lies between them travels."""
        grid = self.grid
        (inner, inner_dim), (outer, outer_dim) = (lora_weight_along(layer, dim) for dim in (cut.dim, 1 - cut.dim))
        self.cutter.cut(inner, inner_dim, lambda rank: cut.partition.spans(grid.number(grid.inner_features, rank)))
        self._divide(outer, outer_dim, grid.column)
        weight = float(opens or not cut.partition.is_padding_rank(grid.inner_features.rank))
        algorithm: Any = linear_forward(layer).algorithm
        term.between = lambda narrow: algorithm.added_up(narrow * weight)

    def _algorithm(self, cut: ShardSpec, opens: bool, is_tied: bool) -> LinearImpl:
        grid = self.grid
        if grid.is_3d:
            axes = (grid.column, grid.row) if opens else (grid.row, grid.column)
            return Linear3D(*axes, self._slices(dim=0 if opens else 1))
        if opens and not is_tied:
            return SummaLinear(grid, self._widths)
        summa = SummaLinear(grid, [sum(map(len, cut.partition.spans(rank))) for rank in range(grid.side)])
        return TransposedImpl(summa) if opens else summa

    def _share_statistics(self, norm: nn.Module) -> None:
        for parameter in list(norm.parameters()):
            self._divide(parameter, parameter.ndim - 1, self.grid.column)
        intercept(norm, DistributedNorm(self.grid.column, self._widths).functions)

    def _deal(self, tensor: Any, cut: ShardSpec, axis: Group) -> None:
        self.cutter.cut(tensor, cut.dim, lambda rank: cut.partition.spans(self.grid.number(axis, rank)))

    def _divide(self, tensor: Any, dim: int, axis: Group, is_sliced: bool = False) -> None:
        def spans(rank: int) -> list[range]:
            own = chunk_range(range(tensor.shape[dim]), grid.side, grid.number(axis, rank))
            return [chunk_range(own, grid.side, grid.number(grid.depth, rank)) if is_sliced else own]

        grid = self.grid
        self.cutter.cut(tensor, dim, spans)

    @property
    def _widths(self) -> list[int]:
        return [len(chunk_range(range(self.width), self.grid.side, number)) for number in range(self.grid.side)]

    def _slices(self, dim: int) -> DepthShards:
        own, side = range(self._widths[self.grid.column.rank]), self.grid.side
        return DepthShards(self.grid.depth, dim, [len(chunk_range(own, side, number)) for number in range(side)])
