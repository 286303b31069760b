"""Loaded by the code in its model card, an export gives the run's numbers, and stops where the run's samples stop."""

import json
import re
import shutil

import pytest
import torch
from torch.nn.functional import cross_entropy, logsigmoid
from transformers import AutoTokenizer

import plait
from plait.training.setup import Setup
from tests.support.marks import sweep_except
from tests.support.models import save_with_tokenizer
from tests.support.runs import command, metrics_of

pytestmark = pytest.mark.usefixtures("logging_as_it_was")

TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role[0] }}|{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>a|{% endif %}"
)
SPECIAL_TOKENS = ["<|start|>", "<|end|>"]
PROMPTS = [[{"role": "user", "content": "the cat" + " sat" * row}] for row in range(4)]
CHOSEN, REJECTED = ([{"role": "assistant", "content": text}] for text in ("yes", "no mat."))
REWARD = "def short(completions, **_):\n    return [-len(str(text)) for text in completions]\n"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Bases whose tokenizer has the special tokens but no template, as SmolLM2's has; and a chat model's tokenizer."""
    folder = tmp_path_factory.mktemp("bases")
    for name, family in (("tied", "llama"), ("untied", "mistral")):
        tokenizer = AutoTokenizer.from_pretrained(save_with_tokenizer(folder / name, family))
        tokenizer.add_tokens(SPECIAL_TOKENS, special_tokens=True)
        tokenizer.add_tokens([f"<{number}>" for number in range(301 - len(tokenizer))])
        tokenizer.save_pretrained(folder / name)
    tokenizer.chat_template, tokenizer.eos_token = TEMPLATE, "<|end|>"
    tokenizer.save_pretrained(folder / "chat")
    return folder


def recipe_for(objective, change, folders, folder):
    changes = {
        "nothing": {},
        "borrowed": {"tokenizer.name": str(folders / "chat")},
        "tokens": {
            "model.name": str(folders / "untied"),
            "tokenizer.add_tokens": ["<|go|>", "<|halt|>"],
            "tokenizer.chat_template": TEMPLATE.replace("start", "go").replace("<|end|>", "<|halt|>"),
        },
        "stop": {"tokenizer.eos_token": "<|end|>"},
        "config": {"model.config.rms_norm_eps": 0.1},
        "fresh": {"model.pretrained": False},
    }
    rows = {
        "sft": [{"messages": prompt + CHOSEN} for prompt in PROMPTS],
        "dpo": [{"prompt": prompt, "chosen": CHOSEN, "rejected": REJECTED} for prompt in PROMPTS],
    }
    own = rows.get("dpo" if objective == "reward" else objective, [{"prompt": prompt} for prompt in PROMPTS])
    (file := folder / f"{objective}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in own))
    (folder / "reward.py").write_text(REWARD)
    recipe = {"model.name": str(folders / "tied"), "data.train": str(file), "output.dir": str(folder / objective)}
    recipe |= {"train.objective": objective, "train.steps": 2, "train.device": "cpu", "optimizer.lr": 1e-2}
    if objective in ("grpo", "ppo"):
        recipe |= {f"{objective}.reward": f"{folder / 'reward.py'}:short", "generate.max_new_tokens": 4}
    else:
        recipe["data.eval"] = str(file)
    return recipe | {"output.loggers": []} | changes[change]


@pytest.fixture
def train(monkeypatch):
    """Runs a recipe in this process, and returns the run's folder and its engine."""
    engines, policy = [], Setup.policy
    monkeypatch.setattr(
        Setup, "policy", lambda *args, **options: engines.append(policy(*args, **options)) or engines[-1]
    )
    return lambda recipe: (plait.train(recipe), engines[-1])


def as_the_card_says(folder):
    (code,) = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)
    exec(code.replace("path/to/this/folder", str(folder)), names := {})
    return names["model"].eval(), names["tokenizer"]


def ids_of(tokenizer, chat, **options):
    return tokenizer.apply_chat_template(chat, return_tensors="pt", **options)["input_ids"]


@torch.no_grad()
def reply_losses(model, tokenizer, prompt, reply):
    ids, start = ids_of(tokenizer, prompt + reply), ids_of(tokenizer, prompt, add_generation_prompt=True).shape[1]
    return cross_entropy(model(ids).logits[0, start - 1 : -1], ids[0, start:], reduction="none")


@torch.no_grad()
def assert_is_the_run(folder, run, engine, objective):
    (model, tokenizer), last = as_the_card_says(folder), metrics_of(run)[-1]
    if objective == "reward":
        tokenizer_options = {"padding": True, "return_tensors": "pt"}
        chosen, rejected = (
            model(**tokenizer.apply_chat_template([prompt + reply for prompt in PROMPTS], **tokenizer_options)).logits
            for reply in (CHOSEN, REJECTED)
        )
        assert (chosen - rejected).mean().item() == pytest.approx(last["eval_margin"], abs=1e-4)
        assert -logsigmoid(chosen - rejected).mean().item() == pytest.approx(last["eval_loss"], abs=1e-4)
        return
    if objective == "sft":
        losses = torch.cat([reply_losses(model, tokenizer, prompt, CHOSEN) for prompt in PROMPTS])
        assert losses.mean().item() == pytest.approx(last["eval_loss"], abs=1e-4)
    ids = ids_of(tokenizer, PROMPTS[1] + REJECTED)
    live = engine.score({"input_ids": ids}, lambda out, rows: out.logits)
    torch.testing.assert_close(model(ids).logits, live, rtol=0, atol=1e-4)
    # The special token that ends a turn is made to come third.
    prompt, end = ids_of(tokenizer, PROMPTS[0], add_generation_prompt=True), ids[0, -1].item()
    options = {"do_sample": False, "max_new_tokens": 8}
    options["prefix_allowed_tokens_fn"] = lambda _, so_far: [end] if len(so_far) == prompt.shape[1] + 2 else [9, 10]
    stock = model.generate(input_ids=prompt, **options)
    assert stock.shape[1] == prompt.shape[1] + 3
    assert torch.equal(stock, engine.generate(prompt, **options))


