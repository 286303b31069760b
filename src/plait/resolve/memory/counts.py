"""Counting the weights, activations, multiplications and traffic of a module on the tensor rank that has the most."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from math import ceil, prod
from typing import Any, NamedTuple

from torch import nn

from plait.config.layout import Layout, tensor_mesh_shape
from plait.config.optimizers import ParamInfo
from plait.kernels.fused_attention import MAX_FLASH_HEAD_DIM
from plait.models import linear, roles
from plait.models.expert_sizes import ExpertSizes, expert_sizes_in
from plait.models.experts import is_experts, is_stacked
from plait.models.mixer_sizes import MixerSizes, is_depthwise, mixer_sizes
from plait.models.quantization.qlora import Quantization
from plait.models.roles import Roles, expert_weights
from plait.names import leaf
from plait.parallel.fuse import fusable_gate, fusable_norm
from plait.parallel.owners import BUCKET_BYTES
from plait.parallel.tensor.infer import infer_tp_regions
from plait.plan.edits import Edits, Split
from plait.plan.plan import of_kind
from plait.resolve.memory.attention import AttentionCounter
from plait.resolve.memory.mixers import MixerCounter
from plait.resolve.memory.quantized import dequantizing_bytes, packed_bytes
from plait.resolve.memory.workload import Workload

TensorSplits = Mapping[str, Split]
"""The keys are the names of tensors."""

_NEWTON_SCHULZ_STEPS = 5
IMBALANCE_MARGIN = 0.25
"""Under expert parallel, the busiest rank is taken to get this much more than its experts' share of the tokens."""


def busiest_rank_load(experts: int, ranks: int) -> float:
    """Return the tokens that the busiest expert rank gets, for each that it sends."""
    return 1 if ranks == 1 else (1 + IMBALANCE_MARGIN) * ceil(experts / ranks) * ranks / experts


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

    def shard_shape(self, split: Split | None, shape: tuple[int, ...]) -> list[int]:
        """Return the shape of the largest shard in 1D tensor parallel."""
        return [self.shard_size(split, size) if split and split.dim == dim else size for dim, size in enumerate(shape)]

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
    """The sizes of one or more modules on one rank. `trained` and `frozen` count unquantized parameters."""

    trained: float = 0
    frozen: float = 0
    packed_bytes: float = 0
    """The codes and absmax of quantized weights."""
    state_bytes: float = 0
    """The optimizer's state."""
    trained_experts: float = 0
    frozen_experts: float = 0
    packed_expert_bytes: float = 0
    expert_state_bytes: float = 0
    """These four are the parts of those that are stacked by expert."""
    stacked: float = 0
    """The parameters that are stacked by expert, quantized or not."""
    dequantized: float = 0
    """The weights that a forward pass dequantizes."""
    updated_whole: float = 0
    """The trained parameters of those tensors that the optimizer has to see whole, or in whole rows."""
    newton_schulz_flops: float = 0
    """Muon's work on them, before data ranks divide it."""
    replicated: float = 0
    """The trained parameters that several tensor ranks hold, and exchange once a step."""
    saved_bytes: float = 0
    """The bytes that are saved for backward, per token."""
    mlp_bytes: float = 0
    """The part of those that lies inside MLPs, which backward has freed when it reaches attention or a mixer."""
    untiled_bytes: float = 0
    """The part of the saved bytes that tiled MLPs and norms compute again, since they save only their inputs."""
    untiled_mlp_bytes: float = 0
    """The part of that which lies inside MLPs."""
    score_bytes: float = 0
    """The bytes of attention scores that are saved for backward, per pair of tokens in a row."""
    blockwise_score_bytes: float = 0
    """The same for scores that blockwise attention writes out, but doesn't save."""
    linear_io_bytes: float = 0
    """The bytes of the linear layers' inputs and outputs, per token."""
    matmul_weights: float = 0
    """The weights that a token is multiplied by."""
    routed_weights: float = 0
    """The part of those that are experts'."""
    wgrad_weights: float = 0
    """The multiplied weights that get a gradient."""
    attention_macs: float = 0
    """The multiplications in attention, per pair of tokens in a row."""
    causal_macs: float = 0
    """The same without those that a causal mask throws away."""
    expert_grads: float = 0
    """The gradient values that a loop over experts writes, which are a whole stack for each of them."""
    dispatched: float = 0
    """The values that go into expert parallel's all-to-alls in a forward pass, per token."""
    host_waits: float = 0
    """How often the host waits for the device in a forward pass."""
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
    attention_bytes: float = 0
    """The temporary bytes of attention's backward, per token, without its scores."""
    long_attention_bytes: float = 0
    """The same where its queries, of `query_bytes` a token, are so many that it runs on a few heads at a time."""
    query_bytes: float = 0
    shared_prefix_bytes: float = 0
    """What attention's backward holds besides, per token, if rows share prefixes."""
    gathered_kv_bytes: float = 0
    tiled_weights: float = 0
    """The trained parameters of the largest module that may be tiled."""
    dispatch_bytes: float = 0
    """The temporary bytes of the rows on their way to the experts and back, per token."""
    dequantizing_bytes: float = 0
    """The bytes of the largest weight or stack while it is dequantized."""
    largest_whole: float = 0
    """The size, over all ranks, of the largest tensor that the optimizer takes at once."""

    @property
    def experts(self) -> "Counts":
        """The weights and state of the experts alone."""
        return Counts(self.trained_experts, self.frozen_experts, self.packed_expert_bytes, self.expert_state_bytes)

    @property
    def others(self) -> "Counts":
        return Counts(**{own: getattr(self, own) - getattr(self, part) for own, part in WEIGHT_FIELDS.items()})

    def gathered(self, ranks: int) -> "Counts":
        """Return the counts, per token of a context rank's own, of a module that works on all `ranks`' tokens."""
        return self._replace(**{name: ranks * getattr(self, name) for name in _ACTIVATION_FIELDS})


