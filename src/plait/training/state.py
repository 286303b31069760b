"""How far a run has come, which is what its checkpoints hold besides the engine's state."""

import logging
from dataclasses import asdict, dataclass, field
from math import ceil
from typing import Any

from plait.data.dataset import Dataset
from plait.errors import Refusal
from plait.training.optim import LRSchedule
from plait.config.recipe import Recipe
from plait.training.run import migration, resume
from plait.training.run.provenance import ChangeLog, Digests
from plait.config.validation import validate

log = logging.getLogger("plait")


@dataclass
class TrainerState:
    step: int
    """Also the data cursor: a step's rows follow from its number and the seed, on any layout."""
    updates: int
    """Skipped steps don't move the schedule."""
    schedule: LRSchedule
    rows: str
    """The fingerprint of the training rows."""
    config: dict[str, Any]
    digests: Digests = field(default_factory=dict)
    """Of the users' code and the other models."""

    @classmethod
    def new(cls, recipe: Recipe, rows: Dataset, config: dict[str, Any]) -> "TrainerState":
        steps = _length(recipe, rows)
        if recipe.optimizer.warmup > steps:
            log.warning("optimizer.warmup lasts beyond the last step, %d, so optimizer.lr is never reached.", steps)
        return cls(0, 0, LRSchedule.of(recipe.optimizer, steps), rows.fingerprint(), config)

    @classmethod
    def resumed(
        cls, extra: dict[str, Any], recipe: Recipe, rows: Dataset, config: dict[str, Any], accepted: ChangeLog
    ) -> "TrainerState":
        folder = accepted.folder
        resume.continued(recipe, validate(extra["recipe"]), folder)  # recipe.yaml may have been edited
        resume.check_config(config, extra["config"], folder)
        if (fingerprint := rows.fingerprint()) != extra["rows"]:
            if "digests" in extra or not migration.may_change_rows(recipe, rows.summary, rows.reads):
                raise resume.refusal(
                    folder, "data.train has other rows or tokens than it had, or another mix or share held out"
                )
            accepted.note(migration.OTHER_ROWS + migration.OTHER_SHARE * isinstance(recipe.data.eval, float))
        for change in migration.other_changes(recipe) if "digests" not in extra else ():
            accepted.note(change)
        steps, step, updates = _length(recipe, rows), extra["step"], extra["updates"]
        if steps < step:
            raise Refusal(
                f"The run in {folder.path} is at step {step}, beyond the {steps} that it is now to have. "
                f"Set train.steps={step} or more."
            )
        old = LRSchedule(**extra["schedule"])
        new = old.with_length(recipe.optimizer, steps, updates)
        if new.height < old.height:
            rate = old.rate(recipe.optimizer, updates - 1)
            log.warning("With optimizer.reschedule=false, the learning rate goes on falling from %.3g.", rate)
        return cls(step, updates, new, fingerprint, config, extra.get("digests", {}))

    @property
    def steps(self) -> int:
        return self.schedule.steps

    def as_extra(self, recipe: Recipe) -> dict[str, Any]:
        return asdict(self) | {"recipe": recipe.model_dump(mode="json")}


def _length(recipe: Recipe, rows: Dataset) -> int:
    return recipe.train.steps or ceil(recipe.train.epochs * rows.steps_per_epoch(recipe.train.batch_size))


@dataclass
class StepState:
    step: int = 0
    """The one that is under way."""
    draws: int = 0
    """How often it has sampled. With `step` that keys the samples, so a step that fails can be made again."""
    samples: list[dict[str, Any]] = field(default_factory=list)
    first_weights: str | None = None
    """The digest of the files that the reference was read from."""
    other_models: list[str] = field(default_factory=list)
    """The names of teachers and reward classifiers, whose weights a resumed run compares."""

    def turn_to(self, step: int) -> None:
        self.step, self.draws, self.samples = step, 0, []
