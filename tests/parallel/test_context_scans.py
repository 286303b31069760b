"""Context parallel in gated delta-rule, Mamba and short-convolution layers."""

import gc
from dataclasses import replace
from itertools import product
from unittest.mock import patch

import pytest
import torch

import plait
from plait import Layout
from plait.kernels.recurrent import scans
from plait.models.mixer_sizes import is_depthwise
from plait.parallel.context.apply import ContextSplit
from plait.plan.plan import Plan
from plait.resolve.probe import probe
from tests.support.adapters import make_peft_model, measure_peft
from tests.support.batches import ragged
from tests.support.generation import GREEDY, new_tokens, prompts, reference_tokens
from tests.support.hybrids import HYBRIDS, hybrid
from tests.support.live_bytes import LiveBytes
from tests.support.marks import layout_id, sweep_except
from tests.support.parity import (
    GradientsAsWeights,
    Measured,
    assert_same,
    measure_reference,
    measure_row_by_row,
    on_ranks,
)

BATCH = ragged((41, 4, 9, 2))
"""Rows end inside the ranks' chunks, and one is shorter than the convolution."""
EXACT = {"precision": "fp64", "device": "cpu"}
SHARDED = ContextSplit(shards_inputs=True, gathered=frozenset())


def measure(model, layout, batch, **options):
    """Return what a step gives, and the probe's split."""

    def run():
        engine = plait.Engine(model, layout=layout, optimizer=GradientsAsWeights, **EXACT, **options)
        result = engine.step(batch)
        return Measured(result.loss, result.grad_norm, engine.full_state_dict()), engine._model.config.context

    return on_ranks(layout.ranks, run)


def assert_sharded_and_right(model, layout, batch=BATCH, expected=None, **options):
    measured, split = measure(model, layout, batch, **options)
    assert split == SHARDED
    assert_same(measured, expected or measure_row_by_row(model, batch), 1e-10)


_SIZES = [*product(HYBRIDS, (2, 3, 8))]
_MARKS = {("qwen3_5_text", 3): (), ("bamba", 3): pytest.mark.slow}


@pytest.mark.parametrize(
    ("family", "ranks"), [pytest.param(*case, marks=_MARKS.get(case, pytest.mark.sweep)) for case in _SIZES]
)
def test_each_family_is_sharded_and_gives_the_gradients_of_one_process(family, ranks):
    """Three ranks cut through groups of heads, and eight are more than the heads."""
    assert_sharded_and_right(hybrid(family), Layout(context=ranks))


@pytest.mark.parametrize("lengths", sweep_except([(3, 2), (2,), (9, 2)], (3, 2)))
def test_a_convolution_reaches_back_over_several_chunks(lengths):
    assert_sharded_and_right(hybrid("lfm2", conv_L_cache=4), Layout(context=3), ragged(lengths))


_ON_TENSOR = Layout(context=3, tensor=2, sequence_parallel=True, recompute=1, micro_batch_tokens=48)
_LAYOUTS = [
    _ON_TENSOR,
    Layout(context=2, tensor=3),
    Layout(context=8, recompute=1),
    Layout(context=2, data=2, pipeline=2, zero=3, recompute=1, micro_batch_tokens=16),
    Layout(context=2, pipeline=2, pipeline_schedule="zero-bubble", micro_batch_tokens=16),
]


@pytest.mark.slow
@pytest.mark.parametrize("layout", sweep_except(_LAYOUTS, _ON_TENSOR), ids=layout_id)
@pytest.mark.parametrize("family", sweep_except(["qwen3_5_text", "bamba", "mamba"], "qwen3_5_text"))
def test_with_other_axes(family, layout):
    assert_sharded_and_right(hybrid(family), layout)


@pytest.mark.sweep
def test_with_2d_tensor_parallel():
    assert_sharded_and_right(hybrid("qwen3_5_text"), Layout(context=2, tensor=4, tensor_mode="2d"))


def with_own_positions(batch):
    return batch | {"position_ids": 2 * torch.arange(batch["input_ids"].shape[1]).expand_as(batch["input_ids"])}


@pytest.mark.sweep
@pytest.mark.parametrize("family", ["qwen3_5_text", "bamba", "jamba", "lfm2"])
def test_padded_rows_with_the_users_positions(family):
    model, batch = hybrid(family), with_own_positions(BATCH)
    assert_sharded_and_right(model, Layout(context=3), batch, measure_reference(model, batch))


