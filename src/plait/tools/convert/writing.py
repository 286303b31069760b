"""The text of a converted recipe, and of the account of a config's keys."""

import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

import yaml

from plait.tools.convert.config import ConfigEntry, ForeignConfig
from plait.tools.convert.python_source import Code
from plait.tools.convert.quoting import quoted
from plait.training.recipe import Recipe

_COMMENT_WIDTH = 100


def recipe_text(framework: str, settings: Mapping[str, Any], notes: list[str]) -> str:
    sections: dict[str, dict[str, Any]] = {}
    for name, section in Recipe.model_fields.items():
        for key in getattr(section.annotation, "model_fields", ()):
            if f"{name}.{key}" in settings:
                sections.setdefault(name, {})[key] = settings[f"{name}.{key}"]
    comments = [f"# Converted from {framework}. Run it with: plait train RECIPE.yaml model.name=MODEL data.train=DATA"]
    for note in notes:
        comments += textwrap.wrap(note, _COMMENT_WIDTH, initial_indent="# - ", subsequent_indent="#   ")
    return "\n".join([*comments, yaml.safe_dump(sections, sort_keys=False) if sections else ""])


def account_of(config: ForeignConfig) -> Iterator[str]:
    """Every key appears once. Those that are dropped for one reason stand together."""
    yield f"{quoted(config.path)}:"
    dropped: dict[str, list[str]] = {}
    for entry in config.entries.values():
        if entry.carried_to:
            yield f"  carried {entry.key} -> {', '.join(dict.fromkeys(entry.carried_to))}"
        else:
            dropped.setdefault(_reason(entry), []).append(entry.key)
    for reason, keys in dropped.items():
        yield f"  dropped {', '.join(keys)}: {reason}"


def _reason(entry: ConfigEntry) -> str:
    if entry.written in (None, {}, []):
        return "empty"
    if entry.dropped_because:
        return entry.dropped_because
    if isinstance(entry.written, Code):
        return f"only running line {entry.written.line} would give its value"
    return "not a setting that plait knows"
