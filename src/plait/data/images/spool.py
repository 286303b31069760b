"""Unpacks the pictures that can't be read singly from their data file into a temporary folder, when first needed.

To reach one picture in Parquet or in compressed JSON, hundreds must be decompressed, and shuffled rows would do that
for each. All of a user's processes on a machine share the folder, which goes when the last of them has ended.
"""

import atexit
import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from plait.config.data_formats import file_format
from plait.data.readers.embedded import digest_of, pictures_in
from plait.data.readers.files import DataFile
from plait.data.readers.json_rows import read_json_values
from plait.errors import PlaitError

# Ranks are often killed, and can't clean up then. This waits for their locks to go.
_JANITOR = """
import fcntl, os, shutil, sys
folder, own = sys.argv[1], int(sys.argv[2])
fcntl.flock(own, fcntl.LOCK_EX)
if os.path.samestat(os.fstat(own), os.stat(folder)):
    shutil.rmtree(folder)
"""

_starting = threading.Lock()


def can_unpack(file: DataFile) -> bool:
    return file_format(file.path.name) not in ("csv", "tsv", "text")


def read_unpacked(file: Path, row_group: int | None, digest: str) -> bytes:
    """Return the picture with this digest, or nothing if the file no longer has it."""
    try:
        with _starting:
            folder = _join_folder()
        if not (folder / digest).exists():
            with (folder / f"{digest_of(repr((file, row_group)).encode())}.lock").open("wb") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not (folder / digest).exists():  # or another has unpacked it meanwhile
                    _unpack(_read_values(DataFile(file, file.name), row_group), Path(lock.name).with_suffix(".part"))
        return (folder / digest).read_bytes() if (folder / digest).exists() else b""
    except OSError as error:
        raise PlaitError(
            f"The pictures in {file.name} couldn't be unpacked to {tempfile.gettempdir()}: {error.strerror or error}. "
            "Set TMPDIR to a folder on a local disk that has room for them."
        ) from error


def _read_values(file: DataFile, row_group: int | None) -> Iterator[Any]:
    if (kind := file_format(file.name)) not in ("parquet", "arrow"):
        return read_json_values(file)
    from plait.data.readers.arrow import read_arrow_file

    return (row.fields for row in read_arrow_file(file, kind == "parquet", row_group))


def _unpack(values: Iterator[Any], partial: Path) -> None:
    for value in values:
        for encoded in pictures_in(value):
            partial.write_bytes(encoded)
            partial.replace(partial.with_name(digest_of(encoded)))


@cache
def _join_folder() -> Path:
    """Hold a shared lock on the folder for as long as this process lives."""
    folder = Path(tempfile.gettempdir(), f"plait-pictures-{os.getuid()}")
    while True:
        folder.mkdir(0o700, exist_ok=True)
        with suppress(FileNotFoundError):
            held = os.open(folder, os.O_DIRECTORY | os.O_NOFOLLOW)
            if os.fstat(held).st_uid != os.getuid():
                raise PermissionError(f"{folder.name} belongs to another user")
            fcntl.flock(held, fcntl.LOCK_SH)
            if _is_still(held, folder):  # or its last user has just removed it
                break
            os.close(held)
    own = os.open(folder, os.O_DIRECTORY)
    janitor = subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _JANITOR, folder, str(own)],
        pass_fds=[own],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    os.close(own)
    atexit.register(_leave_folder, folder, held, janitor)
    return folder


def _is_still(held: int, folder: Path) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(held), folder.stat())
    return False


def _leave_folder(folder: Path, held: int, janitor: "subprocess.Popen[bytes]") -> None:
    """Every other user has a janitor of its own."""
    janitor.kill()
    janitor.wait()
    with suppress(BlockingIOError):
        fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if _is_still(held, folder):
            shutil.rmtree(folder, ignore_errors=True)
