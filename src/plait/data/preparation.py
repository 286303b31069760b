"""From a source's rows to a store of tokens, as a stream: read, transform, tokenize, fit to the length, write."""

import hashlib
import json
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from plait.data.batch import NO_TARGET
from plait.data.columns import PREFERENCE_IDS, Columns, RowFields
from plait.data.files.row import SourceRow
from plait.data.files.source import Source
from plait.data.lengths import Fitter, Item, LengthLimits
from plait.data.prompts import decode_completion
from plait.data.records import Chat, Document, Ids, PromptCompletion, Record, records_of
from plait.data.store import DataStats, TokenStoreWriter
from plait.data.tokens import RecordTokenizer, Tokens
from plait.data.unfinished import Unfinished
from plait.data.unread import lost_columns, undecided
from plait.data.workers import in_order

log = logging.getLogger("plait")

Transform = Callable[[SourceRow], dict[str, Any] | None]

_ROWS_AT_ONCE, _CHARACTERS_AT_ONCE = 512, 2**20
_SECONDS_BETWEEN_LINES = 10


@dataclass(frozen=True)
class PrepareConfig:
    """All that settles a source's tokens, besides the tokenizer and a transform."""

    columns: Columns
    adds_eos: bool
    vocabulary: int
    lengths: LengthLimits
    date: str | None
    """The day that the chat template writes, if it writes one."""


class _Tokenized(NamedTuple):
    """A group of rows."""

    items: list[Item]
    found: DataStats

    def as_bytes(self) -> bytes:
        items = [item._replace(rows=[row.shape[1] for row in item.rows]) for item in self.items]
        head = json.dumps([items, vars(self.found)], default=str).encode()
        return b"".join([head, b"\n", *(row.tobytes() for item in self.items for row in item.rows)])

    @classmethod
    def of(cls, stored: bytes) -> "_Tokenized":
        head, _, tokens = stored.partition(b"\n")
        items, found = json.loads(head)
        ends = np.cumsum([2 * length for _, lengths, *_ in items for length in lengths], dtype=int)
        rows = (row.reshape(2, -1) for row in np.split(np.frombuffer(tokens, "<i4"), ends))
        return cls([Item(place, [next(rows) for _ in own], *rest) for place, own, *rest in items], DataStats.of(found))


def prepare(
    source: Source,
    rules: PrepareConfig,
    tokenizer: Any,
    transform: Transform | None,
    writer: TokenStoreWriter,
    unfinished: Path | None = None,
) -> None:
    """Rows whose tokens are in `unfinished` are still read and transformed, since a transform may keep state."""
    summary, fitter = writer.summary, Fitter(rules.lengths, writer)
    rows = _with_progress(source, source.rows(rules.columns.fit, rules.columns.are_numbered))
    rows = _transformed(rows, transform, summary.counts) if transform else rows
    work = partial(in_order, partial(_Tokenizing, rules, tokenizer))
    if unfinished:
        results = Unfinished(unfinished, _Tokenized.as_bytes, _Tokenized.of).results(_groups(rows), work)
    else:
        results = work(group for _, group in _groups(rows))
    with closing(results):  # which ends the workers
        for items, found in results:
            summary += found
            for item in items:
                fitter.add(item)
    fitter.finish()
    rules.columns.check_named(source.place, list(summary.columns))


def _with_progress(source: Source, rows: Iterator[SourceRow]) -> Iterator[SourceRow]:
    next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
    for row in rows:
        if time.monotonic() > next_line:
            next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
            log.info("Tokenizing %s: %.0f%%", source.name, 100 * row.share)
        yield row


def _transformed(rows: Iterator[SourceRow], transform: Transform, counts: Counter[str]) -> Iterator[SourceRow]:
    for row in rows:
        if (fields := transform(row)) is None:
            counts["dropped"] += 1
        else:
            yield replace(row, fields=fields)


def _groups(rows: Iterator[SourceRow]) -> Iterator[tuple[bytes, list[SourceRow]]]:
    """Each with its digest."""
    group, size, digest = [], 0, hashlib.sha256()
    for row in rows:
        group.append(row)
        size += len(text := f"{row.place}{row.goes_on}{row.fields!r}")
        digest.update(text.encode(errors="backslashreplace"))
        if len(group) == _ROWS_AT_ONCE or size > _CHARACTERS_AT_ONCE:
            yield digest.digest(), group
            group, size = [], 0
    if group:
        yield digest.digest(), group


