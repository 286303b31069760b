"""How tensor ranks divide a model's weights, and the values that flow through them."""

import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from torch import nn

from plait.config.layout import Layout, tensor_mesh_shape
from plait.models import linear, roles
from plait.models.roles import Roles, expert_weights
from plait.names import leaf
from plait.parallel.pipeline.partition import experts_per_token
from plait.parallel.tensor.infer import infer_tp_regions
from plait.plan.edits import Edits, Split
from plait.plan.plan import of_kind

TensorSplits = Mapping[str, Split]
"""By the name of the tensor."""


def splits_in(edits: Edits) -> TensorSplits:
    return {f"{module}.{split.tensor}": split for module, split in of_kind(edits, Split)}


def guessed_splits(model: Any) -> TensorSplits:
    """Those that the probe will try first."""
    kinds = [] if isinstance(model, nn.Sequential) else infer_tp_regions(model)
    return splits_in([edit for guesses in kinds for part in guesses[0] for edit in part.edits])


@dataclass(frozen=True)
class TPShape:
    inner: int = 1
    """The ranks over which heads, inner widths and the vocabulary are dealt out."""
    outer: int = 1
    """Those that divide the hidden features, as only a grid does."""
    depth: int = 1
    is_cube: bool = False
    stretches: int = 1
    """Those that divide the tokens outside the split parts."""

    @classmethod
    def of(cls, layout: Layout) -> "TPShape":
        if shape := tensor_mesh_shape(layout):
            return cls(shape[1], shape[2], shape[0], layout.tensor_mode == "3d")
        return cls(layout.tensor, stretches=layout.tensor if layout.sequence_parallel else 1)

    @property
    def is_grid(self) -> bool:
        return self.outer > 1

    def dealt(self, split: Split | None, size: int) -> int:
        """What the fullest rank gets of a dimension."""
        return size if split is None or self.inner == 1 else _fullest(split, size, self.inner)

    def held(self, split: Split | None, shape: tuple[int, ...], numel: int) -> float:
        """What the fullest rank stores of a tensor."""
        if split is None or not numel or split.dim >= len(shape):
            return numel / self.outer
        others = self.outer * (self.depth if self.is_cube else 1) if len(shape) > 1 else 1
        return numel * self.dealt(split, shape[split.dim]) / shape[split.dim] / others


@cache
def _fullest(split: Split, size: int, ranks: int) -> int:
    deal = split.partition(size, ranks)
    return max(sum(map(len, deal.spans(rank))) for rank in range(ranks))


class Counts(NamedTuple):
    trained: float = 0
    frozen: float = 0
    copied: float = 0
    """Of the trained parameters, those that several tensor ranks hold, and exchange once a step."""
    kept: float = 0
    """Bytes for backward, for each token."""
    scores: float = 0
    """The same, for each token and each token of its row."""
    passing: float = 0
    """Bytes of the linear layers' inputs and outputs, for each token."""
    multiplied: float = 0
    """The weights that a token is multiplied by."""
    differentiated: float = 0
    """Those of them that get a gradient."""
    attending: float = 0
    """Multiplications in attention, for each token and each token of its row."""
    stacked: float = 0
    """Numbers of gradients that backward makes for each expert, and then copies into one stack."""
    sent: float = 0
    """Numbers to other tensor ranks in a forward pass, for each token."""
    weights_sent: float = 0
    messages: float = 0
    calls: float = 0
    largest: float = 0
    """Of one trained tensor. This and the next don't add up."""
    widest: float = 0
    """Of the values that a layer makes of a token."""


def sum_counts(counts: Iterable[Counts]) -> Counts:
    *sums, largest, widest = zip(Counts(), *counts, strict=True)
    return Counts._make([*map(sum, sums), max(largest), max(widest)])


@dataclass(frozen=True)
class RunMode:
    """What besides its shapes decides the values that a block keeps."""

    itemsize: int
    is_cpu: bool
    is_compiled: bool
    has_dropout: bool
    is_eager: bool | None
    """Whether attention writes out its scores, if a probe has said."""


