"""One source's items without end: its windows are cut into groups, which are tokenized and fitted to the length."""

import logging
import re
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

from plait.data.dataset import shuffled
from plait.data.groups import Group, GroupWorker
from plait.data.images.columns import NeedsProcessor
from plait.data.length_fitter import LengthFitter, TokenizedItem
from plait.data.readers.embedded import with_embedded
from plait.data.readers.files import SourceRow
from plait.data.readers.source import Source
from plait.data.store import DataStats
from plait.data.streaming.items import Item, ItemWriter, digest_items
from plait.data.streaming.shards import Shards, Unreadable
from plait.data.streaming.survey import Survey
from plait.data.streaming.windows import OPEN_PIECES, Position, Window, Windows
from plait.errors import Refusal

log = logging.getLogger("plait")

GROUP_ROWS, GROUP_ROWS_WITH_IMAGES, GROUP_SIZE = 512, 64, 2**19
_SURVEY_ROWS, _SURVEY_TOKENS, _SURVEY_GROUPS = 512, 2**16, 8
_TRIED_TWICE, _LONG_ROWS_NAMED = 32, 3
_SECONDS_BETWEEN_LINES = 10
_POORLY_SHUFFLED = (
    "%s can be entered at few places, so its rows stay near their neighbours when they are shuffled. If they are "
    "sorted, save them as uncompressed JSONL, in many row groups of Parquet, or in many files."
)
_ADDRESS = re.compile(r" at 0x\w+>")


@dataclass(frozen=True)
class SourceConfig:
    """All that another process needs to give the same items of a source."""

    number: int
    source: Source
    shards: Shards
    worker: GroupWorker
    weight: float | None
    seed: int | None
    """It is `None` for rows in their order."""
    skips_bad_rows: bool

    @property
    def key(self) -> tuple[int, int] | None:
        return None if self.seed is None else (self.seed, self.number)

    def name_long_rows(self, stats: DataStats) -> None:
        """Keep the first few of those that are too long, with their lines."""
        first = dict(islice(stats.too_long.items(), _LONG_ROWS_NAMED))
        places = self.shards.number_lines(list(first), in_passing=True)
        stats.too_long = Counter(dict(zip(places, first.values(), strict=True)))


class RowGroup(NamedTuple):
    """Rows that are tokenized together."""

    window: Position
    number: int
    first: int
    rows: list[SourceRow]
    ends_pass: bool
    skipped: list[str]
    total_rows: float | None


class Tokens(NamedTuple):
    items: list[TokenizedItem]
    stats: DataStats
    skipped: list[str]


class RowTokenizer:
    """Transforms and tokenizes a group's rows. It keeps no state, so any process can take any group."""

    def __init__(self, config: SourceConfig) -> None:
        self._worker, self._is_shuffled, self._skips = config.worker, bool(config.key), config.skips_bad_rows
        self.is_surveying = False
        """While it is, the run can still begin again with the model's processor."""

    def __call__(self, rows: list[SourceRow], first: int) -> Tokens:
        """`first` is the first row's index in its pass, which seeds a transform's random numbers."""
        # A group with a bad row is tried again in halves, and a transform may change what a row holds.
        given = list(map(_copied, rows)) if self._skips and self._worker.transform else rows
        found = with_embedded(None, given, may_search=False)
        given = [replace(row, keeps_pictures=True) if row.embedded else row for row in found]
        result = self._worker.tokenized(self._worker.transformed(Group(first, given, b"")))
        if isinstance(result.error, NeedsProcessor) and self.is_surveying:
            raise result.error
        if result.error is None:
            items, stats = result.tokens
            # Shuffled, a stretch of text has lost its neighbours, and no EOS would stand at the seam with another.
            apart = {row.place for row in rows if self._is_shuffled and (row.has_more or row.left_context)}
            items = [item._replace(is_joined=False) if item.place in apart else item for item in items]
            return Tokens(items, stats, [])
        if not self._skips:
            raise _explained(result.error)
        if len(rows) == 1:
            return Tokens([], DataStats(), [str(_explained(result.error))])
        half = len(rows) // 2
        (items, stats, skipped), others = self(rows[:half], first), self(rows[half:], first + half)
        stats += others.stats
        return Tokens(items + others.items, stats, skipped + others.skipped)

    def check_repeatable(self, rows: list[SourceRow]) -> None:
        """Refuse a transform whose results depend on the rows before, as far as these show that."""
        if not self._worker.transform:
            return
        results = [self._worker.transformed(Group(0, list(map(_copied, rows)), b"")) for _ in range(2)]
        first, second = (_ADDRESS.sub("", repr([row.fields for row in own.rows])) for own in results)
        if first != second and not any(own.error for own in results):
            raise Refusal(
                "data.transform gives other results when it gets the same rows again, so a stream couldn't be resumed "
                "exactly, nor read for a second epoch. Let the result depend on the row alone, and on `random` without "
                "a seed of your own, or set data.streaming=false."
            )


