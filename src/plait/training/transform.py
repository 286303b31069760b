"""Runs a recipe's `data.transform` on rows."""

import os
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from plait.config.user_code import code_files, load_function
from plait.data.cache import code_key
from plait.data.file_watcher import FileWatcher, string_literals
from plait.data.readers.files import SourceRow, row_too_large
from plait.data.readers.source import Source
from plait.errors import Refusal
from plait.limits import ROW_CHARACTERS, ROW_IMAGE_BYTES


class Transform:
    """The user's `data.transform`, with a cache key for the rows that it gives."""

    def __init__(self, reference: str) -> None:
        self._reference, file = reference, Path(reference.rpartition(":")[0])
        variables = [
            (name, os.environ[name]) for name in string_literals(file) if name.isascii() and name in os.environ
        ]
        self.key = reference, code_key(code := code_files(file)), variables
        """The key has what is known before the function runs. `watch` notes the files that it opens."""
        self.watch = FileWatcher(file, code)

    def __call__(self, row: SourceRow) -> dict[str, Any] | None:
        with self.watch.on():
            function = self._function
            try:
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

    @cached_property
    def _function(self) -> Callable[..., Any]:
        return load_function("data.transform", self._reference)


class Transforms:
    """The transforms of a recipe's sources. Sources that name the same function share it, and any state it keeps."""

    def __init__(self) -> None:
        self._loaded: dict[str, Transform] = {}

    def of(self, source: Source) -> Transform | None:
        if source.transform and source.transform not in self._loaded:
            self._loaded[source.transform] = Transform(source.transform)
        return self._loaded.get(source.transform or "")
