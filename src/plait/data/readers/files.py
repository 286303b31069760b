"""Opens data files, decompresses and decodes them, and reads plain text. The other readers build on this."""

import bz2
import gzip
import io
import lzma
import re
import sys
import zlib
from collections import deque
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
_MOST_UNUSED = 2**23  # characters that a reader may hold ahead of its rows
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
    keeps_pictures: bool = False  # whether those stay in memory, since the row is used before long


@dataclass
class Cursor:
    """Makes a reader begin within a file, and tells how far it has come. Streaming resumes by it."""

    start: Any = None
    """What `tell` has returned in an earlier reading of the same span. It is plain JSON."""
    tell: Callable[[], Any] | None = None
    """The reader sets this. It is to be called between rows."""
    span: tuple[int, int] | None = None
    """The start and stop of all that is to be read: bytes of an uncompressed text file, or rows of Parquet."""
    row_start: str = "\n{"
    """What each row of JSON begins with."""
    on_bad_row: Callable[[Refusal], None] | None = None
    """If this is set, it gets the refusal of a row, and reading goes on where the next row can be found."""

    def skip(self, refusal: Refusal) -> None:
        if self.on_bad_row is None:
            raise refusal
        self.on_bad_row(refusal)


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
    def open_text(self, cursor: Cursor | None = None) -> Iterator["TextStream"]:
        """Decompress the file by the ending of its name, and decode it as UTF-8."""
        with self.open_binary() as raw:
            self.check_signature(raw)
            with _DECOMPRESSORS.get(self.path.suffix.lower(), nullcontext)(raw) as stream:
                self.check_signature(stream, _NOT_DATA | _NOT_TEXT)
                part = io.BufferedReader(_Span(raw, *cursor.span)) if cursor and cursor.span else stream
                with io.TextIOWrapper(part, encoding="utf-8-sig", errors="surrogateescape") as text:
                    yield TextStream(self, raw, text, cursor)

    def check_signature(self, stream: io.BufferedReader, causes: dict[bytes, str] = _NOT_DATA) -> None:
        """Refuse a file whose first bytes show that it is something else than its name says."""
        head = stream.peek(_SIGNATURE_BYTES)[:_SIGNATURE_BYTES]
        for pattern, cause in causes.items():
            if re.match(pattern, head):
                raise Refusal(f"{self.name}: this is {cause}.")


class _Span(io.RawIOBase):
    """Some of a file's bytes, as a file of their own."""

    def __init__(self, raw: io.BufferedReader, start: int, stop: int) -> None:
        self._raw, self._start, self._stop = raw, start, stop
        raw.seek(start)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._raw.seek(offset + self._start * (whence == io.SEEK_SET), whence) - self._start

    def readinto(self, buffer: Any) -> int:
        return self._raw.readinto(memoryview(buffer)[: self._stop - self._raw.tell()])


class TextStream:
    """A file's text with universal newlines. It counts lines, so that it can say where a bad byte is."""

    def __init__(self, file: DataFile, raw: io.BufferedReader, text: io.TextIOWrapper, cursor: Cursor | None) -> None:
        self._start, self._stop = (cursor and cursor.span) or (0, file.path.stat().st_size)
        self.file, self._raw, self._text, self._cursor = file, raw, text, cursor
        self.line = 1  # of the next character
        self._reads = deque[tuple[int, int]]()  # where each of the last reads began, and its characters

    @property
    def progress(self) -> float:
        return min(1.0, (self._raw.tell() - self._start) / max(1, self._stop - self._start))

    def place(self, line: int) -> str:
        return f"{self.file.name}, {self.name_line(line)}"

    def name_line(self, line: int) -> str:
        """The lines before a span aren't counted, since that would take reading them."""
        return f"line {line} after byte {self._start}" if self._start else f"line {line}"

    def read(self, size: int) -> str:
        if not self._cursor:
            return self._check(self._text.read(size))
        offset, text = self._text.tell(), self._text.read(size)
        if text:
            self._reads.appendleft((offset, len(text)))
            while sum(length for _, length in self._reads) - self._reads[-1][1] > 2 * size + _MOST_UNUSED:
                self._reads.pop()
        return self._check(text)

    def tell(self, line: int, unused: int = 0) -> list[int]:
        """Return the position before the last `unused` characters that `read` has given, which is on `line`."""
        for offset, length in self._reads if unused else ():
            if (unused := unused - length) <= 0:
                return [offset, -unused, line]
        return [self._text.tell(), 0, line]

    def seek(self, offset: int, characters: int, line: int) -> None:
        """A compressed file is decompressed up to there, but not decoded or parsed."""
        self._text.seek(offset)
        self.read(characters)
        self.line = line

    def readline(self, size: int) -> str:
        return self._check(self._text.readline(size))

    def _check(self, text: str) -> str:
        if self._cursor and self._cursor.on_bad_row:  # a row that has an escaped byte is refused as it is tokenized
            self.line += text.count("\n")
            return text.replace("\0", "\udc00")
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


def read_plain_text(file: DataFile, cursor: Cursor | None = None, size: int | None = None) -> Iterator[SourceRow]:
    """Yield the file as one document, in chunks of up to `size` characters that can be tokenized separately."""
    size = size or TEXT_CHUNK
    with file.open_text(cursor) as text:
        rest, line, context, has_more = "", 1, None, True
        if cursor:
            cursor.tell = lambda: [text.tell(line, len(rest)), context, has_more]
        if cursor and cursor.start:
            position, context, has_more = cursor.start
            text.seek(*position)
            line = text.line
        while has_more:
            rest += text.read(size + 1 - len(rest))
            has_more = len(rest) > size
            end = _last_boundary(rest) if has_more else len(rest)
            chunk, rest = rest[:end], rest[end:]
            row = SourceRow(text.place(line), {"text": chunk}, text.progress, context, has_more, file)
            line, context = line + chunk.count("\n"), last_word(chunk)
            if has_more or row.left_context or chunk.strip():
                yield row


def last_word(text: str) -> str:
    """Return the `left_context` of the chunk that follows `text`."""
    tail = text[-_LONGEST_CONTEXT:]
    return str((re.findall(r"\S+\s*", tail) or [tail])[-1])


def _last_boundary(text: str) -> int:
    return next((match.end() for boundary in _BOUNDARIES if (match := boundary.match(text))), len(text) - 1)
