"""A file, glob, folder or hub name that a user has given as data."""

import hashlib
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from plait.data.file_watcher import FileStamps, stamp
from plait.data.readers.files import DataFile, Knows, SourceRow
from plait.data.readers.json_rows import json_rows
from plait.data.readers.listing import FileSelector, SplitRequest, file_format, files_at
from plait.data.readers.tables import table_rows
from plait.data.readers.text import prose_rows
from plait.errors import Refusal, Undecided, list_some

log = logging.getLogger(__name__)

_LARGEST_HASHED = 64 * 10**6


@dataclass(frozen=True)
class Source:
    key: str  # the setting, for messages: "data.train" or "data.eval"
    path: str  # a local one is absolute; any other is a hub name
    config: str | None = None
    split: str | None = None
    revision: str | None = None
    files: tuple[str, ...] = ()  # where the user has listed them; `path` is then the first
    number: int = 0  # its place among the sources of `key`

    @property
    def name(self) -> str:
        return list_some(self.files or [self.path], 2)

    @property
    def place(self) -> str:
        return f"{self.key}={self.name}"

    @contextmanager
    def tag_errors(self) -> Iterator[None]:
        try:
            yield
        except Undecided as error:
            error.source = self.key, self.number
            raise

    def check(self) -> None:
        """Refuse what can be refused without reading rows or importing anything slow."""
        if not self._is_local:
            if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", self.path) or (
                file_format(self.path) and "/" not in self.path
            ):
                remedy = "Download it first." if "://" in self.path else "Check the path."
                raise Refusal(f"{self.place} is neither a file here nor a hub name, such as openai/gsm8k. {remedy}")
        elif self._has_card or self._is_saved:
            files_at(self.place, Path(self.path))
        else:
            with self.tag_errors():
                self._files()

    def stamps(self) -> FileStamps:
        """Unlike `identity`, they differ after a change that has been undone. A hub's files stay as they are."""
        return {str(file.path): stamp(file.path) for file in self._all_files()} if self._is_local else {}

    def fingerprint(self) -> str:
        """Changes whenever the rows may have changed."""
        if not self._is_local:
            parts = [self.path, self._dataset()._fingerprint]
        else:
            parts = [(file.name, _content(file)) for file in self._all_files(tell=True)]
        return hashlib.sha256(repr((self.config, self._split.wanted, parts)).encode()).hexdigest()

    def rows(self, knows: Knows, numbered: bool = False) -> Iterator[SourceRow]:
        """`knows` helps to find a table's header; with `numbered` there is none, and columns are "0", "1" and so on."""
        if not self._is_local or self._is_saved:
            from plait.data.readers.hub import dataset_rows

            yield from dataset_rows(Path(self.path).name if self._is_local else self.path, self._dataset())
            return
        files = self._files()
        sizes = [file.path.stat().st_size for file in files]
        done, total = 0, max(1, sum(sizes))
        for file, size in zip(files, sizes, strict=True):
            rows = self._rows_of(file, knows, numbered)
            if len(files) > 1:
                rows = (
                    SourceRow(r.place, r.fields, (done + r.share * size) / total, r.lead_in, r.goes_on) for r in rows
                )
            yield from rows
            done += size

    def _rows_of(self, file: DataFile, knows: Knows, numbered: bool) -> Iterator[SourceRow]:
        match kind := file_format(file.name):
            case "csv" | "tsv":
                return table_rows(file, "," if kind == "csv" else "\t", knows, numbered)
            case "prose":
                return prose_rows(file)
            case "parquet" | "arrow":
                from plait.data.readers.arrow import arrow_file_rows

                return arrow_file_rows(file, is_parquet=kind == "parquet")
        return json_rows(file, knows, self._split)

    def _all_files(self, tell: bool = False) -> list[DataFile]:
        if self._is_saved:
            return [file for file in files_at(self.place, Path(self.path)) if file_format(file.name)]
        return self._files(tell)

    def _files(self, tell: bool = False) -> list[DataFile]:
        path = Path(self.path)
        if self._has_card:
            from plait.data.readers.hub import paths_in_card

            return [
                DataFile(each, os.path.relpath(each, path))
                for each in paths_in_card(self.place, path, self.config, self._split)
            ]
        files = files_at(self.place, path)
        if self.config or self.revision:
            raise Refusal(f"{self.place} is local and lists no configs, so leave out `config` and `revision`.")
        if self.files:
            return self._listed()
        if path.is_file():
            return files
        chosen = FileSelector(path, self._split).among(files)
        others = {file.name for file in files if file_format(file.name)} - {file.name for file in chosen}
        if tell and others:
            log.info("%s: left out %s, by the splits in the files' names.", self.place, list_some(sorted(others)))
        return chosen

    def _listed(self) -> list[DataFile]:
        root = os.path.commonpath([Path(name).parent for name in self.files])
        for name in self.files:
            if [file.path for file in files_at(f"{self.key}={name}", Path(name))] != [Path(name)]:
                raise Refusal(f"{self.key} has {name} in a `path` that lists files. Make it a source of its own.")
        return [DataFile(Path(name), os.path.relpath(name, root)) for name in self.files]

    def _dataset(self) -> Any:
        if self._is_local:
            from plait.data.readers.hub import from_disk

            return from_disk(self.place, Path(self.path), self._split)
        from plait.data.readers.hub import from_hub

        self.check()
        return from_hub(self.place, self.path, self.config, self.revision, self._split)

    @property
    def _split(self) -> SplitRequest:
        return SplitRequest(self.key, self.split)

    @property
    def _is_local(self) -> bool:
        return Path(self.path).is_absolute()

    @property
    def _is_saved(self) -> bool:
        """Whether this is a folder that `save_to_disk` wrote."""
        return self._holds("dataset_dict.json") or (self._holds("state.json") and self._holds("dataset_info.json"))

    @property
    def _has_card(self) -> bool:
        """Whether this is a folder in the hub's layout, whose README says which files make each config and split."""
        if self._is_saved or not self._holds("README.md"):
            return False
        with DataFile(Path(self.path, "README.md"), f"{self.path}/README.md").bytes() as card:
            return bool(re.match(rb"(?s)---(?:(?!\n---).)*?\nconfigs:", card.read(2**22)))

    def _holds(self, name: str) -> bool:
        # Path.is_file raises where access is denied.
        return not self.files and os.path.isfile(Path(self.path, name))  # noqa: PTH113


def _content(file: DataFile) -> str:
    with file.bytes() as raw:
        if file.path.stat().st_size > _LARGEST_HASHED:
            return f"{file.path} {stamp(file.path)}"
        return hashlib.file_digest(raw, "sha256").hexdigest()
