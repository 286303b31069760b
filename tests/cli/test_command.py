"""`plait train` and `plait eval`, as a user runs them."""

import json
import math
import subprocess

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

import plait
from tests.support.models import tiny
from tests.support.runs import PAIRS, PLAIT, TORCHRUN, command, metrics_of

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("logging_as_it_was")]

TWO_UNDER_TORCHRUN = [*TORCHRUN, "--standalone", "--nproc-per-node=2"]


@pytest.fixture
def words(gpt2_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in PAIRS))
    return [
        f"model.name={gpt2_folder}",
        "data.train=rows.jsonl",
        "train.device=cpu",
        "train.batch_size=4",
        "optimizer.lr=1e-2",
    ]


def hf_loss(folder):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    total = targets = 0
    for pair in PAIRS:
        ids = torch.tensor([[*tokenizer(pair["prompt"] + pair["completion"]).input_ids, tokenizer.eos_token_id]])
        prompt = len(tokenizer(pair["prompt"]).input_ids)
        logits = model(ids).logits[0, prompt - 1 : -1]
        total += torch.nn.functional.cross_entropy(logits, ids[0, prompt:], reduction="sum").item()
        targets += len(logits)
    return total / targets, targets


def test_a_run_on_two_ranks_its_folder_and_its_evaluation(words, tmp_path):
    settings = [
        "layout.data=2",
        "layout.zero=3",
        "train.epochs=3",
        "data.eval=rows.jsonl",
        "train.eval_every=4",
    ]
    done = subprocess.run(
        [*PLAIT, "train", *words, *settings],
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    assert done.stderr.count("with layout.data=2 layout.zero=3") == 1
    assert all(part in done.stderr for part in ("step 9/9", "tokens/s", "GiB", "left"))

    (folder,) = (tmp_path / "runs").iterdir()
    metrics = metrics_of(folder)
    assert [line["step"] for line in metrics] == list(range(1, 10))
    assert metrics[0].keys() == {
        "step",
        "loss",
        "grad_norm",
        "lr",
        "tokens",
        "seconds",
        "peak_memory",
        "mfu",
        "accuracy",
    }
    assert [line["step"] for line in metrics if "eval_loss" in line] == [4, 8, 9]
    assert metrics[-1]["loss"] < metrics[0]["loss"] / 2
    recipe = yaml.safe_load((folder / "recipe.yaml").read_text())
    assert None not in recipe["layout"].values()
    assert (recipe["data"].get("max_length"), recipe["train"]["precision"]) == (None, "fp32")

    loss, targets = hf_loss(folder / "model")
    assert metrics[-1]["eval_loss"] == pytest.approx(loss, rel=1e-5)
    scores = json.loads(command("eval", str(folder), "train.device=cpu", "--json").stdout)
    assert scores.pop("accuracy") == metrics[-1]["eval_accuracy"]
    assert scores == pytest.approx(
        {"loss": loss, "perplexity": math.exp(loss), "rows": 10, "targets": targets}, rel=1e-5
    )

    again = plait.train(recipe | {"layout": {"micro_batch_tokens": 16}, "output": {"dir": tmp_path / "again"}})
    for key in ("loss", "grad_norm", "lr", "tokens"):
        assert [line[key] for line in metrics_of(again)] == pytest.approx([line[key] for line in metrics], rel=1e-4)


def test_under_torchrun_the_command_joins_the_job(words, tmp_path):
    subprocess.run([*TWO_UNDER_TORCHRUN, "-m", "plait", "train", *words], check=True, timeout=120)
    (folder,) = (tmp_path / "runs").iterdir()
    assert yaml.safe_load((folder / "recipe.yaml").read_text())["layout"]["data"] == 2
    assert len(metrics_of(folder)) == 3


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("layout.data=3", "Set layout.data=2"),
        pytest.param("data.max_length=65", "data.max_length=64", marks=pytest.mark.sweep),
    ],
)
def test_under_torchrun_a_refusal_is_shown_once(words, word, message):
    done = subprocess.run(
        [*TWO_UNDER_TORCHRUN, "-m", "plait", "train", *words, word], capture_output=True, text=True, timeout=120
    )
    assert done.returncode != 0
    assert done.stderr.count(message) == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["train.stepz=1"], "Did you mean train.steps"),
        (["data.train=null"], "data.train is required"),
        (["data.train=absent.jsonl"], "absent.jsonl doesn't exist"),
        (["train.eval_every=2"], "data.eval is required"),
        (["model.name=./absent/model"], "model.name=./absent/model can't be opened: there is no such folder"),
        (["model.name=."], "not a folder with a config.json"),
        (["layout.data=2", "layout.replicas=3"], "one of 1, 2"),
        (["data.max_length=65"], "table of 64 positions. Set data.max_length=64"),
        (["data.max_length=65", "layout.data=2"], "model.config.max_position_embeddings=65"),
        (["model.config.vocab_size=200", "model.pretrained=false"], "rows.jsonl, line 1"),
        (["output.dir=."], "already holds other files"),
        (["output.dir=rows.jsonl/run"], "is not a folder"),
    ],
)
def test_a_refusal_exits_with_2_and_leaves_nothing_behind(words, tmp_path, settings, message):
    done = command("train", *words, *settings)
    assert (done.exit_code, done.stderr.count(message)) == (2, 1), done.stderr
    assert "Traceback" not in done.stderr
    assert [file.name for file in tmp_path.iterdir()] == ["rows.jsonl"]


def test_the_remedy_for_a_short_position_table_works(words, tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"input_ids": [5] * 80}))
    done = command("train", *words, "data.max_length=80", "model.config.max_position_embeddings=80", "output.dir=run")
    assert done.exit_code == 0, done.stderr
    assert metrics_of(tmp_path / "run")[0]["tokens"] == 80
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "run/model").transformer.wpe.num_embeddings == 80


def test_token_ids_train_fresh_weights_from_a_config_alone(words, tmp_path):
    tiny().config.save_pretrained(tmp_path / "config")
    rows = [{"input_ids": [5, 6, 7]}, {"input_ids": [5, 6], "labels": [-100, -100]}]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = ["model.name=config", "model.pretrained=false", "train.batch_size=1", "data.shuffle=false"]
    assert command("train", *words, *settings, "output.dir=run", "output.dtype=bf16").exit_code == 0
    first, second = metrics_of(tmp_path / "run")
    assert first["loss"] == pytest.approx(math.log(97), rel=0.05)
    assert (second["loss"], second["skipped"]) == (0, "empty")
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "run/model").dtype == torch.bfloat16


def test_a_loss_that_is_not_finite_stops_the_run_and_names_the_step(words, tmp_path):
    done = command("train", *words, "optimizer.name=sgd", "optimizer.lr=1e30", "train.clip=0", "output.dir=run")
    assert done.exit_code == 1
    assert "At step 2 the loss is nan" in done.stderr
    assert len(metrics_of(tmp_path / "run")) == 1
    assert not (tmp_path / "run/model").exists()


def test_a_last_update_that_ruins_the_model_fails_the_run(words):
    done = command("train", *words, "optimizer.lr=1e30", "train.steps=1", "data.eval=rows.jsonl")
    assert (done.exit_code, "data.eval after step 1 is nan" in done.stderr) == (1, True)


def test_escape_codes_and_markup_in_a_message_stay_text(words):
    done = command("train", *words, "data.train=a[red]\x1b[2J.jsonl")
    assert r"a[red]\x1b[2J.jsonl" in done.stderr
