"""Building a rank's model: edit it and parallelize it on the meta device, and only then load its weights."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from plait import fast_paths
from plait.data.batch import InputLimits
from plait.data.images.rows import image_keys
from plait.data.packing import MicroBatcher, Packing, RowCost, TokenMicroBatcher
from plait.data.sequential import SequentialMicroBatcher
from plait.distributed.memory import with_oom_advice
from plait.distributed.mesh import Mesh
from plait.engine.magnitudes import init_magnitudes
from plait.engine.weights import allocate, load_weights
from plait.fast_paths import FastPath
from plait.kernels.attention import VARLEN_ATTENTION
from plait.kernels.fp64 import at_least_fp32
from plait.models.positions import rotary_threshold
from plait.models.source import WeightLoader
from plait.models.structure import (
    get_tensor,
    map_tensors,
    meta_copy,
    output_size,
    vocabulary_size,
)
from plait.models.vision import why_no_images
from plait.parallel.compile import count_block_parameters, should_compile
from plait.parallel.model import CausalLMWithLoss, ModelWithLoss
from plait.parallel.parallelize import ParallelConfig, ParallelModel, parallelize
from plait.parallel.pipeline.partition import split_point_indices
from plait.parallel.replace import EditedModel, edit_model
from plait.plan.plan import edits, replacements, split_points
from plait.resolve.probe.probe import ProbeResult, record_fast_paths
from plait.resolve.resolve import Resolved
from plait.resolve.row_cost import row_cost, row_flops

# A batch with an input whose name contains one of these is refused, since ignoring it would change the result.
_UNSUPPORTED_INPUTS = (
    "embeds",
    "pixel_values",
    "input_features",
    "input_values",
    "video",
    "audio",
    "encoder_",
    "past_key_values",
    "cache",
    "head_mask",
)


def build(resolved: Resolved, heads: Mapping[str, nn.Module], mesh: Mesh, seed: int, dropout: bool) -> ParallelModel:
    """Return this rank's share of the model, with its weights loaded."""
    source, plan, layout, probe = resolved.source, resolved.plan, resolved.layout, resolved.probe
    hf_model, dtype = source.hf_model, resolved.device.dtype
    edited = edit_model(meta_copy(hf_model), source.adapters, replacements(plan), heads, seed)
    in_memory = _values_in_memory(edited, source)
    _move_to_meta(edited, source, dtype)

    if not isinstance(hf_model, nn.Sequential):
        record_fast_paths(hf_model, probe)
    compiles = probe.execution.attention == VARLEN_ATTENTION and should_compile(
        hf_model, layout, dtype, mesh.device.type, probe.block_parameters
    )
    config = ParallelConfig(
        mesh,
        replace(layout, sequence_parallel=probe.tensor.sequence_parallel),
        dtype,
        edits=edits(plan),
        attention=probe.execution.attention,
        backbone=probe.execution.backbone,
        experts=probe.execution.experts,
        split_points=split_point_indices(split_points(plan), hf_model, layout),
        stage_deps=probe.stage_deps,
        context=probe.context,
        tiled=probe.tiled,
        only_at_targets=probe.only_at_targets,
        block_parameters=probe.block_parameters or count_block_parameters(hf_model),
        dropout=dropout,
        compile=compiles,
        in_fp32=source.in_fp32,
        quantization=source.quantization,
    )
    model = parallelize(edited, config)

    magnitudes = [name for name in source.adapters.magnitudes if name not in in_memory] if source.adapters else []
    loaded = {name: spec for name, spec in model.table.items() if name not in magnitudes}
    with with_oom_advice():
        allocate(model.root, mesh.device, model.placeholders, model.data_parallel.on_allocated)
        load_weights(model.root, loaded, mesh, source, in_memory, seed)
        init_magnitudes(model.root, model.table, mesh, magnitudes)
    return model


