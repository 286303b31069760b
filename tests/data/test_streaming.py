"""A stream gives an ordinary run's rows, shuffles and mixes them, and goes on from any position. Its sizes are shrunk,
so that a few hundred rows span many pieces, windows and groups.
"""

import csv
import gzip
import io
import json
import logging
import lzma
import os
import re
import shutil
from collections import Counter
from itertools import islice

import datasets
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from plait.data.dataset import Dataset
from plait.data.group_tokenizer import GroupTokenizer
from plait.data.images.rows import IMAGE_INPUTS
from plait.data.readers import files, json_rows, spans
from plait.data.streaming import ahead, shards, source, windows
from plait.data.streaming.opening import Resumption
from plait.data.streaming.stream import StreamFeed
from plait.distributed import job
from plait.errors import PlaitError, Refusal
from plait.training.objectives.registry import ObjectiveFactory
from plait.training.recipes import read_recipe
from plait.training.streamed_inputs import inputs_for
from tests.support.marks import sweep_except
from tests.support.pictures import data_uri, draw_picture, encode
from tests.support.processors import save_toy

ROWS = [{"prompt": f"{row:03} thé cat" + " sat" * (row % 5), "completion": ' on, "the"\nmat'} for row in range(120)]
TEXT = "".join(f"line {row} of thé mat\n" for row in range(150))
BATCH = 7


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def table(rows, delimiter=","):
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def as_on_windows(text):
    return "\ufeff" + text.replace("\n", "\r\n")


def write_parquet(path, rows, group=10):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=group)
    return path


def write_shards(folder):
    for shard in range(6):
        write(folder / f"part{shard}.jsonl.gz", gzip.compress(jsonl(ROWS[20 * shard :][:20]).encode()))
    return folder


def write_saved(folder):
    datasets.Dataset.from_list(ROWS).save_to_disk(folder, num_shards=2)
    return folder


def write_hub(folder):
    """datasets takes this folder, in the working directory, for the hub's some/name."""
    for shard in range(2):
        write_parquet(folder / f"some/name/train-{shard}.parquet", ROWS[60 * shard :][:60], 25)
    return "some/name"


def write_hub_of_json(folder):
    write(folder / "some/name/train.jsonl.gz", gzip.compress(jsonl(ROWS).encode()))
    return "some/name"


FORMATS = {
    "jsonl": lambda folder: write(folder / "a.jsonl", jsonl(ROWS)),
    "jsonl from Windows": lambda folder: write(folder / "a.jsonl", as_on_windows(jsonl(ROWS)).rstrip()),
    "jsonl with old line ends": lambda folder: write(folder / "a.jsonl", jsonl(ROWS).replace("\n", "\r")),
    "array": lambda folder: write(folder / "a.json", json.dumps(ROWS, indent=2)),
    "array in one line": lambda folder: write(folder / "a.json", json.dumps(ROWS)),
    "two arrays": lambda folder: write(
        folder / "a.json", "\n".join(json.dumps(ROWS[at:][:60], indent=1) for at in (0, 60))
    ),
    "wrapper": lambda folder: write(folder / "a.json", json.dumps({"train": ROWS, "test": ROWS[:9]}, indent=1)),
    "xz": lambda folder: write(folder / "a.jsonl.xz", lzma.compress(jsonl(ROWS).encode(), preset=0)),
    "shards": lambda folder: write_shards(folder / "shards"),
    "csv": lambda folder: write(folder / "a.csv", "\ufeffA title\r\n" + table(ROWS)),
    "tsv.gz": lambda folder: write(folder / "a.tsv.gz", gzip.compress(table(ROWS, "\t").encode())),
    "parquet": lambda folder: write_parquet(folder / "a.parquet", ROWS),
    "saved": lambda folder: write_saved(folder / "saved"),
    "hub": write_hub,
    "hub of JSON": write_hub_of_json,
    "documents": lambda folder: write(folder / "a.jsonl", jsonl({"text": row["prompt"]} for row in ROWS)),
    "text": lambda folder: write(folder / "a.txt", as_on_windows(TEXT)),
    "text.gz": lambda folder: write(folder / "a.txt.gz", gzip.compress(TEXT.encode())),
}
WITH_PIECES = ("jsonl from Windows", "array", "two arrays", "shards", "parquet", "hub")
ALIKE = ("jsonl", "jsonl with old line ends", "array", "two arrays", "shards", "text.gz")
"""In order, these are read as one of the others is."""
OF_TEXT = ("documents", "text", "text.gz")


