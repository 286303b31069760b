"""The evaluation before the first step, and the loss of each source."""

import json
from unittest import mock

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import plait
from plait.engine.step import StepRunner
from plait.training.api import start_preparation
from plait.training.metric_names import eval_source_names
from plait.training.monitor.report.history import History
from plait.training.recipes import read_recipe
from tests.support.marks import sweep_except
from tests.support.objectives import PREFERENCES, run_of, write_rows
from tests.support.preferences import settings_of
from tests.support.runs import DROPOUT, as_arguments, as_if_killed, assert_same_run, command, metrics_of, small_run

NOISY = """
import torch
import plait

class Noisy(plait.Objective):
    def __init__(self, setup):
        torch.manual_seed(0)
        self.engine, self.state = setup.policy(), {"batches": 0}

    def prepare(self, batch):
        self.state["batches"] += 1
        drawn = self.engine.generate(batch["input_ids"][:1, :2], do_sample=True, max_new_tokens=1)[0, -1]
        batch["input_ids"][:, 0] = (drawn + torch.randint(50, ()) + self.state["batches"]) % 50
        return batch
"""


class Hooks(plait.Callback):
    def __init__(self):
        self.calls = []

    def on_baseline(self, run, metrics):
        self.calls.append(("baseline", run.step, metrics["eval_loss"]))

    def on_evaluate(self, run, metrics):
        self.calls.append(("evaluate", run.step, metrics["eval_loss"]))


def scores_of(settings):
    result = command("eval", *as_arguments(settings), "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_the_baseline_changes_no_number_even_of_an_objective_that_draws_and_counts(gpt2_folder, tmp_path):
    (tmp_path / "noisy.py").write_text(NOISY)
    settings = small_run(gpt2_folder, tmp_path) | {"model.config": DROPOUT, "data.eval": 0.2}
    settings["train.objective"] = f"{tmp_path}/noisy.py:Noisy"
    run = plait.train(settings)
    without = plait.train(settings | {"train.eval_on_start": False, "output.dir": str(tmp_path / "without")})
    assert_same_run(run, without)
    assert [(each / "baseline.json").exists() for each in (run, without)] == [True, False]


def test_curves_start_from_the_base_model_which_a_resumed_run_does_not_evaluate_again(gpt2_folder, tmp_path):
    settings = small_run(gpt2_folder, tmp_path) | {"data.eval": 0.2, "output.save_every": 1}
    run, base = plait.train(settings, [hooks := Hooks()]), scores_of(settings)["loss"]
    last = metrics_of(run)[-1]["eval_loss"]
    assert hooks.calls == [("baseline", 0, base), ("evaluate", 2, last)]
    assert [line["step"] for line in metrics_of(run)] == [1, 2]
    resumed = plait.train(as_if_killed(run, tmp_path / "killed", 1), [hooks := Hooks()])
    assert hooks.calls == [("evaluate", 2, last)]
    assert list(zip(*History.of(resumed, "run").curves["eval_loss"], strict=True)) == [(0, base), (2, last)]
    events = EventAccumulator(str(resumed / "tensorboard")).Reload().Scalars("eval/loss")
    assert [(event.step, event.value) for event in events] == [(0, pytest.approx(base)), (2, pytest.approx(last))]


def two_sources(name, model, folder):
    """Returns settings, and the objective's rows as one file and as two."""
    settings = (settings_of if name in ("simpo", "kto") else run_of)(name, model, folder)
    if name == "kto":  # the sides of pairs change places in a batch
        write_rows(folder / "rows.jsonl", PREFERENCES)
    rows = [json.loads(line) for line in (folder / "rows.jsonl").read_text().splitlines()]
    return settings, [write_rows(folder / "one.jsonl", rows[:2]), write_rows(folder / "two.jsonl", rows[2:])]


OBJECTIVES = ["sft", "kto", "grpo", "dpo", "simpo", "orpo", "reward", "distill"]


@pytest.mark.slow
@pytest.mark.parametrize("name", sweep_except(OBJECTIVES, "kto", "orpo", "grpo"))
def test_the_overall_figures_and_the_tokens_that_run_are_those_of_one_file(name, gpt2_folder, tmp_path):
    settings, files = two_sources(name, gpt2_folder, tmp_path)
    run, split_batch = plait.train(settings | {"train.steps": 1}), StepRunner._split_batch

    def measure(sources):
        tokens = []

        def counting(self, call, batch, *others, **options):
            tokens.append(int(batch["attention_mask"].sum()))
            return split_batch(self, call, batch, *others, **options)

        with mock.patch.object(StepRunner, "_split_batch", counting):
            result = command("eval", run, f"data.eval={json.dumps(sources)}", "--json")
        return json.loads(result.stdout) | {"tokens": sum(tokens)}

    whole, parts = measure([settings["data.train"]]), measure(files)
    one, two = parts.pop("loss/one"), parts.pop("loss/two")
    assert parts == pytest.approx(whole, rel=1e-9, abs=1e-12)
    if name not in ("sft", "distill"):
        assert (2 * one + 4 * two) / 6 == pytest.approx(whole["loss"])


def test_each_source_has_the_loss_that_it_has_alone(gpt2_folder, tmp_path):
    settings, files = two_sources("sft", gpt2_folder, tmp_path)
    line = metrics_of(run := plait.train(settings | {"train.steps": 1, "data.eval": files}))[-1]
    alone = [json.loads(command("eval", run, f"data.eval={file}", "--json").stdout) for file in files]
    assert [line["eval_loss/one"], line["eval_loss/two"]] == pytest.approx([own["loss"] for own in alone], rel=1e-9)
    total = sum(own["loss"] * own["targets"] for own in alone) / sum(own["targets"] for own in alone)
    assert line["eval_loss"] == pytest.approx(total, rel=1e-9)
    assert not any("/" in name for name in alone[0])


def test_rows_are_assigned_to_their_sources_in_the_batchs_own_order(gpt2_folder, tmp_path):

    settings, files = two_sources("kto", gpt2_folder, tmp_path)
    rows, _ = start_preparation(read_recipe(settings | {"data.train": files}), is_strict=True)
    (batch,), (sources,) = rows.sequential_batches(64), rows.sequential_sources(64)
    assert sources.tolist() == [0, 0, 1, 1, 1, 1] * 2
    assert torch.equal(batch["label"], torch.arange(12) < 6)


@pytest.mark.parametrize(
    ("sources", "names"),
    [
        (["/home/me/math.v2.jsonl.gz", "/home/me/code", "openai/gsm8k"], ["math.v2", "code", "gsm8k"]),
        (
            ["/me/test.csv", "/you/test.csv", {"path": "/us/test.csv", "label": "our set"}],
            ["test", "test_2", "our_set"],
        ),
        (["/secret/val-*.jsonl", "/secret/*.jsonl", {"path": "a.csv", "weight": 0}], ["val", "source"]),
        ([{"path": "cais/mmlu", "config": own, "split": "test"} for own in "ab"], ["mmlu-a", "mmlu-b"]),
    ],
)
def test_names_are_distinct_and_have_no_folder(sources, names):
    assert eval_source_names(read_recipe({"model.name": "m", "data.eval": sources}).data) == names
