"""Limits the time that a user's function takes. The function stays in the main thread, where it may use signals."""

import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import TypeVar

from plait.distributed import job
from plait.errors import RankLost
from plait.watched import frames_of

T = TypeVar("T")

_TIMEOUT_SHARE = 0.9
"""The share of `train.hang_timeout` that a function gets. The rest is for the save."""
_SECONDS_BETWEEN_SIGNALS, _SECONDS_TO_GIVE_WAY = 0.25, 3.0
_FRAMES_SHOWN = 8

_rescues: list[Callable[[RankLost], object]] = []
_on_hang = ContextVar[Callable[[RankLost], object] | None]("on_hang", default=None)
"""In a thread of `in_thread`, this gets the error in place of a rescue, and the thread is abandoned."""


class _Interrupt(BaseException):
    pass


@contextmanager
def rescuing(rescue: Callable[[RankLost], object]) -> Iterator[None]:
    """If a function can't be interrupted, another thread calls `rescue`, and then ends the process."""
    _rescues.append(rescue)
    try:
        yield
    finally:
        _rescues.remove(rescue)


def call_with_timeout(what: str, work: Callable[[], T]) -> T:
    """Returns what `work` returns, or raises `RankLost` if it takes too long, whatever it does once interrupted."""
    with _Timeout(what, _TIMEOUT_SHARE * job.hang_timeout()).watching():
        return _interruptible(work)


def in_thread(work: Callable[[], T]) -> Future[T]:
    """Runs `work` beside training. Unlike an executor's, its thread doesn't keep an ending process alive."""
    future = Future[T]()
    future.set_running_or_notify_cancel()

    def run() -> None:
        _on_hang.set(future.set_exception)
        try:
            future.set_result(work())
        except BaseException as error:
            if not future.done():
                future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def _interruptible(work: Callable[[], T]) -> T:
    return work()


class _Timeout:
    def __init__(self, what: str, seconds: float) -> None:
        self._what, self._seconds, self._until = what, seconds, time.monotonic() + seconds
        self._thread, self._takes_signals = threading.get_ident(), threading.current_thread() is threading.main_thread()
        self._has_ended, self._on_hang = threading.Event(), _on_hang.get()
        self._error: RankLost | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        try:
            with ExitStack() as stack:
                if self._takes_signals:
                    stack.callback(signal.signal, signal.SIGVTALRM, signal.signal(signal.SIGVTALRM, self._interrupt))
                    # Code that keeps the interpreter to itself, as a regular expression does, lets no thread send one.
                    signal.setitimer(signal.ITIMER_VIRTUAL, self._seconds, _SECONDS_BETWEEN_SIGNALS)
                    stack.callback(signal.setitimer, signal.ITIMER_VIRTUAL, 0)
                (watcher := threading.Thread(target=self._watch, daemon=True)).start()
                stack.callback(watcher.join)
                stack.callback(self._has_ended.set)
                yield
        except (Exception, _Interrupt):
            if self._error is None:
                raise
        if self._error is not None:
            raise self._error

    def _watch(self) -> None:
        if self._has_ended.wait(self._seconds):
            return
        for _ in range(round(_SECONDS_TO_GIVE_WAY / _SECONDS_BETWEEN_SIGNALS)):
            if self._takes_signals:
                signal.pthread_kill(self._thread, signal.SIGVTALRM)
            if self._has_ended.wait(_SECONDS_BETWEEN_SIGNALS):
                return
        error = self._timeout_error(frames_of(self._thread))
        if error and self._on_hang:
            self._on_hang(error)
        elif error:
            try:
                for rescue in _rescues:
                    rescue(error)
            finally:
                job.abort_job(error)

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        if time.monotonic() >= self._until and self._timeout_error(list(traceback.walk_stack(frame))):
            raise _Interrupt

    def _timeout_error(self, frames: list[tuple[FrameType, int]]) -> RankLost | None:
        """Returns the error, with the function's stack, unless the function has returned meanwhile."""
        codes = [frame.f_code for frame, _ in frames]
        if _interruptible.__code__ not in codes:
            return None
        if self._error is None:
            user_frames = [each for each in frames if not each[0].f_globals.get("__name__", "").startswith("plait.")]
            inside = [each for each in user_frames if each in frames[: codes.index(_interruptible.__code__)]]
            stack = "".join(traceback.StackSummary.extract(reversed(inside[-_FRAMES_SHOWN:])).format())
            self._error = RankLost(
                f"{self._what} hangs: it hasn't returned after {self._seconds:g} seconds.\n{stack}"
                "If nothing is wrong but the pace, raise train.hang_timeout."
            )
        return self._error
