"""Finding how a model's sequences can be sharded over context ranks, by trying the ways from the leanest on."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from plait.config.layout import Layout
from plait.errors import Refusal
from plait.kernels.attention import VARLEN_ATTENTION
from plait.kernels.recurrent.intercept import mixes_tokens_in_scans
from plait.parallel.context.apply import ContextSplit
from plait.resolve.probe.runner import ExecutionConfig, ParityRunner


class NoContextParallel(Refusal):
    """The model doesn't allow the layout's `context`, and may run with 1."""


def probe_context_parallel(
    model: Any, layout: Layout, runner: ParityRunner, execution: ExecutionConfig
) -> ContextSplit:
    """Two ranks stand for any number, since a model's own code never learns how many there are."""
    if layout.context == 1:
        return ContextSplit()
    for split in _candidates(runner, execution):
        if not (fault := runner.fault(execution, layout=Layout(context=2), context=split)):
            return split
    raise context_refusal(model, layout, f"with its tokens on two ranks {fault}")


def _candidates(runner: ParityRunner, execution: ExecutionConfig) -> Iterator[ContextSplit]:
    children = [child for name in runner.blocks for child in runner.modules[name].children()]
    recurrent = frozenset(type(child).__name__ for child in children if mixes_tokens_in_scans(child))
    if execution.attention == VARLEN_ATTENTION:
        yield ContextSplit(True, recurrent)
    yield ContextSplit(False, recurrent.union(type(child).__name__ for child in children if _attends(child)))


def _attends(module: nn.Module) -> bool:
    return "attention" in type(module).__name__.lower()


def context_refusal(model: Any, layout: Layout, reason: str) -> Refusal:
    name = getattr(getattr(model, "config", None), "model_type", type(model).__name__)
    return NoContextParallel(
        f"layout.context={layout.context} can't be used with this {name} model: {reason}. "
        "Set layout.context=1; layout.recompute=1 and layout.offload_activations=true fit longer rows on any model."
    )
