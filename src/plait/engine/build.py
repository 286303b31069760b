"""From a stock model on the meta device to this rank's share of it, ready to run."""

import copy
import inspect
import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from plait import compat
from plait.config.layout import Layout
from plait.data.batch import InputLimits
from plait.data.packing import MicroBatcher, Packing, TokenMicroBatcher
from plait.data.sequential import SequentialMicroBatcher
from plait.distributed.memory import naming_remedies
from plait.distributed.mesh import Mesh
from plait.distributed.sync import run_on_rank0
from plait.engine.weights import allocate, load_weights
from plait.errors import Refusal, list_some
from plait.kernels import flash
from plait.kernels.attention import VARLEN_ATTENTION
from plait.kernels.experts import unbind_expert_weights
from plait.kernels.fp64 import at_least_fp32
from plait.kernels.override import intercept
from plait.kernels.uploads import avoid_scalar_uploads
from plait.models.lora_layers import get_trainable_tokens
from plait.models.moe import find_routers, has_balancing_loss
from plait.models.positions import rotary_threshold
from plait.models.roles import expert_weights
from plait.models.source import WeightLoader, refuse_gradient_hooks
from plait.models.structure import (
    count_parameters,
    find_blocks,
    find_layers,
    map_tensors,
    meta_copy,
    tensors_with_names,
    vocabulary_size,
)
from plait.parallel.compile import compile_blocks
from plait.parallel.fsdp import DataParallel
from plait.parallel.fuse import check_fusions, fuse_modules
from plait.parallel.linear import WeightGradStore, enable_onednn
from plait.parallel.model import CausalLMWithLoss, ModelWithLoss
from plait.parallel.parallelize import Outline, split_model
from plait.parallel.pipeline.p2p import P2P
from plait.parallel.pipeline.partition import split_point_indices
from plait.parallel.pipeline.stage import StagePartition, keep_own_stages
from plait.parallel.recompute import checkpoint_modules
from plait.parallel.replace import replace_modules
from plait.parallel.sharding import ParamSpec, ReplicaSync, ShardingTable
from plait.parallel.tensor.sharder import Sharder, check_pairing, resolve_splits
from plait.plan.plan import Plan, edits, recomputed, replacements, set_tp_regions, split_points
from plait.resolve.auto_layout import should_compile
from plait.resolve.probe.probe import ProbeResult, probe, record_fast_paths
from plait.resolve.probe.runner import ExecutionConfig

log = logging.getLogger("plait")

# Inputs that would change the stock model's numbers if they were in a batch.
_OTHER_INPUTS = (
    "embeds",
    "pixel_values",
    "input_features",
    "encoder_",
    "past_key_values",
    "cache",
    "head_mask",
)


@dataclass(frozen=True)
class ParallelModel:
    root: ModelWithLoss
    table: ShardingTable
    batcher: MicroBatcher
    data_parallel: DataParallel
    replicas: ReplicaSync
    partition: StagePartition
    modules: dict[str, nn.Module]
    """By stock name."""
    schedule: str
    weight_grads: WeightGradStore | None
    p2p: P2P
    probe: ProbeResult


