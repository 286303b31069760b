"""Where a row's pictures lie. A reference to one is small enough for the token cache, and holds no pixels."""

import os
import re
import stat
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from plait.data.file_watcher import stamp
from plait.data.images.spool import can_unpack, read_unpacked
from plait.data.readers.embedded import digest_of, encoded_picture
from plait.data.readers.files import DataFile, FileSpan, SourceRow
from plait.errors import Refusal
from plait.limits import IMAGE_BYTES

if TYPE_CHECKING:
    from PIL import Image

_FILE_URL = re.compile(r"file:(//(localhost)?)?", re.IGNORECASE)
_URL = re.compile(r"\s*[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_LONGEST_NAME = 300
_MADE_BY_TRANSFORM = (
    "data.transform has returned a picture that isn't in the row, and the token cache keeps only where pictures lie. "
    "Let it save the picture to a file, and return the path."
)


@dataclass(frozen=True)
class ImageRef:
    """A picture that has been read once and found whole. Its refusals name the picture, but not the row."""

    name: str
    """For messages: the path as the row gives it, or a picture's number among those that its row holds."""
    file: str
    """The absolute path of the picture's file, or of the data file that holds it."""
    digest: str
    """Of the encoded picture. It is the same wherever the picture lies."""
    width: int
    height: int
    span: FileSpan | None = None
    """Where it lies in a data file that holds it as it is, or in base64."""
    is_packed: bool = False
    """Whether a data file holds it in any other way, so that it must be unpacked with its neighbours."""
    row_group: int | None = None

    @classmethod
    def of_path(cls, path: str | os.PathLike[str], folder: Path = Path()) -> "ImageRef":
        """Check the picture at `path`, which starts at `folder` if it is relative."""
        given = os.fspath(path)
        name = given if len(given) <= _LONGEST_NAME else f"{given[:60]}..."
        if _URL.match(given) and not _FILE_URL.match(given.lstrip()):
            raise Refusal(f"the image {name} is a URL, and plait fetches none. Download it, and give its path.")
        file = _find_file(given, folder.absolute())
        return _check_file(name, file, stamp(file))

    @classmethod
    def from_json(cls, stored: list[Any]) -> "ImageRef":
        ref = cls(*stored)
        return replace(ref, span=(ref.span[0], ref.span[1])) if ref.span else ref

    def to_json(self) -> list[Any]:
        return list(vars(self).values())

    def size(self) -> tuple[int, int]:
        """Return the width and height of the upright picture."""
        return self.width, self.height

    def stamp(self) -> str | None:
        """Return the present stamp of `file`, without reading it."""
        return stamp(self.file)

    def open(self) -> "Image.Image":
        """Return the picture upright and in RGB. Any thread or process may call this."""
        from plait.data.images.decoding import decode

        if digest_of(encoded := self._read()) != self.digest:
            raise Refusal(f"the image {self.name} has changed since the rows were read. Start again to read them anew.")
        return decode(encoded, self.name)

    def _read(self) -> bytes:
        if self.is_packed:
            return read_unpacked(Path(self.file), self.row_group, self.digest)
        if not self.span:
            return _read_file(self.name, self.file)
        with DataFile(Path(self.file), self.file).open_binary() as raw:
            return encoded_picture(os.pread(raw.fileno(), self.span[1], self.span[0])) or b""


@dataclass(frozen=True)
class HeldImage(ImageRef):
    """A picture from inside a streamed row. It travels with the row's tokens, so its file isn't read again."""

    encoded: bytes = field(default=b"", repr=False, compare=False)

    def to_json(self) -> list[Any]:
        return super().to_json()[:-1]

    def _read(self) -> bytes:
        return self.encoded


def image_ref(value: Any, row: SourceRow) -> ImageRef:
    """Check what `row` gives for an image, and return where the picture lies. Refusals start with the row's place."""
    try:
        return _make_ref(value, row)
    except Refusal as error:
        raise Refusal(f"{row.place}: {error}") from None


def _make_ref(value: Any, row: SourceRow) -> ImageRef:
    if isinstance(value, ImageRef):
        return value
    label = None
    if isinstance(value, Mapping):
        label = value.get("path")
        value = next((value[key] for key in ("bytes", "path", "url") if value.get(key)), value)
    if isinstance(value, bytes | str) and (encoded := encoded_picture(value)) is not None:
        return _embedded_ref(encoded, label, row)
    if isinstance(value, str) and value.startswith("data:"):
        raise Refusal(
            f"the image {value[:40]}... is no whole base64. Write it as data:image/png;base64,... with all its bytes."
        )
    if hasattr(value, "getbands"):  # one of Pillow's
        raise Refusal(_MADE_BY_TRANSFORM)
    if isinstance(value, os.PathLike) or (isinstance(value, str) and value.strip()):
        return ImageRef.of_path(value, row.file.path.parent if row.file else Path())
    raise Refusal(f"{str(value)[:60]!r} is no image. Give a picture's path, its bytes, or a base64 data URI.")


def _embedded_ref(encoded: bytes, label: Any, row: SourceRow) -> ImageRef:
    from plait.data.images.decoding import measure

    embedded, digest = row.embedded or {}, digest_of(encoded)
    number = list(embedded).index(digest) + 1 if digest in embedded else 1
    name = label[:_LONGEST_NAME] if label and isinstance(label, str) else f"#{number} in the row"
    size = measure(encoded, name)
    if digest in embedded and row.keeps_pictures:
        return HeldImage(name, "", digest, *size, encoded=encoded)
    if digest not in embedded or not row.file:
        raise Refusal(_MADE_BY_TRANSFORM)
    if not (span := embedded[digest]) and not can_unpack(row.file):
        raise Refusal(
            f"the image {name} can't be read again from this table, which is compressed or spells its base64 with "
            "escapes. Unpack the table, or save its rows as JSONL or Parquet."
        )
    return ImageRef(name, str(row.file.path), digest, *size, span, not span, row.row_group)


def _find_file(given: str, folder: Path) -> str:
    """A file with the very name wins. Otherwise the path may be padded, or written on Windows or macOS."""
    tidy = given.strip()
    if url := _FILE_URL.match(tidy):
        tidy = unquote(tidy[url.end() :])
    tidy = os.path.expanduser(tidy.replace("\\", "/"))  # noqa: PTH111 (it never raises)
    spellings = given, tidy, unicodedata.normalize("NFC", tidy), unicodedata.normalize("NFD", tidy)
    return str(next((folder / each for each in spellings if stamp(folder / each)), folder / tidy))


@lru_cache(4096)  # many rows may ask about one picture
def _check_file(name: str, file: str, _stamp: str | None) -> ImageRef:
    from plait.data.images.decoding import measure

    encoded = _read_file(name, file)
    return ImageRef(name, file, digest_of(encoded), *measure(encoded, name))


def _read_file(name: str, file: str) -> bytes:
    try:
        status = Path(file).stat()
        if stat.S_ISDIR(status.st_mode):
            cause = "is a folder. Name each picture's file"
        elif not stat.S_ISREG(status.st_mode):
            cause = "is a pipe or a device, which can't be read twice. Save it to a file"
        elif status.st_size > IMAGE_BYTES:
            cause = f"is larger than the limit of {IMAGE_BYTES // 2**20} MiB. Scale it down"
        else:
            return Path(file).read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        where = "" if file == name else f" at {file}"
        cause = f"doesn't exist{where}. Check the path: a relative one in a row starts at the data file's folder"
    except (OSError, ValueError) as error:
        cause = f"can't be read ({getattr(error, 'strerror', error)}). Check the path and its permissions"
    raise Refusal(f"the image {name} {cause}.")
