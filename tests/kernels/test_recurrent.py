"""Packed rows in gated delta-rule, Mamba and short-convolution layers."""

import pickle
import sys
from types import MethodType

import pytest
import torch

import plait
from plait import Layout
from plait.kernels.recurrent import scans, varlen
from plait.kernels.recurrent.intercept import intercept_scans
from plait.kernels.recurrent.sequences import PackedSequences
from tests.engine.test_fast_paths import watched
from tests.support.batches import ragged
from tests.support.generation import GREEDY, new_tokens, prompts, reference_tokens
from tests.support.hybrids import HYBRIDS, hybrid
from tests.support.marks import layout_id, slow_except
from tests.support.parity import assert_same, measure_engine, measure_row_by_row, on_ranks
from tests.support.published import published_model
from tests.support.recurrent_kernels import installed

BATCH = ragged((70, 4, 31, 9, 9, 17, 2))
"""One row spans three chunks of the delta rule, and one is shorter than the convolution."""
EXACT = {"precision": "fp64", "device": "cpu"}


def assert_packed_and_right(model, layout):
    measured = on_ranks(layout.ranks, lambda: measure_engine(model, layout, BATCH, **EXACT))
    assert not [warning for warning in measured.warnings if "Packing" in warning]
    assert_same(measured, measure_row_by_row(model, BATCH), 1e-10)


@pytest.mark.parametrize("family", slow_except(HYBRIDS, "qwen3_5_text", "kimi_linear", "bamba", "mamba", "lfm2"))
def test_packed_rows_give_the_gradients_of_each_row_alone(family):
    assert_packed_and_right(hybrid(family), Layout(recompute=1, micro_batch_tokens=90))


_PIPELINE = Layout(pipeline=2, pipeline_schedule="zero-bubble", recompute=1, micro_batch_tokens=32)
_LAYOUTS = [_PIPELINE, Layout(tensor=2, sequence_parallel=True, recompute=1), Layout(data=2, zero=3)]


@pytest.mark.parametrize("layout", slow_except(_LAYOUTS, _PIPELINE), ids=layout_id)
def test_on_several_ranks(layout):
    assert_packed_and_right(hybrid("qwen3_5_text"), layout)


@pytest.mark.parametrize(
    ("family", "kernel"),
    [
        ("lfm2", "causal_conv1d_fn"),
        ("qwen3_5_text", "chunk_gated_delta_rule"),
        pytest.param("kimi_linear", "chunk_kda", marks=pytest.mark.slow),
        pytest.param("mamba2", "mamba_chunk_scan_combined", marks=pytest.mark.slow),
        pytest.param("mamba", "selective_scan_fn", marks=pytest.mark.slow),
    ],
)
def test_the_probe_rejects_packing_if_one_function_runs_over_the_ends_of_rows(
    family, kernel, monkeypatch, no_probe_cache
):
    monkeypatch.delitem(scans.SCANS, kernel)
    model = hybrid(family)
    measured = measure_engine(model, Layout(), BATCH, **EXACT)
    assert "rows run one to a sequence" in " ".join(measured.warnings)
    assert_same(measured, measure_row_by_row(model, BATCH), 1e-10)


def test_the_probe_and_the_cpu_keep_to_torch_where_gpu_kernels_are_installed(no_probe_cache):
    expected = measure_row_by_row(model := hybrid("bamba"), BATCH)
    with installed(model):
        measured = measure_engine(model, Layout(), BATCH, **EXACT)
    assert measured.warnings == []
    assert_same(measured, expected, 1e-10)


def test_the_projections_run_once_on_all_rows_without_padding():
    engine, shapes = watched(hybrid("lfm2"), "model.layers.0.conv.in_proj")
    engine.evaluate(BATCH)
    assert shapes == [(1, BATCH["attention_mask"].sum(), 24)]


@pytest.mark.parametrize("family", slow_except(["qwen3_5_text", "bamba", "lfm2"], "qwen3_5_text"))
def test_generation_after_a_packed_pass_gives_the_reference_tokens(family):
    model = hybrid(family)
    engine = plait.Engine(model, **EXACT)
    engine.evaluate(BATCH)
    assert new_tokens(engine, prompts(), **GREEDY) == reference_tokens(model, prompts(), **GREEDY)


