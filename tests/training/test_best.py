"""`output.best` and `train.patience`, also across kills and changes of the recipe."""

import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoTokenizer

import plait
from plait.config.validation import refuse_idle_settings
from plait.errors import Refusal
from plait.training.best_metric import Criterion, check_best, known_metrics, mode_of
from plait.training.objectives.registry import built_in_objectives
from plait.training.recipes import read_recipe
from plait.training.run import best
from plait.training.run.checkpoints import CheckpointManager
from tests.support.marks import sweep_except
from tests.support.models import tiny
from tests.support.objectives import PREFERENCES, run_of, write_rows
from tests.support.parity import assert_bit_equal, logged_warnings, on_ranks
from tests.support.preferences import settings_of
from tests.support.runs import command, deterministic_metrics, metrics_of, small_run, status_of

SCRIPTED = """
import plait

class Scripted(plait.Objective):
    state = 0

    def __init__(self, setup, scores):
        self.engine, self.scores = setup.policy(), scores

    def step(self, batch):
        self.state += 1
        return super().step(batch)

    def derive_metrics(self, means):
        return means | {"score": float(self.scores[self.state])}
"""
SCORES = [0, 3, 2, 4, 5, 5, 1, 9, 1, 1]
"""By step. With a patience of 2 the run ends after step 6, since a tie isn't better."""


def scripted(model, folder, scores=SCORES):
    (folder / "scripted.py").write_text(SCRIPTED)
    settings = small_run(model, folder) | {"train.objective": f"{folder}/scripted.py:Scripted"}
    settings |= {"objective.scores": scores, "train.steps": len(scores) - 1, "train.eval_every": 1, "data.eval": 0.2}
    return settings | {"output.best": "eval_score", "output.best_mode": "max", "output.loggers": []}


def kept(run, name="best"):
    record = json.loads((run / name / "best.json").read_text())
    return record["step"], record["value"]


def weights(folder):
    return load_file(folder / "model.safetensors")


def resume(run, **changes):
    changes = [f"{key.replace('__', '.')}={value}" for key, value in changes.items()]
    result = command("train", run, *changes)
    assert result.exit_code == 0, result.output
    return result.output


@pytest.fixture(scope="module")
def unbroken(gpt2_folder, tmp_path_factory):
    """A run that patience has ended, with copies of its folder as kills at several moments would have left it."""
    folder = tmp_path_factory.mktemp("best")
    run, rename, save = folder / "run", Path.rename, CheckpointManager.save
    settings = scripted(gpt2_folder, folder) | {"train.patience": 2, "output.save_every": 2, "output.export_every": 4}

    def renaming(path, target):
        moment = {".best.replaced": "staged", "best": "between-renames"}.get(target.name)
        if moment and path.parent == run:
            shutil.copytree(run, folder / f"{moment}-{len(metrics_of(run))}")
        return rename(path, target)

    def saving(self, step, extra, wait, keep_extra):
        if not (copy := folder / f"unsaved-{step}").exists():
            shutil.copytree(run, copy)
        save(self, step, extra, True, keep_extra)

    with (
        mock.patch.object(best, "_exchange", return_value=False),
        mock.patch.object(Path, "rename", renaming),
        mock.patch.object(CheckpointManager, "save", saving),
        mock.patch("plait.training.api._write_final_report"),
    ):
        return plait.train(settings)


@pytest.fixture
def copy_of(unbroken, tmp_path):
    return lambda name: shutil.copytree(unbroken.with_name(name), tmp_path / name)


def test_patience_ends_the_run_as_finished_and_the_best_model_is_kept(unbroken, copy_of):
    assert kept(unbroken) == (4, 5)
    assert_bit_equal(weights(unbroken / "best"), weights(unbroken / "exports/step-4"))
    assert "after 4 of 9 steps" in (unbroken / "best/README.md").read_text()
    assert "after 6 of 9 steps" in (unbroken / "model/README.md").read_text()
    ended = {"status": "finished", "requeue": False, "reason": "train.patience", "saved_step": 6}
    assert status_of(unbroken) == ended
    run = copy_of("run")
    assert "raise train.patience" in resume(run)
    assert (status_of(run), metrics_of(run)) == (ended, metrics_of(unbroken))
    command("report", run)
    assert "was ended early by train.patience" in (run / "report.html").read_text()
    assert "Use or copy it" in command("export", run / "best", run / "merged", "--merge").output


MOMENTS = ["between-renames-1", "unsaved-2", "staged-3", "between-renames-3", "staged-4", "between-renames-4"]


@pytest.mark.parametrize("moment", sweep_except([*MOMENTS, "unsaved-4", "unsaved-6"], "between-renames-4", "unsaved-4"))
def test_after_a_kill_it_ends_as_the_unbroken_run_and_best_never_gets_worse(unbroken, copy_of, moment):
    run, seen = copy_of(moment), []
    if moment == "unsaved-4":
        assert (kept(run)[0], status_of(run)["status"]) == (4, "running")
        seen.append(5)
    plait.train(run, [lambda line: (run / "best").exists() and seen.append(kept(run)[1])])
    assert seen == sorted(seen)
    assert (kept(run), deterministic_metrics(run)) == (kept(unbroken), deterministic_metrics(unbroken))
    assert_bit_equal(weights(run / "best"), weights(unbroken / "best"))
    assert [path.name for path in run.glob("*best*")] == ["best"]


