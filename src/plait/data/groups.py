"""The unit of work for workers, machines and resuming: a group of rows, and what becomes of it in any process."""

import hashlib
import json
import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from plait.data import result_log
from plait.data.file_watcher import FileUse
from plait.data.group_tokenizer import GroupTokenizer, PrepareConfig, TokenizedGroup
from plait.data.images.columns import NeedsProcessor
from plait.data.images.processor import Processor
from plait.data.readers.files import SourceRow
from plait.data.store import DataStats
from plait.data.transform import Transform
from plait.errors import Refusal

_GROUP_BYTES = 2**20


class Group(NamedTuple):
    first: int
    """The index of its first row in the source."""
    rows: list[SourceRow]
    digest: bytes
    error: Refusal | None = None
    """What is wrong with the next row. It waits its turn, since one of these may be wrong too."""
    dropped: int | None = None
    """How many rows the transform has dropped, once it has run."""
    files: Sequence[FileUse] = ()


def group_rows(rows: Iterator[SourceRow], most: int) -> Iterator[Group]:
    """The groups depend on nothing but the rows and `most`."""
    first, group, size, digest = 0, [], 0, hashlib.sha256()
    try:
        for row in rows:
            group.append(row)
            digest.update(content := pickle.dumps((row.place, row.left_context, row.has_more, row.fields)))
            size += len(content)
            if len(group) == most or size > _GROUP_BYTES:
                yield Group(first, group, digest.digest())
                first, group, size, digest = first + len(group), [], 0, hashlib.sha256()
    except Refusal as error:
        yield Group(first, group, b"", error)
        return
    if group:
        yield Group(first, group, digest.digest())


@dataclass
class GroupResult:
    tokens: TokenizedGroup
    files: Sequence[FileUse]
    """The files that the transform has used for the first time in that process."""
    error: Refusal | None = None
    """With one, `tokens` has the rows before the bad one."""
    has_changed_state: bool = False
    """Whether the transform has, so that the results from this one on depend on which process made them."""

    @cached_property
    def entry(self) -> bytes | None:
        """It as an entry of a result log, or `None` if it mustn't be kept."""
        if self.error or self.has_changed_state or (tokens := self.tokens.to_bytes()) is None:
            return None
        return result_log.pack(json.dumps(self.files).encode() + b"\n" + tokens)

    @classmethod
    def from_entry(cls, entry: bytes) -> "GroupResult":
        files, _, tokens = result_log.unpack(entry).partition(b"\n")
        result = cls(TokenizedGroup.from_bytes(tokens), list(map(FileUse._make, json.loads(files))))
        vars(result)["entry"] = entry
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        """It travels as its entry, which is small, and which the receiver then needn't make."""
        if self.entry:
            return self.from_entry, (self.entry,)
        return GroupResult, (self.tokens, self.files, self.error, self.has_changed_state)


class GroupWorker:
    """Transforms and tokenizes groups. Each process has its own."""

    def __init__(
        self, config: PrepareConfig, tokenizer: Any, processor: Processor | None, transform: Transform | None
    ) -> None:
        self.config, self._tokenizer, self.processor, self.transform = config, tokenizer, processor, transform
        self._tokenize, self._files_told = GroupTokenizer(config, tokenizer, processor), 0

    def __reduce__(self) -> tuple[Any, ...]:
        return GroupWorker, (self.config, self._tokenizer, self.processor, self.transform)

    def __call__(self, group: Group) -> GroupResult:
        if self.transform is None or group.dropped is not None:
            return self.tokenized(group)
        group = self.transformed(group)
        if self.transform.keeps_state():
            return GroupResult(_no_tokens(), group.files, has_changed_state=True)
        return self.tokenized(group)

    def transformed(self, group: Group) -> Group:
        if self.transform is None:
            return group
        rows, dropped, error = [], 0, group.error
        try:
            for row, fields in self.transform.apply(group.rows, group.first):
                rows += [] if fields is None else [replace(row, fields=fields)]
                dropped += fields is None
        except Refusal as refusal:
            error = refusal
        files = self.transform.watch.uses[self._files_told :]
        self._files_told += len(files)
        return Group(group.first, rows, group.digest, error, dropped, files)

    def tokenized(self, group: Group) -> GroupResult:
        try:
            tokens, error = self._tokenize(group.rows) if group.rows else _no_tokens(), group.error
        except NeedsProcessor as refusal:
            tokens, error = _no_tokens(), refusal
        except Refusal as refusal:
            tokens, error = self._up_to_first_bad_row(group.rows, refusal)
        tokens.stats.counts.update({"dropped": group.dropped} if group.dropped else {})
        return GroupResult(tokens, group.files, error)

    def _up_to_first_bad_row(self, rows: list[SourceRow], of_group: Refusal) -> tuple[TokenizedGroup, Refusal]:
        """A group passes one check after another, so its own error may be a later row's."""
        good = _no_tokens()
        for row in rows:
            try:
                good.items.extend(self._tokenize([row]).items)
            except Refusal as error:
                # The group's error may say more, such as all the columns that would be lost.
                is_same = type(error) is type(of_group) and str(of_group).startswith(f"{row.place}:")
                return good, of_group if is_same else error
        return good, of_group


def _no_tokens() -> TokenizedGroup:
    return TokenizedGroup([], DataStats())
