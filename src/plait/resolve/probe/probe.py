"""The probe finds the fastest way to run a model that gives the stock numbers, by trying each on a tiny model."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, get_args

import torch
from torch import nn

from plait import fast_paths, seeds
from plait.config.layout import Layout, tensor_mesh_shape
from plait.data.packing import PackingMode
from plait.errors import Refusal, list_some
from plait.fast_paths import FastPath
from plait.kernels.attention import VARLEN_ATTENTION
from plait.kernels.experts import GROUPED_EXPERTS
from plait.kernels.recurrent.intercept import intercept_scans
from plait.models.adapters import Adapters
from plait.models.experts import find_experts, is_mixture
from plait.models.lora_targets import WITHOUT_EXPERTS
from plait.models.moe import has_balancing_loss
from plait.models.positions import position_limit
from plait.models.structure import candidate_backbones, find_blocks
from plait.models.tiny import make_tiny_model, short_chunks, silence_transformers
from plait.models.vision import NoImages, get_vision
from plait.names import enclosing
from plait.parallel.compile import count_block_parameters
from plait.parallel.context.apply import ContextSplit
from plait.parallel.pipeline.stage import StageDeps
from plait.parallel.recompute import disable_hf_checkpointing
from plait.plan.edits import Edit, Recompute, Replace, SplitPoint, TPRegion
from plait.plan.plan import Plan, edits, recomputed, replacements
from plait.resolve.probe.cache import cached
from plait.resolve.probe.cache_key import cache_key, has_own_behaviour
from plait.resolve.probe.context import OtherAxes, context_refusal, context_warnings, probe_context_parallel
from plait.resolve.probe.expert import expert_refusal, probe_expert_parallel
from plait.resolve.probe.last_layer import probe_last_layer
from plait.resolve.probe.pipeline import blocks_with_distinct_flags, pipeline_refusal, probe_pipeline
from plait.resolve.probe.prefixes import PrefixSharing, probe_prefix_sharing
from plait.resolve.probe.runner import CannotProbe, ExecutionConfig, ParityRunner, describe_adapters
from plait.resolve.probe.tensor import (
    TPResult,
    probe_tensor_nd,
    probe_tensor_parallel,
    probed_edits,
    skip_tensor_parallel,
    tensor_nd_refusal,
)
from plait.resolve.probe.tiling import probe_tiling
from plait.resolve.probe.token_mixing import find_distant_mixer

_CANDIDATES = [
    (VARLEN_ATTENTION, PackingMode.PACKED),
    ("sdpa", PackingMode.SHORT_PACKED),
    ("eager", PackingMode.SHORT_PACKED),
    (VARLEN_ATTENTION, PackingMode.PADDED),
    ("sdpa", PackingMode.PADDED),
    ("eager", PackingMode.PADDED),
    (VARLEN_ATTENTION, PackingMode.ALONE),
]
"""The pairs of attention and packing that are tried, from the fastest to the slowest."""
_NO_BALANCING_LOSS = (
    "The config has output_router_logits=true, but this model adds no balancing loss, or one with a coefficient of 0. "
    "Routers that have a selection bias are balanced by model.moe_router_bias_update_rate."
)
_NO_SEQUENCE_PARALLEL = "Sequence parallel is off: on this model it doesn't hold together with layout.context."


@dataclass(frozen=True)
class ProbeResult:
    """How a model may be run under a layout. It is plain data, so ranks can share it and the cache can store it."""

    execution: ExecutionConfig
    max_positions: int | None
    tensor: TPResult
    stage_deps: StageDeps = field(default_factory=StageDeps)
    warnings: list[str] = field(default_factory=list)
    """They say which fast paths and splits are off, and why."""
    skip_reason: str | None = None
    """Why no fast path could be tried, if none could."""
    block_parameters: int | None = None
    """The size of the full model's blocks. `plait check` compiles and fuses its tiny model as the full one would be."""
    context: ContextSplit = field(default_factory=ContextSplit)
    tiled: frozenset[str] = frozenset()
    """The classes of the modules that may run in tiles of any size. It is empty unless the layout has tiles."""
    ignores_zero_token_types: bool = False
    """Whether `token_type_ids` of zeros are as good as none, as where only images have another type."""
    prefixes: PrefixSharing = field(default_factory=PrefixSharing)
    only_at_targets: frozenset[str] = frozenset()
    """The linear layers that the built-in loss needs only where they predict targets, by name in the last layer."""


_CACHED_TYPES = (
    ProbeResult,
    ExecutionConfig,
    PackingMode,
    TPResult,
    TPRegion,
    StageDeps,
    ContextSplit,
    PrefixSharing,
    *get_args(Edit),
)


def cached_probe(model: Any, plan: Plan, layout: Layout, adapters: Adapters | None = None) -> ProbeResult:
    """Return what `probe` would, from the disk if an earlier run has probed the same model in the same way."""
    intercept_scans(model)  # the key names the model's functions, so they must be the same before and after a probe
    key = cache_key(model, plan, layout, (_CANDIDATES, adapters and describe_adapters(adapters)))
    return cached(key, _CACHED_TYPES, lambda: probe(model, plan, layout, adapters), lambda found: not found.skip_reason)