@pytest.mark.slow
def test_it_resumes_on_another_layout(unbroken, copy_of, pooled_ranks):
    resume(run := copy_of("staged-4"), layout__pipeline=2)
    assert (kept(run), status_of(run)) == (kept(unbroken), status_of(unbroken))
    torch.testing.assert_close(weights(run / "best"), weights(unbroken / "best"), atol=2e-3, rtol=0)


def test_more_patience_trains_on(copy_of):
    resume(run := copy_of("run"), train__patience=3)
    assert (kept(run), len(metrics_of(run)), status_of(run)["reason"]) == ((7, 9), 9, None)
    assert [path.name for path in run.glob("*best*")] == ["best"]


@pytest.mark.slow
@pytest.mark.parametrize("change", [{"output__best_mode": "min"}, {"data__eval": "rows"}])
def test_another_criterion_begins_with_the_present_model_and_deletes_none(gpt2_folder, tmp_path, change):
    settings = scripted(gpt2_folder, tmp_path, [0, 3, 2])
    other = tmp_path / "other.jsonl"
    other.write_text('{"text": "yes or no"}\n')
    run = plait.train(settings | {"data.eval": str(other)})
    resume(run, **{key: settings["data.train"] if value == "rows" else value for key, value in change.items()})
    assert (kept(run), kept(run, "earlier-best")) == ((2, 2), (1, 3))
    assert_bit_equal(weights(run / "best"), weights(run / "model"))


def test_an_evaluation_that_was_logged_after_its_checkpoint_is_still_ranked(gpt2_folder, tmp_path):
    settings, run = scripted(gpt2_folder, tmp_path, [5, 1, 2]), tmp_path / "run"
    commit = best.BestKeeper._commit

    def fail_at_last(self, record):
        if record.step == 2:
            raise plait.PlaitError("planted")
        commit(self, record)

    with mock.patch.object(best.BestKeeper, "_commit", fail_at_last), pytest.raises(plait.PlaitError, match="planted"):
        plait.train(settings)
    assert kept(run) == (1, 1)
    with logged_warnings() as warnings:
        plait.train(settings)
    assert kept(run) == (2, 2)
    assert "It is no better than the model before training, which had 5.0000." in warnings


def test_a_users_metric_that_is_missing_is_refused_before_the_first_step(gpt2_folder, tmp_path):
    with pytest.raises(Refusal, match=r"Did you mean eval_score\?"):
        plait.train(scripted(gpt2_folder, tmp_path) | {"output.best": "scroe"})
    assert metrics_of(tmp_path / "run") == []


GRPO = {"train.objective": "grpo", "grpo.reward": [{"name": "r.py:long", "weight": -1}, "r.py:right"]}


def recipe_with(settings):
    return read_recipe({"model.name": "m", "data.train": "rows.jsonl", "data.eval": 0.1} | settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train.patience": 2}, "Set output.best=eval_loss"),
        ({"output.best": "eval_loss", "train.patience": 2}, "without train.eval_every"),
        ({"output.best": "eval_loss", "data.eval": None}, "Set data.eval"),
        ({"output.best": "eval_reward"}, "Choose among eval_loss"),
        ({"output.best": "eval_loss/b", "data.eval": ["one.jsonl", "two.jsonl"]}, "eval_loss/one, eval_loss/two"),
        (GRPO | {"output.best": "reward/wrong"}, "eval_reward/right"),
        (GRPO | {"output.best": "entropy"}, "output.best_mode=max"),
    ],
)
def test_what_the_recipe_shows_is_refused_without_a_model(settings, message):
    with pytest.raises(Refusal, match=message):
        check_best(recipe_with(settings))


def test_a_direction_without_a_metric_is_refused():
    with pytest.raises(Refusal, match="no best model is kept"):
        refuse_idle_settings(recipe_with({"output.best_mode": "max"}))


def test_a_built_in_objective_says_which_metrics_it_has():
    needs = {"grpo.reward": "r.py:long", "ppo.reward": "r.py:long", "distill.teacher": "m"}
    assert all(known_metrics(recipe_with(needs | {"train.objective": name})) for name in built_in_objectives())


def test_directions_of_built_in_metrics():
    modes = {"eval_loss": "min", "eval/accuracy": "max", "reward": "max", "reward/right": "max", "reward/long": "min"}
    assert {name: mode_of(recipe_with(GRPO | {"output.best": name})) for name in modes} == modes


OBJECTIVES = ["sft", "dpo", "simpo", "orpo", "kto", "reward", "grpo", "ppo", "distill"]


