"""Finds a run's newest undamaged checkpoint, and saves new ones in place of old ones."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain, count
from pathlib import Path
from typing import Any

from plait.distributed.background import BackgroundTask
from plait.distributed.sync import run_on_all
from plait.engine.checkpoint import folder as checkpoint_folder
from plait.engine.checkpoint.folder import DamagedCheckpoint
from plait.engine.engine import Engine
from plait.errors import Refusal
from plait.training.run.folder import RunFolder

log = logging.getLogger("plait")


def find_last_valid(folder: RunFolder, steps: list[int], verify: Callable[[Path], object]) -> int | None:
    """Returns the first of `steps` whose checkpoint is undamaged, or `None` if there are no steps.

    If all are damaged it refuses, since starting again from nothing is the user's decision.
    """
    for step in steps:
        try:
            verify(folder.checkpoint(step))
        except DamagedCheckpoint as damage:
            log.warning("The checkpoint %s is damaged, and is passed over: %s.", damage.path, damage.reason)
        else:
            return step
    if steps:
        raise Refusal(
            f"Every checkpoint in {folder.checkpoints} is damaged: {', '.join(f'step-{step}' for step in steps)}. "
            "Copy one again, or begin anew in another output.dir."
        )
    return None


def clean_up_checkpoints(folder: RunFolder, resumed: int) -> None:
    """Removes half-written checkpoints, and renames those beyond step `resumed`, which are damaged, out of the way."""
    for name in checkpoint_folder.remove_leftovers(folder.checkpoints):
        log.info("The checkpoint %s was only half written, and is removed.", folder.checkpoints / name)
    for path in (folder.checkpoint(step) for step in folder.saved_steps() if step > resumed):
        suffixes = chain([""], (f"-{number}" for number in count(2)))
        names = (path.with_name(f"damaged-{path.name}{suffix}") for suffix in suffixes)
        path.rename(next(name for name in names if not name.exists()))


class CheckpointManager:
    """Saves a run's checkpoints, at most one at a time, and keeps only the newest `keep`."""

    def __init__(
        self, engine: Engine, folder: RunFolder, keep: int, saved: int, on_save: Callable[[Path], None]
    ) -> None:
        """On rank 0, `on_save` gets each new checkpoint once it is whole, and before a later one can replace it."""
        self._engine, self._folder, self._keep, self._started = engine, folder, keep, saved
        self._on_save, self._completed = on_save, saved
        self._task: BackgroundTask | None = None
        self._remover = ThreadPoolExecutor(1)

    @property
    def is_idle(self) -> bool:
        return self._task is None or self._task.done()

    def save(self, step: int, extra: dict[str, Any], wait: bool, keep_extra: bool) -> None:
        """Saves a step unless it is saved. `keep_extra` keeps one more until `close`, in case this one is ruined."""
        if step > self._started:
            self.wait()
            run_on_all("train", lambda: self._folder.flush_metrics() if self._engine.rank == 0 else None)
            self._task, self._started = self._engine.save(self._folder.checkpoint(step), extra, wait=wait), step
            if self._engine.rank == 0:
                self._remover.submit(self._remove_old, self._task, self._keep + keep_extra)

    def wait(self) -> None:
        """Waits for the save that is under way, and raises its error."""
        task, self._task = self._task, None
        if task is not None:
            step, self._started = self._started, self._completed  # if it has failed, that step can be saved again
            task.wait()
            self._started = self._completed = step
            if self._engine.rank == 0:
                self._on_save(self._folder.checkpoint(step))

    def close(self) -> None:
        """Waits for the last save, and removes old checkpoints, which a kill may have left after an earlier save."""
        self.wait()
        if self._engine.rank == 0:
            self._remover.submit(self._remove_old, None, self._keep)
        self._remover.shutdown()

    def _remove_old(self, task: BackgroundTask | None, keep: int) -> None:
        """Removes old checkpoints, but only once the new one is complete."""
        if task is not None:
            task.wait()
        for step in self._folder.saved_steps()[keep:]:
            with suppress(OSError):
                checkpoint_folder.remove(self._folder.checkpoint(step))
