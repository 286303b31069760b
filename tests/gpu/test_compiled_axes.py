"""Compiled blocks under each axis: eager's numbers and collectives, within budgets of graphs, launches and waits."""

from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from plait import Layout, compat, fast_paths
from plait.fast_paths import FastPath
from tests.support.batches import ragged
from tests.support.compiled import compare_with_eager
from tests.support.gpu import tiny_with_head_dim
from tests.support.mixtures import tiny_mixture

pytestmark = pytest.mark.gpu

BATCHES = [ragged((20, 11, 25)), ragged((17, 30, 9, 12), seed=1), ragged((23, 26), seed=2)]
"""Micro-batches of odd and even lengths, of which the first comes again in no other."""
LORA = {"rank": 4, "dropout": 0.1}
QLORA = {"lora": LORA, "quantize": "nf4"}


def dense(family="llama", layers=2, **changes):
    return tiny_with_head_dim(8, family, num_hidden_layers=layers, **changes)


def with_dropout():
    return dense("gpt2", attn_pdrop=0.1, resid_pdrop=0.1, scale_attn_by_inverse_layer_idx=False)


def quantizable():
    return dense(hidden_size=64, num_attention_heads=8, intermediate_size=128).half()


def mixture(family="qwen3_moe"):
    return tiny_mixture(family, torch.float32, num_hidden_layers=2, output_router_logits=True)


def small(**fields):
    return Layout(**{"data": 1, "micro_batch_tokens": 32, "recompute": 0.5} | fields)


@dataclass
class Case:
    """The budgets are for the rank that needs most."""

    model: Any
    layout: Layout
    graphs: int
    pieces: int
    options: dict = field(default_factory=dict)
    launches: float = 1.05
    """As a multiple of eager code's."""


SEQUENCE = {"tensor": 2, "sequence_parallel": True}
CASES = {
    "sequence": Case(dense, small(**SEQUENCE), 1, 4),
    "zero-bubble": Case(dense, small(pipeline=2, pipeline_schedule="zero-bubble"), 1, 3),
    "context": Case(dense, small(context=2), 1, 2),
    "expert": Case(mixture, small(data=2, expert=2, zero=3), 2, 3),
    "tensor with qlora": Case(quantizable, small(tensor=2), 2, 8, {"lora": {"rank": 4}, "quantize": "nf4"}),
    # Each adapter's dropout forks the random stream, which cuts the graph.
    "tensor with lora's dropout": Case(dense, small(tensor=2), 2, 20, {"lora": LORA}),
    "tensor with dropout": Case(with_dropout, small(tensor=2), 1, 3),
    "1f1b": Case(dense, small(pipeline=2, recompute=1), 1, 0),
    "gpipe with qlora": Case(
        quantizable, small(pipeline=2, pipeline_schedule="gpipe"), 1, 0, {"lora": LORA, "quantize": "nf4"}
    ),
    "interleaved": Case(partial(dense, layers=4), small(pipeline=2, pipeline_schedule="interleaved"), 1, 0),
    "zero-bubble with lora": Case(dense, small(pipeline=2, pipeline_schedule="zero-bubble"), 2, 2, {"lora": LORA}),
    "context with qlora": Case(quantizable, small(context=2), 2, 4, QLORA),
    # Compiled blocks compute the column-parallel layers' norms for each micro-batch.
    "sequence with dora": Case(dense, small(**SEQUENCE), 2, 24, {"lora": LORA | {"dora": True}}, launches=1.2),
    "norms over split heads": Case(partial(dense, "olmo2"), small(tensor=2), 1, 7),
    "tensor on a mixture": Case(mixture, small(**SEQUENCE), 1, 4),
    "tensor and expert": Case(partial(mixture, "gpt_oss"), small(data=2, expert=2, **SEQUENCE), 3, 9),
}
MARKS = {"sequence": (), **dict.fromkeys(["zero-bubble", "context", "expert", "tensor with qlora"], pytest.mark.slow)}


def only_on_rank_0(step):
    """The others stay eager, as they do on a short micro-batch. That also spares their compilations."""
    return fast_paths.disabled(FastPath.COMPILE) if dist.get_rank() else nullcontext()


def assert_within_budgets(eager, compiled, case):
    assert (compiled.ran_compiled, compiled.warnings, compiled.graph_breaks) == (True, eager.warnings, 0)
    assert compiled.graphs == [compiled.graphs[0]] * len(BATCHES)
    assert compiled.graphs[0] <= case.graphs and compiled.pieces <= case.pieces
    assert compiled.waits == eager.waits
    # The emulator fuses nothing, and a compiled block's recomputation doesn't stop before its last product.
    assert compiled.launches <= case.launches * eager.launches


@pytest.mark.parametrize("name", [pytest.param(name, marks=MARKS.get(name, pytest.mark.sweep)) for name in CASES])
def test_a_compiled_rank_beside_eager_ones(name):
    case = CASES[name]
    first, *_ = compare_with_eager(case.model(), case.layout, BATCHES, only_on_rank_0, **case.options)
    assert_within_budgets(*first, case)


@pytest.mark.sweep
@pytest.mark.parametrize("name", [*MARKS, "interleaved"])
def test_all_ranks_compiled(name):
    case = CASES[name]
    for counts in compare_with_eager(case.model(), case.layout, BATCHES, **case.options):
        assert_within_budgets(*counts, case)


@pytest.mark.sweep
def test_a_rank_with_a_short_or_a_dummy_micro_batch():
    batches = [ragged((30, 3)), ragged((4, 28), seed=1), ragged((25,), seed=2)]
    counts = compare_with_eager(mixture(), CASES["expert"].layout, batches)
    assert counts[0][1].ran_compiled


@pytest.mark.sweep
def test_a_rank_whose_compiler_fails():
    def failing_on_rank_0(step):
        return nullcontext() if dist.get_rank() else mock.patch.object(compat, "compile_subgraph", side_effect=OSError)

    (_, failed), (_, other) = compare_with_eager(dense(), CASES["sequence"].layout, BATCHES, failing_on_rank_0)
    assert (failed.ran_compiled, len(failed.warnings), other.ran_compiled) == (False, 1, True)


@pytest.mark.sweep
def test_a_plan_that_recomputes_a_module_inside_a_block():
    def plan(own):
        own["*.mlp"].recompute()

    [(_, compiled)] = compare_with_eager(dense(), small(recompute=0), BATCHES, plan=plan)
    assert (compiled.ran_compiled, compiled.warnings) == (True, [])
