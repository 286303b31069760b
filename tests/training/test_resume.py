"""The same command on an existing run continues it, and `plait export` makes a model of any checkpoint."""

import json
import shutil
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import plait
from plait.engine.checkpoint import checkpointer
from plait.training.recipes import read_recipe
from plait.training.run.folder import RunFolder
from tests.support.batches import ragged
from tests.support.marks import sweep_except
from tests.support.models import tiny
from tests.support.parity import adamw, assert_bit_equal, on_ranks
from tests.support.runs import (
    DROPOUT,
    PAIRS,
    as_arguments,
    as_if_killed,
    assert_same_run,
    command,
    metrics_of,
    small_run,
    status_of,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("logging_as_it_was")]


@pytest.fixture
def settings(gpt2_folder, tmp_path):
    return small_run(gpt2_folder, tmp_path) | {"train.steps": 7, "output.save_every": 2, "output.keep": 9}


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


def train(settings):
    return command("train", *as_arguments(settings))


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("step", [0, 4])
def test_on_the_same_layout_it_is_bit_equal_dropout_included(settings, run, tmp_path, step):
    settings |= {"model.config": DROPOUT, "layout.data": 2, "layout.zero": 3, "optimizer.warmup": 2}
    plait.train(settings | {"data.eval": settings["data.train"], "train.eval_every": 3})
    assert status_of(run) == {"status": "finished", "requeue": False, "reason": None, "saved_step": 7}
    assert_same_run(plait.train(as_if_killed(run, tmp_path / "killed", step)), run)


def test_saved_on_4_ranks_and_resumed_on_2_it_sees_the_same_rows_and_losses(settings, run, tmp_path):
    plait.train(settings | {"train.precision": "fp64", "layout": {"data": 2, "tensor": 2}})
    killed = as_if_killed(run, tmp_path / "killed", 2)
    plait.train(settings | {"layout.pipeline": 2, "output.dir": killed})
    for key in ("step", "tokens", "lr", "loss", "grad_norm"):
        assert [line[key] for line in metrics_of(killed)] == pytest.approx(
            [line[key] for line in metrics_of(run)], rel=1e-8
        )


@pytest.mark.parametrize("schedule", sweep_except(["cosine", "linear", "wsd", "constant"], "cosine", "wsd"))
def test_without_rescheduling_the_rate_never_rises(settings, run, schedule):
    settings["optimizer.reschedule"] = False
    for steps in (7, 12, 30):
        plait.train(settings | {"train.steps": steps, "optimizer.schedule": schedule, "optimizer.warmup": 0.4})
    assert [line["step"] for line in metrics_of(run)] == list(range(1, 31))
    rates = [line["lr"] for line in metrics_of(run)]
    assert rates[:3] == pytest.approx([1e-2 / 3, 2e-2 / 3, 1e-2])
    assert all(0 < later <= earlier * (1 + 1e-12) for earlier, later in pairwise(rates[2:]))
    assert (rates[-1] == 1e-2) == (schedule == "constant")


@pytest.mark.parametrize("schedule", ["cosine", "wsd"])
def test_a_run_that_is_made_longer_has_the_rates_of_one_that_was_so_long(settings, run, tmp_path, schedule):
    settings["optimizer.schedule"] = schedule
    plait.train(settings)
    plait.train(settings | {"train.steps": 14})
    long = plait.train(settings | {"train.steps": 14, "output.dir": tmp_path / "long"})
    assert [line["lr"] for line in metrics_of(run)[7:]] == [line["lr"] for line in metrics_of(long)[7:]]
    assert metrics_of(run)[7]["lr"] == pytest.approx(1e-2 if schedule == "wsd" else 5e-3)


def test_a_new_length_replaces_the_last_one_and_what_was_asked_for_it(settings, run):
    plait.train(settings)
    assert "goes on falling" in command("train", run, "train.steps=9", "optimizer.reschedule=false").stderr
    assert command("train", run, "train.epochs=5").exit_code == 0
    rates = [line["lr"] for line in metrics_of(run)]
    assert (len(rates), rates[7] < rates[6], rates[9] > rates[8]) == (15, True, True)


def test_under_torchrun_a_runs_folder_leaves_the_ranks_open(settings, run, monkeypatch):
    plait.train(settings)
    assert read_recipe(run).layout.data == 1
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "first")
    assert read_recipe(run).layout.data is None


