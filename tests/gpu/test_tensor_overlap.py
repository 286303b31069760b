"""Tensor parallel's reductions run on NCCL's stream beside the wgrads, in eager and in compiled blocks."""

from unittest import mock

import pytest

import plait
from plait import Layout, fast_paths
from plait.distributed import comm
from plait.fast_paths import FastPath
from plait.parallel import compile as compiling
from tests.support.batches import ragged
from tests.support.gpu import on_gpus
from tests.support.marks import sweep_except
from tests.support.models import tiny
from tests.support.overlap import recording_order, wgrads_in_flight
from tests.support.parity import GradientsAsWeights, Measured, adamw, assert_same, measure_reference

pytestmark = pytest.mark.gpu


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("sequence_parallel", "options", "expected"),
    [(True, {}, [2, 3]), (False, {"lora": {}, "quantize": "nf4"}, [4])],
    ids=["sequence parallel", "QLoRA"],
)
def test_the_stream_waits_after_the_wgrads_and_before_it_reads(sequence_parallel, options, expected):
    def run():
        from tests.emulator.races import watching

        layout = Layout(tensor=2, sequence_parallel=sequence_parallel)
        engine = plait.Engine(tiny("llama", num_hidden_layers=1), layout=layout, optimizer=adamw, **options)
        with watching() as races, recording_order() as events:
            engine.step(ragged((9, 4)))
        with watching() as planted, mock.patch.object(comm, "_wait", lambda work, result: result):
            engine.step(ragged((9, 4)))
        return wgrads_in_flight(events), races, planted

    in_flight, races, planted = on_gpus(run, self_tests=False)
    assert in_flight == expected
    assert not races and planted


@pytest.mark.slow
@pytest.mark.parametrize("sequence_parallel", sweep_except([False, True], True))
def test_compiled_blocks_keep_the_order(sequence_parallel):
    model, batch = tiny("llama", num_hidden_layers=2, head_dim=8), ragged((20, 11))

    def run():
        compiling._MIN_PARAMETERS, compiling._MIN_TOKENS = 0, 8
        layout = Layout(tensor=2, sequence_parallel=sequence_parallel)
        engine = plait.Engine(model, layout=layout, optimizer=GradientsAsWeights, precision="fp16")
        with recording_order() as events, fast_paths.recording() as record:
            result = engine.step(batch)
        assert FastPath.COMPILE in record.ran and FastPath.COMPILE not in record.failed
        return Measured(result.loss, result.grad_norm, engine.full_state_dict()), wgrads_in_flight(events)

    measured, in_flight = on_gpus(run, self_tests=False)
    assert in_flight == [2, 3] * 2
    assert_same(measured, measure_reference(model, batch), 5e-3)
