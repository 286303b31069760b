"""Follows the guides' commands, and runs the other example recipes, on toys in place of the hub's models."""

import json
import math
import re
import shlex
from pathlib import Path

import pytest
import yaml
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support.models import save_with_tokenizer
from tests.support.processors import save_toy
from tests.support.runs import command, metrics_of, status_of

ROOT = Path(__file__).parents[1]
GUIDES = {page.stem: page for page in sorted(ROOT.glob("docs/guides/*.md"))}
TWO_RANKS = ("mixture", "long-rows")
SMALL = ["train.steps=2", "data.max_length=256", "generate.max_new_tokens=4"]
# What each guide tells its reader to watch.
WATCHED = {
    "chat": {"eval_loss", "eval_loss/kitchen"},
    "dpo": {"eval_accuracy", "chosen_reward", "rejected_reward"},
    "grpo": {"reward", "eval_reward", "no_signal_share", "truncated_share", "entropy"},
    "images": {"eval_loss"},
    "long-rows": {"peak_memory"},
    "machines": {"eval_loss"},
    "mixture": {"eval_loss", "expert_imbalance"},
    "pretraining": {"eval_loss", "grad_norm"},
}

pytestmark = pytest.mark.usefixtures("pooled_ranks")


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    """Returns the folder of a toy for a guide."""
    folder = tmp_path_factory.mktemp("toys")
    size = {"num_hidden_layers": 1, "max_position_embeddings": 1024}
    dense = save_with_tokenizer(folder / "llama", "llama", **size)
    others = {
        "mixture": save_with_tokenizer(folder / "mixtral", "mixtral", **size),
        "images": save_toy("idefics3", folder / "idefics3"),
    }
    return lambda guide: others.get(guide, dense)


@pytest.fixture(autouse=True)
def in_a_clone(tmp_path, monkeypatch):
    """Two pages stand for the manual, which is the corpus of some recipes."""
    (tmp_path / "docs").mkdir()
    for name in ("examples", "docs/grids.md", "docs/experts.md", "CONTRIBUTING.md"):
        (tmp_path / name).symlink_to(ROOT / name)
    monkeypatch.chdir(tmp_path)


def commands_of(guide, *names):
    """Returns the arguments of a guide's commands with these names. One that torchrun starts here runs without it."""
    lines = re.findall(r"^ *(?:torchrun --standalone .* -m )?plait (.*)", GUIDES[guide].read_text(), re.MULTILINE)
    return [words for words in (shlex.split(line, comments=True) for line in lines) if words[0] in names]


def run(words, model):
    """Runs a command. If it names a recipe, that gets a toy, shorter rows and fewer steps."""
    small = [f"model.name={model}", *SMALL] if words[1].endswith(".yaml") else []
    result = command(*words, *small)
    assert result.exit_code == 0, (words, result.output, result.exception)
    return result.stdout


def train(guide, model, *more):
    (words,) = commands_of(guide, "train")
    run([*words, *more], model)
    folder = Path(next(word for word in words if word.startswith("output.dir=")).partition("=")[2])
    assert status_of(folder)["status"] == "finished"
    return folder


@pytest.mark.parametrize(
    "guide", [pytest.param(name, marks=[pytest.mark.slow] * (name in TWO_RANKS)) for name in GUIDES]
)
def test_a_guide_trains_its_recipe_and_uses_the_result(guide, toy):
    folder = train(guide, toy(guide))
    last = metrics_of(folder)[-1]
    assert last["step"] == 2
    assert all(math.isfinite(last[name]) for name in {"loss", *WATCHED[guide]})
    for path in re.findall(rf"`({folder}/[\w./]+)`", GUIDES[guide].read_text()):
        assert Path(path).exists() or path.endswith("report.html"), path

    for words in commands_of(guide, "export"):
        run(words, toy(guide))
        stock = AutoModelForImageTextToText if guide == "images" else AutoModelForCausalLM
        assert not stock.from_pretrained(words[2], output_loading_info=True)[1]["missing_keys"]
    for words in commands_of(guide, "generate"):
        assert json.loads(run([*words, "--json"], toy(guide)))
    for words in commands_of(guide, "eval"):
        assert math.isfinite(json.loads(run([*words, "--json"], toy(guide)))["loss"])


@pytest.mark.slow
@pytest.mark.parametrize("guide", GUIDES)
def test_a_guide_previews_and_plans(guide, toy):
    for words in commands_of(guide, "preview"):
        assert "Row 1" in run(words, toy(guide))
    assert json.loads(run([*commands_of(guide, "plan")[0], "--json"], toy(guide)))["fits"]


@pytest.mark.sweep
@pytest.mark.parametrize("guide", TWO_RANKS)
def test_a_guide_checks_its_layout(guide, toy):
    (words,) = commands_of(guide, "check")
    assert command(*words, f"model.name={toy(guide)}", *SMALL).exit_code == 0


@pytest.mark.slow
def test_the_chat_recipe_trains_a_quantized_base_model_with_a_named_template(toy):
    folder = train("chat", toy("chat"), "model.quantize=nf4", "tokenizer.chat_template=chatml")
    assert (folder / "best/base_quantization.json").exists()
    assert "<|im_end|>" in (folder / "best/chat_template.jinja").read_text()


@pytest.mark.slow
def test_dpo_continues_the_best_adapter_of_the_chat_guide(toy):
    adapter = train("chat", toy("chat")) / "best"
    lines = metrics_of(train("dpo", toy("dpo"), "model.lora=null", f"model.lora.adapter={adapter}"))
    assert next(line["loss"] for line in lines if line["step"] == 1) == pytest.approx(math.log(2))


@pytest.mark.slow
def test_the_section_for_yarn_reaches_the_export(toy):
    section = yaml.safe_load(re.findall(r"```yaml\n(.*?)```", GUIDES["long-rows"].read_text(), re.DOTALL)[-1])
    folder = train("long-rows", toy("long-rows"), f"model.config={json.dumps(section['model']['config'])}")
    assert AutoModelForCausalLM.from_pretrained(folder / "model").model.rotary_emb.rope_type == "yarn"


def test_the_example_of_an_objective_learns_from_a_teacher(toy):
    objective = ["train.objective=examples/distil.py:Distil", f"objective.teacher={toy('mixture')}"]
    run(["train", "examples/demo.yaml", "layout=null", *objective, "output.dir=run"], toy("chat"))
    assert all(line["loss"] > 0 and 0 <= line["agreement"] <= 1 for line in metrics_of(Path("run")))
