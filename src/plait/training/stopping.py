"""Being asked to stop: by a signal to any process of a run, or by the clock."""

import logging
import signal
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

log = logging.getLogger("plait")

CTRL_C, TIME_LIMIT, CALLBACK = "SIGINT", "train.time_limit", "a callback"

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_TRAINING = "training"


@dataclass(frozen=True)
class Stop:
    """Signals leave their names in a folder, which the process that starts ranks shares with them."""

    folder: Path
    deadline: float | None

    @classmethod
    @contextmanager
    def after(cls, seconds: float | None) -> Iterator["Stop"]:
        with tempfile.TemporaryDirectory(prefix="plait-") as folder:
            stop = cls(Path(folder), time.time() + seconds if seconds else None)
            with stop.listening(_SIGNALS):
                yield stop

    @contextmanager
    def listening(self, numbers: tuple[signal.Signals, ...] = _SIGNALS[1:]) -> Iterator[None]:
        """A rank doesn't listen for Ctrl-C, which reaches its parent too and would count twice."""
        can_listen = threading.current_thread() is threading.main_thread()
        earlier = {number: signal.signal(number, self._note) for number in numbers if can_listen}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def note_training(self) -> None:
        """After every step, since systems clear away temporary files that lie untouched."""
        self.folder.mkdir(mode=0o700, exist_ok=True)
        (self.folder / _TRAINING).touch()

    @property
    def has_trained(self) -> bool:
        return (self.folder / _TRAINING).exists()

    @property
    def signal_name(self) -> str | None:
        return next((number.name for number in _SIGNALS if (self.folder / number.name).exists()), None)

    @property
    def reason(self) -> str | None:
        return self.signal_name or (TIME_LIMIT if self.deadline and time.time() >= self.deadline else None)

    def _note(self, number: int, frame: Any) -> None:
        note = self.folder / signal.Signals(number).name
        is_ctrl_c = number == signal.SIGINT
        if is_ctrl_c and (note.exists() or not self.has_trained):  # before the first step there is nothing to save
            raise KeyboardInterrupt
        self.folder.mkdir(mode=0o700, exist_ok=True)
        note.touch()
        if is_ctrl_c:  # only now, or one that follows at once would count as the first
            log.warning("The run will save and stop after this step. Press Ctrl-C again to stop at once.")
