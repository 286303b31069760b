"""`tokenizer.chat_template` as `chatml` or as a model: its tokens are added, train, and end a turn."""

import json
import shutil

import pytest
from peft import AutoPeftModelForCausalLM
from transformers import AddedToken, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import plait
from plait.data.chats.calls import CallFormat
from plait.data.chats.named import NamedTemplate
from plait.data.chats.plain_tools import add_plain_tools
from plait.data.chats.template import ChatTemplate
from plait.training.api import start_evaluation, start_generation, start_preparation
from plait.training.recipes import read_recipe
from plait.training.run.resume import read_trained_recipe
from tests.data.test_chats import chat
from tests.data.test_published_templates import CHATS, KNOWN, SOURCES, SPECIAL_TOKEN, TOOLS
from tests.support.data import dataset_rows, targets_of
from tests.support.marks import slow_except, sweep_except
from tests.support.models import save_tokenizer
from tests.support.objectives import write_rows
from tests.support.pictures import draw_picture
from tests.support.processors import open_processor, save_toy
from tests.support.runs import assert_same_run, command, metrics_of

OTHER = (
    "{{ bos_token + '' }}{% for m in messages %}{{ '<|' + m.role + '|>' + m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}{# <think> #}"
)
ROLES = ["<|system|>", "<|user|>", "<|assistant|>"]


def save_other(folder, template=OTHER, tokens=(*ROLES, "<|end|>", "<|unused|>")):
    save_tokenizer(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder, bos_token="<s>", chat_template=template)
    tokenizer.add_tokens([AddedToken(token, special=True) for token in tokens])
    tokenizer.add_tokens(["<think>", "role", "  "])
    tokenizer.save_pretrained(folder)
    return folder


def prepared(model, folder, rows, template, *words):
    settings = {"model.name": model, "data.train": write_rows(folder / "rows.jsonl", rows)}
    recipe = read_recipe(settings, [f"tokenizer.chat_template={template}", *words])
    dataset, tokenizer = start_preparation(recipe, is_strict=True)
    return dataset_rows(dataset), tokenizer


def test_chatml_is_the_usual_text(gpt2_folder, tmp_path):
    rows = [{"messages": [{"role": "system", "content": "s"}, *chat("a", "yes", "b", "no")]}]
    ((ids, labels),), tokenizer = prepared(gpt2_folder, tmp_path, rows, "chatml")
    usual = "".join(f"<|im_start|>{each['role']}\n{each['content']}<|im_end|>\n" for each in rows[0]["messages"])
    assert tokenizer.apply_chat_template(rows[0]["messages"], tokenize=False) == usual
    assert ids == tokenizer.encode(usual)
    assert targets_of(tokenizer, labels) == ["yes<|im_end|>", "no<|im_end|>"]
    assert len(tokenizer) == len(AutoTokenizer.from_pretrained(gpt2_folder)) + 2


def test_chatml_has_tools_and_reasoning(gpt2_folder, tmp_path):
    rows = [{"messages": [{"role": "system", "content": "s"}, *CHATS["agent"][:4]], "tools": TOOLS}]
    template = NamedTemplate.open("chatml", False)
    template.apply(tokenizer := AutoTokenizer.from_pretrained(gpt2_folder))
    text = ChatTemplate(tokenizer).render(rows[0]["messages"], {"tools": TOOLS})
    call = '<think>Own1</think><tool_call>{"name": "weather", "arguments": {"city": "Own2"}}</tool_call><|im_end|>'
    assert text.startswith(f"<|im_start|>system\ns\n\nYou can call these tools:\n{json.dumps(TOOLS[0])}\n")
    assert text.count("system") == 1
    assert f"assistant\n{call}\n<|im_start|>tool\nGiven2<|im_end|>" in text
    assert not add_plain_tools(tokenizer)
    prompt = tokenizer.apply_chat_template(chat("a"), add_generation_prompt=True, return_dict=False)
    reply = CallFormat(tokenizer, None, TOOLS).parse(prompt, tokenizer.encode(call), has_stop=True)
    assert reply["tool_calls"][0]["function"] == {"name": "weather", "arguments": {"city": "Own2"}}


