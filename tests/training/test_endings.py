"""However a run ends, its last finished step is saved if the state is good and the ranks can talk."""

import json
import os
import pty
import signal
import subprocess
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import plait
from plait.distributed import shutdown
from plait.distributed.recovery import gather_after_failure
from plait.distributed.sync import all_gather_call, picklable_error
from plait.engine.checkpoint import checkpointer
from plait.errors import RankLost
from plait.training.run.folder import RunFolder
from tests.support.marks import sweep_except
from tests.support.objectives import REWARD, run_of, weights_of
from tests.support.parity import assert_bit_equal
from tests.support.planted import plant, planted
from tests.support.runs import (
    DROPOUT,
    PAIRS,
    PLAIT,
    TORCHRUN,
    as_arguments,
    assert_same_run,
    command,
    metrics_of,
    small_run,
    started,
    status_of,
    steps_done,
    wait_until,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("logging_as_it_was")]

OUT_OF_MEMORY = "raise torch.OutOfMemoryError('out of memory')"
SWEEP = pytest.mark.sweep


def settings_in(folder, model):
    plant(folder)
    own = {"model.config": DROPOUT, "train.steps": 4, "train.eval_every": 2, "output.export_every": 2}
    return small_run(model, folder) | planted(folder) | own | {"data.eval": str(folder / "rows.jsonl")}


@pytest.fixture
def settings(gpt2_folder, tmp_path):
    return settings_in(tmp_path, gpt2_folder)


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture(scope="module")
def unbroken(gpt2_folder, tmp_path_factory):
    runs = {}

    def on(layout):
        if (key := json.dumps(layout)) not in runs:
            runs[key] = plait.train(settings_in(tmp_path_factory.mktemp("unbroken"), gpt2_folder) | layout)
        return runs[key]

    return on


def ending_of(run):
    return tuple(status_of(run)[key] for key in ("status", "requeue", "saved_step"))


def assert_goes_on_as_if_unbroken(settings, run, other):
    plant(run.parent)
    assert_same_run(plait.train(settings), other)
    for export in ("exports/step-2", "exports/step-4"):
        assert_bit_equal(*(load_file(each / export / "model.safetensors") for each in (run, other)))


def kill(name):
    return f"os.kill(os.getpid(), signal.{name})"


@pytest.mark.parametrize(
    ("place", "step", "saved", "code", "error"),
    [
        ("prepare", 4, 3, "sys.exit(3)", SystemExit),
        pytest.param("forward", 4, 3, OUT_OF_MEMORY, torch.OutOfMemoryError, marks=SWEEP),
        pytest.param("loss", 2, 1, "{}['key']", KeyError, marks=SWEEP),
        ("backward", 3, 2, OUT_OF_MEMORY, torch.OutOfMemoryError),
        ("evaluation", 2, 2, "{}['key']", KeyError),
        ("evaluation's forward", 4, 4, OUT_OF_MEMORY, torch.OutOfMemoryError),
        ("update", 3, None, OUT_OF_MEMORY, torch.OutOfMemoryError),
    ],
)
def test_a_failure_in_any_phase_keeps_the_last_whole_step(settings, run, unbroken, place, step, saved, code, error):
    plant(run.parent, place, step, code)
    with pytest.raises(error):
        plait.train(settings)
    assert ending_of(run) == ("failed", False, saved)
    assert status_of(run)["failed_in"] == [settings["train.objective"].rpartition(":")[0]]
    assert steps_done(run) == (saved or 2)
    if saved == 4:
        assert_bit_equal(weights_of(run), weights_of(unbroken({})))
    assert_goes_on_as_if_unbroken(settings, run, unbroken({}))


SHARDED = {"layout.data": 2, "layout.zero": 3}


@pytest.mark.parametrize("layout", [{}, SHARDED], ids=["alone", "sharded"])
def test_a_failure_after_a_steps_update_keeps_that_too(settings, run, unbroken, layout):
    plant(run.parent, "after the update", 3, OUT_OF_MEMORY, ranks=[bool(layout)])
    with pytest.raises(torch.OutOfMemoryError):
        plait.train(settings | layout)
    assert (ending_of(run), metrics_of(run)[2]["skipped"]) == (("failed", False, 3), "failed")
    plant(run.parent)
    assert_bit_equal(weights_of(plait.train(settings | layout)), weights_of(unbroken(layout)))


