"""What a chat's row holds is trained on as it was meant, or refused by name."""
# ruff: noqa: RUF001

import json
from datetime import date, timedelta

import pytest
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer
from typer.testing import CliRunner

import plait
from plait.cli.app import app
from plait.cli.preview import print_preview
from plait.errors import Undecided
from plait.training.api import start_generation
from plait.training.rl.rewards.classifier import RewardClassifier
from plait.training.run.resume import read_trained_recipe
from tests.data.test_published_templates import FOLDER, TOOLS, calls, inline, reply, result, user
from tests.support.data import dataset_rows, read_rows, targets_of
from tests.support.models import save_with_tokenizer
from tests.support.objectives import write_rows

END = "<｜end▁of▁sentence｜>"
SPECIAL_TOKENS = [
    END,
    "<|im_end|>",
    "<|user|>",
    "<|assistant|>",
    "<|observation|>",
    "<|end|>",
    "<|return|>",
    "<|eot_id|>",
]
UNMARKED = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = save_with_tokenizer(tmp_path_factory.mktemp("chat"), n_positions=2048)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(SPECIAL_TOKENS, special_tokens=True)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def tokenizer(model):
    return AutoTokenizer.from_pretrained(model)


@pytest.fixture
def dataset(model, tmp_path):
    def dataset(template, rows, *words):
        template = template if "{" in template else FOLDER / f"{template}.jinja"
        rows = [row if isinstance(row, dict) else {"messages": row} for row in rows]
        return read_rows(model, tmp_path / "chats.jsonl", rows, f"tokenizer.chat_template={template}", *words)

    return dataset


@pytest.fixture
def targets(dataset, tokenizer):
    return lambda *given: [targets_of(tokenizer, labels) for _, labels in dataset_rows(dataset(*given))]


@pytest.fixture
def texts(dataset, tokenizer):
    return lambda *given: [tokenizer.decode(ids) for ids, _ in dataset_rows(dataset(*given))]


def with_arguments(arguments):
    return [user(1), calls(1, tool_calls=[{"type": "function", "function": {"name": "f", "arguments": arguments}}])]


@pytest.mark.parametrize(
    ("template", "target"),
    [
        ("qwen2_5", '<tool_call>\n{"name": "f", "arguments": {"city": "Åre"}}\n</tool_call><|im_end|>'),
        ("deepseekv3_v5", f'f<｜tool▁sep｜>{{"city": "Åre"}}<｜tool▁call▁end｜><｜tool▁calls▁end｜>{END}'),
    ],
)
def test_arguments_as_json_text_give_the_tokens_of_the_mapping(dataset, tokenizer, template, target):
    forms = {"city": "Åre"}, '{"city":"\\u00c5re"}', json.dumps('{"city": "Åre"}')
    first, *others = dataset_rows(dataset(template, map(with_arguments, forms)))
    assert others == [first] * 2
    assert targets_of(tokenizer, first[1])[0].endswith(target)


def test_thoughts_that_the_template_strips_follow_its_generation_prompt(texts, targets):
    forms = inline(1), reply(1, reasoning_content="Own2"), reply(1, content="Own2\n</think>\n\nOwn1")
    parts = reply(1, content=[{"type": "thinking", "thinking": "Own2"}, {"type": "text", "text": "Own1"}])
    given = "deepseek_r1_distill", [[user(1), own] for own in (*forms, parts)]
    assert texts(*given) == [f"<｜User｜>Given1<｜Assistant｜><think>\nOwn2\n</think>\n\nOwn1{END}"] * 4
    assert targets(*given) == [[f"Own2\n</think>\n\nOwn1{END}"]] * 4


def test_earlier_thoughts_stay_in_targets_and_leave_the_history(texts, targets):
    chat = [user(1), inline(1), user(2), inline(3)]
    assert targets("qwen3", [chat]) == [[f"{own['content']}<|im_end|>" for own in chat[1::2]]]
    (text,) = texts("qwen3", [{"prompt": chat[:3], "completion": chat[3:]}])
    assert ("Own2" in text, "Own4" in text) == (False, True)


def test_replies_that_are_marked_are_no_targets(targets):
    flags = [
        ("loss", False),
        ("loss", 0),
        ("loss_mask", 0),
        ("step_loss_mask", 0),
        ("trainable", False),
        ("Weight", "0"),
    ]
    rows = [[user(1) | {key: 1}, reply(1, **{key: off}), user(2), reply(2, **{key: True})] for key, off in flags]
    assert targets("qwen2_5", rows) == [["Own2<|im_end|>"]] * len(flags)


