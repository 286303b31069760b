"""How a rank leaves its job without a deadlock, and how ranks that wait for a failed one are freed.

`destroy_process_group` waits for NCCL's queued kernels, and NCCL expects all of a machine's ranks to call it. Without
it, the groups' destructors abort their communicators, which can block too. So either all ranks destroy their groups
together, or each exits past both.
"""

import ctypes
import json
import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import NamedTuple, NoReturn
from weakref import WeakSet

import torch
import torch.distributed as dist

from plait.compat import process_groups
from plait.errors import RankLost, first_line
from plait.watched import Waits, waits

EXIT_TIMEOUT = 3.0
"""A rank that may have failed waits this many seconds for the others to leave with it."""

_KEY, _ALL = "exit", "all"
_POLL_INTERVAL = 0.01
_SECONDS_TO_BE_HEARD = 0.6
_SECONDS_FOR_GPU_WORK = 10

background_work: WeakSet[Future[None]] = WeakSet()


class EarlyExit(NamedTuple):
    """What a rank that leaves before the others writes to the store."""

    rank: int
    error: str | None
    is_lost: bool = False
    """Whether that error was over a rank that died or hung."""


def read_early_exit(store: dist.Store) -> EarlyExit | None:
    note = store.get(_KEY).decode() if store.check([_KEY]) else _ALL
    return None if note == _ALL else EarlyExit(*json.loads(note))


@waits(Waits.FOR_BACKGROUND)
def finish_background_work() -> None:
    """Wait for a save that is under way. It needs no rank's main thread, so it is committed even after a failure."""
    wait(list(background_work))


def finish_gpu_work(gpu: int) -> None:
    """Wait for queued kernels, which other ranks may need, but not for a collective that they will never join."""
    run_with_timeout(_SECONDS_FOR_GPU_WORK, lambda: torch.cuda.synchronize(gpu))


def exit_barrier(store: dist.Store, timeout: float) -> bool:
    """Return whether every rank arrives here within `timeout` seconds. All ranks get the same answer."""
    rank, size, until = dist.get_rank(), dist.get_world_size(), time.monotonic() + timeout
    answers = []

    def wait_for_all() -> None:
        is_last = store.add("leaving", 1) == size
        while not (is_last or store.check([_KEY]) or time.monotonic() > until):
            time.sleep(_POLL_INTERVAL)
        answers.append(store.compare_set(_KEY, "", _ALL if is_last else json.dumps(EarlyExit(rank, None))).decode())

    run_with_timeout(timeout + EXIT_TIMEOUT, wait_for_all)
    return answers == [_ALL]


def announce_failure(store: dist.Store, rank: int, error: BaseException) -> None:
    """Tell the other ranks' watchdogs, and give them time to read it, since the store may live in this process."""
    run_with_timeout(
        1, lambda: store.set(_KEY, json.dumps(EarlyExit(rank, first_line(error), isinstance(error, RankLost))))
    )
    time.sleep(_SECONDS_TO_BE_HEARD)


def exit_immediately(code: int) -> NoReturn:
    """Flush the output and exit, without running exit hooks or destructors."""
    with suppress(Exception):
        logging.shutdown()
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    os._exit(code)


def skip_destructors() -> None:
    """Let Python shut down, but skip the destructors of torch's C++.

    `os._exit` won't do here, since no hook of Python's learns the code that `sys.exit` was given.
    """
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(process_groups()))
    if hasattr(libc := ctypes.CDLL(None), "on_exit"):
        libc.on_exit(libc._exit, None)  # glibc passes it the exit code, ahead of all static destructors


def force_failure_exit_code() -> None:
    """Exit with 1 once Python has finished. An error in an `atexit` hook leaves the code as it was."""
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc._exit, ctypes.c_void_p(1), None)


def run_with_timeout(seconds: float, work: Callable[[], None]) -> None:
    """Try `work` in a thread. A store or GPU raises if it has failed, and blocks if a machine has vanished."""

    def run() -> None:
        with suppress(RuntimeError):
            work()

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(seconds)


# --- Aborting collectives ---

_UNUSED_TAG = 2**30
_MOST_INTERFACES = 16


@dataclass
class AbortableGroups:
    """The mesh's process groups, which are aborted to free the ranks that wait in them for one that has failed.

    The default group isn't among them, so the ranks can still share the error and save. Each failure starts a new
    set, with the same `number` on every rank.
    """

    number: int = 0
    members: list[dist.ProcessGroup] = field(default_factory=list)
    are_aborted: bool = False

    def ask_to_abort(self, store: dist.Store) -> None:
        store.set(f"abort/{self.number}", "")

    def is_asked(self, store: dist.Store) -> bool:
        return store.check([f"abort/{self.number}"])

    def abort_if_asked(self, store: dist.Store) -> None:
        """Abort the groups if any rank has asked for it. The watchdog calls this while the main thread waits."""
        if self.are_aborted or not self.is_asked(store):
            return
        self.are_aborted = True
        for group in (group for group in self.members if group.size() > 1):
            _close_connections(group)
            with suppress(RuntimeError):
                group.abort()


abortable_groups = AbortableGroups()


def reset_abortable_groups() -> None:
    global abortable_groups
    abortable_groups = AbortableGroups(abortable_groups.number + 1)


def _close_connections(group: dist.ProcessGroup) -> None:
    """gloo has no abort, but a receive that times out closes all connections of the interface that its tag picks."""
    for tag in range(_UNUSED_TAG, _UNUSED_TAG + _MOST_INTERFACES):
        for other in (rank for rank in range(group.size()) if rank != group.rank()):
            with suppress(RuntimeError):  # it raises at once if that rank has closed its end
                group.recv([torch.empty(1, device="cpu")], other, tag).wait(timedelta(milliseconds=1))