CASES = [
    (objective, tuning, change)
    for objective in ("sft", "dpo", "reward", "grpo", "ppo")
    for tuning in ("lora", "full")
    for change in ("nothing", "borrowed", "tokens", *("stop", "config", "fresh") * (tuning == "lora"))
]
QUICK = [
    *(case for case in CASES if case[:2] == ("sft", "lora") and case[2] != "nothing"),
    *(("dpo", "lora", "tokens"), ("reward", "lora", "borrowed"), ("reward", "full", "nothing")),
    *(("grpo", "full", "tokens"), ("ppo", "lora", "borrowed")),
]


@pytest.mark.parametrize("case", sweep_except(CASES, *QUICK), ids="-".join)
def test_an_export_is_the_model_that_was_trained(case, train, folders, tmp_path):
    objective, tuning, change = case
    run, engine = train(recipe_for(objective, change, folders, tmp_path) | {"model.lora": tuning == "lora"})
    assert (run / "model/adapter_config.json").exists() == (tuning == "lora" and change not in ("config", "fresh"))
    assert command("export", run, tmp_path / "again", *["--merge"] * (change == "tokens")).exit_code == 0
    for folder in (run / "model", tmp_path / "again"):
        assert_is_the_run(folder, run, engine, objective)


@pytest.mark.parametrize("change", sweep_except(["tokens", "borrowed"], "tokens"))
def test_dpo_goes_on_from_an_adapter_with_no_further_settings(change, train, folders, tmp_path):
    first = recipe_for("sft", change, folders, tmp_path)
    adapter = plait.train(first | {"model.lora": True}) / "model"
    second = {"model.name": first["model.name"], "model.lora.adapter": str(adapter)}
    run, engine = train(recipe_for("dpo", "nothing", folders, tmp_path) | second)
    assert metrics_of(run)[0]["loss"] == pytest.approx(0.693147, abs=1e-5)
    assert_is_the_run(run / "model", run, engine, "dpo")
    (before, own), (after, tokenizer) = as_the_card_says(adapter), as_the_card_says(run / "model")
    assert (tokenizer.chat_template, tokenizer.eos_token) == (own.chat_template, own.eos_token)
    assert after.generation_config.eos_token_id == before.generation_config.eos_token_id
    gains = [
        sum(
            (reply_losses(before, own, own_prompt, reply) - reply_losses(after, own, own_prompt, reply)).sum()
            for own_prompt in PROMPTS
        )
        for reply in (CHOSEN, REJECTED)
    ]
    measured = [metrics_of(run)[-1][f"eval_{side}_reward"] for side in ("chosen", "rejected")]
    assert [0.1 * gain.item() / len(PROMPTS) for gain in gains] == pytest.approx(measured, abs=1e-4)


def test_a_short_run_at_the_default_rate_learns_its_stop_token(folders, tmp_path):
    recipe = recipe_for("sft", "borrowed", folders, tmp_path) | {"model.lora": True, "train.steps": 20}
    del recipe["optimizer.lr"]
    run = plait.train(recipe)
    model, tokenizer = as_the_card_says(run / "model")
    assert metrics_of(run)[0]["lr"] == 2e-5
    for prompt in PROMPTS:
        ids = ids_of(tokenizer, prompt + CHOSEN)
        assert torch.equal(model.generate(input_ids=ids[:, :-1], max_new_tokens=4, do_sample=False), ids)


def test_a_whole_model_takes_the_place_of_an_adapter_that_left_something_out(folders, tmp_path):
    plait.Engine(folders / "tied", lora={}, config={"attention_dropout": 0.1}, device="cpu").export(tmp_path)
    assert (tmp_path / "adapter_config.json").exists()
    plait.Engine(folders / "tied", lora={}, config={"vocab_size": 320}, device="cpu").export(tmp_path)
    assert [file.name for file in tmp_path.glob("*.safetensors")] == ["model.safetensors"]
    assert not (tmp_path / "adapter_config.json").exists()


def test_the_tokenizer_of_an_earlier_export_is_replaced_and_the_users_own_only_on_request(folders, tmp_path):
    def exported(**options):
        plait.Engine(folders / "tied", device="cpu", **options).export(tmp_path)
        tokenizer = AutoTokenizer.from_pretrained(tmp_path)
        return tokenizer.eos_token, tokenizer.chat_template

    chat, plain = (AutoTokenizer.from_pretrained(folders / name) for name in ("chat", "tied"))
    assert exported() == ("</s>", None)
    assert exported(tokenizer=chat) == ("<|end|>", TEMPLATE)
    assert exported() == ("</s>", None)
    shutil.copytree(folders / "chat", tmp_path, dirs_exist_ok=True)
    assert exported() == exported() == ("<|end|>", TEMPLATE)
    assert exported(tokenizer=plain) == ("</s>", None)
