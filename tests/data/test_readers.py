"""From the files that people have to raw rows, or to a message that names the cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import random
import re
import subprocess
import sys
import tarfile
import tracemalloc
import zipfile
from functools import partial

import pytest

from plait.data.readers import files, json_rows, tables
from plait.data.readers.listing import EVAL_WORDS, TRAIN_WORDS, list_files
from plait.data.readers.source import Source
from plait.errors import Refusal, Undecided

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

ROWS = [{"prompt": "café, 007", "completion": 'a "b"\nc'}, {"prompt": "null", "completion": "NA"}]
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)
CSV = 'prompt,completion\n"café, 007","a ""b""\nc"\nnull,NA\n'
PACKERS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": partial(zstd.compress, options={zstd.CompressionParameter.checksum_flag: 1}),
}
BITS = [*"ab é中😀,;\t|\n\"'\\{}[]:\u2028\x0c", " ", '""', "007", "null", "text", "1e5"]


def short(value):
    return ascii(value)[:40]


def is_usable(names):
    return any(shape <= {name.lower() for name in names} for shape in ({"text"}, {"messages"}, set(ROWS[0])))


def rows_at(path, key="data.train", numbered=False, **options):
    source = Source(key, str(path), **options)
    source.check()
    return list(source.rows(is_usable, numbered))


def fields(rows):
    return [row.fields for row in rows]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def drawn_text(draw):
    return "".join(draw.choices(BITS, k=draw.randrange(12)))


def drawn_value(draw, depth=3):
    members = [drawn_value(draw, depth - 1) for _ in range(draw.randrange(3) if depth else 0)]
    scalars = [None, True, draw.getrandbits(150), draw.random() * 1e-9, drawn_text(draw)]
    return draw.choice([*scalars, members, {drawn_text(draw): member for member in members}])


@pytest.fixture
def read(tmp_path):
    return lambda name, content, **options: rows_at(write(tmp_path / name, content), **options)


@pytest.fixture
def small_limit(monkeypatch):
    for module in (json_rows, tables):
        monkeypatch.setattr(module, "ROW_CHARACTERS", 1000)
    monkeypatch.setattr(json_rows, "_CHUNK", 100)


@pytest.mark.parametrize("seed", range(40))
def test_drawn_json_comes_back_with_its_lines_wherever_reads_end(read, monkeypatch, seed):
    draw = random.Random(seed)
    monkeypatch.setattr(json_rows, "_CHUNK", draw.randrange(1, 80))
    monkeypatch.setattr(json_rows, "ROW_CHARACTERS", draw.choice([2000, 10**6]))  # some wrappers are too large to hold
    rows = [{"text": drawn_text(draw), "more": drawn_value(draw)} for _ in range(draw.randrange(1, 60))]
    forms = [("", "\n", ""), ("", "\n \n", "\n"), ("[\n", ",\n", "]"), ('{"n": 1.5e3, "data": [', ",", '], "x": [1]}')]
    text, between, end = draw.choice(forms)
    places = []
    for row in rows:
        text += between * bool(places)
        places.append(f"rows, line {len(text.split(chr(10)))}")
        text += json.dumps(row, indent=draw.choice([None, 1]), ensure_ascii=draw.random() < 0.5)
    found = read("rows", draw.choice(["", "\ufeff"]) + (text + end).replace("\n", draw.choice(["\n", "\r\n", "\r"])))
    assert (fields(found), [row.place for row in found]) == (rows, places)


@pytest.mark.parametrize("seed", range(60))
def test_drawn_tables_come_back(read, seed):
    draw = random.Random(seed)
    names = draw.choice([["prompt", "completion"], ["id", "Text", "my notes"]])
    rows = [{name: drawn_text(draw) for name in names} for _ in range(draw.randrange(1, 20))]
    out, quoting = io.StringIO(), draw.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
    writer = csv.writer(out, delimiter=draw.choice(",;\t|"), quoting=quoting, lineterminator="\n")
    padding = [""] * draw.randrange(3)
    above = draw.choice([[], [["My rows"], []]])
    writer.writerows(cells + padding for cells in [*above, names, *(list(row.values()) for row in rows)])
    text = draw.choice(["", "\ufeff"]) + out.getvalue().replace("\n", draw.choice(["\n", "\r\n", "\r"]))
    filled = [row for row in rows if "".join(row.values()).strip()]
    assert fields(read(draw.choice(["a.csv", "a.tsv"]), text)) == filled


@pytest.mark.parametrize("seed", range(20))
def test_raw_quotes_in_a_drawn_tsv_are_text(read, seed):
    draw = random.Random(seed)
    cells = ['"open', 'shut"', '"Yes"', '"No," he said', "plain", '""']
    rows = [draw.choices(cells, k=3) for _ in range(9)] + [["5", '6" wide', "7"]]
    found = read("a.tsv", "\n".join(map("\t".join, rows)), numbered=True)
    assert fields(found) == [dict(zip("012", row, strict=True)) for row in rows]


@pytest.mark.parametrize("seed", range(20))
def test_a_drawn_text_is_cut_between_words_where_it_has_any(read, monkeypatch, seed):
    draw = random.Random(seed)
    monkeypatch.setattr(files, "TEXT_CHUNK", 50)
    text = "".join(draw.choices([BITS, ["中", "文", "。", "\n"], ["x"], ["ab ", "c", "\n"]][seed % 4], k=500))
    rows = read("a.txt", text)
    chunks = [row.fields["text"] for row in rows]
    assert "".join(chunks) == text
    assert all(0 < len(chunk) <= 50 for chunk in chunks)
    assert [row.has_more for row in rows] == [True] * (len(rows) - 1) + [False]
    assert rows[0].left_context is None
    for before, row in zip(chunks, rows[1:], strict=False):
        assert row.left_context and before.endswith(row.left_context)
        assert not re.search(r"\w \w", before) or re.match(r"\w \w", before[-1] + row.fields["text"])


def damaged(content, draw):
    content = bytearray(content)
    for _ in range(draw.randrange(1, 4)):
        at = draw.randrange(len(content) + 1)
        content[at : at + draw.choice([0, 1, 20])] = draw.choice([draw.randbytes(1), draw.choice(BITS).encode()])
    return bytes(content)


def rows_or_none(read, name, content, **options):
    """`None` stands for a refusal, which must name the file."""
    try:
        return fields(read(name, content, **options))
    except Refusal as refusal:
        assert str(refusal).startswith(name)
        return None


def reference_text(content):
    text = content.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        raise ValueError("NUL")
    return text


def reference_json(content):
    text, rows = reference_text(content), []
    while text := text.lstrip(" \t\n,\x1a"):
        row, end = json.JSONDecoder().raw_decode(text)
        if not isinstance(row, dict):
            raise ValueError("no object")
        rows.append(row)
        text = text[end:]
    return rows


def reference_csv(content):
    names, *records = csv.reader(io.StringIO(reference_text(content)), strict=True)
    records = [cells for cells in records if "".join(cells).strip()]
    if any("".join(cells[2:]).strip() for cells in records):
        raise ValueError("too many cells")
    return [dict(zip(names, cells[:2], strict=True)) for cells in records]


@pytest.mark.parametrize(
    ("name", "intact", "rest", "reference"),
    [
        ("a.jsonl", "", JSONL, reference_json),
        ("a.csv", CSV[:18], CSV[18:], reference_csv),
        ("a.txt", "", CSV, lambda content: [{"text": reference_text(content)}]),
    ],
    ids=["json", "csv", "text"],
)
def test_a_damaged_file_gives_the_standard_librarys_rows_or_is_refused_as_there(read, name, intact, rest, reference):
    draw, accepted = random.Random(name), 0
    for _ in range(200):
        content = intact.encode() + damaged(rest.encode(), draw)
        try:
            expected = reference(content)
        except (ValueError, csv.Error):
            expected = None
        assert rows_or_none(read, name, content) == expected, content
        accepted += expected is not None
    assert 10 < accepted < 190


@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.tsv", "\t")])
def test_a_table_that_is_damaged_anywhere_gives_all_cells_below_its_header_or_a_refusal(read, name, delimiter):
    def filled(rows):
        return [kept for cells in rows if (kept := [cell.strip() for cell in cells if cell.strip()])]

    draw, accepted = random.Random(name), 0
    for _ in range(200):
        content, numbered = damaged(CSV.replace(",", delimiter).encode(), draw), draw.random() < 0.3
        if rows := rows_or_none(read, name, content, numbered=numbered):
            found, text = filled(row.values() for row in rows), reference_text(content)
            dialects = [*({"delimiter": each} for each in ",;\t|"), {"delimiter": "\t", "quoting": csv.QUOTE_NONE}]
            parses = [filled(csv.reader(io.StringIO(text), **dialect)) for dialect in dialects]
            assert any(found == records[-len(found) :] for records in parses), content
            accepted += 1
    assert accepted > 10


@pytest.mark.parametrize("suffix", PACKERS)
def test_a_damaged_or_truncated_compressed_file_gives_all_its_rows_or_a_refusal(read, suffix):
    draw, name, whole = random.Random(suffix), f"a.jsonl.{suffix}", PACKERS[suffix](JSONL.encode())
    assert all(rows_or_none(read, name, damaged(whole, draw)) in (ROWS, None) for _ in range(100))
    assert all(rows_or_none(read, name, whole[:size]) is None for size in range(1, len(whole), 3))


def test_zstandard_with_a_long_window_is_read(read):
    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    assert fields(read("a.jsonl.zst", packer.compress(JSONL.encode()) + packer.flush())) == ROWS


def test_the_names_of_splits_and_junk_are_those_of_the_datasets_library(tmp_path):
    from datasets.data_files import FILES_TO_IGNORE, SPLIT_KEYWORDS

    train, validation, test = SPLIT_KEYWORDS.values()
    assert (set(TRAIN_WORDS), set(EVAL_WORDS)) == (set(train), {*validation, *test})
    for name in FILES_TO_IGNORE:
        write(tmp_path / name, "")
    # These two may hold rows, so they aren't left out in silence.
    assert [file.name for file in list_files("data.train", tmp_path)] == ["config.json", "dummy_data.zip"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.JSONL", "\ufeff" + JSONL.replace("\n", "\n\ufeff")),
        ("a.json", json.dumps(ROWS)[:-1] + ",]"),
        ("a.json", json.dumps({"version": 2, "authors": [{"name": "x"}], "pairs": ROWS})),
        ("a.json", json.dumps({"test": ROWS[:1], "train": ROWS})),
        ("a.csv", "sep=;\n" + CSV.replace("t,c", "t;c").replace('","', '";"').replace("l,N", "l;N")),
        ("a.csv", "Export, March\n,\n" + CSV + "\n , \n"),
        ("a.csv", CSV.replace("null", '\ufeff"prompt",completion\nnull')),
        ("a.csv", CSV.replace("t,c", "t, c").replace('","', '", "').replace("l,N", "l, N")),
        ("a.csv", ',prompt,completion\n0,"café, 007","a ""b""\rc"\n1,null,NA'),
        *((f"a.csv.{suffix}", pack(CSV[:30].encode()) + pack(CSV[30:].encode())) for suffix, pack in PACKERS.items()),
    ],
    ids=lambda value: short(value) if isinstance(value, str) else type(value).__name__,
)
def test_a_file_as_people_save_it_gives_the_same_rows(read, name, content):
    assert fields(read(name, content)) == ROWS


def test_a_lone_chat_is_no_wrapper_and_rows_keep_their_own_keys(read):
    chats = [{"messages": [{"role": "user", "text": "a", "arguments": {key: 1}}]} for key in "xy"]
    assert fields(read("a.json", json.dumps(chats[0]))) == chats[:1]
    assert fields(read("a.json", json.dumps(chats))) == chats


def test_an_unknown_header_is_used_and_no_cell_is_mistaken_for_one(read):
    rows = read("a.csv", "A title\nbody;kind\nhello;text\nbye;image\n")
    assert fields(rows) == [{"body": "hello", "kind": "text"}, {"body": "bye", "kind": "image"}]
    assert rows[0].place == "a.csv, line 3"


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.txt"])
def test_an_empty_file_has_no_rows(read, name):
    assert read(name, "") == read(name, "\ufeff\r\n \n") == []


def archive(kind, member="a.jsonl"):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") if kind == "zip" else tarfile.open(fileobj=out, mode="w:gz") as packed:
        packed.writestr(member, JSONL) if kind == "zip" else packed.addfile(tarfile.TarInfo(member))
    return out.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", JSONL + '{"text": "open\n' + JSONL, "line 3: not JSON.*isn't closed"),
        ("a.jsonl", JSONL + '{"text": "a"\n' + JSONL, "line 3: not JSON.*on line 4"),
        ("a.jsonl", JSONL + '{"text": "op', "line 3: .*cut short"),
        ("a.jsonl", JSONL + "{'text': 1}", r"line 3: .*json\.dumps"),
        ("a.jsonl", JSONL + '["a"]', "line 3: a JSON string"),
        ("a.jsonl", JSONL + '{"a": ' + "1" * 5000 + "}", "line 3: .*digits"),
        ("a.jsonl", JSONL + "[" * 100_000, "line 3: .*100 levels"),
        ("a.jsonl", JSONL + '{"a": ' + "[" * 100 + "]" * 100 + "}", "line 3: .*100 levels"),
        ("a.jsonl", JSONL + '{"text": "a", }', "line 3: .*Remove the comma"),
        ("a.jsonl", "```json\n" + JSONL, "line 1: .*fences"),
        *((name, "text\n" * 200 + "\0" * 9, "line 201: .*NUL") for name in ("a.txt", "a.csv")),
        ("a.json", "[\n" + JSONL, "line 1: .*before the `]`"),
        ("a.json", '{"text": {"0": "a"}}', 'orient="records"'),
        ("a.json", json.dumps({"test": ROWS, "dev": ROWS}), "no split named train. It has dev, test"),
        ("a.dat", CSV, r"line 1: not JSON.*\.csv"),
        ("a.csv", CSV + "a,b,c\n", "line 5: the row has 3 cells, where line 1 has 2"),
        ("a.csv", CSV + "a\n", "line 5: the row has 1 cell,"),
        ("a.csv", CSV + 'a,"b\nc,d\n', "line 5: a quote"),
        ("a.csv", "\ntext,Text\na,b\n", "line 2: 2 columns are named 'text'"),
        ("a.tsv", "How many are there?\t5\tThere are five.\n", r"no header.*1: '5'.*prompt=0 .*completion=2$"),
        ("a.csv", "It was a dark night.\n", r"no header.*data\.columns\.text=0$"),
        ("a.csv", CSV.encode("cp1252"), r"line 2: this isn't UTF-8 \(byte 0xe9\)"),
        ("a.jsonl", JSONL.encode() * 9000 + b'{"text": "\xe9"}', "line 18001: this isn't UTF-8"),
        *(("a.txt", "Hello".encode(encoding), "UTF-16") for encoding in ("utf-16", "utf-16-le", "utf-16-be", "utf-32")),
        ("a.jsonl", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.csv", "\n<!DOCTYPE html>\n<html>", "web page"),
        ("a.zip", archive("zip"), "archive. Unpack"),
        ("a.tar.gz", archive("tar"), "archive. Unpack"),
        ("a.xlsx", archive("zip", "[Content_Types].xml"), "spreadsheet.*CSV"),
        *((f"a.jsonl.{suffix}", JSONL, f"already unpacked.*take .{suffix} off") for suffix in PACKERS),
        *(("a.jsonl", pack(JSONL.encode()), "compressed, but its name") for pack in PACKERS.values()),
        ("a.json.gz", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.pkl", b"\x80\x04\x95\x10\0\0\0", "binary"),
        *((f"a.txt.{suffix}", pack(JSONL.encode())[:-5], "cut short") for suffix, pack in PACKERS.items()),
    ],
    ids=lambda value: short(value) if isinstance(value, str) else "bytes",
)
def test_a_bad_file_is_refused_with_place_and_cause(read, name, content, message):
    with pytest.raises(Refusal, match=f"^{name}.*{message}"):
        read(name, content)


@pytest.mark.parametrize(
    ("name", "start", "repeated"),
    [
        ("a.json", '\n{"text": "', "x"),
        ("a.json", '\n{"messages": [', '{"role": "user"},'),
        ("a.json", '\n{"data": [{"text": "', "x"),
        ("a.csv", "text\n", "x"),
        ("a.csv", 'text\n"', "x\n"),
    ],
)
def test_a_row_beyond_the_limit_is_refused(read, small_limit, name, start, repeated):
    with pytest.raises(Refusal, match="line 2: the row is larger than the limit of 16 MiB"):
        read(name, start + repeated * 5000)


def test_a_wrapper_beyond_the_limit_gives_one_split(read, small_limit):
    content = json.dumps({"train": ROWS * 50, "validation": ROWS, "test": ROWS * 2})
    assert fields(read("a.json", content)) == ROWS * 50
    assert fields(read("a.json", content, key="data.eval")) == ROWS


def test_a_cell_may_be_longer_than_the_csv_module_allows(read):
    assert fields(read("a.csv", "text\n" + "x" * 200_000)) == [{"text": "x" * 200_000}]


@pytest.mark.parametrize(
    ("name", "start", "row", "end"),
    [("a.json", "[", '{"text": "%s"},', "]"), ("a.tsv", "id\ttext\n", "1\t%s\n", ""), ("a.txt", "", "%s", "")],
)
def test_memory_stays_flat(tmp_path, name, start, row, end):
    source = Source("data.train", str(write(tmp_path / name, start + row % ("word " * 2000) * 1000 + end)))
    tracemalloc.start()
    progress = [row.progress for row in source.rows(is_usable)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4e6
    assert progress == sorted(progress) and progress[0] < 0.1 and progress[-1] == 1


@pytest.mark.parametrize(
    ("names", "path", "options", "chosen"),
    [
        ("p10.csv p2.csv s/a.csv README.md .x.csv .git/a.csv __MACOSX/a.csv a.png", "", {}, "p2.csv p10.csv s/a.csv"),
        ("x_train-0.csv test.csv", "", {}, "x_train-0.csv"),
        ("qa8k_train_1000.csv qa8k_test_201.csv qa8k_train_1000.xlsx test.zip", "", {}, "qa8k_train_1000.csv"),
        ("food.csv personal-training.csv", "*.csv", {}, "food.csv personal-training.csv"),
        ("food.csv blood-test.csv", "", {"split": "all"}, "blood-test.csv food.csv"),
        ("train.csv extra.csv more.zip", "", {"split": "train"}, "train.csv"),
        ("city.csv readme_questions.csv make.py", "", {}, "city.csv readme_questions.csv"),
        ("train.csv test.csv dev.csv", "", {"key": "data.eval"}, "dev.csv"),
        ("train/a.csv test/a.csv", "", {"key": "data.eval"}, "test/a.csv"),
        ("all.csv b_train.csv b_test.csv", "*.csv", {}, "all.csv b_train.csv"),
        ("all.csv test.csv", "", {}, "all.csv"),
        ("train_sft-0.csv train_gen-0.csv", "", {"split": "train_sft"}, "train_sft-0.csv"),
        ("a.csv b.csv", "", {"split": "train"}, "a.csv b.csv"),
        ("test1.csv test2.csv train.csv", "test*.csv", {}, "test1.csv test2.csv"),
        ("test.csv", "test.csv", {}, "test.csv"),
        ("a[1]/b/c.csv a[1]/b/README.csv", "a[1]/**/*.csv", {}, "b/c.csv"),
        ("the-train-robbery.txt test-pilots.md", "", {}, "test-pilots.md the-train-robbery.txt"),
        ("wiki.train.txt wiki.test.txt", "", {}, "wiki.train.txt"),
    ],
)
def test_files_are_chosen_by_split_and_read_in_natural_order(tmp_path, names, path, options, chosen):
    for name in names.split():
        write(tmp_path / name, "text\na\n")
    rows = rows_at(tmp_path / path, **options)
    assert [row.place.partition(",")[0] for row in rows] == chosen.split()
    assert [row.progress for row in rows] == pytest.approx([(index + 1) / len(rows) for index in range(len(rows))])


@pytest.mark.parametrize(
    ("names", "path", "options", "message"),
    [
        ("train.csv", "trian.csv", {}, r"doesn't exist.*is train\.csv"),
        ("train.csv", "*.json", {}, "matches no data files"),
        ("README.md a.zip", "", {}, r"no data files, only a\.zip"),
        ("train.csv", "", {"key": "data.eval"}, "no split named validation. It has train"),
        ("a.csv notes.txt", "", {}, r"notes\.txt.*\*\.csv"),
        ("a.csv", "a.csv", {"config": "main"}, "leave out `config`"),
    ],
)
def test_a_path_without_the_data_is_refused_at_once(tmp_path, names, path, options, message):
    for name in names.split():
        write(tmp_path / name, "")
    with pytest.raises(Refusal, match=rf"^data\.\w+={tmp_path}.*{message}"):
        Source(**{"key": "data.train", "path": str(tmp_path / path), **options}).check()


@pytest.mark.parametrize(
    ("names", "path", "key", "doubtful", "leaving_out"),
    [
        (
            "nutrition.csv sleep.csv personal-training.csv",
            "",
            "train",
            "nutrition.csv, sleep.csv",
            "personal-training.csv",
        ),
        ("train.csv extra.csv test.csv", "", "train", "extra.csv", "train.csv"),
        ("train.csv training.csv", "", "train", "training.csv", "train.csv"),
        ("food.csv blood-test.csv", "", "train", "blood-test.csv", "food.csv"),
        ("food.csv sleep.csv web-dev.csv", "*.csv", "train", "web-dev.csv", "food.csv sleep.csv"),
        ("personal-training.csv blood-test.csv", "", "train", "blood-test.csv", "personal-training.csv"),
        ("food.csv blood-test.csv", "", "eval", "food.csv", "blood-test.csv"),
        ("a.csv b.xlsx c.zip part-001", "", "train", "b.xlsx, c.zip, part-001", "a.csv"),
        ("a.csv b.csv.part", "", "train", "b.csv.part", "a.csv"),
        ("a.csv b.csv.part", "*", "train", "b.csv.part", "a.csv"),
    ],
)
def test_no_file_is_left_out_on_a_guess(tmp_path, names, path, key, doubtful, leaving_out):
    for name in names.split():
        write(tmp_path / name, "text\na\n")
    with pytest.raises(Undecided, match=f"(whether|holds) {doubtful}") as refused:
        Source(f"data.{key}", str(tmp_path / path), number=2).check()
    paths = tuple(refused.value.leaving_out["path"])
    assert refused.value.source == (f"data.{key}", 2)
    assert [row.place.partition(",")[0] for row in rows_at(paths[0], files=paths)] == leaving_out.split()


def test_rows_beside_a_wrappers_splits_are_not_left_out_on_a_guess(read):
    content = json.dumps({"extra": ROWS, "train": ROWS[:1], "authors": [{"name": "x"}]})
    with pytest.raises(Undecided, match="under 'extra' would be left out") as refused:
        read("a.json", content)
    assert fields(read("a.json", content, **refused.value.leaving_out)) == ROWS[:1]


def test_a_second_list_of_the_same_split_is_not_left_out_on_a_guess(read):
    with pytest.raises(Undecided, match="under 'train_extra' would be left out"):
        read("a.json", json.dumps({"train": ROWS, "test_set": ROWS, "train_extra": ROWS}))


def test_a_column_without_a_name_is_kept_unless_it_counts_rows(read):
    assert fields(read("a.csv", ",,text\n0,a note,b\n")) == [{"Unnamed: 1": "a note", "text": "b"}]


def test_a_pipe_and_an_unreadable_file_are_refused(tmp_path, read, monkeypatch):
    def deny(*_):
        raise PermissionError(13, "Permission denied")

    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(Refusal, match="is a pipe"):
        rows_at(tmp_path / "pipe")
    path = write(tmp_path / "a.csv", CSV)
    with monkeypatch.context() as patch, pytest.raises(Refusal, match=r"^a\.csv: .*Permission denied"):
        patch.setattr(type(path), "open", deny)  # a file's mode doesn't stop root
        rows_at(path)


def test_the_identity_follows_the_content(tmp_path):
    def identity(content, name="a.csv"):
        write(tmp_path / name, content)
        return Source("data.train", str(tmp_path)).fingerprint()

    assert identity("one") == identity("one") == identity("", "README.md") != identity("two") != identity("", "b.csv")


def test_text_files_need_no_slow_imports(tmp_path):
    code = (
        "import sys; from plait.data.readers.source import Source; Source('data.train', 'some/name').check();"
        "source = Source('data.train', sys.argv[1]); source.check(); source.fingerprint(); list(source.rows(bool));"
        "assert not {'torch', 'datasets', 'pyarrow'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, write(tmp_path / "a.csv", CSV)], check=True)
