"""Mixtures of experts on the GPU's fast paths, compiled and under expert parallel, against the unmodified model."""

from contextlib import nullcontext

import pytest
import torch

import plait
from plait import Layout, fast_paths
from plait.distributed.sync import all_gather_call
from plait.fast_paths import FastPath
from plait.kernels import routing
from plait.parallel import compile as compiling
from tests.support.batches import ragged
from tests.support.gpu import on_gpus
from tests.support.marks import sweep_except
from tests.support.mixtures import MIXTURES, tiny_mixture
from tests.support.parity import adamw, assert_same, logged_warnings, measure_engine, measure_reference

pytestmark = pytest.mark.gpu


def mixture(family="qwen3_moe", **changes):
    return tiny_mixture(family, torch.float32, **{"num_hidden_layers": 2, "output_router_logits": True} | changes)


def graphs():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


@pytest.mark.parametrize(
    "fields",
    [
        {"data": 2, "zero": 3, "recompute": 0.5, "offload": "parameters"},
        pytest.param({"data": 2, "pipeline": 2, "pipeline_schedule": "zero-bubble"}, marks=pytest.mark.sweep),
        pytest.param({"data": 2, "tensor": 2, "sequence_parallel": True}, marks=pytest.mark.sweep),
    ],
    ids=["zero", "pipeline", "tensor"],
)
def test_expert_parallel_gives_the_reference_gradients(fields):
    """fp32 keeps the routing, which rounding would change. One rank has no row for the last micro-batch."""
    model, batch = mixture(output_router_logits=False), ragged((20, 11, 30, 31))
    layout = Layout(**fields, expert=2, micro_batch_tokens=32)
    measured = on_gpus(lambda: measure_engine(model, layout, batch, precision="fp32"), layout.ranks)
    assert_same(measured, measure_reference(model, batch), 1e-5)


@pytest.mark.slow
def test_in_bf16_experts_with_biases_and_unaligned_widths_get_the_reference_gradients():
    """Each token goes to all experts, so that rounding can't change the routing."""
    model = mixture("gpt_oss", num_experts_per_tok=5, output_router_logits=False)

    def measure():
        with fast_paths.recording() as record:
            measured = measure_engine(model, Layout(data=2, expert=2), ragged(), precision="bf16")
        return measured, record.ran, torch.cuda.get_device_capability()[0]

    measured, ran, major = on_gpus(measure)
    assert_same(measured, measure_reference(model, ragged()), 5e-2)
    assert (FastPath.TORCH_GROUPED_MM if major in (9, 10) else FastPath.TRITON_GROUPED_MM) in ran


def compiled_and_eager(model, layout, batches, **options):
    """Return each batch's results both ways, the warnings, and each rank's number of graphs after each batch."""

    def measure():
        eager = [measure_engine(model, layout, batch, precision="fp16", **options) for batch in batches]
        compiling._MIN_PARAMETERS, compiled, counts = 0, [], []
        with logged_warnings() as said:
            for batch in batches:
                compiled.append(measure_engine(model, layout, batch, precision="fp16", **options))
                counts.append(all_gather_call("graphs", graphs))
        return [*zip(compiled, eager, strict=True)], said, counts

    return on_gpus(measure, layout.ranks)


@pytest.mark.slow
@pytest.mark.parametrize("family", sweep_except([*MIXTURES], "qwen3_moe"))
def test_one_compilation_serves_all_blocks_lengths_and_routings(family):
    options = {"lora": {"rank": 2}} if family in ("qwen3_moe", "deepseek_v3") else {}
    without_loss = {"first_k_dense_replace": 0, "output_router_logits": False}  # these two have no balancing loss
    changes = without_loss if family in ("deepseek_v3", "glm4_moe") else {}
    batches = [ragged(range(2, 50)), ragged(range(20, 56), seed=1)]
    pairs, said, counts = compiled_and_eager(mixture(family, **changes), Layout(recompute=0.5), batches, **options)
    kinds_of_block = 2 if family == "gpt_oss" else 1  # with and without a window
    assert (said, counts) == ([], [[kinds_of_block]] * 2)
    for pair in pairs:
        assert_same(*pair, 5e-3)


@pytest.mark.parametrize("replays", [True, pytest.param(False, marks=pytest.mark.sweep)])
def test_the_self_test_of_a_compiled_block_allows_for_ties_that_round_otherwise(replays):
    model = mixture()
    for layer in model.model.layers:  # all experts have nearly the same logit
        weight = layer.mlp.gate.weight.data
        weight.copy_(weight[0] + 0.003 * weight)

    def rounding_otherwise(forward, **options):
        return lambda hidden, **kwargs: forward(hidden * 1.004, **kwargs)

    def run():
        compiling._MIN_PARAMETERS, compiling._MIN_TOKENS, torch.compile = 0, 0, rounding_otherwise
        routing.RoutingReplay = routing.RoutingReplay if replays else nullcontext
        with fast_paths.recording() as record:
            plait.Engine(model, layout=Layout(data=1), optimizer=adamw).step(ragged())
        return FastPath.COMPILE in record.ran

    assert on_gpus(run, ranks=1) == replays
