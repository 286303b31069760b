"""This process as one rank of a job: the rendezvous, the default process group, its device, and leaving again."""

import atexit
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from types import TracebackType
from typing import Literal
from uuid import uuid4

import torch
import torch.distributed as dist

from plait.config.layout import Layout
from plait.distributed import environment, flight_recorder, shutdown
from plait.distributed.sync import all_gather_call
from plait.distributed.watchdog import HANG_TIMEOUT, EndRank, Watchdog
from plait.errors import INTERRUPTED, PlaitError, RankLost, Refusal, first_line

log = logging.getLogger("plait")

DeviceType = Literal["cpu", "cuda"]

_SECONDS_TO_SHOW_ERROR = 3
_SECONDS_TO_START_AND_SHOW_ERROR = 10


@dataclass
class _Connection:
    """This process's state as a rank. It belongs to one job at a time."""

    hang_timeout: float = HANG_TIMEOUT
    watchdog: Watchdog | None = None
    store: dist.Store | None = None
    """The store of a job of several ranks, until this one has left it."""
    device: DeviceType = "cpu"
    has_launcher: bool = False
    """Whether torchrun or srun has started the job, and the rendezvous has succeeded."""
    has_left: bool = False
    end: EndRank | None = None
    exit_callbacks: list[Callable[[PlaitError], None]] = field(default_factory=list)


_connection = _Connection()


@dataclass(frozen=True)
class Job:
    """This process's rank and device, and the world size."""

    rank: int
    size: int
    device: torch.device


def running_ranks() -> int | None:
    """Return the world size of the job that this process belongs to, or `None` if it was started alone."""
    if environment.has_rank_variables():
        return int(os.environ["WORLD_SIZE"])
    if task := environment.slurm_task():
        return task.size
    if dist.is_initialized() and dist.get_world_size() > 1:
        return dist.get_world_size()
    return None


def fit_layout_to_job(layout: Layout, device: str | None) -> Layout:
    """Fit a layout to the running job, or else to the ranks that a command would start: one for each GPU if it can."""
    gpus = 0 if device == "cpu" else torch.cuda.device_count()
    return layout.on(running_ranks() or (layout.ranks if layout.data else max(gpus, layout.ranks)))


def local_ranks() -> int:
    """Return the number of the job's ranks on this machine."""
    if "LOCAL_WORLD_SIZE" in os.environ:
        return int(os.environ["LOCAL_WORLD_SIZE"])
    return task.local_size if (task := environment.slurm_task()) else 1


def local_rank() -> int:
    return task.local_rank if (task := environment.slurm_task()) else int(os.environ.get("LOCAL_RANK", "0"))


def pick_device(wanted: str | None, ranks: int) -> DeviceType:
    """Choose the type of device for `ranks` ranks on this machine. The default is GPUs, if it has any."""
    if wanted not in (None, "cpu", "cuda"):
        raise Refusal(f"The device is {wanted!r}; it takes 'cpu' or 'cuda'.")
    gpus = torch.cuda.device_count()
    if wanted == "cpu" or (wanted is None and not gpus):
        return "cpu"
    if gpus < ranks and not environment.slurm_hides_gpus(gpus):
        fewer = (
            f"Make the layout's axes multiply to {gpus}, as layout.data={gpus} alone does, or set" if gpus else "Set"
        )
        raise Refusal(
            f"This job needs {ranks} GPU(s) on this machine, one for each rank, and {gpus} are visible. "
            f"{fewer} train.device=cpu (device='cpu' in Python)."
        )
    return "cuda"


def is_on_gpus() -> bool:
    return _connection.device == "cuda"


def hang_timeout() -> float:
    return _connection.hang_timeout


@contextmanager
def override_hang_timeout(seconds: float) -> Iterator[None]:
    """Set the timeout of one run, in a process that has joined its job earlier with another."""
    earlier, _connection.hang_timeout = _connection.hang_timeout, seconds
    try:
        yield
    finally:
        _connection.hang_timeout = earlier


def collective_timeout() -> timedelta:
    """Return the process groups' own timeout. It is longer than the watchdog's, whose report says more."""
    return timedelta(seconds=max(_connection.hang_timeout, HANG_TIMEOUT) + 60)


# --- Joining ---


def connect(store: dist.Store, rank: int, size: int, device: DeviceType, hang_timeout: float, end: EndRank) -> None:
    """Create the default process group over `store`, and start the watchdog."""
    _connection.hang_timeout, _connection.device, _connection.end = hang_timeout, device, end
    own_device = torch.device("cpu")
    if device == "cuda":
        own_device = torch.device(
            "cuda", local_rank() % torch.cuda.device_count()
        )  # under srun it may see only its own
        torch.cuda.set_device(own_device)
        _bind_backward_thread(own_device)
        flight_recorder.enable()
    # The ranks' control messages travel over gloo on GPUs too, or they would wait for queued kernels.
    backend = "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=collective_timeout())
    if rank:
        log.setLevel(logging.ERROR)  # every rank would say the same
    # A rank that ended at once would break the connections that the others are still making.
    dist.all_reduce(torch.zeros(1))
    if size > 1:
        own = store.clone()  # type: ignore[attr-defined]  # a wait in the main thread would block the connection
        _connection.watchdog = Watchdog(own, own_device, hang_timeout, end, _connection.has_launcher)
        _connection.store = store


