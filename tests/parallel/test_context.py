"""Context parallel gives the numbers of one process."""

import pytest
import torch

from plait import Layout
from tests.support.batches import ragged
from tests.support.hybrids import hybrid
from tests.support.models import FAMILIES, tiny
from tests.support.parity import assert_parity


@pytest.mark.parametrize("family", FAMILIES)
def test_families(family):
    assert_parity(tiny(family, torch.float64), [Layout(context=2)], ragged())


@pytest.mark.parametrize(
    "layout",
    [
        Layout(context=8),
        Layout(context=2, tensor=2, pipeline=2, sequence_parallel=True, recompute=1.0),
        Layout(context=2, tensor=4, tensor_mode="2d"),
    ],
)
def test_more(layout):
    assert_parity([tiny(f, torch.float64) for f in ("gemma2", "gptj")], [layout], ragged())


def test_hybrid():
    assert_parity(hybrid("qwen3_5_text"), [Layout(context=3)], ragged())


def test_expert():
    assert_parity(
        tiny("mixtral", torch.float64),
        [
            Layout(context=2, data=3, expert=2),
            Layout(context=2, data=3, expert=3),
            Layout(context=3, data=2, expert=2, zero=0),
        ],
        ragged(),
    )
