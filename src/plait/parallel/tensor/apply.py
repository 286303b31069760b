"""Applying a plan's `split` and `sync` edits to one rank's model, as 1D tensor parallel.

A linear layer that is split along its outputs is column-parallel, and one that is split along its inputs row-parallel.
`sync("input", "backward")` copies to the TP region (Megatron's f), and `sync("output", "forward")` reduces from it (g).

Dropout must differ between ranks where their activations do, and agree where those are replicated. So hooks fork the
random stream at each such boundary. The keys of those forks decide the masks: changing one changes resumed runs.
A model without dropout forks too, since the numbers that a user's loss draws follow from the last fork.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from plait.distributed.comm import Group, copy_to_tp_region, reduce_from_tp_region, uncompiled
from plait.errors import Refusal
from plait.models import linear, roles
from plait.models.dora import DoraAdapter, empty_norms, get_dora_adapter
from plait.models.lora_layers import (
    MAGNITUDES,
    ParameterLora,
    TrainableTokens,
    get_lora_adapter,
    get_trainable_tokens,
    lora_matrices_along,
    lora_weight_along,
)
from plait.names import enclosing, leaf, parent
from plait.parallel.output import ActivationLayout, TPState
from plait.parallel.tensor import layers
from plait.parallel.tensor.layers import RegionEntry, TensorFn, hook_input, hook_output
from plait.parallel.tensor.sequence import SequenceParallel
from plait.parallel.tensor.sharder import Sharder, ShardSpec
from plait.plan.edits import COPY_TO_TP, REDUCE_FROM_TP, SYNC_STATISTICS, Edits, Sync
from plait.plan.plan import of_kind

_Hook = Callable[[nn.Module, TensorFn], None]


class TensorParallel:
    """Shards one rank's model. In `sequence_blocks`, activations outside the TP regions are sharded by position."""

    def __init__(self, sharder: Sharder, group: Group, sequence_blocks: list[str]) -> None:
        self._sharder, self._group, self._modules = sharder, group, sharder.modules
        self._sequence_blocks, self._sequence = sequence_blocks, SequenceParallel(group)
        self._copy = uncompiled(partial(copy_to_tp_region, group=group))
        self._reduce = uncompiled(partial(reduce_from_tp_region, group=group))
        self._columns: set[nn.Module] = set()
        """The column-parallel layers, but for the head."""

    def apply(self, edits: Edits, head: str | None) -> TPState:
        """Shard the model, and return what the root must know about it. Hooks run in the order of adding."""
        specs, syncs = self._sharder.prepare(edits, self._group), of_kind(edits, Sync)
        self._scatter_sequence()
        self._shard_modules(specs, head)
        enclosed = [name for name, sync in syncs if sync == COPY_TO_TP and (name, REDUCE_FROM_TP) in syncs]
        for name, sync in syncs:
            self._add_sync(name, sync, is_nested=enclosing(parent(name), enclosed) is not None)
        self._gather_sequence()

        # Between a copy and a reduce on the same module, even replicated parameters see only partial results.
        regions = [self._modules.innermost(name) for name in enclosed]
        self._sharder.mark_partial(parameter for region in regions for parameter in region.parameters())
        head_spec = specs.get(f"{head}.weight")
        return TPState(
            head_spec.vocab_shard(self._group) if head_spec else None,
            self._sequence if self._sequence_blocks else ActivationLayout(),
            {module: self._group.size for region in regions for module in region.modules()},
        )

    def _shard_modules(self, specs: dict[str, ShardSpec], head: str | None) -> None:
        by_module: dict[str, dict[str, ShardSpec]] = {}
        for name, spec in self._sharder.without_ties(specs).items():
            for path in self._sharder.paths(name):
                by_module.setdefault(parent(path), {})[leaf(path)] = spec
            self._sharder.shard(self._sharder.tensor(name), spec.dim, spec.partition.spans)
        for path, own_specs in by_module.items():
            module, weight = self._sharder.root.get_submodule(path), own_specs.get("weight")
            if linear.is_linear(module):
                linear.update_features(module)
                if weight and weight.dim == linear.output_dim(module):
                    self._column_parallel(path, module, weight, is_head=path == f"model.{head}")
                else:
                    self._row_parallel(path, module, own_specs)
            elif isinstance(module, nn.Embedding):
                self._vocab_parallel(module, own_specs)
            else:
                self._partial_output(path, module, own_specs)
            if isinstance(adapter := get_lora_adapter(module), ParameterLora):
                self._shard_parameter_lora(module, adapter, own_specs)
            elif weight and adapter:
                self._shard_lora(path, module, weight)
            if weight and (tokens := get_trainable_tokens(module)):
                self._shard_trainable_tokens(path, tokens, weight)

    def _column_parallel(self, path: str, layer: nn.Module, weight: ShardSpec, is_head: bool) -> None:
        if not is_head:
            self._columns.add(layer)
        if weight.partition.is_uneven:
            layers.repeat_kv_heads(layer, weight.partition, self._group.rank)
        # The head runs inside a loss, whose random numbers must agree, so all ranks take the first one's.
        hook_output(layer, layers.with_rng_fork(self._sharder.root, path, 0 if is_head else self._group.rank))

    def _row_parallel(self, path: str, layer: nn.Module, specs: dict[str, ShardSpec]) -> None:
        self._count_once(layer, specs)
        self._fork_rng(hook_input, layer, path, per_rank=False)

    def _vocab_parallel(self, embedding: nn.Embedding, specs: dict[str, ShardSpec]) -> None:
        if "weight" in specs and specs["weight"].dim == 0:
            layers.make_vocab_parallel(embedding, specs["weight"].vocab_shard(self._group))
        self._count_once(embedding, specs)

    def _partial_output(self, path: str, module: nn.Module, specs: dict[str, ShardSpec]) -> None:
        """Handle a module that holds sharded tensors itself: stacked experts, or a value for each head or channel."""
        self._count_once(module, specs)
        if not any(spec.split.heads for spec in specs.values()):
            self._fork_rng(hook_input, module, path, per_rank=True)
            self._fork_rng(hook_output, module, path, per_rank=False)

    def _count_once(self, module: nn.Module, specs: dict[str, ShardSpec]) -> None:
        """The ranks' outputs are summed, so only rank 0 adds a replicated bias, and a padding rank adds nothing."""
        rank = self._group.rank
        biases = {
            name: parameter
            for name, parameter in module.named_parameters(recurse=False)
            if name.endswith("bias") and name not in specs
        }
        self._sharder.mark_partial(biases.values())
        factors = dict.fromkeys(biases, float(rank == 0))
        for name, spec in specs.items():
            if spec.partition.has_padding_ranks:
                factors[name] = float(not spec.partition.is_padding_rank(rank))
        if factors:
            layers.scale_parameters(module, factors)

    def _shard_lora(self, path: str, layer: Any, weight: ShardSpec) -> None:
        """One matrix is sharded as the weight is. The other is replicated, and the layer's own syncs serve both."""
        matrix, dim = lora_weight_along(layer, weight.dim)
        self._sharder.shard(matrix, dim, weight.partition.spans)
        self._sharder.mark_partial([layer.lora_A.weight, layer.lora_B.weight])
        is_row_parallel = weight.dim != linear.output_dim(layer)
        self._fork_rng(hook_input, layer.lora_dropout, path, per_rank=is_row_parallel)
        if is_row_parallel:
            self._fork_rng(hook_output, layer.lora_dropout, path, per_rank=False)
            if weight.partition.is_padding_rank(self._group.rank):
                layer.lora_adapter.scale = 0.0
        if adapter := get_dora_adapter(layer):
            self._shard_dora(layer, adapter, weight, is_row_parallel)

    def _shard_dora(self, layer: Any, adapter: DoraAdapter, weight: ShardSpec, is_row_parallel: bool) -> None:
        """A column-parallel layer has whole rows of the weight. In a row-parallel one, each rank has a part of all."""
        magnitudes, group = getattr(layer, MAGNITUDES), self._group
        if not is_row_parallel:
            self._sharder.shard(magnitudes, 0, weight.partition.spans)
            return
        self._sharder.mark_partial([magnitudes])
        factor = float(not weight.partition.is_padding_rank(group.rank))
        adapter.sum_over_shards = lambda squared_norms, down, up: group.all_reduce(squared_norms(down, up) * factor)
        adapter.bias_factor = float(group.rank == 0)
        # Kept norms need no all-reduce, and all ranks must keep them alike.
        norms = uncompiled(partial(adapter.norms, layer), partial(empty_norms, layer))
        adapter.norms = lambda _: norms()

    def _shard_parameter_lora(self, module: Any, adapter: ParameterLora, specs: dict[str, ShardSpec]) -> None:
        """Each expert's matrices are sharded as a linear layer's are."""
        for name in adapter.scales:
            if spec := specs.get(name):
                for matrix, dim in lora_matrices_along(module, name, spec.dim):
                    self._sharder.shard(matrix, dim, spec.partition.spans)
                self._sharder.mark_partial([module.lora_A[name], module.lora_B[name]])
                if spec.partition.is_padding_rank(self._group.rank):
                    adapter.scales[name] = 0.0

    def _shard_trainable_tokens(self, path: str, tokens: TrainableTokens, weight: ShardSpec) -> None:
        """The trained rows stay replicated, and each is used by the rank that has its token."""
        if weight.dim != 0:
            raise Refusal(
                f"The plan splits {path.removeprefix('model.')} by features, but some of its rows train beside LoRA. "
                "Split it along dim=0, or name it in model.lora.train_also."
            )
        tokens.local_vocab = weight.vocab_shard(self._group).own
        self._sharder.mark_partial([tokens.values])

    def _add_sync(self, name: str, sync: Sync, is_nested: bool) -> None:
        """`is_nested` is for a module inside a TP region, where sequences are whole even under sequence parallel."""
        if sync == SYNC_STATISTICS:
            return  # the sharder sees to those of split features, and 1D doesn't shard the hidden ones
        if sync.is_of_parameter:
            self._sharder.mark_partial([self._sharder.tensor(f"{name}.{sync.what}")])
            return
        is_reduce = sync.direction == "forward"
        is_sequence_parallel = not is_nested and enclosing(name, self._sequence_blocks) is not None
        module = self._modules.innermost(name)  # the code of a user's wrapper must see whole values
        collective: TensorFn
        if sync == COPY_TO_TP and (columns := [inner for inner in module.modules() if inner in self._columns]):
            sequence = self._sequence if is_sequence_parallel else None
            collective = RegionEntry(module, columns, self._group, sequence).enter
        elif is_sequence_parallel:
            collective = (
                self._sequence.reduce_scatter_from_tp_region if is_reduce else self._sequence.all_gather_to_tp_region
            )
        else:
            collective = self._reduce if is_reduce else self._copy
        if is_reduce or is_sequence_parallel:
            collective = self._with_fork(f"{name}.{sync}", is_reduce and is_sequence_parallel, collective)

        if sync.what == "output":
            hook_output(module, collective)
        else:
            others: TensorFn | None = None if is_reduce else layers.if_differentiable(self._copy)
            if others and is_sequence_parallel and roles.expert_weights(module):
                others = self._sequence.all_gather_to_tp_region  # a router outside has chosen for this rank's tokens
            hook_input(module, collective, others)

    def _scatter_sequence(self) -> None:
        firsts = {parent(name): name for name in reversed(self._sequence_blocks)}.values()
        for name in self._sequence_blocks:
            if name in firsts:
                hook_input(self._modules[name], self._with_fork(name, True, self._sequence.scatter))
            else:  # any block may begin a pipeline stage, whose random stream starts out shared
                self._fork_rng(hook_input, self._modules[name], name, per_rank=True)
            for argument in roles.PER_TOKEN_ARGUMENTS:
                if argument in layers.forward_arguments(self._modules[name]):
                    hook_input(self._modules[name], self._sequence.scatter, name=argument)

    def _gather_sequence(self) -> None:
        for last in {parent(name): name for name in self._sequence_blocks}.values():
            hook_output(self._modules[last], self._with_fork(last, False, self._sequence.gather))
        for name in self._sequence_blocks:
            self._sharder.mark_partial(self._modules[name].parameters())

    def _fork_rng(self, hook: _Hook, module: nn.Module, key: str, per_rank: bool) -> None:
        """From the module's input or output on, draw random numbers of this rank's own, or else the group's."""
        hook(module, layers.with_rng_fork(self._sharder.root, key, self._group.rank if per_rank else None))

    def _with_fork(self, key: str, per_rank: bool, collective: TensorFn) -> TensorFn:
        return layers.with_rng_fork(self._sharder.root, key, self._group.rank if per_rank else None, collective)
