"""Records the code and the models that a run depends on, so that later commands notice if they have changed."""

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
from plait.data.dataset import Dataset
from plait.data.images.processor_files import ProcessorFiles
from plait.engine.checkpoint.state import CheckpointState
from plait.engine.weights import check_base
from plait.errors import Refusal
from plait.models.adapters import ADAPTER_WEIGHTS
from plait.models.files import find_weight_files, weights_digest
from plait.models.hub import fetch_optional
from plait.training.inputs import make_model_ref
from plait.training.run import resume
from plait.training.run.folder import RunFolder, replace_file

log = logging.getLogger("plait")

Digests = dict[str, str]
"""Digests by the path of a Python file, or by the name of a model."""
PROCESSOR = "the processor"
"""The name of the digest that a run with images has."""
_COLUMNS = "data.train"


def digest_code(recipe: Recipe) -> Digests:
    """Digests the user's code. `data.transform` is left out, since the rows that it gives are compared instead."""
    sections = recipe.model_dump(
        exclude={"data", "tokenizer", "generate", "output", *unused_sections(dict(recipe), recipe.train.objective)}
    )
    del sections["train"]["callbacks"]  # they can't change what is trained
    files = (Path(text.rpartition(":")[0] or text) for text in _strings_in(sections) if is_code_reference(text))
    return {str(file): _digest(file) for file in files if file.is_file()}


def digest_weights(models: list[str]) -> Digests:
    """Digests the weights of teachers and reward classifiers, which may be adapters."""
    return {name: weights_digest(_weight_files(name)) for name in models}


def digest_processor(files: ProcessorFiles) -> Digests:
    """Digests the processor's settings, which may change an image's pixels and leave its tokens as they are."""
    return {PROCESSOR: hashlib.sha256(json.dumps(files.settings, sort_keys=True).encode()).hexdigest()}


def digest_columns(rows: Dataset) -> Digests:
    """Digests the columns that a user's objective gets, which may change and leave the tokens as they are."""
    return {_COLUMNS: digest} if (digest := rows.columns_digest()) else {}


def _weight_files(name: str) -> list[Path]:
    adapter = fetch_optional(name, ADAPTER_WEIGHTS, None)
    return [adapter] if adapter else find_weight_files(name, None)


def _strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _strings_in(inner)


def _digest(file: Path) -> str:
    """Digests a file and what it imports from its own folder. Comments and formatting don't count."""
    digest, files = hashlib.sha256(), [file]
    for path in files:
        with suppress(OSError, SyntaxError, ValueError):  # whoever runs the file says what is wrong with it
            tree = ast.parse(path.read_bytes())
            digest.update(ast.unparse(tree).encode(errors="replace"))
            files += sorted(
                {found for found in _imported_files(tree, path, file.parent) if found.is_file()} - set(files)
            )
    return digest.hexdigest()


def _imported_files(tree: ast.AST, file: Path, root: Path) -> Iterator[Path]:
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
    """The changes that a resumed run accepts. They enter `changes.jsonl` once nothing can refuse the run any more."""

    folder: RunFolder
    step: int
    accepts_any: bool
    found: list[dict[str, Any]] = field(default_factory=list)

    def note(self, change: str, **details: Any) -> None:
        self.found.append({"after_step": self.step, "change": change, **details})

    def compare(self, current: Digests, previous: Digests) -> None:
        """Refuses a changed digest, unless `train.accept_changes` is set or the run has just failed in that file."""
        status = self.folder.read_status()
        failed_files = status.get("failed_in", ()) if status.get("status") == "failed" else ()
        # A run may have ended again before it has saved the digests that it went on with.
        previous = {**previous, **{line["of"]: line["digest"] for line in self._recorded_since() if "digest" in line}}
        for name in (name for name in current if previous.get(name, current[name]) != current[name]):
            parts = {PROCESSOR: "settings", _COLUMNS: "columns"}.get(name, "weights")
            what = f"the code of {name} has" if is_code_reference(name) else f"the {parts} of {name} have"
            if not (self.accepts_any or name in failed_files):
                remedy = "Put that back, or set train.accept_changes=true to go on all the same."
                raise resume.refusal(self.folder, f"{what} changed", remedy)
            self.note(f"{what} changed", of=name, digest=current[name])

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
    """The base model and the rows that a run began from."""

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
        """Reads `origin.json`, which outlives the checkpoints. For a run without that file, a checkpoint stands in."""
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
        """Refuses a base model whose weights or config aren't those that the run was trained on."""
        model_ref = make_model_ref(model)
        check_base(self.weights, model_ref.digest() if self.weights else None)
        config = json.loads(model_ref.build_on_meta().config.to_json_string(use_diff=False))
        if changed := list(config_changes(config, self.config)):
            raise Refusal(
                f"The config of model.name={model.name} isn't the one that the run was trained with: "
                f"{'; '.join(changed)}. Put that one back, or set model.name to a copy that has it."
            )


def _file(run: RunFolder) -> Path:
    return run.path / "origin.json"
