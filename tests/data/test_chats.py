"""Chats have the ids of their template, and only the assistant's tokens and stop tokens as targets."""

import json
import random

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import plait
from plait.data.chats.template import DEFAULT_TEMPLATE
from plait.training.api import start_evaluation, start_generation
from plait.training.run.resume import read_trained_recipe
from tests.support.data import dataset_rows, read_rows, targets_of
from tests.support.models import save_with_tokenizer
from tests.support.objectives import write_rows
from tests.support.runs import metrics_of

TOKENS = ["<|go|>", "<|end|>", "<|done|>", "<think>", "</think>", "<call>", "</call>"]
PROMPT = "{% if add_generation_prompt %}<|go|>assistant\n{% endif %}"
TOOLS = "{% if tools %}<|go|>tools\n{{ tools | tojson }}<|end|>{% endif %}"
CALLS = "{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}"


def each(body, after=PROMPT):
    return "{% for m in messages %}" + body + "{% endfor %}" + after


PLAIN = each("<|go|>{{ m.role }}\n{{ m.content }}<|end|> \n")
WITH_TOOLS = TOOLS + each("<|go|>{{ m.role }}\n{{ m.content or '' }}" + CALLS + "<|end|>")
THINKING = each(
    "<|go|>{{ m.role }}\n{% if loop.last and m.role == 'assistant' and '</think>' not in m.content %}<think></think>"
    "{% endif %}{{ m.content if loop.last else m.content.split('</think>')[-1] }}<|end|>",
    PROMPT + "{% if add_generation_prompt and quick %}<think></think>{% endif %}",
)
TEMPLATES = {
    "plain": (PLAIN, "{}<|end|>", "{}<|end|>"),
    "no generation prompt": (each("<|go|>{{ m.role }}\n{{ m.content }}<|end|>", ""), "{}<|end|>", "{}<|end|>"),
    "marked": (
        each("<|go|>{{ m.role }}\n{% generation %}{{ m.content }}{% endgeneration %}<|end|>"),
        "{}<|end|>",
        "{}<|end|>",
    ),
    "brackets": (
        each("{{ ' ' ~ m.content ~ ' </s>' if m.role == 'assistant' else '[I] ' ~ m.content ~ ' [/I]' }}", ""),
        " {} </s>",
        " {} </s>",
    ),
    "another last end": (
        each("<|go|>{{ m.role }}\n{{ m.content }}{{ '<|done|>' if loop.last and m.role != 'user' else '<|end|>' }}"),
        "{}<|end|>",
        "{}<|done|>",
    ),
    "end in plain text": (each("[{{ m.role }}]{{ m.content }}[over]\n", ""), "{}[over]</s>", "{}[over]</s>"),
    "thinking": (THINKING, "{}<|end|>", "<think></think>{}<|end|>"),
    "none": (None, "{}</s>", "{}</s>"),
}


