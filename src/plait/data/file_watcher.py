"""Records which files a transform reads, so that its cached rows can be dropped when one of them changes."""

import ast
import os
import re
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import source_from_cache
from pathlib import Path
from typing import Any, NamedTuple

FileStamps = Mapping[str, str | None]
"""The stamp of each path, with `None` for a file that doesn't exist."""

_UNWATCHED = ("/proc/", "/sys/", "/dev/null", "/dev/random", "/dev/urandom")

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


class FileUse(NamedTuple):
    path: str
    stamp: str | None
    """From before it was first read."""
    is_written: bool


class UsedFiles:
    """The files that a transform has used in any process. Those that it writes itself don't count."""

    def __init__(self) -> None:
        self._read: dict[str, str | None] = {}
        self._written: set[str] = set()

    @property
    def stamps(self) -> FileStamps:
        return {path: own for path, own in self._read.items() if path not in self._written}

    def add(self, uses: Iterable[FileUse]) -> None:
        for use in uses:
            if use.is_written:
                self._written.add(use.path)
            else:
                self._read.setdefault(use.path, use.stamp)

    def match(self, uses: Sequence[FileUse]) -> bool:
        """Tell whether the files are still as another process or an earlier start has found them."""
        written = {use.path for use in uses if use.is_written}
        return all(use.path in written or use.path in self._written or stamp(use.path) == use.stamp for use in uses)


class FileWatcher:
    """Records the files that are opened while it is `on`, through Python's audit hook."""

    def __init__(self, code: Path, known: Iterable[Path]) -> None:
        """The `known` files are compared by their content elsewhere."""
        self.uses: list[FileUse] = []
        """The first reading and the first writing of each file."""
        self.has_overwritten = False
        self.has_read_own_writing = False
        self._known = set(map(str, known))
        self._read: set[str] = set()
        self._written: set[str] = set()
        # Compiled libraries, such as Arrow, open files without telling Python.
        for name in (text for text in string_literals(code) if re.search(r"\w\.\w+$", text)):
            for folder in (Path(), code.parent):
                self._record(folder / os.path.expanduser(name), os.O_RDONLY)  # noqa: PTH111 (it never raises)
        self._read.clear()  # they may only be named
        _install_audit_hook()

    @contextmanager
    def on(self) -> Iterator[None]:
        try:
            _active[threading.get_ident()] = self
            yield
        finally:
            _active.pop(threading.get_ident(), None)

    def _record(self, given: Any, flags: int) -> None:
        path = str(Path(os.fsdecode(given)).absolute())
        if re.search(r"\.pyc(\.\d+)?$", path):  # Python writes one under a temporary name
            flags = os.O_RDONLY
            with suppress(ValueError):
                path = source_from_cache(path.rpartition(".pyc")[0] + ".pyc")
        if path.startswith((*_UNWATCHED, *library_prefixes())) or path in self._known:
            return
        self.has_overwritten |= bool(flags & os.O_TRUNC)
        if not flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL) and path not in self._read:
            self._read.add(path)
            self.uses.append(FileUse(path, stamp(path), is_written=False))
        if flags & (os.O_WRONLY | os.O_CREAT) and path not in self._written:
            self._written.add(path)
            self.uses.append(FileUse(path, None, is_written=True))
        self.has_read_own_writing |= path in self._read and (path in self._written or bool(flags & os.O_RDWR))


@cache
def library_prefixes() -> tuple[str, ...]:
    return tuple(path for path in sys.path if re.search(r"(-packages|python3\.\d+|lib-dynload)$", path))


@cache
def _install_audit_hook() -> None:
    sys.addaudithook(_audit_hook)  # for good: Python can't remove one


def _audit_hook(event: str, arguments: tuple[Any, ...]) -> None:
    if not _active or event not in ("open", "os.listdir", "os.scandir", "sqlite3.connect"):
        return
    # Each import lists the folders of sys.path, in which much else changes.
    is_import = event == "os.listdir" and "importlib" in sys._getframe(1).f_code.co_filename
    if not is_import and not isinstance(arguments[0], int):
        flags = arguments[2] if event == "open" else os.O_RDONLY
        for watch in list(_active.values()):
            with suppress(TypeError, OSError):
                watch._record(arguments[0] or ".", flags)
