"""Tensor parallel reduces a region's `grad_input` while the wgrads of its column-parallel layers run."""

import copy
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import plait
from plait import Layout
from plait.distributed.comm import DistGroup
from plait.distributed.recovery import gather_after_failure
from plait.parallel.linear import LinearImpl
from tests.support import pool
from tests.support.adapters import make_peft_model, measure_peft
from tests.support.batches import ragged
from tests.support.models import tiny
from tests.support.overlap import recording_order, wgrads_in_flight
from tests.support.parity import (
    GradientsAsWeights,
    Measured,
    adamw,
    assert_bit_equal,
    assert_same,
    measure_reference,
    on_ranks,
)


def fuse(plan):
    plan["**.self_attn"].fuse("q_proj", "k_proj", "v_proj")
    plan["**.mlp"].fuse("gate_proj", "up_proj")


def recompute_the_mlp(plan):
    plan["**.mlp"].recompute()


def measure(model, layout, **options):
    engine = plait.Engine(model, layout=layout, optimizer=GradientsAsWeights, precision="fp64", **options)
    with recording_order() as events:
        result = engine.step(ragged((9, 4, 8)))
    return Measured(result.loss, result.grad_norm, engine.full_state_dict()), wgrads_in_flight(events)


CASES = {
    # Backward reaches a block's MLP, and then its attention.
    "plain": ("llama", {}, None, [2, 3] * 2),
    "sequence parallel": ("llama", {"sequence_parallel": True, "recompute": 1}, None, [2, 3] * 2),
    "Conv1D": ("gpt2", {"sequence_parallel": True}, None, [1, 1] * 2),
    "fused": ("llama", {}, fuse, [1, 1] * 2),
    "a checkpoint inside the region": ("llama", {}, recompute_the_mlp, [2, 3] * 2),
    "tiles, which compute their own wgrads": ("llama", {"tile_tokens": 8}, None, [0, 3] * 2),
}


@pytest.mark.parametrize("case", CASES)
def test_wgrads_run_between_the_start_and_the_wait(case):
    family, layout, plan, expected = CASES[case]
    model = tiny(family, torch.float64, num_hidden_layers=2)
    measured, in_flight = on_ranks(2, lambda: measure(model, Layout(tensor=2, **layout), plan=plan))
    assert in_flight == expected
    assert_same(measured, measure_reference(model, ragged((9, 4, 8))), 1e-10)


@pytest.mark.parametrize("is_fused", [False, True])
def test_so_do_those_of_adapters(is_fused, tmp_path):
    model = tiny("llama", torch.float64, num_hidden_layers=2)
    expected = measure_peft(make_peft_model(copy.deepcopy(model), tmp_path), ragged((9, 4, 8)))

    def run():
        with mock.patch("plait.parallel.parallelize.should_fuse_adapters", return_value=is_fused):
            return measure(model, Layout(tensor=2), lora={"adapter": tmp_path})

    measured, in_flight = on_ranks(2, run)
    assert in_flight == [4, 6, 4]  # nothing trains below the first attention
    assert_same(measured, expected, 1e-10)


@pytest.mark.slow
def test_zero_bubble_still_defers_them():
    model, layout = tiny("llama", torch.float64), Layout(tensor=2, pipeline=2, pipeline_schedule="zero-bubble")
    measured, in_flight = on_ranks(4, measure, model, layout)
    assert set(in_flight) == {0}
    assert_same(measured, measure_reference(model, ragged((9, 4, 8))), 1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_a_failure_beside_a_collective_loses_nothing(sequence_parallel):
    model = tiny("llama", torch.float64, num_hidden_layers=2)
    layout = Layout(tensor=2, sequence_parallel=sequence_parallel)

    def run():
        engine = plait.Engine(model, layout=layout, optimizer=adamw, precision="fp64")
        wgrad = mock.Mock(side_effect=torch.OutOfMemoryError("planted")) if engine.rank else LinearImpl.wgrad
        with mock.patch.object(LinearImpl, "wgrad", wgrad), pytest.raises(RuntimeError) as caught:
            engine.step(ragged())
        cause, reports = gather_after_failure(caught.value, engine.rank)
        assert "planted" in str(cause) and reports == [0, 1]
        return engine.full_state_dict(), measure(model, layout)[0]

    weights, measured = pool.launch(run, 2, hang_timeout=20)
    assert_bit_equal(weights, model.state_dict())
    assert_same(measured, measure_reference(model, ragged((9, 4, 8))), 1e-10)


def test_the_watchdog_knows_the_wait():
    def leave_rank_0_waiting():
        if dist.get_rank() == 1:
            time.sleep(20)
        DistGroup(dist.group.WORLD).start_reduce_scatter(torch.ones(2, 3))()

    with pytest.raises(plait.PlaitError, match="Rank 1 is late"):
        pool.launch(leave_rank_0_waiting, 2, hang_timeout=1)