def chat(*texts):
    return [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = save_with_tokenizer(tmp_path_factory.mktemp("chat"), n_positions=1024)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(TOKENS)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def tokenizer(model):
    return AutoTokenizer.from_pretrained(model)


@pytest.fixture
def read(model, tmp_path):
    def read(rows, template, *words):
        words = [*words, *([f"tokenizer.chat_template={template}"] if template else [])]
        return dataset_rows(read_rows(model, tmp_path / "chats.jsonl", rows, *words))

    return read


def hf_ids(tokenizer, template, messages, **options):
    return tokenizer.apply_chat_template(messages, chat_template=template or DEFAULT_TEMPLATE, **options)["input_ids"]


@pytest.mark.parametrize("name", TEMPLATES)
def test_drawn_chats(read, tokenizer, name):
    template, earlier, last = TEMPLATES[name]
    rng, words = random.Random(0), ["yes", "no", "é", "assistant", "<|go|>assistant\nyes<|end|>", "[/I]", "{{ x }}"]
    chats = [
        [{"role": "system", "content": "yes"}] * rng.randrange(2)
        + chat(*(" ".join(rng.choices(words, k=rng.randint(1, 3))) for _ in range(2 * rng.randint(1, 4))))
        for _ in range(40)
    ]
    for messages, (ids, labels) in zip(chats, read([{"messages": own} for own in chats], template), strict=True):
        *replies, final = (message["content"] for message in messages if message["role"] == "assistant")
        expected = hf_ids(tokenizer, template, messages)
        assert ids == ([*expected[:-1], tokenizer.eos_token_id] if name == "end in plain text" else expected)
        assert targets_of(tokenizer, labels) == [*map(earlier.format, replies), last.format(final)]


def test_earlier_turns_keep_their_thoughts_and_a_cut_inside_a_reply(read, tokenizer):
    rows = [{"messages": chat("a", "<think>hm</think>yes", "b", "<think>so</think>no or yes")}]
    ((ids, labels),) = read(rows, THINKING)
    assert targets_of(tokenizer, labels) == ["<think>hm</think>yes<|end|>", "<think>so</think>no or yes<|end|>"]
    ((_, labels),) = read(rows, THINKING, f"data.max_length={len(ids) - 2}")
    assert targets_of(tokenizer, labels) == ["<think>hm</think>yes<|end|>", "<think>so</think>no or"]


def test_what_the_generation_prompt_holds_is_no_target(read, tokenizer):
    rows = [{"messages": chat("a", "yes")}, {"messages": chat("a", "yes"), "chat_template_kwargs": {"quick": False}}]
    found = [
        targets_of(tokenizer, labels) for _, labels in read(rows, THINKING, "tokenizer.template_kwargs.quick=true")
    ]
    assert found == [["yes<|end|>"], ["<think></think>yes<|end|>"]]


def make_tool_call(name, arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    turns = [{"role": "assistant", "content": None, "tool_calls": [call]}, {"role": "tool", "content": "7"}]
    tools = [{"name": name, "parameters": dict.fromkeys(arguments, "number")}]
    return {"messages": [*chat("a"), *turns, chat("", "yes")[1]], "tools": tools}


@pytest.mark.parametrize(
    ("template", "form"), [(WITH_TOOLS, "<call>{}</call><|end|>"), (None, "<tool_call>{}</tool_call></s>")]
)
def test_two_chats_whose_tools_take_different_arguments(read, tokenizer, template, form):
    rows = [make_tool_call("add", {"x": 1, "y": 2}), make_tool_call("now", {}), make_tool_call("say", {"words": ["é"]})]
    for row, (ids, labels) in zip(rows, read(rows, template), strict=True):
        call = json.dumps(row["messages"][1]["tool_calls"][0]["function"], ensure_ascii=False)
        assert ids == hf_ids(tokenizer, template, row["messages"], tools=row["tools"])
        assert targets_of(tokenizer, labels) == [form.format(call), "yes" + form.rpartition("call>")[2]]


def test_a_tools_answer_inside_the_assistants_turn_is_no_target(read, tokenizer):
    answer = "{% if m.tool_calls %}<|done|>{{ loop.nextitem.content }}<|go|>{% endif %}"
    turn = "<|go|>{{ m.role }}\n" + CALLS + answer + "{{ m.content }}<|end|>"
    row = make_tool_call("now", {})
    row["messages"][1]["content"] = "no"
    ((_, labels),) = read([row], TOOLS + each("{% if m.role != 'tool' %}" + turn + "{% endif %}"))
    call, after, last = targets_of(tokenizer, labels)
    assert (call.startswith("<call>"), "7" in call + after, after.endswith("no<|end|>"), last) == (
        1,
        0,
        1,
        "yes<|end|>",
    )


def test_a_calls_closing_tags_are_targets_where_no_token_ends_the_turn(read, tokenizer):
    ((_, labels),) = read(
        [make_tool_call("add", {"x": 1})], TOOLS + each("<|go|>{{ m.role }}\n{{ m.content or '' }}" + CALLS)
    )
    assert targets_of(tokenizer, labels) == ['<call>{"name": "add", "arguments": {"x": 1}}</call><|go|>', "yes<|go|>"]


def test_other_ways_to_write_a_chat(read):
    system, turns = {"role": "system", "content": "s"}, chat("a", "b")
    rows = [
        {"messages": [system, *turns]},
        {"Conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}], "system": "s"},
        {"messages": json.dumps([system, *turns])},
        {"messages": [system, turns[0], {"role": "Assistant", "content": [{"type": "text", "text": "b"}]}]},
        {"prompt": [system, turns[0]], "completion": turns[1:]},
        {"prompt": [system, turns[0]], "completion": "b"},
        {"instruction": "a", "output": "b", "system": "s"},
        {"prompt": json.dumps([system, turns[0]]), "completion": "b"},
        {"messages": [system, turns[0]], "chosen": turns[1], "rejected": "no"},
    ]
    first, *others = read(rows, PLAIN)
    assert others == [first] * 8


def test_replies_in_a_prompt_or_of_weight_0_are_no_targets(read, tokenizer):
    turns = chat("a", "no", "b", "yes")
    rows = [
        {"prompt": turns[:3], "completion": turns[3:]},
        {"messages": [turns[0], turns[1] | {"weight": 0}, *turns[2:]]},
    ]
    assert [targets_of(tokenizer, labels) for _, labels in read(rows, PLAIN)] == [["yes<|end|>"]] * 2


def test_preferences_and_prompts_as_chats(read, tokenizer):
    good, bad = chat("a", "b", "c", "yes"), chat("a", "b", "c", "no")
    rows = [
        {"prompt": "c", "chosen": good, "rejected": bad},
        {"prompt": good[:3], "chosen": "yes", "rejected": bad[3:]},
    ]
    pairs = read(rows, PLAIN, "train.objective=dpo")
    assert [ids for ids, _ in pairs] == [hf_ids(tokenizer, PLAIN, side) for side in (good, bad)] * 2
    assert [targets_of(tokenizer, labels) for _, labels in pairs] == [["yes<|end|>"], ["no<|end|>"]] * 2
    prompts = read([{"messages": good}, {"prompt": good[:3]}], PLAIN, "train.objective=grpo", "grpo.reward=unused")
    assert [ids for ids, _ in prompts] == [hf_ids(tokenizer, PLAIN, good[:3], add_generation_prompt=True)] * 2


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% for m in messages %}", "chat_template, line 1"),
        ("{{ raise_exception('Roles must alternate') }}", "line 1: the chat template fails.*Roles must alternate"),
        ("{role}: {content}", "leaves out a message's text"),
        ("chatlm", "chatlm can't be read.* Did you mean chatml"),
    ],
)
def test_bad_templates(read, template, message):
    with pytest.raises(plait.Refusal, match=message):
        read([{"messages": chat("a", "b")}], template)


