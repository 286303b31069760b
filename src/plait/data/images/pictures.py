"""Where a row's pictures lie. A reference to one is small enough for the token cache, and holds no pixels."""

import os
import re
import stat
import unicodedata
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from plait.data.file_watcher import stamp
from plait.data.readers.embedded import digest_of
from plait.data.readers.files import SourceRow
from plait.errors import Refusal
from plait.limits import IMAGE_BYTES

if TYPE_CHECKING:
    from PIL import Image

_FILE_URL = re.compile(r"file:(//(localhost)?)?", re.IGNORECASE)
_URL = re.compile(r"\s*[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_LONGEST_NAME = 300


@dataclass(frozen=True)
class ImageRef:
    """A picture that has been read once and found whole. Its refusals name the picture, but not the row."""

    name: str
    """For messages: the path as the row gives it."""
    file: str
    """The absolute path of the file that holds it."""
    digest: str
    """Of the encoded picture. It is the same wherever the picture lies."""
    width: int
    height: int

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
        return cls(*stored)

    def to_json(self) -> list[Any]:
        return list(astuple(self))

    def size(self) -> tuple[int, int]:
        """Return the width and height of the upright picture."""
        return self.width, self.height

    def stamp(self) -> str | None:
        """Return the present stamp of `file`, without reading it."""
        return stamp(self.file)

    def open(self) -> "Image.Image":
        """Return the picture upright and in RGB. Any thread or process may call this."""
        from plait.data.images.decoding import decode

        encoded = _read_file(self.name, self.file)
        if digest_of(encoded) != self.digest:
            raise Refusal(f"the image {self.name} has changed since the rows were read. Start again to read them anew.")
        return decode(encoded, self.name)


def image_ref(value: Any, row: SourceRow) -> ImageRef:
    """Check what `row` gives for an image, and return where the picture lies. Refusals start with the row's place."""
    try:
        return _make_ref(value, row)
    except Refusal as error:
        raise Refusal(f"{row.place}: {error}") from None


def _make_ref(value: Any, row: SourceRow) -> ImageRef:
    if isinstance(value, ImageRef):
        return value
    if isinstance(value, Mapping):
        value = next((value[key] for key in ("bytes", "path", "url") if value.get(key)), value)
    if isinstance(value, os.PathLike) or (isinstance(value, str) and value.strip()):
        return ImageRef.of_path(value, row.file.path.parent if row.file else Path())
    raise Refusal(f"{str(value)[:60]!r} is no image. Give a picture's path, its bytes, or a base64 data URI.")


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
