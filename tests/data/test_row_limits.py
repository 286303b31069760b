"""A row past the limits is refused within a second, and one below them is read with memory in proportion."""

import json
import random
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from plait.data.readers.json_rows import ValueScanner, parse_json
from plait.errors import Refusal
from plait.limits import DEPTH, ROW_CHARACTERS
from tests.data.test_readers import drawn_text, drawn_value, rows_at

READER = """
import json, resource, sys, time
import numpy, psutil
from plait.data.columns import Columns
from plait.data.readers.source import Source
from plait.errors import Refusal

resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 300 * 2**20,) * 2)
for path in sys.argv[1:]:
    start = time.process_time()
    try:
        said = len(list(Source("data.train", path).rows(Columns("examples").is_usable)))
    except Refusal as refusal:
        said = str(refusal)
    print(json.dumps([said, time.process_time() - start]))
"""


def read_under_a_cap(folder, files, size):
    for name, (start, repeated, end) in files.items():
        (folder / name).write_text(start + repeated * (size // len(repeated)) + end)
    done = subprocess.run(
        [sys.executable, "-c", READER, *(folder / name for name in files)], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return dict(zip(files, map(json.loads, done.stdout.splitlines()), strict=True))


@pytest.mark.slow
def test_a_row_of_30_mb_is_refused_within_a_second(tmp_path):
    files = {
        "text.jsonl": ('{"text": "', "a b ", '"}'),
        "ids.jsonl": ('{"input_ids": [', "1,", "1]}"),
        "lists.jsonl": ('{"text": "a"}\n{"text": "a", "more": [', "[],", "[]]}"),
        "objects.json": ('{"unknown": [', "{},", "{}]}"),
        "keys.json": ("{", '"a":1,', '"a":1}'),
        "deep.jsonl": ('{"text": ', "[", ""),
        "cell.csv": ("text\n", "a b ", ""),
        "lines.csv": ('text\n"', "a b c d e f g h i j k l m n o p q r s t u v w x y z\n", '"'),
    }
    for name, (said, seconds) in read_under_a_cap(tmp_path, files, 30 * 10**6).items():
        assert "larger than the limit" in said or f"{DEPTH} levels" in said, name
        assert seconds < 1, name


@pytest.mark.slow
def test_below_that_size_a_row_is_read_unless_it_has_millions_of_values(tmp_path):
    files = {
        "text.jsonl": ('{"text": "', 'a, [b] \\"', '"}'),
        "ids.jsonl": ('{"input_ids": [', "12345, ", "1]}"),
        "cell.csv": ("text\n", "a b ", ""),
        "lists.jsonl": ('{"messages": [', "[],", "[]]}"),
        "cells.csv": ("text\n", "a,", ""),
    }
    found = read_under_a_cap(tmp_path, files, ROW_CHARACTERS - 100)
    assert [found.pop(name)[0] for name in list(files)[:3]] == [1, 1, 1]
    assert all("4,194,304 values" in said and seconds < 1 for said, seconds in found.values())


def test_a_large_row_in_parquet_is_refused_before_it_is_unpacked(tmp_path):
    pq.write_table(pa.table({"text": ["a" * 3 * ROW_CHARACTERS]}), tmp_path / "a.parquet", compression="zstd")
    pool = pa.proxy_memory_pool(default := pa.default_memory_pool())
    pa.set_memory_pool(pool)
    try:
        with pytest.raises(Refusal, match="row 1: the row is larger than the limit"):
            rows_at(tmp_path / "a.parquet")
    finally:
        pa.set_memory_pool(default)
    assert pool.max_memory() < 2**22


def test_json_in_a_cell_has_the_same_limit_on_depth():
    assert parse_json("[" * DEPTH + "]" * DEPTH)
    for depth in (DEPTH + 1, 10**5):
        with pytest.raises(ValueError, match=f"more than {DEPTH} levels"):
            parse_json("[" * depth + "]" * depth)


def test_the_end_of_a_drawn_value_is_found_wherever_its_pieces_end():
    draw = random.Random(0)
    for _ in range(200):
        text = json.dumps(draw.choice([drawn_text(draw), [drawn_value(draw)]]), ensure_ascii=draw.random() < 0.5)
        size, extent, stream = draw.randrange(1, 9), ValueScanner(), text + ' ["more"]'
        last = next(start for start in range(0, len(stream), size) if extent.ends_in(stream[start : start + size]))
        assert last < len(text) <= last + size
