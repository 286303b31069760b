"""Which of a row's columns plays which part: as `data.columns` says, or else by its name."""

import json
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal

from plait.data.files.row import Row
from plait.errors import Refusal, some

Reads = Literal["examples", "pairs", "prompts"]
Shape = tuple[str, ...]
"""The roles that a row must have."""

NAMES = {
    **{role: (role,) for role in ("input_ids", "labels", "attention_mask", "prompt_ids", "chosen_ids", "rejected_ids")},
    "messages": ("messages", "conversations", "conversation", "chat"),
    "completion_mask": ("completion_mask", "assistant_masks"),
    "history": ("history",),
    "system": ("system", "system_prompt"),
    "tools": ("tools",),
    "chat_template_kwargs": ("chat_template_kwargs",),
    "instruction": ("instruction",),
    "input": ("input", "context"),
    "output": ("output", "response"),
    "prompt": ("prompt", "question", "inputs", "input", "query", "problem"),
    "completion": ("completion", "answer", "targets", "target", "response", "output", "outputs", "solution"),
    "chosen": ("chosen",),
    "rejected": ("rejected",),
    "text": ("text", "content", "document"),
}
"""For each role the names that columns have it by, the first before the others."""

IGNORE = "ignore"

PREFERENCE, PREFERENCE_IDS = ("chosen", "rejected"), ("chosen_ids", "rejected_ids")
_SHAPES: dict[Reads, list[Shape]] = {
    "examples": [
        *(("input_ids",), ("messages",), ("instruction", "output"), ("prompt", "completion")),
        *(("instruction", "completion"), ("text",), PREFERENCE_IDS, PREFERENCE),
    ],
    "pairs": [PREFERENCE_IDS, PREFERENCE],
    "prompts": [("input_ids",), ("messages",), ("instruction",), ("prompt",), ("text",)],
}
_OF_A_PROMPT = ("system", "tools", "history", "instruction", "input")
_NEEDS = {
    "examples": "`text`, `messages`, `input_ids`, `prompt` and `completion`, or `instruction` and `output`",
    "pairs": "`prompt`, `chosen` and `rejected`",
    "prompts": "a prompt, as `prompt`, `messages` or `input_ids`",
}


@dataclass(frozen=True)
class Fields:
    """A row's values by their roles."""

    row: Row
    shape: Shape
    names: Mapping[str, str]
    columns: "Columns"
    _read: set[str] = field(default_factory=set)

    @property
    def unread(self) -> list[str]:
        """The columns that look like part of a prompt, but have gone into none."""
        unread = {self.names[role] for role in _OF_A_PROMPT if role in self} - self._read
        return [name for name in unread if self.row.fields[name]]

    def ignores(self, name: str) -> bool:
        """Whether `data.columns.ignore` has this column, or this key of a message."""
        return self.columns.ignores(name)

    def __contains__(self, role: str) -> bool:
        return role in self.names

    def wrong(self, role: str, problem: str) -> Refusal:
        return Refusal(f"{self.row.place}: `{self.names[role]}` {problem}.")

    def value(self, role: str) -> Any:
        if role not in self:
            return None
        self._read.add(self.names[role])
        return self.row.fields[self.names[role]]

    def text(self, role: str) -> str:
        """Empty, if the row has none."""
        text = self.value(role) if role in self else ""
        if type(text) is not int and not isinstance(text, str):
            raise self.wrong(
                role, f"is of type {type(text).__name__}. It must be text; data.transform can make it that"
            )
        return str(text)

    def structure(self, role: str) -> Any:
        """A table's cell holds lists and mappings as JSON."""
        if not isinstance(value := self.value(role), str):
            return value
        try:
            return json.loads(value) if value.strip() else None
        except (ValueError, RecursionError):
            raise self.wrong(role, f"is the text {value[:40]!r}. It must be a list or a mapping, or JSON") from None

    def ids(self, role: str) -> list[int]:
        values = self.structure(role) if role in self else []
        if not isinstance(values, list) or not set(map(type, values)) <= {int}:
            raise self.wrong(role, "must be a flat list of whole numbers")
        return values


