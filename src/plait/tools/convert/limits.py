"""What a config must keep to in any format. Each limit is far above real use."""

from collections.abc import Callable, Iterable
from typing import Any

from plait.errors import Refusal
from plait.tools.convert.quoting import quoted

MOST_BYTES = 256 * 1024
MOST_LEVELS = 32
MOST_VALUES = 10_000

TOO_DEEP = f"it is nested more than {MOST_LEVELS} levels deep, which is the limit"
TOO_MANY = f"it holds more than {MOST_VALUES:,} values, which is the limit. A value counts each time it is referred to"


def _inside(value: Any) -> Iterable[Any]:
    return value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()


def check_extent(root: Any, inside: Callable[[Any], Iterable[Any]] = _inside) -> None:
    """A few aliases can stand for billions of values, or for a loop, so the walk ends at the first limit."""
    waiting, found = [(root, 0)], 0
    while waiting:
        value, level = waiting.pop()
        if level > MOST_LEVELS:
            raise Refusal(TOO_DEEP)
        children = [(child, level + 1) for child in inside(value)]
        if (found := found + len(children)) > MOST_VALUES:
            raise Refusal(TOO_MANY)
        waiting += children


def without_repeats(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Of two values for one key, nobody can tell which was meant."""
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping and mapping[key] != value:
            raise Refusal(f"{quoted(key)} is given twice, with different values. Keep one")
        mapping[key] = value
    return mapping