def test_a_base_model_learns_new_tokens_and_its_export_stops_at_the_end_of_a_turn(gpt2_folder, tmp_path):
    (tmp_path / "template.jinja").write_text(PLAIN)
    rows = write_rows(tmp_path / "chats.jsonl", [{"messages": chat("a", "yes")}])
    run = plait.train(
        {
            "model": {"name": gpt2_folder},
            "tokenizer": {
                "add_tokens": [*TOKENS, *map(str, range(100, 130))],
                "chat_template": tmp_path / "template.jinja",
            },
            "data": {"train": rows, "eval": rows},
            "train": {"steps": 30, "device": "cpu"},
            "optimizer": {"lr": 0.02},
            "output": {"dir": tmp_path / "run"},
        }
    )
    tokenizer, tuned = AutoTokenizer.from_pretrained(run / "model"), AutoModelForCausalLM.from_pretrained(run / "model")
    assert len(tuned.get_input_embeddings().weight) == len(tokenizer) > 301
    prompt = tokenizer.apply_chat_template(chat("a"), add_generation_prompt=True, return_tensors="pt")
    new = tuned.generate(**prompt, max_new_tokens=20)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(new) == "yes<|end|>"
    recipe, first = read_trained_recipe(run, ["train.device=cpu"])
    assert start_generation(recipe, ["a"], True) == [{"prompt": "a", "text": "yes", "tokens": new.tolist()}]
    assert start_evaluation(recipe, first)["loss"] == pytest.approx(metrics_of(run)[-1]["eval_loss"])


def test_a_reward_gets_chats_as_messages(gpt2_folder, tmp_path):
    (tmp_path / "reward.py").write_text(
        "def score(prompts, completions):\n"
        "    return [len(p[0]['content'] + c[0]['role']) for p, c in zip(prompts, completions)]"
    )
    settings = {
        "model.name": gpt2_folder,
        "train.objective": "grpo",
        "train.device": "cpu",
        "output.dir": tmp_path / "run",
    }
    settings |= {"grpo.reward": f"{tmp_path}/reward.py:score", "generate.max_new_tokens": 2}
    run = plait.train(settings | {"data.train": write_rows(tmp_path / "rows.jsonl", [{"prompt": chat("abc")}])})
    assert metrics_of(run)[0]["reward"] == len("abcassistant")
    assert AutoTokenizer.from_pretrained(run / "model").chat_template == DEFAULT_TEMPLATE
