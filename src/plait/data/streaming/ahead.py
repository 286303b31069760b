"""Keeps reading off the steps' time. A thread wouldn't, since Python's part of the work would hold the GIL.

A process takes seconds to start and memory to keep. So rank 0 reads for itself while that costs little, and otherwise
starts a process, which takes over once it has caught up. If that is too slow, so does one with workers.
"""

import logging
import pickle
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, Future
from functools import partial
from math import ceil
from typing import Any, NamedTuple

from plait.data.streaming.mix import Drawn, Mix, MixConfig
from plait.data.streaming.source import RowGroup, RowTokenizer, Tokenize, Tokens
from plait.data.streaming.windows import Position
from plait.data.workers import Pool, worker_count

log = logging.getLogger("plait")

PATIENCE_SECONDS, TOLERATED_SHARE = 1.0, 0.01
"""Each time the steps have lost so many seconds, reading is sped up if they were more than this share of the time."""
_BATCHES_AHEAD, _BYTES_AHEAD = 64, 2**27


class Packed(NamedTuple):
    """A batch's items as they travel to the ranks, and the rest of what was drawn."""

    items: bytes
    drawn: Drawn

    @classmethod
    def of(cls, drawn: Drawn) -> "Packed":
        return cls(pickle.dumps(drawn.items), drawn._replace(items=[]))


class ReadAhead:
    """Gives a mix's batches, which are the same whichever process has read them."""

    def __init__(self, mix: Mix, batch_size: int) -> None:
        self._config, self._batch_size, self._position, self._count = mix.config, batch_size, mix.tell(), 0
        self._reader: Mix | _Process = mix
        self._successor: _Process | None = None
        self._may_start = True
        self._since, self._lost, self._worked = time.monotonic(), 0.0, 0.0
        """Since then the steps have `_lost` seconds to reading, in which the cores have `_worked` so many."""

    def next(self) -> Packed:
        began, worked = time.monotonic(), time.process_time()
        try:
            packed = self._read()
        except BrokenExecutor:
            log.warning("The process that reads data.train has died, perhaps for lack of memory. Rank 0 reads on.")
            self.close()
            self._reader, self._may_start = Mix.at(self._config, self._position), False
            packed = self._read()
        self._position, self._count = packed.drawn.position, self._count + 1
        self._lost, self._worked = self._lost + time.monotonic() - began, self._worked + time.process_time() - worked
        if self._lost >= PATIENCE_SECONDS and self._may_start and not self._successor:
            self._speed_up()
        return packed

    def close(self) -> None:
        for process in (self._reader, self._successor):
            if isinstance(process, _Process):
                process.close()
        self._successor = None

    def _read(self) -> Packed:
        if (successor := self._successor) and successor.has(self._count, self._position):
            self._successor = None
            self.close()
            self._reader = successor
            self._reset_clock()
        if isinstance(self._reader, _Process):
            return self._reader.take()
        return Packed.of(self._reader.draw(self._batch_size))

    def _speed_up(self) -> None:
        elapsed = time.monotonic() - self._since
        if self._lost >= TOLERATED_SHARE * elapsed:
            if isinstance(self._reader, _Process):
                workers = min(max(2, 2 * self._reader.workers), worker_count())
                self._may_start = workers > max(1, self._reader.workers)
            else:
                cores = max(self._worked, self._lost) / max(elapsed - self._lost, 1e-3)
                workers = min(ceil(2 * cores), worker_count())
            if self._may_start:
                self._successor = _Process(_Reader(self._config, self._batch_size, workers if workers > 1 else 0))
        self._reset_clock()

    def _reset_clock(self) -> None:
        self._since, self._lost, self._worked = time.monotonic(), 0.0, 0.0


class _Process:
    """A process that draws batches ahead."""

    def __init__(self, reader: "_Reader") -> None:
        self.workers, self._pool = reader.workers, Pool(reader, 1)
        self._has_started = self._pool.submit(None)
        self._waiting, self._first, self._ahead = deque[Future[Packed]](), 0, 2

    def has(self, index: int, position: Position) -> bool:
        """Tell whether the batch with this index, which begins at `position`, is ready. Earlier ones are dropped."""
        if not self._waiting:
            if self._has_started.done():  # only now is it told where to begin, which leaves it little to catch up
                self._first = index
                self._waiting.append(self._pool.submit(position))
                self._ask_for_more()
            return False
        while self._first < index and self._waiting[0].done():
            self.take()
        return self._first == index and self._waiting[0].done()

    def take(self) -> Packed:
        packed = self._waiting.popleft().result()
        self._first, self._ahead = self._first + 1, max(2, min(_BATCHES_AHEAD, _BYTES_AHEAD // len(packed.items)))
        self._ask_for_more()
        return packed

    def close(self) -> None:
        self._pool.close()

    def _ask_for_more(self) -> None:
        while len(self._waiting) < self._ahead:
            self._waiting.append(self._pool.submit(None))


class _Reader:
    """Runs in that process. It reads and shuffles, and with `workers` leaves tokenizing to so many more."""

    def __init__(self, config: MixConfig, batch_size: int, workers: int) -> None:
        self._config, self._batch_size, self.workers = config, batch_size, workers
        self._tokenizers: list[Tokenize] = []
        self._mix: Mix | None = None

    def __call__(self, start: Position | None) -> Packed | None:
        """Return the batch at `start`, or else the next one. A call before any `start` only gets ready."""
        if start:
            self._mix = Mix.at(self._config, start, self._tokenizers)
        if self._mix:
            return Packed.of(self._mix.draw(self._batch_size))
        if self.workers:
            sources, rates = self._config
            pool = Pool(partial(_tokenize, list(map(RowTokenizer, sources))), self.workers)
            shares = (rate / sum(rates) if self._config.is_weighted or sources[0].key else 1 for rate in rates)
            self._tokenizers = [
                partial(_in_pool, pool, at, ceil(2 * self.workers * own)) for at, own in enumerate(shares)
            ]
            pool.has_started.result()
        return None


def _in_pool(pool: Pool, source: int, ahead: int, groups: Iterator[RowGroup]) -> Iterator[tuple[RowGroup, Tokens]]:
    """Unlike `map_in_order`, it stays `ahead` groups ahead however slowly they are taken.

    An error in reading waits its turn, so the run ends at the same step as without workers.
    """
    waiting, error = deque[tuple[RowGroup, Future[Tokens]]](), None
    while True:
        try:
            while error is None and len(waiting) <= ahead:
                group = next(groups)
                waiting.append((group, pool.submit((source, group.rows, group.first))))
        except Exception as met:
            error = met
        if error and not waiting:
            raise error
        group, future = waiting.popleft()
        yield group, future.result()


def _tokenize(tokenizers: list[RowTokenizer], task: tuple[int, Any, int]) -> Tokens:
    source, rows, first = task
    return tokenizers[source](rows, first)
