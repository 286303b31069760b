"""A run that is told to stop saves first, and a run that can't go on ends and says why."""

import os
import signal
import time

import pytest
import torch.distributed as dist

import plait
from tests.soak import soak
from tests.support.marks import sweep_only
from tests.support.runs import (
    DROPOUT,
    PLAIT,
    TORCHRUN,
    as_arguments,
    assert_same_run,
    process_tree,
    ranks_of,
    small_run,
    started,
    status_of,
    steps_done,
    wait_until,
)

pytestmark = pytest.mark.slow

SLEEPER = """
import os, pathlib, time, torch

class Sleeper(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, states):
        if os.environ["LOCAL_RANK"] == "1" and pathlib.Path({flag!r}).exists():
            time.sleep(300)  # the culprit
        return self.inner(states)

def edit(plan):
    plan["transformer.h.1.mlp"].replace(Sleeper)
"""


@pytest.fixture
def settings(gpt2_folder, tmp_path):
    endless = {"train.steps": 10**6, "optimizer.schedule": "constant", "model.config": DROPOUT, "layout.data": 2}
    return small_run(gpt2_folder, tmp_path) | endless


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


def with_sleeper(settings, flag):
    flag.with_suffix(".py").write_text(SLEEPER.format(flag=str(flag)))
    return settings | {"model.plan": f"{flag.with_suffix('.py')}:edit"}


@pytest.mark.parametrize(
    ("number", "target"),
    [
        pytest.param(signal.SIGTERM, "job", marks=pytest.mark.sweep),
        pytest.param(signal.SIGUSR1, "parent", marks=pytest.mark.sweep),
        (signal.SIGUSR1, "rank"),
        (signal.SIGINT, "job"),
    ],
)
@pytest.mark.usefixtures("pooled_ranks")
def test_a_signal_saves_and_stops_and_the_run_goes_on_as_if_unbroken(settings, run, tmp_path, number, target):
    with started([*PLAIT, "train", *as_arguments(settings)]) as process:
        wait_until(lambda: steps_done(run) > 2, process)
        os.kill({"job": -process.pid, "parent": process.pid, "rank": ranks_of(process)[1].pid}[target], number)
        said = process.communicate(timeout=60)[1]
    assert (process.returncode, "Traceback" in said, said.count("To go on: plait train")) == (0, False, 1), said
    step, requeue = steps_done(run), number != signal.SIGINT
    assert status_of(run) == {"status": "stopped", "requeue": requeue, "reason": number.name, "saved_step": step}
    settings["train.steps"] = step + 3
    assert_same_run(plait.train(settings), plait.train(settings | {"output.dir": tmp_path / "unbroken"}))


@pytest.mark.sweep
def test_a_run_outlives_its_reader_and_its_temporary_files(settings, run, tmp_path, tmp_path_factory):
    temporary = tmp_path_factory.mktemp("t")  # a socket's path must be short
    evaluating = {"data.eval": settings["data.train"], "train.eval_every": 1}  # so that every step prints
    with started([*PLAIT, "train", *as_arguments(settings | evaluating)], TMPDIR=str(temporary)) as process:
        wait_until(lambda: steps_done(run), process)
        process.stderr.close()
        for folder in temporary.glob("plait-*/training"):
            folder.parent.rename(tmp_path / "cleared")
        step = steps_done(run)
        wait_until(lambda: steps_done(run) > step + 2, process)
        os.killpg(process.pid, signal.SIGTERM)
        assert process.wait(60) == 0
    assert status_of(run) == {"status": "stopped", "requeue": True, "reason": "SIGTERM", "saved_step": steps_done(run)}


@pytest.mark.usefixtures("pooled_ranks")
def test_a_signal_before_the_ranks_listen_asks_for_a_requeue(settings, run):
    with started([*PLAIT, "train", *as_arguments(settings)]) as process:
        wait_until(lambda: any("forkserver" in " ".join(each.cmdline()) for each in process_tree(process)), process)
        os.killpg(process.pid, signal.SIGTERM)
        assert process.wait(60) == 0
    assert status_of(run) == {"status": "stopped", "requeue": True, "reason": "SIGTERM", "saved_step": None}
    assert steps_done(plait.train(settings | {"train.steps": 2})) == 2