@dataclass(frozen=True)
class Columns:
    reads: Reads
    named: Mapping[str, str] = field(default_factory=dict)
    ignored: tuple[str, ...] = ()

    @classmethod
    def as_set(cls, reads: Reads, own: Mapping[str, Any], common: Mapping[str, Any]) -> "Columns":
        """The roles that a source names replace those of `data.columns`. What either ignores is ignored."""
        first, second = ({role: name for role, name in each.items() if role != IGNORE} for each in (own, common))
        return cls(reads, first or second, tuple(dict.fromkeys([*own.get(IGNORE, ()), *common.get(IGNORE, ())])))

    def ignores(self, name: str) -> bool:
        return _plain(name) in map(_plain, self.ignored)

    @property
    def are_numbered(self) -> bool:
        return bool(self.named) and all(name.isdecimal() for name in self.named.values())

    def fit(self, names: Sequence[str]) -> bool:
        return self._match(names) is not None

    def of(self, row: Row) -> Fields:
        filled = [name for name, value in row.fields.items() if value is not None]
        match, meant = self._match(filled), self._match(row.fields)
        # Columns that are all null belong to other rows' shape. Half a pair is a fault.
        if match and meant and (match[0] == meant[0] or all(meant[1][role] not in filled for role in meant[0])):
            return Fields(row, *match, self)
        keys = [repr(str(key)[:40]) + (" (null)" if value is None else "") for key, value in row.fields.items()]
        raise Refusal(f"{row.place}: the row has {some(keys, 12) or 'no columns'}. {self._remedy(row)}")

    def check_named(self, source: str, names: Sequence[str]) -> None:
        """A single row may lack a column that it can do without, but if all do, its name is misspelt."""
        for role, name in self.named.items() if names else ():
            if _plain(name) not in map(_plain, names):
                raise Refusal(f"data.columns.{role}={name}, but {source} has no such column. It has {some(names, 12)}.")

    def _match(self, names: Iterable[str]) -> tuple[Shape, dict[str, str]] | None:
        kept = (name for name in names if not self.ignores(name)) if self.ignored else names
        return _match(self.reads, tuple(self.named.items()), tuple(kept))

    def _remedy(self, row: Row) -> str:
        if self.fit(list(row.fields)):
            return "Fill in what is null, or drop such rows with data.transform."
        if {"role", "content"} <= (present := set(map(_plain, row.fields))):
            return 'It is a single message. Put each chat into one row, as {"messages": [...]}.'
        if absent := [role for role, name in self.named.items() if _plain(name) not in present]:
            return f"data.columns.{absent[0]}={self.named[absent[0]]} is none of them. {self._guess(row)}"
        return f"It needs {_NEEDS[self.reads]}. {self._guess(row)}"

    def _guess(self, row: Row) -> str:
        """Short cells are more often labels than what there is to learn."""
        lists = [name for name, value in row.fields.items() if value and isinstance(value, list)]
        texts = [name for name, value in row.fields.items() if isinstance(value, str)]
        if self.reads == "pairs":
            roles: Sequence[str] = ("prompt", *PREFERENCE)[-max(2, len(texts)) :]
        else:
            roles = ["prompt"] if self.reads == "prompts" else ["prompt", "completion"] if texts[1:] else ["text"]
        longest = sorted(texts, key=lambda name: -len(row.fields[name]))[: len(roles)]
        guess = dict(zip(roles, (name for name in texts if name in longest), strict=False))
        for name in lists if self.reads != "pairs" else ():
            if isinstance(row.fields[name][0], dict) or not guess:
                guess, roles = {"messages" if isinstance(row.fields[name][0], dict) else "input_ids": name}, ()
        if not guess or len(guess) < len(roles):
            return "data.transform can make them from its columns."
        words = (shlex.quote(f"data.columns.{role}={name}") for role, name in guess.items())
        return f"Name its columns, as with {' '.join(words)}"


def _plain(name: object) -> str:
    return str(name).strip().lower()


@lru_cache(maxsize=256)
def _match(
    reads: Reads, named: tuple[tuple[str, str], ...], names: tuple[str, ...]
) -> tuple[Shape, dict[str, str]] | None:
    present, given = {_plain(name): name for name in reversed(names)}, {}
    for role, name in named:
        if column := name if name in names else present.get(_plain(name)):
            given[role] = column
    free = {plain: name for plain, name in present.items() if name not in given.values()}
    if {"instruction", "input"} <= free.keys() and "instruction" not in dict(named):
        given = {"input": free.pop("input")} | given  # it is then no prompt by itself
    if {"role", "content"} <= free.keys():
        del free["content"]  # a single message is no document
    found = {role: free[name] for role, own in NAMES.items() for name in reversed(own) if name in free}
    found = {role: name for role, name in found.items() if role not in dict(named)} | given
    wanted = [shape for shape in _SHAPES[reads] if dict(named).keys() & set(shape)]
    if wanted == [("prompt", "completion")] and "completion" not in found:
        wanted.append(PREFERENCE)
    shape = next((shape for shape in wanted or _SHAPES[reads] if found.keys() >= set(shape)), None)
    # A named prompt that the row lacks would leave the pair without one.
    return (shape, found) if shape and not (shape == PREFERENCE and "prompt" in dict(named).keys() - given) else None
