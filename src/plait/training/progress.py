"""How far a run has come, which is what its checkpoints hold besides the engine's state."""

import logging
from dataclasses import asdict, dataclass, field
from math import ceil
from typing import Any

from plait.data.dataset import Dataset
from plait.errors import Refusal
from plait.training import changes, migration
from plait.training.optimizer import LRSchedule
from plait.training.provenance import ChangeLog, Digests
from plait.training.recipe import Recipe
from plait.training.validation import validate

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
        changes.continued(recipe, validate(extra["recipe"]), folder)  # recipe.yaml may have been edited
        changes.check_config(config, extra["config"], folder)
        if (fingerprint := rows.fingerprint()) != extra["rows"]:
            if "digests" in extra or not migration.may_change_rows(recipe, rows.summary, rows.reads):
                raise changes.refusal(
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