WEIGHT_FIELDS = {
    "trained": "trained_experts",
    "frozen": "frozen_experts",
    "packed_bytes": "packed_expert_bytes",
    "state_bytes": "expert_state_bytes",
}
"""The fields that count weights and their state, each with the field for the experts' part of it."""
_ACTIVATION_FIELDS = (
    *("saved_bytes", "untiled_bytes", "score_bytes", "linear_io_bytes"),
    *("scan_bytes", "attention_bytes", "long_attention_bytes", "query_bytes", "gathered_kv_bytes"),
    "shared_prefix_bytes",
)

_FIRST_MAXIMUM = Counts._fields.index("largest")


def sum_counts(counts: Iterable[Counts]) -> Counts:
    fields = [*zip(Counts(), *counts, strict=True)]
    return Counts._make([*map(sum, fields[:_FIRST_MAXIMUM]), *map(max, fields[_FIRST_MAXIMUM:])])


@dataclass(frozen=True)
class RunMode:
    """What besides its shapes decides the activations that a block saves."""

    itemsize: int
    is_cpu: bool
    is_compiled: bool
    has_dropout: bool
    is_eager: bool | None
    """Whether attention writes out its scores, if a probe has said."""
    groups_experts: bool
    """Whether experts that go through transformers' interface run in grouped products."""
    has_dora: bool
    has_lora_dropout: bool
    fuses_pointwise: bool


def has_attention_interface(module: nn.Module) -> bool:
    return hasattr(sys.modules.get(type(module).__module__), "eager_attention_forward")


