"""A moment between an engine's calls, to go back to when a later call has failed."""

from plait.engine.engine import Engine


class Savepoint:
    """Remembers an engine's small state. It copies no tensor, so it holds only until an update begins."""

    def __init__(self, engine: Engine) -> None:
        self._runner, self._optimizer = engine._runner, engine._optimizer
        self._random = self._runner.random_state()
        self._scale = self._optimizer.loss_scale.state() if self._optimizer else None
        self._begun, self._ended = self._updates()

    def roll_back(self) -> int | None:
        """Return how many whole updates have been made since, or `None` if the weights are half changed.

        Updates stay. If there were none, the random state and the loss scale go back to what they were.
        """
        begun, ended = self._updates()
        if not self._runner.has_masters or begun - self._begun != ended - self._ended:
            return None
        if ended == self._ended:
            self._runner.restore_random_state(self._random)
            if self._optimizer:
                self._optimizer.loss_scale.restore(self._scale)
        return ended - self._ended

    def _updates(self) -> tuple[int, int]:
        return (self._optimizer.updates_begun, self._optimizer.updates) if self._optimizer else (0, 0)
