"""The checkpoints of a run: finding the last whole one, and saving new ones in place of old ones."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count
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
    """`None` if there are none. If all are damaged, starting again from nothing isn't plait's to decide."""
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
    """Damaged checkpoints stay for a person to look at, under a name that no run reads or writes."""
    for name in checkpoint_folder.remove_leftovers(folder.checkpoints):
        log.info("The checkpoint %s was only half written, and is removed.", folder.checkpoints / name)
    for path in (folder.checkpoint(step) for step in folder.saved_steps() if step > resumed):
        names = (path.with_name(f"damaged-{path.name}{f'-{number}' * (number > 1)}") for number in count(1))
        path.rename(next(name for name in names if not name.exists()))


class CheckpointManager:
    def __init__(
        self, engine: Engine, folder: RunFolder, keep: int, saved: int, on_save: Callable[[Path], None]
    ) -> None:
        """On rank 0, `on_save` gets each new checkpoint once it is whole, and before a later one can replace it."""
        self._engine, self._folder, self._keep, self._saved = engine, folder, keep, saved
        self._on_save, self._whole = on_save, saved
        self._task: BackgroundTask | None = None
        self._sweeper = ThreadPoolExecutor(1)

    @property
    def is_idle(self) -> bool:
        return self._task is None or self._task.done()

    def save(self, step: int, extra: dict[str, Any], wait: bool, keep_extra: bool) -> None:
        """With `keep_extra` one more stays until `close`, since these weights may yet turn out to be ruined."""
        if step > self._saved:
            self.wait()
            run_on_all("train", lambda: self._folder.flush_metrics() if self._engine.rank == 0 else None)
            self._task, self._saved = self._engine.save(self._folder.checkpoint(step), extra, wait=wait), step
            if self._engine.rank == 0:
                self._sweeper.submit(self._sweep, self._task, self._keep + keep_extra)

    def wait(self) -> None:
        task, self._task = self._task, None
        if task is not None:
            step, self._saved = self._saved, self._whole  # if it has failed, that step can be saved again
            task.wait()
            self._saved = self._whole = step
            if self._engine.rank == 0:
                self._on_save(self._folder.checkpoint(step))

    def close(self) -> None:
        """A kill may have come between a save and its sweep."""
        self.wait()
        if self._engine.rank == 0:
            self._sweeper.submit(self._sweep, None, self._keep)
        self._sweeper.shutdown()

    def _sweep(self, task: BackgroundTask | None, keep: int) -> None:
        """Old checkpoints go only once the new one is whole."""
        if task is not None:
            task.wait()
        for step in self._folder.saved_steps()[keep:]:
            with suppress(OSError):
                checkpoint_folder.remove(self._folder.checkpoint(step))