def probe(model: Any, plan: Plan, layout: Layout, adapters: Adapters | None = None) -> ProbeResult:
    """Try the fast paths, splits, split points and recompute on a tiny copy of `model`, which may be on meta."""
    if isinstance(model, nn.Sequential):
        if layout.context > 1:
            raise context_refusal(model, layout, "it has no tokens to shard")
        tensor = _skip_tensor_probe(model, plan, layout, "an nn.Sequential has no config to build a tiny model from")
        return ProbeResult(ExecutionConfig(), None, tensor, warnings=tensor.warnings)
    tiny = tiny_model_for(model, plan, layout)
    positions = position_limit(model, tiny)
    try:
        with parity_runner(model, tiny, plan, adapters) as runner:
            replaced = [name for name, edit in edits(plan, by_user=True) if isinstance(edit, Replace)]
            if name := find_distant_mixer(runner, replaced):
                raise CannotProbe(f"the plan's replacement of {name} works otherwise on long rows than on short ones")
            execution = _fastest_execution(runner)
            # With images even the slowest way needs proof, since the tower's call is intercepted.
            if get_vision(model) and execution == ExecutionConfig() and (fault := runner.fault(execution)):
                raise NoImages(f"This model can't be given images: with them {fault}. Train it on text alone.")
            if has_balancing_loss(model) and not runner.matches(execution):
                raise _balancing_refusal("this model doesn't let plait compute row by row")
            if adapters and adapters.stacks and execution.experts != GROUPED_EXPERTS:
                raise _lora_refusal(f"with them {runner.fault(replace(execution, experts=GROUPED_EXPERTS))}")
            probe_expert_parallel(model, layout, runner, execution)
            stage_deps = probe_pipeline(layout, runner, execution)
            probe_tensor = probe_tensor_nd if tensor_mesh_shape(layout) else probe_tensor_parallel
            tensor = probe_tensor(model, plan, replace(layout, expert=1, context=1), runner, execution)
            if recomputed(plan):
                _check_recompute(runner, execution, plan)
            proven = [*probed_edits(plan, layout, tensor), *runner.recompute_edits(recomputed(plan))]
            others = OtherAxes(replace(layout, sequence_parallel=tensor.sequence_parallel), proven, stage_deps)
            context, keeps_sequence_parallel = probe_context_parallel(model, runner, execution, others)
            if tensor.sequence_parallel and not keeps_sequence_parallel:
                tensor = replace(tensor, sequence_parallel=False, warnings=[*tensor.warnings, _NO_SEQUENCE_PARALLEL])
            tiled, untiled = probe_tiling(plan, layout, tensor, runner, execution)
            prefixes = probe_prefix_sharing(runner, execution, others)
            only_at_targets = probe_last_layer(model, runner, execution, others, replaced)
            ignores_zeros = runner.ignores_zero_token_types()
            idle = [_NO_BALANCING_LOSS] if has_balancing_loss(model) and not runner.adds_balancing_loss else []
    except CannotProbe as reason:
        if get_vision(model):
            raise NoImages(f"This model can't be given images: they can't be probed, since {reason}.") from None
        if has_balancing_loss(model):
            raise _balancing_refusal(f"can't be probed: {reason}") from None
        if adapters and adapters.stacks:
            raise _lora_refusal(f"they can't be probed, since {reason}") from None
        if layout.expert > 1:
            raise expert_refusal(model, layout, f"it can't be probed, since {reason}") from None
        if layout.context > 1:
            raise context_refusal(model, layout, f"it can't be probed, since {reason}") from None
        if layout.pipeline > 1:
            raise pipeline_refusal(layout, f"no cut can be probed, since {reason}") from None
        tensor = _skip_tensor_probe(model, plan, layout, str(reason))
        warning = f"No fast path is on, and rows run {ExecutionConfig.packing.value}: {reason}."
        return ProbeResult(
            ExecutionConfig(),
            positions,
            tensor,
            warnings=[warning, *tensor.warnings],
            skip_reason=str(reason),
            block_parameters=count_block_parameters(model),
            prefixes=PrefixSharing(f"the model can't be probed: {reason}"),
        )
    warnings = [*_slow_path_warnings(model, execution), *idle, *tensor.warnings, *context_warnings(context), *untiled]
    return ProbeResult(
        execution,
        positions,
        tensor,
        stage_deps,
        warnings,
        block_parameters=count_block_parameters(model),
        context=context,
        tiled=tiled,
        ignores_zero_token_types=ignores_zeros,
        prefixes=prefixes,
        only_at_targets=only_at_targets,
    )


