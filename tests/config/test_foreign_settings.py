"""Another trainer's file or key in a recipe's place is answered with the way on, and never with a wrong guess."""

import re
import shlex
from pathlib import Path

import pytest

import plait
from plait.config import key_aliases
from plait.training.recipes import read_recipe, recipe_schema
from tests.support.runs import command

FILES = {
    "Axolotl": "base_model: a/b\nmodel_type: LlamaForCausalLM\noptimizer: adamw_torch\nlearning_rate: 1e-4\n",
    "TRL": "model_name_or_path: a/b\ndataset_name: c/d\n",
    "LlamaFactory": "model_name_or_path: a/b\nstage: sft\nfinetuning_type: full\ndo_train: true\n",
    "DeepSpeed": '{"train_batch_size": 8, "optimizer": {"type": "AdamW"}}',
    "Accelerate": "distributed_type: MULTI_GPU\nnum_processes: 2\n",
}


@pytest.mark.parametrize("verb", ["train", "plan", "check", "preview"])
@pytest.mark.parametrize("trainer", FILES)
def test_the_command_that_converts_a_file_is_named(tmp_path, trainer, verb):
    (file := tmp_path / "it's $my config.yaml").write_text(FILES[trainer])
    result = command(verb, file)
    assert result.exit_code == 2
    assert f"config of {trainer}" in result.output
    assert shlex.split(re.findall("`(.*)`", result.output)[0]) == ["plait", "convert", str(file)]


def test_a_name_that_looks_like_an_option_is_no_option(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("-a.yaml").write_text(FILES["TRL"])
    with pytest.raises(plait.Refusal, match=r"`plait convert \./-a\.yaml`"):
        read_recipe(Path("-a.yaml"))


@pytest.mark.parametrize("model", ["model: {name: a/b}", "model.name: a/b"])
def test_a_recipe_with_a_stray_key_is_still_a_recipe(tmp_path, model):
    (file := tmp_path / "recipe.yaml").write_text(f"{model}\nlearning_rate: 1e-4\n")
    with pytest.raises(plait.Refusal, match=r"Did you mean optimizer\.lr\?"):
        read_recipe(file)


@pytest.mark.parametrize(
    ("key", "answer"),
    [
        ("train.early_stopping_patience", "train.patience"),
        ("metric_for_best_model", "output.best"),
        ("hub_model_id", "output.hub"),
        ("streaming", "data.streaming"),
        ("template", "tokenizer.chat_template"),
        ("stage", "train.objective"),
        ("layout.stage", "layout.zero"),
        ("sample_packing", "train.batch_tokens"),
        ("train_on_inputs", "data.targets=all"),
        ("evals_per_epoch", "0.25 epochs"),
        ("ds_type", "Drop it"),
        ("model.lora.relora", "no ReLoRA"),
    ],
)
def test_a_key_is_answered_with_the_one_of_its_meaning(key, answer):
    with pytest.raises(plait.Refusal, match=f"is not a key of a recipe.*{re.escape(answer)}"):
        read_recipe({"model.name": "a/b"}, [f"{key}=1"])


def test_all_advice_names_keys_that_exist():
    keys = recipe_schema().keys
    for advice in key_aliases._ADVICE.values():
        for key in re.findall(r"\b(?:model|tokenizer|data|layout|train|optimizer|output|dpo|kto|grpo)\.\w+", advice):
            assert key in keys, advice
