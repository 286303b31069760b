"""What has been tokenized of a source so far, in a file that outlives a stop or a kill."""

import logging
import os
import struct
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import IO, Generic, NamedTuple, TypeVar

import zstandard

T = TypeVar("T")
U = TypeVar("U")

log = logging.getLogger("plait")

_HEAD = struct.Struct("<32sQ")
"""A task's digest, and the size of its result."""


class Unfinished(NamedTuple, Generic[U]):
    path: Path
    encode: Callable[[U], bytes]
    decode: Callable[[bytes], U]

    def results(
        self, tasks: Iterator[tuple[bytes, T]], work: Callable[[Iterator[T]], Generator[U, None, None]]
    ) -> Generator[U, None, None]:
        """Each task comes with its digest. Kept results serve for as long as the tasks are the same as then."""
        self.path.touch(0o600)
        with self.path.open("r+b") as file:
            for digest, task in tasks:
                if (kept := _next_in(file, digest)) is None:
                    tasks = chain([(digest, task)], tasks)
                    break
                yield self.decode(kept)
            if file.truncate():
                log.info("Tokenizing goes on where an earlier start has stopped.")
            digests: deque[bytes] = deque()

            def noted() -> Iterator[T]:
                for digest, task in tasks:
                    digests.append(digest)
                    yield task

            packer = zstandard.ZstdCompressor(level=1, write_checksum=True)
            with closing(work(noted())) as results:
                for result in results:
                    packed = packer.compress(self.encode(result))
                    file.write(_HEAD.pack(digests.popleft(), len(packed)) + packed)
                    file.flush()
                    yield result


def _next_in(file: IO[bytes], digest: bytes) -> bytes | None:
    """Where there is none, or a kill has torn it, the file's position stays."""
    start = file.tell()
    try:
        kept, size = _HEAD.unpack(file.read(_HEAD.size))
        if kept == digest and size <= os.fstat(file.fileno()).st_size:
            return zstandard.decompress(file.read(size))
    except (struct.error, zstandard.ZstdError):
        pass
    file.seek(start)
    return None
