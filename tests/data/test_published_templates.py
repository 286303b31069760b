"""Under every template that TRL installs, the targets are what the model writes, and nothing is lost in silence."""
# ruff: noqa: RUF001

import json
import re
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from plait.data.chats.template import ChatTemplate
from plait.data.records import Chat
from plait.data.tokenization import RecordTokenizer
from plait.errors import Refusal, Undecided
from tests.support.marks import slow_except, sweep_only

FOLDER = Path(find_spec("trl").origin).with_name("chat_templates")
SOURCES = {file.stem: file.read_text(encoding="utf-8") for file in sorted(FOLDER.glob("*.jinja"))}
TRAINING_NAMES = [name for name in SOURCES if name.endswith("_training")]
NAMES = [name for name in SOURCES if name not in TRAINING_NAMES]
SPECIAL_TOKEN = re.compile(
    r"<[|｜][\w▁/]+[|｜]?>|<\w+\|>|</?[a-z]+_[a-z_]+>|</?(?:think|assistant|s)>|\[/?[A-Z_]{4,}\]"
)

SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "A city"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Given0", "parameters": SCHEMA}}]


def user(number):
    return {"role": "user", "content": f"Given{number}"}


def reply(number, **more):
    return {"role": "assistant", "content": f"Own{number}", **more}


def calls(*numbers, **more):
    functions = {number: {"name": "weather", "arguments": {"city": f"Own{number}"}} for number in numbers}
    own = [{"id": f"call0000{number}", "type": "function", "function": functions[number]} for number in numbers]
    return {"role": "assistant", "content": None, "tool_calls": own, **more}


def result(number, content=None):
    return {
        "role": "tool",
        "name": "weather",
        "tool_call_id": f"call0000{number}",
        "content": content or f"Given{number}",
    }


def inline(number):
    return reply(number, content=f"<think>\nOwn{number + 1}\n</think>\n\nOwn{number}")


SYSTEM = {"role": "system", "content": "Given9"}
CHATS = {
    "plain": [user(1), reply(1), user(2), reply(2)],
    "system": [SYSTEM, user(1), reply(1)],
    "think": [user(1), inline(1), user(2), inline(3)],
    "reasoning": [user(1), reply(1, reasoning_content="Own2"), user(2), reply(3, reasoning="Own4")],
    "call": [user(1), calls(2)],
    "result": [user(1), calls(2), result(2), reply(3), user(3), reply(4)],
    "structure": [user(1), calls(2), result(2, {"sky": "Given2", "degrees": 7777}), reply(3)],
    "numbers": [user(1), calls(2), result(2, {"degrees": 7777}), reply(3)],
    "two calls": [user(1), calls(2, 3), result(2), result(3), reply(4)],
    "text and call": [user(1), calls(2, content="Own1"), result(2), reply(3)],
    "agent": [user(1), calls(2, thinking="Own1"), result(2), reply(3, thinking="Own4"), user(3), reply(5)],
    "embedded": [user(1), calls(2, content="Own3", tool_responses=[{"name": "weather", "response": {"n": 7777}}])],
}

# The stop tokens of well-known models, less the EOS, and chats that must not be refused.
KNOWN = {
    "deepseek_r1_distill": ({"<｜end▁of▁sentence｜>"}, ["think", "reasoning"]),
    "gemma3": ({"<end_of_turn>"}, ["system", "think"]),
    "gemma4_v10": ({"<turn|>", "<|tool_response>"}, ["reasoning", "result", "two calls", "embedded"]),
    "glm4moe": ({"<|user|>", "<|observation|>"}, ["think", "reasoning", "call", "two calls", "agent"]),
    "gptoss": ({"<|return|>", "<|call|>"}, ["reasoning", "result", "text and call", "agent"]),
    "llama3_1": ({"<|eot_id|>"}, ["think", "result", "structure"]),
    "phi3": ({"<|end|>"}, ["system", "think"]),
    "qwen2_5": ({"<|im_end|>"}, ["think", "two calls", "text and call"]),
    "qwen3": ({"<|im_end|>"}, ["think", "reasoning", "structure", "two calls", "agent"]),
}


