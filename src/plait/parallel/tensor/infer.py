"""Inferring a model's TP regions from its structure: candidate splits and syncs for each, the likeliest first.

None is trusted until the probe has tried it on the tiny model.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, product
from typing import Any

from torch import nn

from plait.models import linear, roles
from plait.models.mixer_sizes import mixer_sizes
from plait.models.structure import find_blocks, get_hidden_size, tensors_with_names
from plait.names import block_glob, leaf, parent
from plait.parallel.tensor.layers import forward_arguments
from plait.parallel.tensor.mixers import mixer_edits
from plait.plan.edits import COPY_TO_TP, REDUCE_FROM_TP, SYNC_STATISTICS, Edit, Edits, Split, TPRegion

Splits = list[tuple[str, Split]]

_MAX_CANDIDATES = 8


@dataclass(frozen=True)
class _ColumnRowPair:
    """Column-parallel layers and the row-parallel one that follows them, inside the module `owner`."""

    owner: str
    row: str
    candidates: Sequence[Edits]
    is_mlp: bool = False
    is_mixer: bool = False
    """Then the syncs can only lie around `owner`, whose scan needs whole sequences."""


def infer_tp_regions(model: Any) -> list[list[list[TPRegion]]]:
    """Return the candidates for each kind of region, such as attention. A candidate covers all regions of its kind."""
    finder = _RegionFinder(model)
    kinds: dict[Hashable, list[list[TPRegion]]] = {}
    for candidates in [*finder.vocabulary(), *(found for block in find_blocks(model) for found in finder.block(block))]:
        modules = {name: model.get_submodule(name) for name in candidates[0].scope}
        kind = tuple(
            (block_glob(name), type(module), *(parameter.shape for parameter in module.parameters()))
            for name, module in modules.items()
        )
        kinds.setdefault(kind, []).append(candidates)
    return [[list(candidate) for candidate in zip(*alike, strict=False)] for alike in kinds.values()]


class _RegionFinder:
    def __init__(self, model: Any) -> None:
        self._model, self._roles = model, roles.Roles(model)

    def vocabulary(self) -> Iterator[list[TPRegion]]:
        """Yield the vocab-parallel embedding and head, one region if they are tied, and any per-layer embeddings."""
        names = tensors_with_names(self._model)
        ends = [self._model.get_input_embeddings(), self._model.get_output_embeddings()]
        ends += roles.per_layer_embeddings(self._model)
        for weight in dict.fromkeys(end.weight for end in ends if hasattr(end, "weight")):
            holders = {parent(name): self._model.get_submodule(parent(name)) for name in names.get(weight, ())}
            edits: list[tuple[str, Edit]] = []
            for name, module in holders.items():
                edits += [
                    (name, Split("weight", 0)),
                    (name, COPY_TO_TP if linear.is_linear(module) else REDUCE_FROM_TP),
                ]
            if edits:
                yield [TPRegion(tuple(holders), tuple(edits))]

    def block(self, block: str) -> Iterator[list[TPRegion]]:
        """Yield the candidates for each region in a block."""
        unmatched: dict[str, nn.Module] = {}
        for name in self._called_modules(block):
            pairs, unpaired = self._pairs(name)
            if not pairs:
                unmatched |= unpaired
                continue
            combined = list(islice(product(*(pair.candidates for pair in pairs)), _MAX_CANDIDATES))
            splits = [[split for own in candidate for split in own] for candidate in combined]
            # Syncs around the whole module cost least, but need all of it to be a sum of the ranks' terms.
            syncs = [[_syncs_around([name])] * len(splits)]
            if pairs[1:] or (pairs[0].is_mixer and pairs[0].owner != name):
                syncs.append([_syncs_around([pair.owner for pair in pairs])] * len(splits))
            elif not pairs[0].is_mixer and linear.is_linear(self._model.get_submodule(pairs[0].row)):
                syncs.append([self._syncs_at_layers(own, pairs[0].row) for own in splits])
            if not pairs[1:] and pairs[0].is_mlp:  # its activation may go by the mean of all features, as a top-k does
                syncs.append([[*_syncs_around([name]), (pairs[0].owner, SYNC_STATISTICS)]] * len(splits))
            yield [TPRegion((name,), (*own, *sync)) for way in syncs for own, sync in zip(splits, way, strict=True)]
        if pair := self._linear_pair(block, unmatched):
            yield [
                TPRegion(tuple(name for name, _ in own), (*own, *self._syncs_at_layers(own, pair.row)))
                for own in pair.candidates
            ]

    def _called_modules(self, name: str) -> Iterator[str]:
        """Yield the modules that a block calls, looking through its containers."""
        for own_name, child in self._model.get_submodule(name).named_children():
            if isinstance(child, nn.ModuleList | nn.ModuleDict):
                yield from self._called_modules(f"{name}.{own_name}")
            else:
                yield f"{name}.{own_name}"

    def _pairs(self, name: str) -> tuple[list[_ColumnRowPair], dict[str, nn.Module]]:
        """Return the pairs inside a module, and the linear layers that belong to none."""
        module = self._model.get_submodule(name)
        if linear.is_linear(module):
            return [], {name: module}
        if sizes := mixer_sizes(module):
            edits = list(mixer_edits(name, module, sizes))
            return [_ColumnRowPair(name, f"{name}.{sizes.output}", [edits], is_mixer=True)], {}
        pairs: list[_ColumnRowPair] = []
        unmatched: dict[str, nn.Module] = {}
        for own_name, _ in module.named_children():
            inner, unpaired = self._pairs(f"{name}.{own_name}")
            pairs += inner
            unmatched |= unpaired
        if candidates := list(_expert_splits(name, module)):
            pairs.append(_ColumnRowPair(name, name, candidates))
        pair = self._linear_pair(name, unmatched)
        return ([*pairs, pair], {}) if pair else (pairs, unmatched)

    def _linear_pair(self, owner: str, layers: dict[str, nn.Module]) -> _ColumnRowPair | None:
        if (row := self._roles.row_parallel(layers)) is None:
            return None
        columns = {name: layers[name] for name in self._roles.column_parallel(layers, row)}
        module, width = self._model.get_submodule(owner), linear.in_features(layers[row])
        has_heads = "att" in f"{type(module).__name__} {leaf(owner)}".lower()
        counts = roles.head_counts(module, width) if has_heads else None
        candidates = _head_splits(columns, width, *counts) if counts else _mlp_splits(columns, width)
        complete: list[Edits] = []
        for splits, heads in candidates:
            last = Split("weight", 1 - linear.output_dim(layers[row]), heads=(heads,) if heads else (), queries=heads)
            tables = _per_head_splits(owner, module, heads, counts[1]) if counts else []
            if counts and (norms := _norms_across_heads(owner, module, splits, columns)):
                complete.append([*splits, (row, last), *norms])
            complete += [[*splits, (row, last), *own] for own in ([tables, []] if tables else [[]])]
        return _ColumnRowPair(owner, row, complete, is_mlp=not counts) if complete else None

    def _syncs_at_layers(self, splits: Edits, row: str) -> list[tuple[str, Edit]]:
        layers = [name for name, _ in splits if linear.is_linear(self._model.get_submodule(name))]
        return [(name, REDUCE_FROM_TP if name == row else COPY_TO_TP) for name in layers]


def _syncs_around(names: list[str]) -> list[tuple[str, Edit]]:
    return [(name, sync) for name in names for sync in (COPY_TO_TP, REDUCE_FROM_TP)]


def _column_parallel(name: str, layer: nn.Module, **how: Any) -> tuple[str, Split]:
    return name, Split("weight", linear.output_dim(layer), **how)


def _orders(parts: dict[str, int]) -> list[bool]:
    """Return the values of `interleaved` to try. It matters only if a weight has several parts, as gate and up."""
    return [False, True] if max(parts.values()) > 1 else [False]


def _mlp_splits(columns: dict[str, nn.Module], width: int) -> Iterator[tuple[Splits, int]]:
    parts = {
        name: linear.out_features(layer) // width
        for name, layer in columns.items()
        if linear.out_features(layer) % width == 0
    }
    if not parts:
        return
    for interleaved in _orders(parts):
        hows = {name: {"parts": count, "interleaved": interleaved and count > 1} for name, count in parts.items()}
        yield [_column_parallel(name, columns[name], **how) for name, how in hows.items()], 0


def _head_splits(columns: dict[str, nn.Module], width: int, heads: int, kv_heads: int) -> Iterator[tuple[Splits, int]]:
    """Yield each candidate for attention's projections, with the number of heads or groups that it shards."""
    if len(columns) > 1 or all(map(roles.is_query, columns)):  # keys and values may come from an earlier layer
        counts = {name: kv_heads if roles.is_key_or_value(name) else heads for name in columns}
        fitting = {name: count for name, count in counts.items() if linear.out_features(columns[name]) % count == 0}
        if fitting:
            yield (
                [_column_parallel(name, columns[name], heads=(own,), queries=heads) for name, own in fitting.items()],
                heads,
            )
        return
    for name, layer in columns.items():
        # One fused projection: queries, then keys, then values; or each key/value head beside its queries.
        for parts in dict.fromkeys([(heads, kv_heads, kv_heads), (kv_heads,), (heads, 1, 1)]):
            if linear.out_features(layer) % sum(parts) == 0 and (
                len(parts) == 1 or linear.out_features(layer) * heads == sum(parts) * width
            ):
                yield [_column_parallel(name, layer, heads=parts, queries=parts[0])], parts[0]


