"""What every reader yields, and the limits on it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from plait.errors import Refusal
from plait.limits import ROW_CHARACTERS, ROW_VALUES

Knows = Callable[[Sequence[str]], bool]  # whether training rows can be made from columns of these names


@dataclass(frozen=True)
class SourceRow:
    place: str  # for messages: "train.jsonl, line 3"
    fields: dict[str, Any]
    share: float  # how much of the source has been read, roughly, from 0 to 1
    lead_in: str | None = None  # in a later piece of a plain text: the last word of the piece before
    goes_on: bool = False  # another piece of the same plain text follows


def row_too_large(
    place: str, remedy: str = "Split it into smaller rows, or save long documents as .txt files."
) -> Refusal:
    limit = f"{ROW_CHARACTERS // 2**20} MiB or {ROW_VALUES:,} values"
    return Refusal(f"{place}: the row is larger than the limit of {limit}. {remedy}")