@pytest.fixture(autouse=True)
def no_constant_folding(monkeypatch):
    """Jinja's optimizer changes no output, and takes longer than the few renderings here can win back."""
    monkeypatch.setattr("jinja2.compiler.Optimizer", lambda environment: None)


@pytest.fixture(scope="module")
def tokenizer():
    """A token for each byte, and for each special token of any template."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(
        sorted({token for source in SOURCES.values() for token in SPECIAL_TOKEN.findall(source)})
    )
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


def words(text, kind):
    return set(re.findall({"own": r"Own\d", "given": r"Given\d|7777"}[kind], text))


def options_of(chat):
    return {"tools": TOOLS} if any("tool_calls" in message for message in chat) else {}


def trained(encoder, chat, ignored=()):
    """The row's text, and that of each run of targets."""
    target_turns = tuple(place for place, message in enumerate(chat) if message["role"] == "assistant")
    (tokens,) = encoder([("row", Chat(chat, target_turns, options_of(chat), frozenset(ignored)))])
    ids, labels = tokens.row.tolist()
    runs = (list(run) for is_target, run in groupby(labels, lambda label: label != -100) if is_target)
    return encoder.tokenizer.decode(ids), list(map(encoder.tokenizer.decode, runs))


def hf_text(tokenizer, chat, **options):
    """Empty where the template doesn't take the chat in this form."""
    try:
        text = tokenizer.apply_chat_template(chat, tokenize=False, **options)
    except Exception:
        return ""
    return "" if "None" in text and any(message["content"] is None for message in chat) else text


@pytest.mark.parametrize("name", [*slow_except(NAMES, *NAMES[::4]), *sweep_only(TRAINING_NAMES)])
def test_targets_are_what_the_model_writes_and_nothing_is_lost(tokenizer, name):
    tokenizer.chat_template = SOURCES[name]
    encoder, stops = RecordTokenizer(tokenizer, len(tokenizer)), ChatTemplate(tokenizer).stop_tokens
    known_stops, must_train = KNOWN.get(name, (set(stops) - {"</s>"}, []))
    assert set(stops) == known_stops | {"</s>"}
    for kind, chat in CHATS.items():
        options = options_of(chat)
        held, whole = json.dumps([chat, options]), hf_text(tokenizer, chat, **options)
        own, given = words(held, "own"), words(held, "given")
        is_whole = (words(whole, "own"), words(whole, "given")) == (own, given)
        try:
            text, targets = trained(encoder, chat)
        except Refusal as refusal:
            assert kind not in ("plain", *must_train) and not is_whole, (kind, refusal)
            assert isinstance(refusal, Undecided) or "template fails" in str(refusal), kind
            if isinstance(refusal, Undecided):
                _, targets = trained(encoder, chat, refusal.leaving_out["ignore"])
                assert not words("".join(targets), "given"), kind
            continue
        assert (words(text, "given"), words("".join(targets), "own")) == (given, own), kind
        assert not words("".join(targets), "given"), kind
        for run in targets:
            *_, after_stop = parts = re.split("|".join(map(re.escape, stops)), run)
            assert (len(parts), after_stop) == (2, ""), (kind, run)
        if is_whole and kind not in ("structure", "numbers", "agent"):
            filled = hf_text(tokenizer, [own | {"content": own["content"] or ""} for own in chat], **options)
            assert text.startswith((whole.rstrip(), filled.rstrip() or whole)), kind
        prompt = hf_text(tokenizer, chat[:-1], add_generation_prompt=True, **options)
        if kind != "embedded" and is_whole and prompt and whole.startswith(prompt):
            written = whole.removeprefix(prompt)
            assert written.startswith(targets[-1]) or targets[-1].removeprefix(written.rstrip()) in stops, kind