class _Tokenizing:
    """The part of the work that other processes can do."""

    def __init__(self, rules: PrepareConfig, tokenizer: Any) -> None:
        self._columns, self._encoder = (
            rules.columns,
            RecordTokenizer(tokenizer, rules.vocabulary, rules.adds_eos, rules.date),
        )

    def __call__(self, rows: list[SourceRow]) -> _Tokenized:
        reads, found, kept = self._columns.reads, DataStats(), []
        lost: dict[str, RowFields] = {}
        self._encoder.remarks = remarks = found.counts
        for row in rows:
            if _is_blank(row.fields) and not (reads == "prompts" and self._columns.fit(list(row.fields))):
                continue
            fields = self._columns.of(row)
            records = records_of(fields, reads)
            lost |= {name: fields for name in lost_columns(fields) if name not in lost}
            if isinstance(records[0], Document) and not (records[0].text.strip() or row.lead_in or row.goes_on):
                continue
            for record in records:
                if isinstance(record, Ids):
                    self._check_ids(fields, record)
            kept.append((fields, records))
            is_chat = isinstance(records[0], Chat)
            found.columns.update(map(str, row.fields))
            found.unread.update(fields.unread)
            found.shapes[" and ".join(fields.names[role] for role in fields.shape) + " as chats" * is_chat] += 1
            remarks.update(
                chats=is_chat,
                plain=isinstance(records[0], PromptCompletion),
                chosen=reads == "examples" and ("rejected" in fields or fields.shape == PREFERENCE_IDS),
            )
        if lost:
            raise undecided(next(iter(lost.values())), list(lost))
        tokens = self._encoder([(fields.row.place, record) for fields, records in kept for record in records])
        items = [self._item(fields, records[0], [next(tokens) for _ in records]) for fields, records in kept]
        return _Tokenized(items, found)

    def _check_ids(self, fields: RowFields, record: Ids) -> None:
        size = self._encoder.vocabulary
        for roles, ids in (
            (("input_ids", "prompt_ids", *PREFERENCE_IDS), record.input_ids),
            (("labels",), set(record.labels) - {NO_TARGET}),
        ):
            if ids and not 0 <= min(ids) <= max(ids) < size:
                wrong = min(ids) if min(ids) < 0 else max(ids)
                raise fields.wrong(
                    next(role for role in roles if fields.has_read(role) and wrong in fields.ids(role)),
                    f"has {wrong}, but the model's token ids run from 0 to {size - 1}. Use the model's own tokenizer"
                    + f", or set model.config.vocab_size={wrong + 1}" * (wrong > 0),
                )

    def _item(self, fields: RowFields, record: Record, tokens: list[Tokens]) -> Item:
        row, note = fields.row, None
        if tokens[1:] and isinstance(record, PromptCompletion) and not record.prompt:
            self._mask_shared_start(tokens[0].row, tokens[1].row)
        if self._columns.reads == "prompts":
            text = tokens[0].text
            if isinstance(record, Ids):
                text = fields.text("prompt") or decode_completion(self._encoder.tokenizer, "", [], record.input_ids)
            columns = {name: value for name, value in row.fields.items() if name not in self._columns.joined}
            note = {"text": text, "columns": columns, "messages": getattr(record, "messages", None)}
        return Item(row.place, [own.row for own in tokens], isinstance(record, Document), note)

    def _mask_shared_start(self, chosen: np.ndarray, rejected: np.ndarray) -> None:
        """It is their prompt, but for a space at its end. Each side keeps a target."""
        most = max(0, min(chosen.shape[1], rejected.shape[1]) - 1)
        shared = int(np.argmax([*(chosen[0, :most] != rejected[0, :most]), True]))
        shared -= bool(shared) and not self._encoder.tokenizer.decode(chosen[0, shared - 1 : shared]).strip(" ")
        chosen[1, :shared] = rejected[1, :shared] = NO_TARGET


def _is_blank(fields: Mapping[str, Any]) -> bool:
    return all(value is None or (isinstance(value, str) and not value.strip()) for value in fields.values())
