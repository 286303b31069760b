"""Ways in which each part of a model might be split, the likeliest first. None is trusted before a probe."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from itertools import islice, product
from typing import Any

from torch import nn

from plait.models import linear, roles
from plait.models.structure import find_blocks, get_hidden_size, tensors_with_names
from plait.names import leaf, parent, unnumbered
from plait.parallel.tensor.layers import forward_arguments
from plait.plan.edits import COPY_TO_TP, REDUCE_FROM_TP, SYNC_STATISTICS, Edit, Split, TPRegion

Splits = list[tuple[str, Split]]

_MOST_GUESSES = 8


@dataclass(frozen=True)
class _Pair:
    """Layers that open into heads or columns, and the one that closes them again, inside the module `home`."""

    home: str
    closing: str
    guesses: list[Splits]


def infer_tp_regions(model: Any) -> list[list[list[TPRegion]]]:
    """For each kind of part its guesses, and in each guess all parts of that kind."""
    reader = _Reader(model)
    kinds: dict[Hashable, list[list[TPRegion]]] = {}
    for guesses in [*reader.vocabulary(), *(found for block in find_blocks(model) for found in reader.block(block))]:
        modules = {name: model.get_submodule(name) for name in guesses[0].scope}
        kind = tuple(
            (unnumbered(name), type(module), *(parameter.shape for parameter in module.parameters()))
            for name, module in modules.items()
        )
        kinds.setdefault(kind, []).append(guesses)
    return [[list(guess) for guess in zip(*alike, strict=False)] for alike in kinds.values()]


class _Reader:
    def __init__(self, model: Any) -> None:
        self._model, self._roles = model, roles.Roles(model)

    def vocabulary(self) -> Iterator[list[TPRegion]]:
        """The embedding and the head: one part if they are tied."""
        names = tensors_with_names(self._model)
        ends = (self._model.get_input_embeddings(), self._model.get_output_embeddings())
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
        loose: dict[str, nn.Module] = {}
        for name in self._pieces(block):
            pairs, unpaired = self._pairs(name)
            if not pairs:
                loose |= unpaired
                continue
            combined = list(islice(product(*(pair.guesses for pair in pairs)), _MOST_GUESSES))
            splits = [[split for own in guess for split in own] for guess in combined]
            # Syncs around the whole piece cost least, but need all of it to be a sum of the ranks' terms.
            syncs = [[_around([name])] * len(splits)]
            if pairs[1:]:
                syncs.append([_around([pair.home for pair in pairs])] * len(splits))
            elif linear.is_linear(self._model.get_submodule(pairs[0].closing)):
                syncs.append([self._at_layers(own, pairs[0].closing) for own in splits])
            yield [TPRegion((name,), (*own, *sync)) for way in syncs for own, sync in zip(splits, way, strict=True)]
        if pair := self._linear_pair(block, loose):
            yield [
                TPRegion(tuple(name for name, _ in own), (*own, *self._at_layers(own, pair.closing)))
                for own in pair.guesses
            ]

    def _pieces(self, name: str) -> Iterator[str]:
        """The modules that a block calls."""
        for own_name, child in self._model.get_submodule(name).named_children():
            if isinstance(child, nn.ModuleList | nn.ModuleDict):
                yield from self._pieces(f"{name}.{own_name}")
            else:
                yield f"{name}.{own_name}"

    def _pairs(self, name: str) -> tuple[list[_Pair], dict[str, nn.Module]]:
        """The pairs inside a module, and the linear layers that belong to none."""
        module = self._model.get_submodule(name)
        if linear.is_linear(module):
            return [], {name: module}
        pairs: list[_Pair] = []
        loose: dict[str, nn.Module] = {}
        for own_name, _ in module.named_children():
            inner, unpaired = self._pairs(f"{name}.{own_name}")
            pairs += inner
            loose |= unpaired
        if guesses := list(_expert_splits(name, module)):
            pairs.append(_Pair(name, name, guesses))
        pair = self._linear_pair(name, loose)
        return ([*pairs, pair], {}) if pair else (pairs, loose)

    def _linear_pair(self, home: str, layers: dict[str, nn.Module]) -> _Pair | None:
        if (closing := self._roles.row_parallel(layers)) is None:
            return None
        opening = {name: layers[name] for name in self._roles.column_parallel(layers, closing)}
        module, width = self._model.get_submodule(home), linear.in_features(layers[closing])
        has_heads = "att" in f"{type(module).__name__} {leaf(home)}".lower()
        counts = roles.head_counts(module, width) if has_heads else None
        guesses = _head_splits(opening, width, *counts) if counts else _column_splits(opening, width)
        complete = []
        for splits, heads in guesses:
            last = Split("weight", 1 - linear.output_dim(layers[closing]), heads=(heads,) * bool(heads), queries=heads)
            tables = _table_splits(home, module, heads, counts[1]) if counts else []
            complete += [[*splits, (closing, last), *own] for own in ([tables, []] if tables else [[]])]
        return _Pair(home, closing, complete) if complete else None

    def _at_layers(self, splits: Splits, closing: str) -> list[tuple[str, Edit]]:
        layers = [name for name, _ in splits if linear.is_linear(self._model.get_submodule(name))]
        return [(name, REDUCE_FROM_TP if name == closing else COPY_TO_TP) for name in layers]


def _around(names: list[str]) -> list[tuple[str, Edit]]:
    return [(name, sync) for name in names for sync in (COPY_TO_TP, REDUCE_FROM_TP)]


def _by_outputs(name: str, layer: nn.Module, **how: Any) -> tuple[str, Split]:
    return name, Split("weight", linear.output_dim(layer), **how)


def _column_splits(opening: dict[str, nn.Module], width: int) -> Iterator[tuple[Splits, int]]:
    parts = {
        name: linear.out_features(layer) // width
        for name, layer in opening.items()
        if linear.out_features(layer) % width == 0
    }
    for interleaved in (False, True)[: 1 + (max(parts.values()) > 1)] if parts else ():
        hows = {name: {"parts": count, "interleaved": interleaved and count > 1} for name, count in parts.items()}
        yield [_by_outputs(name, opening[name], **how) for name, how in hows.items()], 0


def _head_splits(opening: dict[str, nn.Module], width: int, heads: int, key_heads: int) -> Iterator[tuple[Splits, int]]:
    """Each guess, with the number of units that it deals out."""
    if len(opening) > 1:
        counts = {name: key_heads if roles.is_key_or_value(name) else heads for name in opening}
        fitting = {name: count for name, count in counts.items() if linear.out_features(opening[name]) % count == 0}
        if fitting:
            yield (
                [_by_outputs(name, opening[name], heads=(own,), queries=heads) for name, own in fitting.items()],
                heads,
            )
        return
    for name, layer in opening.items():
        # One product for all: queries, then keys, then values; or each key/value head beside its queries.
        for parts in dict.fromkeys([(heads, key_heads, key_heads), (key_heads,), (heads, 1, 1)]):
            if linear.out_features(layer) % sum(parts) == 0 and (
                len(parts) == 1 or linear.out_features(layer) * heads == sum(parts) * width
            ):
                yield [_by_outputs(name, layer, heads=parts, queries=parts[0])], parts[0]


def _table_splits(home: str, module: nn.Module, heads: int, key_heads: int) -> Splits:
    """Parameters, buffers and arguments with a row for each head, such as sinks and slopes."""
    found = [(home, name, heads) for name in roles.PER_HEAD_ARGUMENTS if name in forward_arguments(module)]
    for holder, inner in module.named_modules(prefix=home):
        own = [*inner.named_parameters(recurse=False), *inner.named_buffers(recurse=False)]
        for name, tensor in own if not linear.is_linear(inner) else ():
            if tensor.ndim and len(tensor) in (heads, key_heads) and len(tensor) > 1:
                found.append((holder, name, len(tensor)))
    return [
        (holder, Split(name, 0, heads=(count,), queries=heads)) for holder, name, count in found if heads % count == 0
    ]


def _expert_splits(name: str, module: nn.Module) -> Iterator[Splits]:
    """Each expert is split as a dense MLP would be, so ranks have equal work however tokens are routed."""
    if (weights := roles.expert_weights(module)) is None:
        return
    opening, closing = weights
    shapes = {own: parameter.shape for own, parameter in module.named_parameters(recurse=False)}
    for outputs, inputs in ((1, 2), (2, 1)):
        width, hidden = shapes[closing][inputs], shapes[closing][outputs]
        if any(shapes[own][inputs] != hidden or shapes[own][outputs] % width for own in opening):
            continue
        parts = {own: shapes[own][outputs] // width for own in opening}
        for interleaved in (False, True)[: 1 + (max(parts.values()) > 1)]:
            splits = [Split(closing, inputs)]
            for own, count in parts.items():
                dims = {own: outputs} | ({f"{own}_bias": 1} if f"{own}_bias" in shapes else {})
                splits += [Split(tensor, dim, count, interleaved and count > 1) for tensor, dim in dims.items()]
            yield [(name, split) for split in splits]


def infer_residual_regions(model: Any) -> Iterator[TPRegion]:
    """Norms of the hidden state, and the tables that are added to it, such as that of positions."""
    width, tokens = get_hidden_size(model), model.get_input_embeddings().weight
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding):
            if module.weight is not tokens and module.embedding_dim == width:
                yield TPRegion((name,), ((name, Split("weight", 0)), (name, REDUCE_FROM_TP)))
        elif "norm" in type(module).__name__.lower() and all(each.shape == (width,) for each in module.parameters()):
            yield TPRegion((name,), ((name, SYNC_STATISTICS),))
