"""The watchdog, which ends a job that hangs with a report on the ranks that are late.

On each rank, one thread samples the main thread's stack, and another talks to the other ranks through the job's store,
never through collectives. The decorators in `plait.watched` tell it what a function on the stack means. Time is counted
in ticks, so a job that is suspended as a whole and continued later has not waited.
"""

import json
import linecache
import os
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import thread as thread_pools
from contextlib import suppress
from typing import NamedTuple
from uuid import uuid4

import psutil
import torch
import torch.distributed as dist

from plait.distributed import environment, flight_recorder, shutdown
from plait.errors import PlaitError, RankLost
from plait.watched import ENGINE_CALLS, WAITS, Waits, frames_of

HANG_TIMEOUT = 600.0
"""The default limit in seconds. Work that rank 0 does alone always gets at least as long."""
BACKGROUND_THREAD = "plait-background"

_TICK = 0.25
_HEARTBEAT_TIMEOUT = 20.0
_SECONDS_TO_ANSWER, _SECONDS_TO_DUMP = 3.0, 2.0
_SECONDS_TO_FAIL_ALIKE, _SECONDS_TO_WIND_UP = 2.0, 30.0

_C10D = dist.distributed_c10d.__file__
WAITS[thread_pools._python_exit.__code__] = Waits.FOR_BACKGROUND  # an ending program joins its thread pools there

EndRank = Callable[[PlaitError | None], None]
"""Ends this rank. Only one of the job's ranks is given the error to show."""


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    waits: str | None
    engine_call: str | None


class StackSample(NamedTuple):
    """What a rank is doing at one moment. Two equal samples mean that it hasn't moved between them."""

    stack: list[Frame]
    is_waiting: bool
    cpu_time: float
    """The thread's processor time, which tells one long wait from many short ones at the same line."""

    @classmethod
    def of(cls, thread: int, device: torch.device) -> "StackSample":
        stack = _stack_of(thread)
        if any(frame.waits == Waits.FOR_BACKGROUND for frame in stack):
            workers = (other.ident for other in threading.enumerate() if other.name.startswith(BACKGROUND_THREAD))
            stack += _stack_of(next(workers, None))
        if stack and (stack[-1].waits == Waits.FOR_RANKS or stack[-1].file == _C10D):
            has_clock = hasattr(time, "pthread_getcpuclockid")
            return cls(stack, True, time.clock_gettime(time.pthread_getcpuclockid(thread)) if has_clock else 0)
        # NCCL waits on the GPU, and the host spins wherever it next needs a result.
        return cls(stack, device.type == "cuda" and not torch.cuda.default_stream(device).query(), 0)

    @property
    def engine_call(self) -> str | None:
        """The engine's method that is under way."""
        return next((frame.engine_call for frame in self.stack if frame.engine_call), None)

    @property
    def waits_for_rank0(self) -> bool:
        """Whether it is inside work that rank 0 does alone, such as the probe or an export."""
        return any(frame.waits == Waits.FOR_RANK0 for frame in self.stack)


def _stack_of(thread: int | None) -> list[Frame]:
    calls = [(frame.f_code, line) for frame, line in frames_of(thread or 0)]
    return [
        Frame(code.co_filename, line, code.co_name, WAITS.get(code), ENGINE_CALLS.get(code))
        for code, line in reversed(calls)
    ]


