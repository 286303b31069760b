"""Rows with a prompt and two completions, of which one is preferred."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from plait.data.batch import NO_TARGET
from plait.data.records import Ids, Pair, fields_of, ids_in, read_rows, text_in, unknown_shape
from plait.data.tokens import tokenize
from plait.errors import Refusal

_SIDES = ("chosen", "rejected")


def read_preferences(path: Path, tokenizer: Any | None, with_eos: bool) -> Iterator[tuple[Ids, ...]]:
    """Each as the chosen row and the rejected one, tokenized as a prompt and its completion are."""
    records = [record for place, row in read_rows(path) for record in _records(place, row)]
    rows = (
        row if with_eos or isinstance(record, Ids) else Ids(row.place, row.input_ids[:-1], row.labels[:-1])
        for record, row in zip(records, tokenize(records, tokenizer, block_length=0), strict=True)
    )
    for pair in zip(rows, rows, strict=True):
        if not all(row.input_ids for row in pair):
            raise Refusal(f"{pair[0].place}: a completion and its prompt are both empty. Fill or remove the row.")
        yield pair


def _records(place: str, row: dict[str, Any]) -> list[Ids | Pair]:
    fields = fields_of(row)
    if all(f"{side}_ids" in fields for side in _SIDES):
        before = ids_in(place, fields, "prompt_ids") if "prompt_ids" in fields else []
        sides = [ids_in(place, fields, f"{side}_ids") for side in _SIDES]
        return [Ids(place, before + own, [NO_TARGET] * len(before) + own) for own in sides]
    if not all(side in fields for side in _SIDES):
        raise unknown_shape(place, row, "`prompt`, `chosen` and `rejected`")
    prompt = next((text_in(place, fields, key) for key in ("prompt", "question") if key in fields), "")
    return [Pair(place, prompt, text_in(place, fields, side)) for side in _SIDES]
