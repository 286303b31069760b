"""Every objective gives one result through a resume, and a user's own is written as the built-in ones are."""

import json
from unittest import mock

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import plait
from plait.training import setup
from tests.support.models import save_with_tokenizer
from tests.support.objectives import run_of, weights_of
from tests.support.parity import assert_bit_equal, on_ranks
from tests.support.runs import DROPOUT, as_arguments, command, deterministic_metrics, metrics_of

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("logging_as_it_was")]

OBJECTIVES = ["dpo", "reward", "ppo", "grpo", "distill"]


@pytest.mark.parametrize(
    ("objective", "lora"),
    [*((name, None) for name in OBJECTIVES), ("grpo", {}), ("dpo", {"train_also": "ln_f"})],
    ids=str,
)
def test_a_resumed_run_has_the_same_steps_and_the_first_reference(objective, lora, gpt2_folder, tmp_path):
    whole, broken = (run_of(objective, gpt2_folder, tmp_path / name) | {"model.lora": lora} for name in ("a", "b"))
    whole = plait.train(whole | {"train.steps": 4})
    plait.train(broken | {"train.steps": 2, "data.eval": broken["data.train"]})
    broken = plait.train(broken | {"train.steps": 4})
    without_evaluation = [
        {key: line[key] for key in line if "eval" not in key} for line in deterministic_metrics(broken)
    ]
    assert without_evaluation == deterministic_metrics(whole) != deterministic_metrics(broken)
    assert_bit_equal(weights_of(broken), weights_of(whole))


@pytest.mark.parametrize("objective", ["dpo", "reward", "ppo", "grpo"])
def test_dropout_is_off(objective, gpt2_folder, tmp_path):
    plain, dropping = (
        plait.train(run_of(objective, gpt2_folder, tmp_path / name) | {"train.steps": 1, "model.config": config})
        for name, config in (("a", {}), ("b", DROPOUT))
    )
    assert deterministic_metrics(dropping) == [pytest.approx(line, abs=1e-9) for line in deterministic_metrics(plain)]


def test_with_lora_the_reference_is_the_policy(gpt2_folder, tmp_path, monkeypatch):
    built, build = [], setup.build_engine
    monkeypatch.setattr(setup, "build_engine", lambda *args: built.append(build(*args)) or built[-1])
    first, *_, last = metrics_of(plait.train(run_of("dpo", gpt2_folder, tmp_path) | {"model.lora.rank": 2}))
    assert (len(built), first["chosen_reward"]) == (1, 0)
    assert last["chosen_reward"] > last["rejected_reward"]


@pytest.mark.sweep
def test_the_reference_is_sharded_like_the_policy(gpt2_folder, tmp_path):
    def layouts():
        built, build = [], setup.build_engine
        with mock.patch.object(setup, "build_engine", lambda *args: built.append(build(*args)) or built[-1]):
            plait.train(run_of("dpo", gpt2_folder, tmp_path) | {"layout.zero": 3})
        return [(engine.layout.data, engine.layout.zero) for engine in built]

    assert on_ranks(2, layouts) == [(2, 3), (2, 3)]


def test_a_student_comes_nearer_to_its_teacher(gpt2_folder, tmp_path):
    settings = {"train.steps": 13, "optimizer.lr": 1e-3}  # at the usual rate Adam spikes, in a plain loop too
    first, *_, last = metrics_of(plait.train(run_of("distill", gpt2_folder, tmp_path) | settings))
    assert last["loss"] < 0.8 * first["loss"]
    assert last["kl"] == pytest.approx(last["loss"])


OWN = """
import plait

class Counting(plait.Objective):
    state = 0

    def __init__(self, setup, by=1):
        self.engine, self.by = setup.policy(), by

    def step(self, batch):
        self.state += self.by
        result = super().step(batch)
        result.metrics["counted"] = self.state
        return result

class Engineless(plait.Objective):
    def __init__(self, setup):
        pass

class Broken(plait.Objective):
    def __init__(self, setup):
        {}["key"]

def function():
    pass
"""