class Watchdog:
    """Watches the thread that creates it.

    Under torchrun or srun no parent of plait's watches the ranks, so with `has_heartbeat` they watch each other.
    """

    def __init__(
        self, store: dist.Store, device: torch.device, timeout: float, end: EndRank, has_heartbeat: bool
    ) -> None:
        self._store, self._device, self._timeout, self._end = store, device, timeout, end
        self.rank, self._size, self._thread = dist.get_rank(), dist.get_world_size(), threading.get_ident()
        self._heartbeat = _Heartbeat(store) if has_heartbeat else None
        self._has_flight_recorder = device.type == "cuda" and flight_recorder.is_enabled()
        self._sample = StackSample([], False, 0)
        self._seconds_waiting = self._seconds_silent = self._seconds_since_exit = 0.0
        self._peer_exit: shutdown.EarlyExit | None = None
        self.has_failed = False
        """Whether this rank has an error of its own, and so will end by itself."""
        self._stopped = threading.Event()
        # Two threads, since a store whose machine has vanished blocks the one that asks it.
        self._threads = [threading.Thread(target=target, daemon=True) for target in (self._watch, self._poll_store)]
        for thread in self._threads:
            thread.start()

    @property
    def peer_failure(self) -> PlaitError | None:
        """The error with which another rank has exited. It is a `RankLost` only if another try might succeed."""
        if self._peer_exit is None or not self._peer_exit.error:
            return None
        rank, error, is_lost = self._peer_exit
        return (RankLost if is_lost else PlaitError)(f"Rank {rank} has failed: {error}")

    def stop(self) -> None:
        self._stopped.set()
        for thread in self._threads:
            thread.join(1)

    def _watch(self) -> None:
        while not self._stopped.wait(_TICK):
            sample = StackSample.of(self._thread, self._device)
            is_stuck = sample.is_waiting and sample == self._sample
            self._seconds_waiting = self._seconds_waiting + _TICK if is_stuck else 0.0
            self._sample = sample
            if self._heartbeat is not None:
                self._seconds_silent += _TICK
            if self._peer_exit is not None:
                self._seconds_since_exit += _TICK
            self._end_after_peer_exit()
            if self._seconds_silent > _HEARTBEAT_TIMEOUT + 2 * _SECONDS_TO_ANSWER and self._needs_others:
                lost = RankLost("The machine that coordinates this job stopped answering.")
                self._end(lost if os.environ.get("LOCAL_RANK", "0") == "0" else None)

    def _poll_store(self) -> None:
        with suppress(RuntimeError):  # the store has gone, which `_watch` notices by the silence
            while not self._stopped.wait(_TICK):
                if self._heartbeat and self._heartbeat.beat():
                    self._seconds_silent = 0.0
                shutdown.abortable_groups.abort_if_asked(self._store)
                limit = max(self._timeout, HANG_TIMEOUT if self.rank and self._sample.waits_for_rank0 else 0)
                if self._heartbeat and self.peer_failure is None:
                    self._peer_exit = shutdown.read_early_exit(self._store)
                has_gone = self._seconds_silent > _HEARTBEAT_TIMEOUT and self._needs_others
                if (has_gone or self._seconds_waiting >= limit) and self._store.add("alarm", 1) == 1:
                    return self._report_hang(None if has_gone else limit)
                if self._store.check(["alarm"]):
                    return self._answer_alarm()
        return None

    def _end_after_peer_exit(self) -> None:
        """A rank that waits for NCCL learns nothing of another's exit, and can't run a handler for SIGTERM."""
        if self._peer_exit is None or self.has_failed or self._seconds_since_exit < _SECONDS_TO_FAIL_ALIKE:
            return
        rank, error, _ = self._peer_exit
        if error and (self._needs_others or self._seconds_since_exit > _SECONDS_TO_WIND_UP):
            self._end(None if self.rank else self.peer_failure)
        is_lowest_remaining, call = self.rank == int(rank == 0), self._sample.engine_call
        if is_lowest_remaining and call and self._seconds_waiting > _SECONDS_TO_FAIL_ALIKE:
            lost = RankLost(f"Rank {rank} has exited, while the others wait for it in `{call}`.")
            shutdown.announce_failure(self._store, self.rank, lost)
            self._end(lost)

    @property
    def _needs_others(self) -> bool:
        """Whether this rank depends on the others now. If it doesn't, they may just have finished first."""
        return self._seconds_waiting > 0 or self._sample.engine_call is not None

    @property
    def _seconds_to_report(self) -> float:
        return _SECONDS_TO_ANSWER + (_SECONDS_TO_DUMP if self._has_flight_recorder else 0)

    def _report_hang(self, seconds: float | None) -> None:
        """Collect the other ranks' stacks and end the job. Only the rank that has raised the alarm does this."""
        deadline = time.monotonic() + self._seconds_to_report
        samples, prefix = {self.rank: self._sample}, self._dump_flight_recorder()
        keys = [f"dumped/{rank}" for rank in range(self._size)]
        while not self._store.check(keys) and time.monotonic() < deadline:
            time.sleep(0.05)
        for rank in range(self._size):
            if self._store.check([f"stack/{rank}"]):
                stack, is_waiting, _ = json.loads(self._store.get(f"stack/{rank}"))
                samples[rank] = StackSample([Frame(*frame) for frame in stack], is_waiting, 0)
        report = format_report(samples, self._size, seconds)
        if prefix is not None:
            is_complete = self._store.check(keys) and all(self._store.get(key) == b"yes" for key in keys)
            report += "\n" + flight_recorder.describe_dump(prefix, is_complete)
        self._end(RankLost(report))

    def _answer_alarm(self) -> None:
        self._store.set(f"stack/{self.rank}", json.dumps(self._sample))
        self._dump_flight_recorder()
        time.sleep(self._seconds_to_report + 1)  # or this rank's end would be the first error that the others see
        self._end(None)

    def _dump_flight_recorder(self) -> str | None:
        """Dump this rank's flight recorder if it can, and return the file's prefix. Either way, tell the store."""
        written: list[str] = []
        if self._has_flight_recorder:
            hang_id = self._store.compare_set("hang id", "", f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid4().hex[:6]}")
            prefix = flight_recorder.dump_prefix(hang_id.decode())

            def dump() -> None:
                with suppress(Exception):  # nothing may keep the report from being made
                    flight_recorder.dump(prefix, self.rank)
                    written.append(prefix)

            shutdown.run_with_timeout(_SECONDS_TO_DUMP, dump)
        self._store.set(f"dumped/{self.rank}", "yes" if written else "no")
        return written[0] if written else None


