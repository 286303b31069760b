"""Opens data files, decompresses and decodes them, and reads plain text. The other readers build on this."""

import bz2
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from plait.errors import Refusal, first_line
from plait.limits import ROW_CHARACTERS, ROW_IMAGE_BYTES, ROW_VALUES

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

ColumnTest = Callable[[Sequence[str]], bool]
"""Tells whether training rows can be made from columns of these names."""

FileSpan = tuple[int, int]
"""An offset in a file and a length, in bytes."""

# fsspec.open would take brackets in a path for a glob, and read only the first member of a zip archive.
_DECOMPRESSORS: dict[str, Callable[..., Any]] = {
    **{".gz": gzip.open, ".gzip": gzip.open, ".bz2": bz2.open, ".xz": lzma.open},
    # The larger window is for files that were written with `zstd --long`.
    **dict.fromkeys((".zst", ".zstd"), partial(zstd.open, options={zstd.DecompressionParameter.window_log_max: 31})),
}
# These signatures only choose the message of a refusal. They never change how a file is read.
_NOT_DATA = {
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Fetch the file with `git lfs pull`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html)": "a web page, as a failed download leaves one. "
    "Download the raw file again",
    rb"(?s)PK\x03\x04.*(\[Content_Types\]|_rels/|docProps/|xl/|opendocument)|\xd0\xcf\x11\xe0": "a spreadsheet "
    "or another office document. Save it as CSV UTF-8, or as plain text",
    rb"(?s)PK\x03\x04|.{257}ustar[ \0]|7z\xbc\xaf|Rar!\x1a": "an archive. Unpack it, and name the folder",
}
_NOT_TEXT = {
    rb"\x1f\x8b|BZh\d1AY&SY|\xfd7zXZ|\x28\xb5\x2f\xfd": "compressed, but its name doesn't say so. Unpack it, or add "
    "the right ending: .gz, .bz2, .xz or .zst",
    rb"\xff\xfe|\xfe\xff|\0\0\xfe\xff|([^\0]\0){2}|(\0[^\0]){2}": "UTF-16 or UTF-32. Save the file in UTF-8",
    rb"PAR1\x15": "Parquet. Give it a name that ends in .parquet, without compression around it",
    rb"[^\0]*\0[^\0]*\0": "binary data, not text. Save it as JSONL, CSV or plain text in UTF-8, or as Parquet",
}
_SIGNATURE_BYTES = 512

TEXT_CHUNK = 100_000
_LONGEST_CONTEXT = 64
# Each matches up to the last boundary of its kind. No token spans the first; the others serve text without spaces.
_BOUNDARIES = [re.compile(f"(?s).*{end}") for end in (r"\w(?= \w)", r"\S\n(?=\w)", r"\w(?=[^\w\s])", r"\S(?=\s)")]


@dataclass(frozen=True)
class SourceRow:
    """One row as a reader yields it, before its columns are interpreted."""

    place: str  # for messages: "train.jsonl, line 3"
    fields: dict[str, Any]
    progress: float  # roughly how much of the source has been read, from 0 to 1
    left_context: str | None = None  # in a later chunk of a plain text: the last word of the chunk before
    has_more: bool = False  # another chunk of the same plain text follows
    file: "DataFile | None" = None  # relative paths of images start at its folder
    row_group: int | None = None  # in a Parquet file
    media: Mapping[str, str] | None = None  # the columns that the file declares to be "audio" or "video"
    # The digests of the pictures that the file holds for this row, each with its place if it lies there as it is.
    embedded: Mapping[str, FileSpan | None] | None = None


class RowTooLarge(Refusal):
    """A row is beyond `ROW_CHARACTERS` or `ROW_VALUES`."""


def row_too_large(place: str, remedy: str = "") -> RowTooLarge:
    limit = f"{ROW_CHARACTERS // 2**20} MiB or {ROW_VALUES:,} values"
    remedy = remedy or "Split it into smaller rows, or save long documents as .txt files."
    return RowTooLarge(f"{place}: the row is larger than the limit of {limit}. {remedy}")


def pictures_too_large(place: str) -> RowTooLarge:
    remedy = f"Its pictures may add {ROW_IMAGE_BYTES // 2**20} MiB. Save larger ones as files, and give their paths."
    return row_too_large(place, remedy)


