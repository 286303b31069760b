"""A config as a list of keys, each of which remembers what became of it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any, Self

from pydantic import TypeAdapter, ValidationError

from plait.errors import Refusal
from plait.tools.convert.files import read_tree
from plait.tools.convert.python_source import Code
from plait.tools.convert.quoting import quoted

_adapter = cache(TypeAdapter)


@dataclass
class ConfigEntry:
    """One key. An entry without arguments stands for a key that the config lacks."""

    key: str = ""
    written: Any = None
    value: Any = None
    """What is written, as the kind that it was read as; `None` if it is missing or open."""
    carried_to: list[str] = field(default_factory=list)
    dropped_because: str | None = None

    @property
    def is_open(self) -> bool:
        """Whether the config has the key, but leaves its value to a program."""
        return self.value is None and (isinstance(self.written, Code) or _word(self.written) == "auto")

    def or_default(self, default: Any) -> Any:
        """The default is that of the config's framework, so it doesn't hold for a value that is open."""
        return default if self.value is None and not self.is_open else self.value

    def drop(self, reason: str) -> None:
        self.dropped_because = self.dropped_because or reason


@dataclass(frozen=True)
class ForeignConfig:
    """A file, or one section of it."""

    path: Path
    tree: dict[str, Any]
    entries: dict[tuple[str, ...], ConfigEntry]
    prefix: tuple[str, ...] = ()

    @classmethod
    def load(cls, path: Path) -> Self:
        tree = read_tree(path)
        return cls(path, tree, {place: ConfigEntry(quoted(".".join(place)), value) for place, value in _leaves(tree)})

    def section(self, key: str) -> Self:
        return replace(self, prefix=self._place(key))

    def has(self, key: str) -> bool:
        return self.written(key) not in (None, {})

    def written(self, key: str) -> Any:
        value: Any = self.tree
        for name in self._place(key):
            value = value.get(name) if isinstance(value, dict) else None
        return value

    def read(self, kind: Any, *spellings: str) -> ConfigEntry:
        """The first of the keys that the config has."""
        entry = self._find(spellings)
        if entry.written is not None and not entry.is_open:
            try:
                entry.value = _adapter(kind).validate_python(entry.written)
            except ValidationError as error:
                reason = error.errors()[0]["msg"].removeprefix("Value error, ")
                raise self.refusal(entry, reason[0].lower() + reason[1:]) from None
        return entry

    def read_name(self, *spellings: str) -> ConfigEntry:
        """A word or an imported name, in lower case."""
        entry = self._find(spellings)
        if isinstance(entry.written, Code):
            entry.value = entry.written.name and entry.written.name.lower()
        elif entry.written is not None and not entry.is_open:
            entry.value = _word(entry.written)
        return entry

    def read_choice(self, meanings: Mapping[str, Any], *spellings: str) -> ConfigEntry:
        """The meaning of one of a few words, in any letter case."""
        entry = self._find(spellings)
        word = _word(entry.written)
        if word in meanings:
            entry.value = meanings[word]
        elif entry.written is not None and not entry.is_open:
            raise self.refusal(entry, f"input should be one of {', '.join(meanings)}")
        return entry

    def drop(self, reasons: Mapping[str, str]) -> None:
        """Give reasons to the keys of this section that lack one. Each has globs, which match any part of a key."""
        start = len(self.prefix)
        for reason, globs in reasons.items():
            for glob in globs.split():
                for place, entry in self.entries.items():
                    if place[:start] == self.prefix and any(fnmatchcase(name, glob) for name in place[start:]):
                        entry.drop(reason)

    def refusal(self, entry: ConfigEntry, reason: str) -> Refusal:
        return Refusal(f"{quoted(self.path)}: {entry.key} is {quoted(repr(entry.written))}: {reason}.")

    def _place(self, key: str) -> tuple[str, ...]:
        return (*self.prefix, *key.split("."))

    def _find(self, spellings: tuple[str, ...]) -> ConfigEntry:
        places = [self._place(key) for key in spellings]
        given = [self.entries[place] for key, place in zip(spellings, places, strict=True) if self._is_leaf(key)]
        for entry in given[1:]:
            entry.drop(f"{given[0].key} is taken instead")
        if given:
            return given[0]
        if key := next(filter(self.has, spellings), None):
            raise Refusal(f"{quoted(self.path)}: {'.'.join(self._place(key))} is a section, but should be one value.")
        for outer in (self.entries.get(place[:length]) for place in places for length in range(1, len(place))):
            if outer and outer.is_open:
                return ConfigEntry(outer.key, outer.written)
            if outer and outer.value is None and outer.written not in (None, {}):
                raise self.refusal(outer, "input should be a section with keys")
        return ConfigEntry()

    def _is_leaf(self, key: str) -> bool:
        return self.has(key) and self._place(key) in self.entries


def _word(value: Any) -> str:
    return "" if value is None else str(value).strip().lower()


def _leaves(section: dict[str, Any], prefix: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    for name, value in section.items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, (*prefix, name))
        else:
            yield (*prefix, name), value
