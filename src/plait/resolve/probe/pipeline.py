"""Trying on the twin whether a model can be cut into stages, and what each of them then needs."""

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
from plait.names import enclosing, unnumbered
from plait.parallel.pipeline.p2p import FlatTree
from plait.parallel.pipeline.stage import StageDeps, StagePartition
from plait.resolve.probe.runner import ExecutionConfig, ParityRunner


def probe_pipeline(layout: Layout, trial: ParityRunner, way: ExecutionConfig) -> StageDeps:
    """The twin is cut after every block, so the answer holds wherever the model is cut."""
    if layout.pipeline == 1:
        return StageDeps()
    blocks = trial.layers
    found = _reach(trial, blocks)
    for crossing in (replace(found, sends_all=False), found):
        if trial.matches(way, StagePartition(blocks, list(range(1, len(blocks) + 1)), crossing)):
            return crossing
    raise pipeline_refusal(
        layout, "its blocks share state that a cut would lose, or don't each run once, in their order"
    )


def pipeline_refusal(layout: Layout, reason: str) -> Refusal:
    return Refusal(
        f"layout.pipeline={layout.pipeline} can't be used with this model: {reason}. "
        f"Set {suggest_fewer_stages(layout, 1)} layout.zero=3, which shards any model."
    )


def blocks_with_distinct_flags(model: Any) -> list[str]:
    """The first block with each setting of switches. Blocks that borrow from others are told so by one."""
    firsts: dict[str, str] = {}
    for name in find_layers(model):
        modules = model.get_submodule(name).modules()
        switches = [item for module in modules for item in vars(module).items() if type(item[1]) is bool]
        firsts.setdefault(repr(switches), name)
    return list(firsts.values())


def _reach(trial: ParityRunner, blocks: list[str]) -> StageDeps:
    """With every block's output detached, the graph shows where each of the other parameters comes in."""
    outside = {
        parameter: [unnumbered(name) for name in names if not enclosing(name, blocks)]
        for parameter, names in trial.names.items()
        if parameter.requires_grad and not all(enclosing(name, blocks) for name in names)
    }
    reached: list[frozenset[str]] = []

    def note(output: Any) -> Any:
        parcel = FlatTree.of(output)
        total = sum((tensor.sum() for tensor in parcel.differentiable), torch.zeros((), requires_grad=True))
        gradients = torch.autograd.grad(total, list(outside), retain_graph=True, allow_unused=True)
        pairs = zip(outside.values(), gradients, strict=True)
        reached.append(frozenset(name for names, gradient in pairs if gradient is not None for name in names))
        return parcel.through(lambda tensors: [tensor.detach() for tensor in tensors]).opened()

    def hook(_: nn.Module, args: Any, output: Any) -> Any:
        return note(output)

    compat.set_attention(trial.tiny, "eager")
    with ExitStack() as stack, force_fp64(trial.dtype):
        for name in blocks:
            stack.enter_context(trial.modules[name].register_forward_hook(hook))
        note(trial.tiny(input_ids=torch.arange(3, 12)[None], use_cache=False, return_dict=True).logits)
    return StageDeps(reached[0], frozenset().union(*reached[1:-1]), reached[-1])
