"""Keys and values that later layers reuse, on CUDA."""

import pytest

from plait import Layout
from tests.parallel.test_shared_state import gemma4
from tests.support.batches import ragged
from tests.support.parity import (
    assert_parity,
)

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


def test_they_pass_between_stages():
    layout = Layout(pipeline=2, pipeline_schedule="interleaved", recompute=0.5, offload="parameters")
    assert_parity(gemma4(), [layout], ragged(), device="cuda")
