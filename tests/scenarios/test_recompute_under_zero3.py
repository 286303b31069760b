"""GPT-2 under ZeRO-3 with offload and recompute, whether that was asked of plait or switched on in the model."""

import pytest
import torch

import plait
from examples.checkpointing_under_zero3 import train
from plait import Layout
from tests.support.batches import ragged
from tests.support.models import tiny
from tests.support.parity import assert_parity, measure_reference, on_ranks


@pytest.mark.slow
@pytest.mark.parametrize("asked_of", ["plait", "the model", "the model, reentrant"])
def test_the_gradients_are_the_stock_ones(asked_of):
    stock = tiny("gpt2", torch.float64)
    model = tiny("gpt2", torch.float64)
    if asked_of != "plait":
        model.gradient_checkpointing_enable({"use_reentrant": "reentrant" in asked_of})
    layout = Layout(
        data=2, zero=3, offload="parameters", recompute=1 if asked_of == "plait" else None, micro_batch_tokens=32
    )
    assert_parity(model, [layout], ragged(), expected=measure_reference(stock, ragged()))
    plan = on_ranks(2, lambda: str(plait.Engine(model, layout=layout, device="cpu").plan))
    assert ["transformer.h.*", "recompute"] in [line.split() for line in plan.splitlines()]


def test_the_example_trains(gpt2_folder):
    before, after = on_ranks(2, train, gpt2_folder)
    assert after < before
