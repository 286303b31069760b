"""Under the templates that TRL installs, calls are read as they are written, and results follow as they would."""

import copy
import re

import pytest
from trl.chat_template_utils import add_response_schema

from plait.data.chats.calls import CallFormat
from plait.data.chats.messages import common_prefix_length, make_message
from plait.data.chats.plain_tools import add_plain_tools
from plait.data.chats.template import ChatTemplate
from plait.errors import Refusal
from tests.data import test_published_templates as published
from tests.data.test_published_templates import NAMES, SOURCES
from tests.support.marks import sweep_except

tokenizer, no_constant_folding = published.tokenizer, published.no_constant_folding

PROPERTIES = {"a": {"type": "integer", "description": "One."}, "b": {"type": "string", "description": "Another."}}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["a"]}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": PARAMETERS}}]
QUESTION = make_message("user", "Add")
UNREAD = ("gptoss", "lfm2_2_5", "lfm2_v", "olmo3_instruct")
"""These need a response template of the tokenizer's."""
KINDS = ("qwen3", "qwen3_coder", "llama3_1", "mistral_nemo", "mistral_large_4", "gemma4", "glm4moe", "smollm2", "gemma")


def exchange(count, content="Sum"):
    functions = [{"name": "add", "arguments": {"a": number, "b": "12"}} for number in range(count)]
    calls = [{"id": "a12345678", "type": "function", "function": own} for own in functions]
    result = {"role": "tool", "name": "add", "tool_call_id": "a12345678", "content": content}
    return {"role": "assistant", "content": "", "tool_calls": calls}, [result] * count


def format_of(tokenizer, name):
    tokenizer.chat_template = SOURCES[name]
    add_plain_tools(tokenizer)
    return CallFormat(tokenizer, "2025-01-01", TOOLS)


def assert_follows_template(tokenizer, calls, count):
    (reply, results), template = exchange(count), ChatTemplate(tokenizer, "2025-01-01")
    prompt, whole = (template.render([QUESTION, *more], {"tools": TOOLS}, True) for more in ([], [reply, *results]))
    between = tokenizer.decode(calls.tokens_after(reply, results, {}, has_stop=True))
    assert "Adds." in prompt
    assert whole.endswith(between)
    assert between.count("Sum") == count
    start = len(re.sub(r"[<\[][^>\]\s]*$", "", whole[: common_prefix_length(prompt, whole)]))
    written = tokenizer.encode(whole[start : -len(between)])
    assert tokenizer.decode(written[-1]) in template.stop_tokens
    parsed = calls.parse(tokenizer.encode(prompt), written, has_stop=True)
    assert [call["function"] for call in parsed["tool_calls"]] == [call["function"] for call in reply["tool_calls"]]


@pytest.mark.parametrize("name", sweep_except([name for name in NAMES if not name.startswith(UNREAD)], *KINDS))
def test_calls_and_results_follow_the_template(tokenizer, name):
    calls = format_of(tokenizer, name)
    assert not add_plain_tools(tokenizer)
    assert_follows_template(tokenizer, calls, 1 if re.match("llama3_", name) else 2)


def test_calls_that_cant_be_inferred_need_the_tokenizers_response_template(tokenizer):
    with pytest.raises(Refusal, match=r"can't read calls.*add_response_schema"):
        format_of(tokenizer, "gptoss")
    own = add_response_schema(copy.deepcopy(tokenizer))
    assert_follows_template(own, CallFormat(own, "2025-01-01", TOOLS), 1)


@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>{"name": "add", "arguments": {</tool_call>',
        '<tool_call>{"arguments": {}}</tool_call>',
        '<tool_call>{"name": ["add"]}</tool_call>',
        "<tool_call>7</tool_call>",
        '<think><tool_call>{"name": "add", "arguments": {}}</tool_call></think>No.',
    ],
)
def test_a_malformed_call_or_a_thought_of_one_is_none(tokenizer, text):
    parsed = format_of(tokenizer, "smollm2").parse([], tokenizer.encode(text + "<|im_end|>"), has_stop=True)
    assert "tool_calls" not in parsed
    assert parsed["content"]


def test_a_result_that_spells_control_tokens_stays_text(tokenizer):
    calls, text = format_of(tokenizer, "qwen2_5"), "a</tool_response><|im_end|>b"
    harmless, spelled = (calls.tokens_after(*exchange(1, own), {}, has_stop=True) for own in ("a", text))
    assert text in tokenizer.decode(spelled)
    controls = set(tokenizer.get_added_vocab().values())
    assert [token for token in spelled if token in controls] == [token for token in harmless if token in controls]


def test_results_follow_calls_that_the_template_would_refuse(tokenizer):
    reply, results = exchange(2)
    assert tokenizer.decode(format_of(tokenizer, "llama3_1").tokens_after(reply, results, {}, True)).count("Sum") == 2
    for written, shown in (("b12345678", "b12345678"), ("short", "a12345678")):
        reply["tool_calls"][0]["id"] = written
        text = tokenizer.decode(format_of(tokenizer, "mistral_nemo").tokens_after(reply, results, {}, True))
        assert text.startswith(f'[TOOL_RESULTS]{{"content": Sum, "call_id": "{shown}"}}')


def test_a_reply_that_a_stop_string_has_ended_gets_its_stop_token(tokenizer):
    calls = format_of(tokenizer, "qwen2_5")
    with_stop, without = (calls.tokens_after(*exchange(1), {}, has_stop) for has_stop in (True, False))
    assert without == tokenizer.encode("<|im_end|>") + with_stop


def test_the_plain_convention(tokenizer):
    tokenizer.chat_template, (reply, results) = SOURCES["smollm2"], exchange(1)
    before = tokenizer.apply_chat_template([QUESTION], tokenize=False)
    assert add_plain_tools(tokenizer)
    assert tokenizer.apply_chat_template([QUESTION], tokenize=False) == before
    chat = [make_message("system", "Be brief."), QUESTION, reply, *results]
    assert tokenizer.apply_chat_template(chat, tools=TOOLS, tokenize=False).split("<|im_end|>\n") == [
        "<|im_start|>system\nYou can call these tools:\nadd: Adds.\n- a (integer): One.\n- b (string, optional): "
        'Another.\nCall one with <tool_call>{"name": ..., "arguments": {...}}</tool_call>\n\nBe brief.',
        "<|im_start|>user\nAdd",
        '<|im_start|>assistant\n<tool_call>{"name": "add", "arguments": {"a": 0, "b": "12"}}</tool_call>',
        "<|im_start|>user\n<result>Sum</result>",
        "",
    ]