def _per_head_splits(owner: str, module: nn.Module, heads: int, kv_heads: int) -> Splits:
    """Shard the parameters, buffers and arguments with an entry per head, such as sinks and ALiBi's slopes."""
    found = [(owner, name, heads) for name in roles.PER_HEAD_ARGUMENTS if name in forward_arguments(module)]
    for holder, inner in module.named_modules(prefix=owner):
        if linear.is_linear(inner):
            continue
        for name, tensor in [*inner.named_parameters(recurse=False), *inner.named_buffers(recurse=False)]:
            if tensor.ndim and len(tensor) in (heads, kv_heads) and len(tensor) > 1:
                found.append((holder, name, len(tensor)))
    return [
        (holder, Split(name, 0, heads=(count,), queries=heads)) for holder, name, count in found if heads % count == 0
    ]


def _norms_across_heads(owner: str, module: nn.Module, splits: Splits, columns: dict[str, nn.Module]) -> Edits:
    """Shard the norms of the queries and the keys, if the former spans all heads and not each in turn."""
    by_initial = {leaf(name)[0]: (split, linear.out_features(columns[name])) for name, split in splits}
    edits: list[tuple[str, Edit]] = []
    for name, norm in module.named_children():
        if "norm" in type(norm).__name__.lower() and name[0] in by_initial:
            split, features = by_initial[name[0]]
            if [parameter.shape for parameter in norm.parameters()] != [(features,)] or split.queries == 1:
                return []
            edits += [(f"{owner}.{name}", edit) for edit in (replace(split, dim=0), SYNC_STATISTICS)]
    return edits


