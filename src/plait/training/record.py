"""What a run began from, so that later commands notice if its base model or its rows have changed."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from plait.engine.base import check_base
from plait.engine.checkpoint.contents import CheckpointState
from plait.errors import Refusal
from plait.training import changes
from plait.training.inputs import make_model_ref
from plait.training.recipe import ModelSection
from plait.training.run_folder import RunFolder, replace_file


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
        config = json.loads(origin.skeleton().config.to_json_string(use_diff=False))
        if changed := list(changes.differences(config, self.config)):
            raise Refusal(
                f"The config of model.name={model.name} isn't the one that the run was trained with: "
                f"{'; '.join(changed)}. Put that one back, or set model.name to a copy that has it."
            )


def _file(run: RunFolder) -> Path:
    return run.path / "origin.json"
