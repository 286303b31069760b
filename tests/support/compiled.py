"""Running the same steps in an eager and a compiled engine, and counting what they cost."""

from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from unittest import mock

import torch
import torch.distributed as dist
from torch._dynamo.utils import counters

import plait
from plait import compat, fast_paths
from plait.distributed.sync import all_gather_call
from plait.fast_paths import FastPath
from plait.parallel import compile as compiling
from tests.support.gpu import host_syncs, launches, on_gpus
from tests.support.parity import GradientsAsWeights, Measured, assert_same, logged_warnings

_COLLECTIVES = [
    *((dist, name) for name in ("all_reduce", "all_to_all_single")),
    *((compat, name) for name in ("all_gather_single", "reduce_scatter_single")),
]


@dataclass
class Steps:
    """What one rank has counted. The first step compiles and tests, so the costs are those of the later ones."""

    results: list = field(default_factory=list)
    graphs: list = field(default_factory=list)
    """How many graphs dynamo has made by the end of each step."""
    collectives: list = field(default_factory=list)
    waits: int = 0
    launches: int = 0
    pieces: int = 0
    """How many graphs have gone to the compiler in pieces."""
    graph_breaks: int = 0
    ran_compiled: bool = False
    warnings: list = field(default_factory=list)


class _LastGradientsAsWeights(GradientsAsWeights):
    is_last = False

    def step(self):
        if self.is_last:
            super().step()


def _run_steps(model, layout, batches, around_step, **options):
    steps = Steps()

    def spy(name, collective):
        def call(tensor, *args, **kwargs):
            steps.collectives += [(name, tensor.numel())] if tensor.is_cuda else []
            return collective(tensor, *args, **kwargs)

        return call

    with ExitStack() as stack:
        steps.warnings, record = stack.enter_context(logged_warnings()), stack.enter_context(fast_paths.recording())
        pieces = stack.enter_context(mock.patch.object(compat, "compile_subgraph", wraps=compat.compile_subgraph))
        engine = plait.Engine(model, layout=layout, optimizer=_LastGradientsAsWeights, precision="fp16", **options)
        for owner, name in _COLLECTIVES:
            stack.enter_context(mock.patch.object(owner, name, spy(name, getattr(owner, name))))
        for number, batch in enumerate(batches):
            _LastGradientsAsWeights.is_last, waits = number == len(batches) - 1, []

            def step(batch=batch):
                steps.results.append(engine.step(batch))

            with around_step(number):
                launched = launches(lambda waits=waits: waits.extend(host_syncs(step)))
            steps.graphs.append(counters["stats"]["unique_graphs"])
            steps.launches, steps.waits = (steps.launches + launched, steps.waits + len(waits)) if number else (0, 0)
        steps.pieces, steps.graph_breaks = pieces.call_count, counters["graph_break"].total()
        steps.ran_compiled = FastPath.COMPILE in record.ran
    last = steps.results[-1]
    return Measured(last.loss, last.grad_norm, engine.full_state_dict()), all_gather_call("steps", lambda: steps)


def compare_with_eager(model, layout, batches, around_step=None, min_tokens=8, **options):
    """Demand eager's numbers and collectives. Returns each rank's counts in the eager and the compiled engine.

    `around_step` takes a step's number, and gives a context for it in the compiled engine.
    """

    def run():
        eager = _run_steps(model, layout, batches, nullcontext, **options)
        compiling._MIN_PARAMETERS, compiling._MIN_TOKENS = 0, min_tokens
        return eager, _run_steps(model, layout, batches, around_step or nullcontext, **options)

    (expected, eager), (measured, compiled) = on_gpus(run, layout.ranks)
    trained = {name: own for name, own in expected.gradients.items() if "lora" not in options or "lora" in name}
    assert_same(measured, Measured(expected.loss, expected.grad_norm, trained), 5e-3)
    for before, after in zip(eager, compiled, strict=True):
        assert after.collectives == before.collectives
        for one, other in zip(before.results, after.results, strict=True):
            assert not other.skipped
            torch.testing.assert_close((other.loss, other.grad_norm), (one.loss, one.grad_norm), rtol=5e-3, atol=0)
    return list(zip(eager, compiled, strict=True))
