"""Dotted names of modules and tensors."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase


def is_inside(name: str, module: str) -> bool:
    return name == module or name.startswith(module + ".")


def enclosing(name: str, modules: Iterable[str]) -> str | None:
    return next((module for module in modules if is_inside(name, module)), None)


def parent(name: str) -> str:
    return name.rpartition(".")[0]


def leaf(name: str) -> str:
    return name.rpartition(".")[2]


def unnumbered(name: str) -> str:
    """The glob for a module and its namesakes in the other blocks."""
    return re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name)


def matches(name: str, glob: str) -> bool:
    globs = glob.split(".")
    return _match(name.split("."), ["**", *globs] if globs[0] == "*" else globs)


def _match(parts: list[str], globs: list[str]) -> bool:
    if not globs:
        return not parts
    if globs[0] == "**":
        return any(_match(parts[skipped:], globs[1:]) for skipped in range(len(parts) + 1))
    return bool(parts) and fnmatchcase(parts[0], globs[0]) and _match(parts[1:], globs[1:])
