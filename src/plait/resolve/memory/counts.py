"""Counting the weights, activations, multiplications and traffic of a module on the tensor rank that has the most."""

import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from torch import nn

from plait.config.layout import Layout, tensor_mesh_shape
from plait.kernels.fused_attention import MAX_FLASH_HEAD_DIM
from plait.models import linear, roles
from plait.models.mixer_sizes import MixerSizes, is_depthwise, mixer_sizes
from plait.models.roles import Roles, expert_weights
from plait.names import leaf
from plait.parallel.pipeline.partition import experts_per_token
from plait.parallel.tensor.infer import infer_tp_regions
from plait.plan.edits import Edits, Split
from plait.plan.plan import of_kind
from plait.resolve.memory.mixers import MixerCounter

TensorSplits = Mapping[str, Split]
"""The keys are the names of tensors."""


def splits_in(edits: Edits) -> TensorSplits:
    return {f"{module}.{split.tensor}": split for module, split in of_kind(edits, Split)}


def guessed_splits(model: Any) -> TensorSplits:
    """Return the splits that the probe will try first."""
    kinds = [] if isinstance(model, nn.Sequential) else infer_tp_regions(model)
    return splits_in([edit for guesses in kinds for region in guesses[0] for edit in region.edits])


@dataclass(frozen=True)
class TPShape:
    """The degrees of tensor parallelism."""

    inner: int = 1
    """The ranks over which heads, inner widths and the vocabulary are sharded."""
    outer: int = 1
    """The ranks that shard the hidden features, as only 2D and 3D tensor parallel do."""
    depth: int = 1
    is_3d: bool = False
    sequence: int = 1
    """The ranks over which sequence parallel shards the tokens."""

    @classmethod
    def of(cls, layout: Layout) -> "TPShape":
        if shape := tensor_mesh_shape(layout):
            return cls(shape[1], shape[2], shape[0], layout.tensor_mode == "3d")
        return cls(layout.tensor, sequence=layout.tensor if layout.sequence_parallel else 1)

    @property
    def is_nd(self) -> bool:
        return self.outer > 1

    def shard_size(self, split: Split | None, size: int) -> int:
        """Return the size of the largest shard of a dimension."""
        return size if split is None or self.inner == 1 else _largest_shard(split, size, self.inner)

    def shard_numel(self, split: Split | None, shape: tuple[int, ...], numel: int) -> float:
        """Return the size of the largest shard of a tensor."""
        if split is None or not numel or split.dim >= len(shape):
            return numel / self.outer
        others = self.outer * (self.depth if self.is_3d else 1) if len(shape) > 1 else 1
        return numel * self.shard_size(split, shape[split.dim]) / shape[split.dim] / others


@cache
def _largest_shard(split: Split, size: int, ranks: int) -> int:
    partition = split.partition(size, ranks)
    return max(sum(map(len, partition.spans(rank))) for rank in range(ranks))


class Counts(NamedTuple):
    """The sizes of one or more modules on one rank. `trained` and `frozen` count parameters."""

    trained: float = 0
    frozen: float = 0
    replicated: float = 0
    """The trained parameters that several tensor ranks hold, and exchange once a step."""
    saved_bytes: float = 0
    """The bytes that are saved for backward, per token."""
    mlp_bytes: float = 0
    """The part of those that lies inside MLPs, which backward has freed when it reaches attention or a mixer."""
    score_bytes: float = 0
    """The bytes of attention scores that are saved for backward, per pair of tokens in a row."""
    blockwise_score_bytes: float = 0
    """The same for scores that blockwise attention writes out, but doesn't save."""
    linear_io_bytes: float = 0
    """The bytes of the linear layers' inputs and outputs, per token."""
    matmul_weights: float = 0
    """The weights that a token is multiplied by."""
    wgrad_weights: float = 0
    """The multiplied weights that get a gradient."""
    attention_macs: float = 0
    """The multiplications in attention, per pair of tokens in a row."""
    expert_grads: float = 0
    """The gradient values that backward makes expert by expert, and then copies into one stack."""
    sent: float = 0
    """The values that go to other tensor ranks in a forward pass, per token."""
    weights_sent: float = 0
    messages: float = 0
    calls: float = 0
    largest: float = 0
    """The size of the largest trained tensor. This field and those after it combine by maximum."""
    max_width: float = 0
    """The output width of the widest layer."""
    blockwise_heads: float = 0
    """The heads of an attention that no fused kernel takes."""
    scan_bytes: float = 0
    """The temporary bytes of a recurrent layer's backward, per token."""