def _expert_splits(name: str, module: nn.Module) -> Iterator[Splits]:
    """Each expert is split as a dense MLP would be, so ranks have equal work however tokens are routed."""
    if (weights := roles.expert_weights(module)) is None:
        return
    columns, row = weights
    shapes = {own: parameter.shape for own, parameter in module.named_parameters(recurse=False)}
    for outputs, inputs in ((1, 2), (2, 1)):
        width, hidden = shapes[row][inputs], shapes[row][outputs]
        if any(shapes[own][inputs] != hidden or shapes[own][outputs] % width for own in columns):
            continue
        parts = {own: shapes[own][outputs] // width for own in columns}
        for interleaved in _orders(parts):
            splits = [Split(row, inputs)]
            for own, count in parts.items():
                dims = {own: outputs} | ({f"{own}_bias": 1} if f"{own}_bias" in shapes else {})
                splits += [Split(tensor, dim, count, interleaved and count > 1) for tensor, dim in dims.items()]
            yield [(name, split) for split in splits]


def infer_residual_regions(model: Any) -> Iterator[TPRegion]:
    """Yield what only 2D and 3D modes must shard: the residual stream's norms, and embeddings such as positions."""
    width, tokens = get_hidden_size(model), model.get_input_embeddings().weight
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding):
            if module.weight is not tokens and module.embedding_dim == width:
                yield TPRegion((name,), ((name, Split("weight", 0)), (name, REDUCE_FROM_TP)))
        elif "norm" in type(module).__name__.lower() and all(each.shape == (width,) for each in module.parameters()):
            yield TPRegion((name,), ((name, SYNC_STATISTICS),))
