"""Packed recurrent layers on CUDA, with stand-ins for their makers' kernels and without any."""

from unittest.mock import patch

import pytest
import torch

import plait
from plait import Layout, fast_paths
from plait.distributed.sync import all_gather_call
from plait.fast_paths import FastPath
from plait.parallel import compile
from tests.gpu.test_budgets import most_waits, small
from tests.support.batches import ragged
from tests.support.gpu import host_syncs, on_gpus
from tests.support.hybrids import hybrid
from tests.support.marks import slow_except
from tests.support.parity import GradientsAsWeights, Measured, adamw, assert_same, measure_engine, measure_row_by_row
from tests.support.recurrent_kernels import installed

pytestmark = pytest.mark.gpu

BATCH = ragged((70, 4, 17, 2))
SCANS = {
    "qwen3_5_text": "chunk_gated_delta_rule",
    "kimi_linear": "chunk_kda",
    "bamba": "mamba_chunk_scan_combined",
    "mamba": "selective_scan_fn",
}


def measure(family, leaky=None, **changes):
    """Return what a step gives, which kernels have run in a second step, and the record of fast paths."""

    def run():
        model = hybrid(family, torch.float32, **changes)
        with installed(model, leaky) as calls, fast_paths.recording() as record:
            measured = measure_engine(model, Layout(recompute=1), BATCH, precision="fp32")
            engine = plait.Engine(model, optimizer=GradientsAsWeights, precision="fp32")
            calls.clear()
            engine.step(BATCH)
        return measured, dict(calls), record

    measured, calls, record = on_gpus(run, 1)
    assert_same(measured, measure_row_by_row(hybrid(family, torch.float32, **changes), BATCH), 1e-5)
    assert FastPath.PACKING in record.ran
    return calls, record


@pytest.mark.emulated
@pytest.mark.parametrize("family", slow_except(SCANS, "qwen3_5_text"))
def test_one_call_of_each_kernel_takes_all_rows(family):
    calls, record = measure(family)
    # Both of Mamba's layers have a scan, which takes no boundaries, and no two of these rows share a padded batch.
    convolutions, scans = (2, 2 * 4) if family == "mamba" else (1, 1)
    assert calls == {"causal_conv1d_fn": convolutions, SCANS[family]: scans}
    assert FastPath.RECURRENT_KERNELS in record.ran and not record.failed


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("family", "leaky"),
    [
        ("qwen3_5_text", "chunk_gated_delta_rule"),
        pytest.param("qwen3_5_text", "causal_conv1d_fn", marks=pytest.mark.slow),
        pytest.param("kimi_linear", "chunk_kda", marks=pytest.mark.slow),
        pytest.param("bamba", "mamba_chunk_scan_combined", marks=pytest.mark.slow),
    ],
)
def test_a_kernel_that_ignores_the_boundaries_is_not_used(family, leaky):
    calls, record = measure(family, leaky)
    assert calls.keys() == {"causal_conv1d_fn", SCANS[family]} - {leaky}
    assert record.failed == {FastPath.RECURRENT_KERNELS: "its trial has failed: it differs from the stock code"}


@pytest.mark.slow
@pytest.mark.emulated
def test_a_kernel_that_refuses_a_layers_width_is_not_used():
    calls, record = measure("qwen3_5_text", linear_value_head_dim=3)
    assert calls.keys() == {"chunk_gated_delta_rule"}
    assert "multiples of 8" in record.failed[FastPath.RECURRENT_KERNELS]


@pytest.mark.slow
@pytest.mark.emulated
def test_a_kernels_trial_spans_several_of_the_models_own_chunks():
    calls, record = measure("bamba", "beyond a chunk", mamba_chunk_size=128)
    assert calls.keys() == {"causal_conv1d_fn"} and FastPath.RECURRENT_KERNELS in record.failed


@pytest.mark.slow
@pytest.mark.emulated
def test_a_kernel_is_tried_again_for_a_convolution_of_another_length():
    def count():
        models, counts = [hybrid("lfm2", torch.float32, conv_L_cache=taps) for taps in (3, 5)], []
        with installed(models[0]) as calls:
            for model in models:
                engine = plait.Engine(model, optimizer=GradientsAsWeights, precision="fp32")
                engine.evaluate(BATCH)
                calls.clear()
                engine.evaluate(BATCH)
                counts.append(calls.total())
        return counts

    assert on_gpus(count, 1) == [1, 0]


@pytest.mark.emulated
@pytest.mark.slow
@pytest.mark.parametrize("family", slow_except(SCANS, "qwen3_5_text"))
def test_context_ranks_run_the_kernels_on_their_own_heads(family):
    """Of Kimi's two heads the first rank has none, and so tests no kernel."""

    def run():
        with installed(model := hybrid(family, torch.float32)) as calls, fast_paths.recording() as record:
            engine = plait.Engine(
                model, layout=Layout(context=3, recompute=1), optimizer=GradientsAsWeights, precision="fp32"
            )
            result = engine.step(BATCH)
            measured = Measured(result.loss, result.grad_norm, engine.full_state_dict())
            calls.clear()
            engine.evaluate(BATCH)
        return measured, engine._model.config.context, all_gather_call("test", lambda: (set(calls), record.failed))

    measured, split, by_rank = on_gpus(run, 3)
    assert_same(measured, measure_row_by_row(hybrid(family, torch.float32), BATCH), 1e-5)
    both = {"causal_conv1d_fn", SCANS[family]}
    assert not split.gathered
    assert by_rank == [({"causal_conv1d_fn"} if family == "kimi_linear" else both, {}), (both, {}), (both, {})]


@pytest.mark.emulated
def test_the_boundaries_reach_the_kernels_without_a_sync():
    def count():
        with installed(model := hybrid("qwen3_5_text", torch.float32)) as calls:
            engine = plait.Engine(model, layout=small(recompute=1), optimizer=adamw, clip=1.0)
            engine.step(ragged((9, 4)))
            return host_syncs(lambda: engine.step(ragged((20, 11) * 3))), len(calls)

    waits, kernels = on_gpus(count, 1, self_tests=False)
    assert len(waits) <= 2 and kernels == 2, waits


@pytest.mark.parametrize("family", slow_except(["qwen3_5_text", "bamba"], "qwen3_5_text"))
def test_a_step_in_bf16_waits_no_more_than_a_dense_models(family):
    assert len(waits := most_waits(hybrid(family, torch.float32), small(recompute=0.5))) <= 2, waits


@pytest.mark.slow
def test_context_parallel_adds_no_wait():
    assert len(waits := most_waits(hybrid("qwen3_5_text", torch.float32), small(context=2, recompute=0.5))) <= 2, waits


@pytest.mark.slow
def test_a_recurrent_blocks_mlp_and_norms_are_compiled():
    def run():
        model = hybrid("qwen3_5_text", torch.float32)
        with patch.multiple(compile, _MIN_TOKENS=1, _MIN_PARAMETERS=1), fast_paths.recording() as record:
            return measure_engine(model, Layout(recompute=1), BATCH, precision="bf16"), record

    measured, record = on_gpus(run, 1)
    assert FastPath.COMPILE in record.ran and not record.failed and not measured.warnings
    assert_same(measured, measure_row_by_row(hybrid("qwen3_5_text", torch.float32), BATCH), 5e-2)
