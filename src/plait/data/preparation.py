"""From a source's rows to a store of tokens, as a stream: read, transform, tokenize, fit to the length, write."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from plait.data.columns import PREFERENCE, PREFERENCE_IDS, Columns, Fields
from plait.data.files.row import Row
from plait.data.files.source import Source
from plait.data.prompts import completion_text
from plait.data.records import Chat, Document, Ids, Pair, Record, records_of
from plait.data.store import StoreWriter, Summary
from plait.data.tokens import Encoder, Tokens
from plait.data.workers import in_order
from plait.errors import Refusal

log = logging.getLogger("plait")

Overlong = Literal["cut", "drop", "error"]
Transform = Callable[[Row], dict[str, Any] | None]

_ROWS_AT_ONCE, _CHARACTERS_AT_ONCE = 512, 2**20
_SECONDS_BETWEEN_LINES = 10
_PLACES_KEPT = 3


@dataclass(frozen=True)
class Rules:
    """All that settles a source's tokens, besides the tokenizer and a transform."""

    columns: Columns
    adds_eos: bool
    vocabulary: int
    max_length: int
    overlong: Overlong


class _Item(NamedTuple):
    """One of the source's rows."""

    place: str
    rows: list[np.ndarray]
    is_document: bool
    note: dict[str, Any] | None


def prepare(source: Source, rules: Rules, tokenizer: Any, transform: Transform | None, writer: StoreWriter) -> None:
    summary, fitter = writer.summary, _Fitter(rules, writer)
    rows = _with_progress(source, source.rows(rules.columns.fit, rules.columns.are_numbered))
    rows = _transformed(rows, transform, summary.counts) if transform else rows
    for items, found in in_order(partial(_Tokenizing, rules, tokenizer), _groups(rows)):
        summary += found
        for item in items:
            fitter.add(item)
    fitter.finish()
    rules.columns.check_named(f"{source.key}={source.path}", list(summary.columns))


def _with_progress(source: Source, rows: Iterator[Row]) -> Iterator[Row]:
    next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
    for row in rows:
        if time.monotonic() > next_line:
            next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
            log.info("Tokenizing %s: %.0f%%", source.path, 100 * row.share)
        yield row


def _transformed(rows: Iterator[Row], transform: Transform, counts: Counter[str]) -> Iterator[Row]:
    for row in rows:
        if (fields := transform(row)) is None:
            counts["dropped"] += 1
        else:
            yield replace(row, fields=fields)


def _groups(rows: Iterator[Row]) -> Iterator[list[Row]]:
    group, size = [], 0
    for row in rows:
        group.append(row)
        size += sum(len(value) if isinstance(value, str) else len(str(value)) for value in row.fields.values())
        if len(group) == _ROWS_AT_ONCE or size > _CHARACTERS_AT_ONCE:
            yield group
            group, size = [], 0
    if group:
        yield group


class _Tokenizing:
    """The part of the work that other processes can do."""

    def __init__(self, rules: Rules, tokenizer: Any) -> None:
        self._columns, self._encoder = rules.columns, Encoder(tokenizer, rules.vocabulary, rules.adds_eos)

    def __call__(self, rows: list[Row]) -> tuple[list[_Item], Summary]:
        reads, found, kept = self._columns.reads, Summary(), []
        self._encoder.remarks = remarks = found.counts
        for row in rows:
            if _is_blank(row.fields) and not (reads == "prompts" and self._columns.fit(list(row.fields))):
                continue
            fields = self._columns.of(row)
            records = records_of(fields, reads)
            if isinstance(records[0], Document) and not (records[0].text.strip() or row.lead_in or row.goes_on):
                continue
            kept.append((fields, records))
            is_chat = isinstance(records[0], Chat)
            found.columns.update(map(str, row.fields))
            found.unread.update(fields.unread)
            found.shapes[" and ".join(fields.names[role] for role in fields.shape) + " as chats" * is_chat] += 1
            remarks.update(
                chats=is_chat,
                plain=isinstance(records[0], Pair),
                chosen=reads == "examples" and fields.shape in (PREFERENCE, PREFERENCE_IDS),
            )
        tokens = self._encoder([(fields.row.place, record) for fields, records in kept for record in records])
        items = [self._item(fields, records[0], [next(tokens) for _ in records]) for fields, records in kept]
        return items, found

    def _item(self, fields: Fields, record: Record, tokens: list[Tokens]) -> _Item:
        row, note = fields.row, None
        if self._columns.reads == "prompts":
            text = tokens[0].text
            if isinstance(record, Ids):
                text = fields.text("prompt") or completion_text(self._encoder.tokenizer, "", [], record.input_ids)
            note = {"text": text, "columns": row.fields, "messages": getattr(record, "messages", None)}
        return _Item(row.place, [own.row for own in tokens], isinstance(record, Document), note)


def _is_blank(fields: Mapping[str, Any]) -> bool:
    return all(value is None or (isinstance(value, str) and not value.strip()) for value in fields.values())


class _Fitter:
    """Documents are joined and cut into blocks, of which the last is shorter. Other rows follow `data.overlong`."""

    def __init__(self, rules: Rules, writer: StoreWriter) -> None:
        self._rules, self._writer = rules, writer
        self._rest = np.zeros((2, 0), "<i4")

    def add(self, item: _Item) -> None:
        limit, counts = self._rules.max_length, self._writer.summary.counts
        if item.is_document:
            *blocks, self._rest = np.split(
                stream := np.concatenate([self._rest, *item.rows], 1), range(limit, stream.shape[1] + 1, limit), 1
            )
            for block in blocks:
                self._writer.add([block], limit)
            return
        lengths = [row.shape[1] for row in item.rows]
        if len(lengths) > 1 and not all(lengths):
            raise Refusal(f"{item.place}: a completion and its prompt are both empty. Fill or remove the row.")
        if max(lengths) + (item.note is not None) > limit:
            counts["overlong"] += 1
            if counts["overlong"] <= _PLACES_KEPT:
                self._writer.summary.too_long[item.place] = max(lengths)
            if self._rules.overlong == "drop":
                return
            self._check_cut(item, max(lengths))
        counts["equal"] += len(lengths) > 1 and np.array_equal(item.rows[0][:, :limit], item.rows[1][:, :limit])
        self._writer.add(item.rows, limit)
        if item.note is not None:
            self._writer.add_note(item.place, **item.note)

    def finish(self) -> None:
        if self._rest.shape[1] > 1:
            self._writer.add([self._rest], self._rules.max_length)

    def _check_cut(self, item: _Item, length: int) -> None:
        limit = self._rules.max_length
        if item.note is not None:  # a prompt that is cut would ask something else
            raise Refusal(
                f"{item.place}: the prompt has {length} tokens, which leaves no room for new ones within "
                f"data.max_length={limit}. Shorten it, raise data.max_length, or set data.overlong=drop."
            )
        if self._rules.overlong == "error":
            raise Refusal(
                f"{item.place}: the row has {length} tokens, and data.max_length is {limit}. "
                f"Set data.overlong=cut, data.overlong=drop, or data.max_length={length}."
            )
