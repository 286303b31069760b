"""Probing whether a model can be split into pipeline stages, and which parameters outside the blocks each one needs."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import nn

from plait.config.layout import Layout, suggest_fewer_stages
from plait.errors import Refusal
from plait.kernels.fp64 import force_fp64
from plait.models.structure import find_layers
from plait.models.vision import get_vision, set_attention
from plait.names import block_glob, enclosing
from plait.parallel.pipeline.p2p import FlatTree
from plait.parallel.pipeline.stage import SharedState, StageDeps
from plait.resolve.probe.runner import ExecutionConfig, ParityRunner

_TOKENS = torch.arange(3, 12, device="cpu")[None]


def probe_pipeline(layout: Layout, runner: ParityRunner, execution: ExecutionConfig) -> StageDeps:
    """The tiny model is split after every block, so the answer holds wherever the real one is split."""
    if layout.pipeline == 1:
        return StageDeps()
    stages = Layout(pipeline=layout.pipeline, pipeline_schedule=layout.pipeline_schedule)
    for stage_deps in _candidates(runner):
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


def _candidates(runner: ParityRunner) -> Iterator[StageDeps]:
    """Yield those first under which a rank holds and sends the least."""
    traced = _trace_dependencies(runner)
    options = [traced]
    if embeddings := _token_embeddings(runner, traced.throughout):
        sent = _trace_dependencies(runner, embeddings)
        options.insert(0, replace(sent, before=traced.before | traced.throughout, sent_embeddings=embeddings))
    with_features = [False, True] if get_vision(runner.tiny) else [False]
    for option, sends_all, sends_features in product(options, (False, True), with_features):
        yield replace(option, sends_all=sends_all, sends_image_features=sends_features)


def _token_embeddings(runner: ParityRunner, among: Collection[str]) -> frozenset[str]:
    """Name the embeddings with a weight in `among` that look each token up once, before the first layer runs."""
    calls: list[tuple[str, bool]] = []

    def record(name: str, _: nn.Module, args: Any) -> None:
        calls.append((name, bool(args) and isinstance(args[0], torch.Tensor) and torch.equal(args[0], _TOKENS)))

    names = [name for name, own in runner.tiny.named_modules() if isinstance(own, nn.Embedding)]
    if not (names := [name for name in names if f"{name}.weight" in among]):
        return frozenset()
    with ExitStack() as stack:
        for name in names:
            stack.enter_context(runner.modules[name].register_forward_pre_hook(partial(record, name)))
        for name in runner.layers:
            stack.enter_context(runner.modules[name].register_forward_pre_hook(lambda *_: calls.append(("", False))))
        _logits(runner)
    early, called = calls[: calls.index(("", False))], [name for name, _ in calls]
    return frozenset(name for name, reads_tokens in early if reads_tokens and called.count(name) == 1)


def _trace_dependencies(runner: ParityRunner, sent_embeddings: Collection[str] = ()) -> StageDeps:
    """With all that passes between stages detached, the graph shows where each of the other parameters comes in."""
    blocks = runner.layers
    outside = {
        parameter: [block_glob(name) for name in names if not enclosing(name, blocks)]
        for parameter, names in runner.names.items()
        if parameter.requires_grad and not all(enclosing(name, blocks) for name in names)
    }
    reached: list[frozenset[str]] = []
    shared, skipped = SharedState(), {type(runner.modules[name]).__name__ for name in blocks}

    def record_and_detach(output: Any) -> Any:
        flat = FlatTree.flatten(output)
        total = sum((tensor.sum() for tensor in flat.differentiable), torch.zeros((), requires_grad=True))
        gradients = torch.autograd.grad(total, list(outside), retain_graph=True, allow_unused=True)
        pairs = zip(outside.values(), gradients, strict=True)
        reached.append(frozenset(name for names, gradient in pairs if gradient is not None for name in names))
        return flat.map_differentiable(lambda tensors: [tensor.detach() for tensor in tensors]).unflatten()

    def after_layer(layer: nn.Module, args: Any, output: Any) -> Any:
        skipped.discard(type(layer).__name__)
        output, written = record_and_detach((output, shared.written()))
        shared.write(written)
        return output

    with ExitStack() as stack:
        for name in blocks:
            layer = runner.modules[name]
            stack.enter_context(layer.register_forward_pre_hook(partial(shared.watch, name), with_kwargs=True))
            stack.enter_context(layer.register_forward_hook(after_layer))
        for name in sent_embeddings:
            stack.enter_context(runner.modules[name].register_forward_hook(lambda _, args, output: output.detach()))
        record_and_detach(_logits(runner))
    return StageDeps(reached[0], frozenset().union(*reached[1:-1]), reached[-1], skipped=frozenset(skipped))


def _logits(runner: ParityRunner) -> torch.Tensor:
    set_attention(runner.tiny, "eager")
    with force_fp64(runner.dtype):
        logits: torch.Tensor = runner.tiny(input_ids=_TOKENS, use_cache=False, return_dict=True).logits
    return logits