def test_a_runs_folder_chooses_anew_for_other_ranks_and_keeps_what_was_given(settings, run):
    def stored():
        layout = read_recipe(run / "recipe.yaml").layout
        return layout.zero, layout.recompute, layout.micro_batch_tokens

    plait.train(settings | {"train.steps": 1, "layout.recompute": 0.5})
    assert stored() == (0, 0.5, 1024)
    assert command("train", run, "train.steps=2").exit_code == 0
    assert command("train", run, "train.steps=3", "layout.device_memory=2KiB").exit_code == 0
    assert stored() == (3, 0.5, 256)
    (run / "recipe.yaml").write_text((run / "recipe.yaml").read_text().replace("zero: 3", "zero: 2"))
    assert (read_recipe(run).layout.zero, read_recipe(run).layout.micro_batch_tokens) == (2, None)


def test_a_failed_export_loses_no_step(settings, run):
    settings |= {"output.save_every": "never", "layout.data": 2}
    plait.train(settings | {"train.time_limit": "0.001s"})
    (run / "exports").touch()
    with pytest.raises(plait.PlaitError, match="exports"):
        plait.train(settings | {"output.export_every": 5})
    assert (status_of(run)["status"], status_of(run)["saved_step"]) == ("failed", 5)


def test_a_finished_run_stays_as_it_is(settings, run, tmp_path):
    shutil.copytree(plait.train(settings), tmp_path / "before")
    done = train(settings)
    assert (done.exit_code, "has done its 7 steps" in done.stderr) == (0, True)
    assert_same_run(run, tmp_path / "before")


def test_keep_and_export_every(settings, run, tmp_path):
    plait.train(settings | {"output.keep": 2, "output.export_every": 3})
    assert names_in(run / "checkpoints") == ["step-6", "step-7"]
    assert names_in(run / "exports") == ["step-3", "step-6"]
    assert command("export", run / "checkpoints/step-6", tmp_path / "six").exit_code == 0
    assert_bit_equal(*(load_file(each / "model.safetensors") for each in (tmp_path / "six", run / "exports/step-6")))


def test_damaged_and_half_written_checkpoints_are_named_and_the_last_whole_one_is_taken(settings, run, tmp_path):
    killed = as_if_killed(plait.train(settings), tmp_path / "killed", 6)
    (killed / "checkpoints/step-6/__0_0.distcp").write_bytes(b"")
    (killed / "checkpoints/step-4/checkpoint.json").unlink()
    (killed / "checkpoints/.step-7.partial").mkdir()
    done = train(settings | {"output.dir": str(killed)})
    for part in ("step-6 is damaged", "step-4 is damaged", "step-7 was only half written", "after step 2"):
        assert part in done.stderr
    assert_same_run(killed, run)
    assert names_in(killed / "checkpoints") == ["damaged-step-4", "damaged-step-6", *names_in(run / "checkpoints")]


def test_a_full_disk_fails_the_run_and_keeps_its_checkpoints(settings, run, monkeypatch):
    def write_until_full(folder, *args):
        return write(folder, *args) if "step-2" in folder.name else Path("/dev/full").write_text("x")

    write = checkpointer.write_slices
    monkeypatch.setattr(checkpointer, "write_slices", write_until_full)
    done = train(settings | {"output.keep": 1})
    assert (done.exit_code, "step-4: No space left on device" in done.stderr) == (1, True)
    assert names_in(run / "checkpoints") == ["step-2"]
    assert (status_of(run)["status"], status_of(run)["requeue"]) == ("failed", False)


def damage_all(run, settings):
    for file in run.glob("checkpoints/*/state.pt"):
        file.unlink()


def edit_rows(run, settings):
    Path(settings["data.train"]).write_text("".join(json.dumps(pair) + "\n" for pair in PAIRS[::-1]))


def edit_recipe(run, settings):
    (run / "recipe.yaml").write_text((run / "recipe.yaml").read_text().replace("lr: 0.01", "lr: 0.5"))
    settings["optimizer.lr"] = 0.5


def edit_config(run, settings):
    file = Path(settings["model.name"], "config.json")
    file.write_text(file.read_text().replace("gelu_new", "relu"))


def remove_all(run, settings):
    for name in ("checkpoints", "model"):
        shutil.rmtree(run / name)


