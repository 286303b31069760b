"""oneDNN's products, which tiny models are too small for unless the thresholds are lowered."""

from unittest.mock import patch

import pytest
import torch

from plait import Layout, compat
from plait.cpu import onednn
from tests.support.batches import ragged
from tests.support.models import tiny
from tests.support.parity import assert_same, logged_warnings, measure_engine, measure_reference, on_ranks

IS_X86 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
pytestmark = pytest.mark.skipif(not IS_X86, reason="only x86 multiplies through oneDNN")


def at_any_size():
    sizes = {"_SMALLEST_MATRIX": 1, "_FEWEST_ROWS": 1, "_STRIP": 16, "_LONGEST_WHOLE": 40}
    return patch.multiple(onednn, _has_avx512=lambda: True, **sizes)


def measure_counting(model, layout, **options):
    with at_any_size(), patch.object(compat, "onednn_linear", wraps=compat.onednn_linear) as product:
        measured = measure_engine(model, layout, ragged(), precision="fp32", device="cpu", **options)
    return measured, {size for call in product.call_args_list for size in call.args[1].shape}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("gpt2", Layout(data=2, zero=3, recompute=1)),
        ("llama", Layout(tensor=2)),
        ("llama", Layout(pipeline=2, pipeline_schedule="zero-bubble")),
    ],
)
def test_gradients_are_the_references(family, layout):
    model = tiny(family, **{"n_inner" if family == "gpt2" else "intermediate_size": 34})
    measured, sizes = on_ranks(2, measure_counting, model, layout)
    assert_same(measured, measure_reference(model, ragged()), 1e-5)
    assert 34 // layout.tensor in sizes


def test_adapters_get_the_same_gradients():
    model, lora = tiny("llama"), {"rank": 4}
    expected = measure_engine(model, Layout(), ragged(), lora=lora, device="cpu")
    assert_same(measure_counting(model, Layout(), lora=lora)[0], expected, 1e-5)


@pytest.mark.parametrize("rows", [1, 17, 64, 131])
def test_products_take_any_strides(rows):
    left, right, other = torch.randn(rows, 80)[:, ::2], torch.randn(50, 60)[5:45, :33], torch.randn(33, rows).T
    with at_any_size():
        torch.testing.assert_close(onednn.matmul(left, right, right[:33, 0]), left @ right + right[:33, 0])
        torch.testing.assert_close(
            onednn.matmul_transposed(left, other, right.clone()), left.T @ other + right, atol=1e-4, rtol=0
        )


@pytest.mark.parametrize(("capability", "is_used"), [("AVX512", True), ("AVX2", False)])
def test_it_is_used_only_with_avx512(capability, is_used, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    monkeypatch.setattr(onednn, "_has_avx512", onednn._has_avx512.__wrapped__)
    assert onednn.can_multiply(*torch.randn(2, 256, 256)) == is_used


def test_a_wrong_product_is_not_used(monkeypatch):
    product = compat.onednn_linear
    monkeypatch.setattr(compat, "onednn_linear", lambda *args: product(*args).bfloat16().float())
    monkeypatch.setattr(onednn, "_matches_torch", onednn._matches_torch.__wrapped__)
    left, right = torch.randn(2, 256, 256)
    with at_any_size(), logged_warnings() as said:
        assert torch.equal(onednn.matmul(left, right), left @ right)
    assert ["oneDNN is off" in warning for warning in said] == [True]