@pytest.mark.slow
@pytest.mark.parametrize("name", sweep_except(OBJECTIVES, "dpo"))
def test_plait_eval_of_best_gives_the_value_that_it_was_kept_for(name, gpt2_folder, tmp_path):
    settings = (settings_of if name in ("simpo", "kto") else run_of)(name, gpt2_folder, tmp_path)
    run = plait.train(settings | {"data.eval": settings["data.train"], "train.eval_every": 1, "output.best": "loss"})
    lowest = min(metrics_of(run), key=lambda line: line["eval_loss"])
    assert kept(run) == (lowest["step"], lowest["eval_loss"])
    shutil.rmtree(run / "model")
    shutil.rmtree(run / "checkpoints")
    result = command("eval", run / "best", "--json")
    assert json.loads(result.stdout)["loss"] == pytest.approx(lowest["eval_loss"], rel=1e-9)
    assert {key for key in lowest if key.startswith("eval_")} <= set(known_metrics(read_recipe(run)))


def test_an_adapter_in_best_loads_evaluates_and_generates(gpt2_folder, tmp_path):
    settings = small_run(gpt2_folder, tmp_path) | {"model.lora": True, "data.eval": 0.2, "train.eval_every": 1}
    run = plait.train(settings | {"output.best": "eval_loss", "output.best_mode": "max"})
    step, value = kept(run)
    assert step < 3
    assert json.loads(command("eval", run / "best", "--json").stdout)["loss"] == pytest.approx(value, rel=1e-5)
    options = ["--prompt", "the cat", "--json", "generate.max_new_tokens=4"]
    tokens = json.loads(command("generate", run / "best", *options).stdout)["tokens"]

    prompt = AutoTokenizer.from_pretrained(run / "best")("the cat", return_tensors="pt")
    stock = AutoPeftModelForCausalLM.from_pretrained(run / "best").generate(**prompt, max_new_tokens=4)
    assert stock[0, prompt.input_ids.shape[1] :].tolist() == tokens


MERGED = {
    "sft": {"model.lora.train_also": ["ln_f"], "tokenizer.add_tokens": ["<new>"]},
    "reward": {"model.lora.dora": True},
    "ppo": {"model.lora": True},
    "dpo": {"model.lora": True, "model.quantize": "int8", "train.precision": "fp32", "output.dtype": "fp32"},
    "experts": {"model.lora": True},
}


@pytest.mark.parametrize("name", sweep_except(list(MERGED), "sft"))
def test_the_best_adapter_merges_as_the_checkpoint_of_its_step_does(name, gpt2_folder, tmp_path):
    settings = run_of(name.replace("experts", "sft"), gpt2_folder, tmp_path) | MERGED[name]
    if name == "experts":
        tiny("mixtral", vocab_size=512).save_pretrained(tmp_path / "mixture")
        settings |= {"model.name": tmp_path / "mixture", "tokenizer.name": gpt2_folder}
    settings |= {"data.eval": settings["data.train"], "train.eval_every": 1, "train.eval_on_start": False}
    settings |= {"output.best": "loss", "output.save_every": 1, "output.export_every": 1, "output.keep": 2}
    with mock.patch.object(Criterion, "is_better", lambda _, value, than: than is None):
        run = plait.train(settings | {"train.steps": 2, "output.loggers": []})
    merged = []
    for source in ("checkpoints/step-1", "best", "exports/step-1"):
        folder = tmp_path / f"merged-{len(merged)}"
        result = command("export", run / source, folder, "--merge", "--dtype=fp64")
        assert result.exit_code == 0, result.output
        merged.append({file.name: file.read_bytes() for file in folder.iterdir()})
    assert merged[0] == merged[1] == merged[2]
    assert "add --merge" in command("export", run / "best", tmp_path / "other").output
    assert "give its own folder" in command("export", run / "model", tmp_path / "other", "--merge").output
    (run / "best/adapter_model.safetensors").write_bytes(b"")
    assert "Put that adapter back" in command("export", run / "best", tmp_path / "other", "--merge").output


@pytest.mark.sweep
@pytest.mark.parametrize("layout", [{"data": 2, "zero": 3}, {"tensor": 2}, {"pipeline": 2}, {"context": 2}], ids=str)
def test_every_layout_keeps_the_same_model_and_gives_sources_the_same_losses(layout, gpt2_folder, tmp_path):
    settings = run_of("dpo", gpt2_folder, tmp_path) | {"train.eval_every": 1, "output.best": "eval_loss/lone"}
    settings["data.eval"] = [write_rows(tmp_path / "lone.jsonl", PREFERENCES[:1]), settings["data.train"]]
    alone = plait.train(settings)
    spread = on_ranks(2, plait.train, settings | {"layout": layout, "output.dir": str(tmp_path / "spread")})
    assert deterministic_metrics(spread) == [pytest.approx(line, abs=1e-9) for line in deterministic_metrics(alone)]
    torch.testing.assert_close(weights(spread / "best"), weights(alone / "best"), rtol=0, atol=1e-9)
