"""Runs a recipe's `data.transform` on rows."""

import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from plait.config.user_code import attribute_errors, code_files, load_object
from plait.data.cache import code_key
from plait.data.file_watcher import FileStamps, FileWatcher, UsedFiles, string_literals
from plait.data.readers.files import SourceRow, row_too_large
from plait.data.readers.source import Source
from plait.data.transform_state import GlobalRandomness, is_users, state_digest
from plait.errors import Refusal
from plait.limits import ROW_CHARACTERS, ROW_IMAGE_BYTES

_KEY = "data.transform"
_LAUNCHERS_VARIABLE = re.compile(r"(LOCAL_|GROUP_|NODE_)?(RANK|WORLD_SIZE)|HOSTNAME|SLURM_(PROCID|LOCALID|NODEID)")
"""All ranks need the same rows, so a transform can use these only for its logs."""

_imported: set[str] = set()
"""The modules beside a transform that it has imported. They hold a part of its state."""


class Transform:
    """The user's `data.transform`, with a cache key for the rows that it gives."""

    def __init__(self, reference: str) -> None:
        self._reference, file = reference, Path(reference.rpartition(":")[0])
        names = (name for name in string_literals(file) if name.isascii() and not _LAUNCHERS_VARIABLE.fullmatch(name))
        variables = [(name, os.environ[name]) for name in names if name in os.environ]
        self._code = code_files(file)
        self.key = reference, code_key(self._code), variables
        """The key has what is known before the function runs. `watch` notes the files that it opens."""
        self.watch = FileWatcher(file, self._code)
        self.files = UsedFiles()
        self.restart()

    def __reduce__(self) -> tuple[Any, ...]:
        return Transform, (self._reference,)

    def restart(self, keeps_state: bool = False) -> None:
        """Forget its state, by loading its file again for the next row."""
        self._function: Callable[..., Any] | None = None
        self._randomness, self._keeps_state = GlobalRandomness(), keeps_state

    @property
    def stamps(self) -> FileStamps:
        """The stamps of the files that it has read, here or in the processes that `files` has heard of."""
        self.files.add(self.watch.uses)
        return self.files.stamps

    def keeps_state(self) -> bool:
        """Tell whether the rows so far may have an effect on later ones. The function may declare that itself."""
        if self._function and not self._keeps_state:
            declared = getattr(self._function, "keeps_state", None)
            self._keeps_state = self._has_changed() if declared is None else bool(declared)
        return self._keeps_state

    def apply(self, rows: Sequence[SourceRow], first: int) -> Iterator[tuple[SourceRow, dict[str, Any] | None]]:
        """Yield each row with its new fields. Random numbers follow from its index in the source, from `first` on."""
        self._load()
        with self._randomness.running():
            for index, row in enumerate(rows, first):
                self._randomness.seed(index)
                yield row, self(row)

    def __call__(self, row: SourceRow) -> dict[str, Any] | None:
        function = self._load()
        try:
            with self.watch.on(), attribute_errors(_KEY, self._reference, always=True):
                fields = function(dict(row.fields))
        except Refusal as error:
            raise Refusal(f"{error}\nThe row is from {row.place}.") from None
        if not isinstance(fields, Mapping | None):
            raise Refusal(
                f"{row.place}: data.transform returned a {type(fields).__name__}. Return a dict, or None to drop."
            )
        if fields is None:
            return None
        limit = ROW_CHARACTERS + bool(row.embedded) * ROW_IMAGE_BYTES
        if sum(len(value) for value in fields.values() if isinstance(value, str | list)) > limit:
            raise row_too_large(row.place, "data.transform has made it so.")
        return {name: value.tolist() if hasattr(value, "tolist") else value for name, value in fields.items()}

    def _load(self) -> Callable[..., Any]:
        if self._function is None:
            while _imported:
                sys.modules.pop(_imported.pop(), None)
            self._modules_seen, self._modules = set(sys.modules), list[ModuleType]()
            self.watch.has_overwritten = False
            with self.watch.on(), self._randomness.loading():
                self._function = load_object(_KEY, self._reference, "function")
            # Each further process that loaded the file would overwrite what the others have written.
            self._first_state = None if self.watch.has_overwritten else self._state()
        return self._function

    def _has_changed(self) -> bool:
        return self.watch.has_read_own_writing or self._first_state is None or self._state() != self._first_state

    def _state(self) -> bytes | None:
        for name in set(sys.modules) - self._modules_seen:  # a function may import one without keeping it
            self._modules_seen.add(name)
            if is_users(getattr(module := sys.modules[name], "__dict__", {})):
                self._modules.append(module)
                _imported.update([name] if Path(module.__file__ or "") in self._code else [])
        return state_digest(self._function, self._randomness.own_states, self._modules)


class Transforms:
    """The transforms of a recipe's sources. Sources that name the same function share it, and any state it keeps."""

    def __init__(self) -> None:
        self._loaded: dict[str, Transform] = {}

    def of(self, source: Source) -> Transform | None:
        if source.transform and source.transform not in self._loaded:
            self._loaded[source.transform] = Transform(source.transform)
        return self._loaded.get(source.transform or "")
