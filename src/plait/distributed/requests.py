"""Lets one rank's long work send requests to other ranks, and get their replies as futures.

The messages travel with the heartbeats, in the main thread. So no thread ever blocks on another rank, work may take any
time, and a rank that fails, stops or dies ends the work as it would in any other call.
"""

import pickle
import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import count
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

import cloudpickle
import torch
import torch.distributed as dist

from plait.distributed.sync import all_gather_call, picklable_error, reporting_lost_ranks, run_with_heartbeat
from plait.errors import RankLost
from plait.watched import Waits, waits

T = TypeVar("T")

_SECONDS_BETWEEN_DELIVERIES, _SECONDS_TO_UNWIND = 0.02, 3


class _Letter(NamedTuple):
    number: int
    is_reply: bool
    pickled: bytes


class Requests:
    """Every rank makes one, and calls `run`."""

    def __init__(self, serve: Callable[[Any], Any]) -> None:
        """`serve` gets the other ranks' requests, one at a time. It returns the reply, or a future of it."""
        self._serve, self._server = serve, ThreadPoolExecutor(1)
        self._outgoing = SimpleQueue[tuple[int, _Letter]]()
        self._awaited: dict[int, Future[Any]] = {}
        self._numbers, self._has_ended = count(), False

    def send(self, rank: int, request: Any) -> Future[Any]:
        self._awaited[number := next(self._numbers)] = future = Future[Any]()
        if self._has_ended:
            raise _ended()
        self._outgoing.put((rank, _Letter(number, False, cloudpickle.dumps(request))))
        return future

    def run(self, call: str, work: Callable[[], T]) -> T:
        """Like `run_with_heartbeat`. Requests are served until every rank's `work` has ended."""
        has_unwound = threading.Event()

        def watched_work() -> T:
            try:
                return work()
            finally:
                has_unwound.set()

        try:
            return run_with_heartbeat(call, watched_work, partial(self._deliver, call), _SECONDS_BETWEEN_DELIVERIES)
        finally:
            self._has_ended = True
            self._server.shutdown(wait=False, cancel_futures=True)
            while self._awaited:
                self._awaited.popitem()[1].set_exception(_ended())
            has_unwound.wait(_SECONDS_TO_UNWIND)  # so that it ends its processes before this one exits

    def _deliver(self, call: str) -> None:
        by_rank = defaultdict(list)
        for _ in range(self._outgoing.qsize()):
            rank, letter = self._outgoing.get()
            by_rank[rank].append(letter)
        parcels = {rank: bytearray(pickle.dumps(letters)) for rank, letters in by_rank.items()}
        for sender, parcel in _send_and_receive(call, parcels).items():
            for letter in pickle.loads(parcel):
                if not letter.is_reply:
                    self._server.submit(self._answer, sender, letter)
                    continue
                future, (reply, error) = self._awaited.pop(letter.number), pickle.loads(letter.pickled)
                future.set_exception(error) if error else future.set_result(reply)

    def _answer(self, sender: int, request: _Letter) -> None:
        def reply(result: Callable[[], Any]) -> None:
            try:
                if isinstance(value := result(), Future):
                    value.add_done_callback(lambda done: reply(done.result))
                    return
                pickled = cloudpickle.dumps((value, None))
            except BaseException as error:
                pickled = cloudpickle.dumps((None, picklable_error(error, rank)))
            self._outgoing.put((sender, _Letter(request.number, True, pickled)))

        rank = dist.get_rank()
        reply(lambda: self._serve(pickle.loads(request.pickled)))


@waits(Waits.FOR_RANKS)
def _send_and_receive(call: str, parcels: dict[int, bytearray]) -> dict[int, bytearray]:
    sizes = all_gather_call(call, lambda: {rank: len(parcel) for rank, parcel in parcels.items()} or None)
    own = dist.get_rank()
    received = {sender: bytearray(size[own]) for sender, size in enumerate(sizes) if size and own in size}
    with reporting_lost_ranks():
        works = [dist.irecv(torch.frombuffer(parcel, dtype=torch.uint8), rank) for rank, parcel in received.items()]
        works += [dist.isend(torch.frombuffer(parcel, dtype=torch.uint8), rank) for rank, parcel in parcels.items()]
        for work in filter(None, works):
            work.wait()
    return received


def _ended() -> RankLost:
    return RankLost("The job has ended before another rank's reply came.")
