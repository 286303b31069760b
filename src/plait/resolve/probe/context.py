"""Finding how a model's sequences can be sharded over context ranks, by trying the ways from the leanest on."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from plait.config.layout import Layout
from plait.data.packing import PackingMode
from plait.errors import Refusal, list_some
from plait.kernels.attention import VARLEN_ATTENTION
from plait.models.mixer_sizes import is_depthwise
from plait.parallel.context.apply import ContextSplit
from plait.parallel.pipeline.stage import StageDeps
from plait.plan.edits import Edits
from plait.resolve.probe.runner import ExecutionConfig, ParityRunner
from plait.resolve.probe.tensor import block_child
from plait.resolve.probe.token_mixing import find_token_mixing


class NoContextParallel(Refusal):
    """The model doesn't allow the layout's `context`, and may run with 1."""


@dataclass(frozen=True)
class OtherAxes:
    """What has been proven without context ranks, and must hold with them too."""

    layout: Layout
    edits: Edits
    stage_deps: StageDeps


def probe_context_parallel(
    model: Any, runner: ParityRunner, execution: ExecutionConfig, others: OtherAxes
) -> tuple[ContextSplit, bool]:
    """Return the leanest split that holds, and whether sequence parallel stays on with it.

    Two ranks stand for any number, since a model's own code never learns how many there are.
    """
    layout = others.layout
    if layout.context == 1:
        return ContextSplit(), layout.sequence_parallel
    together = replace(layout, context=2, expert=min(2, layout.expert), data=None, replicas=1)
    is_alone = together.ranks == 2 and layout.expert == 1 and not others.edits
    stage_deps = others.stage_deps if layout.pipeline > 1 else None
    alone, combined = None, None
    for split in _distinct(_candidates(runner, execution)):
        if alone := _fault_alone(runner, execution, split):
            continue
        for sequence_parallel in dict.fromkeys([layout.sequence_parallel, False]):
            tried = replace(together, sequence_parallel=sequence_parallel)
            if is_alone or not (combined := runner.fault(execution, others.edits, tried, stage_deps, split)):
                return split, sequence_parallel
    if combined:
        raise _combination_refusal(model, others, combined)
    raise context_refusal(model, layout, f"with its tokens on two ranks {alone}")


def _fault_alone(runner: ParityRunner, execution: ExecutionConfig, split: ContextSplit) -> str | None:
    layout = Layout(context=2)
    if fault := runner.fault(execution, layout=layout, context=split):
        return fault
    if execution.packing in (PackingMode.PADDED, PackingMode.ALONE):
        return None
    padded = replace(execution, packing=PackingMode.PADDED)  # as a batch with its own positions is
    fault = runner.fault(padded, layout=layout, context=split)
    return fault if fault and runner.matches(padded) else None


def _candidates(runner: ParityRunner, execution: ExecutionConfig) -> Iterator[ContextSplit]:
    """Yield those first that gather the least. Most models take the first, and are never traced."""
    is_varlen = execution.attention == VARLEN_ATTENTION
    if is_varlen:
        yield ContextSplit()
    for exchanges_attention in [True, False] if is_varlen else [False]:
        mixing = find_token_mixing(runner, exchanges_attention)
        # Recurrent layers may exchange inside their scans.
        others = [name for name in mixing.mixers if not _is_recurrent(runner.tiny.get_submodule(name))]
        # A mixer may need more than its first input whole, which the module around it then computes.
        outer = [block_child(name, runner.blocks) for name in mixing.mixers]
        for names in (others, mixing.mixers, outer):
            gathered = frozenset(type(runner.tiny.get_submodule(name)).__name__ for name in names)
            if exchanges_attention:
                yield ContextSplit(True, gathered)
            yield ContextSplit(False, gathered, exchanges_attention, mixing.token_dim)


def _is_recurrent(module: nn.Module) -> bool:
    """Attention may have short convolutions too, but inside modules of their own."""
    return any(map(is_depthwise, module.children()))


def _distinct(splits: Iterable[ContextSplit]) -> Iterator[ContextSplit]:
    seen = set()
    for split in splits:
        if split not in seen:
            seen.add(split)
            yield split


def context_warnings(split: ContextSplit) -> list[str]:
    if not split.gathered:
        return []
    return [
        f"Every context rank runs {list_some(sorted(split.gathered))} on whole rows, since the probe finds no exact "
        "way on shards. There layout.context saves neither time nor memory, and layout.tensor may save both."
    ]


def context_refusal(model: Any, layout: Layout, reason: str) -> Refusal:
    return NoContextParallel(
        f"layout.context={layout.context} can't be used with this {_type_of(model)} model: {reason}. "
        "Set layout.context=1; layout.recompute=1 and layout.offload_activations=true fit longer rows on any model."
    )


def _combination_refusal(model: Any, others: OtherAxes, fault: str) -> Refusal:
    layout = others.layout
    axes = [f"layout.{axis}" for axis in ("tensor", "pipeline", "expert") if getattr(layout, axis) > 1]
    return NoContextParallel(
        f"layout.context={layout.context} works with this {_type_of(model)} model, but not together with "
        f"{' and '.join(axes) or 'the modules that are recomputed or fused'}: {fault}. "
        f"Set layout.context=1, or else {' '.join(f'{axis}=1' for axis in axes) or 'layout.recompute=0'}."
    )


def _type_of(model: Any) -> str:
    return getattr(getattr(model, "config", None), "model_type", type(model).__name__)
