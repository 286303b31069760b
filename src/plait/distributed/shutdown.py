"""How a rank leaves a job of several, without waiting for ranks that may be waiting for it.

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

PATIENCE = 3.0
"""Seconds for which a rank that may have failed waits for the others to leave with it."""

_KEY, _ALL = "exit", "all"
_SECONDS_BETWEEN_LOOKS = 0.01
_SECONDS_TO_BE_HEARD = 0.6
_SECONDS_FOR_QUEUED_WORK = 10

background_work: WeakSet[Future[None]] = WeakSet()


class Exit(NamedTuple):
    """Of a rank that has left before the others."""

    rank: int
    error: str | None
    is_lost: bool = False
    """Whether that error was over a rank that died or hung."""


def early_exit(store: dist.Store) -> Exit | None:
    note = store.get(_KEY).decode() if store.check([_KEY]) else _ALL
    return None if note == _ALL else Exit(*json.loads(note))


@waits(Waits.FOR_BACKGROUND)
def finish_background_work() -> None:
    """A save needs no rank's main thread, so it can be committed whatever has become of those."""
    wait(list(background_work))


def finish_queued_work(gpu: int) -> None:
    """The others may need what this rank has queued. A collective that they never join would not end."""
    _try_for(_SECONDS_FOR_QUEUED_WORK, lambda: torch.cuda.synchronize(gpu))


def all_leave(store: dist.Store, patience: float) -> bool:
    """Whether every rank comes here within `patience` seconds. All get the same answer."""
    rank, size, until = dist.get_rank(), dist.get_world_size(), time.monotonic() + patience
    answers = []

    def meet() -> None:
        is_last = store.add("leaving", 1) == size
        while not (is_last or store.check([_KEY]) or time.monotonic() > until):
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        answers.append(store.compare_set(_KEY, "", _ALL if is_last else json.dumps(Exit(rank, None))).decode())

    _try_for(patience + PATIENCE, meet)
    return answers == [_ALL]


def announce_failure(store: dist.Store, rank: int, error: BaseException) -> None:
    """For the others' watchdogs. The store may live in this process, so they get time for a look."""
    _try_for(1, lambda: store.set(_KEY, json.dumps(Exit(rank, first_line(error), isinstance(error, RankLost)))))
    time.sleep(_SECONDS_TO_BE_HEARD)


def exit_at_once(code: int) -> NoReturn:
    with suppress(Exception):
        logging.shutdown()
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    os._exit(code)


def skip_destructors() -> None:
    """Let Python finish, but not torch's C++.

    This is for a program whose exit code is its own secret: no hook of Python's learns what `sys.exit` was given.
    """
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(process_groups()))
    if hasattr(libc := ctypes.CDLL(None), "on_exit"):
        libc.on_exit(libc._exit, None)  # glibc passes it the exit code, ahead of all static destructors


def fail_after_python() -> None:
    """Exit with 1 once Python has finished. An error in an `atexit` hook leaves the code as it was."""
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc._exit, ctypes.c_void_p(1), None)


def _try_for(seconds: float, work: Callable[[], None]) -> None:
    """A store or a GPU that has failed raises, and one that waits for a machine which has vanished blocks."""

    def run() -> None:
        with suppress(RuntimeError):
            work()

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(seconds)


# Freeing the ranks that wait in a model's collectives for one that has failed.
#
# Only the axes' groups are aborted. The default one stays, for the ranks to agree and to save over.


_UNUSED_TAG = 2**30
_MOST_INTERFACES = 16


@dataclass
class AbortableGroups:
    """Those made since the last failure. Every rank has the same `number`."""

    number: int = 0
    members: list[dist.ProcessGroup] = field(default_factory=list)
    are_aborted: bool = False

    def ask_to_abort(self, store: dist.Store) -> None:
        store.set(f"abort/{self.number}", "")

    def abort_if_asked(self, store: dist.Store) -> None:
        """For a thread beside the one that waits."""
        if self.are_aborted or not store.check([f"abort/{self.number}"]):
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
