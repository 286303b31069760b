"""Users have runs like those in fixtures/format-1, which the release stopped after step 2 of 5."""

import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

import plait
from plait.training.inputs import Inputs
from plait.training.recipes import read_recipe
from tests.fixtures.make_format_1 import HERE, RUNS, settings_of
from tests.support.batches import ragged
from tests.support.parity import assert_bit_equal, on_ranks
from tests.support.pictures import draw_picture
from tests.support.runs import as_arguments, command, metrics_of, status_of

pytestmark = pytest.mark.usefixtures("logging_as_it_was")


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "fixtures/format-1", tmp_path / "copy"))


def lines_of(file):
    return [json.loads(line) for line in Path(file).read_text().splitlines()]


def assert_as_unbroken(run, *keys):
    for key in keys:
        expected = [line[key] for line in lines_of(f"{run}-unbroken.jsonl")]
        assert [line[key] for line in metrics_of(Path(run))] == pytest.approx(expected, rel=1e-8), key


def succeeds(*words):
    done = command(*words)
    assert done.exit_code == 0, done.stderr
    return done


@pytest.mark.parametrize("run", sorted(RUNS.keys() - {"other-config"}))
def test_it_exports_and_generates(run):
    succeeds("export", run, "exported")
    # The release gave a wrapper's text model either form of keys, as it exported from an engine or a checkpoint.
    files = (load_file(next(Path(own).glob("*.safetensors"))) for own in ("exported", f"{run}/model"))
    assert_bit_equal(*({key.replace(".language_model", ""): own for key, own in file.items()} for file in files))
    succeeds("generate", run, "--prompt=the", "generate.max_new_tokens=2")


def test_what_its_adapter_could_not_carry_is_exported_whole():
    succeeds("export", "other-config", "exported")
    assert json.loads(Path("exported/config.json").read_text())["activation_function"] == "relu"
    of_run, of_export = (
        json.loads(succeeds("eval", own, "data.eval=pairs.jsonl", "train.precision=fp32", "--json").stdout)["loss"]
        for own in ("other-config", "model.name=exported")
    )
    assert of_export == pytest.approx(of_run, rel=1e-5)


def test_it_resumes_on_another_layout():
    succeeds("train", "plain", "layout=null")
    assert_as_unbroken("plain", "step", "tokens", "lr", "loss", "grad_norm")
    assert not Path("plain/changes.jsonl").exists()


@pytest.mark.sweep
def test_it_resumes_on_context_ranks():
    succeeds("train", "plain", "layout.tensor=1", "layout.context=2")
    assert_as_unbroken("plain", "step", "tokens", "lr", "loss", "grad_norm")


@pytest.mark.parametrize("run", ["text-model", "text-adapter", "tower", "tower-adapter"])
def test_a_wrapped_model_resumes_and_comes_out_whole(run):
    succeeds("train", run)
    assert_as_unbroken(run, "step", "loss", "grad_norm")
    succeeds("export", run, "merged", "--merge")
    source = read_recipe(Path(run)).model.name
    assert load_file("merged/model.safetensors").keys() == load_file(f"{source}/model.safetensors").keys()


def test_a_mixtures_experts_stay_without_adapters():
    def loss(model):
        return json.loads(succeeds("eval", model, "data.eval=pairs.jsonl", "--json", "train.precision=fp64").stdout)[
            "loss"
        ]

    succeeds("export", "mixture", "merged", "--merge", "--dtype=fp32")
    assert loss("mixture") == pytest.approx(loss("model.name=merged"), rel=1e-6)
    succeeds("train", *as_arguments(settings_of("mixture") | {"output.dir": "mixture"}))
    assert_as_unbroken("mixture", "step", "loss", "grad_norm")
    assert not [key for key in load_file("mixture/model/adapter_model.safetensors") if ".experts." in key]


def test_an_engine_with_adapters_on_experts_loads_a_checkpoint_without_them():
    def loaded(**lora):
        engine = plait.Engine(f"{HERE}/qwen2_moe", lora={"rank": 2, **lora}, precision="fp64", device="cpu")
        engine.load("mixture/checkpoints/step-2")
        return engine

    assert loaded().evaluate(ragged()).loss == loaded(experts=False).evaluate(ragged()).loss


