"""Caches token stores under a key of all that went into them, so that a source is tokenized once.

A store is built inside the entry that its key names, and is renamed to an entry of its own when it is complete.
"""

import hashlib
import json
import logging
import os
import secrets
import shutil
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from plait.compat import processors
from plait.config import data_formats
from plait.data.cache_folder import LABEL, UNFINISHED, make_private_dir, prune, token_cache_dir
from plait.data.chats.template import chats_get_special_tokens
from plait.data.store import TokenStore
from plait.errors import Refusal, explain_write_errors
from plait.flock import try_lock

log = logging.getLogger("plait")

Fill = Callable[[Path, Path], None]
"""Writes a store into a folder. It also gets a file in which to keep its work, in case it is stopped."""

_SECONDS_BETWEEN_TRIES, _SECONDS_IN_SILENCE = 0.1, 5


def store_key(ingredients: Iterable[object]) -> str:
    return _digest(repr(part).encode() for part in (_own_code_key(), *ingredients))[:32]


def find_store(key: str) -> TokenStore | None:
    store = _open_store(token_cache_dir() / key)
    prune()
    return store


def load_or_build(source: str, key: str, fill: Fill) -> TokenStore:
    """Open the store with this `key`, or build it with `fill`.

    Of all processes that ask at once, one builds it. It is safe from pruning for as long as the result lives.
    """
    if (store := find_store(key)) is not None:
        return store
    entry = token_cache_dir() / key
    with explain_write_errors("The tokens, whose place PLAIT_CACHE sets,", entry.parent):
        make_private_dir(entry.parent)
        with _work_folder(entry, source) as folder:
            store = _open_store(entry)
            return _build_store(folder, source, fill) if store is None else store


def _open_store(entry: Path) -> TokenStore | None:
    for folder in entry.parent.glob(f"{entry.name}-*"):
        with suppress(OSError), ExitStack() as hold:
            label = hold.enter_context((folder / LABEL).open("rb"))
            is_there = try_lock(label, shared=True) != "taken" and TokenStore.is_complete(folder)
            if is_there and (store := TokenStore(folder)).is_current():
                with suppress(OSError):  # the cache may be mounted read-only
                    os.utime(folder / LABEL)
                weakref.finalize(store, hold.pop_all().close)
                return store
    return None


@contextmanager
def _work_folder(entry: Path, source: str) -> Iterator[Path]:
    """Give this process a folder of its own, since some file systems have no locks, or none between machines."""
    host = os.uname().nodename
    folder, can_resume = entry / f"{host}.{secrets.token_hex(4)}", False
    with _removed_if_empty(entry), _lock_entry(entry, source) as is_locked:
        if is_locked:  # then this host's other folders are those of killed processes
            for left in entry.glob(f"{host}.{'?' * 8}"):
                shutil.rmtree(left, ignore_errors=True)
        try:
            folder.mkdir(0o700)
            yield folder
        except BaseException as error:
            can_resume = not isinstance(error, Refusal | OSError)
            raise
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            with suppress(OSError):
                if not can_resume:
                    (entry / UNFINISHED).unlink(missing_ok=True)
                if list(entry.iterdir()) == [entry / LABEL]:
                    (entry / LABEL).unlink()


@contextmanager
def _removed_if_empty(entry: Path) -> Iterator[None]:
    try:
        yield
    finally:
        with suppress(OSError):
            entry.rmdir()


@contextmanager
def _lock_entry(entry: Path, source: str) -> Iterator[bool]:
    """Wait for the entry's exclusive lock. Yield `False` if the file system has no locks."""
    quiet_until = time.monotonic() + _SECONDS_IN_SILENCE
    while True:
        with ExitStack() as hold:
            lock = "taken"
            with suppress(FileNotFoundError):  # whoever was before removes the entry
                entry.mkdir(0o700, exist_ok=True)
                label = hold.enter_context(_write_label(entry, source).open("ab"))
                found = try_lock(label)
                lock = found if os.path.samestat(os.fstat(label.fileno()), (entry / LABEL).stat()) else lock
            if lock != "taken":
                yield lock == "held"
                return
        if time.monotonic() > quiet_until:
            log.info("Waiting for another process, which tokenizes the same rows in %s.", entry)
            quiet_until = float("inf")
        time.sleep(_SECONDS_BETWEEN_TRIES)
        make_private_dir(entry.parent)


def _write_label(folder: Path, source: str) -> Path:
    (label := folder / LABEL).touch(0o600)
    label.write_bytes(os.fsencode(source))
    return label


def _build_store(folder: Path, source: str, fill: Fill) -> TokenStore:
    entry = folder.parent
    fill(folder, entry / UNFINISHED)
    with ExitStack() as hold:
        try_lock(hold.enter_context(_write_label(folder, source).open("rb")), shared=True)
        store = TokenStore(folder.rename(entry.with_name(f"{entry.name}-{secrets.token_hex(4)}")))
        weakref.finalize(store, hold.pop_all().close)
    return store


def tokenizer_key(tokenizer: Any | None) -> str | None:
    """Return a digest of everything about a tokenizer that can change its tokens."""
    if tokenizer is None or not tokenizer.is_fast:
        return None
    tokenizer("")  # a call leaves its padding and truncation in the backend
    settings = tokenizer.chat_template, tokenizer.special_tokens_map, tokenizer.split_special_tokens
    chats = chats_get_special_tokens(tokenizer)
    texts = tokenizer.backend_tokenizer.to_str(), json.dumps([*settings, chats], default=str), version("transformers")
    return _digest(text.encode() for text in texts)


def code_key(files: Iterable[Path]) -> str:
    return _digest(file.read_bytes() for file in sorted(files) if file.is_file() and os.access(file, os.R_OK))


@cache
def _own_code_key() -> str:
    return code_key([*Path(__file__).parent.rglob("*.py"), Path(data_formats.__file__), Path(processors.__file__)])


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()
