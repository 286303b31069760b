"""Maps a row's columns to roles such as prompt and completion: as `data.columns` says, or else by their names."""

import json
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import cached_property, lru_cache
from math import isfinite
from typing import Any

from pydantic import TypeAdapter, ValidationError

from plait.config.data_formats import COLUMN_NAMES, IGNORE, RowKind
from plait.data.readers.files import SourceRow
from plait.data.readers.json_rows import FloatLiteral, parse_json
from plait.errors import Refusal, list_some

Schema = tuple[str, ...]
"""The roles that a row must have to be of one format, such as `("prompt", "completion")`."""


PREFERENCE, PREFERENCE_IDS = ("chosen", "rejected"), ("chosen_ids", "rejected_ids")
_SCHEMAS: dict[RowKind, list[Schema]] = {
    "examples": [
        *(("input_ids",), ("messages",), ("instruction", "output"), ("prompt", "completion")),
        *(("instruction", "completion"), ("text",), PREFERENCE_IDS, PREFERENCE),
    ],
    "pairs": [PREFERENCE_IDS, PREFERENCE],
    "unpaired": [
        *(("input_ids", "label"), ("messages", "label"), ("instruction", "output", "label")),
        *(("prompt", "completion", "label"), ("instruction", "completion", "label"), PREFERENCE_IDS, PREFERENCE),
    ],
    "prompts": [("input_ids",), ("messages",), ("instruction",), ("prompt",), ("text",)],
}
_LAST_RESORTS = {"texts": "messages", "caption": "text"}
"""The names that data sets of images use. They have these roles only beside images, where no schema fits otherwise."""
_NEEDS = {
    "examples": "`text`, `messages`, `input_ids`, `prompt` and `completion`, or `instruction` and `output`",
    "pairs": "`prompt`, `chosen` and `rejected`",
    "unpaired": "`prompt`, `completion` and a `label` that is true or false, or `prompt`, `chosen` and `rejected`",
    "prompts": "a prompt, as `prompt`, `messages` or `input_ids`",
}
_BOOLEAN = TypeAdapter(bool)


@dataclass(frozen=True)
class RowFields:
    """A row's values, looked up by role. It records which columns are read, so that none is dropped unnoticed."""

    row: SourceRow
    schema: Schema
    names: Mapping[str, str]
    columns: "Columns"
    read: dict[str, None] = field(default_factory=dict)
    """The columns whose values have been asked for."""

    @property
    def unused(self) -> list[str]:
        """The columns that hold something, but have neither been read nor been named in a setting."""
        own = ((name, value) for name, value in self.row.fields.items() if name not in self.read)
        return [name for name, value in own if value not in (None, "", [], {}) and self.columns.is_free(name)]

    def has_read(self, role: str) -> bool:
        return self.names.get(role) in self.read

    def __contains__(self, role: str) -> bool:
        return role in self.names

    def error(self, role: str, problem: str) -> Refusal:
        return Refusal(f"{self.row.place}: `{self.names[role]}` {problem}.")

    def value(self, role: str) -> Any:
        if role not in self:
            return None
        self.read[self.names[role]] = None
        return self.row.fields[self.names[role]]

    def text(self, role: str) -> str:
        """Return the role's value as text, or "" if the row has none."""
        return _as_text(self.value(role), self.row, self.names[role]) if role in self else ""

    def structure(self, role: str) -> Any:
        """Return the role's value as a list or mapping. A table's cell holds those as JSON."""
        if not isinstance(value := self.value(role), str):
            return value
        try:
            return parse_json(value) if value.strip() else None
        except json.JSONDecodeError:
            raise self.error(role, f"is the text {value[:40]!r}. It must be a list or a mapping, or JSON") from None
        except ValueError as error:
            raise self.error(role, f"can't be read: {error}") from None

    def flag(self, role: str) -> bool:
        if (flag := _as_flag(value := self.value(role))) is None:
            shown = repr(value)[:40] if str(value).strip() else "empty"
            raise self.error(
                role, f"is {shown}. It must be true or false, yes or no, or 1 or 0; data.transform can make it that"
            )
        return flag

    def ids(self, role: str) -> list[int]:
        values = self.structure(role) if role in self else []
        if not isinstance(values, list) or not set(map(type, values)) <= {int}:
            raise self.error(role, "must be a flat list of whole numbers")
        return values


