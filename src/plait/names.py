"""Functions on the dotted names of modules and tensors, such as `model.layers.0.mlp`."""

import re
from collections.abc import Callable, Collection, Iterable
from fnmatch import fnmatchcase

from plait.errors import Refusal

REGEX = "re:"
"""What begins with this is no glob, but a regular expression for whole names."""
_CONTAINERS = "model|language_model|text_model|thinker"


def is_inside(name: str, module: str) -> bool:
    return name == module or name.startswith(module + ".")


def enclosing(name: str, modules: Iterable[str]) -> str | None:
    """Return the first of `modules` that is `name` or contains it."""
    return next((module for module in modules if is_inside(name, module)), None)


def parent(name: str) -> str:
    return name.rpartition(".")[0]


def leaf(name: str) -> str:
    return name.rpartition(".")[2]


def unwrapped(name: str) -> str:
    """Strip the containers in which a wrapper's names differ from those of its text model alone."""
    return re.sub(rf"^(({_CONTAINERS})\.)+", "", name)


def block_glob(name: str) -> str:
    """Replace the block numbers in a name by `*`, which gives a glob for that module in every block."""
    return re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name)


def matches(name: str, glob: str) -> bool:
    """Match a name part by part. `**` stands for any number of parts, and a leading `*` for one or more."""
    globs = glob.split(".")
    return _match(name.split("."), ["**", *globs] if globs[0] == "*" else globs)


def select(names: Collection[str], glob: str, match: Callable[[str, str], bool] = matches) -> list[str]:
    """Return the names that match `glob`. If none does, it may have the other form of a wrapped model's names."""
    if glob.startswith(REGEX):
        return _select_by_regex(names, glob.removeprefix(REGEX))
    found = [name for name in names if match(name, glob)]
    return found or [name for name in names if match(unwrapped(name), unwrapped(glob))]


def _select_by_regex(names: Collection[str], pattern: str) -> list[str]:
    without_containers = re.sub(rf"^\^?(({_CONTAINERS})\\?\.(?![*+?{{]))+", "", pattern)
    try:
        whole, inner = re.compile(pattern), re.compile(without_containers)
    except re.error as error:
        raise Refusal(f"{REGEX}{pattern} is no regular expression: {error}.") from None
    return [*filter(whole.fullmatch, names)] or [name for name in names if inner.fullmatch(unwrapped(name))]


def select_parameters(names: Collection[str], glob: str) -> list[str]:
    """Return the parameters that `glob` matches. Its `*` may span dots, and a module stands for all that it holds."""
    return select(names, glob, lambda name, glob: fnmatchcase(name, glob) or matches(name, f"{glob}.**"))


def _match(parts: list[str], globs: list[str]) -> bool:
    if not globs:
        return not parts
    if globs[0] == "**":
        return any(_match(parts[skipped:], globs[1:]) for skipped in range(len(parts) + 1))
    return bool(parts) and fnmatchcase(parts[0], globs[0]) and _match(parts[1:], globs[1:])