LAYOUTS = [
    SHARDED,
    {"layout.data": 2, "layout.zero": 0},
    {"layout.data": 2, "layout.zero": 2, "layout.micro_batch_tokens": 16},
    {"layout.tensor": 2},
    {"layout.pipeline": 2},
    {"layout.data": 3, "layout.zero": 3, "layout.recompute": 1},
    {"layout.data": 2, "layout.pipeline": 2},
    {"layout.data": 2, "layout.tensor": 2},
]
PLACES = [("prepare", 4, 3), ("forward", 4, 3), ("backward", 3, 2), ("evaluation's forward", 4, 4)]


@pytest.mark.parametrize(
    "case",
    sweep_except(
        [(layout, *place) for layout in LAYOUTS for place in PLACES],
        (SHARDED, "backward", 3, 2),
    ),
    ids=lambda case: "-".join([*(f"{key[7:]}{value}" for key, value in case[0].items()), case[1]]),
)
def test_a_failure_on_the_last_rank_alone_keeps_the_step_too(settings, run, unbroken, case):
    layout, place, step, saved = case
    last = layout.get("layout.data", 1) * layout.get("layout.tensor", 1) * layout.get("layout.pipeline", 1) - 1
    plant(run.parent, place, step, OUT_OF_MEMORY, ranks=[last])
    with pytest.raises(torch.OutOfMemoryError, match=f"Raised on rank {last}"):
        plait.train(settings | layout)
    assert ending_of(run) == ("failed", False, saved)
    assert_goes_on_as_if_unbroken(settings | layout, run, unbroken(layout))


def test_a_rank_that_hears_of_an_aborted_collective_first_still_raises_the_cause():
    def fail():
        rank, aborted = torch.distributed.get_rank(), RuntimeError("pair closure")
        shutdown.abortable_groups.are_aborted = rank == 0
        cause, _ = gather_after_failure([aborted, picklable_error(aborted, 0), torch.OutOfMemoryError()][rank], None)
        return all_gather_call("test", lambda: type(cause))

    assert plait.launch(fail, 3) == 3 * [torch.OutOfMemoryError]


@SWEEP
def test_the_same_ranks_can_train_again_after_a_failure_on_one(settings, run, unbroken):
    def script():
        with pytest.raises(torch.OutOfMemoryError):
            plait.train(settings | SHARDED)
        torch.distributed.barrier()
        plant(run.parent)
        torch.distributed.barrier()
        return plait.train(settings | SHARDED)

    plant(run.parent, "forward", 3, OUT_OF_MEMORY, ranks=[1])
    assert_same_run(plait.launch(script, 2, device="cpu"), unbroken(SHARDED))


@SWEEP
@pytest.mark.parametrize(("place", "saved"), [("forward", 2), ("update", None)])
def test_under_torchrun_an_error_on_rank_1_asks_for_no_requeue(settings, run, place, saved):
    plant(run.parent, place, 3, "raise KeyError('the ' + 'cause')", ranks=[1])
    words = [*TORCHRUN, "--standalone", "--nproc-per-node=2", *PLAIT[1:], "train", *as_arguments(settings | SHARDED)]
    with started(words) as process:
        said = process.communicate(timeout=120)[1]
    assert (process.returncode, said.count("error: "), ending_of(run)) == (1, 0, ("failed", False, saved)), said
    assert "the cause" in status_of(run)["reason"]


def test_metrics_that_cannot_be_written_lose_neither_the_step_nor_its_line(settings, run, unbroken):
    file = "(self.folder / 'run/metrics.jsonl')"
    plant(run.parent, "prepare", 3, f"{file}.rename(self.folder / 'kept'); {file}.mkdir()")
    with pytest.raises(plait.PlaitError, match="The metrics couldn't be written"):
        plait.train(settings)
    assert ending_of(run) == ("failed", False, 3)
    (run / "metrics.jsonl").rmdir()
    (run.parent / "kept").rename(run / "metrics.jsonl")
    assert_goes_on_as_if_unbroken(settings, run, unbroken({}))


