"""The NAME of `reward/NAME` and the SOURCE of `eval_loss/SOURCE`. Metrics are shared, so no name has a folder."""

import re
from collections.abc import Iterable, Sequence
from itertools import chain, count
from pathlib import PurePath

from plait.config.data_formats import file_format, strip_compression
from plait.config.recipe import DataSection, DataSource
from plait.config.values import is_code_reference
from plait.training.sources import sources_of


def reward_names(sources: Iterable[str]) -> list[str]:
    """Names a function without its file, and a classifier without its folder or owner."""
    return _distinct([each.rpartition(":")[2] if is_code_reference(each) else PurePath(each).name for each in sources])


def eval_source_names(data: DataSection) -> list[str]:
    """Names each source by its label, or else by its last part, with the config or split that tells it from others."""
    sources = [named for named, _ in sources_of(data, "eval")]
    short = [_short_name(named) for named in sources]

    def name(named: DataSource, own: str) -> str:
        twins = [other for other, theirs in zip(sources, short, strict=True) if theirs == own]
        details = [getattr(named, key) for key in ("config", "split") if len({getattr(x, key) for x in twins}) > 1]
        return _plain(named.label or "-".join(filter(None, [own, *details])))

    return _distinct([name(named, own) for named, own in zip(sources, short, strict=True)])


def _short_name(named: DataSource) -> str:
    last = PurePath(named.path if isinstance(named.path, str) else named.path[0]).name
    return _plain(named.label or (PurePath(strip_compression(last)).stem if file_format(last) else last))


def _plain(name: str) -> str:
    """Leaves what any dashboard and any shell takes."""
    return re.sub(r"[^\w.-]+", "_", name).strip("_.-") or "source"


def _distinct(wanted: Sequence[str]) -> list[str]:
    """Returns the names with a number after each repeat."""
    names: list[str] = []
    for name in wanted:
        numbered = (f"{name}_{number}" for number in count(2) if f"{name}_{number}" not in wanted)
        names.append(next(own for own in chain([name], numbered) if own not in names))
    return names