@torch.inference_mode(False)
def _bind_backward_thread(device: torch.device) -> None:
    """autograd's thread gets its CUDA context from its first kernel, and cuBLAS warns if that is one of its own."""
    torch.ones((), device=device, requires_grad=True).exp().backward()


def join(device: str | None = None, hang_timeout: float = HANG_TIMEOUT) -> Job:
    """Join this process to its job, unless that is done. A process started alone becomes a job of one."""
    if not dist.is_initialized():
        if running_ranks():
            _join_launched_job(device, hang_timeout)
        else:
            connect(dist.HashStore(), 0, 1, pick_device(device, 1), hang_timeout, _end_process)
        atexit.register(_leave_at_exit)
    on_gpus = "nccl" in dist.get_backend_config() and torch.cuda.is_available()
    if pick_device(device or ("cuda" if on_gpus else "cpu"), 1) == "cpu":
        return Job(dist.get_rank(), dist.get_world_size(), torch.device("cpu"))
    if not on_gpus:
        raise Refusal("This job's ranks were started on the CPU. Start them with device='cuda'.")
    return Job(dist.get_rank(), dist.get_world_size(), torch.device("cuda", torch.cuda.current_device()))


def _join_launched_job(device: str | None, hang_timeout: float) -> None:
    if task := environment.slurm_task():
        if task.rank == 0 and device != "cpu" and (gpus := torch.cuda.device_count()) > task.local_size:
            log.warning("Each task uses one GPU. For all %d of a node, give srun --ntasks-per-node=%d.", gpus, gpus)
        store, rank, size = srun_rendezvous(task, collective_timeout())
        if "OMP_NUM_THREADS" not in os.environ:  # not every cluster binds a task to its cores
            torch.set_num_threads(min(torch.get_num_threads(), int(os.environ.get("SLURM_CPUS_PER_TASK", "1"))))
    else:
        store, rank, size = torchrun_rendezvous(collective_timeout())
    _connection.has_launcher = True
    _connection.store = store if size > 1 else None
    try:
        connect(store, rank, size, pick_device(device, local_ranks()), hang_timeout, _end_process)
    finally:
        _exit_on_uncaught_errors()  # only now, since the hook that torch adds holds back what earlier ones print


# --- Rendezvous ---


def torchrun_rendezvous(timeout: timedelta) -> tuple[dist.Store, int, int]:
    """Meet the other ranks of torchrun, and return the store, this process's rank and the world size."""
    shared, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    return restart_store(shared, rank, size, timeout), rank, size


def srun_rendezvous(task: environment.SlurmTask, timeout: timedelta) -> tuple[dist.Store, int, int]:
    """Meet the other tasks of srun, and return the store, this process's rank and the world size."""
    try:
        shared = dist.TCPStore(task.host, task.port, task.size, task.hosts_the_store, timeout)
    except dist.DistError as error:
        if task.hosts_the_store and "EADDRINUSE" in str(error):
            raise PlaitError(f"Port {task.port} of {task.host} is in use. Name a free one in MASTER_PORT.") from error
        raise RankLost(
            f"srun's {task.size} tasks haven't all met at {task.host}:{task.port}: {first_line(error)} Every task must "
            "run plait. If the others know the first node by another name, set MASTER_ADDR."
        ) from error
    os.environ.update(LOCAL_RANK=str(task.local_rank), LOCAL_WORLD_SIZE=str(task.local_size))  # as other launchers do
    return dist.PrefixStore(f"plait/{task.step}", shared), task.rank, task.size


