import re
from pathlib import Path

import pytest
import torch
import yaml
from transformers import GenerationConfig

import plait
from plait.config import key_aliases
from plait.config.values import parse_duration
from plait.training.optim import LRSchedule, make_optimizer
from plait.training.recipes import read_recipe, recipe_schema


def recipe(*words, base=None):
    return read_recipe(base, ["model.name=some/model", *words])


def test_values_are_yaml_and_later_ones_win(tmp_path):
    (tmp_path / "recipe.yaml").write_bytes(
        b"\xef\xbb\xbfmodel:\r\n  config: {n_layer: 2, rope: {theta: 1e4}}\r\ntrain.steps: 010\r\noutput:\r\n"
    )
    words = [
        "optimizer.lr=1",
        "optimizer.lr=1e-4",
        "model.config.rope.factor=2",
        "model.revision=007",
        "model.freeze=*.bias",
    ]
    read = recipe(*words, "optimizer.betas=[0.8,0.9]", "output.dtype=bfloat16", base=tmp_path / "recipe.yaml")
    assert (read.optimizer.lr, read.optimizer.betas, read.train.steps) == (1e-4, [0.8, 0.9], 10)
    assert read.model.config == {"n_layer": 2, "rope": {"theta": 10000.0, "factor": 2}}
    assert (read.model.revision, read.model.freeze, read.output.dtype) == ("007", ["*.bias"], "bf16")


def test_a_dict_from_pyyaml_means_what_its_file_does():
    text = "{optimizer: {lr: 2e-4, groups: [{parameters: a, lr: 1e-3}]}, train: {clip: 1e0}, model: {revision: 1e5}}"
    read = recipe(base=yaml.safe_load(text))
    assert (read.optimizer.lr, read.optimizer.groups[0].lr, read.train.clip) == (2e-4, 1e-3, 1)
    assert read.model.revision == "1e5"


@pytest.mark.parametrize("key", ["data.image_processor", "model.config", "tokenizer.template_kwargs"])
def test_null_empties_a_mapping(key):
    assert recipe(f"{key}.name=1", f"{key}=null") == recipe()


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("train.stepz=3", "train.stepz is not a key.*Did you mean train.steps"),
        ("lr=3", "Did you mean optimizer.lr"),
        ("train.lr=3", "Did you mean optimizer.lr"),
        ("optimiser.lr=3", "Did you mean optimizer.lr"),
        ("train.learning_rate=3", "Did you mean optimizer.lr"),
        ("max_new_tokens=3", "Did you mean generate.max_new_tokens"),
        ("model.lora.target_modules=[q_proj]", "Did you mean model.lora.targets"),
        ("train.gradient_accumulation_steps=4", "train.batch_size to the rows of a whole step"),
        *((f"{section}num_generations=4", r"Did you mean grpo\.group_size\?") for section in ("", "grpo.", "train.")),
        ("base_model=a/b", r"Did you mean model\.name\?"),
        ("train.push_to_hub=true", r"recipe\. Set output.hub="),
        ("model.lora=qlora", r"Set model\.lora=true model\.quantize=nf4"),
        ("adapter=qlora", r"Set model\.lora=true model\.quantize=nf4"),
        ("load_in_4bit=true", r"recipe\. Set model\.quantize=nf4"),
        ("lora.rank=4", r"Did you mean model\.lora\.rank\?"),
        ("training.batchSize=4", r"Did you mean train\.batch_size\?"),
        ("beta=1", r"Did you mean (?=.*\bdpo\.beta)(?=.*\bgrpo\.beta)"),
        ("optimizer.beta=1", r"Did you mean optimizer\.betas\?"),
        ("optimizer.gamma=1", r"recipe\. Those of its section are optimizer\.name"),
        ("optimizer.max_lr=1", r"recipe\. Those of its section"),
        ("train.data=rows.jsonl", r"recipe\. Those of its section"),
        ("tokenizer.bos_token=<s>", r"recipe\. Those of its section"),
        ("model.lora.pissa=true", r"recipe\. Those of its section are model\.lora\.rank"),
        ("neftune_noise_alpha=5", r"recipe\. The sections are model, "),
        (f"layout.tensor={10**30}", "layout.tensor is more than 1,048,576"),
        ("A plait has", "after --prompt"),
        ("train.steps=many", "train.steps is 'many'.*Try train.steps=100"),
        ("train.steps=true", "train.steps is 'True'"),
        ("train.batch_size=0", "greater than or equal to 1.*train.batch_size=8"),
        ("optimizer.lr=.nan", "optimizer.lr is 'nan'"),
        ("optimizer.warmup=2.5", "whole number of steps"),
        ("optimizer.min_lr=1", "above optimizer.lr"),
        ("optimizer.momentum=0.9", "optimizer.name=sgd"),
        ("train.precision=half", "'fp32', 'bf16', 'fp16' or 'fp64'"),
        ("layout.zero=4", "0, 1, 2 or 3"),
        ("model=gpt2", "model is a section.*model.name="),
        ("optimizer.betas=[0.9", "isn't YAML"),
        ("steps", "key=value"),
    ],
)
def test_a_bad_setting_is_refused_with_one_that_works(word, message):
    with pytest.raises(plait.Refusal, match=message):
        recipe(word)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"train:\n\tsteps: 3\n", r"recipe\.yaml, line 2"),
        (b"train: {steps: 3}\ntrain: {seed: 1}\n", "line 2: train is given twice"),
        ("train:\n  steps:\xa03\n".encode(), "train has a no-break space"),
        (b"- train\n", "is not a recipe"),
        (b'{"optimizer": {"type": "Adam"}, "zero_optimization": {"stage": 2}}', "plait convert"),
        (b"distributed_type: FSDP\n", "plait convert"),
        (b"# caf\xe9\n", "UTF-8"),
        (b"train: !!python/object/apply:os.getcwd []\n", "line 1"),
    ],
)
def test_a_bad_recipe_file_is_refused(tmp_path, content, message):
    (tmp_path / "recipe.yaml").write_bytes(content)
    with pytest.raises(plait.Refusal, match=message):
        recipe(base=tmp_path / "recipe.yaml")


