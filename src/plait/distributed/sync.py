"""Calls that all ranks make together, and that share an error on any rank with all of them.

Each begins with an all-gather of one small tensor, which names the call and has room for some numbers. So ranks that
have drifted apart get an error in place of a hang. Objects and errors are pickled in a second round, if there are any.
"""

import ctypes
import pickle
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import cloudpickle
import torch
import torch.distributed as dist

from plait.distributed import interrupts
from plait.distributed.interrupts import Stopped
from plait.errors import PlaitError, RankLost, has_origin, note_origin
from plait.phases import phase
from plait.watched import Waits, waits

T = TypeVar("T")

MAX_FLOATS = 64

_AFTER_FAILURE = "after a failure"
_HEARTBEAT_SECONDS, _UNWIND_SECONDS = 0.25, 5.0


class Message(NamedTuple):
    """What one rank contributes to an all-gather."""

    floats: Sequence[float] = ()
    """Up to `MAX_FLOATS` numbers, which travel as fp64."""
    payload: Any = None
    """Any object. Unless it is `None` on every rank, it costs a second round."""


class _Received(NamedTuple):
    call: str
    pickled_error: bytes | None
    message: Message


def all_gather_message(call: str, work: Callable[[], Message], group: dist.ProcessGroup | None = None) -> list[Message]:
    """Return every rank's result of `work`, in rank order. If it raises on one rank, it raises on all."""
    if dist.get_world_size() == 1:
        return [work()]
    rank = dist.get_rank()
    try:
        message = work()
    except Exception as error:
        _exchange(call, picklable_error(error, rank), Message(), group)
        raise
    received = _exchange(call, None, message, group)
    for each in received:
        if each.pickled_error is not None:
            raise pickle.loads(each.pickled_error)
    for other, each in enumerate(received):
        if each.call != call:
            raise PlaitError(
                f"Rank {rank} is in `{call}` while rank {other} is in `{each.call}`. "
                "Every rank must make the same calls in the same order."
            )
    return [each.message for each in received]


def all_gather_floats(call: str, work: Callable[[], Sequence[float]]) -> list[list[float]]:
    """Return every rank's numbers. Nothing is pickled unless a rank fails or stops."""
    return [[*map(float, message.floats)] for message in all_gather_message(call, lambda: Message(work()))]


def all_gather_call(call: str, work: Callable[[], T], group: dist.ProcessGroup | None = None) -> list[T]:
    """Return every rank's result of `work`, which may be any object."""
    return [message.payload for message in all_gather_message(call, lambda: Message(payload=work()), group)]


@waits(Waits.FOR_RANK0)
def run_on_rank0(call: str, work: Callable[[], T]) -> T:
    """Run `work` on rank 0 alone. Every rank gets its result, or its error."""
    result: Any = all_gather_call(call, lambda: work() if dist.get_rank() == 0 else None)[0]
    return result


@waits(Waits.FOR_RANK0)
def broadcast_bytes(call: str, work: Callable[[], bytes]) -> bytes | memoryview:
    """Like `run_on_rank0`, for a large result. An all-gather would take its size from every rank."""
    if dist.get_world_size() == 1:
        return work()
    content = bytearray()

    def size() -> list[int]:
        content.extend(b"" if dist.get_rank() else work())
        return [len(content)]

    (length,) = all_gather_floats(call, size)[0]
    content = content or bytearray(int(length))
    with reporting_lost_ranks():
        dist.broadcast(torch.frombuffer(content, dtype=torch.uint8), 0)
    return memoryview(content)


def run_on_all(call: str, work: Callable[[], T]) -> T:
    """Run `work` on every rank. Each keeps its own result, but all share an error."""
    results: list[T] = []
    all_gather_call(call, lambda: results.append(work()))
    return results[0]


def run_with_heartbeat(
    call: str, work: Callable[[], T], on_beat: Callable[[], None] = lambda: None, seconds: float = _HEARTBEAT_SECONDS
) -> T:
    """Like `run_on_all`, for work of any length: it runs in a thread, and the ranks' heartbeats calm the watchdog."""
    if dist.get_world_size() == 1:
        return work()
    future = Future[T]()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    def has_ended() -> list[float]:
        if wait([future], seconds).done:
            future.result()
        return [future.done()]

    (worker := threading.Thread(target=run, daemon=True)).start()
    try:
        while not all(ended for (ended,) in all_gather_floats(call, has_ended)):
            on_beat()
    except Stopped:
        if not future.done():  # it gets to clean up, as it would in the main thread
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(worker.ident or 0), ctypes.py_object(Stopped))
            worker.join(_UNWIND_SECONDS)
        raise
    return run_on_all(call, future.result)


def all_gather_errors(error: Exception, result: T) -> list[tuple[Exception, T]]:
    """Return every rank's `error` and `result`. A rank that is in another call raises `error` there, and then joins."""
    while True:
        received = _exchange(_AFTER_FAILURE, error, Message(payload=result), None)
        if all(each.call == _AFTER_FAILURE for each in received):
            return [(pickle.loads(each.pickled_error or b""), each.message.payload) for each in received]


@phase("waiting")
def all_reduce_any(flags: list[bool]) -> list[bool]:
    """Return whether any rank has set each flag. It shares no error, so call it right after a call that does."""
    if dist.get_world_size() == 1:
        return flags
    reduced = torch.tensor(flags, dtype=torch.uint8, device="cpu")
    with reporting_lost_ranks():
        dist.all_reduce(reduced, dist.ReduceOp.MAX)
    return reduced.bool().tolist()


@phase("waiting")
def _exchange(call: str, error: Exception | None, message: Message, group: dist.ProcessGroup | None) -> list[_Received]:
    floats, size, call_id = message.floats, dist.get_world_size(), zlib.crc32(call.encode())
    assert len(floats) <= MAX_FLOATS
    stop = None if group else next(filter(None, (reason() for reason in interrupts.sources)), None)
    has_objects = stop is not None or error is not None or message.payload is not None
    own = [call_id, has_objects, len(floats), *floats, *[0] * (MAX_FLOATS - len(floats))]
    gathered = torch.empty((size, len(own)), dtype=torch.float64, device="cpu")
    objects: list[Any] = [(None, call, None, None)] * size
    try:
        dist.all_gather(list(gathered), gathered.new_tensor(own), group)
        headers = gathered.tolist()
        if any(header[0] != call_id or header[1] for header in headers):
            pickled_error = None if error is None else cloudpickle.dumps(error)
            dist.all_gather_object(objects, (stop, call, pickled_error, message.payload), group)
    except RuntimeError as lost:
        if error is not None:
            raise error from None
        raise RankLost(
            f"Rank {dist.get_rank()} waited in `{call}` for a rank that has ended or never came. "
            "If that one wasn't killed, check that every rank makes the same calls in the same order."
        ) from lost
    if reason := next((reason for reason, *_ in objects if reason), None):
        raise Stopped(reason)
    return [
        _Received(name, pickled_error, Message(numbers[: int(count)], payload))
        for (_, _, count, *numbers), (_, name, pickled_error, payload) in zip(headers, objects, strict=True)
    ]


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