def test_after_a_save_that_has_failed_the_last_step_is_tried(settings, run, monkeypatch):
    def write_unless_first(folder, *args):
        return Path("/dev/full").write_text("x") if "step-1" in folder.name else write(folder, *args)

    write = checkpointer.write_slices
    monkeypatch.setattr(checkpointer, "write_slices", write_unless_first)
    with pytest.raises(plait.PlaitError, match="step-1: No space left on device"):
        plait.train(settings | {"output.save_every": 1})
    assert (ending_of(run), steps_done(run)) == (("failed", False, 2), 2)


def test_an_export_that_has_failed_is_made_on_resuming(settings, run, unbroken):
    plant(run.parent, "prepare", 2, "(self.folder / 'run/exports').touch()")
    with pytest.raises(plait.PlaitError, match="exports"):
        plait.train(settings)
    assert ending_of(run) == ("failed", False, 2)
    (run / "exports").unlink()
    assert_goes_on_as_if_unbroken(settings, run, unbroken({}))


@pytest.mark.parametrize(
    ("name", "place", "step"),
    [
        ("SIGHUP", "prepare", 2),
        ("SIGTERM", "loss", 4),
        ("SIGUSR1", "evaluation", 2),
        pytest.param("SIGINT", "backward", 2, marks=SWEEP),
    ],
)
def test_a_signal_saves_before_what_is_due_and_the_resumed_run_does_that(settings, run, unbroken, name, place, step):
    plant(run.parent, place, step, kill(name))
    assert command("train", *as_arguments(settings)).exit_code == 0
    assert status_of(run) == {"status": "stopped", "requeue": name != "SIGINT", "reason": name, "saved_step": step}
    assert (steps_done(run), "eval_loss" in metrics_of(run)[-1]) == (step, place == "evaluation")
    assert not (run / f"exports/step-{step}").exists()
    assert_goes_on_as_if_unbroken(settings, run, unbroken({}))