@dataclass(frozen=True)
class Columns:
    """The `data.columns` settings of one source."""

    reads: RowKind
    named: Mapping[str, str] = field(default_factory=dict)
    ignored: tuple[str, ...] = ()
    joined: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The columns that are joined into one role, under the name that `named` gives them."""
    keeps_parts: bool = False
    """Whether a message's text parts reach the template one by one, as they do from a processor."""
    are_kept: bool = False
    """Whether the objective's batches have every column."""

    @classmethod
    def from_settings(cls, reads: RowKind, own: Mapping[str, Any], common: Mapping[str, Any]) -> "Columns":
        """Merge a source's `own` settings with the `common` ones. Its roles replace them, and its `ignore` adds to
        them.
        """
        first, second = ({role: name for role, name in each.items() if role != IGNORE} for each in (own, common))
        roles, ignored = first or second, dict.fromkeys([*own.get(IGNORE, ()), *common.get(IGNORE, ())])
        named = {role: name if isinstance(name, str) else " + ".join(name) for role, name in roles.items()}
        joined = {named[role]: names for role, names in roles.items() if not isinstance(names, str)}
        return cls(reads, named, tuple(ignored), joined)

    def is_free(self, name: str) -> bool:
        """Tell whether a column is neither ignored nor joined to another."""
        return normalize_name(name) not in self._taken

    @cached_property
    def _taken(self) -> set[str]:
        return {normalize_name(name) for names in (self.ignored, *self.joined.values()) for name in names}

    @property
    def _named_pairs(self) -> list[tuple[str, str]]:
        return [(role, own) for role, name in self.named.items() for own in self.joined.get(name, [name])]

    @property
    def are_numbered(self) -> bool:
        return bool(self.named) and all(name.isdecimal() for _, name in self._named_pairs)

    def is_usable(self, names: Sequence[str]) -> bool:
        """Tell whether columns of these names fill one of the schemas."""
        present = set(map(normalize_name, names))
        joined = [name for name, parts in self.joined.items() if present.intersection(map(normalize_name, parts))]
        return self._match([*names, *joined]) is not None

    def resolve(self, row: SourceRow) -> RowFields:
        """Give the row's columns their roles, or refuse the row with the settings that would help."""
        row = self._join_columns(row) if self.joined else row
        filled = [name for name, value in row.fields.items() if value is not None]
        match, meant = self._match(filled), self._match(row.fields)
        # Columns that are all null belong to other rows' shape. Half a pair is a fault.
        if match and meant and (match[0] == meant[0] or all(meant[1][role] not in filled for role in meant[0])):
            return RowFields(row, *match, self)
        keys = [repr(str(key)[:40]) + (" (null)" if value is None else "") for key, value in row.fields.items()]
        raise Refusal(f"{row.place}: the row has {list_some(keys, 12) or 'no columns'}. {self._remedy(row)}")

    def check_named(self, source: str, names: Sequence[str]) -> None:
        """Refuse a named column that no row has. Single rows may lack one, but if all do, it is misspelt."""
        for role, name in self._named_pairs:
            if names and normalize_name(name) not in map(normalize_name, names):
                raise Refusal(
                    f"data.columns.{role}={name}, but {source} has no such column. It has {list_some(names, 12)}."
                )

    def _match(self, names: Iterable[str]) -> tuple[Schema, dict[str, str]] | None:
        kept = filter(self.is_free, names) if self._taken else names
        return _match(self.reads, tuple(self.named.items()), tuple(kept))

    def _join_columns(self, row: SourceRow) -> SourceRow:
        """Join with a blank line between the columns, and each entry of a list on a line of its own."""
        values, fields = {normalize_name(name): value for name, value in row.fields.items()}, dict(row.fields)
        for name, parts in self.joined.items():
            given = [(part, value) for part in parts if (value := values.get(normalize_name(part))) is not None]
            lists = [(part, value if isinstance(value, list) else [value]) for part, value in given]
            texts = ["\n".join(_as_text(line, row, part) for line in lines) for part, lines in lists]
            fields |= {name: "\n\n".join(text for text in texts if text.strip())} if given else {}
        return replace(row, fields=fields)

    def _remedy(self, row: SourceRow) -> str:
        if self.is_usable(list(row.fields)):
            return "Fill in what is null, or drop such rows with data.transform."
        if replace(self, ignored=()).is_usable(list(row.fields)):
            return f"It needs one that data.columns.ignore leaves out: {list_some(self.ignored, 12)}."
        if {"role", "content"} <= (present := set(map(normalize_name, row.fields))):
            return 'It is a single message. Put each chat into one row, as {"messages": [...]}.'
        if absent := [role for role, name in self.named.items() if normalize_name(name) not in present]:
            return f"data.columns.{absent[0]}={self.named[absent[0]]} is none of them. {self._suggest_settings(row)}"
        return f"It needs {_NEEDS[self.reads]}. {self._suggest_settings(row)}"

    def _suggest_settings(self, row: SourceRow) -> str:
        """Suggest the longest columns, since short cells are more often labels than the text to learn."""
        if self.reads == "unpaired":
            return self._suggest_label(row)
        lists = [name for name, value in row.fields.items() if value and isinstance(value, list)]
        texts = [name for name, value in row.fields.items() if isinstance(value, str)]
        if self.reads == "pairs":
            roles: Sequence[str] = ("prompt", *PREFERENCE)[-max(2, len(texts)) :]
        else:
            roles = ["prompt"] if self.reads == "prompts" else ["prompt", "completion"] if texts[1:] else ["text"]
        longest = sorted(texts, key=lambda name: -len(row.fields[name]))[: len(roles)]
        guess = dict(zip(roles, (name for name in texts if name in longest), strict=False))
        for name in lists:
            if self.reads != "pairs" and (isinstance(row.fields[name][0], dict) or not guess):
                guess, roles = {"messages" if isinstance(row.fields[name][0], dict) else "input_ids": name}, ()
        if not guess or len(guess) < len(roles):
            return "data.transform can make them from its columns."
        return _naming(guess)

    def _suggest_label(self, row: SourceRow) -> str:
        """Suggest a boolean before a number, which may be the first row's index."""
        flags = [name for name, value in row.fields.items() if _as_flag(value) is not None]
        label = min(flags, key=lambda name: str(row.fields[name])[:1].isdigit(), default=None)
        others = {name: value for name, value in row.fields.items() if name not in flags}
        if Columns("unpaired", self.named).is_usable([*others, "label"]):
            return _naming({"label": label}) if label else "To learn from every row, set train.objective=sft."
        texts = [name for name, value in others.items() if isinstance(value, str | list)]
        longest = sorted(texts, key=lambda name: -len(str(others[name])))[:2]
        if not (label and longest[1:]):
            return "data.transform can make them from its columns."
        prompt, completion = sorted(longest, key=texts.index)
        return _naming({"prompt": prompt, "completion": completion, "label": label})


