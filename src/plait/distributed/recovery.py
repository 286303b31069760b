"""Bringing the ranks together after a failure, wherever it has left each of them."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import torch.distributed as dist

from plait.distributed import job, mesh, shutdown
from plait.distributed.sync import all_gather_errors, picklable_error
from plait.errors import RankLost, has_origin
from plait.watched import Waits, waits

T = TypeVar("T")

_SECONDS_TO_COME_UNAIDED = 1.0


def gather_after_failure(error: BaseException, report: T) -> tuple[BaseException, list[T] | None]:
    """The failure's cause, and every rank's `report`, or `None` if they can't talk any more.

    A rank that waits in an agreement gets `error` there. One that waits in the model gets a broken connection.
    """
    if dist.get_world_size() == 1:
        return error, [report]
    is_only_an_effect = shutdown.abortable_groups.are_aborted or isinstance(error, RankLost)
    # Only the rank that raised an error can tell whether the abort caused it, so its word goes before a copy.
    doubt = is_only_an_effect, has_origin(error)
    told, answers = picklable_error(error, dist.get_rank()), list[tuple[Exception, Any]]()

    def meet() -> None:
        with suppress(Exception):  # a rank has gone
            answers.extend(all_gather_errors(told, (doubt, report)))

    ends_within = _start(meet)
    if not ends_within(_SECONDS_TO_COME_UNAIDED):
        job.abort_collectives()
        if not ends_within(job.hang_timeout() / 2):  # before the watchdog, which would blame a hang
            return error, None
    if not answers:
        return (job.peer_failure() or error) if is_only_an_effect else error, None
    mesh.reset_groups()
    cause, (least_doubt, _) = min(answers, key=lambda answer: answer[1][0])
    return cause if least_doubt < doubt else error, [own for _, (_, own) in answers]


def _start(work: Callable[[], None]) -> Callable[[float], bool]:
    """In a thread. The wait is a bare lock, so the watchdog sees this rank as one that waits for others."""
    (busy := threading.Lock()).acquire()

    def run() -> None:
        work()
        busy.release()

    @waits(Waits.FOR_RANKS)
    def ends_within(seconds: float) -> bool:
        return busy.acquire(timeout=seconds)

    threading.Thread(target=run, daemon=True).start()
    return ends_within
