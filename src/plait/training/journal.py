"""What a run and its objective's tools tell each other."""

from dataclasses import dataclass, field
from typing import Any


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
