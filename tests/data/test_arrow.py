"""Parquet, Arrow, saved data sets and hub names."""

import os
import tracemalloc

import datasets
import pyarrow.feather
import pyarrow.parquet
import pytest

from plait.data.readers.arrow import read_arrow_file
from plait.data.readers.files import DataFile
from plait.data.readers.source import Source
from plait.errors import Refusal
from tests.data.test_readers import CSV, JSONL, ROWS, fields, rows_at, write

CHATS = [{"messages": [{"role": "user", "arguments": {key: 1}}, {"role": key}]} for key in "xy"]
CARD = """---
configs:
- config_name: main
  data_files:
  - {split: train, path: a.jsonl}
  - {split: test, path: b.jsonl}
- config_name: other
  data_files: c.csv
---
"""


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


@pytest.fixture
def repository(tmp_path):
    files = {"README.md": CARD, "a.jsonl": JSONL * 2, "b.jsonl": JSONL, "c.csv": CSV}
    for name, content in files.items():
        write(tmp_path / "some/name" / name, content)
    return tmp_path / "some/name"


@pytest.mark.parametrize("path", ["a.parquet", "a.arrow", "saved", "saved/*.arrow"])
def test_the_nulls_that_arrow_adds_are_dropped(tmp_path, path):
    dataset = datasets.Dataset.from_list(CHATS * 150)
    dataset.to_parquet(tmp_path / "a.parquet")
    pyarrow.feather.write_feather(dataset.data.table, tmp_path / "a.arrow")
    dataset.save_to_disk(tmp_path / "saved")
    rows = rows_at(tmp_path / path)
    assert fields(rows) == CHATS * 150
    assert rows[-1].place.endswith(", row 300") and 0.8 < rows[-1].progress <= 1


@pytest.mark.skipif(not hasattr(datasets, "Json"), reason="this release of datasets has no JSON feature")
@pytest.mark.parametrize("path", ["a.parquet", "saved"])
def test_json_features_are_decoded_and_keep_their_nulls(tmp_path, path):
    rows = [{"messages": [{"a": None}, {"b": [1]}], "tools": {"c": "007"}}]
    features = datasets.Features(messages=datasets.List(datasets.Json()), tools=datasets.Json())
    dataset = datasets.Dataset.from_list(rows, features)
    dataset.to_parquet(tmp_path / "a.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    assert fields(rows_at(tmp_path / path)) == rows


def test_a_saved_dictionary_gives_the_fitting_split(tmp_path):
    splits = {"train": datasets.Dataset.from_list(ROWS), "test": datasets.Dataset.from_list(CHATS)}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    assert (fields(rows_at(tmp_path)), fields(rows_at(tmp_path, "data.eval"))) == (ROWS, CHATS)
    assert Source("data.train", str(tmp_path)).fingerprint() != Source("data.eval", str(tmp_path)).fingerprint()


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
@pytest.mark.parametrize(
    ("content", "message"), [("PAR1", "cut short"), ("", "cut short"), ("version https://git-lfs", "git lfs pull")]
)
def test_a_broken_file_is_refused(tmp_path, name, content, message):
    with pytest.raises(Refusal, match=f"^{name}: .*{message}"):
        rows_at(write(tmp_path / name, content))


@pytest.mark.parametrize("is_local", [True, False])
def test_configs_and_splits_are_chosen_or_listed(repository, monkeypatch, capfd, is_local):
    monkeypatch.chdir(repository.parents[1])  # where datasets takes the folder for the hub's some/name
    path = str(repository) if is_local else "some/name"
    assert fields(rows_at(path, config="main")) == ROWS * 2
    assert fields(rows_at(path, "data.eval", config="main")) == ROWS
    main, again, other = (
        Source("data.train", path, "main", split).fingerprint() for split in ("train", "train", "test")
    )
    assert main == again != other
    assert capfd.readouterr().err == ""
    for options, message in [
        ({}, "needs a config. It has main, other"),
        ({"config": "mian"}, "no config named mian. It has main, other"),
        ({"config": "main", "split": "dev"}, "no split named dev. It has test, train"),
    ]:
        with pytest.raises(Refusal, match=f"^data.train={path} .*{message}"):
            rows_at(path, **options)


def test_cells_stay_text_in_a_folder_with_a_card(repository):
    assert fields(rows_at(repository, config="other")) == ROWS


@pytest.mark.parametrize(
    ("path", "message"),
    [("some/name", "Couldn't reach.*network"), ("train.jsonl", "neither a file"), ("s3://a/b", "Download it first")],
)
def test_a_name_that_cannot_be_reached_is_refused(monkeypatch, path, message):
    def fail(*_, **__):
        raise ConnectionError("Couldn't reach the Hub")

    monkeypatch.setattr(datasets, "load_dataset_builder", fail)
    with pytest.raises(Refusal, match=message):
        rows_at(path)


def test_a_page_of_parquet_is_not_copied_through_python(tmp_path):
    rows, size = 256, 2**14
    table = pyarrow.table({"text": ["a"] * rows, "image": [os.urandom(size) for _ in range(rows)]})
    pyarrow.parquet.write_table(table, file := tmp_path / "rows.parquet")
    assert len(rows_at(file)) == rows
    tracemalloc.start()
    try:
        for _ in read_arrow_file(DataFile(file, file.name), is_parquet=True):
            pass
        assert tracemalloc.get_traced_memory()[1] < rows * size / 4
    finally:
        tracemalloc.stop()


def test_a_slice_of_a_hub_split_is_that_of_the_library_and_its_first_rows_need_no_download(repository, monkeypatch):
    monkeypatch.chdir(repository.parents[1])
    first = Source("data.train", "some/name", "main", "train[1:3]").rows(bool, downloads=False)
    assert fields(first) == (ROWS * 2)[1:3] and not list(datasets.config.HF_DATASETS_CACHE.rglob("*.arrow"))
    for split in ("train[:50%]", "train[-1:]"):
        wanted = list(datasets.load_dataset("some/name", "main", split=split))
        assert fields(rows_at("some/name", config="main", split=split)) == wanted
        assert fields(Source("data.train", "some/name", "main", split).rows(bool, downloads=False)) == wanted