@dataclass(frozen=True)
class DataFile:
    """A local file. Whatever goes wrong while it is open becomes a refusal that names it."""

    path: Path
    name: str  # for messages

    @contextmanager
    def open_binary(self) -> Iterator[io.BufferedReader]:
        try:
            with self.path.open("rb") as raw:
                yield raw
        except (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            if isinstance(error, OSError) and error.errno:
                cause = f"the file can't be read ({error.strerror}). Check its permissions and its disk."
            else:
                cause = f"the file is cut short or damaged ({first_line(error)}). Copy or download it again."
                if self.path.suffix.lower() in _DECOMPRESSORS and not isinstance(error, EOFError):
                    cause += (
                        f" If it is already unpacked, as a browser may leave it, take {self.path.suffix} off its name."
                    )
            raise Refusal(f"{self.name}: {cause}") from None

    @contextmanager
    def open_text(self) -> Iterator["TextStream"]:
        """Decompress the file by the ending of its name, and decode it as UTF-8."""
        with self.open_binary() as raw:
            self.check_signature(raw)
            with _DECOMPRESSORS.get(self.path.suffix.lower(), nullcontext)(raw) as stream:
                self.check_signature(stream, _NOT_DATA | _NOT_TEXT)
                with io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape") as text:
                    yield TextStream(self, raw, text)

    def check_signature(self, stream: io.BufferedReader, causes: dict[bytes, str] = _NOT_DATA) -> None:
        """Refuse a file whose first bytes show that it is something else than its name says."""
        head = stream.peek(_SIGNATURE_BYTES)[:_SIGNATURE_BYTES]
        for pattern, cause in causes.items():
            if re.match(pattern, head):
                raise Refusal(f"{self.name}: this is {cause}.")


class TextStream:
    """A file's text with universal newlines. It counts lines, so that it can say where a bad byte is."""

    def __init__(self, file: DataFile, raw: io.BufferedReader, text: io.TextIOWrapper) -> None:
        self._name, self._size, self._raw, self._text = file.name, max(1, file.path.stat().st_size), raw, text
        self.file = file
        self.line = 1  # of the next character

    @property
    def progress(self) -> float:
        return min(1.0, self._raw.tell() / self._size)

    def place(self, line: int) -> str:
        return f"{self._name}, line {line}"

    def read(self, size: int) -> str:
        return self._check(self._text.read(size))

    def readline(self, size: int) -> str:
        return self._check(self._text.readline(size))

    def _check(self, text: str) -> str:
        try:
            text.encode()  # fails on a byte that the decoder has escaped
        except UnicodeEncodeError as error:
            index, byte = error.start, ord(text[error.start]) - 0xDC00
            cause = (
                f"this isn't UTF-8 (byte {byte:#x}). The file is in another encoding, such as Windows-1252. "
                'Save it in UTF-8 ("CSV UTF-8" in Excel).'
            )
        else:
            if (index := text.find("\0")) < 0:
                self.line += text.count("\n")
                return text
            cause = (
                "there is a NUL byte here, as an unfinished download or a part in UTF-16 leaves them. "
                "Fetch the file again, or remove its NULs and save it in UTF-8."
            )
        line = self.line + text.count("\n", 0, index)
        raise Refusal(f"{self.place(line)}: {cause}")


def read_plain_text(file: DataFile) -> Iterator[SourceRow]:
    """Yield the file as one document, in chunks that can be tokenized separately."""
    with file.open_text() as text:
        rest, line, context, has_more = "", 1, None, True
        while has_more:
            rest += text.read(TEXT_CHUNK + 1 - len(rest))
            has_more = len(rest) > TEXT_CHUNK
            end = _last_boundary(rest) if has_more else len(rest)
            chunk, rest = rest[:end], rest[end:]
            if has_more or context or chunk.strip():
                yield SourceRow(text.place(line), {"text": chunk}, text.progress, context, has_more, file)
            line += chunk.count("\n")
            tail = chunk[-_LONGEST_CONTEXT:]
            context = (re.findall(r"\S+\s*", tail) or [tail])[-1]


def _last_boundary(text: str) -> int:
    return next((match.end() for boundary in _BOUNDARIES if (match := boundary.match(text))), TEXT_CHUNK)
