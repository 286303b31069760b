"""Maps a function over a stream of tasks: on all cores once that pays off, and resumably after a stop or a kill."""

import logging
import os
import signal
import struct
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import IO, Any, Generic, NamedTuple, TypeVar

from plait.distributed.environment import host_memory

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

T = TypeVar("T")
U = TypeVar("U")

SECONDS_ALONE = 20.0
"""How long to work in this process before starting workers, which takes some seconds. Meanwhile the tokenizer's own
threads use all cores for its part.
"""

_BYTES_PER_WORKER = 2**30

_function: Any = None

log = logging.getLogger("plait")

_COMPRESSION: dict[int, int] = {
    zstd.CompressionParameter.compression_level: 1,
    zstd.CompressionParameter.checksum_flag: 1,
}
_HEADER = struct.Struct("<32sQ")
"""Each entry of a result log starts with its task's digest and the size of its result."""


def parallel_map(make: Callable[[], Callable[[T], U]], tasks: Iterable[T]) -> Generator[U, None, None]:
    """Yield the results in the order of `tasks`. `make` builds the function, once in each process."""
    tasks, function, until = iter(tasks), make(), time.monotonic() + SECONDS_ALONE
    for task in tasks:
        yield function(task)
        if time.monotonic() > until and (count := _worker_count()) > 1:
            yield from _map_in_pool(make, tasks, count)


def _worker_count() -> int:
    import loky

    return int(min(loky.cpu_count(), host_memory().available // _BYTES_PER_WORKER))


def _map_in_pool(make: Callable[[], Callable[[T], U]], tasks: Iterator[T], count: int) -> Iterator[U]:
    import loky

    pool = loky.ProcessPoolExecutor(
        count, initializer=_init_worker, initargs=(make, os.getpid()), env={"TOKENIZERS_PARALLELISM": "0"}
    )
    waiting: deque[Future[U]] = deque()
    try:
        for task in tasks:
            waiting.append(pool.submit(_run_task, task))
            if len(waiting) > 2 * count:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)
    finally:
        pool.shutdown(kill_workers=True)


def _init_worker(make: Callable[[], Any], parent: int) -> None:
    global _function
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):  # they reach the parent too, which ends its workers
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, args=(parent,), daemon=True).start()
    _function = make()


def _exit_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def _run_task(task: Any) -> Any:
    return _function(task)


class ResultLog(NamedTuple, Generic[U]):
    """A file of the results so far, which outlives a stop or a kill."""

    path: Path
    encode: Callable[[U], bytes | None]
    """It returns `None` for a result that mustn't be kept. A later start goes on from the first such one."""
    decode: Callable[[bytes], U]

    def results(
        self, tasks: Iterator[tuple[bytes, T]], work: Callable[[Iterator[T]], Generator[U, None, None]]
    ) -> Generator[U, None, None]:
        """Replay logged results for as long as the tasks' digests match, and give the remaining tasks to `work`."""
        self.path.touch(0o600)
        with self.path.open("r+b") as file:
            for digest, task in tasks:
                if (kept := _read_result(file, digest)) is None:
                    tasks = chain([(digest, task)], tasks)
                    break
                yield self.decode(kept)
            if file.truncate():
                log.info("Tokenizing goes on where an earlier start has stopped.")
            digests: deque[bytes] = deque()

            def recorded() -> Iterator[T]:
                for digest, task in tasks:
                    digests.append(digest)
                    yield task

            with closing(work(recorded())) as results:
                for result in results:
                    digest = digests.popleft()
                    if (encoded := self.encode(result)) is not None:
                        compressed = zstd.compress(encoded, options=_COMPRESSION)
                        file.write(_HEADER.pack(digest, len(compressed)) + compressed)
                        file.flush()
                    yield result


def _read_result(file: IO[bytes], digest: bytes) -> bytes | None:
    """Return the next result. If it is missing, torn or of another task, leave the file's position as it was."""
    start = file.tell()
    try:
        kept, size = _HEADER.unpack(file.read(_HEADER.size))
        if kept == digest and size <= os.fstat(file.fileno()).st_size:
            return zstd.decompress(file.read(size))
    except (struct.error, zstd.ZstdError):
        pass
    file.seek(start)
    return None