@pytest.fixture(autouse=True)
def small(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for module, sizes in {
        windows: {"WINDOW_SIZE": 12_000, "WINDOW_SIZE_IN_ORDER": 6000, "TURN_SIZE": 1000, "SHARDS_AT_ONCE": 4},
        source: {"GROUP_ROWS": 8, "GROUP_ROWS_WITH_IMAGES": 2, "_SURVEY_ROWS": 10},
        shards: {"TEXT_BYTES": 256, "_BYTES_PER_BLOCK_TOKEN": 1},
        spans: {"JSON_BYTES": 200},
        json_rows: {"_CHUNK": 300},
        files: {"TEXT_CHUNK": 100},
        ahead: {"PATIENCE_SECONDS": float("inf")},
        datasets.config: {"HF_HUB_OFFLINE": True, "HF_DATASETS_CACHE": tmp_path / "cache"},
    }.items():
        for name, size in sizes.items():
            monkeypatch.setattr(module, name, size)


class Data:
    def __init__(self, model, train, **settings):
        given = {key.replace("__", "."): value for key, value in settings.items()}
        self.settings = {"model.name": model, "data.train": train, "data.max_length": 48} | given
        self.notes, self.changes, self.inputs = [], [], {}
        job.join("cpu")

    def _open(self, streaming):
        recipe = read_recipe(self.settings | {"data.streaming": streaming})
        if (key := recipe.model_dump_json()) not in self.inputs:
            self.inputs[key] = inputs_for(recipe)
        return self.inputs[key], ObjectiveFactory(recipe).reading

    def stored(self) -> Dataset:
        inputs, reading = self._open(False)
        return inputs.rows(*reading)[0]

    def feed(self, position=None, done=0):
        inputs, reading = self._open(True)
        stream, _ = inputs.stream(
            reading, position and Resumption(position, self.notes.append, self.changes.append, Refusal)
        )
        return StreamFeed(stream, BATCH, done, "run")

    def steps(self, count, position=None, done=0):
        """Returns the batches, and the position after each."""
        feed, batches, positions = self.feed(position, done), [], []
        for step, batch in enumerate(islice(feed.batches(done), count), done + 1):
            batches.append(plain(batch))
            positions.append(feed.position(step))
        feed.close()
        return batches, positions

    def stored_batches(self, count):
        return list(map(plain, islice(self.stored().iter_batches(BATCH, False, 0), count)))


@pytest.fixture
def data(gpt2_folder):
    return lambda train, **settings: Data(gpt2_folder, train, **settings)


def plain(batch):
    return {
        key: [row and row.identity() for row in value] if key == IMAGE_INPUTS else np.asarray(value, object).tolist()
        for key, value in ((key, own.tolist() if torch.is_tensor(own) else list(own)) for key, own in batch.items())
    }


def rows_of(batches):
    return [
        tuple(ids[: sum(mask)])
        for own in batches
        for ids, mask in zip(own["input_ids"], own["attention_mask"], strict=True)
    ]


def numbers_in(batches, tokenizer):
    return [int(tokenizer.decode(row)[:3]) for row in rows_of(batches)]


@pytest.fixture(scope="module")
def tokenizer(gpt2_folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(gpt2_folder)


def assert_resumes(data, batches, positions, every=3):
    for done in range(1, len(batches) - 3, every):
        first, (position,) = data.steps(1, positions[done - 1], done)
        assert first + data.steps(3, position, done + 1)[0] == batches[done:][:4]
    assert not data.changes


@pytest.mark.parametrize("name", sweep_except(FORMATS, *(name for name in FORMATS if name not in ALIKE)))
def test_in_order_it_gives_an_ordinary_runs_batches_over_epochs_and_resumes(data, tmp_path, name):
    own = data(FORMATS[name](tmp_path), data__shuffle=False)
    batches, positions = own.steps(24)
    assert batches == own.stored_batches(24)
    assert_resumes(own, batches, positions, every=6)


@pytest.mark.parametrize("name", sweep_except([name for name in FORMATS if name not in OF_TEXT], *WITH_PIECES))
def test_shuffled_each_epoch_has_each_row_once_and_it_resumes(data, tmp_path, tokenizer, name):
    own = data(FORMATS[name](tmp_path))
    batches, positions = own.steps(36)
    first, second = (numbers_in(batches[start:][:18], tokenizer) for start in (0, 18))
    assert sorted(first) == sorted(second) == list(range(120)) and first != second
    assert set(rows_of(batches)) == set(rows_of(own.stored_batches(18)))
    assert_resumes(own, batches[:24], positions, every=6)


@pytest.mark.parametrize("name", OF_TEXT)
def test_shuffled_text_keeps_its_tokens_and_resumes(data, tmp_path, name):
    own = data(FORMATS[name](tmp_path))
    batches, positions = own.steps(16)
    epoch = next(step for step, own in enumerate(positions, 1) if json.loads(own)["mix"]["taken"] == [0])
    stored = own.stored()
    wanted, got = (
        Counter(token for row in rows_of(each) for token in row)
        for each in (own.stored_batches(stored.steps_per_epoch(BATCH)), batches[:epoch])
    )
    assert not got - wanted and (wanted - got).total() <= 1  # a block of one token has no target
    assert_resumes(own, batches, positions)


def test_no_block_of_a_shuffled_text_joins_two_of_its_stretches(data, tmp_path, tokenizer):
    batches, _ = data(write(tmp_path / "a.txt", text := TEXT.replace("é", "e"))).steps(12)
    blocks = [tokenizer.decode(row, skip_special_tokens=True) for row in rows_of(batches)]
    assert all(block in text for block in blocks) and blocks != sorted(blocks, key=text.index)


@pytest.mark.parametrize("name", ["jsonl", "jsonl from Windows", "array", "parquet"])
def test_the_first_steps_draw_from_all_over_a_sorted_file(data, tmp_path, tokenizer, name):
    numbers = numbers_in(data(FORMATS[name](tmp_path)).steps(4)[0], tokenizer)
    assert {number // 40 for number in numbers} == {0, 1, 2}
    assert numbers != numbers_in(data(FORMATS[name](tmp_path), train__seed=1).steps(4)[0], tokenizer)


@pytest.mark.parametrize(("name", "warns"), [("xz", True), ("csv", True), ("jsonl", False), ("parquet", False)])
def test_a_large_file_that_cannot_be_shuffled_whole_gets_a_warning(data, tmp_path, caplog, name, warns):
    data(FORMATS[name](tmp_path)).feed()
    assert ("stay near their neighbours" in caplog.text) is warns


@pytest.mark.parametrize("size", [1, 2, 3, 17, 64, 65])
def test_pieces_come_in_a_permutation(size):
    assert sorted(windows._permute(index, size, (0,)) for index in range(size)) == list(range(size))


def test_sources_mix_by_weight_as_in_an_ordinary_run(data, tmp_path, tokenizer):
    few, many = write(tmp_path / "few.jsonl", jsonl(ROWS[:12])), write(tmp_path / "many.jsonl", jsonl(ROWS[12:]))
    train = [{"path": few, "weight": 0.3}, {"path": many, "weight": 0.1}]
    own = data(train, data__shuffle=False)
    assert own.steps(17)[0] == own.stored_batches(17)
    batches, positions = (own := data(train)).steps(16)
    numbers = numbers_in(batches, tokenizer)
    assert Counter(number for number in numbers if number < 12) == dict.fromkeys(range(12), 7)
    assert len({number for number in numbers if number >= 12}) == 28
    assert_resumes(own, batches, positions)


def test_without_weights_an_epoch_has_each_row_once_and_evenly(data, tmp_path, tokenizer):
    train = [write(tmp_path / "few.jsonl", jsonl(ROWS[:40])), write_parquet(tmp_path / "many.parquet", ROWS[40:])]
    own = data(train, data__shuffle=False)
    assert own.steps(20)[0] == own.stored_batches(20)
    batches, positions = (own := data(train)).steps(22)
    numbers = numbers_in(batches[:18], tokenizer)
    assert sorted(numbers) == list(range(120)) and 16 <= sum(number < 40 for number in numbers[:60]) <= 24
    assert_resumes(own, batches, positions)


CHAT = [{"role": "user", "content": "the cat"}, {"role": "assistant", "content": "sat"}]
OBJECTIVE = "import plait\n\nclass Own(plait.Objective):\n    pass\n"
KINDS = {
    "chats": ({}, lambda row: {"messages": [*CHAT[:1], {"role": "assistant", "content": str(row)}]}),
    "pairs": ({"train.objective": "dpo"}, lambda row: {"prompt": f"{row}", "chosen": " yes", "rejected": " no"}),
    "kto": ({"train.objective": "kto"}, lambda row: {"prompt": f"{row}", "completion": " no", "label": row % 3 > 0}),
    "kto of pairs": ({"train.objective": "kto"}, lambda row: {"prompt": f"{row}", "chosen": " yes", "rejected": " no"}),
    "prompts": (
        {"train.objective": "grpo", "grpo.reward": "own.py:Own"},
        lambda row: {"prompt": CHAT[:1], "answer": row} | ({"id": "007"} if row % 2 else {}),
    ),
    "columns of blocks": ({"train.objective": "own.py:Own"}, lambda row: {"text": "the cat" * (row % 9), "id": row}),
    "a random transform": ({"data.transform": "own.py:edit"}, lambda row: {"text": f"{row} the mat"}),
    "rows that are dropped": ({"data.overlong": "drop"}, lambda row: {"input_ids": [5] * (2 + 3 * row % 70)}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_row_comes_as_without_streaming(data, tmp_path, kind):
    settings, row = KINDS[kind]
    edit = "\ndef edit(row):\n    import random\n    return row if random.random() < 0.7 else None\n"
    write(tmp_path / "own.py", OBJECTIVE + edit)
    own = data(write(tmp_path / "a.jsonl", jsonl(map(row, range(45)))), data__shuffle=False, **settings)
    batches, positions = own.steps(10)
    assert batches == own.stored_batches(10)
    assert_resumes(own, batches, positions, every=2)


def test_a_transform_that_keeps_state_is_refused(data, tmp_path):
    code = "seen = set()\ndef edit(row):\n    return None if str(row) in seen else seen.add(str(row)) or row"
    with pytest.raises(Refusal, match="other results when it gets the same rows again"):
        data(FORMATS["jsonl"](tmp_path), data__transform=f"{write(tmp_path / 'own.py', code)}:edit").feed()


@pytest.mark.slow
def test_pictures_inside_a_file_come_with_their_rows_and_are_not_unpacked(tmp_path, monkeypatch):
    save_toy("qwen3_vl", tmp_path / "model", torch.float32)
    pictures = [encode(draw_picture(row, (16, 16))) for row in range(8)]
    rows = [{"prompt": "the cat", "completion": " sat", "image": data_uri(own)} for own in pictures]
    files = write(tmp_path / "a.csv", table(rows)), write_parquet(tmp_path / "b.parquet", rows, 3)
    own = Data(tmp_path / "model", list(files), data__shuffle=False, data__max_length=None)
    batches, positions = own.steps(5)
    assert batches == own.stored_batches(5)
    assert_resumes(own, batches, positions)
    monkeypatch.setattr("plait.data.images.pictures.read_unpacked", None)
    streamed = list(islice(own.feed().batches(0), 2))[1][IMAGE_INPUTS][1].load()
    stored = next(own.stored().sequential_batches(1))[IMAGE_INPUTS][0].load()
    assert torch.equal(streamed["pixel_values"], stored["pixel_values"])
    assert own._open(True)[0].largest_images()["pixel_values"].shape == stored["pixel_values"].shape

    late = write(tmp_path / "late.jsonl", jsonl([*ROWS[:40], *rows]))
    with pytest.raises(PlaitError, match=r"line 41: the row has an image.*data.columns.images=image"):
        Data(tmp_path / "model", late, data__shuffle=False).steps(7)
    assert (
        IMAGE_INPUTS
        in Data(tmp_path / "model", late, data__shuffle=False, data__columns__images="image").steps(7)[0][6]
    )


BAD_LINES = {
    "not JSON": b'{"prompt": "a", "completion": "b"\n',
    "no object": b"7\n",
    "not UTF-8": b'{"prompt": "caf\xe9", "completion": "b"}\n',
    "a lost column": b'{"prompt": "a", "completion": "b", "context": "what the prompt is about"}\n',
    "no completion": b'{"prompt": "a"}\n',
    "too long": json.dumps({"prompt": "a" * 60, "completion": "b"}).encode() + b"\n",
}


@pytest.mark.parametrize("shuffle", sweep_except([False, True], True))
@pytest.mark.parametrize("fault", BAD_LINES)
def test_a_bad_row_is_refused_in_the_same_words_or_skipped(data, tmp_path, tokenizer, caplog, fault, shuffle):
    path = write(tmp_path / "a.jsonl", jsonl(ROWS[:100]).encode() + BAD_LINES[fault] + jsonl(ROWS[100:]).encode())
    own = data(path, data__shuffle=shuffle, data__overlong="error")
    with pytest.raises(Refusal, match=r"^a.jsonl, line 101: ") as ordinary:
        own.stored()
    with pytest.raises(PlaitError) as streamed:
        own.steps(18)
    assert str(streamed.value).startswith(str(ordinary.value))
    own.settings["data.skip_bad_rows"] = True
    with caplog.at_level(logging.WARNING, "plait"):
        batches, positions = own.steps(18)
    assert sorted(numbers_in(batches, tokenizer)) == list(range(120))
    assert len(re.findall("Skipped: a.jsonl, line 101: ", caplog.text)) == 1
    assert_resumes(own, batches, positions, every=12)


def test_bad_rows_of_a_table_and_the_end_of_a_damaged_shard_are_skipped(data, tmp_path, tokenizer, caplog):
    lines = table([row | {"completion": "a"} for row in ROWS[:60]]).splitlines(keepends=True)
    write(tmp_path / "rows/a.csv", "".join([*lines[:30], "one cell\n", '"a"b,c\n', *lines[30:]]))
    write(tmp_path / "rows/b.jsonl.gz", gzip.compress(jsonl(ROWS[60:]).encode())[:30])
    write(tmp_path / "rows/c.jsonl", jsonl(ROWS[60:70]))
    batches, _ = data(tmp_path / "rows", data__shuffle=False, data__skip_bad_rows=True).steps(10)
    assert numbers_in(batches, tokenizer) == list(range(70))
    assert all(own in caplog.text for own in ("line 31: the row has 1 cell", "line 32: a quote", "rest of the file"))


def test_skipping_hides_no_wrong_setting(data, tmp_path):
    with pytest.raises(Refusal, match=r"data.columns.text=body"):
        data(FORMATS["jsonl"](tmp_path), data__skip_bad_rows=True, data__columns__text="body").feed()


@pytest.mark.parametrize("is_large", [False, True])
def test_a_resumed_stream_notices_what_has_changed(data, tmp_path, monkeypatch, tokenizer, is_large):
    monkeypatch.setattr(shards, "HASHED_BYTES", 0 if is_large else 2**24)
    monkeypatch.setattr(shards, "_SAMPLE_BYTES", 8)
    own = data(path := FORMATS["jsonl"](tmp_path), data__shuffle=False)
    batches, positions = own.steps(12)

    def changes_after_resuming(wanted=batches[8:]):
        own.changes.clear()
        assert (own.steps(4, positions[7], 8)[0] == wanted) is bool(wanted)
        return " ".join(own.changes)

    own.settings["data.train"] = path = shutil.copy2(path, tmp_path / "moved.jsonl")
    assert not changes_after_resuming()
    os.utime(path, (0, 0))
    assert not changes_after_resuming() and ("other times" in " ".join(own.notes)) is is_large
    write(path, jsonl(ROWS).replace("003", "999"))
    os.utime(path, (0, 0))
    assert ("has changed" in changes_after_resuming()) is not is_large  # the edit lies between the samples
    write(path, jsonl(ROWS).replace("003", "a longer first prompt"))  # rows are counted off, so the place is kept
    assert "has changed" in changes_after_resuming()
    own.settings["data.train"] = [{"path": path, "weight": 2}]
    with pytest.raises(Refusal, match="other sources or weights"):
        changes_after_resuming()


def test_other_tokens_and_a_change_under_way_are_noticed(data, tmp_path):
    own = data(path := FORMATS["jsonl"](tmp_path))
    position = own.steps(3)[1][-1]
    own.settings["tokenizer.eos_token"] = "<s>"
    batches = own.feed(position, 3).batches(3)
    assert own.changes == [f"the rows of data.train={path} give other tokens or have other pictures than they did"]
    write(path, jsonl(ROWS * 2))
    with pytest.raises(PlaitError, match=r"^a.jsonl has changed or gone while it was streamed.$"):
        list(islice(batches, 18))
    own.changes.clear()
    assert len(rows_of(own.steps(35, position, 3)[0])) == 240 and "next epoch" in own.changes[0]


def bytes_read():
    return psutil.Process().io_counters().read_chars


@pytest.fixture
def tokenized(monkeypatch):
    def counting(self, rows):
        counts.append(len(rows))
        return call(self, rows)

    counts, call = [], GroupTokenizer.__call__
    monkeypatch.setattr(GroupTokenizer, "__call__", counting)
    return counts


LARGE = {
    "jsonl": lambda path, rows: write(path / "a.jsonl", jsonl(rows)),
    "array": lambda path, rows: write(path / "a.json", "[" + ", ".join(map(json.dumps, rows)) + "]"),
    "csv": lambda path, rows: write(path / "a.csv", table(rows)),
    "text": lambda path, rows: write(path / "a.txt", "\n".join(row["completion"] for row in rows)),
    "parquet": lambda path, rows: write_parquet(path / "a.parquet", rows, 200),
}


CASES = [f"{name}, {order}" for name in LARGE for order in ("in order", "shuffled")]


@pytest.mark.parametrize("case", sweep_except(CASES, "jsonl, shuffled", "csv, in order", "parquet, in order"))
def test_a_start_and_a_late_resume_take_the_same_work_at_any_size(data, tmp_path, monkeypatch, tokenized, case):
    """The rows before the late position are read here, but not tokenized."""
    name, shuffle = case.partition(",")[0], case.endswith("shuffled")
    monkeypatch.setattr(shards, "HASHED_BYTES", 0)
    monkeypatch.setattr(spans, "_LONGEST_FIRST_ROW", 2**14)
    monkeypatch.setattr(spans, "JSON_BYTES", 2**13)
    monkeypatch.setattr(shards, "TEXT_BYTES", 2**11)
    rows = [{"prompt": "a", "completion": os.urandom(100).hex(" ", 4)} for _ in range(1000)] * 16
    own = data(path := LARGE[name](tmp_path, rows), data__shuffle=shuffle)
    position = json.loads(own.steps(1)[1][0])
    (config,) = own.feed()._config.sources
    with monkeypatch.context() as larger:
        for key in ("WINDOW_SIZE", "WINDOW_SIZE_IN_ORDER", "TURN_SIZE"):
            larger.setattr(windows, key, 2**21 if key != "TURN_SIZE" else 2**16)
        reader = windows.Windows(config.shards, config.key, False, None)
        assert not next(reader).ends_pass
        position["mix"]["sources"][0] |= {"window": next(reader).start, "group": 0, "used": 0}
    for start in (None, json.dumps(position)):
        before, _ = bytes_read(), tokenized.clear()
        own.steps(1, start)
        assert sum(tokenized) <= 16
        assert bytes_read() - before < (0.8 if name == "parquet" and shuffle else 0.3) * path.stat().st_size


@pytest.mark.slow
@pytest.mark.parametrize("workers", sweep_except([1, 2], 1))
def test_a_process_takes_over_with_the_same_batches_and_may_die(data, tmp_path, monkeypatch, caplog, workers):
    own = data(write(tmp_path / "a.jsonl", jsonl(ROWS * 8)), data__shuffle=False)
    monkeypatch.undo()  # the process has the real sizes
    monkeypatch.setattr(ahead, "PATIENCE_SECONDS", float("inf"))
    wanted, positions = own.steps(160)
    monkeypatch.setattr(ahead, "PATIENCE_SECONDS", 0)
    monkeypatch.setattr(ahead, "TOLERATED_SHARE", 0)
    monkeypatch.setattr(ahead, "worker_count", lambda: workers)
    monkeypatch.setattr(ahead, "ceil", lambda _: workers)
    batches = (feed := own.feed()).batches(0)
    got, reader = list(islice(batches, 1)), feed._reader
    monkeypatch.setattr(ahead, "PATIENCE_SECONDS", float("inf"))
    reader._successor._has_started.result()
    got += islice(batches, 1)
    for future in list(reader._successor._waiting):
        future.result()
    got += islice(batches, 78)
    assert isinstance(reader._reader, ahead._Process) and feed.position(80) == positions[79]
    for pid in list(reader._reader._pool._executor._processes):
        psutil.Process(pid).kill()
    got += islice(batches, 80)
    feed.close()
    assert list(map(plain, got)) == wanted and "has died" in caplog.text
