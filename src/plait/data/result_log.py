"""A file of the results of tasks in their order, which outlives a stop or a kill."""

import os
import struct
import sys
from collections.abc import Callable
from typing import IO, TypeVar

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

T = TypeVar("T")

_COMPRESSION: dict[int, int] = {
    zstd.CompressionParameter.compression_level: 1,
    zstd.CompressionParameter.checksum_flag: 1,
}
_HEADER = struct.Struct("<32sQ")
"""Each entry starts with its task's digest and the size of its result."""


def pack(result: bytes) -> bytes:
    """Make an entry of a result, with a checksum. Any process may do this."""
    return zstd.compress(result, options=_COMPRESSION)


def unpack(entry: bytes) -> bytes:
    return zstd.decompress(entry)


class ResultLog:
    """It is read for as long as its entries are those of the tasks, and is written from there on."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def read(self, digest: bytes, decode: Callable[[bytes], T | None]) -> T | None:
        """Return the next result, unless it is missing, torn, of another task, or rejected by `decode`."""
        start = self._file.tell()
        try:
            kept, size = _HEADER.unpack(self._file.read(_HEADER.size))
            is_there = kept == digest and size <= os.fstat(self._file.fileno()).st_size
            if is_there and (result := decode(self._file.read(size))) is not None:
                return result
        except (struct.error, zstd.ZstdError):
            pass
        self._file.seek(start)
        return None

    def append(self, digest: bytes, entry: bytes) -> None:
        self._file.write(_HEADER.pack(digest, len(entry)) + entry)
        self._file.truncate()  # which flushes
