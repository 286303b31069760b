"""A plain text as one document, in pieces that can be tokenized apart."""

import re
from collections.abc import Iterator

from plait.data.readers.files import DataFile, SourceRow

PIECE_SIZE = 100_000
_LONGEST_LEAD_IN = 64
# Each matches up to the last place of its kind. No token spans the first kind; the others serve text without spaces.
_CUTS = [re.compile(f"(?s).*{cut}") for cut in (r"\w(?= \w)", r"\S\n(?=\w)", r"\w(?=[^\w\s])", r"\S(?=\s)")]


def prose_rows(file: DataFile) -> Iterator[SourceRow]:
    with file.text() as text:
        rest, line, lead_in = "", 1, None
        while True:
            rest += text.read(PIECE_SIZE + 1 - len(rest))
            goes_on = len(rest) > PIECE_SIZE
            cut = _cut(rest) if goes_on else len(rest)
            piece, rest = rest[:cut], rest[cut:]
            file.refuse_nul(piece, line)
            if goes_on or lead_in or piece.strip():
                yield SourceRow(file.line(line), {"text": piece}, text.share(), lead_in, goes_on)
            if not goes_on:
                return
            line += piece.count("\n")
            tail = piece[-_LONGEST_LEAD_IN:]
            lead_in = (re.findall(r"\S+\s*", tail) or [tail])[-1]


def _cut(text: str) -> int:
    return next((match.end() for cut in _CUTS if (match := cut.match(text))), PIECE_SIZE)
