"""Lists and checks the data sources that a recipe names, without importing torch or reading a file."""

from typing import Literal

from plait.config.recipe import DataSection, DataSource
from plait.data.readers.source import Source
from plait.errors import Refusal

Use = Literal["train", "eval"]


def sources_of(data: DataSection, use: Use) -> list[tuple[DataSource, Source]]:
    """Returns each source with its settings. If `data.eval` is a held-out share, its sources are `data.train`'s."""
    if use == "train" or isinstance(data.eval, float):
        key, named = "data.train", data.train
    else:
        key, named = "data.eval", data.eval
    if not named:
        raise Refusal(f"{key} is required. Set it to a file, glob, folder or hub name.")
    if not (
        used := [(each, _make_source(data, key, index, each)) for index, each in enumerate(named) if each.weight != 0]
    ):
        raise Refusal(f"Every source of {key} has the weight 0. Give one of them more.")
    return used


def _make_source(data: DataSection, key: str, index: int, named: DataSource) -> Source:
    path, files = (named.path, ()) if isinstance(named.path, str) else (named.path[0], tuple(named.path))
    transform, on_hub = named.transform or data.transform, tuple(named.data_files)
    return Source(key, path, named.config, named.split, named.revision, files, index, transform, on_hub)


def check_sources(data: DataSection, use: Use) -> None:
    """Refuses sources that are missing or can't be read."""
    for _, source in sources_of(data, use):
        source.check()