def test_outside_an_engine_the_functions_do_what_they_did():
    model = hybrid("lfm2")
    plait.Engine(model, **EXACT)
    convolve = sys.modules[type(model).__module__].causal_conv1d_fn
    assert convolve(torch.ones(1, 1, 4), torch.ones(1, 3)).tolist() == [[[1, 2, 3, 3]]]
    ids = BATCH["input_ids"]
    assert torch.equal(pickle.loads(pickle.dumps(model))(ids).logits, model(ids).logits)


def test_outside_an_engine_the_functions_still_compile_as_one_graph():
    model = hybrid("lfm2")
    plait.Engine(model, **EXACT)
    module = sys.modules[type(model).__module__]
    convolve = torch.compile(lambda *args: module.causal_conv1d_fn(*args), fullgraph=True, backend="eager")
    assert convolve(torch.ones(1, 1, 4), torch.ones(1, 3)).tolist() == [[[1, 2, 3, 3]]]


def test_outside_an_engine_boundaries_are_not_dropped_on_the_cpu():
    with installed(model := hybrid("lfm2")):
        intercept_scans(model)
        convolve = sys.modules[type(model).__module__].causal_conv1d_fn
        with pytest.raises(ValueError, match="can't keep packed sequences apart"):
            convolve(torch.ones(1, 1, 4), torch.ones(1, 3), seq_idx=torch.tensor([[0, 0, 1, 1]]))


def test_rows_are_not_packed_for_a_hub_kernel_that_gets_no_boundaries():
    def convolve(self, states, weight, bias=None, **_):
        padded = torch.nn.functional.pad(states, (weight.shape[1] - 1, 0))
        return torch.conv1d(padded, weight[:, None], bias, groups=len(weight))

    model = hybrid("lfm2")
    plait.Engine(model, **EXACT)  # the probe's cached answer must not serve for the kernelized model
    function = model.model.layers[0].conv._kernel_funcs["causal_conv1d_fn"]
    function.forward = MethodType(convolve, function)  # as `kernelize` does
    measured = measure_engine(model, Layout(), BATCH, **EXACT)
    assert_same(measured, measure_row_by_row(model, BATCH), 1e-10)
    assert "model.layers.0.conv isn't as the config builds it" in " ".join(measured.warnings)


@pytest.mark.parametrize("lengths", [[9, 1, 3, 6], [2]])
def test_a_dilated_convolution_stops_at_each_boundary(lengths):
    def alone(row):
        return torch.conv1d(row.T, weight[:, None], bias, padding=4, dilation=2, groups=5).T[: len(row)]

    shapes = (sum(lengths), 5), (5, 3), (5,)
    leaves = states, weight, bias = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    packed = varlen.causal_conv1d(PackedSequences([lengths], states.device), *leaves, dilation=2)
    found, expected = (
        [output, *torch.autograd.grad(output.square().sum(), leaves)]
        for output in (packed, torch.cat([alone(row) for row in states.split(lengths)]))
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-12)


def test_sequences_of_similar_lengths_share_a_padded_batch():
    shapes, sources, places = PackedSequences([[2, 7], [1, 8]], torch.device("cpu")).padded(multiple=2)
    assert shapes == [(2, 8), (2, 2)]
    assert sources.tolist() == [*range(10, 18), *range(2, 9), 8, 0, 1, 9, 9]
    assert sources[places].tolist() == list(range(18))


def test_a_hybrid_inside_an_image_text_wrapper_is_packed():
    model = published_model("qwen3_5", torch.float64)
    measured, expected = measure_engine(model, Layout(), BATCH, **EXACT), measure_row_by_row(model, BATCH)
    expected.gradients = {name: value for name, value in expected.gradients.items() if "visual" not in name}
    assert measured.warnings == []
    assert_same(measured, expected, 1e-10)


@pytest.mark.slow
def test_adapters_get_the_same_gradients_from_packed_rows_as_from_each_alone():
    model, options = hybrid("qwen3_5_text"), {"lora": {"rank": 2, "targets": "all-linear"}, **EXACT}
    packed, alone = (measure_engine(model, Layout(micro_batch_tokens=most), BATCH, **options) for most in (256, 2))
    assert packed.warnings == []
    assert_same(packed, alone, 1e-10)