@pytest.mark.sweep
@pytest.mark.parametrize(("family", "targets"), [("qwen3_5_text", ["in_proj_a"]), ("bamba", ["in_proj"])])
def test_lora_where_some_ranks_have_no_heads(family, targets, tmp_path):
    expected = measure_peft(make_peft_model(hybrid(family), tmp_path, target_modules=targets), BATCH)
    layout = Layout(context=8, recompute=1)
    assert_sharded_and_right(hybrid(family), layout, BATCH, expected, lora={"adapter": str(tmp_path)})


@pytest.mark.sweep
@pytest.mark.parametrize("gathers_mixers", [False, True])
def test_blocks_that_are_sharded_by_hooks(gathers_mixers):
    """A model whose attention doesn't go through the interface makes its padding mask from whole rows."""
    model, batch = hybrid("qwen3_5_text"), with_own_positions(BATCH)
    split = ContextSplit(False, frozenset(["Qwen3_5Attention", "Qwen3_5GatedDeltaNet"][: 1 + gathers_mixers]))

    def run():
        with patch.multiple(probe, probe_context_parallel=lambda *args: (split, False), cache_key=lambda *args: None):
            engine = plait.Engine(model, layout=Layout(context=3, recompute=1), optimizer=GradientsAsWeights, **EXACT)
        result = engine.step(batch)
        return Measured(result.loss, result.grad_norm, engine.full_state_dict()), engine._model.config.context

    measured, taken = on_ranks(3, run)
    assert taken == split
    assert_same(measured, measure_reference(model, batch), 1e-10)


@pytest.mark.slow
def test_the_probe_gathers_a_layer_whose_scan_it_doesnt_know(monkeypatch, no_probe_cache):
    monkeypatch.delitem(scans.SCANS, "chunk_gated_delta_rule")
    model = hybrid("qwen3_5_text")
    plan = Plan(list(dict(model.named_modules())), model.config)
    assert probe.probe(model, plan, Layout(context=2)).context == replace(SHARDED, gathered={"Qwen3_5GatedDeltaNet"})


def test_projections_see_a_ranks_tokens_in_training_and_whole_prompts_in_generation():
    model = hybrid("qwen3_5_text")

    def run():
        engine, lengths = plait.Engine(model, layout=Layout(context=3), **EXACT), []
        mixer = next(each for each in engine._model.root.modules() if any(map(is_depthwise, each.children())))
        mixer.out_proj.register_forward_hook(lambda _, args, output: lengths.append(output.shape[1]))
        engine.evaluate(ragged((24,)))
        return new_tokens(engine, prompts((7,)), **GREEDY), lengths[:2]

    assert on_ranks(3, run) == (reference_tokens(model, prompts((7,)), **GREEDY), [8, 7])


@pytest.mark.slow
@pytest.mark.parametrize("family", sweep_except(["qwen3_5_text", "mamba2", "mamba", "lfm2"], "qwen3_5_text"))
def test_each_of_four_ranks_holds_about_a_quarter_of_the_activations(family):
    only_mixers = {
        "qwen3_5_text": {"layer_types": ["linear_attention"] * 2},
        "mamba2": {"num_heads": 8, "head_dim": 6},
        "lfm2": {"layer_types": ["conv"] * 2},
    }
    model = hybrid(family, torch.float32, **only_mixers.get(family, {}), max_position_embeddings=512)
    length = 128 if family == "mamba" else 512  # its scan is a loop over tokens

    def activations(ranks):
        engine = plait.Engine(
            model,
            layout=Layout(context=ranks, micro_batch_tokens=4 * length),
            precision="fp32",
            device="cpu",
            optimizer=GradientsAsWeights,
        )
        engine.step(ragged((8,)))
        gc.collect()
        with LiveBytes() as live:
            live.peak = 0
            engine.step(ragged((length,) * 4))
        peak = torch.tensor(live.peak)
        if ranks > 1:
            torch.distributed.all_reduce(peak, torch.distributed.ReduceOp.MAX)
        return peak.item()

    ratio = on_ranks(4, activations, 4) / activations(1)
    assert ratio <= 0.35


@pytest.mark.sweep
@pytest.mark.parametrize("family", ["qwen3_5_text", "bamba"])
def test_with_tiles_and_offloaded_activations(family):
    assert_sharded_and_right(hybrid(family), Layout(context=3, recompute=1, tile_tokens=8, offload_activations=True))
