"""FSDP's own collectives, and offload's streams, carry a unit whose tensors have two dtypes."""

import pytest

from plait import Layout
from tests.support.batches import ragged
from tests.support.parity import assert_same, measure_engine, measure_reference, on_ranks
from tests.support.routers import ernie

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


@pytest.mark.parametrize("offload", ["none", "parameters"])
def test_what_transformers_keeps_in_fp32_stays_fp32(offload, tmp_path):
    hf_model, batch, layout = ernie(tmp_path), ragged(), Layout(data=2, zero=3, offload=offload, micro_batch_tokens=12)
    measured = on_ranks(2, lambda: measure_engine(tmp_path, layout, batch, precision="bf16"), device="cuda")
    assert_same(measured, measure_reference(hf_model, batch), 5e-2)