def test_a_signal_ends_a_long_evaluation_between_its_batches(settings, run, tmp_path):
    (tmp_path / "long.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in PAIRS * 20))
    plant(tmp_path, "evaluation", 2, f"assert self.state['evaluations'] == 1; {kill('SIGTERM')}")
    plait.train(settings | {"data.eval": tmp_path / "long.jsonl"})
    assert (ending_of(run), "eval_loss" in metrics_of(run)[-1]) == (("stopped", True, 2), False)


def test_the_last_step_is_saved_before_its_evaluation(settings, run):
    plant(run.parent, "evaluation", 4, "assert (self.folder / 'run/checkpoints/step-4/checkpoint.json').exists()")
    assert ending_of(plait.train(settings)) == ("finished", False, 4)


def test_sighup_stays_ignored_under_nohup(settings, run):
    plant(run.parent, "prepare", 1, kill("SIGHUP"))
    earlier = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert ending_of(plait.train(settings | {"train.steps": 2})) == ("finished", False, 2)
    finally:
        signal.signal(signal.SIGHUP, earlier)


@pytest.mark.parametrize("ranks", sweep_except([1, 2], 1))
def test_a_log_on_a_full_disk_does_not_end_training(settings, run, ranks):
    with Path("/dev/full").open("w") as full:
        words = [*PLAIT, "train", *as_arguments(settings | {"layout.data": ranks})]
        assert subprocess.run(words, stdout=full, stderr=full, timeout=120).returncode == 0
    assert ending_of(run) == ("finished", False, 4)


@SWEEP
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_terminal_that_closes_saves_and_stops(settings, run, ranks):
    ours, theirs = pty.openpty()
    endless = {"train.steps": 10**6, "layout.data": ranks, "output.export_every": "never"}
    words = ["setsid", "--ctty", "--wait", *PLAIT, "train", *as_arguments(settings | endless)]
    process = subprocess.Popen(words, stdin=theirs, stdout=theirs, stderr=theirs)
    try:
        while steps_done(run) < 3:
            assert process.poll() is None
            os.read(ours, 2**16)
        os.close(ours)
        assert process.wait(60) == 0
    finally:
        process.kill()
        os.close(theirs)
    assert status_of(run) == {"status": "stopped", "requeue": True, "reason": "SIGHUP", "saved_step": steps_done(run)}


SLOW_TRANSFORM = """
import os, pathlib, signal, time

def slowly(row):
    if not (sent := pathlib.Path(__file__).with_name("sent")).exists():
        sent.touch()
        os.kill({target}, signal.SIGTERM)
    for _ in range(3000):
        time.sleep(0.01)
    return row
"""


@pytest.mark.parametrize(("ranks", "target"), [(1, "rank"), (2, "parent"), pytest.param(2, "rank", marks=SWEEP)])
def test_a_signal_while_tokenizing_stops_within_seconds(settings, run, tmp_path, ranks, target):
    (tmp_path / "slow.py").write_text(
        SLOW_TRANSFORM.format(target=os.getpid() if target == "parent" else "os.getpid()")
    )
    done = command(
        "train", *as_arguments(settings | {"data.transform": f"{tmp_path}/slow.py:slowly", "layout.data": ranks})
    )
    assert (done.exit_code, time.time() - (tmp_path / "sent").stat().st_mtime < 5) == (0, True), done.stderr
    assert status_of(run) == {"status": "stopped", "requeue": True, "reason": "SIGTERM", "saved_step": None}


@SWEEP
def test_under_torchrun_a_signal_to_one_rank_while_tokenizing_stops_all(settings, run, tmp_path):
    (tmp_path / "slow.py").write_text(SLOW_TRANSFORM.format(target="os.getpid()"))
    words = as_arguments(settings | {"data.transform": f"{tmp_path}/slow.py:slowly"})
    with started([*TORCHRUN, "--standalone", "--nproc-per-node=2", *PLAIT[1:], "train", *words]) as process:
        said = process.communicate(timeout=120)[1]
    assert (process.returncode, time.time() - (tmp_path / "sent").stat().st_mtime < 15) == (0, True), said
    assert ending_of(run) == ("stopped", True, None)


@pytest.mark.parametrize("ranks", sweep_except([1, 2], 1))
def test_nan_at_step_21_keeps_step_20_and_names_the_rows_and_a_way_on(gpt2_folder, tmp_path, run, ranks):
    settings = small_run(gpt2_folder, tmp_path) | planted(tmp_path) | {"layout.data": ranks}
    settings |= {"train.steps": 22, "data.shuffle": False}
    plant(tmp_path, "loss", 21, "self.factor = float('nan')", ranks=[0])
    done = command("train", *as_arguments(settings))
    assert (done.exit_code, ending_of(run)) == (1, ("failed", False, 20))
    assert "rows.jsonl, line 9, 10.\n" in done.stderr
    assert f"plait train {run} 'train.skip_steps=[21]'" in done.stderr
    plant(tmp_path)
    assert command("train", run, "train.skip_steps=[21]").exit_code == 0
    assert [line.get("skipped") for line in metrics_of(run)[19:]] == [None, "train.skip_steps", None]
    assert_same_run(run, plait.train(settings | {"train.skip_steps": [21], "output.dir": tmp_path / "unbroken"}))


def test_weights_that_may_be_ruined_do_not_replace_the_only_good_checkpoint(settings, run):
    plant(run.parent, "loss", 4, "self.factor = float('nan')")
    with pytest.raises(plait.PlaitError, match="not finite"):
        plait.train(settings | {"output.keep": 1, "output.save_every": 2})
    assert RunFolder(run).saved_steps() == [3, 2]


def test_a_run_whose_steps_were_all_skipped_has_failed(gpt2_folder, tmp_path, run):
    rows = [{"input_ids": [5, 6], "labels": [-100, -100]}, {"input_ids": [5, 6, 7], "labels": [5, 6, 7]}]
    settings = small_run(gpt2_folder, tmp_path) | {"train.batch_size": 1, "train.steps": 1, "data.shuffle": False}
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    done = command("train", *as_arguments(settings))
    assert (done.exit_code, "Every step was skipped" in done.stderr) == (1, True)
    assert (status_of(run)["status"], status_of(run)["requeue"], (run / "model").exists()) == ("failed", False, False)


def test_in_fp16_an_overflow_that_no_loss_scale_mends_ends_the_run(gpt2_folder, tmp_path, run):
    settings = small_run(gpt2_folder, tmp_path) | planted(tmp_path) | {"train.precision": "fp16", "train.steps": 30}
    ruin = "loss = self.loss; self.loss = lambda *args, loss=loss: plait.Loss(loss(*args).sum * 1e30, 1)"
    plant(tmp_path, "prepare", 3, ruin)
    with pytest.raises(plait.PlaitError, match="At step 17 the gradient norm is"):
        plait.train(settings)
    assert ending_of(run) == ("failed", False, 16)


HANGING = """
    import concurrent.futures, contextlib, ctypes, pathlib, re, signal, time
    flag = pathlib.Path(__file__).with_name("hang")
    if flag.exists() and flag.with_name("run").joinpath("metrics.jsonl").read_text():
        flag.touch()
        {hang}
"""
HANGS = {
    "sleeps": "time.sleep(300)",
    "swallows": "with contextlib.suppress(BaseException): time.sleep(300)",
    "keeps the interpreter": "re.match('(a+)+$', 'a' * 60 + 'b')",
    "leaves a thread": "concurrent.futures.ThreadPoolExecutor().submit(time.sleep, 300).result()",
    "is deaf": "signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals()); ctypes.CDLL(None).sleep(300)",
}


def with_hanging_reward(model, folder, hang):
    """It hangs in the second step, until its flag is removed."""
    settings = run_of("grpo", model, folder) | {"train.hang_timeout": "2s"}
    (folder / "reward.py").write_text(REWARD.replace("    rewards = ", f"{HANGING.format(hang=hang)}    rewards = "))
    (folder / "hang").touch()
    return settings


@pytest.mark.parametrize(
    ("hang", "ranks"),
    [
        ("sleeps", 1),
        ("sleeps", 2),
        *(pytest.param(hang, 1, marks=SWEEP) for hang in ("swallows", "keeps the interpreter")),
    ],
)
def test_a_reward_that_hangs_is_interrupted_and_the_run_saved(gpt2_folder, tmp_path, run, hang, ranks):
    settings = with_hanging_reward(gpt2_folder, tmp_path, HANGS[hang]) | {"layout.data": ranks}
    with pytest.raises(RankLost, match=r"(?s)reward\.py:near hangs.* 1\.8 seconds.*reward\.py\", line"):
        plait.train(settings)
    assert time.time() - (tmp_path / "hang").stat().st_mtime < 10
    assert (ending_of(run), status_of(run)["failed_in"]) == (("failed", True, 1), [f"{tmp_path}/reward.py"])
    if ranks == 1:
        (tmp_path / "hang").unlink()
        assert_same_run(plait.train(settings), plait.train(settings | {"output.dir": tmp_path / "unbroken"}))


@SWEEP
@pytest.mark.parametrize(("hang", "ranks"), [("is deaf", 1), ("is deaf", 2), ("leaves a thread", 1)])
def test_a_reward_that_cannot_be_ended_ends_the_process_once_it_has_saved(gpt2_folder, tmp_path, run, hang, ranks):
    settings = with_hanging_reward(gpt2_folder, tmp_path, HANGS[hang]) | {"layout.data": ranks}
    with started([*PLAIT, "train", *as_arguments(settings)]) as process:
        wait_until(lambda: steps_done(run), process)
        said = process.communicate(timeout=40)[1]
    assert (process.returncode, said.count("near hangs"), ending_of(run)) == (1, 1, ("failed", True, 1)), said