def build(
    source: WeightLoader,
    heads: Mapping[str, nn.Module],
    plan: Plan,
    layout: Layout,
    mesh: Mesh,
    dtype: torch.dtype,
    seed: int,
    dropout: bool,
    found: ProbeResult | None,
) -> ParallelModel:
    """Apply the axes in their order, on the meta device, and only then fill in values."""
    stock, model = source.hf_model, meta_copy(source.hf_model)
    if source.adapters:
        source.adapters.attach(model)
    stock_tensors, saved = tensors_with_names(model), set(model.state_dict())
    _silence_padding_guess(model)
    modules = replace_modules(model, replacements(plan), seed)
    root = _root(model, heads, dtype)
    root.has_dropout = dropout
    table, given = _tabulate(root, stock_tensors, saved, source, mesh)
    starts = split_point_indices(split_points(plan), stock, layout)
    found = found or _probed(plan, stock, layout, root, modules, table)
    set_tp_regions(plan, found.tensor.regions)
    staging = StagePartition(find_layers(stock) if starts else find_blocks(stock), starts, found.stage_deps)
    blocks = [modules[name] for name in staging.blocks]

    schedule = layout.pipeline_schedule if starts else "1f1b"
    deferral = WeightGradStore(blocks) if schedule == "zero-bubble" else None
    if isinstance(root, CausalLMWithLoss):
        _tune(root, stock, modules, found.execution)
        record_fast_paths(found)
        if found.execution.attention == "eager" and mesh.device.type == "cuda":
            for module in [
                *blocks,
                *([modules[root.backbone]] if root.backbone else []),
            ]:  # a replay runs a block alone
                avoid_scalar_uploads(module)
        enable_onednn(blocks, mesh.device, dtype)
        cutter = Sharder(root, modules, table, mesh.rank, lambda rank: mesh.coordinate_of(rank).tensor)
        probed = replace(layout, sequence_parallel=found.tensor.sequence_parallel)
        root.tp_state = split_model(cutter, edits(plan), Outline.of(stock), probed, mesh.group("tensor"))
        _settle_rows(root, mesh.device)
        for experts in filter(expert_weights, modules.values()):
            unbind_expert_weights(experts)
    fuse_modules(edits(plan), root, modules, table)
    if should_compile(stock, found, layout, dtype, mesh.device):
        compile_blocks(blocks)
    if replayed := [modules[name] for name in recomputed(plan)]:
        keeps_dear = found.execution.attention == VARLEN_ATTENTION and flash.can_save_output(mesh.device, dtype)
        checkpoint_modules(replayed, root.upcast_dtype, isinstance(root, CausalLMWithLoss), keeps_dear)
    absent = keep_own_stages(root, table, staging, mesh, dtype)
    units = [modules[name] for name in find_blocks(stock)]
    data_parallel = DataParallel(root, units, absent, table, mesh, layout, dtype, source.in_fp32)

    with naming_remedies():
        allocate(root, mesh.device, absent, data_parallel.on_allocated)
        load_weights(root, table, mesh, source, given, seed)
    feed, copies = _feed(root, stock, found, layout), ReplicaSync(root, table, mesh)
    return ParallelModel(
        root, table, feed, data_parallel, copies, staging, modules, schedule, deferral, P2P(mesh), found
    )


def _root(model: Any, heads: Mapping[str, nn.Module], dtype: torch.dtype) -> ModelWithLoss:
    refuse_gradient_hooks(nn.ModuleDict(heads))
    if not isinstance(model, nn.Sequential):
        return CausalLMWithLoss(model, copy.deepcopy(dict(heads)), dtype)
    if heads:
        raise Refusal("heads= is for a language model's hidden state. Make the head a layer of the nn.Sequential.")
    return ModelWithLoss(model, {}, dtype)


def _tune(root: CausalLMWithLoss, stock: Any, modules: dict[str, nn.Module], way: ExecutionConfig) -> None:
    root.backbone = way.backbone
    compat.set_attention(root.model, way.attention)
    if has_balancing_loss(stock):
        root.routers = {modules[name]: place for name, place in find_routers(stock).items()}


def _settle_rows(root: CausalLMWithLoss, device: torch.device) -> None:
    """After the split, so that a look-up is caught where it has become one in this rank's own shard."""
    for module in root.modules():
        if rows := get_trainable_tokens(module):
            rows.settle(device)
            if isinstance(module, nn.Embedding):
                intercept(module, {nn.functional.embedding: rows.look_up})


def _probed(
    plan: Plan, stock: Any, layout: Layout, root: ModelWithLoss, modules: dict[str, nn.Module], table: ShardingTable
) -> ProbeResult:
    """Refuse what can be seen to be wrong with the plan, and probe the rest."""
    own = edits(plan, by_user=True)
    resolve_splits(own, root, modules, table, layout.tensor)
    check_pairing(own, modules, find_blocks(stock))
    check_fusions(own, modules)
    found = run_on_rank0("Engine", lambda: probe(stock, plan, layout))
    for remark in found.warnings:
        log.warning(remark)
    return found


