"""The code and the other models that a run depends on, and the record of what has changed since it began."""

import ast
import hashlib
import json
import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from plait.models.adapters import ADAPTER_WEIGHTS
from plait.models.hub import fetch, has_file
from plait.models.weight_files import find_weight_files, weights_digest
from plait.training import changes
from plait.training.recipe import Recipe, idle_sections
from plait.training.run_folder import RunFolder, replace_file
from plait.training.values import is_code_reference

log = logging.getLogger("plait")

Digests = dict[str, str]
"""By the path of a Python file, or the name of a model."""


def code_of(recipe: Recipe) -> Digests:
    """A transform isn't among it, since the rows that it gives are compared."""
    sections = recipe.model_dump(
        exclude={"data", "tokenizer", "generate", "output", *idle_sections(recipe.train.objective)}
    )
    files = (Path(text.rpartition(":")[0] or text) for text in _texts(sections) if is_code_reference(text))
    return {str(file): _digest(file) for file in files if file.is_file()}


def weights_of(models: list[str]) -> Digests:
    """Of teachers and reward classifiers, which may be adapters."""
    return {name: weights_digest(_weight_files(name)) for name in models}


def _weight_files(name: str) -> list[Path]:
    adapter = fetch(name, ADAPTER_WEIGHTS, revision=None) if has_file(name, ADAPTER_WEIGHTS, None) else None
    return [adapter] if adapter else find_weight_files(name, None)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _texts(inner)


def _digest(file: Path) -> str:
    """Of the file and of what it imports from its own folder. Comments and formatting don't count."""
    digest, files = hashlib.sha256(), [file]
    for own in files:
        with suppress(OSError, SyntaxError, ValueError):  # whoever runs the file says what is wrong with it
            tree = ast.parse(own.read_bytes())
            digest.update(ast.unparse(tree).encode(errors="replace"))
            files += sorted({found for found in _imports(tree, own, file.parent) if found.is_file()} - set(files))
    return digest.hexdigest()


def _imports(tree: ast.AST, file: Path, root: Path) -> Iterator[Path]:
    for node in ast.walk(tree):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        level, package = (node.level, node.module or "") if isinstance(node, ast.ImportFrom) else (0, "")
        for alias in node.names:
            path = file.parent.joinpath(*[".."] * (level - 1)).resolve() if level else root
            for part in filter(None, f"{package}.{alias.name}".split(".")):
                path /= part
                yield from (path.with_suffix(".py"), path / "__init__.py")


@dataclass
class ChangeLog:
    """Those that a resumed run goes on with. They enter `changes.jsonl` once nothing can refuse it any more."""

    folder: RunFolder
    step: int
    accepts_any: bool
    found: list[dict[str, Any]] = field(default_factory=list)

    def note(self, change: str, **details: Any) -> None:
        self.found.append({"after_step": self.step, "change": change, **details})

    def compare(self, now: Digests, then: Digests) -> None:
        """Code that has just failed may be mended without asking."""
        status = self.folder.read_status()
        mended = status.get("failed_in", ()) if status.get("status") == "failed" else ()
        # A run may have ended again before it has saved the digests that it went on with.
        then = {**then, **{line["of"]: line["digest"] for line in self._recorded_since() if "digest" in line}}
        for name in (name for name in now if then.get(name, now[name]) != now[name]):
            what = f"the code of {name} has" if is_code_reference(name) else f"the weights of {name} have"
            if not (self.accepts_any or name in mended):
                remedy = "Put that back, or set train.accept_changes=true to go on all the same."
                raise changes.refusal(self.folder, f"{what} changed", remedy)
            self.note(f"{what} changed", of=name, digest=now[name])

    def record(self) -> None:
        if new := [line for line in self.found if line not in self._recorded_since()]:
            for line in new:
                log.warning("From step %d on, %s. %s records that.", self.step + 1, line["change"], self._file)
            replace_file(self._file, "".join(json.dumps(line) + "\n" for line in [*self._recorded(), *new]))

    @property
    def _file(self) -> Path:
        return self.folder.path / "changes.jsonl"

    def _recorded(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self._file.read_bytes().splitlines()] if self._file.exists() else []

    def _recorded_since(self) -> Iterable[dict[str, Any]]:
        return [line for line in self._recorded() if line["after_step"] >= self.step]
