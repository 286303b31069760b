"""Holding a recipe, or another trainer's config, to the limits before it has cost time or memory."""

from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from plait.errors import Refusal
from plait.limits import DEPTH, SETTINGS_BYTES, SETTINGS_VALUES

TOO_LARGE = f"it is larger than {SETTINGS_BYTES / 2**20:g} MiB, which is the limit"
TOO_DEEP = f"it is nested more than {DEPTH} levels deep, which is the limit"
TOO_MANY = f"it holds more than {SETTINGS_VALUES:,} keys and values, which is the limit"
_EACH_TIME = ". A value counts each time that it is referred to"


@contextmanager
def prefix_errors(what: object) -> Iterator[None]:
    """This module's refusals are clauses, which follow the name of what was read."""
    try:
        yield
    except (Refusal, RecursionError) as error:
        raise Refusal(f"{what}: {error if isinstance(error, Refusal) else TOO_DEEP}.") from None


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(SETTINGS_BYTES + 1)
    except OSError as error:
        raise Refusal(error.strerror) from None
    if len(content) > SETTINGS_BYTES:
        raise Refusal(TOO_LARGE)
    encoding = "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise Refusal(f"line {line} is not UTF-8. Save the file as UTF-8") from None


@dataclass
class _Extent:
    values: int = 0
    characters: int = 0

    def add(self, values: int, characters: int, depth: int) -> None:
        self.values += values
        self.characters += characters
        if depth > DEPTH:
            raise Refusal(TOO_DEEP)
        if self.values > SETTINGS_VALUES or self.characters > SETTINGS_BYTES:
            raise Refusal((TOO_MANY if self.values > SETTINGS_VALUES else TOO_LARGE) + _EACH_TIME)


def check_size(root: Any) -> None:
    """A few shared lists can stand for billions of values, or for a loop, so the walk ends at the first limit."""
    extent = _Extent()

    def walk(value: Any, depth: int) -> None:
        if isinstance(value, Mapping | Set | list | tuple):
            extent.add(1, 0, depth + 1)
            for inner in chain.from_iterable(value.items()) if isinstance(value, Mapping) else value:
                walk(inner, depth + 1)
        else:
            extent.add(1, len(value) if isinstance(value, str | bytes) else 0, depth)

    walk(root, 0)


def check_yaml(text: str) -> None:
    """The same for YAML, before anything is built of it. Text that is no YAML raises PyYAML's error."""
    try:
        _check_events(yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))
    except (yaml.YAMLError, UnicodeError):  # libyaml is many times as fast, but takes less and says less
        _check_events(yaml.parse(text, yaml.SafeLoader))


def _check_events(events: Iterable[yaml.Event]) -> None:
    extent, anchored = _Extent(), dict[str | None, tuple[int, int]]()
    opened: list[tuple[str | None, int, int]] = []
    for event in events:
        if isinstance(event, yaml.ScalarEvent):
            anchored[event.anchor] = size = 1, len(event.value)
            extent.add(*size, len(opened))
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, extent.values, extent.characters))
            extent.add(1, 0, len(opened))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values, characters = opened.pop()
            anchored[anchor] = extent.values - values, extent.characters - characters
        elif isinstance(event, yaml.AliasEvent):
            if any(event.anchor == anchor for anchor, _, _ in opened):  # it holds itself
                raise Refusal(TOO_DEEP)
            extent.add(*anchored.get(event.anchor, (1, 0)), len(opened))


def check_separators(text: str) -> None:
    """For JSON and Python, whose parsers can't be stopped: each comma or colon stands for a key or a value."""
    if text.count(",") + text.count(":") > SETTINGS_VALUES:
        raise Refusal(TOO_MANY)
