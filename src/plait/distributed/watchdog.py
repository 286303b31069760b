"""Ending a job whose ranks wait in vain, with a report on who is late. It talks through the store, not in collectives.

Time is counted in ticks, so a job that is suspended as a whole and continued later has not waited.
"""

import json
import linecache
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import thread as thread_pools
from contextlib import suppress
from typing import NamedTuple

import psutil
import torch
import torch.distributed as dist

from plait.distributed import environment, shutdown
from plait.errors import PlaitError, RankLost
from plait.watched import ENGINE_CALLS, WAITS, Waits

BACKGROUND_THREAD = "plait-background"

WAITS[thread_pools._python_exit.__code__] = Waits.FOR_BACKGROUND  # an ending program joins its thread pools there
_C10D = torch.distributed.distributed_c10d.__file__
_NOISE = (
    "/multiprocessing/",
    "/typer/",
    "/click/",
    "<frozen",
    "/nn/modules/module.py",
    "/concurrent/",
    "/threading.py",
)
_FRAMES_OF_THE_LATE, _FRAMES_OF_THE_WAITING = 12, 4


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    waits: str | None
    engine_call: str | None


class Whereabouts(NamedTuple):
    """Two that are equal mean that the rank hasn't moved between them."""

    stack: list[Frame]
    waits: bool
    worked: float
    """The thread's processor time, which tells one long wait from many short ones at the same line."""

    @classmethod
    def of(cls, thread: int, device: torch.device) -> "Whereabouts":
        stack = _stack(thread)
        if any(frame.waits == Waits.FOR_BACKGROUND for frame in stack):
            helpers = (other.ident for other in threading.enumerate() if other.name.startswith(BACKGROUND_THREAD))
            stack += _stack(next(helpers, None))
        if stack and (stack[-1].waits == Waits.FOR_RANKS or stack[-1].file == _C10D):
            has_clock = hasattr(time, "pthread_getcpuclockid")
            return cls(stack, True, time.clock_gettime(time.pthread_getcpuclockid(thread)) if has_clock else 0)
        # NCCL waits on the GPU, and the host spins wherever it next needs a result.
        return cls(stack, device.type == "cuda" and not torch.cuda.default_stream(device).query(), 0)

    @property
    def call(self) -> str | None:
        """The engine's method that is under way."""
        return next((frame.engine_call for frame in self.stack if frame.engine_call), None)

    @property
    def leaves_it_to_the_first(self) -> bool:
        """Whether it waits for work that is rank 0's alone, such as a probe or an export."""
        return any(frame.waits == Waits.FOR_RANK0 for frame in self.stack)


def _stack(thread: int | None) -> list[Frame]:
    top = sys._current_frames().get(thread or 0)
    places = [(frame.f_code, line) for frame, line in traceback.walk_stack(top)] if top else []
    return [
        Frame(code.co_filename, line, code.co_name, WAITS.get(code), ENGINE_CALLS.get(code))
        for code, line in reversed(places)
    ]


def report(everyones: Mapping[int, Whereabouts], size: int, seconds: float | None) -> str:
    """`seconds` are how long a rank has waited; `None` if the alarm is about one that has gone."""
    silent = [rank for rank in range(size) if rank not in everyones]
    late = sorted([*silent, *(rank for rank, where in everyones.items() if not where.waits)])
    if seconds is None:
        lines = [f"{_name(silent) if silent else 'A rank'} stopped answering: a process or a machine has gone."]
    elif late:
        lines = [f"{_name(late)} {_verb(late, 'is', 'are')} late: the others have waited for {seconds:g} seconds."]
    else:
        lines = [f"All ranks have waited for {seconds:g} seconds, so their calls differ, or the network is down."]
    if silent and seconds is not None:
        lines.append(f"{_name(silent)} gave no stack: stopped, gone, or held up in code that blocks all its threads.")
    alike: dict[str, list[int]] = {}
    for rank, where in sorted(everyones.items(), key=lambda item: (item[1].waits, item[0])):
        alike.setdefault(_describe(where), []).append(rank)
    lines += [f"{_name(ranks)}, {text}" for text, ranks in alike.items()]
    if seconds is not None:
        lines.append("If nothing is wrong but the pace, raise train.hang_timeout (hang_timeout= of plait.launch).")
    return "\n".join(lines)


def _describe(where: Whereabouts) -> str:
    frames = [frame for frame in where.stack if not any(noise in frame.file for noise in _NOISE)]
    inside = f" inside `{where.call}`" if where.call else ""
    if where.waits:
        place = next((frame for frame in frames if frame.file == _C10D), frames[-1])
        heading = f"waiting in {place.function}{inside}:"
        frames = [frame for frame in frames if "/torch/" not in frame.file][-_FRAMES_OF_THE_WAITING:]
    else:
        heading, frames = f"busy{inside}:", frames[-_FRAMES_OF_THE_LATE:]
    shown = (
        f'  File "{file}", line {line}, in {function}\n    {linecache.getline(file, line).strip()}'.rstrip()
        for file, line, function, *_ in frames
    )
    return "\n".join([heading, *shown])


def _name(ranks: list[int]) -> str:
    return f"{_verb(ranks, 'Rank', 'Ranks')} {', '.join(map(str, ranks))}"


def _verb(ranks: list[int], one: str, several: str) -> str:
    return one if len(ranks) == 1 else several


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
                shutdown.abortable_groups.abort_if_asked(self._store)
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
        siblings = psutil.Process(os.getppid()).children() if environment.is_under_torchrun() else []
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