def _values_in_memory(edited: EditedModel, source: WeightLoader) -> dict[str, torch.Tensor]:
    """Return the values that come from no file: those of new tensors, LoRA's, and those of a model already built."""
    values = {}
    for path, names in edited.names.items():
        if path in edited.new:
            values[names[0]] = get_tensor(edited.tree, path)
        elif known := [name for name in names if name in source.values]:
            values[names[0]] = source.values[known[0]]
    return values


def _move_to_meta(edited: EditedModel, source: WeightLoader, dtype: torch.dtype) -> None:
    """Drop all values, and give each tensor the dtype that it will be stored in."""
    names = {get_tensor(edited.tree, path): names[0] for path, names in edited.names.items()}

    def on_meta(tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty(tensor.shape, dtype=_storage_dtype(names[tensor], tensor, source, dtype), device="meta")

    map_tensors(edited.tree, on_meta)


def _storage_dtype(name: str, tensor: torch.Tensor, source: WeightLoader, dtype: torch.dtype) -> torch.dtype:
    """A frozen weight needs no master copy. But it isn't rounded where an export has to give it back exactly."""
    if not (isinstance(tensor, nn.Parameter) and tensor.is_floating_point()):
        # A buffer that is stored narrow loses nothing by staying so, and then needs no cast for each pass.
        is_narrow = source.stored_dtypes.get(name) == dtype and name not in source.in_fp32
        return dtype if is_narrow and not isinstance(source.hf_model, nn.Sequential) else tensor.dtype
    may_round = source.adapters is not None or source.stored_dtypes.get(name) == dtype or name in source.rounded
    return dtype if may_round and not tensor.requires_grad and name not in source.in_fp32 else at_least_fp32(dtype)


def make_batcher(resolved: Resolved, root: ModelWithLoss) -> MicroBatcher:
    """Return what turns batches into the micro-batches that this model takes."""
    hf_model, probe, layout = resolved.source.hf_model, resolved.probe, resolved.layout
    assert layout.micro_batch_tokens is not None
    if not isinstance(root, CausalLMWithLoss):
        return SequentialMicroBatcher(layout.micro_batch_tokens, root.dtype)
    assert layout.zero is not None
    exchanges_tokens = layout.context % layout.expert > 0  # otherwise context ranks alone share the experts
    packing = Packing(
        probe.execution.packing,
        layout.micro_batch_tokens,
        rotary_threshold(hf_model.config),
        batch_multiple=root.tp_state.activations.batch_multiple,
        cost=row_cost(resolved.stats, probe.execution, exchanges_tokens, layout),
        in_lockstep=layout.zero >= 2 or layout.offload in ("parameters", "auto") or exchanges_tokens,
        is_pipelined=layout.pipeline > 1,
    )
    head = hf_model.get_input_embeddings().weight.numel() if probe.execution.backbone else 0
    linear_cost = RowCost(head / max(1, count_block_parameters(hf_model)))
    shares = fast_paths.applies(FastPath.SHARED_PREFIXES, probe.prefixes.skip_reason)
    limits = _input_limits(hf_model, probe)
    return TokenMicroBatcher(
        packing, limits, linear_cost, bool(root.heads), shares, probe.prefixes.draws_randomly, row_flops(resolved.stats)
    )


def _input_limits(hf_model: Any, probe: ProbeResult) -> InputLimits:
    inputs, vocabulary = inspect.signature(hf_model.forward).parameters, vocabulary_size(hf_model)
    unsupported = {name for name in inputs if name != "use_cache" and any(part in name for part in _UNSUPPORTED_INPUTS)}
    token_types = getattr(hf_model.config, "type_vocab_size", vocabulary) if "token_type_ids" in inputs else None
    images = image_keys(hf_model)
    no_tower = "It was built with images=False." if "pixel_values" in inputs else InputLimits.why_no_images
    return InputLimits(
        vocabulary,
        probe.max_positions,
        frozenset(unsupported.difference(images.inputs if images else ())),
        token_types,
        output_size(hf_model),
        probe.ignores_zero_token_types,
        images,
        why_no_images(hf_model) or no_tower,
    )