class _Heartbeat:
    """Listens for the next process on this machine, and for the next machine, on which any rank's beat counts."""

    def __init__(self, store: dist.Store) -> None:
        self._store, self._heard = store, 0
        machine = int(os.environ.get("GROUP_RANK", dist.get_rank()))
        machines = int(os.environ.get("GROUP_WORLD_SIZE", dist.get_world_size()))
        self._own, self._next = (f"heartbeat/{number % machines}" for number in (machine, machine + 1))
        siblings = psutil.Process(os.getppid()).children() if environment.is_under_torchrun() else []
        ring = sorted({os.getpid(), *(sibling.pid for sibling in siblings if _is_rank(sibling))})
        self._neighbour = ring[ring.index(os.getpid()) - 1]

    def beat(self) -> bool:
        """Send a beat, and return whether both neighbours have shown life since the last one."""
        self._store.add(self._own, 1)
        heard, self._heard = self._heard, self._store.add(self._next, 0)
        return heard != self._heard and psutil.pid_exists(self._neighbour)


def _is_rank(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return "LOCAL_RANK" in process.environ()
    return False


# --- The report ---

_HIDDEN_FRAMES = (
    "/multiprocessing/",
    "/typer/",
    "/click/",
    "<frozen",
    "/nn/modules/module.py",
    "/concurrent/",
    "/threading.py",
)
_FRAMES_IF_LATE, _FRAMES_IF_WAITING = 12, 4


def format_report(samples: Mapping[int, StackSample], size: int, seconds: float | None) -> str:
    """Name the late ranks, and show all stacks. `seconds` is the time waited, or `None` if a rank has gone."""
    silent = [rank for rank in range(size) if rank not in samples]
    late = sorted([*silent, *(rank for rank, sample in samples.items() if not sample.is_waiting)])
    if seconds is None:
        lines = [f"{_name(silent) if silent else 'A rank'} stopped answering: a process or a machine has gone."]
    elif late:
        verb = "is" if len(late) == 1 else "are"
        lines = [f"{_name(late)} {verb} late: the others have waited for {seconds:g} seconds."]
    else:
        lines = [f"All ranks have waited for {seconds:g} seconds, so their calls differ, or the network is down."]
    if silent and seconds is not None:
        lines.append(f"{_name(silent)} gave no stack: stopped, gone, or held up in code that blocks all its threads.")
    ranks_by_stack: dict[str, list[int]] = {}
    for rank, sample in sorted(samples.items(), key=lambda item: (item[1].is_waiting, item[0])):
        ranks_by_stack.setdefault(_format_stack(sample), []).append(rank)
    lines += [f"{_name(ranks)}, {text}" for text, ranks in ranks_by_stack.items()]
    if seconds is not None:
        lines.append("If nothing is wrong but the pace, raise train.hang_timeout (hang_timeout= of plait.launch).")
    return "\n".join(lines)


def _format_stack(sample: StackSample) -> str:
    frames = [frame for frame in sample.stack if not any(part in frame.file for part in _HIDDEN_FRAMES)]
    inside = f" inside `{sample.engine_call}`" if sample.engine_call else ""
    if sample.is_waiting:
        collective = next((frame for frame in frames if frame.file == _C10D), frames[-1])
        heading = f"waiting in {collective.function}{inside}:"
        frames = [frame for frame in frames if "/torch/" not in frame.file][-_FRAMES_IF_WAITING:]
    else:
        heading, frames = f"busy{inside}:", frames[-_FRAMES_IF_LATE:]
    shown = (
        f'  File "{file}", line {line}, in {function}\n    {linecache.getline(file, line).strip()}'.rstrip()
        for file, line, function, *_ in frames
    )
    return "\n".join([heading, *shown])


def _name(ranks: list[int]) -> str:
    return f"{'Rank' if len(ranks) == 1 else 'Ranks'} {', '.join(map(str, ranks))}"