def test_an_objective_keeps_its_state(gpt2_folder, tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    settings = run_of("sft", gpt2_folder, tmp_path) | {"train.objective": f"{tmp_path}/own.py:Counting"}
    for steps in (2, 3):
        run = plait.train(settings | {"train.steps": steps, "objective.by": 5})
    assert [line["counted"] for line in metrics_of(run)] == [5, 10, 15]
    with pytest.raises(plait.Refusal, match=r"objective\.by was 5 and is null"):
        plait.train(settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train.objective": "own.py:Counting", "objective.bye": 1}, r"'bye'.*it takes objective\.by\."),
        ({"train.objective": "own.py:Engineless"}, r"self\.engine = setup\.policy\(\)"),
        ({"train.objective": "own.py:Broken"}, r"own\.py, line 22: KeyError"),
        ({"train.objective": "own.py:function"}, r"derives from plait\.Objective"),
        ({"train.objective": "own.py:Count"}, r"has no class Count\. It defines: Counting"),
        ({"train.objective": "DPO"}, r"one of sft, dft, distill, dpo"),
        ({"objective": "dpo"}, r"Set train\.objective=dpo"),
        ({"train.objective": "dpo"}, r"line 1: the row has 'prompt', 'completion'\. It needs `prompt`, `chosen`"),
        ({"train.objective": "ppo"}, r"ppo\.reward is required"),
        ({"grpo.num_generations": 4}, r"Did you mean grpo\.group_size"),
        ({"grpo.sapo_temperature": 1}, r"Those of its section are .*grpo\.reward, "),
        ({"grpo.group_size": 1}, r"Try grpo\.group_size=8"),
        ({"grpo.reward": [{"name": "a", "wait": 2}]}, r"grpo\.reward takes a classifier's"),
        ({"model.lora.rnk": 4}, r"Did you mean model\.lora\.rank"),
        ({"model.lora.rank": 0.5}, r"Try model\.lora\.rank=8"),
        ({"model.lora.targets": "query"}, r"matches no linear layer"),
    ],
)
def test_refusals(settings, message, gpt2_folder, tmp_path, monkeypatch):
    (tmp_path / "own.py").write_text(OWN)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(plait.Refusal, match=message):
        plait.train(run_of("sft", gpt2_folder, tmp_path) | settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("lora", [False, True])
def test_generating_from_a_run(lora, gpt2_folder, tmp_path):
    run = plait.train(run_of("sft", gpt2_folder, tmp_path) | {"model.lora": lora, "train.steps": 30})
    assert command("export", run, tmp_path / "merged", "--merge").exit_code == 0
    prompts = ["--prompt", "the cat sat", "--prompt", "\x1b[31m=", "generate.max_new_tokens=12"]
    lines = [json.loads(line) for line in command("generate", run, *prompts, "--json").stdout.splitlines()]
    hf_model = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    tokenizer = AutoTokenizer.from_pretrained(run / "model")
    for line in lines:
        ids = tokenizer(line["prompt"], return_tensors="pt").input_ids
        assert line["tokens"] == hf_model.generate(ids, max_new_tokens=12)[0, ids.shape[1] :].tolist()
        assert line["text"] == tokenizer.decode(line["tokens"], skip_special_tokens=True)
    shown = command("generate", *as_arguments({"model.name": str(tmp_path / "merged")}), *prompts).stdout
    assert shown.startswith("the cat sat" + lines[0]["text"][:4]) and "\n\n\\x1b[31m=" in shown
    assert "There is no prompt" in command("generate", run).stderr
    short = ["generate", run, "--prompt", "the cat sat", "generate.max_new_tokens=1"]
    assert "The limit of 1 new token" in command(*short, "generate.eos_token_id=[]").stderr
    assert "cut off" not in command(*short, f"generate.eos_token_id={lines[0]['tokens'][0]}").stderr


@pytest.mark.parametrize(("lora", "message"), [(True, "aren't those that it was trained on"), (False, "the reference")])
def test_other_weights_under_the_models_name_are_refused(lora, message, tmp_path):
    settings = run_of("dpo", save_with_tokenizer(tmp_path / "base"), tmp_path) | {"model.lora": lora}
    run = plait.train(settings | {"train.steps": 1})
    save_with_tokenizer(tmp_path / "base", seed=1)
    with pytest.raises(plait.Refusal, match=message):
        plait.train(settings)
    assert command("export", run, tmp_path / "merged", "--merge").exit_code == (2 if lora else 0)