@pytest.mark.usefixtures("pooled_ranks")
def test_a_time_limit_stops_each_start_after_a_step_at_least(settings, run, tmp_path):
    settings["train.steps"] = 3
    for step in (1, 2):
        plait.train(settings | {"train.time_limit": "0.001s"})
        assert status_of(run) == {
            "status": "stopped",
            "requeue": True,
            "reason": "train.time_limit",
            "saved_step": step,
        }
        assert not (run / "model").exists()
    plait.train(settings | {"train.time_limit": "0.001s"})
    assert status_of(run)["status"] == "finished"
    assert_same_run(run, plait.train(settings | {"output.dir": tmp_path / "unbroken"}))


def test_a_second_ctrl_c_stops_at_once(settings, run, tmp_path):
    with started([*PLAIT, "train", *as_arguments(with_sleeper(settings, tmp_path / "flag"))]) as process:
        wait_until(lambda: steps_done(run), process)
        (tmp_path / "flag").touch()
        time.sleep(1)
        os.killpg(process.pid, signal.SIGINT)
        assert any("Press Ctrl-C again" in line for line in process.stderr)
        os.killpg(process.pid, signal.SIGINT)
        process.communicate(timeout=30)  # every descendant holds the pipe
    assert (process.returncode, status_of(run)["status"], status_of(run)["requeue"]) == (130, "stopped", False)


@pytest.mark.parametrize(
    "starter",
    [[*PLAIT, "train"], *sweep_only([[*TORCHRUN, "--standalone", "--nproc-per-node=2", *PLAIT[1:], "train"]])],
    ids=["alone", "torchrun"],
)
def test_a_hang_is_reported_once_with_the_late_ranks_stack(settings, run, tmp_path, starter):
    settings = with_sleeper(settings, tmp_path / "flag") | {"train.hang_timeout": "6s", "layout.zero": 3}
    with started([*starter, *as_arguments(settings)]) as process:
        wait_until(lambda: steps_done(run), process)
        (tmp_path / "flag").touch()
        said = process.communicate(timeout=60)[1]
    assert (process.returncode, said.count("error: ")) == (1, 1), said
    late, waiting = said.split("Rank 1 is late")[1].split("Rank 0, waiting in")
    assert "time.sleep(300)  # the culprit" in late
    assert "inside `step`" in waiting
    assert (status_of(run)["status"], status_of(run)["requeue"]) == ("failed", True)


def test_a_dead_rank_ends_the_job_and_is_named(settings, run):
    with started([*PLAIT, "train", *as_arguments(settings)]) as process:
        wait_until(lambda: steps_done(run), process)
        family = process_tree(process)
        ranks_of(process)[0].kill()
        said = process.communicate(timeout=30)[1]
    assert (process.returncode, "Rank 0 was killed" in said, len(family) > 3) == (1, True, True)
    assert (status_of(run)["status"], status_of(run)["requeue"]) == ("failed", True)


def test_a_rank_that_is_frozen_is_named_too():
    def freeze_rank_2():
        dist.barrier()
        if dist.get_rank() == 2:
            os.kill(os.getpid(), signal.SIGSTOP)
        dist.barrier()

    with pytest.raises(plait.PlaitError, match=r"(?s)Rank 2 is late.*gave no stack.*Ranks 0, 1, waiting in barrier"):
        plait.launch(freeze_rank_2, 3, device="cpu", hang_timeout=2)


def test_many_short_waits_at_one_line_and_a_pause_of_all_ranks_are_no_hang():
    def dawdle():
        for _ in range(8):
            time.sleep(0.4 * dist.get_rank())
            dist.barrier()
        time.sleep(3)
        return "done"

    assert plait.launch(dawdle, 2, device="cpu", hang_timeout=2) == "done"


@pytest.mark.sweep
def test_a_run_that_is_killed_at_random_moments_ends_bit_equal(tmp_path):
    assert sum(soak(tmp_path, kills=4, seed=0).values()) == 4
