"""`plait.launch`, which starts local ranks, and ends all of them as soon as one fails."""

import multiprocessing
import os
import pickle
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from numbers import Real
from typing import Any, NamedTuple, TypeVar
from uuid import uuid4

import cloudpickle
import torch
import torch.distributed as dist

from plait.cpu.kernel_caches import limit_kernel_caches
from plait.distributed import background, environment, fork_server, job, shutdown
from plait.distributed.caller import CallbackRequest, LauncherCallback
from plait.distributed.sync import all_gather_call, all_gather_floats, picklable_error, run_on_rank0
from plait.distributed.watchdog import HANG_TIMEOUT
from plait.errors import PlaitError, RankLost, Refusal

T = TypeVar("T")

_GRACE_SECONDS = 0.2
_UNKNOWN_EXIT_CODE = 255
"""Ranks show this code once the fork server has gone, as after a signal to the whole job, though they live on."""


def launch(
    function: Callable[..., T],
    ranks: int,
    *args: Any,
    device: job.DeviceType | None = None,
    hang_timeout: float = HANG_TIMEOUT,
) -> T:
    """Run `function(*args)` on `ranks` local ranks, and return rank 0's result.

    If a rank fails, all ranks end and its exception is raised here. Under torchrun or srun nothing is
    started: the function runs on the ranks that exist. `device` is `"cuda"` where there are GPUs, else `"cpu"`.
    Once a rank has waited for `hang_timeout` seconds, all end with a report on those that are late.
    """
    if not (isinstance(hang_timeout, Real) and 0 < hang_timeout < 1e9):
        raise Refusal(f"hang_timeout is {hang_timeout!r}; it takes a number of seconds, such as 600.")
    if type(ranks) is not int or ranks < 1:
        raise Refusal(f"launch(function, ranks, ...) takes a whole number of ranks from 1, not {ranks!r}.")
    if (running := job.running_ranks()) is not None:
        if running != ranks:
            raise Refusal(f"launch was asked for {ranks} ranks inside a job of {running}. Ask for {running}.")
        job.join(device, hang_timeout)
        result = function(*args)
        background.finish()
        return run_on_rank0("launch", lambda: result)
    try:
        call = cloudpickle.dumps((function, args))
    except (TypeError, pickle.PicklingError) as error:
        raise Refusal(
            f"The function or its arguments can't be sent to other processes: {error}. "
            "Make that object inside the function."
        ) from error
    device = job.pick_device(device, ranks)
    environment.check_local_ranks(ranks)
    with tempfile.TemporaryDirectory(prefix="plait-") as folder:
        store = partial(_file_store, f"{folder}/store", ranks)
        with _start_ranks(_LaunchConfig(call, ranks, device, hang_timeout, store, dict(os.environ))) as processes:
            return _wait_for_result(processes)


def launch_apart(function: Callable[[], T], ranks: int, device: job.DeviceType, hang_timeout: float) -> T:
    """Like `launch`, but always in new processes, so that the caller outlives any failure, and keeps no memory.

    Under torchrun or srun each rank starts one process, and these make a job of their own.
    """
    if not job.running_ranks():
        return launch(function, ranks, device=device, hang_timeout=hang_timeout)
    store = partial(job.launchers_store, run_on_rank0("launch", lambda: uuid4().hex))
    call, heir = cloudpickle.dumps((function, ())), _Heir(dist.get_rank(), torch.get_num_threads())
    with _start_ranks(_LaunchConfig(call, ranks, device, hang_timeout, store, dict(os.environ), heir)) as processes:
        outcome = _watch_with_job(*next(iter(processes.items())))
    outcomes = [each for each in all_gather_call("launch", lambda: outcome) if each]
    if failures := [each for each in outcomes if each.error]:
        # A rank that was killed shows up in the others as a broken connection. Name the real cause.
        raise min(failures, key=lambda each: (not each.has_died, isinstance(each.error, RankLost))).error
    result: T = outcomes[0].result
    return result


class _Heir(NamedTuple):
    """What a new process takes over from the rank of torchrun or srun that starts it."""

    rank: int
    threads: int


class _Outcome(NamedTuple):
    error: Any
    result: Any = None
    has_died: bool = False


def _watch_with_job(pipe: Connection, process: BaseProcess) -> _Outcome | None:
    """Wait until the processes of all ranks have returned, or one has failed. Those cut short have no outcome."""
    outcome, is_over = None, False
    while True:
        if outcome is None and pipe.poll(_GRACE_SECONDS):
            try:
                outcome = _Outcome(*_read(pipe, process))
            except PlaitError as error:
                outcome = _Outcome(error, has_died=True)
        if is_over:
            return outcome
        state = [outcome is not None, bool(outcome and outcome.error)]
        have_ended, have_failed = zip(*all_gather_floats("launch", state.copy), strict=True)
        is_over = all(have_ended) or any(have_failed)


def _file_store(file: str, ranks: int) -> dist.Store:
    return dist.FileStore(file, ranks)