def launchers_store(name: str) -> dist.Store:
    """Return a part of the store of torchrun or srun, in which processes that the job's ranks have started can meet."""
    task = environment.slurm_task()
    host, port = (task.host, task.port) if task else (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    return dist.PrefixStore(f"plait/{name}", dist.TCPStore(host, port, timeout=collective_timeout()))


def restart_store(store: dist.Store, rank: int, size: int, timeout: timedelta) -> dist.Store:
    """Return a part of torchrun's store that no earlier start of the same job has written to.

    torchrun keeps one store through restarts, and doesn't count those for a machine that comes or goes, so ranks would
    find the addresses of their dead predecessors. Rank 0 picks a new prefix, and answers each rank under that rank's
    own nonce, so no answer can be stale.
    """
    nonce = uuid4().hex
    if rank:
        store.set(f"plait/asks/{rank}", nonce)
        own = dist.PrefixStore(store.get(f"plait/answers/{nonce}").decode(), store)
        own.add("arrived", 1)
        return own
    own, until = dist.PrefixStore(f"plait/{nonce}", store), time.monotonic() + timeout.total_seconds()
    while own.add("arrived", 0) < size - 1:
        if time.monotonic() > until:
            raise dist.DistStoreError("Not all of the job's ranks have started.")
        for asked in store.multi_get([f"plait/asks/{other}" for other in range(1, size)]):
            store.set(f"plait/answers/{asked.decode()}", f"plait/{nonce}")
        time.sleep(0.02)
    return own


# --- Leaving and failing ---


def leave(patience: float = shutdown.EXIT_TIMEOUT) -> None:
    """Leave the job as this process ends. NCCL's groups are destroyed only if all ranks come in time."""
    if _connection.has_left:
        return
    store, _connection.store = _connection.store, None
    is_on_gpus = _connection.device == "cuda" and store is not None and dist.is_initialized()
    shutdown.finish_background_work()
    if is_on_gpus:
        shutdown.finish_gpu_work(torch.cuda.current_device())
    if _connection.watchdog:
        _connection.watchdog.stop()
    if not dist.is_initialized():
        return
    # Under srun the store lives in a rank, which should outlast the others' watchdogs.
    is_together = (
        store is None or not (is_on_gpus or _connection.has_launcher) or shutdown.exit_barrier(store, patience)
    )
    if is_on_gpus and not is_together:
        _connection.has_left = True
        shutdown.skip_destructors()
    else:
        dist.destroy_process_group()


def _leave_at_exit() -> None:
    leave()
    # gloo's threads need the interpreter to let go of their last tensors, and abort the process if it has ended.
    time.sleep(0.1)


def fail(error: BaseException, code: int, waits_for_a_save: bool = True) -> None:
    """Under torchrun or srun, end this rank and with it the job, once `error` has been shown. Elsewhere, return."""
    store, watchdog = _connection.store, _connection.watchdog
    if watchdog is None and (running_ranks() or 1) > 1:
        environment.cancel_slurm_step()  # the others wait for it to join, and have no watchdog yet
    elif watchdog and store is not None and _connection.has_launcher:
        watchdog.has_failed = True
        with suppress(KeyboardInterrupt):
            if waits_for_a_save:
                shutdown.finish_background_work()
            shutdown.announce_failure(store, watchdog.rank, error)
        shutdown.exit_immediately(code)


def abort_collectives() -> None:
    """Have every rank's watchdog free its rank from the model's collectives."""
    if (store := _connection.store) is not None:
        with suppress(RuntimeError):  # its machine has gone
            shutdown.abortable_groups.ask_to_abort(store)


def are_collectives_aborted() -> bool:
    """Return whether any rank has asked for that. A peer may close its connections before this rank does."""
    groups, store = shutdown.abortable_groups, _connection.store
    with suppress(RuntimeError):
        return groups.are_aborted or (store is not None and groups.is_asked(store))
    return False


def peer_failure() -> PlaitError | None:
    """Return the error with which another rank under torchrun or srun has exited, if one has."""
    return _connection.watchdog.peer_failure if _connection.watchdog else None


def abort_job(error: PlaitError) -> None:
    """End the job from another thread, where the main one is stuck."""
    (_connection.end or _end_process)(error)


def _exit_on_uncaught_errors() -> None:
    show = sys.excepthook

    def show_and_exit(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        show(kind, error, traceback)
        if not hasattr(sys, "ps1"):  # an interactive console goes on after an error
            fail(error, INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1)

    sys.excepthook = show_and_exit


@contextmanager
def on_watchdog_exit(callback: Callable[[PlaitError], None]) -> Iterator[None]:
    """Call `callback` if the watchdog ends this process inside the block, since it can raise no exception there."""
    _connection.exit_callbacks.append(callback)
    try:
        yield
    finally:
        _connection.exit_callbacks.remove(callback)


def _end_process(error: PlaitError | None) -> None:
    if error is not None:
        with suppress(OSError):
            print(f"error: {error}", file=sys.stderr, flush=True)
        for callback in _connection.exit_callbacks:
            callback(error)
    os._exit(1)


def request_restart_unless_signalled(was_signalled: bool) -> None:
    """Fail if only other machines were told to stop, since torchrun restarts a job without them only on failure."""
    if environment.torchrun_may_restart():
        machine = os.environ["GROUP_RANK"]
        if (machine, True) not in all_gather_call("train", lambda: (machine, was_signalled)):
            raise RankLost("Another machine was told to stop. The run is saved, and torchrun may restart it.")


def should_show_error() -> bool:
    """Return true on one of the ranks that fail. The others pause here, since their exit would end that one too."""
    if _connection.watchdog:
        _connection.watchdog.has_failed = True
    if (store := _connection.store) is not None:
        with suppress(RuntimeError):  # its machine has gone
            is_first = not store.check(["alarm"]) and store.add("failures", 1) == 1
            time.sleep(0 if is_first else _SECONDS_TO_SHOW_ERROR)
            return is_first
    # Without a store, each machine's first rank shows it. If it fails alike, the job ends before this wait does.
    time.sleep(_SECONDS_TO_START_AND_SHOW_ERROR if local_rank() else 0)
    return True
