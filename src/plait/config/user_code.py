"""Loads the code that a recipe names as `file.py:name`. Its errors become refusals that name the line."""

import importlib.util
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from plait.errors import PlaitError, Refusal

_loaded: set[str] = set()


def load_function(key: str, reference: str) -> Callable[..., Any]:
    """Loads the function that the setting `key` names, wrapped so that its errors become refusals."""
    function = load_object(key, reference, "function")

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with attribute_errors(key, reference, always=True):
            return function(*args, **kwargs)

    return wrapper


def load_object(key: str, reference: str, kind: str) -> Any:
    """Runs the file of `reference`, and returns the callable that it names. `kind` is its noun in messages."""
    return _find_callable(_run_file(key, reference, kind), key, reference, kind)


def load_objects(key: str, references: Iterable[Any], kind: str, fits: Callable[[Any], bool] = callable) -> list[Any]:
    """Like `load_object`, but a file runs once, so that its callables share its state. A callable stands for itself."""
    modules: dict[str, ModuleType] = {}

    def load(reference: str) -> Any:
        if (file := reference.rpartition(":")[0]) not in modules:
            modules[file] = _run_file(key, reference, kind)
        return _find_callable(modules[file], key, reference, kind, fits)

    return [each if callable(each) else load(each) for each in references]


def find_file(key: str, reference: str, kind: str) -> str:
    file = reference.rpartition(":")[0]
    if not Path(file).is_file():
        raise Refusal(f"{key}={reference}, but there is no file {file}. Give a Python file and a {kind} in it.")
    return file


def _run_file(key: str, reference: str, kind: str) -> ModuleType:
    file = find_file(key, reference, kind)
    loader = SourceFileLoader(f"plait_{key.replace('.', '_')}", file)
    spec = importlib.util.spec_from_loader(loader.name, loader)
    assert spec is not None
    sys.modules[loader.name] = module = importlib.util.module_from_spec(spec)
    _loaded.add(file)
    sys.path.append(str(Path(file).parent))  # for the files beside it
    with attribute_errors(key, reference, always=True):
        exec(loader.source_to_code(loader.get_data(file), file), vars(module))
    return module


def _find_callable(
    module: ModuleType, key: str, reference: str, kind: str, fits: Callable[[Any], bool] = callable
) -> Any:
    name = reference.rpartition(":")[2]
    function = getattr(module, name, None)
    if not fits(function):
        own = module.__name__
        defined = [each for each, value in vars(module).items() if getattr(value, "__module__", None) == own]
        raise Refusal(
            f"{key}={reference}, but the file has no {kind} {name}. It defines: {', '.join(defined) or 'none'}."
        )
    return function


def user_files_in(error: BaseException) -> list[str]:
    """Returns the user's files that an error has passed through or names, on whichever rank it was raised."""
    trace = "".join(traceback.format_exception(error))
    return sorted(file for file in _loaded if file in trace)


def code_files(file: Path) -> set[Path]:
    """Returns a file, the Python files beside it, and those of the packages there that it imports."""
    names = re.findall(rb"(?:from|import) +(\w+)", file.read_bytes()) if file.is_file() else []
    packages = (path for name in names for path in (file.parent / name.decode()).rglob("*.py"))
    return {file, *file.parent.glob("*.py"), *packages}


@contextmanager
def attribute_errors(key: str, reference: str | None, always: bool = False) -> Iterator[None]:
    """Turns an error that passed through the file, or with `always` any error, into a refusal."""
    file = (reference or "").rpartition(":")[0]
    try:
        yield
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
        cause = str(error) if isinstance(error, PlaitError) else f"{type(error).__name__}: {error}"
        if isinstance(error, SyntaxError) and error.filename == file:
            lines, cause = [error.lineno], f"SyntaxError: {error.msg}"
        if not (lines or always):
            raise
        raise Refusal(f"{key}: {file}{f', line {lines[-1]}' if lines and lines[-1] else ''}: {cause}") from None
