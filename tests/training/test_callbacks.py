"""Callbacks of `plait.train`."""

import os
import sys
import threading

import psutil
import pytest
import torch.distributed as dist
from transformers import AutoModelForCausalLM, TrainerCallback

import plait
from plait.errors import RankLost
from tests.support.marks import sweep_except
from tests.support.runs import assert_same_run, metrics_of, small_run, status_of

pytestmark = pytest.mark.slow


@pytest.fixture
def settings(gpt2_folder, tmp_path):
    return small_run(gpt2_folder, tmp_path) | {"train.steps": 4}


class Diary(plait.Callback):
    def __init__(self, **actions):
        self.entries, self.actions = [], actions
        self.lock = threading.Lock()  # which can't be pickled

    def note(self, hook, run, *details):
        self.entries.append((hook, run.step, *details))
        self.actions.get(f"{hook}_{run.step}", lambda run: None)(run)

    def on_start(self, run):
        self.note("start", run, run.total_steps)

    def on_step(self, run, metrics):
        self.note("step", run)
        metrics.clear()

    def on_evaluate(self, run, metrics):
        self.note("evaluate", run, list(metrics))

    def on_save(self, run, checkpoint):
        assert (checkpoint / "checkpoint.json").is_file()
        self.note("save", run, checkpoint.name)

    def on_end(self, run, status):
        self.note("end", run, status, (run.folder / "model").exists())


class Mistake(Exception):
    pass


def fail(run):
    raise Mistake("on purpose")


@pytest.mark.parametrize("ranks", [1, 2])
def test_callbacks_see_the_whole_run_in_the_callers_process(settings, ranks):
    diary, lines = Diary(), []
    settings |= {"layout.data": ranks, "data.eval": settings["data.train"], "train.eval_every": 3}
    run = plait.train(settings | {"output.save_every": 1, "output.keep": 1}, callbacks=[diary, lines.append])
    assert lines == metrics_of(run)
    assert [entry[2] for entry in diary.entries if entry[0] == "save"] == [f"step-{step}" for step in range(1, 5)]
    assert [entry for entry in diary.entries if entry[0] != "save"] == [
        ("start", 0, 4),
        *[("step", 1), ("step", 2), ("step", 3), ("evaluate", 3, ["eval_loss", "eval_accuracy"])],
        *[("step", 4), ("evaluate", 4, ["eval_loss", "eval_accuracy"]), ("end", 4, "finished", True)],
    ]


def test_a_stop_saves_and_exports_on_all_ranks_and_the_run_can_go_on(settings, tmp_path):
    settings |= {"layout.pipeline": 2}
    run = plait.train(settings, callbacks=[diary := Diary(step_2=plait.RunState.stop)])
    assert diary.entries[-3:] == [("step", 2), ("save", 2, "step-2"), ("end", 2, "stopped", True)]
    assert status_of(run) == {"status": "stopped", "requeue": False, "reason": "a callback", "saved_step": 2}
    assert AutoModelForCausalLM.from_pretrained(run / "model").config.model_type == "gpt2"
    plait.train(settings, callbacks=[diary := Diary()])
    assert diary.entries[:2] == [("start", 2, 4), ("step", 3)]
    assert_same_run(run, plait.train(settings | {"output.dir": tmp_path / "unbroken"}))


def test_a_stop_before_the_first_step_leaves_a_run_that_can_begin(settings):
    run = plait.train(settings, callbacks=[diary := Diary(start_0=plait.RunState.stop)])
    assert diary.entries == [("start", 0, 4), ("end", 0, "stopped", False)]
    assert len(metrics_of(plait.train(run))) == 4


@pytest.mark.parametrize(
    ("moment", "ranks", "status", "saved"),
    [
        ("step_2", 2, "failed", 2),
        ("start_0", 1, "failed", None),
        ("save_4", 1, "failed", 4),
        ("end_4", 1, "finished", 4),
    ],
)
def test_a_callbacks_own_error_is_raised_once_the_run_is_saved(settings, tmp_path, moment, ranks, status, saved):
    diary, (hook, step) = Diary(**{moment: fail}), moment.split("_")
    with pytest.raises(Mistake, match=f"Diary.on_{hook} failed at step {step}"):
        plait.train(settings | {"layout.data": ranks}, callbacks=[diary])
    assert diary.entries[-1] == ("end", int(step), status, saved == 4)
    found = status_of(tmp_path / "run")
    assert (found["status"], found["saved_step"], found["requeue"]) == (status, saved, False)


@pytest.mark.parametrize("ranks", sweep_except([1, 2], 1))
def test_a_callback_that_exits_loses_no_step(settings, tmp_path, ranks):
    with pytest.raises(SystemExit) as ending:
        plait.train(settings | {"layout.data": ranks}, callbacks=[Diary(step_2=lambda run: sys.exit(3))])
    found = status_of(tmp_path / "run")
    assert (ending.value.code, found["status"], found["saved_step"]) == (3, "failed", 2)
    assert found["reason"] == "The callback Diary.on_step failed at step 2: SystemExit: 3"


@pytest.mark.parametrize("action", sweep_except([fail, plait.RunState.stop], fail))
def test_where_every_rank_calls_train_only_the_first_calls_back(settings, action):
    def script():
        diary, ending = Diary(step_2=action), None
        try:
            plait.train(settings, callbacks=[diary])
        except Exception as error:
            ending = f"{type(error).__name__}: {error}"
        dist.all_gather_object(everyones := [None, None], (ending, len(diary.entries)))
        return everyones

    complaint = "PlaitError: The callback Diary.on_step failed at step 2: Mistake: on purpose"
    expected = [("Mistake: on purpose", 4), (complaint, 0)] if action is fail else [(None, 5), (None, 0)]
    assert plait.launch(script, 2, device="cpu") == expected


def test_ranks_that_die_during_a_callback_end_the_run(settings):
    def kill_the_ranks(run):
        for process in psutil.Process().children(recursive=True):
            if process.ppid() != os.getpid() and "forkserver" in " ".join(process.cmdline()):
                process.kill()

    with pytest.raises(RankLost, match="was killed"):
        plait.train(settings | {"layout.data": 2}, callbacks=[diary := Diary(step_2=kill_the_ranks)])
    assert diary.entries[-1] == ("end", 2, "failed", False)


class Misspelt(plait.Callback):
    def on_step_end(self, run, metrics): ...


class TooFew(plait.Callback):
    def on_end(self): ...


async def later(metrics): ...


@pytest.mark.parametrize(
    ("callbacks", "message"),
    [
        (print, "takes a list"),
        ([Diary], r"Pass an instance: Diary\(\)"),
        ([TrainerCallback()], "Derive it from plait.Callback"),
        ([Misspelt()], "on_step_end would never be called. The hooks are on_start, on_baseline,"),
        ([TooFew()], r"TooFew.on_end is called with \(run, status\)"),
        ([lambda step, metrics: None], r"called with \(metrics\)"),
        ([later], "later is async"),
    ],
)
def test_what_is_no_callback_is_refused_before_the_run(settings, tmp_path, callbacks, message):
    with pytest.raises(plait.Refusal, match=message):
        plait.train(settings, callbacks=callbacks)
    assert not (tmp_path / "run").exists()
