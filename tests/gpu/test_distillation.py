"""A teacher on CUDA, whose states wait on the host."""

import pytest

from plait import Layout
from tests.support.batches import ragged
from tests.support.gpu import on_gpus
from tests.support.marks import layout_id, sweep_only
from tests.support.models import tiny
from tests.support.parity import assert_same
from tests.support.teachers import divergence_loss, measure_taught, measure_whole

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


@pytest.mark.parametrize(
    "layout", [Layout(zero=3), *sweep_only([Layout(data=2, offload="parameters"), Layout(tensor=2)])], ids=layout_id
)
def test_the_divergence_in_half_precision_is_near_that_of_the_whole_logits(layout):
    student, teacher, batch = tiny("llama"), tiny("llama", seed=1, hidden_size=48, vocab_size=120), ragged()

    def measure():
        return [
            measure_taught(student, teacher, layout, batch, divergence_loss(0.5), each) for each in ("bf16", "fp16")
        ]

    expected = measure_whole(student, teacher, batch, 0.5)
    for measured, tolerance in zip(on_gpus(measure, layout.ranks, self_tests=False), (5e-2, 5e-3), strict=True):
        assert_same(measured, expected, tolerance)
