"""A split's slice has the rows that the datasets library gives."""

import json

import datasets
import pytest

import plait
from plait.data.readers.source import Source

ROWS = [{"text": str(number)} for number in range(25)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slices")
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)).save_to_disk(folder / "saved")
    return folder


def read(path, split):
    return [row.fields for row in Source("data.train", str(path), split=split).rows(lambda names: True)]


@pytest.mark.parametrize("bounds", [":3", "3:7", "20:", "-4:", ":-4", ":10%", "50%:", "-20%:", ":0", "7:3", ":1_000"])
def test_a_slice_is_that_of_datasets(folder, bounds):
    (wanted,) = datasets.ReadInstruction.from_spec(f"train[{bounds}]").to_absolute({"train": len(ROWS)})
    for path, split in [("rows.jsonl", "train"), ("rows.jsonl", ""), ("saved", "train")]:
        assert read(folder / path, f"{split}[{bounds}]") == ROWS[wanted.from_ : wanted.to]


def test_each_slice_has_its_own_place_in_the_cache(folder):
    splits = ["train", "train[:3]", "train[:3%]", "train[3:]"]
    assert len({Source("data.train", str(folder / "rows.jsonl"), split=each).fingerprint() for each in splits}) == 4


@pytest.mark.parametrize("split", ["train[3]", "train[:1.5%]", "train[:3]+test", "train[:3"])
def test_what_is_no_slice_is_refused(folder, split):
    with pytest.raises(plait.Refusal, match=r"written as train\[:20%\]"):
        Source("data.train", str(folder / "rows.jsonl"), split=split).check()
