"""Collective work beside training, such as a save. Tasks run in turn, in a thread with a gloo group of its own."""

import atexit
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache

import torch.distributed as dist

from plait.distributed import job, shutdown
from plait.distributed.watchdog import BACKGROUND_THREAD
from plait.watched import Waits, waits


class BackgroundTask:
    """A handle on background work. Its outcome is the same on every rank, but they learn it at different moments."""

    def __init__(self, future: Future[None]) -> None:
        self._future = future

    def done(self) -> bool:
        return self._future.done()

    @waits(Waits.FOR_BACKGROUND)
    def wait(self) -> None:
        """Wait until the work has ended, and raise its error if it failed."""
        _unawaited.discard(self)
        self._future.result()


_unawaited: set[BackgroundTask] = set()
_worker = ThreadPoolExecutor(1, BACKGROUND_THREAD)


def start(work: Callable[[dist.ProcessGroup], None]) -> BackgroundTask:
    """Queue `work`, which gets the background process group. Every rank must call this."""
    future = _worker.submit(work, _group(dist.group.WORLD))
    shutdown.background_work.add(future)
    _unawaited.add(task := BackgroundTask(future))
    return task


def finish() -> None:
    """Wait for the tasks that nobody has waited for, so that no error goes unnoticed."""
    for task in list(_unawaited):
        task.wait()


@atexit.register
def _finish_at_exit() -> None:
    try:
        finish()
    except Exception:
        shutdown.force_failure_exit_code()
        raise


@cache
def _group(world: dist.ProcessGroup) -> dist.ProcessGroup:
    return dist.new_group(backend="gloo", timeout=job.collective_timeout())
