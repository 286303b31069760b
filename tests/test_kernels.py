"""Fast paths that a probe can't hold against the stock model, because they draw random numbers or are compiled."""

import pytest
import torch

from plait import Layout
from plait.kernels import dropout as kernels
from plait.parallel.compile import compile_blocks
from tests.support.batches import ragged
from tests.support.models import tiny
from tests.support.parity import assert_parity, remarks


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


def differs(forward):
    return lambda hidden: 1.2 * forward(hidden)


def differs_in_backward(forward):
    return lambda hidden: forward(1.2 * hidden - 0.2 * hidden.detach())


def fails(forward):
    def compiled(hidden):
        raise RuntimeError("no compiler")

    return compiled


@pytest.mark.parametrize(
    ("compiler", "reason"),
    [(differs, "differs"), (differs_in_backward, "differs"), (fails, "no compiler")],
)
def test_blocks_that_compile_wrongly_run_the_stock_code(compiler, reason, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda forward, **options: compiler(forward))
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(0.5), torch.nn.Linear(4, 4))
    hidden = torch.randn(1, 1024, 4, requires_grad=True)

    def measure():
        torch.manual_seed(0)
        output = model(hidden)
        return output, *torch.autograd.grad(output.sum(), [hidden, *model.parameters()])

    expected = measure()
    compile_blocks(model)
    with remarks() as said:
        torch.testing.assert_close(measure(), expected, rtol=0, atol=0)
    assert [reason in remark for remark in said] == [True]


def test_compiled_blocks_run_only_on_long_passes_with_gradients(monkeypatch):
    lengths = []

    def compiler(forward, **options):
        return lambda hidden: lengths.append(hidden.shape[1]) or forward(hidden)

    monkeypatch.setattr(torch, "compile", compiler)
    compile_blocks([block := torch.nn.Linear(4, 4)])
    for length, with_gradients in ((9, True), (2000, False), (2001, True), (2002, True)):
        with torch.set_grad_enabled(with_gradients):
            block(torch.randn(1, length, 4))
    assert lengths == [2001, 2001, 2002]
