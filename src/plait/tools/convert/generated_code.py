"""The Python file that goes with a recipe, for what only a function can say, such as a data set's own format."""

import hashlib
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from textwrap import indent
from typing import Any

from plait.errors import Refusal
from plait.tools.convert.parsing import quote

_HEAD = '''"""Written by `plait convert`, for the recipe that names this file."""

from __future__ import annotations
'''


@dataclass
class GeneratedCode:
    """It copies the source of plait's own functions. A config's text enters only as literals, so it is never run."""

    path: Path
    _sources: dict[str, None] = field(default_factory=dict)
    _calls: dict[str, str] = field(default_factory=dict)
    """The name of each function that the recipe calls, by the rest of its definition."""

    @classmethod
    def for_config(cls, config: Path, folder: Path) -> "GeneratedCode":
        return cls(folder.absolute() / (re.sub(r"\W", "_", config.stem, flags=re.ASCII)[:100] + "_rows.py"))

    def transform(self, function: Callable[..., Any], **arguments: Any) -> str:
        """Return a `FILE.py:FUNCTION` that calls `function(row, **arguments)`.

        The function must need nothing from its module, so it has its imports and helpers inside.
        """
        return self._add("transform", "row", function, arguments)

    def optimizer(self, function: Callable[..., Any], **arguments: Any) -> str:
        """Likewise for `optimizer.name`."""
        return self._add("optimizer", "groups, **options", function, arguments)

    def _add(self, kind: str, parameters: str, function: Callable[..., Any], arguments: dict[str, Any]) -> str:
        self._sources[inspect.getsource(function)] = None
        lines = "".join(f"{line},\n" for line in [parameters, *(f"{key}={own!r}" for key, own in arguments.items())])
        rest = f"({parameters}):\n    return {function.__name__}(\n{indent(lines, 8 * ' ')}    )\n"
        return f"{self.path}:{self._calls.setdefault(rest, f'{kind}_{len(self._calls) + 1}')}"

    @property
    def text(self) -> str:
        calls = (f"def {name}{rest}" for rest, name in self._calls.items())
        return "\n\n".join([_HEAD, *self._sources, *calls]) if self._calls else ""

    def write(self) -> Path:
        """Return where the text is. Another file of that name may be edited or in use, so it stays as it is."""
        content = self.text.encode()
        for path in (self.path, self.path.with_stem(f"{self.path.stem}_{hashlib.sha256(content).hexdigest()[:8]}")):
            try:
                if not path.exists():
                    path.write_bytes(content)
                if path.read_bytes() == content:
                    return path
            except OSError as error:
                raise Refusal(
                    f"The recipe needs {quote(path)}, which can't be written: {error.strerror}. "
                    "Run the command in a folder of yours."
                ) from None
        raise Refusal(f"The recipe needs {quote(self.path)}, which exists with other content. Move that away.")
