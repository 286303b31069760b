"""Keeps the model of a run's best evaluation in `best/`.

The checkpoint has the best value of the steps up to its own, by which `train.patience` counts. `best/` has its own
value, since after a kill it may be of a later step. So steps that run again count as they did, and can't make it worse.
"""

import ctypes
import hashlib
import json
import logging
import os
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict
from itertools import chain, count
from pathlib import Path
from typing import Any, NamedTuple

from plait.config.recipe import Recipe
from plait.data.dataset import Dataset
from plait.distributed.sync import run_on_rank0
from plait.engine.checkpoint.folder import flush
from plait.errors import explain_write_errors
from plait.training.best_metric import Criterion, check_among, known_metrics, mode_of
from plait.training.run.folder import BEST_RECORD, RunFolder
from plait.training.state import BestState, TrainerState

log = logging.getLogger("plait")

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def best_state(recipe: Recipe, rows: Dataset | None, state: TrainerState, saved: Mapping[str, Any]) -> BestState | None:
    """Goes on with the checkpoint's comparison, unless the recipe now measures something else."""
    if recipe.output.best is None or rows is None:
        return None
    if not recipe.train.eval_every:
        log.warning("Without train.eval_every the run evaluates only at its end, so best/ will be its last model.")
    measured_with = rows.fingerprint(), rows.columns_digest(), sorted(state.digests.values())
    criterion = Criterion(recipe.output.best, mode_of(recipe), hashlib.sha256(repr(measured_with).encode()).hexdigest())
    if (old := saved.get("best")) and old["criterion"] == asdict(criterion):
        return BestState(**old | {"criterion": criterion, "patience": recipe.train.patience})
    return BestState(criterion, recipe.train.patience, last_step=None if saved else 0)


class BestKeeper:
    """Ranks each evaluation, and writes `best/`. Every rank makes the same calls."""

    def __init__(self, recipe: Recipe, state: BestState, export: Callable[[Path], None]) -> None:
        self.state, self._export = state, export
        self._folder = RunFolder(Path(str(recipe.output.dir)))
        # A reward has no mean while it gives no score, so its absence proves nothing.
        self._may_be_absent = state.criterion.metric.startswith("eval_reward/") and bool(known_metrics(recipe))

    def note_baseline(self, scores: Mapping[str, float]) -> None:
        """The untrained model is no candidate. It only shows early whether the run has the metric."""
        self.state.baseline = self._value(scores)

    def rank(self, step: int, scores: Mapping[str, float], before_export: Callable[[], None]) -> None:
        """Counts the evaluation of the present weights. The state changes last, so a failed call can be repeated."""
        state, value = self.state, self._value(scores)
        if value is not None and state.criterion.is_better(value, state.value):
            if run_on_rank0("train", lambda: self._beats_folder(value)):
                before_export()
                self._export(_staging(self._folder))
                run_on_rank0("train", lambda: self._commit(_Record(state.criterion, value, step)))
            state.value, state.waited = value, 0
        else:
            state.waited += 1
        state.last_step = step

    def _value(self, scores: Mapping[str, float]) -> float | None:
        """It is rank 0's, since a user's metric may differ between ranks."""
        state = self.state

        def read() -> float | None:
            if state.value is None and state.baseline is None and not self._may_be_absent:
                check_among(state.criterion.metric, [name for name in scores if name.startswith("eval_")])
            return None if (value := scores.get(state.criterion.metric)) is None else float(value)

        return run_on_rank0("train", read)

    def _beats_folder(self, value: float) -> bool:
        kept = _Record.read(self._folder.best, self.state.criterion)
        return kept is None or self.state.criterion.is_better(value, kept.value)

    def _commit(self, record: "_Record") -> None:
        best, staging = self._folder.best, _staging(self._folder)
        with explain_write_errors("The best model", best):
            record.write(staging)
            for path in (*staging.rglob("*"), staging):
                flush(path)
            if best.exists() and _Record.read(best, record.criterion) is None:
                _set_aside(best)
            if not (best.exists() and _exchange(staging, best)):
                if best.exists():
                    best.rename(_replaced(self._folder))
                staging.rename(best)
            flush(best.parent)
            clean_up_best(self._folder)


def clean_up_best(folder: RunFolder) -> None:
    """Removes what a replacement has left. If it was killed between its two renames, the old model comes back."""
    if _replaced(folder).exists() and not folder.best.exists():
        _replaced(folder).rename(folder.best)
    for leftover in (_staging(folder), _replaced(folder)):
        shutil.rmtree(leftover, ignore_errors=True)


def log_best(folder: RunFolder, state: BestState) -> None:
    """Says at the end of a run what `best/` holds."""
    criterion = state.criterion
    if (kept := _Record.read(folder.best, criterion)) is None:
        log.warning("The run has no model in %s that output.best=%s has chosen.", folder.best, criterion.metric)
        return
    log.info("The best model, with %s %.4f after step %d, is in %s", criterion.metric, *kept[1:], folder.best)
    if state.baseline is not None and not criterion.is_better(kept.value, state.baseline):
        log.warning("It is no better than the model before training, which had %.4f.", state.baseline)


class _Record(NamedTuple):
    """What the model in `best/` was chosen by. It lies in that folder, so that the two are replaced together."""

    criterion: Criterion
    value: float
    step: int

    @classmethod
    def read(cls, folder: Path, criterion: Criterion) -> "_Record | None":
        """Returns `None` unless the folder's model was chosen by `criterion`."""
        with suppress(FileNotFoundError, NotADirectoryError, ValueError, LookupError, TypeError):
            fields = json.loads((folder / BEST_RECORD).read_bytes())
            if all(fields[name] == own for name, own in asdict(criterion).items()):
                return cls(criterion, float(fields["value"]), int(fields["step"]))
        return None

    def write(self, folder: Path) -> None:
        fields = {"step": self.step, "value": self.value} | asdict(self.criterion)
        (folder / BEST_RECORD).write_text(json.dumps(fields, indent=2) + "\n")


def _set_aside(best: Path) -> None:
    """A model that was chosen in another way, or a folder of the user's own, isn't for this comparison to delete."""
    suffixes = chain([""], (f"-{number}" for number in count(2)))
    free = next(path for suffix in suffixes if not (path := best.with_name(f"earlier-{best.name}{suffix}")).exists())
    log.warning("%s wasn't chosen by this metric on these rows, so it moves to %s.", best, best.rename(free))


def _exchange(one: Path, other: Path) -> bool:
    """Swaps two folders atomically, if the file system can: Linux's local ones do, and NFS doesn't."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return bool(rename and rename(_AT_FDCWD, os.fsencode(one), _AT_FDCWD, os.fsencode(other), _RENAME_EXCHANGE) == 0)


def _staging(folder: RunFolder) -> Path:
    return folder.path / ".best.partial"


def _replaced(folder: RunFolder) -> Path:
    return folder.path / ".best.replaced"
