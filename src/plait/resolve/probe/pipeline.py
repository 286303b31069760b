"""Probing whether a model can be split into pipeline stages, and which parameters outside the blocks each one needs."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from plait import compat
from plait.config.layout import Layout, suggest_fewer_stages
from plait.errors import Refusal
from plait.kernels.fp64 import force_fp64
from plait.models.structure import find_layers
from plait.names import block_glob, enclosing
from plait.parallel.pipeline.p2p import FlatTree
from plait.parallel.pipeline.stage import StageDeps
from plait.resolve.probe.runner import ExecutionConfig, ParityRunner


def probe_pipeline(layout: Layout, runner: ParityRunner, execution: ExecutionConfig) -> StageDeps:
    """The tiny model is split after every block, so the answer holds wherever the real one is split."""
    if layout.pipeline == 1:
        return StageDeps()
    traced = _trace_dependencies(runner)
    stages = Layout(pipeline=layout.pipeline, pipeline_schedule=layout.pipeline_schedule)
    for stage_deps in (replace(traced, sends_all=False), traced):
        if runner.fault(execution, layout=stages, stage_deps=stage_deps) is None:
            return stage_deps
    raise pipeline_refusal(
        layout, "its blocks share state that a cut would lose, or don't each run once, in their order"
    )


def pipeline_refusal(layout: Layout, reason: str) -> Refusal:
    return Refusal(
        f"layout.pipeline={layout.pipeline} can't be used with this model: {reason}. "
        f"Set {suggest_fewer_stages(layout, 1)} layout.zero=3, which shards any model."
    )


def blocks_with_distinct_flags(model: Any) -> list[str]:
    """Return the first block for each combination of boolean attributes, such as one that says to share a KV cache."""
    firsts: dict[str, str] = {}
    for name in find_layers(model):
        modules = model.get_submodule(name).modules()
        flags = [item for module in modules for item in vars(module).items() if type(item[1]) is bool]
        firsts.setdefault(repr(flags), name)
    return list(firsts.values())


def _trace_dependencies(runner: ParityRunner) -> StageDeps:
    """With every block's output detached, the graph shows where each of the other parameters comes in."""
    blocks = runner.layers
    outside = {
        parameter: [block_glob(name) for name in names if not enclosing(name, blocks)]
        for parameter, names in runner.names.items()
        if parameter.requires_grad and not all(enclosing(name, blocks) for name in names)
    }
    reached: list[frozenset[str]] = []

    def record_and_detach(output: Any) -> Any:
        flat = FlatTree.flatten(output)
        total = sum((tensor.sum() for tensor in flat.differentiable), torch.zeros((), requires_grad=True))
        gradients = torch.autograd.grad(total, list(outside), retain_graph=True, allow_unused=True)
        pairs = zip(outside.values(), gradients, strict=True)
        reached.append(frozenset(name for names, gradient in pairs if gradient is not None for name in names))
        return flat.map_differentiable(lambda tensors: [tensor.detach() for tensor in tensors]).unflatten()

    def hook(_: nn.Module, args: Any, output: Any) -> Any:
        return record_and_detach(output)

    compat.set_attention(runner.tiny, "eager")
    with ExitStack() as stack, force_fp64(runner.dtype):
        for name in blocks:
            stack.enter_context(runner.modules[name].register_forward_hook(hook))
        record_and_detach(runner.tiny(input_ids=torch.arange(3, 12)[None], use_cache=False, return_dict=True).logits)
    return StageDeps(reached[0], frozenset().union(*reached[1:-1]), reached[-1])
