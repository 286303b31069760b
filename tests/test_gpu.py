"""CUDA and NCCL, on up to two of the GPUs that there are."""

import json

import pytest
import torch

import plait
from plait import Layout
from tests.support.batches import ragged
from tests.support.models import FAMILIES, tiny
from tests.support.parity import assert_parity, assert_same, measure_engine, measure_stock, on_ranks

pytestmark = pytest.mark.gpu

RANKS = max(1, min(2, torch.cuda.device_count()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("family", FAMILIES)
def test_parity(family, dtype):
    layouts = [Layout(data=RANKS, zero=zero, recompute=zero / 3, micro_batch_tokens=32) for zero in range(4)]
    assert_parity(tiny(family, dtype), layouts, ragged(), device="cuda")


@pytest.mark.skipif(RANKS < 2, reason="needs two GPUs")
def test_parity_under_tensor_parallel():
    layouts = [Layout(tensor=2), Layout(tensor=2, sequence_parallel=True, recompute=1)]
    assert_parity([tiny(family) for family in FAMILIES], layouts, ragged(), device="cuda")


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 5e-2), ("fp16", 5e-3)])
@pytest.mark.parametrize("zero", [1, 3])
def test_narrow_precisions(precision, tolerance, zero):
    model, layout = tiny("llama"), Layout(data=RANKS, zero=zero, micro_batch_tokens=32)
    measured = on_ranks(RANKS, lambda: measure_engine(model, layout, ragged(), precision=precision), device="cuda")
    assert_same(measured, measure_stock(model, ragged()), tolerance)


def test_recompute_replays_dropout():
    model = tiny(attn_pdrop=0.3, resid_pdrop=0.3)

    def measure(share):
        return measure_engine(model, Layout(data=RANKS, recompute=share), ragged(), precision="fp32")

    assert_same(*on_ranks(RANKS, lambda: (measure(1), measure(0)), device="cuda"), 1e-6)


def test_a_run_lowers_its_loss(gpt2_folder, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "the cat", "completion": " sat on the mat."}\n' * 8)
    recipe = {
        "model.name": gpt2_folder,
        "data.train": tmp_path / "rows.jsonl",
        "output.dir": tmp_path / "run",
    }
    folder = plait.train(recipe | {"layout.data": RANKS, "train.steps": 10, "optimizer.lr": 1e-2})
    first, *_, last = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    assert last["loss"] < first["loss"] / 2
    assert "device: cuda" in (folder / "recipe.yaml").read_text()
