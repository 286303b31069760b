"""How ranks agree. Each exchange carries the name of its call, so ranks that drift apart get an error."""

import ctypes
import pickle
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Any, TypeVar

import cloudpickle
import torch.distributed as dist

from plait.distributed import interrupts
from plait.distributed.interrupts import Stopped
from plait.errors import PlaitError, RankLost, has_origin, note_origin
from plait.phases import phase
from plait.watched import Waits, waits

T = TypeVar("T")
U = TypeVar("U")

_AFTER_FAILURE = "after a failure"
_SECONDS_BETWEEN_MEETINGS, _SECONDS_TO_UNWIND = 0.25, 5.0


def all_gather_call(call: str, work: Callable[[], T], group: dist.ProcessGroup | None = None) -> list[T]:
    """Every rank's result of `work`, in rank order. If it raises on one rank, it raises on all."""
    if dist.get_world_size() == 1:
        return [work()]
    rank = dist.get_rank()
    try:
        result = work()
    except Exception as error:
        _exchange(call, picklable_error(error, rank), None, group)
        raise
    messages = _exchange(call, None, result, group)
    for _, failure, _ in messages:
        if failure is not None:
            raise pickle.loads(failure)
    for other, (other_call, _, _) in enumerate(messages):
        if other_call != call:
            raise PlaitError(
                f"Rank {rank} is in `{call}` while rank {other} is in `{other_call}`. "
                "Every rank must make the same calls in the same order."
            )
    return [result for _, _, result in messages]


@waits(Waits.FOR_RANK0)
def run_on_rank0(call: str, work: Callable[[], T]) -> T:
    """Do `work` on rank 0 alone; every rank gets its result, or its error."""
    first: Any = all_gather_call(call, lambda: work() if dist.get_rank() == 0 else None)[0]
    return first


def run_on_all(call: str, work: Callable[[], T]) -> T:
    """Do `work` on every rank; each keeps its own result, but all share an error."""
    return run_and_all_gather(call, lambda: (work(), None))[0]


def run_with_heartbeat(call: str, work: Callable[[], T]) -> T:
    """As `everywhere`, but never a hang: `work` runs in a thread, while the ranks keep meeting."""
    if dist.get_world_size() == 1:
        return work()
    future = Future[T]()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    def has_ended() -> bool:
        if wait([future], _SECONDS_BETWEEN_MEETINGS).done:
            future.result()
        return future.done()

    (worker := threading.Thread(target=run, daemon=True)).start()
    try:
        while not all(all_gather_call(call, has_ended)):
            pass
    except Stopped:
        if not future.done():  # it gets to wind up, as it would in the main thread
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(worker.ident or 0), ctypes.py_object(Stopped))
            worker.join(_SECONDS_TO_UNWIND)
        raise
    return run_on_all(call, future.result)


def all_gather_errors(error: Exception, result: T) -> list[tuple[Exception, T]]:
    """Every rank's `error` and `result`. A rank that is in another agreement raises `error` there, and so comes too."""
    while True:
        messages = _exchange(_AFTER_FAILURE, error, result, None)
        if all(call == _AFTER_FAILURE for call, _, _ in messages):
            return [(pickle.loads(failure), own) for _, failure, own in messages]


def run_and_all_gather(call: str, work: Callable[[], tuple[T, U]]) -> tuple[T, list[U]]:
    """`work` gives one value for this rank to keep, and one that it tells to all."""
    kept: list[T] = []

    def told() -> U:
        own, shared = work()
        kept.append(own)
        return shared

    everyones = all_gather_call(call, told)
    return kept[0], everyones


@phase("waiting")
def _exchange(call: str, error: Exception | None, result: Any, group: dist.ProcessGroup | None) -> list[Any]:
    messages: list[Any] = [None] * dist.get_world_size()
    message = call, None if error is None else cloudpickle.dumps(error), result
    try:
        dist.all_gather_object(messages, (None if group else interrupts.pending(), message), group)
    except RuntimeError as lost:
        if error is not None:
            raise error from None
        raise RankLost(
            f"Rank {dist.get_rank()} waited in `{call}` for a rank that has ended or never came. "
            "If that one wasn't killed, check that every rank makes the same calls in the same order."
        ) from lost
    if reason := next((reason for reason, _ in messages if reason), None):
        raise Stopped(reason)
    return [message for _, message in messages]


@contextmanager
def reporting_lost_ranks() -> Iterator[None]:
    """Inside a collective, the end of another rank shows only as a broken connection."""
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, dist.DistError) and "gloo/transport" not in str(error):
            raise
        raise RankLost(f"Rank {dist.get_rank()} has lost its connection to a rank that has ended.") from error


def picklable_error(error: BaseException, rank: int) -> Exception:
    """A copy of `error` that survives pickling, and carries its rank and traceback as a note."""
    if not isinstance(error, Exception):  # one rank's `sys.exit` is the job's failure, and no reason for others to exit
        ending, error = error, PlaitError(f"Rank {rank} was ended by {error!r} before its function returned.")
        error.__cause__ = ending
    if has_origin(error):
        return error
    try:
        copy: Exception = pickle.loads(cloudpickle.dumps(error))
    except Exception:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    note_origin(copy, error, rank)
    return copy