@pytest.mark.parametrize(
    ("template", "row", "names", "left"),
    [
        ("smollm2", {"messages": [user(1), calls(2), result(2), reply(3)], "tools": TOOLS}, ["tool_calls", "tools"], 1),
        ("qwen2", [user(1), reply(3, reasoning="Own2")], ["reasoning"], 1),
        ("qwen2", [user(1) | {"name": "Ada"}, reply(3, weight=0.5)], ["name", "weight"], 1),
        ("llama3_1", [user(1), calls(2, content="Own1"), result(2), reply(3)], ["content_with_calls"], 2),
        ("gptoss", [user(1), calls(1, 2), result(1), reply(3)], ["parallel_tool_calls"], 2),
        ("gptoss", [user(1), {"role": "system", "content": "Given2"}, reply(3)], ["system_messages"], 1),
        ("deepseekv3_v5", [user(1), inline(3)], ["think"], 1),
        (
            "qwen2",
            {"messages": [user(1), reply(3)], "chat_template_kwargs": {"documents": [{"text": "a"}]}},
            ["documents"],
            1,
        ),
    ],
)
def test_what_a_template_leaves_out_is_refused_until_it_is_ignored(targets, template, row, names, left):
    setting = f"data.columns.ignore=[{','.join(names)}]"
    with pytest.raises(Undecided, match="line 1: the chat template leaves out") as refusal:
        targets(template, [row])
    assert (refusal.value.leaving_out["ignore"], setting in str(refusal.value)) == (names, True)
    (found,) = targets(template, [row], setting)
    assert (len(found), "Own3" in found[-1]) == (left, True)


def test_a_messages_metadata_passes_unless_it_may_mark_a_reply(targets):
    logged = {"id": "m-1", "timestamp": "2025-03-04T10:00:00Z", "language": "English", "toxic": False}
    assert targets("qwen2", [[user(1) | logged, reply(1, **logged)]]) == [["Own1<|im_end|>"]]
    with pytest.raises(Undecided, match="the `masked` of message 2"):
        targets("qwen2", [[user(1), reply(1, masked=True)]])


@pytest.mark.parametrize(("template", "end"), [("qwen3", "A \n<|im_end|></s>"), ("gptoss", "A \n</s>")])
def test_tags_that_are_no_tokens_are_targets_whole_or_not_at_all(tmp_path, template, end):
    rows = [{"messages": [user(1), reply(1, content="\nA \n"), user(2), reply(2)]}]
    folder = save_with_tokenizer(tmp_path / "model", n_positions=1024)
    words = [f"tokenizer.chat_template={FOLDER / template}.jinja"]
    ((_, labels),) = dataset_rows(read_rows(folder, tmp_path / "rows.jsonl", rows, *words))
    assert targets_of(AutoTokenizer.from_pretrained(folder), labels)[0].endswith(end)


def test_prompts_are_held_to_the_same_rule(dataset):
    with pytest.raises(Undecided, match="the row's `tools`"):
        dataset("smollm2", [{"prompt": [user(1)], "tools": TOOLS}], "train.objective=grpo", "grpo.reward=unused")


def test_a_result_among_the_parts_of_a_reply_is_refused(dataset):
    with pytest.raises(plait.Refusal, match="a part of type 'tool_result'"):
        dataset("qwen3", [[user(1), reply(1, content=[{"type": "tool_result", "text": "Given2"}])]])


def test_a_result_that_a_user_passes_on_is_no_target(targets):
    passed_on = {"role": "user", "content": "<tool_response>Given2</tool_response>"}
    chat = [user(1), reply(1, reasoning_content="Own2"), passed_on, inline(3)]
    assert targets("qwen3", [chat]) == [[f"{inline(number)['content']}<|im_end|>" for number in (1, 3)]]


@pytest.mark.parametrize(
    ("template", "form", "end"),
    [
        (UNMARKED, " {}</s>", "Own2</s>"),
        ("glm4moe", "\n<think></think>\n{}<|user|>", "Own2<|user|>"),
        ("gptoss", "<|channel|>final<|message|>{}<|return|>", "Own2<|return|>"),
    ],
)
def test_each_reply_ends_in_a_stop_token_and_history_stays_stock(dataset, tokenizer, template, form, end):
    chat = [user(1), reply(1), user(2), reply(2)]
    ((ids, labels),) = dataset_rows(dataset(template, [chat]))
    assert targets_of(tokenizer, labels) == [form.format("Own1"), form.format("Own2")]
    source = template if "{" in template else (FOLDER / f"{template}.jinja").read_text()
    whole = tokenizer.apply_chat_template(chat, chat_template=source, tokenize=False)
    assert tokenizer.decode(ids) == whole.rpartition("Own2")[0] + end


def test_a_reward_model_gets_the_stock_text(texts):
    row = {"prompt": [user(1)], "chosen": [reply(1)], "rejected": [reply(2)]}
    assert [text[-5:] for text in texts("glm4moe", [row], "train.objective=reward")] == ["\nOwn1", "\nOwn2"]


