"""Finding the fastest way to run a model that gives the stock numbers, by trying each way on its twin."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from plait import compat, fast_paths, seeds
from plait.config.layout import Layout, tensor_mesh_shape
from plait.data.packing import PackingMode
from plait.errors import Refusal, list_some
from plait.fast_paths import FastPath
from plait.kernels.attention import VARLEN_ATTENTION
from plait.models.moe import has_balancing_loss
from plait.models.positions import position_limit
from plait.models.structure import candidate_backbones, find_blocks
from plait.models.tiny import make_tiny_model, short_chunks, silence_transformers
from plait.names import enclosing
from plait.parallel.compile import count_block_parameters
from plait.parallel.pipeline.stage import StageDeps
from plait.parallel.recompute import checkpoint_modules, disable_hf_checkpointing
from plait.plan.edits import Recompute, Replace, SplitPoint
from plait.plan.plan import Plan, edits, recomputed, replacements
from plait.resolve.probe.pipeline import blocks_with_distinct_flags, pipeline_refusal, probe_pipeline
from plait.resolve.probe.runner import CannotProbe, ExecutionConfig, ParityRunner
from plait.resolve.probe.tensor import (
    TPResult,
    probe_tensor_nd,
    probe_tensor_parallel,
    skip_tensor_parallel,
    tensor_nd_refusal,
)

_WAYS = [
    (VARLEN_ATTENTION, PackingMode.PACKED),
    ("sdpa", PackingMode.SHORT_PACKED),
    ("eager", PackingMode.SHORT_PACKED),
    ("sdpa", PackingMode.PADDED),
    ("eager", PackingMode.PADDED),
]


@dataclass(frozen=True)
class ProbeResult:
    execution: ExecutionConfig
    max_positions: int | None
    tensor: TPResult
    stage_deps: StageDeps = field(default_factory=StageDeps)
    warnings: list[str] = field(default_factory=list)
    """The fast paths and splits that are off, and why."""
    skip_reason: str | None = None
    """Why no fast path could be tried."""
    block_parameters: int | None = None
    """Of the probed model, so that a twin with these findings is compiled if that would be."""


def probe(model: Any, plan: Plan, layout: Layout) -> ProbeResult:
    """`model` is stock and may be on the meta device."""
    if isinstance(model, nn.Sequential):
        splitting = _unsplit(model, plan, layout, "an nn.Sequential has no config to build a toy from")
        return ProbeResult(ExecutionConfig(), None, splitting, warnings=splitting.warnings)
    twin = tiny_model_for(model, plan, layout)
    positions = position_limit(model, twin)
    try:
        with parity_runner(model, twin, plan) as trial:
            way = _fastest(trial)
            if has_balancing_loss(model) and not trial.matches(way):
                raise _cannot_balance("this model doesn't let plait compute row by row")
            crossing = probe_pipeline(layout, trial, way)
            splitting = (probe_tensor_nd if tensor_mesh_shape(layout) else probe_tensor_parallel)(
                model, plan, layout, trial, way
            )
            if recomputed(plan):
                _check_recompute(trial, way, plan)
    except CannotProbe as reason:
        if has_balancing_loss(model):
            raise _cannot_balance(f"can't be probed: {reason}") from None
        if layout.pipeline > 1:
            raise pipeline_refusal(layout, f"no cut can be probed, since {reason}") from None
        splitting = _unsplit(model, plan, layout, str(reason))
        remark = f"No fast path is on, and rows run {ExecutionConfig.packing.value}: {reason}."
        return ProbeResult(
            ExecutionConfig(), positions, splitting, warnings=[remark, *splitting.warnings], skip_reason=str(reason)
        )
    remarks = [*_remarks(way), *splitting.warnings]
    return ProbeResult(way, positions, splitting, crossing, remarks, block_parameters=count_block_parameters(model))


def record_fast_paths(found: ProbeResult) -> None:
    """Of an engine that is built on these findings."""
    way = found.execution
    taken = {
        FastPath.PACKING: way.packing in (PackingMode.PACKED, PackingMode.SHORT_PACKED),
        FastPath.ATTENTION_BY_ROW: way.attention == VARLEN_ATTENTION,
        FastPath.CHUNKED_HEAD: way.backbone is not None,
    }
    reason = (
        f"it can't be probed: {found.skip_reason}"
        if found.skip_reason
        else "the probe finds that this model doesn't allow it"
    )
    for path, is_taken in taken.items():
        if fast_paths.applies(path, None if is_taken else reason):
            fast_paths.record_run(path)


def tiny_model_for(model: Any, plan: Plan, layout: Layout) -> Any | None:
    return make_tiny_model(model, needs=required_modules(model, plan, layout))


def required_modules(model: Any, plan: Plan, layout: Layout) -> list[str]:
    return _telling_modules(model, plan) + blocks_with_distinct_flags(model) * (layout.pipeline > 1)


@contextmanager
def parity_runner(model: Any, twin: Any | None, plan: Plan) -> Iterator[ParityRunner]:
    """Raises `CannotProbe` if nothing can be tried."""
    with (
        silence_transformers(),
        short_chunks(model),
        seeds.keyed("probe"),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        yield ParityRunner(_as_built(model, twin), replacements(plan))


def _unsplit(model: Any, plan: Plan, layout: Layout, reason: str) -> TPResult:
    if tensor_mesh_shape(layout):
        raise tensor_nd_refusal(layout, f"no split can be probed, since {reason}")
    return skip_tensor_parallel(model, plan, layout, reason)


def _cannot_balance(which: str) -> Refusal:
    return Refusal(
        f"The config adds the experts' balancing loss, which {which}. Set model.config.output_router_logits=false."
    )


def _telling_modules(model: Any, plan: Plan) -> list[str]:
    """The modules that the twin needs: the first block for each way in which the user edits one, or leaves it be.

    A factory may do something else for each module, so every block with a replacement is one of a kind.
    """
    blocks = find_blocks(model)
    by_block: dict[str, list[tuple[str, Any]]] = {block: [] for block in blocks}
    for name, edit in edits(plan, by_user=True):
        if not isinstance(edit, Recompute | SplitPoint):
            block = enclosing(name, blocks) or name
            by_block.setdefault(block, []).append(
                (name if isinstance(edit, Replace) else name.removeprefix(block), edit)
            )
    return list({tuple(own): block for block, own in reversed(by_block.items())}.values())


def _as_built(model: Any, twin: Any | None) -> Any:
    if twin is None:
        raise CannotProbe("the model can't be shrunk to a toy to try them on")
    if name := find_altered_module(model, twin):
        raise CannotProbe(f"{name} isn't as the config builds it (a plan's replace can be probed)")
    disable_hf_checkpointing(twin)
    return twin


def find_altered_module(model: Any, twin: Any) -> str | None:
    known = {type(module) for module in twin.modules()}
    for name, module in model.named_modules():
        if type(module) not in known or compat.has_hooks(module) or "forward" in vars(module):
            return name or "the model"
    return None


def _fastest(trial: ParityRunner) -> ExecutionConfig:
    body = next(
        (body for body in candidate_backbones(trial.tiny) if trial.matches(ExecutionConfig(backbone=body))), None
    )
    stock = ExecutionConfig(backbone=body)
    ways = (replace(stock, attention=attention, packing=arrangement) for attention, arrangement in _WAYS)
    return next(filter(trial.matches, ways), stock)


def _remarks(way: ExecutionConfig) -> list[str]:
    remarks = []
    if way.backbone is None:
        remarks.append("The head can't be run in chunks on this model, so whole logits are computed.")
    if way.packing in (PackingMode.PADDED, PackingMode.ALONE):
        remarks.append(f"Packing changes this model's numbers, so rows run {way.packing.value}.")
    return remarks


def _check_recompute(trial: ParityRunner, way: ExecutionConfig, plan: Plan) -> None:
    # The twin has fewer blocks, so each stands for all of its class.
    kinds = {type(trial.modules[name]) for name in recomputed(plan) if name in trial.modules}
    checkpoint_modules([module for module in trial.tiny.modules() if type(module) in kinds], trial.dtype)
    if not trial.matches(way):
        own = [name for name, edit in edits(plan, by_user=True) if edit == Recompute()]
        raise Refusal(
            f"Recomputing {list_some(own)}, as the plan does, would change the gradients. Recompute "
            "only blocks or modules "
            "inside them, and none that alters state."
            if own
            else "Recompute would change this model's gradients: its blocks alter state that they share. "
            "Set layout.recompute=0."
        )
