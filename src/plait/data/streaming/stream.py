"""A stream as all ranks see it. Rank 0 alone reads and tokenizes, and sends the others each batch's tokens."""

import hashlib
import json
import logging
import pickle
import shlex
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import count
from operator import iadd
from typing import Any, NamedTuple

import numpy as np

from plait.config.data_formats import RowKind
from plait.data.dataset import Dataset, DatasetPart
from plait.data.images.loading import ImageLoader
from plait.data.store import DataStats
from plait.data.streaming.ahead import Packed, ReadAhead
from plait.data.streaming.items import Item, ItemStore
from plait.data.streaming.mix import Drawn, Mix
from plait.data.streaming.opening import Opened
from plait.data.streaming.shards import Unreadable
from plait.data.streaming.source import SourceStream
from plait.data.streaming.survey import Survey
from plait.data.streaming.windows import Position
from plait.distributed.sync import broadcast_bytes, run_on_rank0
from plait.errors import PlaitError, Refusal

log = logging.getLogger("plait")

_STEPS_KEPT = 8
"""The trainer reads a batch or two ahead of the step that it may save."""
_SKIPPED_ROWS_NAMED = 10


class Facts(NamedTuple):
    """What all ranks know of a stream."""

    surveys: list[Survey]
    shares: list[float]
    """Each source's expected share of the items."""
    fingerprint: str

    @classmethod
    def of(cls, opened: Opened) -> "Facts":
        config, contents = opened.mix.config, [own.content for own in opened.identities]
        rates = config.rates if config.is_weighted else [max(1, own.total_items or 0) for own in opened.surveys]
        fingerprint = hashlib.sha256(repr((contents, [own.weight for own in config.sources])).encode()).hexdigest()
        return cls(opened.surveys, [rate / sum(rates) for rate in rates], fingerprint)


@dataclass(frozen=True)
class Stream:
    """The rows of `data.train` under `data.streaming`. What it tells of them is judged by the first ones."""

    facts: Facts
    opened: Opened | None
    """Only rank 0 has this."""
    reads: RowKind
    loader: ImageLoader | None
    keys: Mapping[str, str] | None
    report: Callable[[list[DataStats]], None]
    """It gets the statistics of what each source has given, when the run ends."""

    def mean_tokens(self) -> float:
        return self._mean("tokens")

    def labels_per_epoch(self) -> tuple[int, int]:
        """Return the numbers of desirable and undesirable rows, as if an epoch had just those that were surveyed."""
        rows = sum(own.items for own in self.facts.surveys)
        return (desirable := round(rows * self._mean("desirable"))), rows - desirable

    def _mean(self, what: str) -> float:
        means = [own.stats.counts[what] / max(1, own.items) for own in self.facts.surveys]
        return float(np.average(means, weights=self.facts.shares))

    def take(self, count: int) -> Dataset:
        """Return the next items as stored rows. All ranks call it."""
        return self._as_rows(run_on_rank0("data", lambda: self.opened.mix.draw(count).items if self.opened else []))

    def collate(self, items: Sequence[Item]) -> dict[str, Any]:
        return next(self._as_rows(items).sequential_batches(len(items)))

    def _as_rows(self, items: Sequence[Item]) -> Dataset:
        summary = reduce(iadd, (DataStats(columns=own.stats.columns) for own in self.facts.surveys), DataStats())
        return Dataset([DatasetPart(ItemStore(items, summary), None)], self.reads, self.loader, self.keys)


