"""Quoting a config's text in a message."""

from typing import Any

_MOST_CHARACTERS = 200


def quoted(value: Any) -> str:
    """One short line without control characters, so that it can't pass for a remark or steer the terminal."""
    text = str(value)
    text = (
        text if len(text) <= _MOST_CHARACTERS else f"{text[: _MOST_CHARACTERS // 2]}...{text[-_MOST_CHARACTERS // 2 :]}"
    )
    return text if text and text.isprintable() else repr(text)