def _ranks_reached(sizes: ExpertSizes, ranks: int) -> float:
    """Return how many ranks hold some of a token's experts, on average if the router chooses evenly."""
    elsewhere = sizes.experts * (1 - 1 / ranks)
    return ranks * (1 - prod(max(0, elsewhere - drawn) / (sizes.experts - drawn) for drawn in range(sizes.active)))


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
    """The keys are the names of linear layers, and of other adapted weights."""
    mode: RunMode
    workload: Workload
    roles: Mapping[str, str]
    quantization: Quantization | None
    streams: int = 1
    """The number of residual streams."""
    expert_ranks: int = 1
    context_ranks: int = 1
    gathered: Callable[[nn.Module], bool] = lambda module: False
    """Tells whether a module of a block works on whole sequences under context parallel."""

    def weights(self, named: Iterable[tuple[str, nn.Parameter]]) -> Counts:
        return sum_counts(self._weight(name, parameter) for name, parameter in named)

    def block(self, name: str) -> Counts:
        modules = dict(self.model.get_submodule(name).named_modules(prefix=name))
        parameters, mixtures = dict(modules[name].named_parameters(name)), expert_sizes_in(self.model, name)
        counts = [Counts(calls=len(modules))]
        for own, routed in mixtures.items():
            stacked = [key for key, each in modules[own].named_parameters(own) if is_stacked(each, routed.experts)]
            weights = self.weights((key, parameters.pop(key)) for key in stacked if key in parameters)
            counts += [self._own_experts(weights, routed.experts), self._experts(own, modules[own], routed)]
        counts.append(self.weights(parameters.items()))
        if self.streams > 1:  # They are mixed before the block and after it, by weights that depend on the token.
            counts.append(Counts(saved_bytes=3 * (self.streams + 1) * self._hidden_per_rank * self.mode.itemsize))
        gathered = {inner for module in modules.values() if self.gathered(module) for inner in module.modules()}
        for own, module in modules.items():
            if module in gathered:
                whole = replace(self, context_ranks=1)._module(own, module)
                counts += [each.gathered(self.context_ranks) for each in whole]
            else:
                counts += self._module(own, module)
        return sum_counts([*counts, *self._group(name, modules[name], {name: modules[name]})])  # it may be one layer

    def adapters(self, named: Iterable[tuple[str, nn.Module]]) -> Counts:
        """Count the adapters of layers outside the blocks, such as a tower's, without their activations."""
        counts = []
        for name, layer in named:
            if name in self.lora_ranks:
                shape = linear.out_features(layer), linear.in_features(layer)
                counts.append(self._adapter(name, shape, shape))
                counts += [self.trained(shape[:1], "other", shape[0])] * self.mode.has_dora
        total = sum_counts(counts)
        return total._replace(replicated=total.trained * (self.tp.inner > 1))

    def head(self, name: str, module: nn.Module) -> Counts:
        return self._layer(name, module).counts if linear.is_linear(module) else Counts()

    def _weight(self, name: str, parameter: nn.Parameter) -> Counts:
        tp, split = self.tp, self.splits.get(name)
        held = tp.shard_numel(split, parameter.shape, parameter.numel())
        if parameter.requires_grad:
            layers = 0 if tp.is_3d else tp.depth - 1
            trained = self.trained(parameter.shape, self.roles[name], held, bool(split and split.dim))
            return trained._replace(replicated=held * (layers if split else tp.inner > 1))
        own = Counts(frozen=held)
        if (how := self.quantization) and name in how.weights:
            columns = parameter.shape[0 if how.weights[name] else -1]
            own = Counts(
                packed_bytes=packed_bytes(how, held, columns),
                dequantized=held,
                dequantizing_bytes=dequantizing_bytes(how.type, held, columns, self.mode.itemsize),
            )
        if name in self.lora_ranks:  # it is no linear layer's, but a stack of experts or a router
            own = sum_counts([own, self._adapter(name, parameter.shape, self._shard_shape(name, parameter))])
        return own

    def trained(self, shape: Sequence[int], role: str, held: float, splits_columns: bool = False) -> Counts:
        """Count a trained tensor of which this rank has `held` values, with the optimizer's state and work."""
        param, optimizer = ParamInfo(tuple(shape), role, max(4, self.mode.itemsize)), self.workload.optimizer_spec
        share = held / max(1, prod(shape))
        counts = Counts(trained=held, state_bytes=share * self.workload.state_bytes(param), largest=held)
        if not optimizer.runs_whole(param):
            return counts._replace(updated_whole=held * (optimizer.is_blockwise and splits_columns))
        if not optimizer.orthogonalizes:
            return counts._replace(updated_whole=held, largest_whole=prod(shape))
        short, long = sorted(shape[-2:])
        flops = _NEWTON_SCHULZ_STEPS * held * (4 * short + 2 * short**2 / long)
        at_once = min(prod(shape), max(short * long, BUCKET_BYTES / param.itemsize))  # a stack goes in runs of experts
        return counts._replace(updated_whole=held, largest_whole=at_once, newton_schulz_flops=flops)

    def _adapter(self, name: str, whole: Sequence[int], held: Sequence[float]) -> Counts:
        """Count LoRA's two matrices, given the shapes of their weight and of this rank's shard of it."""
        rank, experts = self.lora_ranks[name], prod(held[:-2])
        return sum_counts(
            self.trained((*whole[:-2], rank, whole[dim]), "matrix", experts * rank * held[dim]) for dim in (-2, -1)
        )

    def _shard_shape(self, name: str, weight: nn.Parameter) -> list[int]:
        return self.tp.shard_shape(self.splits.get(name), weight.shape)

    def _module(self, name: str, module: nn.Module) -> Iterable[Counts]:
        return self._mixer(name, module, sizes) if (sizes := mixer_sizes(module)) else self._children(name, module)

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
        context = 1 if self.gathered(mixer) else self.context_ranks
        saved, temporary = MixerCounter(mixer, sizes, device, size, projected, channels, inner, context).count()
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
                if not any("norm" in type(child).__name__.lower() for child in children.values()):  # or it is a block
                    trained = sum(layer.counts.wgrad_weights for layer in layers.values())
                    yield Counts(untiled_bytes=inside, untiled_mlp_bytes=inside, tiled_weights=trained)
        yield sum_counts(
            [Counts(saved_bytes=values * self.mode.itemsize), *(layer.counts for layer in layers.values())]
        )
        for own, child in children.items():
            if "norm" in type(child).__name__.lower() and own != name:
                alike = [layer.outputs for other, layer in layers.items() if leaf(other)[0] == leaf(own)[0]]
                yield self._norm(own, child, alike[0] if is_attention and alike else self._hidden_per_rank)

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
            linear_io_bytes=(inputs + outputs) * self.mode.itemsize,
            matmul_weights=weights + adapter,
            wgrad_weights=weights * layer.get_parameter("weight").requires_grad + adapter,
            calls=4 * bool(adapter),
            max_width=outputs,
        )
        if adapter:
            whole = linear.out_features(layer), linear.in_features(layer)
            counts = sum_counts([counts, self._adapter(name, whole, (outputs, inputs))])
            if self.mode.has_dora:
                counts = sum_counts([counts, self._dora(name, layer, outputs, weights)])
        if tp.is_nd:
            stored = inputs * outputs / (tp.depth if tp.is_3d else 1)
            sent = others * (inputs + outputs * tp.is_3d)
            counts = counts._replace(sent=sent, weights_sent=others * stored, messages=2 * tp.inner)
        elif split is not None and not is_column_parallel:
            counts = sum_counts([counts, self._all_reduce(outputs)])
        return _LinearCounts(inputs, outputs, counts)

    def _dora(self, name: str, layer: nn.Module, outputs: float, weights: float) -> Counts:
        """The magnitudes' gradient needs the layer's output. Under dropout, the layer also runs on what is left."""
        magnitudes = self.trained([linear.out_features(layer)], "other", outputs)
        dequantized = self._weight(f"{name}.weight", layer.get_parameter("weight")).dequantized
        return magnitudes._replace(
            saved_bytes=outputs * self.mode.itemsize,
            matmul_weights=self.mode.has_lora_dropout * weights,
            dequantized=self.mode.has_lora_dropout * dequantized,
            calls=4,
        )

    def _all_reduce(self, width: float) -> Counts:
        """A ring all-reduce goes round twice: a reduce-scatter, and then an all-gather."""
        ranks = self.tp.inner
        return Counts(sent=2 * width * (ranks - 1) / ranks, messages=2 * (ranks - 1))

    def _intermediate_values(self, module: nn.Module, column_outputs: float, inner: float) -> float:
        """Count the values saved between the column-parallel layers' outputs and the row-parallel layer's input."""
        if column_outputs >= 2 * inner:
            is_fused = self.mode.is_compiled or (self.mode.fuses_pointwise and fusable_gate(module))
            return column_outputs + inner * (1 if is_fused else 2)
        return inner + (0 if any(isinstance(child, nn.ReLU) for child in module.children()) else column_outputs)

    def _attention(self, module: nn.Module, width: int, inner: float, column_outputs: float, is_fused: bool) -> Counts:
        mode, settings = self.mode, vars(module)
        size, wide = mode.itemsize, max(4, mode.itemsize)
        heads = (roles.head_counts(module, width) or (1, 1))[0] * inner / width
        rates = [value for key, value in settings.items() if re.fullmatch(r"(att\w*_)?dropout", key)]
        rates += [child.p for own, child in module.named_children() if isinstance(child, nn.Dropout) and "att" in own]
        drops = mode.has_dropout and any(isinstance(rate, float) and rate for rate in rates)
        is_capped = any(value is not None for key, value in settings.items() if "softcap" in key)
        is_eager = not has_attention_interface(module) if mode.is_eager is None else mode.is_eager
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
                saved_bytes=4 * inner * size,
                score_bytes=seen * heads * score,
                attention_macs=2 * seen * inner,
                causal_macs=inner,
            )
        # Queries and keys are rotated into tensors of their own, and the values keep all of a fused product alive.
        rotated = (column_outputs + inner) / 2 if is_fused and column_outputs > inner else 0
        rotated += heads * settings["qk_head_dim"] if is_latent else 0
        device, keys = "cpu" if mode.is_cpu else "cuda", max(0, column_outputs - inner)
        counter = AttentionCounter(device, size, max(1, round(heads)), inner, keys, self.context_ranks)
        return Counts(
            saved_bytes=size * (counter.saved_by_ulysses() or column_outputs + rotated + inner),
            attention_bytes=counter.temporary(in_parts=False),
            long_attention_bytes=counter.temporary(in_parts=not drops),
            shared_prefix_bytes=counter.after_shared_prefixes(),
            query_bytes=size * inner,
            gathered_kv_bytes=counter.gathered(),
            blockwise_score_bytes=0.5 * heads * score * is_blockwise,
            attention_macs=inner,
            causal_macs=inner,
            blockwise_heads=heads * is_blockwise,
        )

    def _norm(self, name: str, norm: nn.Module, width: float) -> Counts:
        """An unfused norm saves its input in fp32, and the normalised values for its weight's gradient."""
        size, is_native = self.mode.itemsize, isinstance(norm, nn.LayerNorm) and not self.tp.is_nd
        trains = any(parameter.requires_grad for parameter in norm.parameters())
        spans_ranks = self.tp.is_nd or f"{name}.weight" in self.splits
        is_fused = self.mode.fuses_pointwise and not spans_ranks and fusable_norm(norm)
        each = size if is_native or is_fused or self.mode.is_compiled else max(4, size) + size * trains
        return Counts(saved_bytes=width * each, untiled_bytes=width * (each - size), messages=2 * self.tp.is_nd)

    def _own_experts(self, weights: Counts, experts: int) -> Counts:
        """Keep what the expert rank with the most experts holds of their weights."""
        own = Counts._make(size * ceil(experts / self.expert_ranks) / experts for size in weights)
        return own._replace(
            trained_experts=own.trained,
            frozen_experts=own.frozen,
            packed_expert_bytes=own.packed_bytes,
            expert_state_bytes=own.state_bytes,
            stacked=own.trained + own.frozen + own.dequantized,
            largest_whole=weights.largest_whole,
        )

    def _experts(self, name: str, module: Any, sizes: ExpertSizes) -> Counts:
        """Count what the router's choice costs. A token makes a row for each of its experts."""
        stacks = {f"{name}.{own}": module.get_parameter(own) for own in sizes.stacks}
        held = [self._weight(own, stack) for own, stack in stacks.items()]
        trained = sum(each.trained for each in held)
        rows = sizes.active * busiest_rank_load(sizes.experts, self.expert_ranks)
        # The router saves its input, and its scores before and after the softmax.
        router = self.width * self.mode.itemsize + 2 * sizes.experts * max(4, self.mode.itemsize)
        weights = rows * sum(each.trained + each.frozen + each.dequantized for each in held) / sizes.experts
        products = Counts(
            saved_bytes=router,
            matmul_weights=weights,
            routed_weights=weights,
            wgrad_weights=rows * trained / sizes.experts,
            tiled_weights=trained / self.expert_ranks,
        )
        if self.mode.groups_experts and is_experts(module):
            running = self._grouped(module, stacks, sizes, rows)
        else:
            running = self._eager(module, stacks, sizes)
        is_split = any(own in self.splits for own in stacks)
        return sum_counts([products, running, self._all_reduce(self.width) if is_split else Counts()])

    def _grouped(self, module: Any, stacks: dict[str, nn.Parameter], sizes: ExpertSizes, rows: float) -> Counts:
        size, is_spread = self.mode.itemsize, self.expert_ranks > 1
        order = -1 if module.is_transposed else 1
        (column_outputs, width), (_, inner) = (self._shard_shape(*each)[1:][::order] for each in stacks.items())
        trains_up, trains_down = (stack.requires_grad or own in self.lora_ranks for own, stack in stacks.items())
        ranks = [self.lora_ranks[own] for own in stacks if own in self.lora_ranks]
        # A frozen weight doesn't save its input. The results are saved for the router's sake.
        values = width * trains_up + self._inside_expert(module, column_outputs, inner) - inner * (not trains_down)
        saved = size * rows * (values + sum(ranks) + width)
        copies = _ranks_reached(sizes, self.expert_ranks) * is_spread
        # Backward holds the results' gradients, their product with them, and the gradients that have been sent here.
        temporary = max((2 * rows + copies) * width, rows * column_outputs)
        untiled = max(0, saved - size * copies * width)  # the router has saved their input, unless it was sent here
        return Counts(
            saved_bytes=saved,
            mlp_bytes=saved,
            untiled_bytes=untiled,
            untiled_mlp_bytes=untiled,
            dispatched=2 * copies * width,
            host_waits=is_spread,
            calls=8 + 12 * is_spread + 4 * len(ranks) + self.mode.is_cpu * sizes.experts / self.expert_ranks / 2,
            dispatch_bytes=size * temporary,
        )

    def _eager(self, module: nn.Module, stacks: dict[str, nn.Parameter], sizes: ExpertSizes) -> Counts:
        """The model's own code loops over the experts, and asks the device for each one's tokens."""
        widths = [prod(self._shard_shape(*each)) / sizes.experts / self.width for each in stacks.items()]
        if expert_weights(module):
            values = (1 + 2 * sizes.is_routed) * self.width + self._inside_expert(module, sum(widths[:-1]), widths[-1])
        else:  # it isn't known which matrix comes first, so each is taken to save its input and its output
            values = sum(self.width + width for width in widths)
        saved, turns = sizes.active * values * self.mode.itemsize, sizes.experts * sizes.is_routed
        trained = sum(self._weight(*each).trained for each in stacks.items())
        return Counts(
            saved_bytes=saved,
            mlp_bytes=saved,
            untiled_bytes=saved,
            untiled_mlp_bytes=saved,
            expert_grads=turns * trained,
            host_waits=turns,
            calls=4 * turns,
        )

    def _inside_expert(self, module: nn.Module, column_outputs: float, inner: float) -> float:
        """A clamped SwiGLU is written out in further steps."""
        return self._intermediate_values(module, column_outputs, inner) + 3 * inner * hasattr(module, "limit")

    @property
    def _hidden_per_rank(self) -> float:
        return self.width / self.tp.outer / self.tp.sequence
