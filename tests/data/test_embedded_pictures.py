"""Pictures that a data file holds itself are read again from there, in any order."""

import base64
import csv
import gzip
import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace

import datasets
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from plait.data.columns import Columns
from plait.data.images import spool
from plait.data.images.columns import with_images, without_pictures
from plait.data.images.pictures import ImageRef, image_ref
from plait.data.readers import arrow, json_rows
from plait.errors import Refusal
from tests.data.test_readers import fields, rows_at
from tests.support.pictures import data_uri, draw_picture, encode

PICTURES = [draw_picture(seed, (20 + seed, 16)) for seed in range(12)]
PNGS = [encode(picture) for picture in PICTURES]


def make_rows(wrap):
    """Each row has two pictures in a column, and one in a message."""
    return [
        {
            "images": [wrap(first), wrap(second)],
            "messages": [{"role": "user", "content": [{"type": "image", "image": wrap(third)}]}],
            "id": "caf\u00e9",
        }
        for first, second, third in zip(*[iter(PNGS)] * 3, strict=True)
    ]


def refs_at(path):
    def values(row):
        images, messages = (json.loads(own) if isinstance(own, str) else own for own in list(row.fields.values())[:2])
        return [*images, messages[0]["content"][0]["image"]]

    return [image_ref(value, row) for row in rows_at(path) for value in values(row)]


def with_features():
    part = {"type": datasets.Value("string"), "image": datasets.Image()}
    message = {"role": datasets.Value("string"), "content": [part]}
    features = datasets.Features(images=[datasets.Image()], messages=[message], id=datasets.Value("string"))
    return datasets.Dataset.from_list(make_rows(lambda png: {"bytes": png, "path": None}), features)


def jsonl(wrap=data_uri):
    return "\r\n".join(json.dumps(row, ensure_ascii=False) for row in make_rows(wrap))


def write_csv(path, opener=open):
    with opener(path, "wt", newline="") as file:
        rows = ([json.dumps(row["images"]), json.dumps(row["messages"])] for row in make_rows(data_uri))
        csv.writer(file).writerows([["images", "messages"], *rows])


AS_THEY_ARE = {
    "a.jsonl": lambda path: path.write_text(jsonl(), "utf-8-sig"),
    "bare.jsonl": lambda path: path.write_text(jsonl(lambda png: base64.b64encode(png).decode().rstrip("="))),
    "a.json": lambda path: path.write_text(json.dumps({"data": make_rows(data_uri)}, indent=1)),
    "a.csv": write_csv,
    "a.arrow": lambda path: pyarrow.feather.write_feather(with_features().data.table, path, "uncompressed"),
    "saved": lambda path: with_features().save_to_disk(path, num_shards=2),
    "saved-uris": lambda path: datasets.Dataset.from_list(make_rows(data_uri)).save_to_disk(path),
}
PACKED = {
    "a.parquet": lambda path: with_features().to_parquet(path, batch_size=3),
    "bytes.parquet": lambda path: pq.write_table(pa.Table.from_pylist(make_rows(bytes)), path),
    "zstd.arrow": lambda path: pyarrow.feather.write_feather(with_features().data.table, path, "zstd"),
    "a.jsonl.gz": lambda path: path.write_bytes(gzip.compress(jsonl().encode())),
    "pandas.json": lambda path: path.write_text(json.dumps({"data": make_rows(data_uri)}).replace("/", "\\/")),
}


@pytest.fixture(autouse=True)
def unpacked(tmp_path, monkeypatch):
    (folder := tmp_path / ".unpacked").mkdir()
    monkeypatch.setattr(spool, "_join_folder", lambda: folder)
    return folder


@pytest.mark.parametrize("name", AS_THEY_ARE | PACKED)
def test_pictures_are_read_back_in_any_order(tmp_path, unpacked, name):
    (AS_THEY_ARE | PACKED)[name](tmp_path / name)
    refs = refs_at(tmp_path / name)
    stored = [json.dumps(ref.to_json()) for ref in refs]
    assert max(map(len, stored)) < len(str(tmp_path)) + 150 and not any(unpacked.iterdir())
    for index in (7, 11, 0, 5, 1, 10, 2, 9, 3, 8, 4, 6):
        ref = ImageRef.from_json(json.loads(stored[index]))
        assert (ref, ref.size(), ref.open().tobytes()) == (refs[index], PICTURES[index].size, PICTURES[index].tobytes())
    assert any(unpacked.iterdir()) == (name in PACKED)


