"""Rows of tokens that train beside LoRA, with the fused loss and in 16 bits."""

import copy

import pytest

from plait import Layout
from tests.gpu.test_budgets import most_waits, small
from tests.support.adapters import make_peft_model, measure_peft
from tests.support.batches import ragged
from tests.support.gpu import HALF_PRECISIONS, on_gpus, tiny_with_head_dim
from tests.support.marks import layout_id
from tests.support.parity import assert_same, measure_engine

pytestmark = pytest.mark.gpu

TOKENS = [95, *range(4, 90, 7)]


@pytest.mark.parametrize("layout", [Layout(), Layout(tensor=2)], ids=layout_id)
def test_gradients(layout, tmp_path):
    model = tiny_with_head_dim(8)
    expected = measure_peft(make_peft_model(copy.deepcopy(model), tmp_path, trainable_token_indices=TOKENS), ragged())
    precision, tolerance = HALF_PRECISIONS[1]
    options = {"lora": {"adapter": tmp_path}, "precision": precision}
    measured = on_gpus(lambda: measure_engine(model, layout, ragged(), **options), layout.ranks)
    assert_same(measured, expected, tolerance)


def test_they_add_no_wait(tmp_path):
    make_peft_model(tiny_with_head_dim(8), tmp_path, trainable_token_indices=TOKENS)
    assert len(waits := most_waits(tiny_with_head_dim(8), small(), lora={"adapter": tmp_path})) <= 2, waits