def make_unreadable(run, settings):
    (run / "checkpoints/step-7/checkpoint.json").unlink()
    (run / "checkpoints/step-7/checkpoint.json").mkdir()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"optimizer.lr": 0.5, "train.seed": 1}, "train.seed was 0 and is 1; optimizer.lr was 0.01 and is 0.5"),
        ({"train.batch_size": 2}, "To start afresh from its weights, run `plait export"),
        ({"train.precision": "bf16"}, 'train.precision was "fp32" and is "bf16"'),
        ({"train.steps": 5}, "is at step 7, beyond the 5"),
        (edit_rows, "has other rows or tokens"),
        (edit_recipe, "optimizer.lr was 0.01 and is 0.5"),
        (edit_config, 'activation_function was "gelu_new" and is "relu"'),
        (remove_all, "had saved step 7"),
        (make_unreadable, "step-7 can't be read"),
        (lambda run, _: (run / "checkpoints/step-2").rename(run / "checkpoints/step-20"), "step-20 holds step 2"),
        (damage_all, "Every checkpoint"),
        (lambda run, _: shutil.rmtree(run / "checkpoints"), "has a model but no checkpoint"),
        (lambda run, _: (run / "checkpoints/step-7/checkpoint.json").write_text('{"format": 9}'), "has format 9"),
    ],
)
def test_what_cannot_be_resumed_is_refused_and_nothing_changes(settings, run, change, message):
    def files():
        return {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}

    settings["model.name"] = str(shutil.copytree(settings["model.name"], run.with_name("base")))
    plait.train(settings)
    change(run, settings) if callable(change) else settings.update(change)
    before, done = files(), train(settings)
    assert (done.exit_code, done.stderr.count(message)) == (2, 1), done.stderr
    assert files() == before


def test_a_second_run_on_a_live_folder_is_refused(settings, run):
    plait.train(settings)
    with RunFolder(run).locked(), pytest.raises(plait.Refusal, match="A run is live"):
        plait.train(settings | {"layout.data": 2})
    assert status_of(run)["status"] == "finished"


def test_export_takes_a_runs_last_checkpoint_in_any_dtype(settings, run, tmp_path):
    plait.train(settings | {"layout.tensor": 2})
    assert command("export", run, tmp_path / "same").exit_code == 0
    assert names_in(tmp_path / "same") == names_in(run / "model")
    assert all(file.read_bytes() == (run / "model" / file.name).read_bytes() for file in tmp_path.glob("same/*"))
    assert command("export", run, tmp_path / "narrow", "--dtype", "bf16").exit_code == 0
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "narrow").dtype == torch.bfloat16
    assert AutoTokenizer.from_pretrained(tmp_path / "narrow").eos_token == "</s>"
    for words, message in [
        ((run, tmp_path / "same"), "already holds files"),
        ((run / "model", tmp_path / "new"), "is an export already"),
        ((tmp_path, tmp_path / "new"), "is not a checkpoint"),
        ((tmp_path / "absent", tmp_path / "new"), "There is no checkpoint"),
        ((run, tmp_path / "new", "--dtype", "int4"), "takes one of"),
    ]:
        done = command("export", *words)
        assert (done.exit_code, message in done.stderr) == (2, True), done.stderr


def untied():
    model = tiny("llama")
    model.lm_head.weight = torch.nn.Parameter(2 * model.lm_head.weight.detach())
    return model


@pytest.mark.parametrize("make", [untied, lambda: tiny("mixtral"), lambda: tiny("gpt_neox")])
def test_an_export_gives_the_live_logits_and_keeps_a_value_head(make, tmp_path):
    batch, heads = ragged((12, 12)), {"value": torch.nn.Linear(24, 1)}

    def run():
        engine = plait.Engine(make(), layout=plait.Layout(tensor=2), optimizer=adamw, heads=heads, device="cpu")
        engine.step(batch, lambda out, rows: plait.Loss(out.heads["value"].sum() - out.logprobs.sum(), 1))
        engine.save(tmp_path / "saved")
        return engine.score(batch, lambda out, rows: out.logits), engine.full_state_dict()["heads.value.weight"]

    logits, value = on_ranks(2, run)
    assert command("export", tmp_path / "saved", tmp_path / "model").exit_code == 0
    torch.testing.assert_close(
        AutoModelForCausalLM.from_pretrained(tmp_path / "model", experts_implementation="eager")(
            batch["input_ids"]
        ).logits,
        logits,
    )
    assert torch.equal(load_file(tmp_path / "model/extras.safetensors")["heads.value.weight"], value)


def test_a_sequential_exports_its_state_dict(tmp_path):
    layers = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5))
    layers[1].weight = layers[0].weight
    layers[1].register_buffer("empty", torch.zeros(0, 2))
    layers[1].register_buffer("count", torch.tensor(7))
    engine = plait.Engine(layers, device="cpu")
    engine.save(tmp_path / "saved")
    engine.load(tmp_path / "saved")
    assert command("export", tmp_path / "saved", tmp_path / "model").exit_code == 0
    assert_bit_equal(load_file(tmp_path / "model/model.safetensors"), layers.state_dict())