def test_a_model_or_rows_in_the_recipes_place_are_refused_with_their_key(tmp_path):
    (rows := tmp_path / "rows.jsonl").write_text('{"text": "a"}\n')
    for base, remedy in [(rows, f"data.train={rows}"), (Path("some/gpt-3.1"), "model.name=some/gpt-3.1")]:
        with pytest.raises(plait.Refusal, match=re.escape(remedy)):
            read_recipe(base)


def test_other_trainers_names_lead_to_keys_that_exist():
    for key in {*key_aliases._ALIASES, *key_aliases._BY_FULL_KEY.values()}:
        assert key in recipe_schema().keys or key.removeprefix("generate.") in GenerationConfig().to_dict()


@pytest.mark.parametrize(
    ("words", "factors"),
    [
        (["schedule=constant", "warmup=4"], [0.25, 0.5, 0.75, 1, 1]),
        (["schedule=linear", "warmup=0.2"], [1, 1, 0.75, 0.5, 0.25]),
        (["schedule=linear", "lr=1", "min_lr=0.5"], [1, 0.9, 0.8, 0.7, 0.6]),
        ([], [1, 0.75, 0.25]),
        (["schedule=wsd"], [1] * 9 + [0.5]),
    ],
)
def test_schedules(words, factors):
    settings = recipe(*(f"optimizer.{word}" for word in words)).optimizer
    curve = LRSchedule.of(settings, len(factors))
    assert [curve.rate(settings, done) / settings.lr for done in range(len(factors))] == pytest.approx(factors)


def test_decay_skips_parameters_of_one_dimension():
    named = [(name, torch.nn.Parameter(torch.ones(shape))) for name, shape in (("weight", (1, 3)), ("bias", (3,)))]
    groups = make_optimizer(recipe("optimizer.weight_decay=0.1").optimizer, named).param_groups
    assert [(group["param_names"], group["weight_decay"]) for group in groups] == [
        (["weight"], 0.1),
        (["bias"], 0),
    ]


def test_the_manual_lists_every_key():
    manual = (Path(__file__).parents[2] / "docs/recipe.md").read_text().partition("## A run's folder")[0]
    keys = {f"{section}.{key}" for section, settings in recipe().model_dump().items() for key in settings}
    assert set(re.findall(r"^\| `(\w+\.\w+)`", manual, re.MULTILINE)) == keys


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90", 90),
        ("90s", 90),
        ("1.5h", 5400),
        ("1h30m", 5400),
        ("10 Minutes", 600),
        ("1:30:00", 5400),
        ("1-0:00:05", 86405),
    ],
)
def test_durations(text, seconds):
    assert parse_duration(read_recipe(None, ["model.name=m", f"train.time_limit={text}"]).train.time_limit) == seconds


@pytest.mark.parametrize(
    "word",
    [
        *(f"train.time_limit={text}" for text in ("0", "-5m", "30:00", "5 weeks", "5ms", "true", ".inf", "[1]")),
        *(f"output.save_every={text}" for text in ("0", "0.5", "soon", "false")),
    ],
)
def test_what_is_no_duration_is_refused(word):
    with pytest.raises(plait.Refusal, match=f"{word.partition('=')[0]} is .*duration"):
        read_recipe(None, ["model.name=m", word])