class StreamFeed:
    """A stream's batches, as a `Feed`."""

    def __init__(self, stream: Stream, batch_size: int, done: int, run: str) -> None:
        """`run` is the run's folder, for messages."""
        self._stream, self._batch_size, self._run = stream, batch_size, run
        self._positions: dict[int, Position] = {}
        self._places: dict[int, list[tuple[int, str]]] = {}
        self._stats, self._skipped = [DataStats() for _ in stream.facts.surveys], 0
        self._reader: ReadAhead | None = None
        if stream.opened:
            self._described, self._config = stream.opened.describe(), stream.opened.mix.config
            self._reader, self._positions[done] = ReadAhead(stream.opened.mix, batch_size), stream.opened.mix.tell()

    def batches(self, done: int) -> Iterator[dict[str, Any]]:
        for step in count(done + 1):
            items = pickle.loads(broadcast_bytes("train: batch", partial(self._read, step)))
            self._places[step] = [(item.source, item.place) for item in items]
            self._places.pop(step - _STEPS_KEPT, None)
            yield self._stream.collate(items)

    def locations(self, step: int) -> list[str]:
        def numbered() -> list[str]:
            each = ([place for source, place in self._places[step] if source == own.number] for own in sources)
            return [line for own, places in zip(sources, each, strict=True) for line in own.shards.number_lines(places)]

        sources = self._config.sources if self._reader else []
        return run_on_rank0("train", numbered)

    def position(self, step: int) -> str | None:
        return json.dumps(self._described | {"mix": self._positions[step]}, default=str) if self._reader else None

    def random_batch(self, seed: int) -> dict[str, Any]:
        """It is the first batch of a stream with that seed."""

        def read() -> bytes:
            config = self._config._replace(sources=[replace(own, seed=seed) for own in self._config.sources])
            mix = Mix(config, [SourceStream(own) for own in config.sources])
            return Packed.of(self._explaining(partial(mix.draw, self._batch_size))).items

        return self._stream.collate(pickle.loads(broadcast_bytes("train: extra batch", read)))

    def fingerprint(self) -> str:
        return self._stream.facts.fingerprint

    def steps_per_epoch(self) -> int:
        raise PlaitError("A stream doesn't know how long an epoch is.")

    def close(self) -> None:
        if self._reader:
            self._reader.close()
            if self._skipped:
                log.warning("data.skip_bad_rows has skipped %s rows in this job.", f"{self._skipped:,}")
            for own, stats in zip(self._config.sources, self._stats, strict=True):
                own.name_long_rows(stats)
            self._stream.report(self._stats)

    def _read(self, step: int) -> bytes:
        assert self._reader
        packed: Packed = self._explaining(self._reader.next)
        self._positions[step] = packed.drawn.position
        self._positions.pop(step - _STEPS_KEPT, None)
        self._note(packed.drawn)
        return packed.items

    def _explaining(self, read: Callable[[], Any]) -> Any:
        """The run has begun, so this is a failure and no refusal, and the settings that it names can't change."""
        try:
            return read()
        except Unreadable as error:
            raise PlaitError(str(error)) from None
        except Refusal as error:
            raise PlaitError(
                f"{error}\nThe run has met this while streaming, and its other data settings can't change any more. To "
                f"go on without such rows: plait train {shlex.quote(self._run)} data.skip_bad_rows=true\n"
                "If you mend the file instead, go on with train.accept_changes=true."
            ) from None

    def _note(self, drawn: Drawn) -> None:
        for own, total, stats, skipped in zip(
            self._config.sources, self._stats, drawn.stats, drawn.skipped, strict=True
        ):
            if stats.counts["chats"] and not (total.counts["chats"] or self._has_begun_with_chats):
                log.warning(
                    "%s has chats, which the first rows didn't show. They are trained on, but the exported model "
                    "doesn't get their template and stop tokens. A run that begins with a chat does that.",
                    own.source.place,
                )
            stats.too_long = Counter() if total.too_long else stats.too_long
            total += stats
            for message in own.shards.number_lines(skipped[: max(0, _SKIPPED_ROWS_NAMED - self._skipped)]):
                log.warning("Skipped: %s", message)
            before, self._skipped = self._skipped, self._skipped + len(skipped)
            if len(str(self._skipped)) > len(str(before)):  # at each power of ten
                log.warning("data.skip_bad_rows has skipped %s rows so far.", f"{self._skipped:,}")

    @property
    def _has_begun_with_chats(self) -> bool:
        return any(own.stats.counts["chats"] for own in self._stream.facts.surveys)
