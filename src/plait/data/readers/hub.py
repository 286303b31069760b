"""Loads what only the datasets library can find: hub names, saved data sets, and the configs in a README's card."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import datasets

from plait.data.readers.arrow import read_arrow_file
from plait.data.readers.embedded import with_embedded
from plait.data.readers.files import DataFile, SourceRow
from plait.data.readers.listing import PICTURE_NAME, SplitRequest
from plait.errors import Refusal, first_line, list_some


def load_from_hub(place: str, name: str, config: str | None, revision: str | None, split: SplitRequest) -> Any:
    with _explain_errors(
        place, "No such file is here. For a hub name, check the network, and `hf auth login` if gated."
    ):
        builder = _load_builder(place, name, config, revision)
        # Before the download, which may be long. Only a builder made from the cache, offline, has no data files.
        chosen = split.choose(place, [str(each) for each in builder.config.data_files or builder.info.splits])
    with _explain_errors(place, "Check the network and the disk, or download its files and name their folder."):
        builder.download_and_prepare()
        return builder.as_dataset(split=chosen, in_memory=False)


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


def _load_builder(place: str, path: str, config: str | None, revision: str | None = None) -> Any:
    try:
        return datasets.load_dataset_builder(path, config, revision=revision)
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
