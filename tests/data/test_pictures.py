"""Pictures are read as people save them, from the paths that people type, and the rest is refused by name."""

import io
import json
import os
import pickle
import socket
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from plait.data.images import pictures
from plait.data.images.pictures import ImageRef, image_ref
from plait.data.readers.files import DataFile, SourceRow
from plait.errors import Refusal
from tests.support.pictures import draw_picture, encode

PICTURE = draw_picture(size=(64, 32))
PNG, JPEG = encode(PICTURE), encode(draw_picture(size=(256, 256)), "JPEG")
GREY = np.arange(256, dtype=np.uint8).reshape(8, 32)


def ref_in(folder, value):
    return image_ref(value, SourceRow("a.jsonl, line 3", {}, 0, file=DataFile(folder / "a.jsonl", "a.jsonl")))


def read(folder, encoded):
    (folder / "a.jpg").write_bytes(encoded)  # whatever its format
    ref = ref_in(folder, "a.jpg")
    picture = ref.open()
    assert (picture.mode, picture.size, dict(picture.getexif())) == ("RGB", ref.size(), {})
    return np.asarray(picture).astype(int)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_every_orientation_comes_out_upright(tmp_path, kind):
    up = np.asarray(PICTURE)
    across = up.swapaxes(0, 1)
    stored = up, up[:, ::-1], up[::-1, ::-1], up[::-1], across, across[::-1], across[::-1, ::-1], across[:, ::-1]
    for orientation, pixels in enumerate(stored, 1):
        exif = Image.Exif()
        exif[0x112] = orientation
        options = {"JPEG": {"quality": 100, "subsampling": 0}, "WEBP": {"lossless": True}}.get(kind, {})
        found = read(tmp_path, encode(Image.fromarray(pixels), kind, exif=exif, **options))
        assert abs(found - up).max() <= 3 * (kind == "JPEG"), orientation


def test_damaged_exif_is_passed_over(tmp_path):
    assert np.array_equal(read(tmp_path, encode(PICTURE, exif=b"Exif\0\0nonsense")), PICTURE)


def test_what_is_transparent_lies_on_white(tmp_path):
    palette = Image.fromarray(np.uint8([[0, 1]]))
    palette.putpalette([9, 9, 9, 0, 0, 0])
    for encoded in (
        encode(Image.fromarray(np.uint8([[[9, 9, 9, 0], [0, 0, 0, 255]]]))),
        encode(Image.fromarray(np.uint8([[[9, 0], [0, 255]]]))),
        encode(palette, transparency=0),
        encode(palette, transparency=b"\0\xff"),
        encode(palette, "GIF", transparency=0),
        encode(palette.convert("RGB"), transparency=(9, 9, 9)),
        encode(Image.fromarray(np.uint16([[9, 0]])), transparency=9),
    ):
        assert read(tmp_path, encoded).tolist() == [[[255] * 3, [0] * 3]]
    half = Image.fromarray(np.uint8([[[0, 0, 255, 128]]]))
    assert read(tmp_path, encode(half)).tolist() == [[[127, 127, 255]]]


@pytest.mark.parametrize(
    ("pixels", "kind"),
    [
        (GREY, "PNG"),
        *((GREY.astype("<u2") * 257, kind) for kind in ("PNG", "TIFF", "PPM")),
        ((GREY.astype("<u2") * 257).astype(">u2"), "TIFF"),
        (GREY.astype(np.int32), "TIFF"),
        (GREY.astype(np.float32) / 255, "TIFF"),
    ],
    ids=lambda own: str(getattr(own, "dtype", own)),
)
def test_grey_of_any_depth_keeps_its_shades(tmp_path, pixels, kind):
    assert np.array_equal(read(tmp_path, encode(Image.fromarray(pixels), kind)), np.dstack([GREY] * 3))


def test_other_modes_and_formats_keep_their_colours(tmp_path):
    def with_two_frames(kind, **options):
        first, second = PICTURE.copy(), draw_picture(1, PICTURE.size)  # Pillow leaves its options on them
        return encode(first, kind, save_all=True, append_images=[second], **options)

    for encoded, error in (
        (encode(PICTURE.convert("CMYK"), "JPEG", quality=100), 3),
        (encode(PICTURE.convert("CMYK"), "TIFF"), 0),
        (encode(PICTURE.quantize(16, Image.Quantize.MAXCOVERAGE)), 0),
        (encode(PICTURE, "BMP"), 0),
        (encode(PICTURE, "JPEG", quality=100, subsampling=0, progressive=True), 3),
        (with_two_frames("MPO", quality=100, subsampling=0), 3),
        *((with_two_frames(kind, lossless=True), 0) for kind in ("GIF", "PNG", "WEBP", "TIFF")),
    ):
        assert abs(read(tmp_path, encoded) - np.asarray(PICTURE)).max() <= error, encoded[:12]
    assert np.array_equal(read(tmp_path, encode(Image.fromarray(GREY > 99)))[..., 0], 255 * (GREY > 99))