def test_only_the_marks_that_a_models_template_writes_become_tokens(gpt2_folder, tmp_path):
    other = save_other(tmp_path / "other")
    ((ids, labels),), tokenizer = prepared(gpt2_folder, tmp_path, [{"messages": chat("a", "yes")}], other)
    own = AutoTokenizer.from_pretrained(gpt2_folder).get_vocab()
    assert tokenizer.get_vocab().keys() - own.keys() == {*ROLES, "<|end|>", "<think>"}
    assert tokenizer.decode(ids) == "<|user|>a<|end|><|assistant|>yes<|end|>"  # and no BOS
    assert targets_of(tokenizer, labels) == ["yes<|end|>"]
    assert tokenizer.decode(tokenizer.encode("<think>a<|end|>"), skip_special_tokens=True) == "<think>a"


@pytest.mark.parametrize("name", sweep_except(KNOWN, "llama3_1"))
def test_published_templates_write_and_stop_as_in_their_own_models(gpt2_folder, tmp_path, name):
    stops, chats = KNOWN[name]
    other = save_other(tmp_path, SOURCES[name], sorted({*SPECIAL_TOKEN.findall(SOURCES[name]), *stops}))
    NamedTemplate.open(str(other), False).apply(tokenizer := AutoTokenizer.from_pretrained(gpt2_folder))
    theirs = AutoTokenizer.from_pretrained(other)
    assert stops <= set(ChatTemplate(tokenizer).stop_tokens)
    for messages in (CHATS[each] for each in chats):
        own, expected = (ChatTemplate(each).render(messages, {}) for each in (tokenizer, theirs))
        assert own == expected.removeprefix("<s>")
        assert set(SPECIAL_TOKEN.findall(own.replace("think>", ""))) <= tokenizer.get_added_vocab().keys()


@pytest.mark.parametrize("lora", slow_except([False, True], True))
def test_a_base_model_learns_chatml_and_its_export_stops(gpt2_folder, tmp_path, lora):
    rows = write_rows(tmp_path / "chats.jsonl", [{"messages": chat("a", "yes")}])
    settings = {"model.name": gpt2_folder, "model.lora": lora, "tokenizer.chat_template": "chatml", "data.train": rows}
    settings |= {"train.steps": 40, "train.device": "cpu", "optimizer.lr": 0.02, "output.loggers": []}
    run = plait.train(settings | {"output.dir": tmp_path / "run"})
    tokenizer = AutoTokenizer.from_pretrained(run / "model")
    tuned = (AutoPeftModelForCausalLM if lora else AutoModelForCausalLM).from_pretrained(run / "model")
    tuned.generation_config = GenerationConfig.from_pretrained(run / "model")
    prompt = tokenizer.apply_chat_template(chat("a"), add_generation_prompt=True, return_tensors="pt")
    new = tuned.generate(**prompt, max_new_tokens=20)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(new) == "yes<|im_end|>"
    assert start_generation(read_trained_recipe(run, ["train.device=cpu"])[0], ["a"], True)[0]["text"] == "yes"


