"""The code and the other models that a run depends on, and the record of what has changed since it began."""

import ast
import hashlib
import json
import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from plait.config.recipe import ModelSection, Recipe, unused_sections
from plait.config.resume_rules import config_changes
from plait.config.values import is_code_reference
from plait.engine.checkpoint.state import CheckpointState
from plait.engine.weights import check_base
from plait.errors import Refusal
from plait.models.adapters import ADAPTER_WEIGHTS
from plait.models.hub import fetch, has_file
from plait.models.weights import find_weight_files, weights_digest
from plait.training.inputs import make_model_ref
from plait.training.run import resume
from plait.training.run.folder import RunFolder, replace_file

log = logging.getLogger("plait")

Digests = dict[str, str]
"""By the path of a Python file, or the name of a model."""


def digest_code(recipe: Recipe) -> Digests:
    """A transform isn't among it, since the rows that it gives are compared."""
    sections = recipe.model_dump(
        exclude={"data", "tokenizer", "generate", "output", *unused_sections(dict(recipe), recipe.train.objective)}
    )
    files = (Path(text.rpartition(":")[0] or text) for text in _texts(sections) if is_code_reference(text))
    return {str(file): _digest(file) for file in files if file.is_file()}


def digest_weights(models: list[str]) -> Digests:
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
                raise resume.refusal(self.folder, f"{what} changed", remedy)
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


@dataclass(frozen=True)
class RunOrigin:
    weights: str | None
    """The digest of the base's weights files, if an adapter or a reference needs those."""
    has_reference: bool
    config: dict[str, Any]
    rows: str
    """The fingerprint of the training rows."""

    @classmethod
    def of(cls, model: ModelSection, has_reference: bool, config: dict[str, Any], rows: str) -> "RunOrigin":
        return cls(make_model_ref(model).digest() if model.lora or has_reference else None, has_reference, config, rows)

    @classmethod
    def read(cls, run: RunFolder) -> "RunOrigin | None":
        """From a file of its own, since users delete checkpoints. A run without that file has only those."""
        if _file(run).exists():
            try:
                return cls(**json.loads(_file(run).read_bytes()))
            except (ValueError, TypeError):
                raise Refusal(f"{_file(run)} is damaged. Delete it, and the run's checkpoints stand in.") from None
        for step in run.saved_steps():
            try:
                contents = CheckpointState.read(run.checkpoint(step))
            except (Refusal, RuntimeError, EOFError):
                continue
            extra, reference = contents.extra, contents.extra.get("first_weights")
            return cls(contents.base or reference, reference is not None, extra["config"], extra["rows"])
        return None

    def write(self, run: RunFolder) -> None:
        replace_file(_file(run), json.dumps(asdict(self), indent=2) + "\n")

    def check_base(self, model: ModelSection) -> None:
        origin = make_model_ref(model)
        check_base(self.weights, origin.digest() if self.weights else None)
        config = json.loads(origin.build_on_meta().config.to_json_string(use_diff=False))
        if changed := list(config_changes(config, self.config)):
            raise Refusal(
                f"The config of model.name={model.name} isn't the one that the run was trained with: "
                f"{'; '.join(changed)}. Put that one back, or set model.name to a copy that has it."
            )


def _file(run: RunFolder) -> Path:
    return run.path / "origin.json"
