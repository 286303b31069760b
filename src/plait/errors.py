"""plait's errors, and the wording that its messages share."""

import difflib
import errno
import os
import re
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import dropwhile
from typing import Any

INTERRUPTED = 130
"""The exit code after Ctrl-C."""

HIDDEN = "<hidden>"

_ORIGIN = "Raised on rank "
_API_KEY = re.compile(r"\b(hf_|gh[pousr]_|sk-(\w+-){0,2})[^\W_]{16}[\w-]*", re.ASCII)


class PlaitError(Exception):
    """A failure that plait can explain. The command prints the message alone and exits with 1."""

    def __init__(self, message: object = "", *details: object) -> None:
        """Messages quote what users have typed, and end up in the logs of jobs that others read."""
        super().__init__(without_secrets(message) if isinstance(message, str) else message, *details)


class Refusal(PlaitError, ValueError):
    """Input that cannot run. The message names the cause and a remedy; the command exits with 2."""


class Undecided(Refusal):
    """Part of a data source would be left out, and no setting says that it may be."""

    source: tuple[str, int] | None = None
    """The setting, `data.train` or `data.eval`, and the source's place in its list."""

    def __init__(self, message: str, leaving_out: Mapping[str, Any]) -> None:
        """`leaving_out` has the settings that would allow it: `path`, as a list of files; `split`; or `ignore`."""
        super().__init__(message, leaving_out)
        self.leaving_out = leaving_out

    def __str__(self) -> str:
        return str(self.args[0])


class RankLost(PlaitError):
    """A rank has died or hangs. The same run may well succeed on another try."""


def without_secrets(text: str) -> str:
    """Hide API keys, and the logins and queries of addresses."""
    return _API_KEY.sub(HIDDEN, re.sub(r"\S+", lambda word: _without_login(word[0]), text))


def _without_login(word: str) -> str:
    if not (slashes := re.search(":/+", word)):  # an address that was taken for a path has only one
        user, _, rest = word.partition(":")
        is_login = user[-1:].isalnum() and re.match("[^/]+@", rest)
        return f"{user}:{HIDDEN}@{rest.rpartition('@')[2]}" if is_login else word
    scheme, rest = word[: slashes.end()], word[slashes.end() :]
    if "@" in rest and re.match("[^/]*[:@]", rest):
        rest = f"{HIDDEN}@{rest.rpartition('@')[2]}"
    elif re.match(r"[^/:\[]*:\d*[^\d/?'\"`.,:;)\]]", rest):  # this is no port, but a password that was cut short
        rest = HIDDEN
    address, _, query = rest.partition("?")
    return scheme + (f"{address}?{HIDDEN}" if "=" in query else rest)


@contextmanager
def explain_write_errors(what: str, place: object) -> Iterator[None]:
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
    """List the known words that are most like `word`, for a message."""
    return ", ".join(difflib.get_close_matches(word, list(known), n=most, cutoff=cutoff))


def _letters(word: str) -> str:
    return re.sub("[-_]", "", word.lower())


def is_misspelt(word: str, known: str) -> bool:
    """Return whether two words differ only by case, dashes, or one letter that is wrong, missing, extra or swapped."""
    one, other = _letters(word), _letters(known)
    if one[:1] != other[:1]:  # as in bos and eos
        return False
    for _ in range(2):  # their common start, and then their common end
        shared = len(os.path.commonprefix([one, other]))  # noqa: RUF071
        one, other = one[shared:][::-1], other[shared:][::-1]
    return max(len(one), len(other)) < 2 or (len(one) == 2 and one == other[::-1])


def did_you_mean(word: str, known: Iterable[str], prefix: str = "") -> str:
    """Return a suggestion to end a message with, or nothing if `word` is no misspelling of a known one."""
    near = [own for own in dict.fromkeys(known) if is_misspelt(word, own)]
    meant = [prefix + own for own in [own for own in near if _letters(own) == _letters(word)] or near]
    return f" Did you mean {' or '.join(meant)}?" if meant else ""


def list_some(names: Sequence[str], most: int = 4) -> str:
    """List the first few of `names`, and say how many more there are."""
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


_HIDDEN = re.compile(
    "(\U0001f3f4[\U000e0030-\U000e007a]{3,7}\U000e007f)"  # a region's flag is spelt in tags
    "|[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff\u2028-\u202e\u2066-\u206f\ufff9-\ufffb\U000e0000-\U000e007f]"
)


def printable(text: str) -> str:
    """Escape the characters that would steer a terminal, or reorder or hide text. Messages quote users' files."""
    return _HIDDEN.sub(lambda found: found[1] or ascii(found[0])[1:-1], text)


def note_origin(copy: BaseException, error: BaseException, rank: int) -> None:
    """Add the rank and traceback of `error` to its copy as a note, since a traceback doesn't survive pickling."""
    copy.add_note(f"{_ORIGIN}{rank}:\n{format_traceback(error)}")


def has_origin(error: BaseException) -> bool:
    """Return whether `error` is the copy of another process's error."""
    return any(note.startswith(_ORIGIN) for note in getattr(error, "__notes__", ()))


def format_traceback(error: BaseException) -> str:
    """Format an error with its traceback. For a copy that is the original's, not that of how it was passed on."""
    if has_origin(error):
        return "\n".join(dropwhile(lambda note: not note.startswith(_ORIGIN), error.__notes__))
    return "".join(traceback.format_exception(error)).rstrip()


def is_out_of_memory(error: BaseException) -> bool:
    """torch's CPU allocator and CUDA's libraries raise a plain `RuntimeError`, so only the text tells."""
    return isinstance(error, MemoryError) or "memory" in str(error)


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message, and the second too if the first ends in a colon."""
    return re.sub(r":\s*\n\s*", ": ", str(error).strip(), count=1).partition("\n")[0] or type(error).__name__
