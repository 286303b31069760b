"""Records which files a transform reads, so that its cached rows can be dropped when one of them changes."""

import ast
import os
import re
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import source_from_cache
from pathlib import Path
from typing import Any

FileStamps = Mapping[str, str | None]
"""The stamp of each path, with `None` for a file that doesn't exist."""

_active: dict[int, "FileWatcher"] = {}
"""The watchers, by the thread that started each. They see all threads' files, since a transform may start some."""


def stamp(path: str | Path) -> str | None:
    """Return a file's size, mtime and ctime. A copy can set the mtime back, but not the ctime."""
    try:
        status = Path(path).stat()
    except (OSError, ValueError):
        return None
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def stamps_match(stamps: FileStamps) -> bool:
    return all(stamp(path) == then for path, then in stamps.items())


def string_literals(code: Path) -> list[str]:
    """Return the strings in a Python file that may name a file or an environment variable."""
    try:
        nodes = ast.walk(ast.parse(code.read_bytes()))
    except (OSError, SyntaxError, ValueError):  # whoever runs it says what is wrong
        return []
    texts = (node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    return sorted({text for text in texts if re.fullmatch(r"[^\n\0]{1,255}", text)})


class FileWatcher:
    """Records the files that are opened while it is `on`, through Python's audit hook."""

    def __init__(self, code: Path, known: Iterable[Path]) -> None:
        """The `known` files are compared by their content elsewhere."""
        self._read: dict[str, str | None] = {}
        self._exempt = set(map(str, known))
        # Compiled libraries, such as Arrow, open files without telling Python.
        for name in (text for text in string_literals(code) if re.search(r"\w\.\w+$", text)):
            for folder in (Path(), code.parent):
                self._record(folder / os.path.expanduser(name), is_written=False)  # noqa: PTH111 (it never raises)
        _install_audit_hook()

    @property
    def stamps(self) -> FileStamps:
        """Each file's stamp from before it was first read. Files that the transform writes are left out."""
        return {path: own for path, own in self._read.items() if path not in self._exempt}

    @contextmanager
    def on(self) -> Iterator[None]:
        try:
            _active[threading.get_ident()] = self
            yield
        finally:
            _active.pop(threading.get_ident(), None)

    def _record(self, given: Any, is_written: bool) -> None:
        path = str(Path(os.fsdecode(given)).absolute())
        with suppress(ValueError):
            path = source_from_cache(path) if path.endswith(".pyc") else path
        if path.startswith(_unwatched_prefixes()):
            return
        if is_written and not os.fsdecode(given).endswith(".pyc"):
            self._exempt.add(path)
        elif path not in self._read:
            self._read[path] = stamp(path)


@cache
def _unwatched_prefixes() -> tuple[str, ...]:
    libraries = (path for path in sys.path if re.search(r"(-packages|python3\.\d+|lib-dynload)$", path))
    return ("/proc/", "/sys/", *(f"/dev/{name}" for name in ("null", "random", "urandom")), *libraries)


@cache
def _install_audit_hook() -> None:
    sys.addaudithook(_audit_hook)  # for good: Python can't remove one


def _audit_hook(event: str, arguments: tuple[Any, ...]) -> None:
    if not _active or event not in ("open", "os.listdir", "os.scandir", "sqlite3.connect"):
        return
    # Each import lists the folders of sys.path, in which much else changes.
    is_import = event == "os.listdir" and "importlib" in sys._getframe(1).f_code.co_filename
    if not is_import and not isinstance(arguments[0], int):
        is_written = event == "open" and bool(arguments[2] & (os.O_WRONLY | os.O_CREAT))
        for watch in list(_active.values()):
            with suppress(TypeError, OSError):
                watch._record(arguments[0] or ".", is_written)
