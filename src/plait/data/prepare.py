"""Streams a source's rows into a token store: read, transform, tokenize, fit to the length limit, and write.

One process reads and writes, in the source's order. Groups of rows are transformed and tokenized wherever there is
room. That gives the tokens of one process for as long as no group changes the transform's state. From the first that
does, the reading process runs the transform itself.
"""

import hashlib
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, dropwhile
from pathlib import Path
from tempfile import TemporaryDirectory

from plait.data.groups import Group, GroupResult, GroupWorker, group_rows
from plait.data.length_fitter import LengthFitter
from plait.data.readers.files import SourceRow
from plait.data.readers.source import Source
from plait.data.result_log import ResultLog
from plait.data.store import RowWriter, TokenStore, TokenStoreWriter
from plait.data.workers import Machine, Workers, map_in_order
from plait.errors import Refusal

log = logging.getLogger("plait")

_GROUP_ROWS = 512
_GROUP_ROWS_IF_SLOW = 64
"""Checking a picture takes far longer than tokenizing a text, and so may a transform."""
_SECONDS_BETWEEN_LINES = 10
_IN_ORDER = (
    ". data.transform may keep state between rows, so it runs in one process. If no row has an effect on another, "
    "write `FUNCTION.keeps_state = False` below the function."
)


def workers_for(worker: GroupWorker) -> Workers:
    return Workers(worker, is_threaded=not (worker.transform or worker.processor))


def prepare(
    source: Source, worker: GroupWorker, writer: RowWriter, unfinished: Path, others: Sequence[Machine] = ()
) -> None:
    """Tokenize `source` into `writer`, with the help of `others`. `unfinished` keeps the results for a later start."""
    fitter = LengthFitter(worker.config.lengths, writer)
    unfinished.touch(0o600)
    with unfinished.open("r+b") as file, workers_for(worker) as workers:
        here = Machine(workers.submit, workers.capacity)
        for result in _Preparation(source, worker, ResultLog(file), [here, *others]).results():
            _write(result, fitter, writer)
    _finish(source, worker, fitter, writer)


def prepare_beginning(source: Source, worker: GroupWorker, writer: RowWriter, is_enough: Callable[[int], bool]) -> bool:
    """Tokenize row by row, until `is_enough` with the number of rows read. Return whether the source ended before."""
    fitter = LengthFitter(worker.config.lengths, writer)
    for count, group in enumerate(group_rows(_rows_of(source, worker, downloads=False), 1), 1):
        _write(worker.tokenized(worker.transformed(group)), fitter, writer)
        if is_enough(count):
            return False
    _finish(source, worker, fitter, writer)
    return True


def tokenize_beginning(source: Source, worker: GroupWorker, count: int) -> tuple[TokenStore, bool]:
    """Return a store of at least the first `count` rows, outside the cache, and whether the source has no more."""
    with source.tag_errors(), TemporaryDirectory(prefix="plait-") as folder:  # its files stay mapped
        with TokenStoreWriter(Path(folder)) as writer:
            has_ended = prepare_beginning(source, worker, writer, lambda _: writer.summary.counts["rows"] >= count)
        return TokenStore(Path(folder)), has_ended


def transform_again(source: Source, worker: GroupWorker) -> None:
    """Give the transform the state that it has after a source whose tokens are in the cache."""
    for group in group_rows(_rows_of(source, worker), _GROUP_ROWS):
        if error := worker.transformed(group).error:
            raise error


def _rows_of(source: Source, worker: GroupWorker, downloads: bool = True) -> Iterator[SourceRow]:
    return source.rows(worker.config.columns.is_usable, worker.config.columns.are_numbered, downloads)


def _write(result: GroupResult, fitter: LengthFitter, writer: RowWriter) -> None:
    writer.summary += result.tokens.stats
    for item in result.tokens.items:
        fitter.add(item)
    if result.error:
        raise result.error