class _LinearCounts(NamedTuple):
    inputs: float
    outputs: float
    """Both as one rank sees them."""
    counts: Counts


@dataclass(frozen=True)
class ModuleCounter:
    model: Any
    width: int
    division: TPShape
    splits: TensorSplits
    low_ranks: Mapping[str, int]
    running: RunMode

    def weights(self, named: Iterable[tuple[str, nn.Parameter]]) -> Counts:
        return sum_counts(self._weight(name, parameter) for name, parameter in named)

    def block(self, name: str) -> Counts:
        modules = dict(self.model.get_submodule(name).named_modules(prefix=name))
        counts = [self.weights(modules[name].named_parameters(name)), Counts(calls=len(modules))]
        for own, module in modules.items():
            counts += [self._experts(own, module), *self._children(own, module)]
        return sum_counts([*counts, *self._group(name, modules[name], {name: modules[name]})])  # it may be one layer

    def head(self, name: str, module: nn.Module) -> Counts:
        return self._layer(name, module).counts if linear.is_linear(module) else Counts()

    def _weight(self, name: str, parameter: nn.Parameter) -> Counts:
        division, split = self.division, self.splits.get(name)
        held = division.held(split, parameter.shape, parameter.numel())
        if not parameter.requires_grad:
            return Counts(frozen=held)
        layers = 0 if division.is_cube else division.depth - 1
        return Counts(trained=held, copied=held * (layers if split else division.inner > 1), largest=held)

    def _children(self, name: str, module: nn.Module) -> Iterator[Counts]:
        children = {f"{name}.{own}": child for own, child in module.named_children()}
        yield from self._group(name, module, children)
        for own, child in children.items():
            if isinstance(child, nn.Dropout) and child.p and self.running.has_dropout and "att" not in leaf(own):
                yield Counts(kept=self._stream)

    def _group(self, name: str, module: nn.Module, children: dict[str, Any]) -> Iterator[Counts]:
        """The linear layers that one module calls, and the norms among them."""
        stock = {own: child for own, child in children.items() if linear.is_linear(child)}
        layers = {own: self._layer(own, child) for own, child in stock.items()}
        closing = Roles(self.model).row_parallel(stock) if len(stock) > 1 else None
        opening = [layer for own, layer in layers.items() if own != closing]
        is_attention = closing is not None and "att" in f"{type(module).__name__} {leaf(name)}".lower()
        values = sum({layer.inputs for layer in opening})
        if closing is not None:
            opened, inner = sum(layer.outputs for layer in opening), layers[closing].inputs
            if is_attention:
                yield self._attention(
                    module, linear.in_features(stock[closing]), inner, opened, is_fused=not opening[1:]
                )
            else:
                values += self._between(module, opened, inner)
        yield sum_counts([Counts(kept=values * self.running.itemsize), *(layer.counts for layer in layers.values())])
        for own, child in children.items():
            if "norm" in type(child).__name__.lower() and own != name:
                alike = [layer.outputs for other, layer in layers.items() if leaf(other)[0] == leaf(own)[0]]
                yield self._norm(child, alike[0] if is_attention and alike else self._stream)

    def _layer(self, name: str, layer: nn.Module) -> _LinearCounts:
        division, split = self.division, self.splits.get(f"{name}.weight")
        inputs, outputs = linear.in_features(layer) / division.outer, linear.out_features(layer) / division.outer
        opens = split is not None and split.dim == linear.output_dim(layer)
        if opens:
            outputs = division.dealt(split, linear.out_features(layer))
        elif split is not None:
            inputs = division.dealt(split, linear.in_features(layer))
        adapter = self.low_ranks.get(name, 0) * (inputs + outputs)
        weights, others = inputs * outputs * division.outer, division.inner - 1
        counts = Counts(
            trained=adapter,
            passing=(inputs + outputs) * self.running.itemsize,
            multiplied=weights + adapter,
            differentiated=weights * layer.get_parameter("weight").requires_grad + adapter,
            calls=4 * bool(adapter),
            widest=outputs,
        )
        if division.is_grid:
            stored = inputs * outputs / (division.depth if division.is_cube else 1)
            sent = others * (inputs + outputs * division.is_cube)
            counts = counts._replace(sent=sent, weights_sent=others * stored, messages=2 * division.inner)
        elif split is not None and not opens:
            counts = sum_counts([counts, self._sum(outputs)])
        return _LinearCounts(inputs, outputs, counts)

    def _sum(self, width: float) -> Counts:
        """Round a ring, once to add up and once to hand out."""
        ranks = self.division.inner
        return Counts(sent=2 * width * (ranks - 1) / ranks, messages=2 * (ranks - 1))

    def _between(self, module: nn.Module, opened: float, inner: float) -> float:
        """From the opening layers' outputs to the closing one's input, which a gate's activation comes before."""
        if opened >= 2 * inner:
            return opened + inner * (1 if self.running.is_compiled else 2)
        return inner + (0 if any(isinstance(child, nn.ReLU) for child in module.children()) else opened)

    def _attention(self, module: nn.Module, width: int, inner: float, opened: float, is_fused: bool) -> Counts:
        running, settings = self.running, vars(module)
        size, wide = running.itemsize, max(4, running.itemsize)
        heads = (roles.head_counts(module, width) or (1, 1))[0] * inner / width
        rates = [value for key, value in settings.items() if re.fullmatch(r"(att\w*_)?dropout", key)]
        rates += [child.p for own, child in module.named_children() if isinstance(child, nn.Dropout) and "att" in own]
        drops = running.has_dropout and any(isinstance(rate, float) and rate for rate in rates)
        is_capped = any(value is not None for key, value in settings.items() if "softcap" in key)
        has_interface = hasattr(sys.modules.get(type(module).__module__), "eager_attention_forward")
        is_eager = is_capped or hasattr(module, "sinks")
        is_eager = is_eager or (not has_interface if running.is_eager is None else running.is_eager)
        if not (is_eager or (drops and running.is_cpu)):
            # Queries and keys are rotated into tensors of their own, and the values keep all of a fused product alive.
            rotated = (opened + inner) / 2 if is_fused else 0
            return Counts(kept=(opened + rotated + inner) * size, attending=inner)
        seen = 1 if is_eager else 0.5
        score = wide + size * (size < wide) + size * is_capped + (size + 1) * drops
        return Counts(kept=4 * inner * size, scores=seen * heads * score, attending=2 * seen * inner)

    def _norm(self, norm: nn.Module, width: float) -> Counts:
        """One that is spelled out keeps its input in fp32, and for its weight's gradient the normalised values."""
        size, is_native = self.running.itemsize, isinstance(norm, nn.LayerNorm) and not self.division.is_grid
        trains = any(parameter.requires_grad for parameter in norm.parameters())
        each = size if is_native or self.running.is_compiled else max(4, size) + size * trains
        return Counts(kept=width * each, messages=2 * self.division.is_grid)

    def _experts(self, name: str, module: Any) -> Counts:
        if (found := expert_weights(module)) is None:
            return Counts()
        stacks = {own: module.get_parameter(own) for own in (*found[0], found[1])}
        experts, used = len(stacks[found[1]]), experts_per_token(self.model)
        held = {own: self._weight(f"{name}.{own}", stack) for own, stack in stacks.items()}
        widths = {own: (each.trained + each.frozen) / experts / self.width for own, each in held.items()}
        inner = widths.pop(found[1])
        opened, trained = sum(widths.values()), sum(each.trained for each in held.values())
        values = 3 * self.width + self._between(module, opened, inner)
        counts = Counts(
            kept=used * values * self.running.itemsize,
            multiplied=used * (opened + inner) * self.width,
            differentiated=used * trained / experts,
            stacked=trained,
            calls=4 * experts,
        )
        return sum_counts([counts, self._sum(self.width)]) if f"{name}.{found[1]}" in self.splits else counts

    @property
    def _stream(self) -> float:
        return self.width / self.division.outer / self.division.stretches