@dataclass(frozen=True)
class _LaunchConfig:
    call: bytes
    ranks: int
    device: job.DeviceType
    hang_timeout: float
    open_store: Callable[[], dist.Store]
    environment: dict[str, str]
    heir: _Heir | None = None


@contextmanager
def _start_ranks(config: _LaunchConfig) -> Iterator[dict[Connection, BaseProcess]]:
    context = fork_server.start()
    main = vars(sys.modules["__main__"])
    if main.get("__file__") == "<stdin>":
        del main["__file__"]  # the ranks would try to run it as a file
    processes: dict[Connection, BaseProcess] = {}
    try:
        for rank in [config.heir.rank] if config.heir else range(config.ranks):
            pipe, pipe_to_parent = context.Pipe()
            process = context.Process(target=_run_rank, args=(config, rank, pipe_to_parent), name=f"Rank {rank}")
            try:
                process.start()
            except (EOFError, ConnectionError) as error:
                raise RankLost("The process that starts the ranks has ended.") from error
            processes[pipe] = process
            pipe_to_parent.close()
        yield processes
    finally:
        for started in processes.values():
            started.kill()
        for pipe, started in processes.items():
            started.join()
            started.close()  # which ends it even if the fork server has gone
            pipe.close()


def _wait_for_result(processes: dict[Connection, BaseProcess]) -> Any:
    results = {}
    while waiting := [pipe for pipe in processes if pipe not in results]:
        pipe: Any = wait(waiting)[0]
        error, result = _read(pipe, processes[pipe])
        if isinstance(result, CallbackRequest):
            result.answer(pipe)
            continue
        results[pipe] = result
        if error is not None:
            # A rank that was killed shows up in the others as a broken connection. Name the real cause.
            others = [other for other in waiting if other is not pipe]
            wait([processes[other].sentinel for other in others], _GRACE_SECONDS)
            for other in others:
                if processes[other].exitcode not in (None, 0, _UNKNOWN_EXIT_CODE):
                    raise _exit_error(processes[other])
            raise error
    for process in processes.values():
        process.join(HANG_TIMEOUT)
    return results[next(iter(processes))]


def _read(pipe: Connection, process: BaseProcess) -> tuple[BaseException | None, Any]:
    try:
        return pickle.loads(pipe.recv_bytes())
    except (EOFError, ConnectionError):
        raise _exit_error(process) from None


def _exit_error(process: BaseProcess) -> PlaitError:
    process.join()
    code = process.exitcode or 0
    if code == -signal.SIGKILL:
        return RankLost(
            f"{process.name} was killed (SIGKILL). If the machine ran out of memory, "
            "set layout.zero=3, layout.recompute=1 or a lower layout.micro_batch_tokens."
        )
    if code < 0:
        return RankLost(f"{process.name} was ended by {signal.Signals(-code).name}.")
    if code == _UNKNOWN_EXIT_CODE:
        return RankLost(f"{process.name} has ended, and so has the process that started it.")
    return PlaitError(
        f"{process.name} exited with code {code} before its function returned. Each rank imports the "
        'script, so a script must call plait.launch under `if __name__ == "__main__":`.'
    )


def _run_rank(config: _LaunchConfig, rank: int, pipe_to_parent: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent too, which ends all ranks
    watcher = threading.Thread(target=_exit_with_parent, daemon=True)
    watcher.start()
    _set_up_process(config, rank)
    LauncherCallback.pipe = pipe_to_parent
    unsent = threading.Lock()

    def send(message: bytes) -> None:
        if unsent.acquire(blocking=False):
            for stream in (sys.stdout, sys.stderr):
                with suppress(OSError):  # its reader has gone, or its disk is full
                    stream.flush()
            pipe_to_parent.send_bytes(message)

    def end(lost: PlaitError | None) -> None:
        if lost is not None:
            send(cloudpickle.dumps((lost, None)))  # and the parent ends all ranks

    try:
        job.connect(config.open_store(), rank, config.ranks, config.device, config.hang_timeout, end)
        function, args = pickle.loads(config.call)
        result = function(*args)
        background.finish()
        error, message = None, cloudpickle.dumps((None, result if rank == 0 else None))
    except BaseException as raised:
        shutdown.finish_background_work()  # the parent is about to kill all ranks
        error = picklable_error(raised, rank)
        message = cloudpickle.dumps((error, None))
    send(message)
    if error is not None:
        watcher.join()  # stay until the parent ends us, or the other ranks would fail too, for our absence
    job.leave()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _set_up_process(config: _LaunchConfig, rank: int) -> None:
    os.environ.clear()  # it is the fork server's, which may be older than the caller's
    os.environ.update(config.environment)
    limit_kernel_caches()  # the fork server has set them, but the caller may not have
    if config.heir:
        torch.set_num_threads(config.heir.threads)
        return
    os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(config.ranks))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # loopback
    cores = torch.get_num_threads()
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, cores // config.ranks))
    if config.ranks > cores and sys.platform == "linux":
        # Ranks that share a core otherwise pre-empt each other in the middle of every small collective.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
