"""Built-in rewards, several rewards at once, and what a run shows of them."""

import json
import shutil
import sys
from asyncio import Barrier
from concurrent.futures import ThreadPoolExecutor
from io import StringIO
from statistics import fmean
from unittest import mock

import pytest
import torch
from rich.console import Console
from transformers import AutoModelForSequenceClassification

import plait
from plait.cli import display
from plait.config import extras
from plait.data.dataset import Prompt
from plait.distributed import job
from plait.errors import RankLost
from plait.training import evaluate, setup
from plait.training.recipes import read_recipe
from plait.training.rl.rewards import math_checker
from plait.training.rl.rewards.rewards import Completions, Rewards
from plait.training.rl.rollouts import with_columns
from tests.support.marks import slow_except
from tests.support.objectives import PROMPTS, REWARD, rollouts_in, run_of, write_rows
from tests.support.runs import as_arguments, command, metrics_of
from tests.training.test_report import NASTY, line, report, stored_run


def scores(reward, texts, prompt="Q:", ids=None, **columns):
    job.join("cpu")
    rows = [Prompt("row", prompt, {key: own[row] for key, own in columns.items()}, None) for row in range(len(texts))]
    return Rewards(reward, columns, torch.device("cpu"), False)(Completions(rows, texts, ids or [[5]] * len(texts)))


MATHS = [
    ("She makes 9 * 2 = $<<9*2=18>>18 a day.\n#### 18", "So she makes $18.00 every day.", 1),
    ("#### 18", "The answer to the first part is 9.\n#### 18", 1),
    ("#### 18", "It is 18 or rather 19", 0),
    ("#### 2,125", r"#### Step 1: add 3 and 4.\n\boxed{2125}", 1),
    (-3, "<think>The answer is 4.</think>It is -3.", 1),
    (4, "<think>The answer is 4.</think>I don't know.", 0),
    (r"\frac{\sqrt{2}}{2}", r"First $x = 3$, and so \boxed{\frac{1}{\sqrt{2}}} for $n = 1$.", 1),
    (r"2\sqrt{3}", r"\boxed{2}", 0),
    (r"We add $1$ and get $\boxed{0.5}$.", "1/2", 1),
    ("The answer is 7.", "7", 1),
    (["1", "2"], "2", 1),
    ("", "", 0),
    (1e-5, "0.00001", 1),
    (4, "<think>It may be 4", 0),
]


def test_maths_answers():
    right, texts, expected = map(list, zip(*MATHS, strict=True))
    assert scores("math_answer", texts, solution=right) == expected


@pytest.mark.slow
def test_an_answer_that_takes_for_ever_is_wrong_in_any_thread(monkeypatch, caplog):
    monkeypatch.setattr(math_checker, "CPU_SECONDS", 0.5)
    with ThreadPoolExecutor(1) as thread:
        verdicts = thread.map(math_checker.MathChecker(), "33", [r"\boxed{5^{5^{5^{5^5}}}}", "3"])
        assert list(verdicts) == [False, True]
    assert "takes over 0.5 s" in caplog.text


def test_exact_match_and_regex():
    texts, right = [" Paris\n", "paris", "<a>Rome</a> no, <a>Paris</a>", "12"], ["Paris", "Paris", ["Paris"], 12]
    assert scores("exact_match", texts, answer=right) == [1, 0, 0, 1]
    assert scores({"name": "exact_match", "column": "city", "ignore_case": True}, texts, city=right) == [1, 1, 0, 1]
    assert scores({"name": "exact_match", "pattern": "<a>(.*?)</a>"}, texts, answer=right) == [0, 0, 1, 0]
    both = scores(["exact_match", {"name": "regex", "pattern": "^[Pp]", "weight": 2}], texts, answer=[None, *right[1:]])
    assert (both, both.by_name) == ([2, 2, 0, 1], {"exact_match": [None, 0, 0, 1], "regex": [1, 1, 0, 0]})


def test_right_answers_as_tables_store_them():
    texts, right = ["18", "18.0", "", "nan", "None"], [18.0, 18.0, " ", float("nan"), [None]]
    assert scores("exact_match", texts, Answer=right) == [1, 1, 0, 0, 0]


def test_thinking_that_never_ends_has_no_answer():
    assert scores("exact_match", ["4", "hm</think>4"], prompt="Q:<think>\n", answer=[4, 4]) == [0, 1]


