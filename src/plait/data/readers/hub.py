"""Loads what only the datasets library can find: hub names, saved data sets, and the configs in a README's card."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import datasets

from plait.data.readers.arrow import declared_media, read_arrow_file, read_batches
from plait.data.readers.embedded import with_embedded
from plait.data.readers.files import Cursor, DataFile, SourceRow
from plait.data.readers.listing import PICTURE_NAME, SplitRequest
from plait.errors import Refusal, first_line, list_some

_STREAMED_ROWS = 64


class HubSplit(NamedTuple):
    """A split of a data set on the hub. If `data_files` names files of its repository, those are the split."""

    name: str
    config: str | None
    revision: str | None
    split: SplitRequest
    data_files: tuple[str, ...] = ()


def load_from_hub(place: str, wanted: HubSplit) -> Any:
    builder, chosen = _choose_split(place, wanted)
    with _explain_errors(place, "Check the network and the disk, or download its files and name their folder."):
        builder.download_and_prepare()
        return builder.as_dataset(split=chosen, in_memory=False)


def _choose_split(place: str, wanted: HubSplit) -> tuple[Any, str]:
    name, config, revision, split, files = wanted
    with _explain_errors(
        place, "No such file is here. For a hub name, check the network, and `hf auth login` if gated."
    ):
        builder = _load_builder(place, name, config, revision, {split.candidates[0]: list(files)} if files else None)
        # Before the download, which may be long. Only a builder made from the cache, offline, has no data files.
        return builder, split.choose(place, [str(each) for each in builder.config.data_files or builder.info.splits])


class HubShards:
    """A split on the hub, whose shards the library reads over the network. Nothing is downloaded to the disk."""

    _REMEDY = "Check the network, or download its files and name their folder."

    def __init__(self, place: str, wanted: HubSplit) -> None:
        builder, chosen = _choose_split(place, wanted)
        with _explain_errors(place, self._REMEDY):
            self._dataset = builder.as_streaming_dataset(chosen).with_format("arrow")
        self._place, self._name, features = place, wanted.name, self._dataset.features
        self._media = declared_media(features.arrow_schema) if features else {}
        self.addresses = [str(each) for each in (builder.config.data_files or {}).get(chosen, ())]
        self.commit = next((found[1] for each in self.addresses if (found := re.search(r"@(\w{40})/", each))), None)
        listed = (builder.info.splits or {}).get(chosen)
        self.rows: int | None = listed.num_examples if listed else None
        """How many rows it has, if its card says so."""

    def __len__(self) -> int:
        return int(self._dataset.num_shards)

    def read(self, index: int, cursor: Cursor) -> Iterator[SourceRow]:
        """A shard of Parquet is entered at a row group, and any other at its beginning.

        The library's own state is of no use here, since it resumes by reading a whole shard again.
        """
        first, skipped, number = cursor.start or (0, 0, 0)
        name = f"{self._name}, shard {index + 1}" if len(self) > 1 else self._name
        group, before = first, number - skipped
        cursor.tell = lambda: [group, number - before, number]
        with _explain_errors(self._place, self._REMEDY):
            shard = self._dataset.shard(len(self), index)
            shard = shard.reshard() if hasattr(shard, "reshard") else shard  # older releases leave it whole
        for group in range(first, shard.num_shards):
            before = number - skipped
            batches = chain.from_iterable(table.to_batches() for table in self._tables(shard, group))
            for number, fields in read_batches(name, batches, before, skipped):
                yield SourceRow(f"{name}, row {number}", fields, 0.0, media=self._media)
            skipped = 0

    def read_all(self) -> Iterator[SourceRow]:
        rows = chain.from_iterable(self.read(index, Cursor()) for index in range(len(self)))
        return (replace(row, keeps_pictures=True) for row in with_embedded(None, rows, may_search=False))

    def _tables(self, shard: Any, group: int) -> Iterator[Any]:
        tables = shard.shard(shard.num_shards, group).iter(_STREAMED_ROWS)
        while True:
            with _explain_errors(self._place, self._REMEDY):
                table = next(tables, None)
            if table is None:
                return
            yield table


def load_saved(place: str, folder: Path, split: SplitRequest) -> Any:
    """Load a folder that `save_to_disk` wrote."""
    with _explain_errors(place, "Save it again with save_to_disk."):
        saved = datasets.load_from_disk(str(folder), keep_in_memory=False)
        return saved[split.choose(place, saved)] if isinstance(saved, dict) else saved


def paths_in_card(place: str, folder: Path, config: str | None, split: SplitRequest) -> list[Path]:
    """Return the files that a folder's README.md lists for this config and split."""
    with _explain_errors(place, "Check the `configs` in its README.md, or name the files with a glob."):
        by_split = {
            str(name): paths for name, paths in _load_builder(place, str(folder), config).config.data_files.items()
        }
        return [Path(path) for path in by_split[split.choose(place, by_split)] if not PICTURE_NAME.fullmatch(path)]


def read_dataset(name: str, dataset: Any) -> Iterator[SourceRow]:
    """Read the Arrow files behind a whole split. Through the library, every page that is read would stay mapped."""
    number, total = 0, len(dataset)
    for shard in dataset.cache_files:
        file = DataFile(Path(shard["filename"]), name)
        for row in with_embedded(file, read_arrow_file(file, is_parquet=False, rows_before=number), may_search=True):
            number += 1
            yield replace(row, progress=number / total)


def _load_builder(place: str, path: str, config: str | None, revision: str | None = None, files: Any = None) -> Any:
    try:
        return datasets.load_dataset_builder(path, config, data_files=files, revision=revision)
    except ValueError:
        configs = datasets.get_dataset_config_names(path, revision=revision)
        if config in configs or (config is None and len(configs) < 2):
            raise
        lack = f"has no config named {config}" if config else "needs a config"
        raise Refusal(f"{place} {lack}. It has {list_some(configs, 12)}: name one as its `config`.") from None


@contextmanager
def _explain_errors(place: str, remedy: str) -> Iterator[None]:
    had_bars = datasets.is_progress_bar_enabled()
    datasets.disable_progress_bars()
    try:
        yield
    except Refusal:
        raise
    except Exception as error:  # the library raises all kinds, and those of its HTTP client
        is_wrapped = isinstance(error, datasets.exceptions.DatasetGenerationError)
        cause = first_line((is_wrapped and error.__cause__) or error)
        raise Refusal(f"{place} can't be loaded as a data set ({cause}). {remedy}") from error
    finally:
        if had_bars:
            datasets.enable_progress_bars()
