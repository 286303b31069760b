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
    "system": ("system", "system_prompt"),
    "tools": ("tools",),
    "chat_template_kwargs": ("chat_template_kwargs",),
    "instruction": ("instruction",),
    "input": ("input", "context"),
    "output": ("output", "response"),
    "prompt": ("prompt", "question", "inputs", "input", "query", "problem", "instruction"),
    "completion": ("completion", "answer", "targets", "target", "response", "output", "outputs", "solution"),
    "chosen": ("chosen",),
    "rejected": ("rejected",),
    "text": ("text", "content", "document"),
}
"""For each role the names that columns have it by, the first before the others."""

PREFERENCE, PREFERENCE_IDS = ("chosen", "rejected"), ("chosen_ids", "rejected_ids")
_SHAPES: dict[Reads, list[Shape]] = {
    "examples": [
        *(("input_ids",), ("messages",), ("instruction", "output"), ("prompt", "completion"), ("text",)),
        *(PREFERENCE_IDS, PREFERENCE),
    ],
    "pairs": [PREFERENCE_IDS, PREFERENCE],
    "prompts": [("input_ids",), ("messages",), ("instruction",), ("prompt",), ("text",)],
}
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

    def __contains__(self, role: str) -> bool:
        return role in self.names

    def wrong(self, role: str, problem: str) -> Refusal:
        return Refusal(f"{self.row.place}: `{self.names[role]}` {problem}.")

    def value(self, role: str) -> Any:
        return self.row.fields[self.names[role]] if role in self else None

    def text(self, role: str) -> str:
        """Empty, if the row has none."""
        text = self.value(role) if role in self else ""
        if not isinstance(text, str):
            raise self.wrong(
                role, f"is of type {type(text).__name__}. It must be text; data.transform can make it that"
            )
        return text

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

    @property
    def are_numbered(self) -> bool:
        return bool(self.named) and all(name.isdecimal() for name in self.named.values())

    def fit(self, names: Sequence[str]) -> bool:
        return self._match(names) is not None

    def of(self, row: Row) -> Fields:
        if match := self._match(name for name, value in row.fields.items() if value is not None):
            return Fields(row, *match)
        keys = [repr(str(key)[:40]) + (" (null)" if value is None else "") for key, value in row.fields.items()]
        raise Refusal(f"{row.place}: the row has {some(keys, 12) or 'no columns'}. {self._remedy(row)}")

    def _match(self, names: Iterable[str]) -> tuple[Shape, dict[str, str]] | None:
        return _match(self.reads, tuple(self.named.items()), tuple(names))

    def _remedy(self, row: Row) -> str:
        if self.fit(list(row.fields)):
            return "Fill in what is null, or drop such rows with data.transform."
        present = set(map(_plain, row.fields))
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
    found = {role: free[name] for role, own in NAMES.items() for name in reversed(own) if name in free}
    found = {role: name for role, name in found.items() if role not in dict(named)} | given
    wanted = [shape for shape in _SHAPES[reads] if dict(named).keys() & set(shape)]
    if wanted == [("prompt", "completion")] and "completion" not in found:
        wanted.append(PREFERENCE)
    shape = next((shape for shape in wanted or _SHAPES[reads] if found.keys() >= set(shape)), None)
    # A named prompt that the row lacks would leave the pair without one.
    return (shape, found) if shape and not (shape == PREFERENCE and "prompt" in dict(named).keys() - given) else None
