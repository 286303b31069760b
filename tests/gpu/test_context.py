"""Context parallel over NCCL, on the GPU's attention kernels."""

import pytest

import plait
from plait import Layout, fast_paths
from plait.fast_paths import FastPath
from tests.support.attention import force_context_attention, tiny_variant
from tests.support.batches import ragged
from tests.support.gpu import host_syncs, on_gpus, tiny_with_head_dim
from tests.support.parity import adamw, assert_same, measure_engine, measure_reference

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("gathers_kv", [False, True])
def test_windows_and_sinks_in_flash_attention(gathers_kv):
    model, batch = tiny_variant("sinks"), ragged((20, 11, 7, 30))

    def measure():
        with force_context_attention(gathers_kv), fast_paths.recording() as record:
            return measure_engine(model, Layout(context=2, recompute=1.0), batch, precision="fp16"), record.ran

    measured, ran = on_gpus(measure)
    assert_same(measured, measure_reference(model, batch), 5e-3)
    assert FastPath.FLASH_ATTENTION in ran and measured.warnings == []


@pytest.mark.parametrize("gathers_kv", [False, True])
def test_the_output_that_recompute_keeps_is_each_chunks_own(gathers_kv):
    model, batch = tiny_with_head_dim(8, num_hidden_layers=1, max_position_embeddings=1500), ragged((1500,))

    def measure():
        with force_context_attention(gathers_kv), fast_paths.recording() as record:
            return measure_engine(model, Layout(context=2, recompute=1.0), batch, precision="fp16"), record.ran

    measured, ran = on_gpus(measure, self_tests=False)
    assert_same(measured, measure_reference(model, batch), 5e-3)
    assert FastPath.KEPT_ATTENTION in ran


@pytest.mark.parametrize("gathers_kv", [False, True])
def test_the_host_waits_no_more_often_than_under_data_parallel(gathers_kv):
    model, batch = tiny_with_head_dim(8), ragged((20, 11) * 3)

    def syncs(**axes):
        engine = plait.Engine(model, layout=Layout(**axes, micro_batch_tokens=32), optimizer=adamw, precision="bf16")
        with force_context_attention(gathers_kv):
            engine.step(batch)
            return len(host_syncs(lambda: engine.step(batch)))

    with_context, with_data = on_gpus(lambda: (syncs(context=2), syncs(data=2)), self_tests=False)
    assert with_context <= with_data
