"""The loggers that a recipe names. The run goes on without one that fails."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import Any

from plait.errors import Refusal, first_line
from plait.training.monitor.logger import Logger
from plait.config.recipe import Recipe
from plait.training.run.folder import RunFolder

log = logging.getLogger("plait")


def check_installed(recipe: Recipe) -> None:
    # wandb leaves folders of its name behind, which Python finds as packages without an origin.
    if "wandb" in recipe.output.loggers and not ((spec := find_spec("wandb")) and spec.origin):
        raise Refusal(
            "output.loggers names wandb, which isn't installed. "
            "Run `pip install 'wandb>=0.32'`, or set output.loggers=tensorboard."
        )


class Loggers:
    def __init__(self, recipe: Recipe, folder: RunFolder) -> None:
        self._recipe, self._folder = recipe, folder
        self._working: dict[str, Logger] = {}

    @contextmanager
    def opened(self, done: int, steps: int) -> Iterator[None]:
        name: str
        for name in dict.fromkeys(self._recipe.output.loggers):
            with self._surviving(name):
                self._working[name] = self._open(name, done, steps)
        has_failed = True
        try:
            yield
            has_failed = False
        finally:
            for name in list(self._working):
                with self._surviving(name):
                    self._working.pop(name).close(has_failed)

    def log(self, metrics: Mapping[str, Any]) -> None:
        for name, logger in list(self._working.items()):
            with self._surviving(name):
                logger.log(metrics)

    def _open(self, name: str, done: int, steps: int) -> Logger:
        """Only rank 0 gets here, and pays for the import."""
        if name == "wandb":
            from plait.training.monitor.wandb_logger import WandbLogger

            return WandbLogger(self._folder, self._recipe, steps)
        from plait.training.monitor.tensorboard_logger import TensorBoardLogger

        return TensorBoardLogger(self._folder, done)

    @contextmanager
    def _surviving(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            log.warning(
                "The %s logger has failed, and the run goes on without it: %s: %s. %s keeps every step, and the "
                "logger catches up if you run `plait train %s` afterwards.",
                *(name, type(error).__name__, first_line(error).rstrip(".")),
                *(self._folder.metrics.name, self._folder.as_word),
            )
            if logger := self._working.pop(name, None):
                with suppress(Exception):
                    logger.close(has_failed=True)