def sum_counts(counts: Iterable[Counts]) -> Counts:
    fields = [*zip(Counts(), *counts, strict=True)]
    return Counts._make([*map(sum, fields[:-4]), *map(max, fields[-4:])])


@dataclass(frozen=True)
class RunMode:
    """What besides its shapes decides the activations that a block saves."""

    itemsize: int
    is_cpu: bool
    is_compiled: bool
    has_dropout: bool
    is_eager: bool | None
    """Whether attention writes out its scores, if a probe has said."""


class _LinearCounts(NamedTuple):
    inputs: float
    outputs: float
    """Both widths are those of one rank's shard."""
    counts: Counts


@dataclass(frozen=True)
class ModuleCounter:
    model: Any
    width: int
    tp: TPShape
    splits: TensorSplits
    lora_ranks: Mapping[str, int]
    mode: RunMode
    streams: int = 1
    """The number of residual streams."""

    def weights(self, named: Iterable[tuple[str, nn.Parameter]]) -> Counts:
        return sum_counts(self._weight(name, parameter) for name, parameter in named)

    def block(self, name: str) -> Counts:
        modules = dict(self.model.get_submodule(name).named_modules(prefix=name))
        counts = [self.weights(modules[name].named_parameters(name)), Counts(calls=len(modules))]
        if self.streams > 1:  # They are mixed before the block and after it, by weights that depend on the token.
            counts.append(Counts(saved_bytes=3 * (self.streams + 1) * self._hidden_per_rank * self.mode.itemsize))
        for own, module in modules.items():
            if sizes := mixer_sizes(module):
                counts += self._mixer(own, module, sizes)
            else:
                counts += [self._experts(own, module), *self._children(own, module)]
        return sum_counts([*counts, *self._group(name, modules[name], {name: modules[name]})])  # it may be one layer

    def head(self, name: str, module: nn.Module) -> Counts:
        return self._layer(name, module).counts if linear.is_linear(module) else Counts()

    def _weight(self, name: str, parameter: nn.Parameter) -> Counts:
        tp, split = self.tp, self.splits.get(name)
        held = tp.shard_numel(split, parameter.shape, parameter.numel())
        if not parameter.requires_grad:
            return Counts(frozen=held)
        layers = 0 if tp.is_3d else tp.depth - 1
        return Counts(trained=held, replicated=held * (layers if split else tp.inner > 1), largest=held)

    def _children(self, name: str, module: nn.Module) -> Iterator[Counts]:
        children = {f"{name}.{own}": child for own, child in module.named_children()}
        yield from self._group(name, module, children)
        for own, child in children.items():
            if isinstance(child, nn.Dropout) and child.p and self.mode.has_dropout and "att" not in leaf(own):
                yield Counts(saved_bytes=self._hidden_per_rank)

    def _mixer(self, name: str, mixer: nn.Module, sizes: MixerSizes) -> list[Counts]:
        children, size = dict(mixer.named_children()), self.mode.itemsize
        layers = {own: self._layer(f"{name}.{own}", each) for own, each in children.items() if linear.is_linear(each)}
        channels = sum(
            self.tp.shard_size(self.splits.get(f"{name}.{own}.weight"), each.out_channels)
            for own, each in children.items()
            if is_depthwise(each)
        )
        inner = self.tp.shard_size(self.splits.get(f"{name}.{sizes.output}.weight"), sizes.inner)
        projected = self.tp.outer * sum(layer.outputs for own, layer in layers.items() if own != sizes.output)
        device = "cpu" if self.mode.is_cpu else "cuda"
        saved, temporary = MixerCounter(mixer, sizes, device, size, projected, channels, inner).count()
        own = Counts(saved_bytes=saved + size * self.width / self.tp.outer, scan_bytes=temporary)
        return [own, *(layer.counts for layer in layers.values())]

    def _group(self, name: str, module: nn.Module, children: dict[str, Any]) -> Iterator[Counts]:
        """Count the linear layers that one module calls, and the norms among them."""
        linears = {own: child for own, child in children.items() if linear.is_linear(child)}
        layers = {own: self._layer(own, child) for own, child in linears.items()}
        row_parallel = Roles(self.model).row_parallel(linears) if len(linears) > 1 else None
        column_parallel = [layer for own, layer in layers.items() if own != row_parallel]
        is_attention = row_parallel is not None and "att" in f"{type(module).__name__} {leaf(name)}".lower()
        values = sum({layer.inputs for layer in column_parallel})
        if row_parallel is not None:
            column_outputs, inner = sum(layer.outputs for layer in column_parallel), layers[row_parallel].inputs
            if is_attention:
                yield self._attention(
                    module,
                    linear.in_features(linears[row_parallel]),
                    inner,
                    column_outputs,
                    is_fused=not column_parallel[1:],
                )
            else:
                inside = self._intermediate_values(module, column_outputs, inner) * self.mode.itemsize
                yield Counts(saved_bytes=inside, mlp_bytes=inside)
        yield sum_counts(
            [Counts(saved_bytes=values * self.mode.itemsize), *(layer.counts for layer in layers.values())]
        )
        for own, child in children.items():
            if "norm" in type(child).__name__.lower() and own != name:
                alike = [layer.outputs for other, layer in layers.items() if leaf(other)[0] == leaf(own)[0]]
                yield self._norm(child, alike[0] if is_attention and alike else self._hidden_per_rank)

    def _layer(self, name: str, layer: nn.Module) -> _LinearCounts:
        tp, split = self.tp, self.splits.get(f"{name}.weight")
        inputs, outputs = linear.in_features(layer) / tp.outer, linear.out_features(layer) / tp.outer
        is_column_parallel = split is not None and split.dim == linear.output_dim(layer)
        if is_column_parallel:
            outputs = tp.shard_size(split, linear.out_features(layer))
        elif split is not None:
            inputs = tp.shard_size(split, linear.in_features(layer))
        adapter = self.lora_ranks.get(name, 0) * (inputs + outputs)
        weights, others = inputs * outputs * tp.outer, tp.inner - 1
        counts = Counts(
            trained=adapter,
            linear_io_bytes=(inputs + outputs) * self.mode.itemsize,
            matmul_weights=weights + adapter,
            wgrad_weights=weights * layer.get_parameter("weight").requires_grad + adapter,
            calls=4 * bool(adapter),
            max_width=outputs,
        )
        if tp.is_nd:
            stored = inputs * outputs / (tp.depth if tp.is_3d else 1)
            sent = others * (inputs + outputs * tp.is_3d)
            counts = counts._replace(sent=sent, weights_sent=others * stored, messages=2 * tp.inner)
        elif split is not None and not is_column_parallel:
            counts = sum_counts([counts, self._all_reduce(outputs)])
        return _LinearCounts(inputs, outputs, counts)

    def _all_reduce(self, width: float) -> Counts:
        """A ring all-reduce goes round twice: a reduce-scatter, and then an all-gather."""
        ranks = self.tp.inner
        return Counts(sent=2 * width * (ranks - 1) / ranks, messages=2 * (ranks - 1))

    def _intermediate_values(self, module: nn.Module, column_outputs: float, inner: float) -> float:
        """Count the values saved between the column-parallel layers' outputs and the row-parallel layer's input."""
        if column_outputs >= 2 * inner:
            return column_outputs + inner * (1 if self.mode.is_compiled else 2)
        return inner + (0 if any(isinstance(child, nn.ReLU) for child in module.children()) else column_outputs)

    def _attention(self, module: nn.Module, width: int, inner: float, column_outputs: float, is_fused: bool) -> Counts:
        mode, settings = self.mode, vars(module)
        size, wide = mode.itemsize, max(4, mode.itemsize)
        heads = (roles.head_counts(module, width) or (1, 1))[0] * inner / width
        rates = [value for key, value in settings.items() if re.fullmatch(r"(att\w*_)?dropout", key)]
        rates += [child.p for own, child in module.named_children() if isinstance(child, nn.Dropout) and "att" in own]
        drops = mode.has_dropout and any(isinstance(rate, float) and rate for rate in rates)
        is_capped = any(value is not None for key, value in settings.items() if "softcap" in key)
        has_interface = hasattr(sys.modules.get(type(module).__module__), "eager_attention_forward")
        is_eager = not has_interface if mode.is_eager is None else mode.is_eager
        is_latent = "qk_head_dim" in settings
        is_local = bool(settings.get("sliding_window", getattr(settings.get("config"), "sliding_window", None)))
        if mode.is_cpu:
            is_blockwise = is_capped or is_local or is_latent or hasattr(module, "sinks")
        else:
            has_flash = size == 2 and settings.get("head_dim", 0) <= MAX_FLASH_HEAD_DIM
            is_blockwise = is_capped or size == 8 or (not has_flash and (is_local or drops))
        score = wide + size * (size < wide) + size * is_capped + (size + 1) * drops
        if is_eager or (drops and mode.is_cpu and not is_blockwise):
            seen = 1 if is_eager else 0.5
            return Counts(
                saved_bytes=4 * inner * size, score_bytes=seen * heads * score, attention_macs=2 * seen * inner
            )
        # Queries and keys are rotated into tensors of their own, and the values keep all of a fused product alive.
        rotated = (column_outputs + inner) / 2 if is_fused and column_outputs > inner else 0
        rotated += heads * settings["qk_head_dim"] if is_latent else 0
        return Counts(
            saved_bytes=(column_outputs + rotated + inner) * size,
            blockwise_score_bytes=0.5 * heads * score * is_blockwise,
            attention_macs=inner,
            blockwise_heads=heads * is_blockwise,
        )

    def _norm(self, norm: nn.Module, width: float) -> Counts:
        """An unfused norm saves its input in fp32, and the normalised values for its weight's gradient."""
        size, is_native = self.mode.itemsize, isinstance(norm, nn.LayerNorm) and not self.tp.is_nd
        trains = any(parameter.requires_grad for parameter in norm.parameters())
        each = size if is_native or self.mode.is_compiled else max(4, size) + size * trains
        return Counts(saved_bytes=width * each, messages=2 * self.tp.is_nd)

    def _experts(self, name: str, module: Any) -> Counts:
        if (found := expert_weights(module)) is None:
            return Counts()
        stacks = {own: module.get_parameter(own) for own in (*found[0], found[1])}
        experts, used = len(stacks[found[1]]), experts_per_token(self.model)
        held = {own: self._weight(f"{name}.{own}", stack) for own, stack in stacks.items()}
        widths = {own: (each.trained + each.frozen) / experts / self.width for own, each in held.items()}
        inner = widths.pop(found[1])
        column_outputs, trained = sum(widths.values()), sum(each.trained for each in held.values())
        values = 3 * self.width + self._intermediate_values(module, column_outputs, inner)
        values += 3 * inner * hasattr(module, "limit")  # a clamped SwiGLU is written out in further steps
        counts = Counts(
            saved_bytes=used * values * self.mode.itemsize,
            mlp_bytes=used * values * self.mode.itemsize,
            matmul_weights=used * (column_outputs + inner) * self.width,
            wgrad_weights=used * trained / experts,
            expert_grads=trained,
            calls=4 * experts,
        )
        return sum_counts([counts, self._all_reduce(self.width)]) if f"{name}.{found[1]}" in self.splits else counts

    @property
    def _hidden_per_rank(self) -> float:
        return self.width / self.tp.outer / self.tp.sequence
