"""Finding out whether rows that begin alike may compute those tokens once."""

from dataclasses import dataclass, replace

from plait.config.layout import Layout, tensor_mesh_shape
from plait.data.packing import PackingMode
from plait.kernels.attention import VARLEN_ATTENTION
from plait.kernels.recurrent.intercept import mixes_tokens_in_scans
from plait.resolve.probe.context import OtherAxes
from plait.resolve.probe.runner import ExecutionConfig, ParityRunner


@dataclass(frozen=True)
class PrefixSharing:
    skip_reason: str | None = "layout.share_prefixes isn't on"
    draws_randomly: bool = False
    """Whether the model has dropout or noise when it trains. Rows would then share their random numbers too."""


def probe_prefix_sharing(runner: ParityRunner, execution: ExecutionConfig, others: OtherAxes) -> PrefixSharing:
    if not others.layout.share_prefixes:
        return PrefixSharing()
    if reason := _why_impossible(runner, execution, others.layout):
        return PrefixSharing(reason)
    layout = replace(others.layout, expert=1)
    stage_deps = others.stage_deps if layout.pipeline > 1 else None
    if fault := runner.on_shared_prefixes().fault(execution, others.edits, layout, stage_deps):
        return PrefixSharing(f"with them {fault}")
    return PrefixSharing(None, runner.draws_randomly())


def _why_impossible(runner: ParityRunner, execution: ExecutionConfig, layout: Layout) -> str | None:
    if layout.context > 1:
        return "the layout has a context axis"
    if tensor_mesh_shape(layout):
        return f"the layout has layout.tensor_mode={layout.tensor_mode}"
    if mixes_tokens_in_scans(runner.tiny):
        return "the model has recurrent layers"
    if (execution.attention, execution.packing) != (VARLEN_ATTENTION, PackingMode.PACKED):
        return "the model's rows can't be packed end to end for varlen attention"
    return None
