"""Large units are gathered and reduced without buffers, which tiny models reach only with the threshold lowered."""

from unittest.mock import patch

import torch

from plait import Layout
from plait.distributed import gloo
from tests.support.batches import ragged
from tests.support.models import tiny
from tests.support.parity import assert_bit_equal, assert_same, measure_engine, measure_stock, on_ranks


def measure_directly(model, layout, precision):
    with (
        patch.object(gloo, "_FEWEST_DIRECT", 1),
        patch.object(gloo, "_gather", wraps=gloo._gather) as gather,
        patch.object(gloo, "_reduce", wraps=gloo._reduce) as reduce,
    ):
        measured = measure_engine(model, layout, ragged(), precision=precision, device="cpu")
    assert gather.called and reduce.called
    return measured


def test_short_and_empty_chunks_give_the_stock_gradients():
    model = tiny("mixtral", torch.float64, num_hidden_layers=1)  # 3 experts on 4 ranks
    layouts = [Layout(data=4, zero=3, recompute=1, micro_batch_tokens=8), Layout(data=4, replicas=2, zero=1)]
    for measured in on_ranks(4, lambda: [measure_directly(model, layout, "fp64") for layout in layouts]):
        assert_same(measured, measure_stock(model, ragged()), 1e-10)


def test_bf16_gives_the_same_bits_as_through_buffers():
    model, layout = tiny("gpt2"), Layout(data=2, zero=2, micro_batch_tokens=16)

    def both():
        buffered = measure_engine(model, layout, ragged(), precision="bf16", device="cpu")
        return buffered.gradients, measure_directly(model, layout, "bf16").gradients

    assert_bit_equal(*on_ranks(2, both))