def test_generation_and_the_export_stop_at_the_next_speakers_token(model, tmp_path):
    settings = {
        "model.name": model,
        "tokenizer.chat_template": FOLDER / "glm4moe.jinja",
        "output.dir": tmp_path / "run",
    }
    rows = write_rows(tmp_path / "rows.jsonl", [{"messages": [user(1), reply(1, content="yes")]}])
    run = plait.train(settings | {"data.train": rows, "train.steps": 60, "train.device": "cpu", "optimizer.lr": 0.02})
    tokenizer, tuned = AutoTokenizer.from_pretrained(run / "model"), AutoModelForCausalLM.from_pretrained(run / "model")
    prompt = tokenizer.apply_chat_template([user(1)], add_generation_prompt=True, return_tensors="pt")
    new = tuned.generate(**prompt, max_new_tokens=40)[0, prompt["input_ids"].shape[1] :].tolist()
    assert tokenizer.decode(new) == "\n<think></think>\nyes<|user|>"
    assert tokenizer.convert_tokens_to_ids("<|observation|>") in tuned.generation_config.eos_token_id
    recipe, _ = read_trained_recipe(run, ["train.device=cpu"])
    assert start_generation(recipe, ["Given1"], True)[0]["tokens"] == new


@pytest.mark.parametrize("words", [[], ["train.objective=grpo", "grpo.reward=unused"]])
def test_a_template_sees_the_recipes_date(texts, words):
    rows = [[user(1), reply(1)]]
    for day, written in (("2025-03-04", "04 Mar 2025"), ("2025-03-05", "05 Mar 2025")):
        assert f"Today Date: {written}\n" in texts("llama3_2", rows, f"data.date={day}", *words)[0]


def test_a_reward_classifier_sees_the_runs_date(model, tmp_path, monkeypatch):
    AutoModelForSequenceClassification.from_pretrained(model, num_labels=1).save_pretrained(judge := tmp_path / "judge")
    AutoTokenizer.from_pretrained(model, chat_template="{{ strftime_now('%F') }}" + UNMARKED).save_pretrained(judge)
    seen, scores = [], RewardClassifier.__call__
    monkeypatch.setattr(RewardClassifier, "__call__", lambda own, texts: seen.extend(texts) or scores(own, texts))
    settings = {"model.name": model, "train.objective": "grpo", "grpo.reward": str(judge), "generate.max_new_tokens": 2}
    settings |= {"data.train": write_rows(tmp_path / "rows.jsonl", [{"prompt": [user(1)]}]), "data.date": "2025-03-04"}
    plait.train(settings | {"train.device": "cpu", "output.dir": tmp_path / "run"})
    assert {text[:22] for text, _ in seen} == {"2025-03-04user: Given1"}


def test_the_date_is_today_by_default_in_any_format(texts):
    form = "%A, %-d %B %y 100%% %%d"
    (text,) = texts(f"{{{{ strftime_now('{form}') }}}}|{UNMARKED}", [[user(1), reply(1)]])
    assert text.partition("|")[0] in [(date.today() - timedelta(days)).strftime(form) for days in (0, 1)]


def test_the_cache_outlasts_the_day_where_the_template_writes_no_date(dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("PLAIT_CACHE", str(tmp_path / "cache"))
    for template, stores in (("qwen2_5", 1), ("llama3_2", 3)):
        for day in ("2025-03-04", "2025-03-05"):
            dataset(template, [[user(1), reply(1)]], f"data.date={day}")
        assert len(list((tmp_path / "cache").rglob("summary.json"))) == stores


def test_preview_shows_what_reorders_text_as_text(dataset, tokenizer, capsys):
    ordinary = (
        "שלום\u200f می\u200cخواهم 👩\u200d👧 ❤\ufe0f 🏴\U000e0067\U000e0062\U000e0073\U000e0063\U000e0074\U000e007f"
    )
    chat = [user(1) | {"content": "a\u202eb\u2066c\U000e0041"}, reply(1, content=ordinary), user(2), reply(2)]
    print_preview(dataset(UNMARKED, [chat]), 1, tokenizer)
    assert f"user: a\\u202eb\\u2066c\\U000e0041\nassistant:« {ordinary}</s>»\nuser: Given2" in capsys.readouterr().out


def test_a_refusal_shows_it_as_text_too(model, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"messages": [user(1) | {"a\u202eb": "c"}, reply(1)]}])
    ended = CliRunner().invoke(app, ["preview", f"model.name={model}", f"data.train={rows}"])
    assert (ended.exit_code, "`a\\u202eb`" in ended.output, "\u202e" in ended.output) == (2, True, False)