def png_that_claims(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (JPEG[: len(JPEG) * 9 // 10], "cut short"),
        (JPEG[:30], "cut short"),
        (PNG[:-40], "cut short"),
        (encode(PICTURE, "WEBP")[:-20], "cut short"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html><svg>", "web page"),
        (b'<?xml version="1.0"?>\n<svg></svg>', "SVG"),
        (b"%PDF-1.7", "PDF"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC"),
        (b"\0\0\0\x18ftypmp42\0\0\0\0", "a video"),
        (b"RIFF\0\0\0\0WAVEfmt ", "audio"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "is no picture"),
        (png_that_claims(8193, 8192), "8193 x 8192, which is more than the limit of 67,108,864 pixels"),
        (png_that_claims(10**4, 10**4), "limit of 67,108,864 pixels"),
        (png_that_claims(10**5, 10**5), "limit of 67,108,864 pixels"),
    ],
    ids=lambda own: own if isinstance(own, str) else "",
)
def test_what_is_no_whole_picture_is_refused_with_its_row_and_path(tmp_path, content, cause):
    (tmp_path / "{a}%s.jpg").write_bytes(content)
    with pytest.raises(Refusal, match=rf"^a.jsonl, line 3: the image \{{a\}}%s.jpg .*{cause}"):
        ref_in(tmp_path, "{a}%s.jpg")


def test_paths_are_found_as_people_type_them(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    draw_picture(path=(file := tmp_path / "my pictures/caf\u00e9.png"))
    (tmp_path / "data").mkdir()
    given = [
        *(file, str(file), file.as_uri(), {"path": str(file), "bytes": None}, "~/my pictures/caf\u00e9.png"),
        *(" ../my pictures/caf\u00e9.png ", "..\\my pictures\\caf\u00e9.png", "../my pictures/cafe\u0301.png"),
    ]
    assert all(file.samefile(ref_in(tmp_path / "data", value).file) for value in given)
    draw_picture(1, path=tmp_path / "my pictures\\caf\u00e9.png")
    assert not file.samefile(ref_in(tmp_path, "my pictures\\caf\u00e9.png").file)


def test_what_is_no_file_is_refused(tmp_path, monkeypatch):
    (tmp_path / "folder").mkdir()
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "large.png").write_bytes(PNG)
    monkeypatch.setattr(pictures, "IMAGE_BYTES", len(PNG) - 1)
    for value, cause in [
        ("gone.png", f"gone.png doesn't exist at {tmp_path}/gone.png"),
        ("C:\\pictures\\a.png", "doesn't exist"),
        ("folder", "is a folder"),
        ("pipe", "is a pipe"),
        ("large.png", "larger than the limit"),
        ("a\0.png", "can't be read"),
        ("a" * 10**5, r"a{60}\.\.\. can't be read"),
        ("data:image/svg+xml,<svg/>", "no whole base64"),
        (Image.open(io.BytesIO(PNG)), "save the picture to a file"),
        (PNG, "save the picture to a file"),
        *((value, "is no image") for value in (7, " ", [[1, 2]], {"bytes": None})),
    ]:
        with pytest.raises(Refusal, match=f"^a.jsonl, line 3: .*{cause}"):
            ref_in(tmp_path, value)


def test_a_url_is_never_fetched(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.png"
        for value in (url, url.upper(), {"url": url}, {"path": url, "bytes": None}):
            with pytest.raises(Refusal, match="is a URL, and plait fetches none"):
                ref_in(tmp_path, value)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_picture_that_changes_is_noticed(tmp_path):
    draw_picture(path=tmp_path / "a.png")
    ref = ref_in(tmp_path, "a.png")
    stamp = ref.stamp()
    assert ImageRef.from_json(json.loads(json.dumps(ref.to_json()))) == pickle.loads(pickle.dumps(ref)) == ref
    draw_picture(1, (8, 9), tmp_path / "a.png")
    assert ref.stamp() != stamp and ref_in(tmp_path, "a.png").size() == (8, 9)
    with pytest.raises(Refusal, match=r"a\.png has changed"):
        ref.open()
