"""Streams a source's rows into a token store: read, transform, tokenize, fit to the length limit, and write."""

import hashlib
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from plait.data.group_tokenizer import GroupTokenizer, PrepareConfig, TokenizedGroup
from plait.data.images.processor import Processor
from plait.data.length_fitter import LengthFitter
from plait.data.readers.files import SourceRow
from plait.data.readers.source import Source
from plait.data.store import TokenStoreWriter
from plait.data.workers import ResultLog, parallel_map
from plait.errors import Refusal

log = logging.getLogger("plait")

Transform = Callable[[SourceRow], dict[str, Any] | None]

_GROUP_ROWS, _GROUP_CHARACTERS = 512, 2**20
_GROUP_ROWS_WITH_IMAGES = 64
"""Checking a picture takes far longer than tokenizing a text."""
_SECONDS_BETWEEN_LINES = 10


class SourceChanged(Refusal):
    """A file has changed while it was read."""


def prepare(
    source: Source,
    config: PrepareConfig,
    tokenizer: Any,
    transform: Transform | None,
    writer: TokenStoreWriter,
    unfinished: Path | None = None,
    processor: Processor | None = None,
) -> None:
    """Tokenize `source` into `writer`.

    The file `unfinished` keeps the results for a later start. Rows that are found there are still read and transformed,
    since a transform may keep state.
    """
    summary, fitter = writer.summary, LengthFitter(config.lengths, writer)
    rows = _with_progress(source, source.rows(config.columns.is_usable, config.columns.are_numbered))
    rows = _apply_transform(rows, transform, summary.counts) if transform else rows
    work = partial(parallel_map, partial(GroupTokenizer, config, tokenizer, processor))
    groups = _group_rows(rows, _GROUP_ROWS_WITH_IMAGES if processor else _GROUP_ROWS)
    if unfinished:
        results = ResultLog(unfinished, TokenizedGroup.to_bytes, TokenizedGroup.from_bytes).results(groups, work)
    else:
        results = work(group for _, group in groups)
    with closing(results):  # which ends the workers
        for items, stats in results:
            summary += stats
            for item in items:
                if item.images and not all(image.is_current for own in item.images for image in own):
                    raise SourceChanged  # as since an earlier start
                fitter.add(item)
    fitter.finish()
    config.columns.check_named(source.place, list(summary.columns))


def _with_progress(source: Source, rows: Iterator[SourceRow]) -> Iterator[SourceRow]:
    next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
    for row in rows:
        if time.monotonic() > next_line:
            next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
            log.info("Tokenizing %s: %.0f%%", source.name, 100 * row.progress)
        yield row


def _apply_transform(rows: Iterator[SourceRow], transform: Transform, counts: Counter[str]) -> Iterator[SourceRow]:
    for row in rows:
        if (fields := transform(row)) is None:
            counts["dropped"] += 1
        else:
            yield replace(row, fields=fields)


def _group_rows(rows: Iterator[SourceRow], most: int) -> Iterator[tuple[bytes, list[SourceRow]]]:
    """Yield groups of rows, each with a digest of all rows so far."""
    group, size, digest = [], 0, hashlib.sha256()
    for row in rows:
        group.append(row)
        size += len(text := f"{row.place}{row.has_more}{row.fields!r}")
        digest.update(text.encode(errors="backslashreplace"))
        if len(group) == most or size > _GROUP_CHARACTERS:
            yield digest.digest(), group
            group, size = [], 0
    if group:
        yield digest.digest(), group
