"""Maps a function over a stream of tasks, in order: on all cores once that pays off, and on other machines too."""

import os
import pickle
import signal
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import contextmanager
from typing import Any, NamedTuple, Self, TypeVar

import cloudpickle

from plait.distributed.environment import host_memory
from plait.errors import PlaitError

T = TypeVar("T")

SECONDS_ALONE = 10.0
"""How long to work in this process before starting workers, which takes some seconds. Meanwhile the tokenizer's own
threads use all cores for its part.
"""

_BYTES_PER_WORKER = 2**30
_SECONDS_BETWEEN_LOOKS = 0.2

_function: Any = None


class Machine(NamedTuple):
    """A place to send tasks to."""

    submit: Callable[[Any], Future[Any]]
    capacity: int
    """How many unfinished tasks keep it busy."""


def map_in_order(machines: Sequence[Machine], tasks: Iterable[T]) -> Iterator[tuple[T, Machine, Any]]:
    """Yield each task with the machine that took it and its result. The caller may shorten `machines` meanwhile."""
    waiting: deque[tuple[T, Machine, Future[Any]]] = deque()
    last_turn: dict[Machine, int] = {}

    def finished() -> Iterator[tuple[T, Machine, Any]]:
        while waiting and waiting[0][2].done():
            task, machine, future = waiting.popleft()
            try:
                result = future.result()
            except BrokenExecutor:
                raise PlaitError(
                    "A process that tokenizes has died, perhaps for lack of memory. Start again to go on from here, "
                    "with fewer of them if need be, as by LOKY_MAX_CPU_COUNT=4."
                ) from None
            yield task, machine, result

    def pause() -> None:
        if not waiting[0][2].done():  # without a timeout, a stop couldn't reach this thread
            wait([future for *_, future in waiting if not future.done()], _SECONDS_BETWEEN_LOOKS, FIRST_COMPLETED)

    def free() -> list[Machine]:
        busy = Counter(machine for _, machine, future in waiting if not future.done())
        has_room = len(waiting) < 2 * sum(machine.capacity for machine in machines)
        return [machine for machine in machines if has_room and busy[machine] < machine.capacity]

    for turn, task in enumerate(tasks):
        while not (choices := free()):
            pause()
            yield from finished()
        machine = min(choices, key=lambda own: last_turn.get(own, -1))
        last_turn[machine] = turn
        waiting.append((task, machine, machine.submit(task)))
        yield from finished()
    while waiting:
        pause()
        yield from finished()


class Pool:
    """Processes that each have a copy of `function`. They end with this one, however that ends."""

    def __init__(self, function: Callable[[Any], Any], count: int) -> None:
        import loky

        # As bytes, or the start of each worker would wait for the imports of the one before.
        arguments = cloudpickle.dumps(function), os.getpid()
        with _quiet_tracker():
            self._executor = loky.ProcessPoolExecutor(
                count, initializer=_init_worker, initargs=arguments, env={"TOKENIZERS_PARALLELISM": "0"}
            )
        self.has_started: Future[int] = self._executor.submit(int)

    def submit(self, task: Any) -> Future[Any]:
        future = Future[Any]()
        try:
            future = self._executor.submit(_run_task, task)
        except BrokenExecutor as error:
            future.set_exception(error)
        return future

    def close(self) -> None:
        self._executor.shutdown(kill_workers=True)


@contextmanager
def _quiet_tracker() -> Iterator[None]:
    """loky starts a process that removes the semaphores of killed workers, and would warn of them at the end."""
    given = os.environ.get("PYTHONWARNINGS", "")
    os.environ["PYTHONWARNINGS"] = f"{given},ignore:resource_tracker".lstrip(",")
    try:
        yield
    finally:
        os.environ["PYTHONWARNINGS"] = given


class Workers:
    """This machine's cores. Tasks run in the calling thread until worker processes have started."""

    def __init__(self, function: Callable[[Any], Any], is_threaded: bool) -> None:
        """A function that `is_threaded` loses less by running alone."""
        self._function, self._count = function, worker_count()
        self._seconds_alone = SECONDS_ALONE if is_threaded else SECONDS_ALONE / 10
        self._began: float | None = None
        self._pool: Pool | None = None

    @property
    def capacity(self) -> int:
        return 2 * self._count

    def submit(self, task: Any) -> Future[Any]:
        self._began = self._began or time.monotonic()
        if self._pool is None and self._count > 1 and time.monotonic() - self._began >= self._seconds_alone:
            self._pool = Pool(self._function, self._count)
        if self._pool and self._pool.has_started.done():
            return self._pool.submit(task)
        future = Future[Any]()
        future.set_result(self._function(task))
        return future

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._count = 1
        if self._pool:
            self._pool.close()


def worker_count() -> int:
    import loky

    return max(1, int(min(loky.cpu_count(), host_memory().available // _BYTES_PER_WORKER)))


def _init_worker(function: bytes, parent: int) -> None:
    global _function
    # They reach the parent too, which may still finish a step before it ends its workers.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, args=(parent,), daemon=True).start()
    _function = pickle.loads(function)


def _exit_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    os._exit(1)


def _run_task(task: Any) -> Any:
    return _function(task)
