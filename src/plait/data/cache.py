"""Stores under a key of all that went into them, so that a source is tokenized once.

A store is filled in the entry named by its key, and moves to an entry of its own when it is whole.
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

from plait.data.cache_folder import LABEL, make_private, prune, token_cache_dir
from plait.data.file_watcher import are_unchanged
from plait.data.store import TokenStore, TokenStoreWriter
from plait.errors import Refusal, writing
from plait.flock import try_lock

log = logging.getLogger("plait")

Fill = Callable[[TokenStoreWriter, Path], None]
"""It gets a file in which to keep its work, for the next start, if this one is stopped."""

_UNFINISHED = "unfinished"
_SECONDS_BETWEEN_TRIES, _SECONDS_IN_SILENCE = 0.1, 5


def load_or_build(source: str, ingredients: Iterable[object], fill: Fill) -> TokenStore:
    """Of all who ask for a store at once, one fills it. It stays in the cache for as long as the result lives."""
    entry = token_cache_dir() / _digest(repr(part).encode() for part in (_own_code(), *ingredients))[:32]
    if (store := _found(entry)) is None:
        with writing("The tokens, whose place PLAIT_CACHE sets,", entry.parent):
            make_private(entry.parent)
            prune()
            with _working_in(entry, source) as folder:
                store = _found(entry) or _filled(folder, source, fill)
        return store
    prune()
    return store


def _found(entry: Path) -> TokenStore | None:
    for folder in entry.parent.glob(f"{entry.name}-*"):
        with suppress(OSError), ExitStack() as hold:
            label = hold.enter_context((folder / LABEL).open("rb"))
            is_there = try_lock(label, shared=True) != "taken" and TokenStore.is_whole(folder)
            if is_there and are_unchanged((store := TokenStore(folder)).watched):
                with suppress(OSError):  # the cache may be mounted read-only
                    os.utime(folder / LABEL)
                weakref.finalize(store, hold.pop_all().close)
                return store
    return None


@contextmanager
def _working_in(entry: Path, source: str) -> Iterator[Path]:
    """A folder of this process's own, since some file systems have no locks, or none between machines."""
    host = os.uname().nodename
    folder, has_use = entry / f"{host}.{secrets.token_hex(4)}", False
    with _removed_if_empty(entry), _turn_at(entry, source) as is_alone:
        for left in entry.glob(f"{host}.{'?' * 8}") if is_alone else ():
            shutil.rmtree(left, ignore_errors=True)
        try:
            folder.mkdir(0o700)
            yield folder
        except BaseException as error:
            has_use = not isinstance(error, Refusal | OSError)
            raise
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            with suppress(OSError):
                if not has_use:
                    (entry / _UNFINISHED).unlink(missing_ok=True)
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
def _turn_at(entry: Path, source: str) -> Iterator[bool]:
    patience = time.monotonic() + _SECONDS_IN_SILENCE
    while True:
        with ExitStack() as hold:
            lock = "taken"
            with suppress(FileNotFoundError):  # whoever was before removes the entry
                entry.mkdir(0o700, exist_ok=True)
                label = hold.enter_context(_label(entry, source).open("ab"))
                found = try_lock(label)
                lock = found if os.path.samestat(os.fstat(label.fileno()), (entry / LABEL).stat()) else lock
            if lock != "taken":
                yield lock == "held"
                return
        if time.monotonic() > patience:
            log.info("Waiting for another process, which tokenizes the same rows in %s.", entry)
            patience = float("inf")
        time.sleep(_SECONDS_BETWEEN_TRIES)
        make_private(entry.parent)


def _label(folder: Path, source: str) -> Path:
    (label := folder / LABEL).touch(0o600)
    label.write_bytes(os.fsencode(source))
    return label


def _filled(folder: Path, source: str, fill: Fill) -> TokenStore:
    entry = folder.parent
    with TokenStoreWriter(folder) as writer:
        fill(writer, entry / _UNFINISHED)
    with ExitStack() as hold:
        try_lock(hold.enter_context(_label(folder, source).open("rb")), shared=True)
        store = TokenStore(folder.rename(entry.with_name(f"{entry.name}-{secrets.token_hex(4)}")))
        weakref.finalize(store, hold.pop_all().close)
    return store


def tokenizer_key(tokenizer: Any | None) -> str | None:
    if tokenizer is None or not tokenizer.is_fast:
        return None
    tokenizer("")  # a call leaves its padding and truncation in the backend
    settings = tokenizer.chat_template, tokenizer.special_tokens_map, tokenizer.split_special_tokens
    texts = tokenizer.backend_tokenizer.to_str(), json.dumps(settings, default=str), version("transformers")
    return _digest(text.encode() for text in texts)


def code_key(files: Iterable[Path]) -> str:
    return _digest(file.read_bytes() for file in sorted(files) if file.is_file() and os.access(file, os.R_OK))


@cache
def _own_code() -> str:
    return code_key(Path(__file__).parent.rglob("*.py"))


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()
