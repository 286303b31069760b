"""Stores under a key of all that went into them, so that a source is tokenized once."""

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Callable, Iterable
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from plait.data.store import Store, StoreWriter
from plait.errors import writing

log = logging.getLogger("plait")


def cached(ingredients: Iterable[object], fill: Callable[[StoreWriter], None]) -> Path:
    """The store's folder. Of all who ask for it at once, one fills it."""
    folder = _home() / _digest(repr(part).encode() for part in (_own_code(), *ingredients))[:32]
    if Store.is_whole(folder):
        return folder
    with writing("The tokens, whose place PLAIT_CACHE sets,", folder.parent):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with _acquired(FileLock(folder.with_suffix(".lock"))):
            if not Store.is_whole(folder):
                _fill(folder, fill)
    return folder


def _home() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "plait"
    return Path(os.environ.get("PLAIT_CACHE") or default).expanduser() / "tokens"


def _acquired(lock: FileLock) -> Any:
    try:
        return lock.acquire(timeout=5)
    except Timeout:
        log.info("Waiting for another process, which tokenizes the same rows and holds %s.", lock.lock_file)
        return lock.acquire()


def _fill(folder: Path, fill: Callable[[StoreWriter], None]) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    try:
        with StoreWriter(folder) as writer:
            fill(writer)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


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
