"""Ending a job whose ranks wait in vain, with a report on who is late. It talks through the store, not in collectives.

Time is counted in ticks, so a job that is suspended as a whole and continued later has not waited.
"""

import json
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import psutil
import torch
import torch.distributed as dist

from plait.distributed import aborts, shutdown, torchrun
from plait.distributed.whereabouts import Frame, Whereabouts, report
from plait.errors import PlaitError, RankLost

HANG_TIMEOUT = 600.0
"""Seconds, by default. Work that is rank 0's alone always gets as many."""

_TICK = 0.25
_SILENCE = 20.0
_TIME_TO_ANSWER = 3.0
_TIME_TO_FAIL_ALIKE, _TIME_TO_WIND_UP = 2.0, 30.0

End = Callable[[PlaitError | None], None]
"""Ends this rank. Only one of them gets the error to show."""


class Watchdog:
    """With `listens_for_deaths`, no parent watches the ranks, so they watch each other."""

    def __init__(
        self, store: dist.Store, device: torch.device, timeout: float, end: End, listens_for_deaths: bool
    ) -> None:
        self._store, self._device, self._timeout, self._end = store, device, timeout, end
        self.rank, self._size, self._thread = dist.get_rank(), dist.get_world_size(), threading.get_ident()
        self._pulse = _Pulse(store) if listens_for_deaths else None
        self._where = Whereabouts([], False, 0)
        self._waited = self._silence = self._since_exit = 0.0
        self._exit: shutdown.Exit | None = None
        self.has_failed = False
        """A rank with an error of its own ends by itself."""
        self._dismissed = threading.Event()
        # Two threads, since a store whose machine has vanished blocks the one that asks it.
        self._threads = [threading.Thread(target=target, daemon=True) for target in (self._watch, self._talk)]
        for thread in self._threads:
            thread.start()

    @property
    def failure_of_another(self) -> PlaitError | None:
        """An error in a rank's own work would come again on another try."""
        if self._exit is None or not self._exit.error:
            return None
        return (RankLost if self._exit.is_lost else PlaitError)(
            f"Rank {self._exit.rank} has failed: {self._exit.error}"
        )

    def dismiss(self) -> None:
        self._dismissed.set()
        for thread in self._threads:
            thread.join(1)

    def _watch(self) -> None:
        while not self._dismissed.wait(_TICK):
            where = Whereabouts.of(self._thread, self._device)
            self._waited = self._waited + _TICK if where.waits and where == self._where else 0.0
            self._where = where
            self._silence += _TICK * (self._pulse is not None)
            self._since_exit += _TICK * (self._exit is not None)
            self._follow_a_failure()
            if self._silence > _SILENCE + 2 * _TIME_TO_ANSWER and self._needs_others:
                lost = RankLost("The machine that coordinates this job stopped answering.")
                self._end(lost if os.environ.get("LOCAL_RANK", "0") == "0" else None)

    def _talk(self) -> None:
        with suppress(RuntimeError):  # the store has gone, and the silence grows
            while not self._dismissed.wait(_TICK):
                if self._pulse and self._pulse.is_felt():
                    self._silence = 0.0
                aborts.abortable_groups.abort_if_asked(self._store)
                limit = max(self._timeout, HANG_TIMEOUT if self.rank and self._where.leaves_it_to_the_first else 0)
                if self._pulse and not (self._exit and self._exit.error):
                    self._exit = shutdown.early_exit(self._store)
                has_gone = self._silence > _SILENCE and self._needs_others
                if (has_gone or self._waited >= limit) and self._store.add("alarm", 1) == 1:
                    return self._report(None if has_gone else limit)
                if self._store.check(["alarm"]):
                    return self._answer()
        return None

    def _follow_a_failure(self) -> None:
        """A rank that waits for NCCL learns nothing of another's exit, and can't run a handler for SIGTERM."""
        if self._exit is None or self.has_failed or self._since_exit < _TIME_TO_FAIL_ALIKE:
            return
        rank, error, _ = self._exit
        if error and (self._needs_others or self._since_exit > _TIME_TO_WIND_UP):
            self._end(None if self.rank else self.failure_of_another)
        is_first_of_the_rest = self.rank == int(rank == 0)
        if is_first_of_the_rest and self._where.call and self._waited > _TIME_TO_FAIL_ALIKE:
            lost = RankLost(f"Rank {rank} has exited, while the others wait for it in `{self._where.call}`.")
            shutdown.announce_failure(self._store, self.rank, lost)
            self._end(lost)

    @property
    def _needs_others(self) -> bool:
        """Otherwise they may just have finished first."""
        return self._waited > 0 or self._where.call is not None

    def _report(self, seconds: float | None) -> None:
        keys = {rank: f"where/{rank}" for rank in range(self._size) if rank != self.rank}
        self._wait_for(list(keys.values()), _TIME_TO_ANSWER)
        everyones = {self.rank: self._where}
        for rank, key in keys.items():
            if self._store.check([key]):
                stack, waits, _ = json.loads(self._store.get(key))
                everyones[rank] = Whereabouts([Frame(*frame) for frame in stack], waits, 0)
        self._end(RankLost(report(everyones, self._size, seconds)))

    def _answer(self) -> None:
        self._store.set(f"where/{self.rank}", json.dumps(self._where))
        time.sleep(_TIME_TO_ANSWER + 1)  # or this rank's end would be the first error that the others see
        self._end(None)

    def _wait_for(self, keys: list[str], seconds: float) -> None:
        until = time.monotonic() + seconds
        while not self._store.check(keys) and time.monotonic() < until:
            time.sleep(0.05)


class _Pulse:
    """Signs of life from the next process on this machine, and from the next machine, for which any rank speaks."""

    def __init__(self, store: dist.Store) -> None:
        self._store, self._heard = store, 0
        machine = int(os.environ.get("GROUP_RANK", dist.get_rank()))
        machines = int(os.environ.get("GROUP_WORLD_SIZE", dist.get_world_size()))
        self._own, self._next = (f"pulse/{number % machines}" for number in (machine, machine + 1))
        siblings = psutil.Process(os.getppid()).children() if torchrun.is_under_torchrun() else []
        ring = sorted({os.getpid(), *(sibling.pid for sibling in siblings if _is_rank(sibling))})
        self._neighbour = ring[ring.index(os.getpid()) - 1]

    def is_felt(self) -> bool:
        self._store.add(self._own, 1)
        heard, self._heard = self._heard, self._store.add(self._next, 0)
        return heard != self._heard and psutil.pid_exists(self._neighbour)


def _is_rank(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return "LOCAL_RANK" in process.environ()
    return False