def test_a_run_needs_the_other_model_only_at_its_start(gpt2_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    other = save_other(tmp_path / "models/other")
    rows = write_rows(tmp_path / "chats.jsonl", [{"messages": chat(letter, "yes")} for letter in "abcdef"])
    settings = {"model.name": gpt2_folder, "tokenizer.chat_template": "models/other", "data.train": rows}
    settings |= {"data.eval": 0.3, "train.device": "cpu", "optimizer.schedule": "constant", "output.loggers": []}
    settings |= {"train.eval_every": 1}
    whole = plait.train(settings | {"train.steps": 3, "output.dir": "whole"})
    plait.train(settings | {"train.steps": 1, "output.dir": "run"})
    save_other(other, OTHER.replace("<|end|>", "<|unused|>"))
    plait.train(settings | {"train.steps": 2, "output.dir": "run"})
    shutil.rmtree(other)
    run = plait.train(settings | {"train.steps": 3, "output.dir": "run"})
    assert_same_run(run, whole)
    loss = start_evaluation(*read_trained_recipe(run, ["train.device=cpu"]))["loss"]
    assert loss == pytest.approx(metrics_of(run)[-1]["eval_loss"])
    assert "<|end|>" in command("preview", run).stdout


@pytest.mark.parametrize("template", slow_except(["chatml", "other"], "chatml"))
def test_images(tmp_path, template):
    model, picture = save_toy("qwen2_5_vl", tmp_path / "toy"), draw_picture(0, (32, 24), tmp_path / "a.png")
    image = "<|vision_start|><|image_pad|><|vision_end|>"
    expected = f"<|im_start|>user\n{image}a<|im_end|>\n<|im_start|>assistant\nyes<|im_end|>\n"
    if template == "other":  # only its processor's template has images
        template, expected = save_other(tmp_path / "other"), f"<|user|>{image}a<|end|><|assistant|>yes<|end|>"
        parts = f"(m.content if m.content is string else '{image}' * (m.content | length - 1) + m.content[-1].text)"
        (template / "chat_template.json").write_text(json.dumps({"chat_template": OTHER.replace("m.content", parts)}))
    messages = chat([{"type": "image"}, {"type": "text", "text": "a"}], "yes")
    rows = write_rows(tmp_path / "rows.jsonl", [{"messages": messages, "images": ["a.png"]}])
    settings = {"model.name": model, "tokenizer.chat_template": template, "data.train": rows, "train.device": "cpu"}
    ((ids, _),) = dataset_rows(start_preparation(read_recipe(settings), is_strict=True)[0])
    run = plait.train(settings | {"output.dir": tmp_path / "run", "output.loggers": []})
    tokenizer, processor = AutoTokenizer.from_pretrained(run / "model"), open_processor(run / "model")
    assert tokenizer.apply_chat_template(messages, chat_template=processor.chat_template, tokenize=False) == expected
    assert ids == tokenizer.encode(expected.replace("<|image_pad|>", *processor.expand([picture.size])))


def test_what_is_here_comes_before_a_name(tmp_path, monkeypatch):
    def parsed(value):
        return read_recipe({"model.name": "a/b", "tokenizer.chat_template": value}).tokenizer.chat_template

    monkeypatch.chdir(tmp_path)
    assert [parsed("chatml"), parsed("Qwen/Qwen2.5-0.5B")] == ["chatml", "Qwen/Qwen2.5-0.5B"]
    (tmp_path / "chatml").mkdir()
    (tmp_path / "chatml/mine").touch()
    assert [parsed("chatml"), parsed("chatml/mine")] == ["chatml", f"{tmp_path}/chatml/mine"]
    shutil.rmtree("chatml")
    (tmp_path / "chatml").touch()
    assert parsed("chatml") == f"{tmp_path}/chatml"


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("ChatML", "No such file.* Did you mean chatml"),
        ("llama3", "No such file.* It takes chatml, a model's folder or its hub name"),
        ("templates/mine.jinja", "mine.jinja can't be read: No such file"),
        ("base", "base is a model without a chat template"),
        ("run", "no model with a tokenizer. Give .*run/model"),
        ("nobody/nothing", "chat_template=nobody/nothing is no file, and no model that can be read"),
    ],
)
def test_mistyped_names(gpt2_folder, tmp_path, monkeypatch, value, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    save_tokenizer(tmp_path / "base")
    save_tokenizer(tmp_path / "run/model")
    with pytest.raises(plait.Refusal, match=message):
        prepared(gpt2_folder, tmp_path, [{"messages": chat("a", "b")}], value)
