"""Whole runs under `data.streaming`. tests/data/test_streaming.py covers the formats and the positions."""

import json
import os
import shutil
import signal

import pytest

import plait
from plait.data.streaming import source
from plait.errors import PlaitError, Refusal
from plait.tools.dry_run import DryRun
from plait.training import setup
from plait.training.objectives.registry import ObjectiveFactory
from plait.training.recipes import read_recipe
from tests.support.marks import sweep_except
from tests.support.parity import on_ranks
from tests.support.runs import (
    PAIRS,
    as_arguments,
    as_if_killed,
    assert_same_run,
    command,
    metrics_of,
    small_run,
    status_of,
)

pytestmark = pytest.mark.usefixtures("logging_as_it_was")

REWARD = """
def score(completion_ids, answer, **_):
    return [ids[0] * (own % 2) for ids, own in zip(completion_ids, answer)]
"""
NAN_AT_STEP_2 = """
import plait

class Own(plait.Objective):
    def __init__(self, setup):
        self.engine = setup.policy()

    def loss(self, out, rows):
        return plait.Loss(-out.logprobs.sum() * (float("nan") if 5 in rows["id"] else 1), out.mask.sum())
"""


@pytest.fixture
def settings(gpt2_folder, tmp_path):
    own = {"data.streaming": True, "train.steps": 7, "output.save_every": 2, "output.keep": 9, "output.loggers": []}
    return small_run(gpt2_folder, tmp_path) | own


def write_rows(settings, rows):
    with open(settings["data.train"], "w") as file:  # noqa: PTH123
        file.writelines(json.dumps(row) + "\n" for row in rows)


def values_of(run, key="loss"):
    return [line[key] for line in metrics_of(run) if key in line]


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"train.steps": None}, "Set train.steps"),
        ({"data.eval": 0.1}, "a file of their own"),
        ({"train.eval_every": "epoch"}, "train.eval_every is in epochs"),
        ({"data.train": {"path": "some/name", "split": "train[:5%]"}}, "Leave the slice out"),
        ({"data.streaming": False, "data.skip_bad_rows": True}, "is for data.streaming=true"),
    ],
)
def test_what_needs_all_rows_is_refused(settings, tmp_path, wrong, message):
    with pytest.raises(Refusal, match=message):
        plait.train(settings | wrong)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_in_order_it_is_the_ordinary_run_and_stores_no_tokens(settings, tmp_path, monkeypatch):
    (held_out := tmp_path / "held.jsonl").write_text(json.dumps(PAIRS[0]))
    settings |= {"data.shuffle": False, "data.eval": held_out, "train.skip_steps": [2]}
    monkeypatch.setenv("PLAIT_CACHE", str(tmp_path / "cache"))
    streamed = plait.train(settings)
    cached = command("cache", "--json").stdout
    assert "held.jsonl" in cached and "rows.jsonl" not in cached
    assert_same_run(streamed, plait.train(settings | {"data.streaming": False, "output.dir": tmp_path / "ordinary"}))


@pytest.mark.slow
@pytest.mark.parametrize("layout", sweep_except([{"data": 2}, {"tensor": 2}, {"pipeline": 2}], {"data": 2}), ids=str)
def test_stopped_by_a_signal_it_goes_on_with_the_same_rows_on_another_layout(settings, tmp_path, layout):
    def stop_after_step_4(metrics):
        if metrics["step"] == 4:
            os.kill(os.getpid(), signal.SIGUSR1)

    settings |= {"train.precision": "fp64", "output.dir": str(tmp_path / "whole")}
    whole = plait.train(settings)
    stopped = plait.train(settings | {"output.dir": tmp_path / "stopped"}, [stop_after_step_4])
    assert status_of(stopped)["saved_step"] in (4, 5)
    on_ranks(2, plait.train, settings | {"output.dir": stopped, "layout": layout})
    assert values_of(stopped, "tokens") == values_of(whole, "tokens")
    assert values_of(stopped) == pytest.approx(values_of(whole), rel=1e-8)


