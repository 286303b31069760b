"""Notices that a run should stop, because any of its processes got a signal or its time limit has passed."""

import logging
import signal
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from plait.distributed import interrupts
from plait.distributed.interrupts import Stopped

log = logging.getLogger("plait")

CTRL_C, TIME_LIMIT, CALLBACK = "SIGINT", "train.time_limit", "a callback"
PATIENCE = "train.patience"
"""The reason of a run that has finished before its last step."""

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
STOP_REASONS = (None, *(number.name for number in _SIGNALS), TIME_LIMIT)
"""All values of `StopRequest.reason`. Ranks tell each other theirs by its index."""
_TRAINING = "training"


@dataclass
class StopRequest:
    """A signal sets a flag, which is a file in a folder that the launching process shares with its ranks."""

    folder: Path
    deadline: float | None
    _local_flags: set[str] = field(default_factory=set)
    """The flags that this process has set. They count even if the folder's disk is full."""
    _raises: bool = False

    @classmethod
    @contextmanager
    def after(cls, seconds: float | None) -> Iterator["StopRequest"]:
        """Listens for signals, with a time limit of `seconds` if there is one."""
        with tempfile.TemporaryDirectory(prefix="plait-") as folder:
            stop = cls(Path(folder), time.time() + seconds if seconds else None)
            with stop.listening(_SIGNALS):
                yield stop

    @contextmanager
    def listening(self, numbers: tuple[signal.Signals, ...] = _SIGNALS[1:]) -> Iterator[None]:
        """Handles these signals. A rank leaves out Ctrl-C, which reaches its parent too and would count twice."""
        can_listen = threading.current_thread() is threading.main_thread()
        ignored = [signal.SIGHUP] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else []  # as under nohup
        earlier = {
            number: signal.signal(number, self._on_signal) for number in numbers if can_listen and number not in ignored
        }
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @contextmanager
    def raising_before_training(self, is_alone: bool) -> Iterator[None]:
        """Raises `Stopped` on a signal before training begins: at once on a single rank, or else at the next sync."""
        with (
            self.listening(),
            interrupts.stop_when(lambda: None if _TRAINING in self._local_flags else self.signal_name),
        ):
            self._raises = is_alone
            try:
                if is_alone and self.signal_name:
                    raise Stopped(self.signal_name)
                yield
            finally:
                self._raises = False

    def note_training(self) -> None:
        """Marks that training has begun. It is repeated each step, since systems clear away old temporary files."""
        self._raises = False
        self._set_flag(_TRAINING)

    @property
    def has_trained(self) -> bool:
        return self._has_flag(_TRAINING)

    @property
    def signal_name(self) -> str | None:
        return next((number.name for number in _SIGNALS if self._has_flag(number.name)), None)

    @property
    def reason(self) -> str | None:
        return self.signal_name or (TIME_LIMIT if self.deadline and time.time() >= self.deadline else None)

    def _on_signal(self, number: int, frame: Any) -> None:
        name = signal.Signals(number).name
        if name == CTRL_C and (self._has_flag(name) or not self.has_trained):
            raise KeyboardInterrupt
        self._set_flag(name)
        if name == CTRL_C:  # only now, or one that follows at once would count as the first
            log.warning("The run will save and stop after this step. Press Ctrl-C again to stop at once.")
        if self._raises:
            self._raises = False  # a second signal must not break into the unwinding
            raise Stopped(name)

    def _set_flag(self, name: str) -> None:
        self._local_flags.add(name)
        with suppress(OSError):
            self.folder.mkdir(mode=0o700, exist_ok=True)
            (self.folder / name).touch()

    def _has_flag(self, name: str) -> bool:
        return name in self._local_flags or (self.folder / name).exists()