def test_with_tools_only_the_last_reply_is_read():
    job.join("cpu")
    rows = [Prompt("row", text, {"answer": "7"}, []) for text in ("Q:", "Q:", "Q:<think>")]
    result = [{"role": "assistant", "content": ""}, {"role": "tool", "content": "7"}]
    replies = [{"content": "8"}, *[{"content": "7", "reasoning_content": "hm"}] * 2]
    completions = Completions(rows, ["7"] * 3, [[5]] * 3, [[*result, {"role": "assistant"} | own] for own in replies])
    totals = Rewards(["exact_match", "think_format"], ["answer"], torch.device("cpu"), False)(completions)
    assert totals.by_name == {"exact_match": [0, 1, 1], "think_format": [0, 1, 1]}


def test_think_tags_and_the_overlong_penalty_are_trls():
    from trl.rewards import get_soft_overlong_punishment, think_format_reward

    texts = ["<think>a\nb</think>c", "<think>a", "a</think>b", "<think><think>a</think>", "b<think>a</think>"]
    assert scores("think_format", texts) == think_format_reward([[{"content": text}] for text in texts])
    assert scores("think_format", texts, prompt="Q:<think>\n") == [0, 0, 1, 0, 0]
    ids = [[5] * length for length in range(1, 10)]
    for cache in (0, 4):
        options = {"max_completion_len": 7, "soft_punish_cache": cache}
        own = scores({"name": "soft_overlong", **options}, [""] * 9, ids=ids)
        assert own == get_soft_overlong_punishment(**options)(ids)


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ("exact_match", "column answer or solution, but the data has Prompt, wanted"),
        ({"name": "math_answer", "column": "wanted"}, r"pip install 'plait\[math\]'"),
        ("reward.py:wrong", r"reward.py:wrong can't be called: missing a required argument: 'answer'.*Prompt, wanted"),
        ("reward.py:absent", "has no function absent"),
        ("regex", "regex needs the option pattern"),
        ({"name": "regex", "pattern": "("}, "no regular expression"),
        (
            {"name": "exact_match", "colum": "a"},
            "no option colum. It takes column, decimal_comma, pattern",
        ),
        ({"name": "org/classifier", "wieght": 2}, "has no option wieght"),
        ({"name": "soft_overlong", "max_completion_len": 2, "soft_punish_cache": 3}, "is above"),
        ({"name": "think_format", "label": "good"}, "it is for a classifier"),
    ],
)
def test_refusals_come_before_any_weights_load(reward, message, gpt2_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda name: None)
    monkeypatch.chdir(tmp_path)
    settings = run_of("grpo", gpt2_folder, tmp_path) | {"grpo.reward": [reward]}
    (tmp_path / "reward.py").write_text("def wrong(completions, answer): ...")
    with mock.patch.object(setup, "build_engine") as build, pytest.raises(plait.Refusal, match=message):
        plait.train(settings)
    assert not build.called


def test_a_rewards_file_runs_once_and_generating_needs_no_reward(gpt2_folder, tmp_path):
    settings = run_of("grpo", gpt2_folder, tmp_path) | {"train.steps": 1, "grpo.beta": 0}
    (file := tmp_path / "reward.py").write_text(
        'with open(__file__ + ".runs", "a") as runs: runs.write("once")' + REWARD
    )
    settings["grpo.reward"] = [settings["grpo.reward"], {"name": "exact_match", "column": "wanted"}]
    generated = command("generate", plait.train(settings), "--prompt", "the cat")
    assert generated.exit_code == 0, generated.stderr
    assert file.with_suffix(".py.runs").read_text() == "once"


def test_only_a_classifiers_folder_hides_a_built_in_reward(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "math_answer").mkdir()
    settings = {"model.name": "org/model", "train.objective": "grpo", "grpo.reward": "math_answer"}
    assert read_recipe(settings).rewards[0].is_built_in
    (folder / "config.json").touch()
    assert read_recipe(settings).rewards[0].name == str(folder)


MEETING = """
import asyncio, signal, sqlite3, sys

database = sqlite3.connect(":memory:")

def plain(completions, tags):
    signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))  # only the main thread may
    tags[0].append("changed")
    return database.execute("select 1, 1").fetchone()  # only the thread that has opened it may

async def remote(completions, tags):
    await asyncio.wait_for(sys.modules["meeting"].wait(), 20)
    return plain(completions, tags)

async def broken(tags):
    return [1 / len(own) for own in tags]

async def hanging():
    await asyncio.sleep(99)
"""


