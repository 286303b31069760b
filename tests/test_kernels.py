"""Fast paths that a probe can't hold against the stock model, because they draw random numbers."""

import pytest
import torch

from plait import Layout
from plait.kernels import dropout as kernels
from tests.support.batches import ragged
from tests.support.models import tiny
from tests.support.parity import assert_parity


@pytest.mark.parametrize("rate", [0.125, 0.5])
def test_dropout_drops_its_share_independently_and_keeps_the_mean(rate):
    values = (1 + torch.rand(1001, 999)).T.requires_grad_()
    first, second = kernels.dropout(values, rate), kernels.dropout(values, rate)
    dropped = first == 0
    assert dropped.float().mean() == pytest.approx(rate, abs=0.002)
    assert (dropped & (second == 0)).float().mean() == pytest.approx(rate**2, abs=0.002)
    torch.testing.assert_close(first[~dropped], values[~dropped] / (1 - rate))
    torch.testing.assert_close(torch.autograd.grad(first.sum(), values)[0], first / values)


@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen2"])
def test_attention_with_dropout_is_the_stock_one_where_nothing_is_dropped(family, monkeypatch):
    rates = []
    monkeypatch.setattr(kernels, "_QUERIES_AT_ONCE", 8)
    monkeypatch.setattr(kernels, "dropout", lambda values, rate: rates.append(rate) or values)
    key = "attn_pdrop" if family == "gpt2" else "attention_dropout"
    # Too low for the stock code, which runs in windowed layers, ever to drop anything.
    assert_parity(tiny(family, torch.float64, **{key: 1e-14}), [Layout()], ragged())
    assert set(rates) == {1e-14}
