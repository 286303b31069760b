"""What users' callbacks are made of. All of it is public; docs/watching.md describes it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(kw_only=True)
class RunState:
    """Where a run stands. Callbacks get it from plait, and only read it.

    Attributes:
        folder: the run's folder.
        step: how many steps are done, those before a resume included.
        total_steps: how many the run is to have.
    """

    folder: Path
    step: int
    total_steps: int
    _is_asked_to_stop: bool = field(default=False, init=False, repr=False)

    def stop(self) -> None:
        """Take no further step. All ranks save a checkpoint and write `model/`, and `plait.train` returns."""
        self._is_asked_to_stop = True


class Callback:
    """Override any of these, and pass an instance to `plait.train(recipe, callbacks=[...])`.

    They run in the process that has called `plait.train`; if every rank has, as under torchrun, on rank 0 alone.
    The ranks wait for them. If one raises, the run saves and ends, and `plait.train` raises that exception.
    """

    def on_start(self, run: RunState) -> None:
        """Before the first step, also of a run that is resumed."""

    def on_step(self, run: RunState, metrics: dict[str, Any]) -> None:
        """After each step, with its line of `metrics.jsonl`."""

    def on_evaluate(self, run: RunState, metrics: dict[str, Any]) -> None:
        """After `on_step` of a step that has evaluated, with its `eval_*` metrics."""

    def on_save(self, run: RunState, checkpoint: Path) -> None:
        """Once a checkpoint is whole. It is written beside training, so `run.step` may have moved on."""

    def on_end(self, run: RunState, status: str) -> None:
        """Last, in every run that got to `on_start`. `status` is `finished`, `stopped` or `failed`."""
