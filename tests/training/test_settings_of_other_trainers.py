"""The settings that converted configs rely on, and that no comparison with TRL covers."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import plait
from plait.config.lora import Lora
from plait.models.adapters import Adapters
from tests.support.data import targets_of
from tests.support.models import save_with_tokenizer, tiny
from tests.support.objectives import write_rows
from tests.support.pictures import draw_picture
from tests.support.processors import save_toy
from tests.support.runs import PAIRS, as_arguments, command, metrics_of, small_run


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_with_tokenizer(tmp_path_factory.mktemp("model"), "llama", num_hidden_layers=4)


def printed(name, settings):
    return json.loads(command(name, *as_arguments(settings), "--json").stdout)


def test_only_the_last_reply_can_be_the_target(model, tmp_path):
    settings = small_run(model, tmp_path) | {"data.targets": "last_reply", "data.max_length": 128}
    chat = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abcd", strict=True)]
    write_rows(tmp_path / "rows.jsonl", [{"messages": chat}])
    labels = printed("preview", settings)["labels"]
    assert targets_of(AutoTokenizer.from_pretrained(model), labels) == ["d</s>"]


@pytest.mark.parametrize(("wanted", "held_out"), [(3, 3), (2000, 5)])
def test_a_number_of_rows_is_held_out_up_to_half(model, tmp_path, wanted, held_out):
    assert printed("eval", small_run(model, tmp_path) | {"data.eval": wanted})["rows"] == held_out


@pytest.mark.parametrize(("family", "layers"), [("llama", {"q_proj", "v_proj"}), ("gpt2", {"c_attn"})])
def test_pefts_default_layers_follow_the_models_type(family, layers):
    adapted = Adapters.of(Lora(targets=("peft-default",)), tiny(family)).layers
    assert {name.rpartition(".")[2] for name in adapted} == layers


@pytest.mark.parametrize(("word", "trained"), [("last-1", {3}), ("first-2", {0, 1}), ("spaced-2", {1, 3})])
def test_layers_are_frozen_by_their_place(model, tmp_path, word, trained):
    frozen = [f"layers-but-{word}", r"re:(?!.*\.\d+\.).*", "projector"]
    run = plait.train(small_run(model, tmp_path) | {"model.freeze": frozen, "train.steps": 1, "output.loggers": []})
    before, after = (AutoModelForCausalLM.from_pretrained(each).state_dict() for each in (model, run / "model"))
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert {int(name.split(".")[2]) for name in changed} == trained


def test_a_single_step_of_warm_up_trains(model, tmp_path):
    settings = {"optimizer.warmup": 0.1, "optimizer.warmup_from_zero": True, "train.steps": 1, "output.loggers": []}
    assert metrics_of(plait.train(small_run(model, tmp_path) | settings))[0]["lr"] == 1e-2


def scored(folder, prompt, completion):
    """Returns the log-probabilities over the vocabulary at each target, and those of the targets."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids, start = torch.tensor(tokenizer.encode(prompt + completion + "</s>")), len(tokenizer.encode(prompt))
    logprobs = (
        AutoModelForCausalLM.from_pretrained(folder)(ids[None]).logits[0, start - 1 : -1].log_softmax(-1).detach()
    )
    return logprobs, logprobs.gather(1, ids[start:, None])


def test_dft_adds_the_divergence_from_its_teacher(model, tmp_path):
    teacher = save_with_tokenizer(tmp_path / "teacher", "llama", num_hidden_layers=1)
    settings = {"train.objective": "dft", "dft.teacher": str(teacher), "dft.kl_weight": 0.5, "train.steps": 1}
    settings = small_run(model, tmp_path) | settings | {"output.loggers": []}
    write_rows(tmp_path / "rows.jsonl", PAIRS[1:2])
    (ours, targets), (theirs, _) = (scored(each, **PAIRS[1]) for each in (model, teacher))
    wanted = -(targets.exp() * targets).mean() + 0.5 * (theirs.exp() * (theirs - ours)).sum(1).mean()
    assert metrics_of(plait.train(settings))[0]["loss"] == pytest.approx(wanted.item(), rel=1e-4)


def test_orpo_can_leave_the_prompt_out(model, tmp_path):
    settings = {"train.objective": "orpo", "orpo.train_on_prompts": False, "train.steps": 1, "output.loggers": []}
    settings = small_run(model, tmp_path) | settings
    pairs = [{"prompt": pair["prompt"], "chosen": pair["completion"], "rejected": " no"} for pair in PAIRS[:2]]
    write_rows(tmp_path / "rows.jsonl", pairs)
    wanted = -sum(scored(model, **pair)[1].mean() for pair in PAIRS[:2]) / 2
    assert metrics_of(plait.train(settings))[0]["nll_loss"] == pytest.approx(wanted.item(), rel=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"train.objective": "dpo", "data.targets": "all"},
        {"data.transform": "a.py:f", "data.train": {"path": "c/d", "transform": "a.py:g"}},
    ],
)
def test_a_setting_without_effect_is_refused(model, tmp_path, settings):
    with pytest.raises(plait.Refusal, match="would have no effect"):
        plait.train(small_run(model, tmp_path) | settings)


def test_the_projector_is_frozen_by_that_word(tmp_path):
    settings = small_run(save_toy("llava", tmp_path / "toy"), tmp_path) | {"model.freeze": "projector"}
    draw_picture(path=tmp_path / "a.png")
    write_rows(tmp_path / "rows.jsonl", [{"images": ["a.png"], "prompt": "the cat", "completion": " sat"}])
    run = plait.train(settings | {"output.loggers": []})
    before, after = (load_file(each / "model.safetensors") for each in (tmp_path / "toy", run / "model"))
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed
    assert [name in changed for name in before if "projector" in name] == [False] * 4
