"""Keys and values that later layers reuse, on CUDA."""

import pytest
import torch

from plait import Layout
from plait.parallel import compile as compiling
from tests.parallel.test_shared_state import gemma4, without_sharp_attention
from tests.support.batches import ragged
from tests.support.gpu import on_gpus
from tests.support.parity import (
    assert_parity,
    assert_same,
    logged_warnings,
    measure_engine,
)

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


def test_they_pass_between_stages():
    layout = Layout(pipeline=2, pipeline_schedule="interleaved", recompute=0.5, offload="parameters")
    assert_parity(gemma4(), [layout], ragged(), device="cuda")


def test_they_pass_between_compiled_blocks():
    model, batch = without_sharp_attention(gemma4(torch.float32)), ragged([60] * 36 + [31])

    def measure():
        layout = Layout(recompute=1, micro_batch_tokens=1200)
        eager = measure_engine(model, layout, batch, precision="fp16")
        compiling._MIN_PARAMETERS = 0
        with logged_warnings() as said:
            compiled = measure_engine(model, layout, batch, precision="fp16")
        return eager, compiled, torch._dynamo.utils.counters["stats"]["unique_graphs"], said

    eager, compiled, graphs, said = on_gpus(measure, ranks=1)
    assert (graphs, said) == (4, []), "a graph for each kind of layer, whatever the length"
    assert_same(compiled, eager, 5e-3)