def test_a_hub_data_set_is_read_from_its_cache(tmp_path, unpacked, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.chdir(tmp_path)  # where datasets takes the folder for the hub's some/name
    with_features().to_parquet(tmp_path / "some/name/train.parquet")
    assert [ref.open().tobytes() for ref in refs_at("some/name")] == [own.tobytes() for own in PICTURES]
    assert not any(unpacked.iterdir())


def test_a_row_group_is_unpacked_once_and_only_when_needed(tmp_path, unpacked, monkeypatch):
    PACKED["a.parquet"](tmp_path / "a.parquet")
    refs, groups, read = refs_at(tmp_path / "a.parquet"), [], spool._read_values
    monkeypatch.setattr(spool, "_read_values", lambda file, group: groups.append(group) or read(file, group))
    refs[-1].open()
    assert len([own for own in unpacked.iterdir() if not own.suffix]) == 3
    for ref in refs * 2:
        ref.open()
    assert groups == [1, 0]


def test_a_transform_may_move_and_wrap_pictures_but_make_none(tmp_path):
    PACKED["bytes.parquet"](tmp_path / "a.parquet")
    row = replace(rows_at(tmp_path / "a.parquet")[1], fields={})
    assert image_ref(data_uri(PNGS[4]), row).open().tobytes() == PICTURES[4].tobytes()
    with pytest.raises(Refusal, match=r"row 2: data.transform .* return the path"):
        image_ref(encode(PICTURES[4].rotate(180)), row)


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_data_file_that_changes_is_noticed(tmp_path, name):
    (AS_THEY_ARE | PACKED)[name](path := tmp_path / name)
    ref = refs_at(path)[-1]
    stamp = ref.stamp()
    if name in PACKED:
        pq.write_table(pq.read_table(path).slice(0, 3), path)
    else:
        path.write_text("\n" + jsonl())
    assert ref.stamp() != stamp
    with pytest.raises(Refusal, match="#3 in the row has changed"):
        ref.open()


def test_a_damaged_picture_is_named(tmp_path):
    images = [{"bytes": PNGS[0], "path": None}, {"bytes": PNGS[1][:60], "path": None}, {"bytes": b"x", "path": "c.png"}]
    pq.write_table(pa.table({"images": [images]}), tmp_path / "a.parquet")
    (row,) = rows_at(tmp_path / "a.parquet")
    for index, cause in [(1, "#2 in the row is cut short"), (2, "c.png is no picture")]:
        with pytest.raises(Refusal, match=f"^a.parquet, row 1: the image {cause}"):
            image_ref(row.fields["images"][index], row)


def test_a_compressed_table_with_pictures_is_refused(tmp_path):
    write_csv(tmp_path / "a.csv.gz", gzip.open)
    with pytest.raises(Refusal, match=r"line 2: .* Unpack the table"):
        refs_at(tmp_path / "a.csv.gz")


@pytest.mark.parametrize(("name", "wrap"), [("a.jsonl", data_uri), ("a.parquet", bytes), ("a.arrow", data_uri)])
def test_pictures_have_a_limit_on_top_of_the_rows(tmp_path, monkeypatch, name, wrap):
    for module in (arrow, json_rows):
        monkeypatch.setattr(module, "ROW_CHARACTERS", 2**19)
        monkeypatch.setattr(module, "ROW_IMAGE_BYTES", 2**21)

    def read(picture, text):
        row, path = {"images": [wrap(bytes(picture))], "text": "a" * text}, tmp_path / name
        if name == "a.jsonl":
            path.write_text(json.dumps(row))
        else:
            (pq.write_table if wrap is bytes else pyarrow.feather.write_feather)(pa.Table.from_pylist([row]), path)
        return fields(rows_at(path)) == [row]

    assert read(3 * 2**19, 2**18)
    for sizes in [(2**22, 1), (100, 2**20)]:
        with pytest.raises(Refusal, match="larger than the limit"):
            read(*sizes)


@pytest.mark.parametrize("name", ["metadata.jsonl", "metadata.csv"])
def test_an_image_folder_is_read(tmp_path, name):
    draw_picture(path=tmp_path / "train/cats/a.png")
    draw_picture(path=tmp_path / "train/b.jfif")
    content = {".jsonl": '{"file_name": "cats/a.png", "text": "A"}', ".csv": "file_name,text\ncats/a.png,A"}
    (path := tmp_path / "train" / name).write_text(content[path.suffix])
    (row,) = rows_at(tmp_path)
    assert row.fields == {"image": "cats/a.png", "text": "A"}
    assert image_ref(row.fields["image"], row).size() == (32, 24)
    path.write_text(content[path.suffix].replace(".png", ".py"))
    assert fields(rows_at(tmp_path)) == [{"file_name": "cats/a.py", "text": "A"}]


@pytest.mark.parametrize("kind", ["Audio", "Video"])
def test_a_feature_of_audio_or_video_is_refused_by_name_unless_ignored(tmp_path, kind):
    declared = {"info": {"features": {"clips": [{"_type": kind}], "text": {"_type": "Value", "dtype": "string"}}}}
    table = pa.table({"clips": [[{"path": "a"}]], "text": ["a"]}, metadata={"huggingface": json.dumps(declared)})
    pq.write_table(table, tmp_path / "a.parquet")
    (row,) = rows_at(tmp_path / "a.parquet")
    with pytest.raises(Refusal, match=f"row 1: `clips` holds {kind.lower()}.*data.columns.ignore=clips"):
        with_images(Columns("examples").resolve(row), (), has_processor=False)
    assert with_images(Columns("examples", ignored=("clips",)).resolve(row), (), has_processor=False) == ()


def test_a_prompts_note_keeps_no_embedded_picture():
    row = {"messages": json.dumps(make_rows(data_uri)[0]["messages"]), "mask": {"bytes": PNGS[0]}, "id": "data: 1"}
    bare = json.dumps([{"role": "user", "content": [{"type": "image"}]}])
    assert without_pictures(row) == {"messages": bare, "mask": {"bytes": None}, "id": "data: 1"}


HOLDER = """
import sys
from plait.data.images.spool import _join_folder
print(_join_folder(), flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize("is_killed", [False, True])
def test_the_unpacked_pictures_go_with_the_last_process(tmp_path, is_killed):
    (temporary := tmp_path / "tmp").mkdir()
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": os.environ | {"TMPDIR": str(temporary)}}
    first, last = (subprocess.Popen([sys.executable, "-c", HOLDER], **options) for _ in range(2))
    assert first.stdout.readline() == last.stdout.readline()
    (folder,) = temporary.iterdir()
    (folder / "picture").touch()
    first.communicate()
    assert (folder / "picture").exists() and folder.stat().st_mode & 0o777 == 0o700
    if is_killed:
        last.send_signal(signal.SIGKILL)
    last.communicate()
    deadline = time.monotonic() + 20 * is_killed
    while folder.exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not folder.exists()