def test_async_rewards_run_beside_each_other_in_the_main_thread(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "meeting", Barrier(2))
    (file := tmp_path / "own.py").write_text(MEETING)
    tags = [["a"], []]
    totals = scores([f"{file}:{name}" for name in ("plain", "remote", "remote")], ["x", "y"], tags=tags)
    assert (totals, list(totals.by_name), tags) == ([3, 3], ["plain", "remote", "remote_2"], [["a"], []])
    with pytest.raises(plait.PlaitError, match=r"(?s)own\.py, line 16: ZeroDivisionError.*completion: 'y'"):
        scores(f"{file}:broken", ["x", "y"], tags=tags)
    monkeypatch.setattr(job, "hang_timeout", lambda: 0.1)
    with pytest.raises(RankLost, match=r"own\.py:hanging hangs"):
        scores(f"{file}:hanging", ["x"])
    monkeypatch.undo()
    assert scores(f"{file}:broken", ["x"], tags=[["a"]]) == [1]


SPARSE = """
def near(wanted):
    return [own if own > 100 else None for own in wanted]

def never(wanted):
    return [None] * len(wanted)
"""


@pytest.mark.parametrize("objective", slow_except(["grpo", "ppo"], "grpo"))
def test_each_reward_is_logged_in_training_and_evaluation(objective, gpt2_folder, tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.setattr(evaluate, "_EVAL_ROWS", 1)
    settings = run_of(objective, gpt2_folder, tmp_path) | {"train.steps": 1, "train.batch_size": 5}
    rows = [row | {"step": "first", "tool_overflow": 1, "tokens": {"a": [float("nan")]}} for row in PROMPTS]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    (file := tmp_path / "sparse.py").write_text(SPARSE)
    rewards = [settings[f"{objective}.reward"], {"name": f"{file}:near", "weight": 0}, f"{file}:never"]
    rewards.append({"name": "soft_overlong", "max_completion_len": 6, "soft_punish_cache": 6})
    settings |= {f"{objective}.reward": rewards, "data.eval": data, "data.shuffle": False}
    settings["train.eval_on_start"] = False
    result = command("train", *as_arguments(settings))
    assert result.exit_code == 0, result.stderr
    (metrics,), (trained, *evaluated) = metrics_of(run := tmp_path / "run"), rollouts_in(tmp_path)
    for prefix, own, sparse in (("", trained, 120), ("eval_", [row for rows in evaluated for row in rows], 135)):
        expected = {
            "reward/near": fmean(score for *_, score in own),
            "reward/near_2": sparse,
            "reward/soft_overlong": fmean(-len(new) / 6 for _, new, _ in own),
            "truncated_share": fmean(new[-1] % 5 != 2 for _, new, _ in own),
        }
        assert {name: metrics[prefix + name] for name in expected} == pytest.approx(expected)
        assert metrics.get(f"{prefix}reward/never") is None and metrics[f"{prefix}entropy"] > 1
    assert all(f"  {name} " in result.stderr for name in ("reward/near_2", "truncated_share", "entropy", "clip_share"))
    curves = EventAccumulator(str(run / "tensorboard")).Reload().Tags()["scalars"]
    assert {"train/reward/near_2", "eval/reward/near", "train/truncated_share"} < set(curves)
    sample = json.loads((run / "samples.jsonl").read_text().splitlines()[0], parse_constant=pytest.fail)
    assert (sample["step"], sample["column/step"], sample["wanted"], sample["tokens"]) == (1, "first", 0, {"a": [None]})
    assert (sample["rewards"]["near"], sample["rewards"]["never"]) == (trained[0][2], None)


def test_a_column_overwrites_nothing():
    columns = {"prompt": "a", "completion": "gold", "column/completion": 1, "images": None, "reward": b"\0"}
    assert with_columns({"prompt": "a", "completion": "b"}, columns) == {
        **{"prompt": "a", "completion": "b", "column/column/completion": "gold", "column/completion": 1},
        "column/reward": "b'\\x00'",
    }


@pytest.mark.parametrize(("width", "shown"), [(80, 0), (125, 2), (200, 4)])
def test_a_terminal_shows_the_metrics_that_fit(width, shown, monkeypatch, tmp_path):
    console = Console(file=StringIO(), width=width, force_terminal=True, color_system=None)
    monkeypatch.setattr(display, "console", lambda: console)
    details = {"reward/[red]": 1.0, "reward/b": 0.5, "truncated_share": 0.25, "no_signal_share": 0.0}
    bar, run = display.ProgressBar(), mock.Mock(step=0, total_steps=9)
    bar.on_start(run)
    bar.on_step(run, json.loads(line(1, reward=1.5, **details)))
    bar.on_end(run, "finished")
    assert [name for name in details if name in console.file.getvalue()] == list(details)[:shown]


def test_the_report_shows_each_reward_and_samples_as_text(tmp_path):
    run = stored_run(tmp_path / "run", [line(1, **{"truncated_share": 0.5, "reward/a": 1.0, "reward": 2.0})])
    old = [{"step": step, "prompt": "the cat", "completion": f"sat {step}.", "reward": 1} for step in range(1, 20)]
    new = {"step": 20, "prompt": NASTY, "completion": NASTY + "x" * 9000, "reward": 2, "rewards": {NASTY: None}}
    text = "".join(json.dumps(sample) + "\n" for sample in [*old, new | {"key": "private"}])
    (run / "samples.jsonl").write_text(text + '[]\n{"step": 21, "pro')
    page, _ = report(run)
    assert page.charts[:4] == ["Loss", "Reward", "reward/a", "Share of completions that are truncated"]
    assert "1 the cat sat 1. 1 20" in page.text and "sat 19" not in page.text and "private" not in page.source
    assert page.text.count(NASTY.replace("\x1b", "\\x1b")) == 3 and "more characters" in page.text
    assert "img" not in {tag for tag, _ in page.tags}


@pytest.mark.parametrize("has_template", [False, True])
def test_the_reports_samples_keep_no_secrets(has_template, tmp_path, monkeypatch):
    monkeypatch.setenv("SEARCH_KEY", "swordfish")
    tokenizer = {"template_kwargs": {"client": "Acme"}} | ({"chat_template": "{{ 'Be sly.' }}"} if has_template else {})
    run = stored_run(tmp_path / "run", [line(1)], tokenizer=tokenizer)
    result = "401 for https://search.example/?key=hunter2 with swordfish, see /srv/plans/log.txt"
    sample = {"step": 1, "prompt": "Be sly. Acme asks", "completion": f"(8)/2/2 {result} So swordfish."}
    sample["completion_messages"] = [{"role": "tool", "content": result}]
    (run / "samples.jsonl").write_text(json.dumps(sample) + "\n")
    page, _ = report(run)
    assert "(8)/2/2 401 for <hidden> with <hidden>, see log.txt So <hidden>." in page.text
    assert "Acme" not in page.source and ("Be sly." in page.source) != has_template


@pytest.mark.parametrize("name", ["exact_match", "math_answer"])
def test_a_comma_is_decimal_only_on_request_and_never_fails_in_silence(name, caplog):
    right, texts = ["2,5", 2.5, "1.234,5", "2{,}5", "2,5", "1,234.5"], ["2.5", "2,5", "1234.5", "2,5", "3,5", "1,234.5"]
    assert scores({"name": name, "decimal_comma": True}, texts, answer=right) == [1, 1, 1, 1, 0, 1]
    assert scores(name, texts[:1] * 2, answer=right[:1] * 2) == [0, 0]
    assert caplog.text.count("`decimal_comma: true`") == 1


def test_a_comma_that_is_declared_not_decimal_gives_no_warning(caplog):
    assert scores({"name": "exact_match", "decimal_comma": False}, ["2.125"], answer=["2,125"]) == [0]
    assert not caplog.text


@pytest.mark.parametrize(("labels", "message"), [(None, "it has no score.weight"), (3, "has the labels LABEL_0")])
def test_a_classifier_is_refused_before_the_policys_weights_load(labels, message, gpt2_folder, tmp_path):
    shutil.copytree(gpt2_folder, folder := tmp_path / "classifier")
    if labels:
        AutoModelForSequenceClassification.from_pretrained(gpt2_folder, num_labels=labels).save_pretrained(folder)
    settings = run_of("grpo", gpt2_folder, tmp_path) | {"grpo.reward": str(folder)}
    with mock.patch.object(setup, "build_engine") as build, pytest.raises(plait.Refusal, match=message):
        plait.train(settings)
    assert not build.called