def test_what_it_passed_over_stays_out_however_often_its_first_command_is_given():
    words = as_arguments(settings_of("passed-over") | {"output.dir": "passed-over"})
    succeeds("train", *words, "train.time_limit=0.001s")
    assert status_of(Path("passed-over"))["saved_step"] == 3
    succeeds("train", *words)
    assert_as_unbroken("passed-over", "step", "tokens", "lr", "loss", "grad_norm")
    (source,) = read_recipe(Path("passed-over")).data.train
    assert source.columns == {"ignore": ["choices"]}


def test_mended_targets_are_said_and_recorded_once():
    assert "other tokens or targets" in succeeds("train", "other-targets", "train.time_limit=0.001s").stderr
    assert "other tokens or targets" not in succeeds("train", "other-targets", "train.time_limit=null").stderr
    assert [line["after_step"] for line in lines_of("other-targets/changes.jsonl")] == [2]
    assert_as_unbroken("other-targets", "step", "tokens", "lr")
    assert metrics_of(Path("other-targets"))[2]["loss"] != lines_of("other-targets-unbroken.jsonl")[2]["loss"]


def test_other_rows_are_still_refused_where_no_default_has_changed_them():
    Path("pairs.jsonl").write_text(Path("pairs.jsonl").read_text().replace("cat", "mat"))
    done = command("train", "plain", "layout=null")
    assert (done.exit_code, "has other rows" in done.stderr) == (2, True)


def test_the_other_commands_pass_over_the_same():
    assert len(succeeds("preview", "passed-over", "--json").stdout.splitlines()) == 6
    recipe = Path("passed-over/recipe.yaml")
    recipe.write_text(recipe.read_text().replace("eval: null", f"eval: {HERE}/folder"))
    shutil.copy("folder/train.jsonl", "folder/test.jsonl")
    assert json.loads(succeeds("eval", "passed-over", "--json").stdout)["rows"] == 6


def test_its_base_may_lack_what_its_checkpoint_holds():
    weights = load_file("model/model.safetensors")
    save_file({key: own.clone() for key, own in weights.items() if "mlp" not in key}, "lacking")
    Path("lacking").replace("model/model.safetensors")
    succeeds("train", "plain", "layout=null")
    assert_as_unbroken("plain", "loss")


def test_a_reward_keeps_the_label_that_it_had():
    succeeds("train", "second-label")
    (reward,) = read_recipe(Path("second-label")).grpo.reward
    assert (reward.name, reward.label, len(metrics_of(Path("second-label")))) == (f"{HERE}/classifier", "lively", 5)


def test_rows_keep_their_places_and_so_their_dropout_masks_through_later_saves():
    def step_from(checkpoint):
        layout, config = plait.Layout(data=2, zero=3, micro_batch_tokens=32), {"resid_pdrop": 0.5}
        engine = plait.Engine(
            model, layout=layout, optimizer=torch.optim.AdamW, config=config, precision="fp64", device="cpu"
        )
        engine.load(checkpoint)
        loss = engine.step(ragged((100, 9, 30, 12, 25, 7, 18, 22, 14))).loss
        engine.save(later)
        return loss

    model, first, later = (Path(name).resolve() for name in ("model", "plain/checkpoints/step-2", "later"))
    losses = on_ranks(2, lambda: [step_from(first), step_from(later)])
    assert losses == pytest.approx([5.739933463436287, 5.698352774987152], rel=1e-8)  # the release's two next steps


def test_a_column_of_pictures_stays_out_though_the_model_could_take_them():
    draw_picture(path="cat.png")
    Path("pairs.jsonl").write_text("\n".join(json.dumps(row | {"image": "cat.png"}) for row in lines_of("pairs.jsonl")))
    with mock.patch.object(Inputs, "processor"):  # the fixture's model has none
        assert "cat.png" not in succeeds("preview", "tower").stdout
        succeeds("train", "tower")
    assert_as_unbroken("tower", "step", "tokens", "loss", "grad_norm")
    (source,) = read_recipe(Path("tower")).data.train
    assert source.columns == {"ignore": ["image"]}
