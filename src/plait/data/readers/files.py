"""What every reader yields, and the limits on it."""

import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import zstandard
from fsspec.compression import compr

from plait.errors import Refusal, first_line
from plait.limits import ROW_CHARACTERS, ROW_VALUES

Knows = Callable[[Sequence[str]], bool]  # whether training rows can be made from columns of these names


@dataclass(frozen=True)
class SourceRow:
    place: str  # for messages: "train.jsonl, line 3"
    fields: dict[str, Any]
    share: float  # how much of the source has been read, roughly, from 0 to 1
    lead_in: str | None = None  # in a later piece of a plain text: the last word of the piece before
    goes_on: bool = False  # another piece of the same plain text follows


def row_too_large(
    place: str, remedy: str = "Split it into smaller rows, or save long documents as .txt files."
) -> Refusal:
    limit = f"{ROW_CHARACTERS // 2**20} MiB or {ROW_VALUES:,} values"
    return Refusal(f"{place}: the row is larger than the limit of {limit}. {remedy}")


_HEAD_SIZE = 512
# By content, since browsers unpack downloads and leave their names as they were.
_COMPRESSIONS = {
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh\d(1AY&SY|\x17rE8P)",
    "xz": rb"\xfd7zXZ",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
}
_STAND_INS = {
    rb"version https://git-lfs": "this is a Git LFS pointer, not the data. Fetch the file with `git lfs pull`.",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html)": "this is a web page, as a failed download leaves one. "
    "Download the raw file again.",
    rb"(?s)PK\x03\x04.*(\[Content_Types\]|_rels/|docProps/|xl/|opendocument)|\xd0\xcf\x11\xe0": "this is a spreadsheet "
    "or another office document. Save it as CSV UTF-8, or as plain text.",
    rb"(?s)PK\x03\x04|.{257}ustar[ \0]|7z\xbc\xaf|Rar!\x1a": "this is an archive. Unpack it, and name the folder.",
}
_NOT_TEXT = {
    rb"\xff\xfe|\xfe\xff|\0\0\xfe\xff|([^\0]\0){2}|(\0[^\0]){2}": "this is UTF-16 or UTF-32. Save the file in UTF-8.",
    rb"PAR1\x15": "this is Parquet. Give it a name that ends in .parquet, without compression around it.",
    rb"[^\0]*\0[^\0]*\0": "this is binary data, not text. Save it as JSONL, CSV or plain text in UTF-8, or as Parquet.",
}


@dataclass(frozen=True)
class DataFile:
    path: Path
    name: str  # for messages

    def line(self, number: int) -> str:
        return f"{self.name}, line {number}"

    @contextmanager
    def bytes(self) -> Iterator[io.BufferedReader]:
        try:
            with self.path.open("rb") as raw:
                yield raw
        except (EOFError, OSError, zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
            if isinstance(error, OSError) and error.errno:
                cause = f"the file can't be read ({error.strerror}). Check its permissions and its disk."
            else:
                cause = f"the file is cut short or damaged ({first_line(error)}). Copy or download it again."
            raise Refusal(f"{self.name}: {cause}") from None

    @contextmanager
    def text(self, errors: str = "strict") -> Iterator["TextStream"]:
        with self.bytes() as raw:
            unpacked = _unpacked(raw)
            self.refuse_stand_in(unpacked, _STAND_INS | _NOT_TEXT)
            try:
                with TextStream(unpacked, raw, errors) as text:
                    yield text
            except UnicodeDecodeError as error:
                raise Refusal(
                    f"{self.line(self._undecodable_line())}: this isn't UTF-8 (byte {error.object[error.start]:#x}). "
                    'The file is in another encoding, such as Windows-1252. Save it in UTF-8 ("CSV UTF-8" in Excel).'
                ) from None

    def refuse_stand_in(self, stream: io.BufferedReader, causes: dict[Any, str] = _STAND_INS) -> None:
        head = stream.peek(_HEAD_SIZE)[:_HEAD_SIZE]
        for pattern, cause in causes.items():
            if re.match(pattern, head):
                raise Refusal(f"{self.name}: {cause}")

    def refuse_nul(self, text: str, start: int) -> None:
        if "\0" in text:
            line = start + text.count("\n", 0, text.index("\0"))
            raise Refusal(
                f"{self.line(line)}: there is a NUL byte here, as an unfinished download or a part in UTF-16 leaves "
                "them. Fetch the file again, or remove its NULs and save it in UTF-8."
            )

    def _undecodable_line(self) -> int:
        line = 1
        with self.text(errors="surrogateescape") as text:
            while chunk := text.read(2**20):
                if escaped := re.search("[\udc80-\udcff]", chunk):
                    return line + chunk.count("\n", 0, escaped.start())
                line += chunk.count("\n")
        return line


class TextStream(io.TextIOWrapper):
    """A file's text, in which every kind of line end is a newline."""

    def __init__(self, unpacked: IO[bytes], raw: io.BufferedReader, errors: str) -> None:
        super().__init__(unpacked, encoding="utf-8-sig", errors=errors)
        self._raw = raw
        self._size = Path(raw.name).stat().st_size

    def share(self) -> float:
        return min(1.0, self._raw.tell() / max(1, self._size))


def _unpacked(raw: io.BufferedReader) -> io.BufferedReader:
    for compression, magic in _COMPRESSIONS.items():
        if re.match(magic, raw.peek(_HEAD_SIZE)):
            return io.BufferedReader(_Zstandard(raw) if compression == "zstd" else compr[compression](raw, mode="rb"))
    return raw


class _Zstandard(io.RawIOBase):
    """zstandard's own reader, which fsspec uses, takes a file that is cut short for a whole one."""

    def __init__(self, raw: IO[bytes]) -> None:
        self._raw = raw
        self._decompressor = zstandard.ZstdDecompressor(max_window_size=2**31)
        self._frame = self._decompressor.decompressobj()
        self._ready = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (size := self._ready.readinto(buffer)):
            packed = self._frame.unused_data or self._raw.read(2048)  # little, as it may grow 30,000-fold
            if not packed:
                if self._frame.eof:
                    break
                raise EOFError("it ends within a frame")
            if self._frame.eof:
                self._frame = self._decompressor.decompressobj()
            self._ready = io.BytesIO(self._frame.decompress(packed))
        return size
