"""plait's errors, and the wording that its messages share."""

import difflib
import errno
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

INTERRUPTED = 130
"""The exit code after Ctrl-C."""


class PlaitError(Exception):
    """A failure that plait can explain. The command prints the message alone and exits with 1."""


class Refusal(PlaitError, ValueError):
    """Input that cannot run. The message names the cause and a remedy; the command exits with 2."""


class Undecided(Refusal):
    """Part of a data source would be left out, and no setting says that it may be."""

    def __init__(self, message: str, leaving_out: Mapping[str, Any]) -> None:
        """`leaving_out` has the source's settings that do say so: `path`, as a list of files; `split`; or `ignore`."""
        super().__init__(message, leaving_out)
        self.leaving_out = leaving_out

    def __str__(self) -> str:
        return str(self.args[0])


class RankLost(PlaitError):
    """A rank has died or hangs. The same run may well succeed on another try."""


@contextmanager
def writing(what: str, place: object) -> Iterator[None]:
    """Explain a write that the system refuses."""
    try:
        yield
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "Make room there" if is_full else "Check that this place can be written to"
        raise PlaitError(
            f"{what} couldn't be written to {place}: {error.strerror or error}. What was there before is kept. "
            f"{remedy}, and try again."
        ) from error


def nearest(word: str, known: Iterable[str], most: int = 1, cutoff: float = 0) -> str:
    """The known words that are most like `word`, ready for a message."""
    return ", ".join(difflib.get_close_matches(word, list(known), n=most, cutoff=cutoff))


def some(names: Sequence[str], most: int = 4) -> str:
    """The first few of `names`, and how many more there are."""
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def printable(text: str) -> str:
    """Messages quote users' files, and models write what they like. Their escape codes must not reach the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], text)


def first_line(error: BaseException) -> str:
    """With the next one, if it only announces that."""
    return re.sub(r":\s*\n\s*", ": ", str(error).strip(), count=1).partition("\n")[0] or type(error).__name__