def _naming(columns: Mapping[str, str]) -> str:
    words = (shlex.quote(f"data.columns.{role}={name}") for role, name in columns.items())
    return f"Name its columns, as with {' '.join(words)}"


def _as_flag(value: Any) -> bool | None:
    """A table has 1.0 for 1 once its column has had a gap."""
    try:
        return _BOOLEAN.validate_python(re.sub(r"^([01])[.,]0+$", r"\1", str(value).strip()))
    except ValidationError:
        return None


def _as_text(value: Any, row: SourceRow, column: str) -> str:
    if isinstance(value, FloatLiteral):
        return value.literal
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, str | int | Decimal) or (isinstance(value, float) and isfinite(value)):
        return str(value)
    what = value if isinstance(value, float) else f"of type {type(value).__name__}"
    raise Refusal(f"{row.place}: `{column}` is {what}. It must be text; data.transform can make it that.")


def normalize_name(name: object) -> str:
    return str(name).strip().lower()


@lru_cache(maxsize=256)
def _match(
    reads: RowKind, named: tuple[tuple[str, str], ...], names: tuple[str, ...]
) -> tuple[Schema, dict[str, str]] | None:
    """Return the first schema that these columns fill, and the column of each role."""
    present, given = {normalize_name(name): name for name in reversed(names)}, {}
    for role, name in named:
        if column := name if name in names else present.get(normalize_name(name)):
            given[role] = column
    free = {plain: name for plain, name in present.items() if name not in given.values()}
    if {"instruction", "input"} <= free.keys() and "instruction" not in dict(named):
        given = {"input": free.pop("input")} | given  # it is then no prompt by itself
    if {"role", "content"} <= free.keys():
        del free["content"]  # a single message is no document
    found = {role: free[name] for role, own in COLUMN_NAMES.items() for name in reversed(own) if name in free}
    found = {role: name for role, name in found.items() if role not in dict(named)} | given
    deciding = dict(named).keys() - {"label"} or dict(named).keys()  # many schemas have a label
    wanted = [schema for schema in _SCHEMAS[reads] if deciding & set(schema)]
    may_be_pair = reads == "unpaired" and wanted and not dict(named).keys() & {"completion", "output", "label"}
    if may_be_pair or (wanted == [("prompt", "completion")] and "completion" not in found):
        wanted.append(PREFERENCE)
    schema = next((schema for schema in wanted or _SCHEMAS[reads] if found.keys() >= set(schema)), None)
    if not (schema or wanted) and "images" in found:
        for name, role in _LAST_RESORTS.items():
            if name in free and (role,) in _SCHEMAS[reads]:
                return (role,), found | {role: free[name]}
    # A named prompt that the row lacks would leave the pair without one.
    return (schema, found) if schema and not (schema == PREFERENCE and "prompt" in dict(named).keys() - given) else None
