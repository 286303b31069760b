"""What a job may use of its machine, and its lock on a folder."""

import errno
import fcntl
import json
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import psutil
import pytest
import torch

import plait
from plait.distributed import environment, memory
from plait.training.run import lock
from plait.training.run.folder import RunFolder
from tests.support.runs import PLAIT, as_arguments, small_run

GIB = 2**30


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A host with 60 of 64 GiB free, whose cgroups are the files that a test writes."""

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(environment, "_PROCESS", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=64 * GIB, available=60 * GIB))
    return write


def test_the_limit_of_a_group_above_counts_and_cached_files_give_way(machine, tmp_path):
    machine(
        {
            "cgroup": "0::/job/step",
            "mountinfo": f"36 27 0:32 / {tmp_path}/v2 rw,nosuid shared:9 - cgroup2 cgroup2 rw",
            "v2/job/step/memory.max": "max",
            "v2/job/memory.max": 8 * GIB,
            "v2/job/memory.current": 7 * GIB,
            "v2/job/memory.stat": f"anon {4 * GIB}\nactive_file {GIB}\ninactive_file {2 * GIB}",
        }
    )
    assert environment.host_memory() == (8 * GIB, 4 * GIB)
    assert (memory.capacity(torch.device("cpu")), memory.free_memory(torch.device("cpu"))) == (8 * GIB, 4 * GIB)


@pytest.mark.parametrize(("limit", "expected"), [(2 * GIB, (2 * GIB, GIB)), (2**63 - 4096, (64 * GIB, 60 * GIB))])
def test_a_container_of_cgroup_version_1_sees_its_own_group_as_the_root(machine, tmp_path, limit, expected):
    machine(
        {
            "cgroup": "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a",
            "mountinfo": f"40 36 0:36 /docker/a {tmp_path}/v1 ro - cgroup cgroup rw,memory",
            "v1/memory.limit_in_bytes": limit,
            "v1/memory.usage_in_bytes": GIB,
        }
    )
    assert environment.host_memory() == expected


@pytest.mark.parametrize(
    ("variables", "gib"),
    [({"MEM_PER_NODE": 16384}, 16), ({"MEM_PER_CPU": 4096, "CPUS_ON_NODE": 3}, 12), ({"MEM_PER_NODE": 0}, 64)],
)
def test_what_slurm_has_granted_counts(machine, monkeypatch, variables, gib):
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert environment.host_memory().available < environment.host_memory().total == gib * GIB


def test_a_save_makes_no_copy_that_the_container_has_no_room_for(machine, tmp_path, gpt2_folder):
    engine = plait.Engine(gpt2_folder, optimizer=torch.optim.AdamW, device="cpu")
    mount = f"36 27 0:32 / {tmp_path}/v2 rw - cgroup2 cgroup2 rw"
    machine({"cgroup": "0::/", "mountinfo": mount, "v2/memory.max": GIB, "v2/memory.current": GIB - 1000})
    assert engine.save(tmp_path / "saved", wait=False).done()


def test_far_more_ranks_than_cores_are_refused_before_torch_loads(gpt2_folder, tmp_path):
    words = as_arguments(small_run(gpt2_folder, tmp_path) | {"layout.data": 50_000})
    done = subprocess.run([sys.executable, "-Ximporttime", *PLAIT[1:], "train", *words], capture_output=True, text=True)
    assert (done.returncode, "This job has 50,000 ranks" in done.stderr, " torch\n" in done.stderr) == (2, True, False)


def test_launch_refuses_500_ranks_on_two_cores(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1})
    with pytest.raises(plait.Refusal, match=r"500 ranks, and on this machine's 2 core.* at most 32"):
        plait.launch(int, 500, device="cpu")


UNSEEN_SAVE = """
import pathlib, sys, torch, plait
from plait.engine.checkpoint import checkpointer

checkpointer.write_slices = lambda *_: pathlib.Path("/dev/full").write_text("x")
plait.Engine(sys.argv[1], optimizer=torch.optim.AdamW, device="cpu").save(sys.argv[2], wait=False)
log = open(sys.argv[2] + ".log", "w")
log.write("not yet flushed")
"""


@pytest.mark.sweep
def test_a_script_whose_background_save_fails_exits_with_1(gpt2_folder, tmp_path):
    words = [sys.executable, "-c", UNSEEN_SAVE, gpt2_folder, tmp_path / "saved"]
    done = subprocess.run(words, capture_output=True, text=True, timeout=120)
    assert (done.returncode, "No space left on device" in done.stderr) == (1, True), done.stderr
    assert (tmp_path / "saved.log").read_text() == "not yet flushed"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "_SECONDS_BETWEEN_BEATS", 0.02)
    monkeypatch.setattr(lock, "_SECONDS_OF_SILENCE", 1.0)
    return RunFolder(tmp_path / "run")


def no_flock(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")


@pytest.mark.parametrize(
    ("flock", "is_elsewhere"),
    [(no_flock, False), (no_flock, True), (lambda *_: None, True)],
    ids=["here", "far", "local"],
)
def test_a_second_run_is_refused_where_flock_keeps_nobody_out(folder, monkeypatch, flock, is_elsewhere):
    monkeypatch.setattr(fcntl, "flock", flock)
    with folder.locked():
        if is_elsewhere:
            monkeypatch.setattr(lock, "_machine", lambda: "another")
        with pytest.raises(plait.Refusal, match="A run is live"), folder.locked(patience=0):
            pass
    with folder.locked(patience=0):
        assert not folder.holds_a_run()


@pytest.mark.parametrize(("machine", "seconds"), [(lock._machine(), 0), ("another", 1)], ids=["here", "far"])
def test_the_lease_of_a_run_that_was_killed_is_taken_over(folder, monkeypatch, machine, seconds):
    monkeypatch.setattr(fcntl, "flock", no_flock)
    (ended := subprocess.Popen(["true"])).wait()
    folder.path.mkdir()
    (folder.path / lock.LEASE_FILE).write_text(json.dumps([machine, ended.pid, time.time(), "word"]) + "\n")
    began = time.monotonic()
    with folder.locked(patience=0):
        assert seconds <= time.monotonic() - began < seconds + 0.9


def test_a_run_that_has_stood_still_ends_when_it_finds_its_folder_taken(folder, monkeypatch):
    ended = threading.Event()
    monkeypatch.setattr("os._exit", lambda code: (ended.set(), sys.exit())[0])
    monkeypatch.setattr(threading, "excepthook", lambda _: None)
    with folder.locked():
        (folder.path / "other").write_text("another\n")
        (folder.path / "other").replace(folder.path / lock.LEASE_FILE)
        assert ended.wait(5)
    assert (folder.path / lock.LEASE_FILE).exists()
