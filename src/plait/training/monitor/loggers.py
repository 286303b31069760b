"""Sends a run's metrics to the dashboards that `output.loggers` names. The run goes on without one that fails."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pkgutil import resolve_name
from typing import Any

from plait.config.recipe import Recipe
from plait.errors import first_line
from plait.training.callbacks import Callback, RunState
from plait.training.run.folder import RunFolder

log = logging.getLogger("plait")

_CLASSES = {
    "tensorboard": "plait.training.monitor.tensorboard_logger:TensorBoardLogger",
    "wandb": "plait.training.monitor.wandb_logger:WandbLogger",
}
"""Each is a callback. `metrics.jsonl` is the run's history, and `on_start` makes the dashboard agree with it."""


def make_loggers(recipe: Recipe, folder: RunFolder) -> list[Callback]:
    return [_OptionalLogger(name, recipe, folder) for name in dict.fromkeys(recipe.output.loggers)]


class _OptionalLogger(Callback):
    """Imports a logger as the run starts, so only on rank 0, and drops it with a warning once it fails."""

    def __init__(self, name: str, recipe: Recipe, folder: RunFolder) -> None:
        self._name, self._recipe, self._folder = name, recipe, folder
        self._logger = Callback()

    def on_start(self, run: RunState) -> None:
        with self._dropping_on_error(run):
            self._logger = resolve_name(_CLASSES[self._name])(self._folder, self._recipe)
            self._logger.on_start(run)

    def on_baseline(self, run: RunState, metrics: dict[str, Any]) -> None:
        with self._dropping_on_error(run):
            self._logger.on_baseline(run, metrics)

    def on_step(self, run: RunState, metrics: dict[str, Any]) -> None:
        with self._dropping_on_error(run):
            self._logger.on_step(run, metrics)

    def on_end(self, run: RunState, status: str) -> None:
        logger, self._logger = self._logger, Callback()
        with self._dropping_on_error(run):
            logger.on_end(run, status)

    @contextmanager
    def _dropping_on_error(self, run: RunState) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            log.warning(
                "The %s logger has failed, and the run goes on without it: %s: %s. %s keeps every step, and the "
                "logger catches up if you run `plait train %s` afterwards.",
                *(self._name, type(error).__name__, first_line(error).rstrip(".")),
                *(self._folder.metrics.name, self._folder.as_word),
            )
            logger, self._logger = self._logger, Callback()
            with suppress(Exception):
                logger.on_end(run, "failed")