def record_fast_paths(model: Any, result: ProbeResult) -> None:
    """Record the fast paths that an engine built on this result takes, and why it leaves the others out."""
    execution = result.execution
    taken = {
        FastPath.PACKING: execution.packing in (PackingMode.PACKED, PackingMode.SHORT_PACKED),
        FastPath.ATTENTION_BY_ROW: execution.attention == VARLEN_ATTENTION,
        FastPath.CHUNKED_HEAD: execution.backbone is not None,
    }
    if is_mixture(model):
        taken[FastPath.GROUPED_EXPERTS] = execution.experts == GROUPED_EXPERTS
    reason = (
        f"it can't be probed: {result.skip_reason}"
        if result.skip_reason
        else "the probe finds that this model doesn't allow it"
    )
    for path, is_taken in taken.items():
        if fast_paths.applies(path, None if is_taken else reason):
            fast_paths.record_run(path)


def tiny_model_for(model: Any, plan: Plan, layout: Layout) -> Any | None:
    intercept_scans(model)
    return make_tiny_model(model, needs=required_modules(model, plan, layout))


def required_modules(model: Any, plan: Plan, layout: Layout) -> list[str]:
    """Return the names of the modules that a tiny model must keep to stand for `model` under this plan."""
    names = _distinctly_edited_modules(model, plan)
    return names + blocks_with_distinct_flags(model) if layout.pipeline > 1 else names


@contextmanager
def parity_runner(model: Any, tiny: Any | None, plan: Plan, adapters: Adapters | None = None) -> Iterator[ParityRunner]:
    """Set up for trials on the tiny model, or raise `CannotProbe` if none can be made."""
    with (
        silence_transformers(),
        short_chunks(model),
        seeds.keyed("probe"),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        yield ParityRunner(_check_tiny_model(model, tiny), replacements(plan), adapters)


def _skip_tensor_probe(model: Any, plan: Plan, layout: Layout, reason: str) -> TPResult:
    if tensor_mesh_shape(layout):
        raise tensor_nd_refusal(layout, f"no split can be probed, since {reason}")
    return skip_tensor_parallel(model, plan, layout, reason)


def _lora_refusal(reason: str) -> Refusal:
    return Refusal(
        f"LoRA on routed experts needs grouped products, but {reason}. "
        f"Set {WITHOUT_EXPERTS} to adapt only the linear layers."
    )


def _balancing_refusal(which: str) -> Refusal:
    return Refusal(
        f"The config adds the experts' balancing loss, which {which}. Set model.config.output_router_logits=false."
    )


def _distinctly_edited_modules(model: Any, plan: Plan) -> list[str]:
    """Return the first block for each way in which the user edits a block, or leaves it alone.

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


def _check_tiny_model(model: Any, tiny: Any | None) -> Any:
    if tiny is None:
        raise CannotProbe("the model can't be shrunk to a tiny one to try them on")
    if name := find_altered_module(model, tiny):
        raise CannotProbe(f"{name} isn't as the config builds it (a plan's replace can be probed)")
    disable_hf_checkpointing(tiny)
    return tiny


def find_altered_module(model: Any, tiny: Any) -> str | None:
    """Return the first module with a class, hook, `forward` or kernel that a model built from the config lacks."""
    known = {type(module) for module in tiny.modules()}
    for name, module in model.named_modules():
        if type(module) not in known or has_own_behaviour(module):
            return name or "the model"
    return None


def _fastest_execution(runner: ParityRunner) -> ExecutionConfig:
    chunked = [ExecutionConfig(backbone=backbone) for backbone in candidate_backbones(runner.tiny)]
    experts = GROUPED_EXPERTS if find_experts(runner.tiny) else ExecutionConfig.experts
    # Most models allow all fast paths, so those are tried together first.
    if chunked and runner.matches(fastest := ExecutionConfig(*_CANDIDATES[0], chunked[0].backbone, experts)):
        return fastest
    unpacked = next(filter(runner.matches, chunked), ExecutionConfig())
    candidates = (replace(unpacked, attention=attention, packing=packing) for attention, packing in _CANDIDATES)
    packed = next(filter(runner.matches, candidates), unpacked)
    grouped = replace(packed, experts=experts)
    return grouped if grouped != packed and runner.matches(grouped) else packed


def _slow_path_warnings(model: Any, execution: ExecutionConfig) -> list[str]:
    warnings = []
    if execution.backbone is None:
        warnings.append("The head can't be run in chunks on this model, so whole logits are computed.")
    if execution.packing in (PackingMode.PADDED, PackingMode.ALONE):
        warnings.append(f"Packing changes this model's numbers, so rows run {execution.packing.value}.")
    if execution.experts != GROUPED_EXPERTS and is_mixture(model):
        warnings.append("Grouped products can't run this model's experts, so its own code does, which is slower.")
    return warnings


def _check_recompute(runner: ParityRunner, execution: ExecutionConfig, plan: Plan) -> None:
    if not runner.matches_with_recompute(execution, recomputed(plan)):
        own = [name for name, edit in edits(plan, by_user=True) if edit == Recompute()]
        raise Refusal(
            f"Recomputing {list_some(own)}, as the plan does, would change the gradients. "
            "Recompute only blocks or modules inside them, and none that alters state."
            if own
            else "Recompute would change this model's gradients: its blocks alter state that they share. "
            "Set layout.recompute=0."
        )
