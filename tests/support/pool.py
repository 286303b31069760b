"""A pool of rank processes that lives through a test session, as in torch's `MultiProcContinuousTest`.

A freshly forked rank spends as long on page faults and first calls as on a tiny model's step. Pooled processes pay
that once. They join a new job for each call and leave it again, so one pool serves every world size, and no idle
watchdog or gloo thread takes processor time from the tests.

Tests of launching, signals, hangs or a process's memory need fresh ranks, and call `plait.launch`.
"""

import multiprocessing
import os
import pickle
import signal
import socket
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from functools import cache
from multiprocessing.connection import wait
from pathlib import Path

import cloudpickle
import psutil
import torch
import torch.distributed as dist

import plait
from plait.distributed import background, job
from plait.distributed.caller import CallbackRequest, LauncherCallback
from plait.distributed.launch import launch as launch_fresh
from plait.distributed.sync import picklable_error
from plait.distributed.watchdog import HANG_TIMEOUT
from tests import emulator
from tests.support.snapshot import Snapshot

MAX_RANKS = 9
_SECONDS_TO_CLEAN_UP = 30
_SECONDS_FOR_THREADS_TO_END = 0.2

_workers = {}
"""The live processes, by rank."""


def launch(function, ranks, *args, device=None, hang_timeout=HANG_TIMEOUT):
    """`plait.launch` on pooled processes. All of them that took part are replaced if one fails."""
    if ranks > MAX_RANKS or job.running_ranks() or _needs_real_gpus(device):
        return launch_fresh(function, ranks, *args, device=device, hang_timeout=hang_timeout)
    payload, device = cloudpickle.dumps((function, args)), job.pick_device(device, ranks)
    with tempfile.TemporaryDirectory(prefix="plait-") as folder:
        call = _Call(payload, ranks, device, hang_timeout, folder, dict(os.environ), Path.cwd(), sys.path)
        try:
            workers = [_worker(rank) for rank in range(ranks)]
            for worker in workers:
                worker.connection.send(call)
            result = _collect(workers)
            _await_cleanup(workers)
        except BaseException:
            shut_down(range(ranks))
            raise
    return result


def shut_down(ranks=range(MAX_RANKS)):
    """End the processes of these ranks. The next call starts new ones."""
    workers = [_workers.pop(rank) for rank in ranks if rank in _workers]
    for worker in workers:
        worker.process.kill()
    for worker in workers:
        worker.process.join()
        worker.connection.close()


def shut_down_if_above(resident_bytes):
    """A rank's allocator keeps its pages, so it stays as large as its largest call has made it."""
    ranks = {rank: psutil.Process(own.process.pid) for rank, own in _workers.items() if own.process.is_alive()}
    shut_down([rank for rank, process in ranks.items() if process.memory_info().rss > resident_bytes])


@dataclass(frozen=True)
class _Call:
    payload: bytes
    ranks: int
    device: str
    hang_timeout: float
    folder: str
    environment: dict
    directory: Path
    path: list


class _Worker:
    def __init__(self, rank):
        context = _fork_server()
        self.rank, (self.connection, theirs) = rank, context.Pipe()
        self.process = context.Process(target=_serve, args=(rank, theirs), name=f"Rank {rank}")
        self.process.start()
        theirs.close()

    def receive(self):
        try:
            return pickle.loads(self.connection.recv_bytes())
        except (EOFError, ConnectionError):
            self.process.join()
            raise plait.PlaitError(f"Rank {self.rank} has exited with code {self.process.exitcode}.") from None


@cache
def _fork_server():
    """plait's own, so that pooled ranks have the imports and the allocator's settings of launched ones."""
    launch_fresh(int, 1, device="cpu")
    return multiprocessing.get_context("forkserver")


def _needs_real_gpus(device):
    """An idle process would keep its CUDA context, and with it memory that other tests measure."""
    return device != "cpu" and not emulator.is_on() and torch.cuda.device_count() > 0


def _worker(rank):
    if rank in _workers and not _workers[rank].process.is_alive():
        shut_down([rank])
    if rank not in _workers:
        _workers[rank] = _Worker(rank)
    return _workers[rank]


def _collect(workers):
    """Return rank 0's result once every rank has one, or raise the first error."""
    pending, results = {worker.connection: worker for worker in workers}, {}
    while pending:
        worker = pending[wait(pending)[0]]
        error, result = worker.receive()
        if error is not None:
            raise error
        if isinstance(result, CallbackRequest):
            result.answer(worker.connection)
        else:
            results[pending.pop(worker.connection).rank] = result
    return results[0]


def _await_cleanup(workers):
    """Wait until the ranks have left their job, and drop those that can't return to their first state."""
    for worker in workers:
        if reason := worker.receive() if worker.connection.poll(_SECONDS_TO_CLEAN_UP) else "it doesn't answer":
            print(f"Pooled rank {worker.rank} is replaced: {reason}.")
            shut_down([worker.rank])


def _serve(rank, connection):
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent gets Ctrl-C too, and ends its ranks
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    torch.ones((), requires_grad=True).backward()  # this starts autograd's thread for each GPU, which stays
    threads = psutil.Process().num_threads()
    while True:
        call = connection.recv()
        _adopt_settings(call, rank)
        snapshot = Snapshot()
        _run(call, rank, connection)
        job.leave()
        connection.send(leftovers := _find_leftovers(snapshot.restore(), threads + 1))  # plait keeps one for saves
        if leftovers:
            os._exit(0)  # a rank that still waits for this one must see its connection close


def _find_leftovers(imported, max_threads):
    """Return what keeps this process from serving another call, if anything does."""
    if imported:
        return f"it has imported {', '.join(imported)}, which tests/support/preload.py could list"
    deadline = time.monotonic() + _SECONDS_FOR_THREADS_TO_END
    while dist.is_initialized() or psutil.Process().num_threads() > max_threads:
        if time.monotonic() > deadline:
            return "a process group or a thread is left"
        time.sleep(0.005)
    return None


def _exit_with_parent():
    multiprocessing.parent_process().join()
    os._exit(1)


def _adopt_settings(call, rank):
    os.environ.clear()
    os.environ.update(call.environment, LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(call.ranks))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
    os.chdir(call.directory)
    sys.path[:] = call.path
    torch.set_num_threads(1)


def _run(call, rank, connection):
    def send(error, result=None):
        message = cloudpickle.dumps((error, result))
        sys.stdout.flush()
        sys.stderr.flush()
        connection.send_bytes(message)

    def report_hang(error):
        if error is not None:
            send(error)

    LauncherCallback.pipe = connection
    try:
        store = dist.FileStore(f"{call.folder}/store", call.ranks)
        job.connect(store, rank, call.ranks, call.device, call.hang_timeout, report_hang)
        function, args = pickle.loads(call.payload)
        result = function(*args)
        background.finish()
        send(None, result if rank == 0 else None)
    except BaseException as error:
        send(picklable_error(error, rank))
        threading.Event().wait()  # until the parent ends all ranks, or the others would fail too, for its absence
