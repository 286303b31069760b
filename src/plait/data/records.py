"""Reading a JSONL file into records of the shapes that plait knows, each with the place it came from."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from plait.errors import Refusal, some

_PAIRS = (("prompt", "completion"), ("question", "answer"), ("inputs", "targets"))
_SHAPES = "`input_ids`, `text`, or " + ", ".join(f"`{prompt}` and `{completion}`" for prompt, completion in _PAIRS)


@dataclass(frozen=True)
class Ids:
    place: str
    input_ids: list[int]
    labels: list[int]


@dataclass(frozen=True)
class Pair:
    place: str
    prompt: str
    completion: str


@dataclass(frozen=True)
class Document:
    place: str
    text: str


Record = Ids | Pair | Document


def read_records(path: Path) -> Iterator[Record]:
    return (_record(place, row) for place, row in read_rows(path))


def read_rows(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    # Undecodable bytes become lone surrogates, which `text_in` refuses with their line.
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as lines:
        for number, line in enumerate(lines, start=1):
            if line.strip():
                place = f"{path}, line {number}"
                yield place, _parse(place, line)


def _parse(place: str, line: str) -> dict[str, Any]:
    if "\0" in line:
        raise Refusal(f"{place}: this isn't UTF-8 text. Save the file as JSONL in UTF-8, uncompressed.")
    try:
        row = json.loads(line)
    except (ValueError, RecursionError) as error:
        if line.strip() in ("[", "{", "[{"):
            raise Refusal(
                f"{place}: this is JSON spread over lines. Save it as JSONL, as `jq -c '.[]'` does."
            ) from None
        cause = f"{error.msg} at column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
        raise Refusal(f"{place}: not JSON ({cause}). The file must be JSONL: one whole object on each line.") from None
    if not isinstance(row, dict):
        raise Refusal(f"{place}: a JSON {type(row).__name__}. The file must be JSONL: one object on each line.")
    return row


def _record(place: str, row: dict[str, Any]) -> Record:
    fields = fields_of(row)
    if "input_ids" in fields:
        return _ids(place, fields)
    for prompt, completion in _PAIRS:
        if prompt in fields and completion in fields:
            return Pair(place, text_in(place, fields, prompt), text_in(place, fields, completion))
    if "text" in fields:
        return Document(place, text_in(place, fields, "text"))
    is_preference = {"chosen", "rejected"} <= fields.keys()
    raise unknown_shape(place, row, "train.objective=dpo or train.objective=reward" if is_preference else _SHAPES)


def fields_of(row: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in row.items() if value is not None}


def unknown_shape(place: str, row: dict[str, Any], needed: str) -> Refusal:
    keys = [repr(key[:40]) + (" (null)" if value is None else "") for key, value in row.items()]
    return Refusal(f"{place}: the row has {some(keys, 8) or 'no keys'}. It needs {needed}.")


def text_in(place: str, fields: dict[str, Any], key: str) -> str:
    text = fields[key]
    if not isinstance(text, str):
        raise Refusal(f"{place}: `{key}` is a JSON {type(text).__name__}; it must be text, in quotes.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise Refusal(f"{place}: `{key}` isn't valid UTF-8. Save the file in UTF-8.") from None
    return text


def ids_in(place: str, fields: dict[str, Any], key: str) -> list[int]:
    values = fields[key]
    if not isinstance(values, list) or any(type(value) is not int for value in values):
        raise Refusal(f"{place}: `{key}` must be a flat list of whole numbers.")
    return values


def _ids(place: str, fields: dict[str, Any]) -> Ids:
    lists = {key: ids_in(place, fields, key) for key in ("input_ids", "labels", "attention_mask") if key in fields}
    for key, values in lists.items():
        if len(values) != len(lists["input_ids"]):
            raise Refusal(
                f"{place}: `{key}` has {len(values)} entries and `input_ids` {len(lists['input_ids'])}. "
                "They must be equally long; labels are unshifted, with -100 for no target."
            )
    ids = lists["input_ids"]
    real = [column for column, mark in enumerate(lists.get("attention_mask", [1] * len(ids))) if mark]
    labels = lists.get("labels", ids)
    return Ids(place, [ids[column] for column in real], [labels[column] for column in real])
