"""Which rows a run takes: those of a hub data set's named files, and each of equal rows once."""

import json

import pytest

import plait
from plait.data.readers.hub import HubSplit, load_from_hub
from plait.data.readers.listing import SplitRequest
from plait.data.readers.source import Source
from plait.training.api import start_preparation
from plait.training.recipes import read_recipe
from tests.support.models import save_with_tokenizer


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.mark.parametrize("key", ["data.train", "data.eval"])
def test_data_files_are_the_split(tmp_path, monkeypatch, key):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    (repository := tmp_path / "repository").mkdir()
    for name in ("train", "extra"):
        write(repository / f"{name}.jsonl", [{"text": name}])
    wanted = HubSplit(str(repository), None, None, SplitRequest(key, None), ("extra.*",))
    assert list(load_from_hub(key, wanted)) == [{"text": "extra"}]
    with pytest.raises(plait.Refusal, match="is for the hub"):
        Source(key, str(repository), data_files=("extra.*",)).check()


def test_repeated_pairs_are_left_out_across_sources_before_a_share_is_held_out(tmp_path):
    save_with_tokenizer(tmp_path / "model")
    pairs = [{"prompt_ids": [1], "chosen_ids": [2], "rejected_ids": [last]} for last in (3, 4, 3, 5, 6, 4)]
    sources = [write(tmp_path / f"{name}.jsonl", rows) for name, rows in (("a", pairs), ("b", pairs[:2]))]
    settings = {"model.name": str(tmp_path / "model"), "data.train": sources, "data.deduplicate": True}

    def rejected(*arguments):
        rows, _ = start_preparation(read_recipe(settings, ["train.objective=dpo", *arguments]), is_strict=True)
        return [int(rows.rows(item)[1][0, 1]) for item in range(len(rows))]

    assert rejected() == [3, 4, 5, 6]
    assert rejected("data.eval=0.25") == [4, 5, 6]
    with pytest.raises(plait.Refusal, match="compares all rows"):
        rejected("data.streaming=true", "train.steps=1")


@pytest.mark.parametrize(
    ("arguments", "lengths"),
    [
        ("data.join_texts=false", [8, 3, 3]),
        ("data.join_texts=false data.split_texts=true", [8, 8, 5, 3, 3]),
        ("data.join_texts=false data.split_texts=true data.min_length=5", [8, 8, 5]),
        ("data.join_texts=false data.min_length=4", [8]),
        ("data.join_texts=false data.deduplicate=true", [8, 3]),
        ("data.deduplicate=true", [8, 8, 8, 3]),
    ],
)
def test_texts_stay_apart_and_short_rows_are_dropped(tmp_path, caplog, arguments, lengths):
    save_with_tokenizer(tmp_path / "model")
    rows = write(tmp_path / "a.jsonl", [{"text": text} for text in ("!#$%&()*+/<=>@[]^_{}", "~|", "~|")])
    settings = {"model.name": str(tmp_path / "model"), "data.train": rows, "data.max_length": 8}
    rows, _ = start_preparation(read_recipe(settings, arguments.split()), is_strict=True)
    assert [rows.rows(item)[0].shape[1] for item in range(len(rows))] == lengths
    assert ("compares whole blocks" in caplog.text) == (arguments == "data.deduplicate=true")
