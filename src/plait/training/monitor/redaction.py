"""Removes secrets and the user's folders from what goes into a model card, a report or a logger."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from plait.config.recipe import unused_sections
from plait.config.sample_prompts import is_prompt_file
from plait.errors import HIDDEN, without_secrets

_OPEN_SECTIONS = ("objective.", "generate.", "tokenizer.template_kwargs.")
"""Their keys are the user's own, so any value may be a secret, whatever it is called."""
_TOKENS = ("tokenizer.add_tokens", "tokenizer.eos_token", "generate.stop_strings")
"""A token such as `/think` is no path."""
_PROMPTS = "train.sample_prompts"
_NAME_OF_SECRET = re.compile(r"(^|[._-])(\w*key|token|secret|pass(wd|word|phrase|code)?|pin|auth)$", re.IGNORECASE)
_LEAST_SECRET_NUMBER = 10**5
_SHORTEST_SECRET = 4
"""Shorter text turns up in any message by chance."""
_ADDRESS = re.compile(r"(?<![\w+.-])[\w+.-]+://[^\s'\"<>]*")
_FOLDERS = re.compile(r"(?<![\w<*/])(~|\.\.?)?/+([^\s/'\"]+/+)+")
_LIKE_A_KEY = re.compile(r"(?<![\w-])(?=[\w-]*[^\W_]{16})(?=sk-|hf_|gh._|([a-zA-Z_-]*\d){3})[\w-]+", re.ASCII)
_LONGEST_MESSAGE = 2000
_KEY_OF_TEXT = re.compile(r"(^|_)(tokens?|content|stop_strings|template|id2label)$")
"""In a model's configs, a token or a label such as `/Arts/Music` is no path."""


def redact_recipe(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the part of a recipe that may be shared. It takes plain data, which may come from an old checkpoint."""
    unused = unused_sections(recipe, recipe.get("train", {}).get("objective", "sft"))
    return {section: _redact(section, values) for section, values in recipe.items() if section not in unused}


def without_paths(config: Any) -> Any:
    """Returns a model's config with `None` for each absolute path, and for each address that has a secret."""
    if isinstance(config, dict):
        return {key: inner if _KEY_OF_TEXT.search(key) else without_paths(inner) for key, inner in config.items()}
    if isinstance(config, list):
        return list(map(without_paths, config))
    is_private = isinstance(config, str) and (re.match(r"~?/[^/]+/.", config) or without_secrets(config) != config)
    return None if is_private else config


def redact_message(message: str, recipe: Mapping[str, Any]) -> str:
    """Redacts an error message, which may quote whatever the recipe or the environment gave the code that failed."""
    return _without_patterns(_without_private(message, recipe)[:_LONGEST_MESSAGE], has_folders=True)


def redact_prompt(prompt: str, recipe: Mapping[str, Any]) -> str:
    """A template that is hidden may have written its system prompt into the text."""
    key, template = "tokenizer.chat_template", recipe.get("tokenizer", {}).get("chat_template")
    return HIDDEN if _redact(key, template) == HIDDEN else redact_completion(prompt, [], recipe)


def redact_completion(text: str, results: Iterable[str], recipe: Mapping[str, Any]) -> str:
    """A tool's result may be an error message. Elsewhere, what looks like a folder may be a formula or a tag."""
    for result in sorted(set(results), key=len, reverse=True):
        text = text.replace(result, _without_patterns(_without_private(result, recipe), has_folders=True))
    return _without_patterns(_without_private(text, recipe), has_folders=False)


def _without_private(text: str, recipe: Mapping[str, Any]) -> str:
    private = {
        form: replacement
        for own, replacement in _private_parts(recipe)
        for line in own.splitlines()
        for form in (line, repr(line)[1:-1])
        if len(form) >= _SHORTEST_SECRET
    }
    for own in sorted(private, key=len, reverse=True):
        text = text.replace(own, private[own])
    return text


def _without_patterns(text: str, has_folders: bool) -> str:
    text = _ADDRESS.sub(lambda found: _last_part(found[0]), text)
    return _LIKE_A_KEY.sub(HIDDEN, _FOLDERS.sub("", text) if has_folders else text)


def _redact(key: str, value: Any) -> Any:
    if key in _TOKENS:
        return value
    if key == _PROMPTS and isinstance(value, list | tuple):  # a model card has no samples, so it has no prompts either
        return [_last_part(entry) if _is_file(entry) else HIDDEN for entry in value]
    if key.startswith(_OPEN_SECTIONS):
        return value if _is_plain_number(key, value) else HIDDEN
    if isinstance(value, Mapping):
        return {name: _redact(f"{key}.{name}", inner) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_redact(key, inner) for inner in value]
    if key == "tokenizer.chat_template" and "{" in str(value):
        return HIDDEN  # it may hold a system prompt
    return _last_part(value) if isinstance(value, str) else value


def _is_file(entry: Any) -> bool:
    return is_prompt_file(entry) and entry.startswith("/")


def _is_plain_number(key: str, value: Any) -> bool:
    """Returns whether a number can't be a password. Long ones may be, except under `generate`, which has token ids."""
    if isinstance(value, list | tuple):
        return all(_is_plain_number(key, inner) for inner in value)
    if value is None or isinstance(value, bool):
        return True
    is_long = isinstance(value, int) and abs(value) >= _LEAST_SECRET_NUMBER and not key.startswith("generate.")
    return isinstance(value, int | float) and not is_long and not _NAME_OF_SECRET.search(key)


def _last_part(text: str) -> str:
    """Keeps only a file's name. Folders name people and projects, and any other part of a URL may be a password."""
    if "://" in text:
        file = re.fullmatch(r"[^/?#]*/(?:[^?#]*/)?([\w*-]+(?:\.\w+)+)(?:[?#].*)?", text.partition("://")[2])
        return file[1] if file else HIDDEN
    return PurePosixPath(text).name if text.startswith(("/", "~", "./", "../")) else text


def _private_parts(recipe: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yields each private text with its replacement. It lists folders, since no pattern can find one with a space."""
    yield f"{Path.home()}/", "/home/"
    yield from ((value, HIDDEN) for name, value in os.environ.items() if _NAME_OF_SECRET.search(name))
    for key, value in _leaves("", recipe):
        text = str(value)
        if key.startswith(_PROMPTS) and not (_is_file(value) or key.endswith(("image", "images"))):
            continue
        if text.startswith("/") and key not in _TOKENS:
            yield from ((f"{folder}/", "/home/") for folder in PurePosixPath(text).parents[:-1])
        if (redacted := _redact(key, value)) != value:
            yield text, str(redacted)


def _leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _leaves(f"{key}.{name}".removeprefix("."), inner)
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _leaves(key, inner)
    else:
        yield key, value
