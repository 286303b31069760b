"""A moment between an engine's calls, to go back to when a later call has failed."""

from plait.engine.engine import Engine


class Savepoint:
    """It copies no tensor, so it holds only until an update begins."""

    def __init__(self, engine: Engine) -> None:
        self._passes, self._updater = engine._passes, engine._updater
        self._random = self._passes.random_state()
        self._scale = self._updater.loss_scale.state() if self._updater else None
        self._begun = self._updater.updates_begun if self._updater else 0

    def go_back(self) -> bool:
        """Whether a checkpoint would now be what it would have been then."""
        self._passes.restore_random_state(self._random)
        if self._updater:
            self._updater.loss_scale.restore(self._scale)
        return self._passes.has_masters and (not self._updater or self._updater.updates_begun == self._begun)
