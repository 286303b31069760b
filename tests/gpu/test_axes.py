"""Each axis over NCCL, on the GPU's fast paths, against the unmodified model in one process."""

import warnings

import pytest
import torch

import plait
from plait import Layout
from plait.config.layout import SCHEDULES
from plait.parallel.pipeline import p2p
from tests.support.batches import ragged
from tests.support.gpu import on_gpus
from tests.support.models import tiny
from tests.support.parity import adamw, assert_bit_equal, assert_same, measure_engine, measure_reference

pytestmark = pytest.mark.gpu

LAYOUTS = {
    "zero": {"data": 2, "zero": 3, "recompute": 0.5},
    "tensor": {"tensor": 2},
    "sequence": {"tensor": 2, "sequence_parallel": True, "recompute": 1},
    **{schedule: {"pipeline": 2, "pipeline_schedule": schedule} for schedule in SCHEDULES},
    "long gpipe": {"pipeline": 4, "pipeline_schedule": "gpipe"},
    "pipeline and zero": {"pipeline": 2, "pipeline_schedule": "interleaved", "data": 2, "zero": 3},
    "pipeline and tensor": {"pipeline": 2, "tensor": 2, "offload": "optimizer"},
    "replicas": {"data": 4, "replicas": 2, "zero": 3},
    "2d": {"tensor": 4, "tensor_mode": "2d"},
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_reference_gradients_with_no_deprecated_call(name):
    """On the emulator every send blocks until it is received."""
    model, batch = tiny("llama", num_hidden_layers=4, head_dim=8), ragged((20, 11) * 5)
    layout = Layout(**LAYOUTS[name], micro_batch_tokens=32)

    def measure():
        with warnings.catch_warnings(action="error", category=FutureWarning):
            return measure_engine(model, layout, batch, precision="fp16")

    # Between them, these two layouts reach every self-test that the others do.
    measured = on_gpus(measure, layout.ranks, self_tests=name in ("zero", "pipeline and tensor"))
    assert_same(measured, measure_reference(model, batch), 5e-3)
    assert measured.warnings == []


def fail_on_call(number):
    calls = iter(range(10**6))

    def hook(*_):
        if next(calls) == number:
            raise torch.OutOfMemoryError("planted")

    return hook


@pytest.mark.parametrize(("schedule", "ranks", "failing"), [("1f1b", 2, 1), ("gpipe", 3, 0), ("interleaved", 2, None)])
def test_after_a_failure_no_send_is_left_for_the_next_engine(schedule, ranks, failing):
    """`failing` is the rank whose block raises. Without one, a rank has no memory for what it is to receive."""
    model, batch = tiny("llama", num_hidden_layers=4), ragged((20, 11) * 4)
    layout = Layout(pipeline=ranks, pipeline_schedule=schedule, micro_batch_tokens=32)

    def run():
        engine, older = (plait.Engine(model, layout=layout, optimizer=each, precision="fp32") for each in (adamw, None))
        parallel_model, post = engine._model, p2p.P2P._post_next
        if engine.rank == failing:
            parallel_model.modules[parallel_model.partition.stages[failing].own[0]].register_forward_pre_hook(
                fail_on_call(2)
            )
        elif failing is None and engine.rank == 1:
            fail = fail_on_call(2)
            engine._runner.p2p._post_next = lambda rank: fail() or post(engine._runner.p2p, rank)
        with pytest.raises(torch.OutOfMemoryError, match="planted"):
            engine.step(batch)
        weights = engine.full_state_dict()
        return weights, older.evaluate(batch).loss, measure_engine(model, layout, batch, precision="fp32")

    weights, loss, measured = on_gpus(run, ranks)
    assert_bit_equal(weights, model.state_dict())
    assert_same(measured, expected := measure_reference(model, batch), 1e-5)
    assert loss == pytest.approx(expected.loss, rel=1e-5)


def test_after_an_interrupt_no_engine_gets_what_may_be_under_way():
    def interrupt(*_):
        raise KeyboardInterrupt

    def run():
        engine = plait.Engine(tiny(), layout=Layout(pipeline=2), optimizer=adamw)
        engine._model.root.register_forward_pre_hook(interrupt)
        engine._runner.p2p.prefetch = engine._runner.p2p.receive = interrupt
        with pytest.raises(KeyboardInterrupt):
            engine.step(ragged())
        plait.Engine(tiny(), layout=Layout(pipeline=2))

    with pytest.raises(plait.PlaitError, match="start the job again"):
        on_gpus(run)
