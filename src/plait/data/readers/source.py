"""A data source: a file, glob, folder or hub name. It picks the files and the reader for each."""

import hashlib
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from plait.config.data_formats import file_format, strip_compression
from plait.data.file_watcher import FileStamps, stamp
from plait.data.readers.embedded import with_embedded
from plait.data.readers.files import ColumnTest, Cursor, DataFile, SourceRow, read_plain_text
from plait.data.readers.image_folder import (
    captioned_pictures,
    is_image_metadata,
    name_image_columns,
    usable_with_images,
)
from plait.data.readers.json_rows import read_json
from plait.data.readers.listing import FileSelector, SplitRequest, list_files
from plait.data.readers.slices import RowSlice, parse_split
from plait.data.readers.tables import read_table
from plait.errors import Refusal, Undecided, list_some

if TYPE_CHECKING:
    from plait.data.readers.hub import HubShards, HubSplit

log = logging.getLogger(__name__)

_LARGEST_HASHED = 64 * 10**6


@dataclass(frozen=True)
class Source:
    """One entry of `data.train` or `data.eval`. It imports pyarrow and datasets only if it needs them."""

    key: str  # the setting, for messages: "data.train" or "data.eval"
    path: str  # a local one is absolute; any other is a hub name
    config: str | None = None
    split: str | None = None
    revision: str | None = None
    files: tuple[str, ...] = ()  # where the user has listed them; `path` is then the first
    number: int = 0  # its index among the sources of `key`
    transform: str | None = None  # the `file.py:function` for its rows
    data_files: tuple[str, ...] = ()  # the files to read of a data set on the hub

    @property
    def name(self) -> str:
        return list_some(self.files or [self.path], 2)

    @property
    def place(self) -> str:
        return f"{self.key}={self.name}"

    @contextmanager
    def tag_errors(self) -> Iterator[None]:
        """Note in an `Undecided` which source it is about, so that a resumed run can apply its settings."""
        try:
            yield
        except Undecided as error:
            error.source = self.key, self.number
            raise

    def check(self) -> None:
        """Refuse what can be refused without reading rows or importing anything slow."""
        parse_split(self.place, self.split)
        if not self._is_local:
            if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", self.path) or (
                file_format(self.path) and "/" not in self.path
            ):
                remedy = "Download it first." if "://" in self.path else "Check the path."
                raise Refusal(f"{self.place} is neither a file here nor a hub name, such as openai/gsm8k. {remedy}")
        elif self.data_files:
            raise Refusal(f"{self.place} is local, and `data_files` is for the hub. List the files as its `path`.")
        elif self._has_card or self._is_saved:
            list_files(self.place, Path(self.path))
        else:
            with self.tag_errors():
                self._files()

    def stamps(self) -> FileStamps:
        """Return the local files' stamps. Unlike `fingerprint`, they differ after a change that has been undone."""
        return {str(file.path): stamp(file.path) for file in self._all_files()} if self._is_local else {}

    def fingerprint(self, log_left_out: bool = True, by_content: bool = False) -> str:
        """Return a digest that changes whenever the rows may have changed. Only `by_content` reads large files."""
        if not self._is_local:
            parts = [self.path, self._dataset()._fingerprint]
        else:
            parts = [(file.name, _hash_file(file, by_content)) for file in self._all_files(log_left_out)]
        choice = (self.config, self._split.candidates, parts, *filter(None, [self.row_slice]))
        return hashlib.sha256(repr(choice).encode()).hexdigest()

    def rows(self, is_usable: ColumnTest, numbered: bool = False, downloads: bool = True) -> Iterator[SourceRow]:
        """Stream the rows. `is_usable` helps to find a table's header, or the rows in a JSON wrapper.

        With `numbered`, tables have no header, and their columns are called "0", "1" and so on. Without `downloads`,
        a hub split is read over the network where it can be, which suits a look at its first rows.
        """
        shards = None if downloads or self._is_local else self._reachable_shards()
        read = shards.read_all if shards else partial(self._whole_split, is_usable, numbered)

        def count() -> int:
            if shards and shards.rows:
                return shards.rows
            is_dataset = not self._is_local or self._is_saved
            return len(self._dataset()) if is_dataset else sum(not row.has_more for row in read())

        return self.row_slice.of(read, count) if self.row_slice else read()

    @property
    def row_slice(self) -> RowSlice | None:
        return parse_split(self.place, self.split)[1]

    def _reachable_shards(self) -> "HubShards | None":
        try:
            return cast("HubShards", self.shards())
        except Refusal:  # it may still be in the library's cache, and else loading it says what is wrong
            return None

    def _whole_split(self, is_usable: ColumnTest, numbered: bool) -> Iterator[SourceRow]:
        if not self._is_local or self._is_saved:
            from plait.data.readers.hub import read_dataset

            yield from read_dataset(Path(self.path).name if self._is_local else self.path, self._dataset())
            return
        files = self._files()
        sizes = [file.path.stat().st_size for file in files]
        done, total = 0, max(1, sum(sizes))
        for file, size in zip(files, sizes, strict=True):
            rows = self.read_file(file, is_usable, numbered)
            is_packed = file_format(file.name) == "parquet" or strip_compression(name := file.name.lower()) != name
            rows = with_embedded(file, rows, may_search=not is_packed)
            if len(files) > 1:
                rows = (replace(row, progress=(done + row.progress * size) / total) for row in rows)
            yield from rows
            done += size

    def read_file(
        self, file: DataFile, is_usable: ColumnTest, numbered: bool, cursor: Cursor | None = None
    ) -> Iterator[SourceRow]:
        """Stream the rows of one of the files, without looking for pictures in them."""
        if is_image_metadata(file):
            return name_image_columns(self._read_format(file, usable_with_images(is_usable), numbered, cursor))
        return self._read_format(file, is_usable, numbered, cursor)

    def _read_format(
        self, file: DataFile, is_usable: ColumnTest, numbered: bool, cursor: Cursor | None
    ) -> Iterator[SourceRow]:
        match kind := file_format(file.name):
            case "csv" | "tsv":
                return read_table(file, "," if kind == "csv" else "\t", is_usable, numbered, cursor)
            case "text":
                return read_plain_text(file, cursor)
            case "parquet" | "arrow":
                from plait.data.readers.arrow import read_arrow_file

                return read_arrow_file(file, is_parquet=kind == "parquet", cursor=cursor)
        return read_json(file, is_usable, self._split, cursor)

    def shards(self) -> "list[DataFile] | HubShards":
        """Return the files that hold the rows, without reading or downloading those."""
        if not self._is_local:
            from plait.data.readers.hub import HubShards

            self.check()
            return HubShards(self.place, self._on_hub)
        if self._is_saved:
            paths = (Path(shard["filename"]) for shard in self._dataset().cache_files)
            return [DataFile(path, os.path.relpath(path, self.path)) for path in paths]
        return self._files(log_left_out=True)

    def _all_files(self, log_left_out: bool = False) -> list[DataFile]:
        if self._is_saved:
            return [file for file in list_files(self.place, Path(self.path)) if file_format(file.name)]
        return self._files(log_left_out)

    def _files(self, log_left_out: bool = False) -> list[DataFile]:
        path = Path(self.path)
        if self._has_card:
            from plait.data.readers.hub import paths_in_card

            return [
                DataFile(each, os.path.relpath(each, path))
                for each in paths_in_card(self.place, path, self.config, self._split)
            ]
        files = list_files(self.place, path)
        if self.config or self.revision:
            raise Refusal(f"{self.place} is local and lists no configs, so leave out `config` and `revision`.")
        if self.files:
            return self._listed_files()
        if path.is_file():
            return files
        chosen = FileSelector(path, self._split).select(files)
        others = {file.name for file in files if file_format(file.name)} - {file.name for file in chosen}
        if log_left_out and others:
            log.info("%s: left out %s, by the splits in the files' names.", self.place, list_some(sorted(others)))
        if log_left_out and (captioned := captioned_pictures(files, chosen)):
            log.warning(
                "%s: the text files are read without their pictures, %s. To train on those too, list them in a "
                "metadata.jsonl, with `file_name` and `text`, and give that file.",
                *(self.place, list_some(captioned)),
            )
        return chosen

    def _listed_files(self) -> list[DataFile]:
        root = os.path.commonpath([Path(name).parent for name in self.files])
        for name in self.files:
            if [file.path for file in list_files(f"{self.key}={name}", Path(name))] != [Path(name)]:
                raise Refusal(f"{self.key} has {name} in a `path` that lists files. Make it a source of its own.")
        return [DataFile(Path(name), os.path.relpath(name, root)) for name in self.files]

    def _dataset(self) -> Any:
        if self._is_local:
            from plait.data.readers.hub import load_saved

            return load_saved(self.place, Path(self.path), self._split)
        from plait.data.readers.hub import load_from_hub

        self.check()
        return load_from_hub(self.place, self._on_hub)

    @property
    def _on_hub(self) -> "HubSplit":
        from plait.data.readers.hub import HubSplit

        return HubSplit(self.path, self.config, self.revision, self._split, self.data_files)

    @property
    def _split(self) -> SplitRequest:
        return SplitRequest(self.key, parse_split(self.place, self.split)[0])

    @property
    def _is_local(self) -> bool:
        return Path(self.path).is_absolute()

    @property
    def _is_saved(self) -> bool:
        """Whether this is a folder that `save_to_disk` wrote."""
        return self._contains("dataset_dict.json") or (
            self._contains("state.json") and self._contains("dataset_info.json")
        )

    @property
    def _has_card(self) -> bool:
        """Whether this is a folder in the hub's layout, whose README says which files make each config and split."""
        if self._is_saved or not self._contains("README.md"):
            return False
        with DataFile(Path(self.path, "README.md"), f"{self.path}/README.md").open_binary() as card:
            return bool(re.match(rb"(?s)---(?:(?!\n---).)*?\nconfigs:", card.read(2**22)))

    def _contains(self, name: str) -> bool:
        # Path.is_file raises where access is denied.
        return not self.files and os.path.isfile(Path(self.path, name))  # noqa: PTH113


def _hash_file(file: DataFile, by_content: bool) -> str:
    with file.open_binary() as raw:
        if file.path.stat().st_size > _LARGEST_HASHED and not by_content:
            return f"{file.path} {stamp(file.path)}"
        return hashlib.file_digest(raw, "sha256").hexdigest()
