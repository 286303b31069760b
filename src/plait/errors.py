"""plait's two errors, and the wording that its messages share."""

import difflib
from collections.abc import Iterable, Sequence


class PlaitError(Exception):
    """A failure that plait can explain. The command prints the message alone and exits with 1."""


class Refusal(PlaitError, ValueError):
    """Input that cannot run. The message names the cause and a remedy; the command exits with 2."""


def nearest(word: str, known: Iterable[str], most: int = 1) -> str:
    """The known words that are most like `word`, ready for a message."""
    return ", ".join(difflib.get_close_matches(word, list(known), n=most, cutoff=0))


def some(names: Sequence[str], most: int = 4) -> str:
    """The first few of `names`, and how many more there are."""
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