def _copied(row: SourceRow) -> SourceRow:
    return replace(row, fields=deepcopy(row.fields))


def _explained(refusal: Refusal) -> Refusal:
    if not isinstance(refusal, NeedsProcessor):
        return refusal
    place, column = refusal.args
    return Refusal(
        f"{place}: the row has an image, but the run has begun on text alone, since its first rows had none. "
        f"A new run takes images from its start with data.columns.images={column}."
    )


Tokenize = Callable[[Iterator[RowGroup]], Iterator[tuple[RowGroup, Tokens]]]


class _Group(NamedTuple):
    start: Position
    items: list[Item | None]
    """`None` marks the end of a pass."""
    stats: DataStats
    skipped: list[str]


class SourceStream:
    """Its position names a window, a group in that, and how many of the group's items have been used."""

    def __init__(self, config: SourceConfig, start: Position | None = None, tokenize: Tokenize | None = None) -> None:
        self._config, self._tokenizer, self._writer = config, RowTokenizer(config), ItemWriter(config.number)
        self._fitter = LengthFitter(config.worker.config.lengths, self._writer)
        self._groups = (tokenize or self._tokenize_here)(self._row_groups(start))
        self._ready, self._used = deque[_Group](), 0
        self.stats = DataStats()
        self.skipped: list[str] = []
        """These two are of the groups that have been begun since they were last reset."""
        self.has_same_tokens = True
        """Whether the group at `start` has come out as it did before."""
        if start:
            self._fitter.restore(start["rest"])
            self._ready.append(self._next_group()[1])
            self._used, self.has_same_tokens = start["used"], self._ready[0].start["digest"] == start["digest"]

    def survey(self) -> Survey:
        """Tokenize the first rows, which then wait for the first steps."""
        stats, items, rows, total_rows, next_line = DataStats(), list[Item](), 0, None, time.monotonic()
        self._tokenizer.is_surveying = True
        while True:
            read, group = self._next_group()
            if read.rows[1:] and len(group.skipped) - len(read.skipped) >= len(read.rows) and not items:
                raise Refusal(group.skipped[-1])  # a setting is wrong, and no row
            self._ready.append(group)
            stats += group.stats
            items += filter(None, group.items)
            rows, total_rows = rows + len(read.rows), total_rows or read.total_rows
            if read.ends_pass or (items and self._has_seen_enough(stats, rows)):
                break
            if time.monotonic() > next_line + _SECONDS_BETWEEN_LINES:
                next_line = time.monotonic()
                log.warning("%s: its first %s rows leave none to train on.", self._config.source.place, f"{rows:,}")
        self._tokenizer.is_surveying = False
        self._note(self._ready[0])
        self._config.name_long_rows(stats)
        total = len(items) if read.ends_pass else total_rows and total_rows * len(items) / rows
        return Survey.of(items, stats, total, read.ends_pass)

    def _has_seen_enough(self, stats: DataStats, rows: int) -> bool:
        counts = stats.counts
        is_enough = counts["rows"] >= _SURVEY_ROWS or counts["tokens"] >= _SURVEY_TOKENS or counts["images"]
        is_usable = counts["targets"] or self._config.worker.config.columns.reads == "prompts"
        return bool(is_enough and is_usable) or rows >= _SURVEY_GROUPS * GROUP_ROWS

    def next(self) -> Item | None:
        """Return the next item, or `None` at the end of a pass."""
        while not self._ready or self._used >= len(self._ready[0].items):
            if self._ready:
                self._ready.popleft()
            if not self._ready:
                self._ready.append(self._next_group()[1])
            self._used = 0
            self._note(self._ready[0])
        self._used += 1
        return self._ready[0].items[self._used - 1]

    def tell(self) -> Position:
        return self._ready[0].start | {"used": self._used}

    def _note(self, group: _Group) -> None:
        self.stats += group.stats
        self.skipped += group.skipped

    def _next_group(self) -> tuple[RowGroup, _Group]:
        try:
            with self._config.source.tag_errors():
                rows, tokens = next(self._groups)
                return rows, self._fit(rows, tokens)
        except (Unreadable, NeedsProcessor):
            raise
        except Refusal as refusal:
            refusal.args = (*self._config.shards.number_lines([str(refusal)]), *refusal.args[1:])
            raise

    def _fit(self, rows: RowGroup, tokens: Tokens) -> _Group:
        rest, skipped = self._fitter.tell(), rows.skipped + tokens.skipped
        self._writer.items, self._writer.summary = items, stats = list[Item](), tokens.stats
        for item in tokens.items:
            try:
                self._fitter.add(item)
            except Refusal as refusal:
                if not self._config.skips_bad_rows:
                    raise
                skipped.append(str(refusal))
        if rows.ends_pass:
            self._fitter.finish()
            self._fitter = LengthFitter(self._config.worker.config.lengths, self._writer)
        if key := self._config.key:  # which parts the blocks of a long document
            order = shuffled(len(items), *key, rows.window["pass"], rows.first, rows.number)
            items = [items[index] for index in order.tolist()]
        start = {"window": rows.window, "group": rows.number, "rest": rest, "digest": digest_items(items)}
        return _Group(start, [*items, *[None] * rows.ends_pass], stats, skipped)

    def _row_groups(self, start: Position | None) -> Iterator[RowGroup]:
        config, passed = self._config, start["group"] if start else 0
        for window in Windows(config.shards, config.key, config.skips_bad_rows, start and start["window"]):
            groups = deque(_cut(window, GROUP_ROWS_WITH_IMAGES if config.worker.processor else GROUP_ROWS))
            window.rows.clear()  # so that rows go as they are used
            if self._tokenizer.is_surveying and not window.start["rows"]:
                self._tokenizer.check_repeatable(groups[0].rows[:_TRIED_TWICE])
                if config.key and not window.ends_pass and window.start["pieces"] < OPEN_PIECES:
                    log.warning(_POORLY_SHUFFLED, config.source.place)
            while groups:
                if (group := groups.popleft()).number >= passed or not groups:
                    yield group
            passed = 0

    def _tokenize_here(self, groups: Iterator[RowGroup]) -> Iterator[tuple[RowGroup, Tokens]]:
        return ((group, self._tokenizer(group.rows, group.first)) for group in groups)


def _cut(window: Window, most: int) -> Iterator[RowGroup]:
    """Even an empty window has a group, which may end the pass."""
    groups, room = [list[SourceRow]()], GROUP_SIZE
    for row, size in window.rows:
        if room <= 0 or len(groups[-1]) == most:
            groups, room = [*groups, []], GROUP_SIZE
        groups[-1].append(row)
        room -= size
    first = window.start["rows"]
    for number, rows in enumerate(groups):
        ends_pass, skipped = window.ends_pass and number == len(groups) - 1, [] if number else window.skipped
        yield RowGroup(window.start, number, first, rows, ends_pass, skipped, window.total_rows)
        first += len(rows)
