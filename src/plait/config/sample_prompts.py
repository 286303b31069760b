"""The value of `train.sample_prompts`: a list of texts, chats, rows and files."""

import os
from typing import Annotated, Any

from pydantic import BeforeValidator, JsonValue

from plait.config.data_formats import file_format
from plait.config.values import absolute_if_folder, one_or_many


def is_prompt_file(entry: Any) -> bool:
    """A sentence that merely ends in a file's name is a prompt."""
    if not isinstance(entry, str) or "\n" in entry:
        return False
    # These two don't raise for a text that is too long for a path, or has a NUL.
    exists = os.path.isfile(os.path.expanduser(entry))  # noqa: PTH111, PTH113
    is_one_word = len(entry.split()) == 1
    return (
        (exists or is_one_word or entry.startswith("/"))
        if file_format(entry)
        else exists and is_one_word and "." in entry
    )


def _entries(value: Any) -> Any:
    entries = one_or_many(value)
    if entries and all(isinstance(entry, dict) and "role" in entry for entry in entries):
        entries = [entries]  # they are the messages of one chat
    return [_entry(entry) for entry in entries]


def _entry(entry: Any) -> Any:
    """Paths become absolute, since a stored recipe must mean the same from any working folder."""
    entry = os.fspath(entry) if isinstance(entry, os.PathLike) else entry
    if is_prompt_file(entry):
        return os.path.abspath(os.path.expanduser(entry))  # noqa: PTH100, PTH111
    if isinstance(entry, dict):
        return {key: _pictures(value) if key in ("image", "images") else value for key, value in entry.items()}
    if not isinstance(entry, list) and not (isinstance(entry, str) and entry.strip()):
        raise ValueError(f"{entry!r} is no prompt. Each is a text in quotes, a list of messages, a row, or a file")
    return entry


def _pictures(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [*map(_pictures, value)]
    is_path = isinstance(value, str | os.PathLike) and os.path.isfile(os.path.expanduser(value))  # noqa: PTH111, PTH113
    return absolute_if_folder(os.fspath(value)) if is_path else value


SamplePromptEntries = Annotated[list[JsonValue], BeforeValidator(_entries)]