def _silence_padding_guess(model: nn.Module) -> None:
    """Packed lanes have no mask, so transformers takes filler or an EOS at their end for forgotten padding."""
    for module in model.modules():
        if hasattr(module, "warn_if_padding_and_no_attention_mask"):
            vars(module)["warn_if_padding_and_no_attention_mask"] = lambda *args, **kwargs: None


def _tabulate(
    root: ModelWithLoss, stock: dict[torch.Tensor, list[str]], saved: set[str], source: WeightLoader, mesh: Mesh
) -> tuple[ShardingTable, dict[str, torch.Tensor]]:
    """The table, and the values of the tensors that came with one. `root` is left on the meta device."""
    present = tensors_with_names(root)
    saved = {*saved, *(path.removeprefix("model.") for path in root.state_dict())}
    if lost := [names[0] for tensor, names in stock.items() if tensor not in present and names[0] in saved]:
        raise Refusal(
            f"The plan's replacements drop {list_some(lost)}, so no stock model could be exported. "
            "Keep the old module or its parameters inside the new one."
        )
    table, given = {}, {}
    for tensor, paths in present.items():
        names = stock.get(tensor) or [path.removeprefix("model.") for path in paths]
        if tensor not in stock and tensor.is_meta:
            raise Refusal(
                f"{names[0]} is new and has no values. Make it on the CPU, not from the old module's tensors."
            )
        values = (source.values[name] for name in names if name in source.values)
        if (value := next(values, None) if tensor in stock else tensor) is not None:
            given[names[0]] = value
        entry = ParamSpec.replicated(names, tensor, paths[0], names[0] in saved, mesh.shape)
        is_cast = isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
        table[entry.name] = replace(entry, dtype=_kept_in(entry, source, root.dtype)) if is_cast else entry
    dtypes = {tensor: entry.dtype for tensor, entry in zip(present, table.values(), strict=True)}
    map_tensors(root, lambda tensor: torch.empty(tensor.shape, dtype=dtypes[tensor], device="meta"))
    return table, given


def _kept_in(entry: ParamSpec, source: WeightLoader, dtype: torch.dtype) -> torch.dtype:
    """A frozen weight has no master. But where an export must give it back, it isn't rounded."""
    may_round = source.adapters is not None or source.stored_dtypes.get(entry.name) == dtype
    return dtype if may_round and not entry.trains and entry.name not in source.in_fp32 else at_least_fp32(dtype)


def _feed(root: ModelWithLoss, stock: Any, found: ProbeResult, layout: Layout) -> MicroBatcher:
    assert layout.micro_batch_tokens is not None
    if not isinstance(root, CausalLMWithLoss):
        return SequentialMicroBatcher(layout.micro_batch_tokens, root.dtype)
    packing = _packing(stock, found.execution, layout.micro_batch_tokens)
    return TokenMicroBatcher(
        replace(packing, batch_multiple=root.tp_state.activations.batch_multiple), _limits(stock, found.max_positions)
    )


def _packing(model: Any, way: ExecutionConfig, budget: int) -> Packing:
    body = sum(count_parameters(model.get_submodule(name)) for name in find_blocks(model))
    target_cost = model.get_input_embeddings().weight.numel() / max(1, body) if way.backbone else 0.0
    return Packing(way.packing, budget, rotary_threshold(model.config), target_cost)


def _limits(model: Any, positions: int | None) -> InputLimits:
    inputs = inspect.signature(model.forward).parameters
    unsupported = {name for name in inputs if name != "use_cache" and any(part in name for part in _OTHER_INPUTS)}
    types = getattr(model.config, "type_vocab_size", vocabulary_size(model)) if "token_type_ids" in inputs else None
    return InputLimits(vocabulary_size(model), positions, frozenset(unsupported), types)
