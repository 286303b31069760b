"""Settings that the data turns into numbers: a batch in tokens, and intervals in epochs."""

import json

import pytest

import plait
from plait.config.values import in_steps
from plait.training.recipes import read_recipe
from tests.support.models import save_with_tokenizer
from tests.support.runs import metrics_of, small_run


def test_a_run_takes_its_batch_size_and_intervals_from_the_data_and_resumes_with_them(tmp_path):
    save_with_tokenizer(tmp_path / "model")
    settings = small_run(tmp_path / "model", tmp_path)
    del settings["train.batch_size"]
    rows = tmp_path / "rows.jsonl"
    rows.write_text("".join(json.dumps({"input_ids": [1 + row] * (4, 8)[row % 2]}) + "\n" for row in range(12)))
    settings |= {"train.batch_tokens": 18, "data.eval": str(rows), "output.loggers": []}
    settings |= {"train.eval_every": "0.5 epochs", "output.export_every": "epoch"}
    run = plait.train(settings)
    assert read_recipe(run).train.batch_size == 3
    plait.train(settings | {"train.epochs": 2})
    assert [line["step"] for line in metrics_of(run) if "eval_loss" in line and line["step"]] == [2, 4, 6, 8]
    assert sorted(path.name for path in (run / "exports").iterdir()) == ["step-4", "step-8"]


def test_a_given_batch_size_wins():
    train = read_recipe({"model.name": "a/b", "train.batch_tokens": 100}, ["train.batch_size=8"]).train
    train.fit_batch_size(2)
    assert train.batch_size == 8


@pytest.mark.parametrize(
    ("every", "steps"), [("epoch", 30), ("2 Epochs", 60), ("0.1 epochs", 3), (".25epoch", 8), ("1e-9 epochs", 1)]
)
def test_epochs_are_rounded_up_to_steps(every, steps):
    assert in_steps(every, lambda: 30) == steps


@pytest.mark.parametrize("word", ["train.eval_every=0 epochs", "train.eval_every=5m", "output.save_every=-1 epochs"])
def test_a_bad_interval_is_refused(word):
    with pytest.raises(plait.Refusal, match=r"0\.5 epochs"):
        read_recipe({"model.name": "a/b"}, [word])
