"""The state of a run: what its checkpoints hold besides the engine's state, and what one step keeps in passing."""

import logging
from dataclasses import asdict, dataclass, field
from math import ceil
from typing import Any

from plait.config.recipe import Recipe
from plait.data.feed import Feed
from plait.errors import Refusal
from plait.training.best_metric import Criterion
from plait.training.optim import LRSchedule

log = logging.getLogger("plait")


@dataclass
class PendingWork:
    """What is still to follow the last finished step. Checkpoints hold it, so that a resumed run catches up."""

    metrics: dict[str, Any] | None = None
    """The step's line of `metrics.jsonl`, until rank 0 has written it."""
    evaluation: bool = False
    export: bool = False


@dataclass
class BestState:
    """How the run's evaluations have ranked under `output.best`."""

    criterion: Criterion
    patience: int | None
    last_step: int | None
    """The last step whose evaluation has been counted, or `None` if the comparison begins in a resumed run."""
    value: float | None = None
    waited: int = 0
    """The evaluations since the best one."""
    baseline: float | None = None
    """The value before the first step."""


@dataclass
class TrainerState:
    """How far a run has come, and what it was trained on. The names of the fields are keys of stored checkpoints."""

    step: int
    """The finished steps. Unless they are streamed, a step's rows follow from its number and the seed."""
    updates: int
    """The finished steps that weren't skipped. Only those advance the schedule."""
    schedule: LRSchedule
    rows: str
    """The fingerprint of the training rows."""
    config: dict[str, Any]
    """The model's config."""
    digests: dict[str, str] = field(default_factory=dict)
    """The digests of the user's code and of the other models."""
    first_weights: str | None = None
    """The digest of the files that the reference model was read from."""
    due: PendingWork = field(default_factory=PendingWork)
    best: BestState | None = None
    position: str | None = None
    """Where a stream stands after `step`, as JSON."""

    @classmethod
    def new(cls, recipe: Recipe, feed: Feed, config: dict[str, Any]) -> "TrainerState":
        steps = _total_steps(recipe, feed)
        if recipe.optimizer.warmup > steps:
            log.warning("optimizer.warmup lasts beyond the last step, %d, so optimizer.lr is never reached.", steps)
        return cls(0, 0, LRSchedule.of(recipe.optimizer, steps), feed.fingerprint(), config)

    @classmethod
    def resumed(cls, saved: dict[str, Any], recipe: Recipe, feed: Feed, config: dict[str, Any]) -> "TrainerState":
        """Restores the state from a checkpoint, with the schedule fitted to the length that the recipe now has."""
        steps, step, updates = _total_steps(recipe, feed), saved["step"], saved["updates"]
        if steps < step:
            raise Refusal(
                f"The run in {recipe.output.dir} is at step {step}, beyond the {steps} that it is now to have. "
                f"Set train.steps={step} or more."
            )
        old = LRSchedule(**saved["schedule"])
        schedule = old.with_length(recipe.optimizer, steps, updates)
        if schedule.height < old.height:
            rate = old.rate(recipe.optimizer, updates - 1)
            log.warning("With optimizer.reschedule=false, the learning rate goes on falling from %.3g.", rate)
        digests, due = saved.get("digests", {}), PendingWork(**saved.get("due", {}))
        return cls(step, updates, schedule, feed.fingerprint(), config, digests, saved["first_weights"], due)

    @property
    def total_steps(self) -> int:
        return self.schedule.steps

    @property
    def is_finished(self) -> bool:
        return self.step == self.total_steps or self.is_out_of_patience

    @property
    def is_out_of_patience(self) -> bool:
        best = self.best
        return bool(best and best.patience and best.waited >= best.patience and self.step < self.total_steps)

    def to_checkpoint(self, recipe: Recipe, objective_state: Any) -> dict[str, Any]:
        return asdict(self) | {"recipe": recipe.model_dump(mode="json"), "objective": objective_state}


def _total_steps(recipe: Recipe, feed: Feed) -> int:
    return recipe.train.steps or ceil(recipe.train.epochs * feed.steps_per_epoch())


@dataclass
class StepState:
    """What the trainer and the rollouts share about the step that is under way."""

    step: int = 0
    num_rollouts: int = 0
    """Together with `step` this seeds the sampling, so a step that fails can be repeated exactly."""
    samples: list[dict[str, Any]] = field(default_factory=list)
    """A few completions, for `samples.jsonl`."""
    batch: dict[str, Any] | None = None
    next_batch: dict[str, Any] | None = None
    """With a server, this step's batch and the next one's, unless no step follows that trains."""

    def begin(self, step: int) -> None:
        self.step, self.num_rollouts, self.samples = step, 0, []
