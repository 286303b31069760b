"""A rank that fails ends the job within seconds, though NCCL would have it wait for the others."""

import re
import sys
import time

import pytest
import torch
import torch.distributed as dist

import plait
from plait.engine.checkpoint.folder import verify
from tests import emulator
from tests.support.gpu import on_gpus
from tests.support.runs import TORCHRUN, as_arguments, small_run, started, status_of

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

SECONDS_TO_END = 25
"""On busy cores. torchrun would kill a rank that doesn't end only after 30."""

SCRIPT = """
import atexit, os, pathlib, sys, time
import torch, torch.distributed as dist
import plait

folder, rank = pathlib.Path(__file__).parent, int(os.environ["RANK"])

def main():
    {before}
    dist.all_reduce(torch.ones(1, device="cuda"))
    if rank == 1:
        (folder / "ending").touch()
        {ending}
    {after}

atexit.register((folder / f"hook-{{rank}}").touch)
sys.exit(main())
"""
JOIN = "plait.launch(int, 2)"
WAIT = 'dist.all_reduce(total := torch.ones(1, device="cuda")); total.item()'
SAVE_SLOWLY = """
    from plait.engine.checkpoint import checkpointer
    write = checkpointer.write_slices
    checkpointer.write_slices = lambda *args: (time.sleep(2), write(*args))[1]
    plait.Engine(sys.argv[1], optimizer=torch.optim.AdamW).save(folder / "saved", wait=False)
"""

FAILING_PLAN = """
import os, pathlib
from torch.nn.modules.module import register_module_forward_pre_hook

def fail(*_):
    if os.environ["RANK"] in {ranks} and pathlib.Path(__file__).with_name("run").joinpath("metrics.jsonl").exists():
        pathlib.Path(__file__).with_name("ending").touch()
        raise KeyError("the " + "cause")

def edit(plan):
    register_module_forward_pre_hook(fail)
"""


def under_torchrun(folder, *words):
    """Its exit code, what it has printed, and the seconds from a rank's end to its own."""
    torchrun = [sys.executable, "-E", *TORCHRUN[1:]] if emulator.is_on() else TORCHRUN  # only its ranks need GPUs
    with started([*torchrun, "--standalone", "--nproc-per-node=2", *words]) as process:
        said = process.communicate(timeout=240)[1]
    assert (folder / "ending").exists(), said
    return process.returncode, said, time.time() - (folder / "ending").stat().st_mtime


def script(folder, ending, before=JOIN, after=WAIT):
    (folder / "script.py").write_text(SCRIPT.format(before=before, ending=ending, after=after))
    return folder / "script.py"


def exit_code_of_rank_1(said):
    return int(re.search(r"rank\s*: 1 \(local_rank: 1\)\s+exitcode\s*: (-?\d+)", said)[1])


@pytest.mark.parametrize(
    ("ending", "code", "shown"),
    [
        ("return 3", 3, ""),
        pytest.param("raise SystemExit('the ' + 'cause')", 1, "the cause", marks=pytest.mark.sweep),
        pytest.param("raise KeyboardInterrupt", 130, "KeyboardInterrupt", marks=pytest.mark.sweep),
    ],
)
def test_a_rank_that_exits_alone_keeps_its_code_and_ends_the_job(tmp_path, ending, code, shown):
    _, said, seconds = under_torchrun(tmp_path, script(tmp_path, ending))
    assert (exit_code_of_rank_1(said), shown in said, seconds < SECONDS_TO_END) == (code, True, True), said


def test_a_rank_that_raises_alone_ends_the_job_once_its_save_is_whole(gpt2_folder, tmp_path):
    file = script(tmp_path, "raise KeyError('the ' + 'cause')", before=SAVE_SLOWLY)
    code, said, seconds = under_torchrun(tmp_path, file, gpt2_folder)
    assert (code, "KeyError: 'the cause'" in said, seconds < SECONDS_TO_END) == (1, True, True), said
    verify(tmp_path / "saved", 0, 1)


@pytest.mark.parametrize("seconds", [pytest.param(0, marks=pytest.mark.sweep), 5])
def test_ranks_that_succeed_exit_cleanly_together_or_one_by_one(tmp_path, seconds):
    code, said, _ = under_torchrun(tmp_path, script(tmp_path, "return 0", after=f"time.sleep({seconds})"))
    assert (code, "error" in said.lower(), "destroy_process_group" in said) == (0, False, False), said
    assert sorted(file.name for file in tmp_path.glob("hook-*")) == ["hook-0", "hook-1"]


@pytest.mark.parametrize(
    "ranks", [["1"], *(pytest.param(each, marks=pytest.mark.sweep) for each in (["0"], ["0", "1"]))], ids="".join
)
def test_the_command_shows_a_ranks_error_and_ends(gpt2_folder, tmp_path, ranks):
    """It comes before the first step's first collective."""
    (tmp_path / "plan.py").write_text(FAILING_PLAN.format(ranks=ranks))
    settings = small_run(gpt2_folder, tmp_path) | {"train.device": "cuda", "model.plan": f"{tmp_path}/plan.py:edit"}
    code, said, seconds = under_torchrun(tmp_path, "-m", "plait", "train", *as_arguments(settings))
    assert (code, said.count("KeyError: 'the cause'"), seconds < SECONDS_TO_END) == (1, 1, True), said
    assert status_of(tmp_path / "run")["status"] == "failed"


def test_a_launched_rank_that_returns_early_ends_the_job():
    def return_on_rank_1():
        dist.all_reduce(torch.ones(1, device="cuda"))
        return None if dist.get_rank() == 1 else plait.launch(int, 2)

    with pytest.raises(plait.PlaitError, match="a rank that has ended"):
        on_gpus(return_on_rank_1)
