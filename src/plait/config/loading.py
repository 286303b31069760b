"""Reads settings from YAML and from `key=value` arguments.

Size limits are checked first, so that a hostile or broken file costs neither time nor memory.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from plait.errors import Refusal
from plait.limits import DEPTH, SETTINGS_BYTES, SETTINGS_VALUES

TOO_LARGE = f"it is larger than {SETTINGS_BYTES / 2**20:g} MiB, which is the limit"
TOO_DEEP = f"it is nested more than {DEPTH} levels deep, which is the limit"
TOO_MANY = f"it holds more than {SETTINGS_VALUES:,} keys and values, which is the limit"
_EACH_TIME = ". A value counts each time that it is referred to"


@contextmanager
def prefix_errors(what: object) -> Iterator[None]:
    """Puts the name of what was read before this module's refusals, which are only clauses."""
    try:
        yield
    except (Refusal, RecursionError) as error:
        raise Refusal(f"{what}: {error if isinstance(error, Refusal) else TOO_DEEP}.") from None


def read_text(path: Path) -> str:
    """Reads a settings file in UTF-8 or UTF-16."""
    try:
        with path.open("rb") as file:
            content = file.read(SETTINGS_BYTES + 1)
    except OSError as error:
        raise Refusal(error.strerror) from None
    if len(content) > SETTINGS_BYTES:
        raise Refusal(TOO_LARGE)
    encoding = "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise Refusal(f"line {line} is not UTF-8. Save the file as UTF-8") from None


@dataclass
class _SizeCounter:
    values: int = 0
    characters: int = 0

    def add(self, values: int, characters: int, depth: int) -> None:
        self.values += values
        self.characters += characters
        if depth > DEPTH:
            raise Refusal(TOO_DEEP)
        if self.values > SETTINGS_VALUES or self.characters > SETTINGS_BYTES:
            raise Refusal((TOO_MANY if self.values > SETTINGS_VALUES else TOO_LARGE) + _EACH_TIME)


def check_size(root: Any) -> None:
    """Checks loaded values against the limits. It stops at the first, since aliases can stand for billions of them."""
    counter = _SizeCounter()

    def walk(value: Any, depth: int) -> None:
        if isinstance(value, Mapping | Set | list | tuple):
            counter.add(1, 0, depth + 1)
            for inner in chain.from_iterable(value.items()) if isinstance(value, Mapping) else value:
                walk(inner, depth + 1)
        else:
            counter.add(1, len(value) if isinstance(value, str | bytes) else 0, depth)

    walk(root, 0)


def check_yaml(text: str) -> None:
    """Checks YAML against the limits before anything is built from it. Invalid YAML raises PyYAML's error."""
    try:
        _check_events(yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))
    except (yaml.YAMLError, UnicodeError):  # libyaml is many times as fast, but takes less and says less
        _check_events(yaml.parse(text, yaml.SafeLoader))


def _check_events(events: Iterable[yaml.Event]) -> None:
    counter, anchored = _SizeCounter(), dict[str | None, tuple[int, int]]()
    opened: list[tuple[str | None, int, int]] = []
    for event in events:
        if isinstance(event, yaml.ScalarEvent):
            anchored[event.anchor] = size = 1, len(event.value)
            counter.add(*size, len(opened))
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, counter.values, counter.characters))
            counter.add(1, 0, len(opened))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values, characters = opened.pop()
            anchored[anchor] = counter.values - values, counter.characters - characters
        elif isinstance(event, yaml.AliasEvent):
            if any(event.anchor == anchor for anchor, _, _ in opened):  # it holds itself
                raise Refusal(TOO_DEEP)
            counter.add(*anchored.get(event.anchor, (1, 0)), len(opened))


def check_separators(text: str) -> None:
    """Checks JSON or Python, whose parsers can't be stopped, by counting each comma or colon as a value."""
    if text.count(",") + text.count(":") > SETTINGS_VALUES:
        raise Refusal(TOO_MANY)


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)

    def construct_yaml_int(self, node: yaml.ScalarNode) -> Any:
        if ":" in node.value:
            return node.value
        return int(node.value) if node.value.isdecimal() else super().construct_yaml_int(node)


# PyYAML reads YAML 1.1, in which 1e-4 is text, 010 is 8 and 1:30:00 is 5400.
EXPONENT_FORM = re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", EXPONENT_FORM, list("-+.0123456789"))
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_yaml_int)


def load_yaml(text: str) -> Any:
    """Parses YAML within the limits. A key that is given twice is an error."""
    check_yaml(text)
    return yaml.load(text, _Loader)


def parse_override(argument: str, takes_text: Callable[[str], bool]) -> tuple[str, Any]:
    """Parses `key=value`. The value is YAML, except where the key takes plain text."""
    key, equals_sign, text = argument.partition("=")
    if not equals_sign or not key or key.startswith("-"):
        hint = " A text to generate from goes after --prompt." if " " in argument else ""
        shown = key or equals_sign  # the value of `--token=...` is a secret
        raise Refusal(f"{shown!r} is not a setting. After the recipe, write key=value, such as train.steps=100.{hint}")
    yaml_starts = "\"'" if key in ("tokenizer.chat_template", "tokenizer.eos_token") else "[{\"'"
    if takes_text(key) and text not in ("", "null") and text[0] not in yaml_starts:
        return key, text
    try:
        with prefix_errors(key):
            return key, load_yaml(text)
    except Refusal:
        raise
    except (yaml.YAMLError, ValueError, OverflowError):
        remedy = "Close its brackets, and put globs in quotes, as well as any text that has punctuation."
        raise Refusal(f"The value of {key} isn't YAML. {remedy}") from None


def set_nested(settings: dict[str, Any], key: str, value: Any) -> None:
    """Sets a dotted key in nested settings. A mapping is merged into what is there."""
    if key.count(".") > DEPTH:
        raise Refusal(TOO_DEEP)
    first, _, rest = key.partition(".")
    if not rest and not (isinstance(value, Mapping) and value):
        settings[first] = {} if isinstance(value, Mapping) else value
        return
    if not isinstance(settings.get(first), dict):
        settings[first] = {}
    for inner, inner_value in [(rest, value)] if rest else value.items():
        set_nested(settings[first], str(inner), inner_value)