@pytest.mark.slow
def test_a_bad_row_under_way_saves_the_run_and_names_the_ways_on(settings, tmp_path, monkeypatch):
    monkeypatch.setattr(source, "GROUP_ROWS", 4)
    monkeypatch.setattr(source, "_SURVEY_ROWS", 4)
    settings |= {"data.shuffle": False, "train.steps": 5}
    write_rows(settings, PAIRS * 2)
    whole = plait.train(settings | {"output.dir": tmp_path / "whole"})
    write_rows(settings, [*PAIRS, *PAIRS[:3], {"prompt": "alone"}, *PAIRS[3:]])
    failed, run = command("train", *as_arguments(settings)), tmp_path / "run"
    assert failed.exit_code == 1 and status_of(run)["saved_step"] == 3
    assert "rows.jsonl, line 14: " in failed.stderr and f"plait train {run} data.skip_bad_rows=true" in failed.stderr
    copy = shutil.copytree(run, tmp_path / "copy")
    assert command("train", run, "data.skip_bad_rows=true").exit_code == 0
    assert_same_run(run, whole)

    write_rows(settings, PAIRS * 2)
    refused = command("train", copy)
    assert refused.exit_code == 2 and "has changed" in refused.stderr and "accept_changes" in refused.stderr
    assert command("train", copy, "train.accept_changes=true").exit_code == 0
    assert_same_run(copy, whole)
    assert "has changed" in (copy / "changes.jsonl").read_text()


@pytest.mark.slow
def test_the_rows_of_a_batch_that_is_not_finite_are_named_on_all_ranks(settings, tmp_path):
    (tmp_path / "own.py").write_text(NAN_AT_STEP_2)
    write_rows(settings, [row | {"id": number} for number, row in enumerate(PAIRS)])
    settings |= {"train.objective": f"{tmp_path}/own.py:Own", "data.shuffle": False, "layout.data": 2, "train.steps": 3}
    with pytest.raises(PlaitError, match=r"The batch's rows: rows.jsonl, line 5, 6, 7, 8\."):
        on_ranks(2, plait.train, settings)
    on_ranks(2, plait.train, settings | {"train.skip_steps": [2]})
    assert [line.get("skipped") for line in metrics_of(tmp_path / "run")] == [None, "train.skip_steps", None]


@pytest.mark.slow
def test_grpo_resumes_with_the_prompts_that_dynamic_sampling_draws(settings, tmp_path):
    (tmp_path / "reward.py").write_text(REWARD)
    write_rows(settings, [{"prompt": row["prompt"], "answer": number} for number, row in enumerate(PAIRS)])
    settings |= {"train.objective": "grpo", "grpo.reward": f"{tmp_path}/reward.py:score", "train.steps": 3}
    run = plait.train(settings | {"grpo.dynamic_sampling": True, "grpo.group_size": 2, "generate.max_new_tokens": 2})
    assert_same_run(plait.train(as_if_killed(run, tmp_path / "killed", 2)), run)


@pytest.mark.slow
def test_plan_and_check_see_the_workload_of_the_run_and_of_its_resume(settings, tmp_path, monkeypatch):
    def noting(*arguments):
        workloads.append(make_workload(*arguments))
        return workloads[-1]

    workloads, make_workload = [], setup.make_workload
    monkeypatch.setattr(setup, "make_workload", noting)
    write_rows(settings, [{"prompt": "the cat" * (row % 7), "completion": " sat"} for row in range(900)])
    for steps in (1, 2):
        plait.train(settings | {"train.steps": steps, "data.max_length": 40})
    recipe = read_recipe(settings | {"data.max_length": 40})
    planned = DryRun(recipe, ObjectiveFactory(recipe)).workload
    assert workloads == [planned] * 2 and planned.longest_row == 40


def test_prepare_and_preview_store_nothing_of_a_stream(settings, tmp_path, monkeypatch):
    monkeypatch.setenv("PLAIT_CACHE", str(tmp_path / "cache"))
    assert "only its first rows were checked" in command("prepare", *as_arguments(settings)).stderr
    assert "Row 5" in command("preview", *as_arguments(settings)).stdout
    assert not list(tmp_path.glob("cache/**/rows"))
