"""The README.md of an export."""

import shutil

import pytest
import yaml
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

import plait
from plait.training.run.model_card import write_card
from tests.support.runs import command, metrics_of, small_run

pytestmark = pytest.mark.usefixtures("logging_as_it_was")

MODEL, TRAIN = {"pretrained": True, "trust_remote_code": False}, {"objective": "sft"}


def blocks_of(folder):
    tokens = MarkdownIt().parse(ModelCard.load(folder / "README.md").text)
    return [yaml.safe_load(token.content) for token in tokens if token.info == "yaml"]


def test_every_export_has_a_card_whose_recipe_repeats_the_run(gpt2_folder, tmp_path):
    settings = small_run(gpt2_folder, tmp_path)
    run = plait.train(settings | {"model.lora": True, "output.export_every": 2})
    assert command("export", run, tmp_path / "merged", "--merge").exit_code == 0
    assert (
        command("export", shutil.copytree(run / "checkpoints/step-3", tmp_path / "a/b"), tmp_path / "c").exit_code == 0
    )
    expected = {
        "run/model": ("peft", 3),
        "run/exports/step-2": ("peft", 2),
        "merged": ("transformers", 3),
        "c": ("peft", 3),
    }
    for name, (library, step) in expected.items():
        card = ModelCard.load(tmp_path / name / "README.md")
        assert (card.data.library_name, card.data.pipeline_tag, card.data.base_model) == (
            library,
            "text-generation",
            None,
        )
        assert f"after {step} of 3 steps" in card.text
        assert str(tmp_path.parent) not in card.content

    results, recipe = blocks_of(run / "model")
    assert results == {name: pytest.approx(metrics_of(run)[-1][name], rel=1e-4) for name in ("loss", "accuracy")}
    assert recipe["data"]["train"] == "rows.jsonl"
    paths = {key: settings[key] for key in ("model.name", "data.train")} | {"output.dir": tmp_path / "again"}
    assert metrics_of(plait.train(recipe | paths))[-1]["loss"] == metrics_of(run)[-1]["loss"]


@pytest.fixture
def card_for(tmp_path):
    (tmp_path / "config.json").write_text('{"architectures": ["GPT2ForSequenceClassification"]}')

    def write(name="org/base", **sections):
        write_card(tmp_path, {"model": MODEL | {"name": name}, "train": TRAIN} | sections, 1, 1, tmp_path / "none")
        return ModelCard.load(tmp_path / "README.md")

    return write


def test_users_text_stays_text(card_for, tmp_path):
    text = "x\n```\n````\n---\n# <script>alert(1)</script> ![a](b) $x$ \x1b[31m \ud800 é"
    card = card_for(text, generate={text: text})
    assert blocks_of(tmp_path) == [{"model": MODEL | {"name": text}, "train": TRAIN, "generate": {text: "<hidden>"}}]
    assert card.data.base_model is None
    assert "\x1b" not in card.content
    assert "<script>" not in MarkdownIt().render(card.text)


def test_the_card_names_hub_models_but_no_folders_or_passwords(card_for, tmp_path):
    sources = [
        {"path": "/home/ann/data/*.csv"},
        {"path": "https://ann:key@example.com/a.csv?key=1"},
        {"path": "org/set"},
    ]
    card = card_for(data={"train": sources}, tokenizer={"add_tokens": ["/think", "</s>"]}, output={"dir": "ann"})
    assert (card.data.base_model, card.data.pipeline_tag) == ("org/base", "text-classification")
    (recipe,) = blocks_of(tmp_path)
    assert [source["path"] for source in recipe["data"]["train"]] == ["*.csv", "a.csv", "org/set"]
    assert recipe["tokenizer"]["add_tokens"] == ["/think", "</s>"]
    assert "ann" not in card.content


def test_a_card_is_written_again_unless_its_owner_has_taken_it_over(card_for, tmp_path):
    card_for("org/first")
    assert card_for("org/second").data.base_model == "org/second"
    (tmp_path / "README.md").write_text("---\nlicense: mit\n---\nMine.")
    assert card_for().text == "Mine."
