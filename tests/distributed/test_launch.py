"""Starting ranks, and leaving none behind."""

import os
import resource
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
import torch.distributed as dist

import plait
from plait.distributed import background
from tests.support.marks import sweep_only
from tests.support.runs import TORCHRUN, started

pytestmark = pytest.mark.slow

WAITING_SCRIPT = """
import os, pathlib, sys, time
import plait

def wait(folder):
    pathlib.Path(folder, f"{os.getpid()}.pid").touch()
    time.sleep(120)

if __name__ == "__main__":
    plait.launch(wait, 2, sys.argv[1], device="cpu")
"""

JOINING_SCRIPT = """
import os, pathlib, sys
import plait

first = plait.launch(lambda: os.environ["RANK"], 2, device="cpu")
pathlib.Path(sys.argv[1], os.environ["RANK"] + ".txt").write_text(first)
"""

# Ranks 0 and 2 wait as on NCCL: rank 1's exit breaks no connection that they read, and SIGTERM doesn't end them.
DEAF_SCRIPT = """
import signal, torch, torch.distributed as dist
import plait

def fail_on_rank_1():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    dist.barrier()
    if dist.get_rank() == 1:
        raise KeyError("the cause")
    dist.recv(torch.zeros(1), 2 - dist.get_rank())

plait.launch(fail_on_rank_1, 3, device="cpu")
"""

STUCK_SAVE_SCRIPT = """
import sys, time, torch.distributed as dist
import plait
from plait.distributed import background

def leave_on_rank_1():
    background.start(dist.barrier if dist.get_rank() else lambda group: None)
    if dist.get_rank() == 1:
        {ending}
    time.sleep(600)

plait.launch(leave_on_rank_1, 2, device="cpu", hang_timeout=2)
"""


def launch(function, ranks, *args):
    return plait.launch(function, ranks, *args, device="cpu")


def sum_of_ranks(start):
    total = torch.tensor(start + dist.get_rank())
    dist.all_reduce(total)
    return dist.get_rank(), total


def test_launch_returns_rank_0s_result():
    assert launch(sum_of_ranks, 3, 10) == (0, 33)


def test_ranks_get_the_callers_present_environment_and_folder(monkeypatch, tmp_path):
    launch(os.getcwd, 1)
    monkeypatch.setenv("PLAIT_TEST", "set later")
    monkeypatch.chdir(tmp_path)
    assert launch(lambda: (os.environ["PLAIT_TEST"], os.getcwd()), 2) == ("set later", str(tmp_path))  # noqa: PTH109


@pytest.mark.skipif(sys.platform != "linux", reason="the settings are glibc's")
def test_ranks_reuse_the_pages_of_freed_tensors():
    def faults_of_a_second_tensor():
        torch.ones(2**25)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        torch.ones(2**25)
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    assert launch(faults_of_a_second_tensor, 2) < 2**15 / 100  # it has 2**15 pages


def test_one_ranks_error_is_raised_once_and_ends_the_others(tmp_path, capfd):
    def fail_on_rank_1():
        (tmp_path / str(os.getpid())).touch()
        dist.barrier()
        if dist.get_rank() == 1:
            raise KeyError("the cause")
        dist.barrier()

    with pytest.raises(KeyError, match="the cause") as caught:
        launch(fail_on_rank_1, 3)
    assert "Raised on rank 1" in caught.value.__notes__[0]
    assert "fail_on_rank_1" in caught.value.__notes__[0]
    assert "Error" not in capfd.readouterr().err
    assert [psutil.pid_exists(int(file.name)) for file in tmp_path.iterdir()] == [False] * 3


def test_a_save_under_way_is_finished_though_a_rank_fails(tmp_path):
    def save(group):
        time.sleep(0.5)
        dist.barrier(group)
        (tmp_path / str(dist.get_rank())).touch()
        dist.barrier(group)

    def fail_on_rank_1():
        background.start(save)
        if dist.get_rank() == 1:
            sys.exit(3)
        dist.barrier()

    with pytest.raises(plait.PlaitError, match=r"Rank 1 was ended by SystemExit\(3\)"):
        launch(fail_on_rank_1, 2)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["0", "1"]


def test_an_error_that_cannot_be_pickled_keeps_its_words():
    class Awkward(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} and {second}")

    def fail():
        raise Awkward("this", "that")

    with pytest.raises(RuntimeError, match="Awkward: this and that"):
        launch(fail, 2)


def test_a_killed_rank_is_named_rather_than_the_broken_connections():
    def die_on_rank_1():
        if dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        dist.barrier()

    with pytest.raises(plait.PlaitError, match="Rank 1 was killed"):
        launch(die_on_rank_1, 3)


def test_too_few_gpus_is_a_refusal():
    with pytest.raises(plait.Refusal, match=r"train\.device=cpu"):
        plait.launch(print, torch.cuda.device_count() + 1, device="cuda")


@pytest.mark.parametrize("ending", ["ctrl-c", "killed parent"])
def test_no_orphans(ending, tmp_path):
    (tmp_path / "script.py").write_text(WAITING_SCRIPT)
    parent = subprocess.Popen(
        [sys.executable, tmp_path / "script.py", tmp_path],
        start_new_session=True,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it ignored
    )
    while len(list(tmp_path.glob("*.pid"))) < 2:
        assert parent.poll() is None, parent.stderr.read()
        time.sleep(0.1)
    family = psutil.Process(parent.pid).children(recursive=True)
    assert {int(file.stem) for file in tmp_path.glob("*.pid")} < {process.pid for process in family}
    if ending == "ctrl-c":
        os.killpg(parent.pid, signal.SIGINT)
    else:
        parent.kill()
    # Every descendant holds the pipe, so it closes only when the last of them has ended.
    assert parent.communicate(timeout=30)[1].count("Traceback") == (ending == "ctrl-c")


def test_under_torchrun_launch_joins_the_job(tmp_path):
    (tmp_path / "script.py").write_text(JOINING_SCRIPT)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    subprocess.run([*torchrun, tmp_path / "script.py", tmp_path], check=True, timeout=120)
    assert [file.read_text() for file in tmp_path.glob("*.txt")] == ["0", "0"]


def output_under_torchrun(script, ranks, folder):
    (folder / "script.py").write_text(script)
    with started([*TORCHRUN, "--standalone", f"--nproc-per-node={ranks}", folder / "script.py"]) as process:
        said = process.communicate(timeout=120)[1]
    assert process.returncode == 1
    return said


def test_under_torchrun_ranks_that_cannot_notice_a_failure_end_by_themselves(tmp_path):
    said = output_under_torchrun(DEAF_SCRIPT, 3, tmp_path)
    assert (said.count("error: Rank 1 has failed: 'the cause'"), "SIGKILL" in said) == (1, False), said


@pytest.mark.parametrize("ending", sweep_only(["sys.exit(1)", "raise KeyError"]))
def test_a_rank_that_waits_to_exit_for_a_save_that_hangs_is_still_watched(tmp_path, ending):
    assert "Rank 0 is late" in output_under_torchrun(STUCK_SAVE_SCRIPT.format(ending=ending), 2, tmp_path)
