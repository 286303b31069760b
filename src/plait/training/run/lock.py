"""Keeps a second run out of a folder.

Some file systems have no `flock`, and some have one that holds on one machine only. So the holder also keeps writing
to a lease, which another run takes over only once that has stopped.
"""

import json
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from secrets import token_hex

import psutil

from plait.errors import Refusal, explain_write_errors
from plait.flock import try_lock

LOCK_FILE, LEASE_FILE = ".lock", ".lease"

_SECONDS_BETWEEN_BEATS, _SECONDS_OF_SILENCE = 1.0, 15.0


@contextmanager
def locked(folder: Path, timeout: float) -> Iterator[None]:
    """Holds the folder's lock. It waits for up to `timeout` seconds, in case the holder is about to end."""
    folder.mkdir(parents=True, exist_ok=True)
    until = time.monotonic() + timeout

    def wait() -> None:
        if time.monotonic() > until:
            raise Refusal(f"A run is live in {folder}. Wait for it, stop it, or choose another output.dir.")
        time.sleep(0.1)

    with (folder / LOCK_FILE).open("a") as file:
        while (outcome := try_lock(file)) == "taken":
            wait()
        with _Lease(folder / LEASE_FILE).held(outcome == "held", wait):
            yield


class _Lease:
    def __init__(self, file: Path) -> None:
        self._file, self._is_over = file, threading.Event()
        self._holder = json.dumps([_machine(), os.getpid(), psutil.Process().create_time(), token_hex(8)]).encode()

    @contextmanager
    def held(self, has_flock: bool, wait: Callable[[], None]) -> Iterator[None]:
        with explain_write_errors("The lock", self._file):
            while not self._create():
                if self._is_abandoned(has_flock):
                    self._file.unlink(missing_ok=True)
                else:
                    wait()
        (heartbeat := threading.Thread(target=self._beat, daemon=True)).start()
        try:
            yield
        finally:
            self._is_over.set()
            heartbeat.join()
            if self._read().startswith(self._holder):
                self._file.unlink(missing_ok=True)

    def _create(self) -> bool:
        with suppress(FileExistsError), self._file.open("xb") as file:
            file.write(self._holder + b"\n")
            return True
        return False

    def _is_abandoned(self, has_flock: bool) -> bool:
        """Clocks differ between machines, so this watches the lease for a change rather than reading its age."""
        seen = self._read()
        with suppress(ValueError, TypeError):
            machine, pid, create_time, _ = json.loads(seen.partition(b"\n")[0])
            if machine == _machine():
                return has_flock or not _is_alive(pid, create_time)
        until = time.monotonic() + _SECONDS_OF_SILENCE
        while (now := self._read()) == seen and time.monotonic() < until:
            time.sleep(0.1)
        return now == seen

    def _beat(self) -> None:
        while not self._is_over.wait(_SECONDS_BETWEEN_BEATS):
            if b"\n" in (text := self._read()) and not text.startswith(self._holder):
                # This run stood still for too long, and would now remove the other's checkpoints.
                with suppress(OSError):
                    print(f"error: Another run has taken {self._file.parent} over.", file=sys.stderr, flush=True)
                os._exit(1)
            with suppress(OSError), self._file.open("r+b") as file:
                file.seek(len(self._holder) + 1)
                file.write(token_hex(8).encode())

    def _read(self) -> bytes:
        with suppress(OSError):
            return self._file.read_bytes()
        return b""


def _machine() -> str:
    """Identifies this machine and its PID namespace, since containers may share a host's name."""
    return f"{os.uname().nodename} {Path('/proc/self/ns/pid').resolve().name}"


def _is_alive(pid: int, create_time: float) -> bool:
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        return (
            process.status() != psutil.STATUS_ZOMBIE and abs(process.create_time() - create_time) < _SECONDS_OF_SILENCE
        )
    return False