def _finish(source: Source, worker: GroupWorker, fitter: LengthFitter, writer: RowWriter) -> None:
    fitter.finish()
    worker.config.columns.check_named(source.place, list(writer.summary.columns))


class SourceChanged(Refusal):
    """A file has changed while it was read."""


class _Preparation:
    """Gets the result of each group of a source: from the log of an earlier start, or else from a machine."""

    def __init__(self, source: Source, worker: GroupWorker, kept: ResultLog, machines: list[Machine]) -> None:
        """The first of the `machines` is this one."""
        self._source, self._worker, self._transform = source, worker, worker.transform
        self._kept, self._machines = kept, machines
        self._is_in_order = False
        """Whether this process runs the transform on all further rows."""

    def results(self, first: int = 0) -> Iterator[GroupResult]:
        groups, has_resumed = dropwhile(lambda group: group.first < first, self._groups()), False
        for group in groups:
            if not (result := self._kept_result(group)):
                group = self._transformed_here(group)
                if not (self._is_in_order and (result := self._kept_result(group))):
                    break
            if not has_resumed:
                log.info("Tokenizing goes on where an earlier start has stopped.")
            has_resumed = True
            yield result
        else:
            return
        tasks = chain([group], map(self._transformed_here, groups) if self._is_in_order else groups)
        for group, machine, result in map_in_order(self._machines, tasks):
            result = self._checked(group, machine, result)
            if result.has_changed_state:  # no earlier group has, so a fresh start here is exact
                assert self._transform
                self._transform.restart(keeps_state=True)
                yield from self.results(group.first)
                return
            if result.entry:  # a later start goes on from the first result that has none
                self._kept.append(group.digest, result.entry)
            yield result

    def _groups(self) -> Iterator[Group]:
        most = min(_GROUP_ROWS, _GROUP_ROWS_IF_SLOW) if self._transform or self._worker.processor else _GROUP_ROWS
        next_line, has_logged = time.monotonic() + _SECONDS_BETWEEN_LINES, False
        for group in group_rows(_rows_of(self._source, self._worker), most):
            if group.rows and time.monotonic() > next_line:
                next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
                note = _IN_ORDER if self._is_in_order and not has_logged else ""
                log.info("Tokenizing %s: %.0f%%%s", self._source.name, 100 * group.rows[0].progress, note)
                has_logged = True
            yield group

    def _transformed_here(self, group: Group) -> Group:
        """Nearly every transform with state shows that on the first group, before another process has run it."""
        if self._transform is None:
            return group
        group = self._worker.transformed(group)
        if not self._transform.keeps_state():
            return group
        self._is_in_order = True
        content = repr([(row.place, row.left_context, row.has_more, row.fields) for row in group.rows])
        digest = hashlib.sha256(group.digest + content.encode(errors="backslashreplace")).digest()
        return group._replace(digest=digest, files=())

    def _kept_result(self, group: Group) -> GroupResult | None:
        def decode(entry: bytes) -> GroupResult | None:
            return result if self._is_current(result := GroupResult.from_entry(entry)) else None

        result = None if group.error else self._kept.read(group.digest, decode)
        if result and self._transform:
            self._transform.files.add(result.files)
        return result

    def _checked(self, group: Group, machine: Machine, result: GroupResult) -> GroupResult:
        """Another machine may have its own copies of a transform's files or of the pictures, or lack them."""
        is_trusted = machine in self._machines
        if machine is not self._machines[0] and (result.error or not (is_trusted and self._is_current(result))):
            result = self._worker(group)
            if is_trusted and not result.error:
                log.info("A machine sees other files than this one, so it doesn't help to tokenize.")
                self._machines.remove(machine)
        if not _has_current_images(result):
            raise SourceChanged
        if self._transform:
            self._transform.files.add(result.files)
        return result

    def _is_current(self, result: GroupResult) -> bool:
        return _has_current_images(result) and (not self._transform or self._transform.files.match(result.files))


def _has_current_images(result: GroupResult) -> bool:
    return all(image.is_current for item in result.tokens.items for own in item.images for image in own)
