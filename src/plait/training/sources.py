"""The sources that a recipe names. Checking them loads neither torch nor a file."""

from typing import Literal

from plait.config.recipe import DataSection, DataSource
from plait.data.readers.source import Source
from plait.errors import Refusal

Use = Literal["train", "eval"]


def sources_of(data: DataSection, use: Use) -> list[tuple[DataSource, Source]]:
    """Rows to evaluate that are held out have those of data.train."""
    if use == "train" or isinstance(data.eval, float):
        key, named = "data.train", data.train
    else:
        key, named = "data.eval", data.eval
    if not named:
        raise Refusal(f"{key} is required. Set it to a file, glob, folder or hub name.")
    if not (used := [(own, _source(key, number, own)) for number, own in enumerate(named) if own.weight != 0]):
        raise Refusal(f"Every source of {key} has the weight 0. Give one of them more.")
    return used


def _source(key: str, number: int, named: DataSource) -> Source:
    path, files = (named.path, ()) if isinstance(named.path, str) else (named.path[0], tuple(named.path))
    return Source(key, path, named.config, named.split, named.revision, files, number)


def check_sources(data: DataSection, use: Use) -> None:
    for _, source in sources_of(data, use):
        source.check()
