"""`data.transform`: the user's function, and what the rows that it gives depend on."""

import os
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from plait.data.cache import code_key
from plait.data.files.row import SourceRow, row_too_large
from plait.data.watching import FileWatcher, string_literals
from plait.errors import Refusal
from plait.limits import ROW_CHARACTERS
from plait.training.user_code import files_of, load_function


class Transform:
    def __init__(self, reference: str) -> None:
        self._reference, file = reference, Path(reference.rpartition(":")[0])
        variables = [
            (name, os.environ[name]) for name in string_literals(file) if name.isascii() and name in os.environ
        ]
        self.key = reference, code_key(code := files_of(file)), variables
        """All that is known before it runs. `watch` has the rest."""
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
        if sum(len(value) for value in fields.values() if isinstance(value, str | list)) > ROW_CHARACTERS:
            raise row_too_large(row.place, "data.transform has made it so.")
        return {name: value.tolist() if hasattr(value, "tolist") else value for name, value in fields.items()}

    @cached_property
    def _function(self) -> Callable[..., Any]:
        return load_function("data.transform", self._reference)
