"""Bringing the ranks together after a failure, wherever it has left each of them."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import torch.distributed as dist

from plait.distributed import job, mesh
from plait.distributed.sync import all_gather_errors, picklable_error
from plait.errors import RankLost, has_origin
from plait.watched import Waits, waits

T = TypeVar("T")

_SECONDS_BEFORE_ABORT = 1.0


def gather_after_failure(error: BaseException, report: T) -> tuple[BaseException, list[T] | None]:
    """Return the failure's root cause and every rank's `report`, which is `None` if the ranks can't talk any more.

    A rank that waits in a call of `distributed.sync` gets `error` there. One that waits in the model's collectives is
    freed by aborting them.
    """
    if dist.get_world_size() == 1:
        return error, [report]
    is_secondary = job.are_collectives_aborted() or isinstance(error, RankLost)
    # Only the rank that raised an error can tell whether the abort caused it, so it is trusted before a copy.
    priority = is_secondary, has_origin(error)
    picklable, answers = picklable_error(error, dist.get_rank()), list[tuple[Exception, Any]]()

    def gather() -> None:
        with suppress(Exception):  # a rank has gone
            answers.extend(all_gather_errors(picklable, (priority, report)))

    ends_within = _start_thread(gather)
    if not ends_within(_SECONDS_BEFORE_ABORT):
        job.abort_collectives()
        if not ends_within(job.hang_timeout() / 2):  # before the watchdog, which would blame a hang
            return error, None
    if not answers:
        return (job.peer_failure() or error) if is_secondary else error, None
    mesh.reset_groups()
    cause, (best_priority, _) = min(answers, key=lambda answer: answer[1][0])
    return cause if best_priority < priority else error, [own for _, (_, own) in answers]


def _start_thread(work: Callable[[], None]) -> Callable[[float], bool]:
    """Start `work`, and return a wait for it. That is on a bare lock, so the watchdog sees its frame innermost."""
    (busy := threading.Lock()).acquire()

    def run() -> None:
        work()
        busy.release()

    @waits(Waits.FOR_RANKS)
    def ends_within(seconds: float) -> bool:
        return busy.acquire(timeout=seconds)

    threading.Thread(target=run, daemon=True).start()
    return ends_within
