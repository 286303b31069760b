"""Work that all ranks do together beside training, one piece at a time, in a thread and a group of its own."""

import atexit
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache

import torch.distributed as dist

from plait.distributed import job, shutdown
from plait.distributed.watchdog import BACKGROUND_THREAD
from plait.watched import Waits, waits


class BackgroundTask:
    """Its outcome is the same on every rank, but ranks learn it at different moments."""

    def __init__(self, future: Future[None]) -> None:
        self._future = future

    def done(self) -> bool:
        return self._future.done()

    @waits(Waits.FOR_BACKGROUND)
    def wait(self) -> None:
        """Until it has ended. If it failed, its error is raised."""
        _unseen.discard(self)
        self._future.result()


_unseen: set[BackgroundTask] = set()
_worker = ThreadPoolExecutor(1, BACKGROUND_THREAD)


def start(work: Callable[[dist.ProcessGroup], None]) -> BackgroundTask:
    future = _worker.submit(work, _group(dist.group.WORLD))
    shutdown.background_work.add(future)
    _unseen.add(task := BackgroundTask(future))
    return task


def finish() -> None:
    """Wait for what nobody has waited for, so that no error goes unnoticed."""
    for task in list(_unseen):
        task.wait()


@atexit.register
def _finish_at_exit() -> None:
    try:
        finish()
    except Exception:
        shutdown.fail_after_python()
        raise


@cache
def _group(world: dist.ProcessGroup) -> dist.ProcessGroup:
    return dist.new_group(backend="gloo", timeout=job.collective_timeout())
