"""GPT-2 under 3D tensor parallel on eight ranks, in fp16 with recompute, and rows beyond its table of positions."""

import json

import pytest
import torch

import plait
from examples.cube_in_fp16 import train
from plait import Layout
from tests.support.batches import ragged
from tests.support.models import tiny
from tests.support.parity import assert_same, measure_engine, measure_reference, on_ranks

pytestmark = pytest.mark.slow

CUBE = {"tensor": 8, "tensor_mode": "3d", "recompute": 1}


def test_any_number_of_rows_share_one_row_of_positions():
    model = tiny("gpt2")
    batches = [ragged(lengths) | {"position_ids": torch.arange(2, 15)[None]} for lengths in [(13,), (13, 4, 9, 9, 2)]]

    def run():
        return [measure_engine(model, Layout(**CUBE), batch, precision="fp16", device="cpu") for batch in batches]

    for measured, batch in zip(on_ranks(8, run), batches, strict=True):
        assert_same(measured, measure_reference(model, batch), 5e-3)


@pytest.mark.usefixtures("pooled_ranks")
def test_rows_of_2048_are_refused_on_a_table_of_1024_and_train_on_a_longer_one(tmp_path):
    tiny("gpt2", n_positions=1024, n_layer=1, n_embd=4, n_head=2).save_pretrained(tmp_path / "model")
    (tmp_path / "rows.jsonl").write_text(json.dumps({"input_ids": [5, 6] * 1024}))
    recipe = {
        "model.name": tmp_path / "model",
        "data": {"train": tmp_path / "rows.jsonl", "max_length": 2048},
        "layout": CUBE,
        "train": {"precision": "fp16", "device": "cpu"},
        "output.dir": tmp_path / "run",
    }
    message = r"2048.*1024 positions.*model\.config\.max_position_embeddings=2048"
    with pytest.raises(plait.Refusal, match=message):
        plait.train(recipe)

    def step():
        engine = plait.Engine(tmp_path / "model", layout=Layout(**CUBE), optimizer=torch.optim.SGD, device="cpu")
        engine.step(ragged((2048,)))

    with pytest.raises(plait.Refusal, match=r"2048.*1024.*max_position_embeddings"):
        on_ranks(8, step)

    folder = plait.train(recipe | {"model.config.max_position_embeddings": 2048})
    metrics = json.loads((folder / "metrics.jsonl").read_text())
    assert (metrics["tokens"], "skipped" in metrics) == (2048, False)


def test_the_example_trains(gpt2_folder):
    before, after = on_ranks(8, train, gpt2_folder)
    assert after < before
