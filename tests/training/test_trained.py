"""The commands that take a run use its newest weights, on its own base, and call only held-out rows held out."""

import json
import shutil

import pytest

import plait
from plait.training.run.folder import RunFolder
from tests.support.marks import sweep_except
from tests.support.models import save_with_tokenizer
from tests.support.objectives import run_of
from tests.support.runs import command, metrics_of, small_run

pytestmark = pytest.mark.usefixtures("logging_as_it_was")

PROMPT = ("--prompt", "the cat", "generate.max_new_tokens=8", "--json")
LORA = {"model.lora": True}
KINDS = {
    "whole": {},
    "adapter": LORA | {"tokenizer.add_tokens": [*map(str, range(100, 140)), " mat."]},
    "whole under LoRA": LORA | {"model.config": {"layer_norm_epsilon": 0.1}},
}


def output_of(*words):
    done = command(*words)
    assert done.exit_code == 0, done.stderr
    return json.loads(done.stdout)


def refusal_of(*words):
    done = command(*words)
    assert done.exit_code == 2, done.stderr
    return done.stderr


@pytest.mark.parametrize("kind", sweep_except(KINDS, "whole", "adapter"))
def test_the_newest_weights_are_used(kind, gpt2_folder, tmp_path):
    settings = small_run(gpt2_folder, tmp_path) | KINDS[kind] | {"data.eval": 0.2, "train.steps": 2}
    run = plait.train(settings | {"train.steps": 1})
    shutil.copytree(run / "model", tmp_path / "older")
    plait.train(settings)
    shutil.rmtree(run / "model")
    (tmp_path / "older").rename(run / "model")
    RunFolder(run).write_status("running", requeue=True)  # as a kill before the export leaves it
    older, newer = (line["eval_loss"] for line in metrics_of(run))
    files = sorted(run.iterdir())
    assert output_of("eval", run, "--json")["loss"] == pytest.approx(newer, rel=1e-5) != older
    assert sorted(run.iterdir()) == files

    shutil.rmtree(run / "model")
    generated = output_of("generate", run, *PROMPT)
    assert command("export", run, tmp_path / "merged", "--merge").exit_code == 0
    assert generated == output_of("generate", f"model.name={tmp_path}/merged", "train.device=cpu", *PROMPT)
    shutil.rmtree(run / "checkpoints")
    assert "no model or checkpoint yet" in refusal_of("eval", run)


@pytest.mark.sweep
def test_several_ranks_share_one_export_of_the_checkpoint(gpt2_folder, tmp_path):
    run = plait.train(small_run(gpt2_folder, tmp_path) | {"data.eval": 0.2, "train.steps": 1})
    shutil.rmtree(run / "model")
    scores = output_of("eval", run, "layout.data=2", "train.device=cpu", "--json")
    assert scores["loss"] == pytest.approx(metrics_of(run)[-1]["eval_loss"], rel=1e-5)
    assert not list(run.glob(".model-*"))


@pytest.mark.parametrize("deleted", sweep_except(["origin.json", "checkpoints"], "origin.json"))
def test_an_adapter_is_refused_on_a_base_that_has_changed(deleted, gpt2_folder, tmp_path):
    base = shutil.copytree(gpt2_folder, tmp_path / "base")
    run = plait.train(small_run(base, tmp_path) | LORA | {"data.eval": 0.2, "train.steps": 1})
    shutil.rmtree(run / deleted) if deleted == "checkpoints" else (run / deleted).unlink()
    commands = [("eval", run), ("generate", run, *PROMPT)]
    if deleted != "checkpoints":
        commands += [("export", run, tmp_path / "out"), ("export", run, tmp_path / "out", "--merge"), ("train", run)]

    save_with_tokenizer(base, seed=1)
    for words in commands:
        assert "aren't those that it was trained on" in refusal_of(*words)
    save_with_tokenizer(base, layer_norm_epsilon=0.1)
    for words in commands:
        assert "layer_norm_epsilon was 1e-05 and is 0.1" in refusal_of(*words)
    on_a_copy = output_of("eval", run, f"model.name={gpt2_folder}", "--json")
    assert on_a_copy["loss"] == pytest.approx(metrics_of(run)[-1]["eval_loss"], rel=1e-5)


def test_a_changed_reference_is_refused_only_where_it_is_read(gpt2_folder, tmp_path):
    base = shutil.copytree(gpt2_folder, tmp_path / "base")
    run = plait.train(run_of("dpo", base, tmp_path) | {"data.eval": 0.3, "train.steps": 1})
    save_with_tokenizer(base, seed=1)
    assert "aren't those that it was trained on" in refusal_of("eval", run)
    assert len(output_of("generate", run, *PROMPT)["tokens"]) == 8


def test_a_run_that_held_nothing_out_has_no_share_to_evaluate(gpt2_folder, tmp_path):
    run = plait.train(small_run(gpt2_folder, tmp_path) | {"train.steps": 1})
    assert "which was nothing" in refusal_of("eval", run, "data.eval=0.25")
    assert "data.eval is required" in (missing := refusal_of("eval", run))
    assert "share" not in missing.replace(str(tmp_path), "")


def test_only_the_runs_own_share_of_its_own_rows_is_held_out(gpt2_folder, tmp_path):
    run = plait.train(small_run(gpt2_folder, tmp_path) | {"data.eval": 0.2, "train.steps": 1})
    assert output_of("eval", run, "data.eval=0.2", "--json")["rows"] == 2
    assert "which was a share of 0.2" in refusal_of("eval", run, "data.eval=0.5")
    rows = tmp_path / "rows.jsonl"
    rows.write_text(rows.read_text().replace("mat", "cat"))
    assert "isn't the one that was held out" in refusal_of("eval", run)
