"""Probe results on disk, as one JSON file each, so that a restart skips the probe. This module doesn't import torch.

The cache is only a shortcut: a file that is damaged, and a folder that can't be read or written, are misses.
"""

import hashlib
import json
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import fields, is_dataclass
from enum import Enum
from pathlib import Path
from typing import Any, TypeVar

from plait.data.cache_folder import DAYS_KEPT, token_cache_dir
from plait.errors import explain_write_errors, is_out_of_memory

T = TypeVar("T")

_chance_failures: list[type] = []
_SECONDS_KEPT = DAYS_KEPT * 24 * 3600
_CONTAINERS = (list, tuple, frozenset)


def probe_cache_dir() -> Path:
    """Each user has a folder of their own, beside the token cache."""
    return token_cache_dir().with_name(f"probes-{os.getuid()}")


def count_probe_results() -> int:
    return len(list(probe_cache_dir().glob("*.json")))


def clear_probe_cache() -> None:
    with explain_write_errors("The probe's cache", probe_cache_dir()), suppress(FileNotFoundError):
        shutil.rmtree(probe_cache_dir())


def note_trial_error(error: Exception) -> None:
    """The probe takes a crash as a verdict on the model. One that the machine may have caused must not be cached."""
    if isinstance(error, OSError) or is_out_of_memory(error) or "start new thread" in str(error):
        _chance_failures.append(type(error))


def cached(key: str | None, types: Iterable[type], probe: Callable[[], T], is_kept: Callable[[T], bool]) -> T:
    """Return the result that is saved under `key`, or else run `probe`, and save what `is_kept` accepts."""
    if key and (saved := _load(key, types)) is not None:
        return saved
    failures = len(_chance_failures)
    result = probe()
    if key and len(_chance_failures) == failures and is_kept(result):
        _save(key, result)
    return result


def _load(key: str, types: Iterable[type]) -> Any | None:
    """Return what was saved under `key`, or `None`. `types` are the dataclasses and enums that it may consist of."""
    file = probe_cache_dir() / f"{key}.json"
    try:
        stored = json.loads(file.read_bytes())
        if file.stat().st_uid != os.getuid() or stored["checksum"] != _checksum(key, stored["result"]):
            return None
        result = _decode(stored["result"], {kind.__name__: kind for kind in (*types, *_CONTAINERS)})
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return None
    with suppress(OSError):  # The cache may be mounted read-only.
        os.utime(file)
    return result


def _save(key: str, result: Any) -> None:
    """Write atomically, and remove the entries that have lain unused for too long."""
    folder, encoded = probe_cache_dir(), _encode(result)
    temporary = folder / f"{key}.{secrets.token_hex(4)}.tmp"
    with suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        try:
            temporary.write_text(json.dumps({"result": encoded, "checksum": _checksum(key, encoded)}))
            temporary.replace(folder / f"{key}.json")
        finally:
            temporary.unlink(missing_ok=True)
        for file in folder.iterdir():
            if time.time() - file.stat().st_mtime > _SECONDS_KEPT:
                file.unlink()


def _checksum(key: str, encoded: Any) -> str:
    return hashlib.sha256(json.dumps([key, encoded]).encode()).hexdigest()


def _encode(value: Any) -> Any:
    """A scalar stays as it is. Anything else becomes a pair of its type's name and its contents."""
    if isinstance(value, Enum):
        return [type(value).__name__, value.name]
    if is_dataclass(value):
        return [type(value).__name__, {field.name: _encode(getattr(value, field.name)) for field in fields(value)}]
    if isinstance(value, _CONTAINERS):
        return [type(value).__name__, [_encode(each) for each in value]]
    return value


def _decode(encoded: Any, types: dict[str, Any]) -> Any:
    if not isinstance(encoded, list):
        return encoded
    kind, contents = types[encoded[0]], encoded[1]
    if issubclass(kind, Enum):
        return kind[contents]
    if isinstance(contents, dict):
        return kind(**{name: _decode(value, types) for name, value in contents.items()})
    return kind(_decode(each, types) for each in contents)
