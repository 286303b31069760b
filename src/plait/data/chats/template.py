"""The day that a chat template sees when it asks for today's."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from datetime import date, datetime
from functools import cached_property, lru_cache, partial
from typing import Any

from plait.data.chats.messages import (
    REASONING,
    REASONING_KEYS,
    TOOL_ROLES,
    Message,
    is_loss_mark,
    make_message,
    shared_start,
)
from plait.data.readers.json_rows import parse_json
from plait.errors import Refusal, first_line

_FUNCTION = "strftime_now"
_DIRECTIVES = [*"aAbBcCdDeFgGhHIjmMpRsSTuUVwWxXyYzZf", *(f"-{letter}" for letter in "dHIjmMS")]


def template_date(tokenizer: Any | None, day: str | None) -> str | None:
    """`day`, or else today. `None` if the template writes no date, so that its tokens outlast the day."""
    if _FUNCTION not in str(getattr(tokenizer, "chat_template", None)):
        return None
    return day or date.today().isoformat()


@lru_cache(16)
def dated(source: str, day: str) -> str:
    """transformers lets no function reach a template, so a macro takes the place of its own."""
    if _FUNCTION not in source:
        return source
    midnight = datetime.fromisoformat(day)
    filters = "".join(f"|replace('%{code}', {json.dumps(midnight.strftime(f'%{code}'))})" for code in _DIRECTIVES)
    body = "{% for part in format.split('%%') %}{{ '%' if not loop.first }}{{ part" + filters + " }}{% endfor %}"
    return f"{{% macro {_FUNCTION}(format) %}}{body}{{% endmacro %}}\n{source}"


STAND_IN = "qzjxstandin"
"""Put in place of a message's text, to see where the template puts that. No escaping changes it."""

QUESTION = make_message("user", "Hi")
_ID = "a12345678"  # Mistral's templates insist on nine characters


def calling(arguments: Any, count: int = 1) -> Message:
    call = {"id": _ID, "type": "function", "function": {"name": "look", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call] * count}


def result(content: Any) -> Message:
    return {"role": "tool", "name": "look", "tool_call_id": _ID, "content": content}


class Dialect:
    def __init__(self, tried: Callable[[list[Message]], str]) -> None:
        """`tried` renders messages as they are, and gives no text where the template fails."""
        self._tried = tried

    def normal(self, given: Message) -> Message:
        """One form for all that means the same. Empty keys go, since templates take their presence for a value."""
        message = {
            key: value
            for key, value in given.items()
            if value not in (None, "", [], {}) and not is_loss_mark(key, value)
        }
        content = message["content"] = "" if given.get("content") is None else given["content"]
        if not (isinstance(content, str) or (isinstance(content, dict | list) and self._takes_structures)):
            message["content"] = _as_json(content)
        if keys := [key for key in REASONING_KEYS if isinstance(message.get(key), str)]:
            thought = message[keys[0]]
            message = {key: own for key, own in message.items() if key not in keys or own != thought}
            message[REASONING] = thought
        if "tool_calls" in message:
            message["tool_calls"] = list(map(_normal_call, message["tool_calls"]))
        return message

    def spelled(self, normal: Message) -> Message:
        message = dict(normal)
        if REASONING in message:
            message[self._reasoning_key] = message.pop(REASONING)
        if "tool_calls" in message:
            return self._spelled_calls(message, *self._form_of_calls)
        return message if message["role"] in TOOL_ROLES else self._in_parts(message)

    def _spelled_calls(self, message: Message, no_content: str | None, as_text: bool) -> Message:
        calls = [_with_text_arguments(call) if as_text else call for call in message["tool_calls"]]
        message = message | {"tool_calls": calls}
        return self._in_parts(message) if message["content"] else message | {"content": no_content}

    def _in_parts(self, message: Message) -> Message:
        return message | {"content": [{"type": "text", "text": message["content"]}]} if self._needs_parts else message

    @cached_property
    def _needs_parts(self) -> bool:
        contents = STAND_IN, [{"type": "text", "text": STAND_IN}]
        text, parts = (self._tried([QUESTION | {"content": content}]) for content in contents)
        return STAND_IN not in text and STAND_IN in parts

    @cached_property
    def _reasoning_key(self) -> str:
        question, replies = (
            self.spelled(QUESTION),
            list(map(self.spelled, (make_message("assistant", "Yes"), calling({})))),
        )
        chats = ((key, [question, reply | {key: STAND_IN}]) for reply in replies for key in REASONING_KEYS)
        return next((key for key, chat in chats if STAND_IN in self._tried(chat)), REASONING)

    @cached_property
    def _form_of_calls(self) -> tuple[str | None, bool]:
        """The content of a message that only calls, and whether arguments are given as JSON text."""
        question, arguments, endings = self._in_parts(QUESTION), {"key": STAND_IN}, {}
        for as_text in (False, True):
            for form in ((None, as_text), ("", as_text)):
                text = self._tried([question, self._spelled_calls(calling(arguments), *form)])
                has_python = str(arguments) in text or text.count("None") > self._tried([question]).count("None")
                if STAND_IN in text and not has_python:
                    endings[form] = len(text.rpartition(STAND_IN)[2])  # without content, some lose their end mark
            if endings:
                return max(endings, key=endings.__getitem__)
        return "", False

    @cached_property
    def _takes_structures(self) -> bool:
        """As a tool's result."""
        chat = [QUESTION, calling({}), result({"key": STAND_IN})]
        return STAND_IN in self._tried(list(map(self.spelled, chat)))


def _normal_call(call: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(function := call.get("function"), dict):
        function = {key: value for key, value in call.items() if key not in ("id", "type")}
        call = {key: value for key, value in call.items() if key == "id"}
    if "arguments" not in function:
        function = {"arguments" if key in ("parameters", "args") else key: own for key, own in function.items()}
    return {"type": "function", **call, "function": function | {"arguments": _parsed(function.get("arguments"))}}


def _parsed(arguments: Any) -> Any:
    """APIs give the mapping as JSON text, which most templates would encode once more."""
    value = arguments
    while isinstance(value, str) and value.strip():
        try:
            value = parse_json(value)
        except ValueError:
            return arguments
    return value if isinstance(value, dict) else {} if value is None or isinstance(value, str) else arguments


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    text = arguments if isinstance(arguments, str) else _as_json(arguments)
    return call | {"function": call["function"] | {"arguments": text}}


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


_REPLY, _CALL = make_message("assistant", STAND_IN), calling({"key": STAND_IN})


class Stops:
    def __init__(self, tried: Callable[..., str], added: Iterable[str], eos: str | None) -> None:
        self._tried, self._eos = tried, eos
        self._known = [token for token in (*added, eos) if token and token.strip()]
        # What a reply goes on after can't stop it: gpt-oss ends its thoughts with the mark that ends earlier turns.
        long_replies = _REPLY | {REASONING: STAND_IN}, calling({"key": STAND_IN}, 2)
        inner = (gap for reply in long_replies for gap in tried([QUESTION, reply]).split(STAND_IN)[1:-1])
        self._inner = {token for gap in inner for token in self._tokens_in(gap)} - {eos}
        self.after_text, in_history = self._of_text()
        self.after_calls = self._of_calls([self.after_text, in_history, eos])
        stops = self.after_text, in_history, self.after_calls, eos
        self.tokens = [token for token in dict.fromkeys(stops) if token]

    def first_in(self, text: str) -> tuple[int, int] | None:
        """Where it begins and ends."""
        found = [(place, place + len(token)) for token in self.tokens if (place := text.find(token)) >= 0]
        return min(found, default=None)

    def _of_text(self) -> tuple[str | None, str | None]:
        """The mark after the last reply, and the one after earlier replies."""
        last, earlier = self._after(_REPLY), self._after(_REPLY, make_message("user", STAND_IN))
        if shared := self._candidates(last[: shared_start(last, earlier)]):
            always_prompts = self._tried([QUESTION, _REPLY], prompting=True) == self._tried([QUESTION, _REPLY])
            return self._eos if self._eos in shared else shared[0 if always_prompts else -1], None
        following = next((token for token in self._tokens_in(earlier)[:1] if token not in self._inner), None)
        if own := self._candidates(last):
            is_next_turn = not (following and earlier.partition(following)[2].strip())
            return own[0], None if is_next_turn else following
        return following or self._eos, None  # as with GLM, the next speaker's mark ends a reply

    def _of_calls(self, of_text: list[str | None]) -> str | None:
        second = _CALL | {"tool_calls": calling({})["tool_calls"] + _CALL["tool_calls"]}  # R1 ends no single call
        answered = (self._after(reply, result(STAND_IN)) for reply in (second, _CALL))
        tokens = self._candidates(next(filter(None, answered), "") or self._after(_CALL))
        return next((token for token in (*(own for own in tokens if own in of_text), *tokens)), self.after_text)

    def _after(self, reply: Message, *following: Message) -> str:
        """The template's text after a reply, up to that of the next message."""
        gaps = self._tried([QUESTION, reply, *following]).split(STAND_IN)
        return gaps[1] if len(gaps) == 2 + len(following) else ""

    def _candidates(self, text: str) -> list[str]:
        return [token for token in self._tokens_in(text) if token not in self._inner]

    def _tokens_in(self, text: str) -> list[str]:
        known = sorted((token for token in self._known if token in text), key=len, reverse=True)
        return re.findall("|".join(map(re.escape, known)), text) if known else []


DEFAULT_TEMPLATE = """\
{{- bos_token if bos_token and bos_token != eos_token else "" }}
{%- if tools %}{{ "### Tools\\n" ~ tools | map("tojson") | join("\\n") ~ "\\n\\n" }}{% endif %}
{%- for message in messages %}
    {{- "### " ~ message.role | capitalize ~ "\\n" }}
    {{- "<think>" ~ message.reasoning_content ~ "</think>" if message.reasoning_content else "" }}
    {{- message.content or "" }}
    {%- for call in message.tool_calls or [] %}
        {{- "\\n" if message.content or not loop.first else "" }}
        {{- "<tool_call>" ~ (call.function or call) | tojson ~ "</tool_call>" }}
    {%- endfor %}
    {{- eos_token if message.role == "assistant" else "" }}
    {{- "\\n\\n" if add_generation_prompt or not loop.last else "" }}
{%- endfor %}
{{- "### Assistant\\n" if add_generation_prompt else "" }}"""

Options = Mapping[str, Any]
"""A template's variables, such as `tools`."""


class ChatTemplate:
    def __init__(self, tokenizer: Any, date: str | None = None) -> None:
        """`date` is what it takes for today."""
        self._tokenizer, self._date = tokenizer, template_date(tokenizer, date)
        self._added = list(tokenizer.get_added_vocab())
        self._dialect = Dialect(partial(self._applied_or_empty, options={}))
        self._stops, self._prompt = lru_cache(64)(self._find_stops), lru_cache(64)(self._find_prompt)

    def normal(self, messages: list[Message]) -> list[Message]:
        return list(map(self._dialect.normal, messages))

    def render(self, messages: list[Message], options: Options, prompting: bool = False) -> str:
        """With `prompting`, it ends in the start of the assistant's turn."""
        return self.render_normal(self.normal(messages), options, prompting)

    def render_normal(self, messages: list[Message], options: Options, prompting: bool = False) -> str:
        return self._applied(list(map(self._dialect.spelled, messages)), options, prompting)

    def tried(self, messages: list[Message], options: Options, prompting: bool = False) -> str:
        """Empty if the template refuses this made-up chat, as it may although it takes the real one."""
        return self._applied_or_empty(list(map(self._dialect.spelled, messages)), options, prompting)

    @property
    def knows_think_tags(self) -> bool:
        return "think>" in str(self._tokenizer.chat_template or DEFAULT_TEMPLATE)

    @property
    def stop_token(self) -> str | None:
        """The one that ends a plain reply: the template's mark, or else the EOS."""
        return self.stops({}).after_text

    @property
    def stop_tokens(self) -> list[str]:
        """All that may be the target at a reply's end, and so must stop generation."""
        return list(dict.fromkeys([*self.stops({}).tokens, *self.stops({"tools": True}).tokens]))

    def stops(self, options: Options) -> Stops:
        return self._stops(_settings(options))

    def prompt(self, after_tool: bool, options: Options) -> str:
        """What a model is given after the text of a user's message or a tool's result, for it to reply."""
        return self._prompt(after_tool, _settings(options))

    def _find_stops(self, settings: str) -> Stops:
        return Stops(partial(self.tried, options=json.loads(settings)), self._added, self._tokenizer.eos_token)

    def _find_prompt(self, after_tool: bool, settings: str) -> str:
        chat = [QUESTION, calling({}), result(STAND_IN)] if after_tool else [make_message("user", STAND_IN)]
        options = json.loads(settings)
        text = self.tried(chat, options, prompting=True)
        if self.tried([QUESTION], options, prompting=True) == self.tried([QUESTION], options):  # it has none of its own
            opened = self.tried([*chat, make_message("assistant", STAND_IN)], options).rpartition(STAND_IN)[0]
            text = text if opened.rstrip() == text.rstrip() else opened
        if STAND_IN not in text:
            return self._prompt(False, settings) if after_tool else ""
        return text.rpartition(STAND_IN)[2]

    def _applied(self, messages: list[Message], options: Options, prompting: bool) -> str:
        try:
            own = {"chat_template": self._source(options), "tokenize": False, "add_generation_prompt": prompting}
            return str(self._tokenizer.apply_chat_template(messages, **options, **own))
        except Exception as error:
            raise Refusal(
                f"the chat template fails on these messages: {first_line(error)}\n"
                "Mend or drop them with data.transform, or set tokenizer.chat_template."
            ) from None

    def _applied_or_empty(self, messages: list[Message], options: Options, prompting: bool = False) -> str:
        try:
            return self._applied(messages, options, prompting)
        except Refusal:
            return ""

    def _source(self, options: Options) -> str:
        if not self._tokenizer.chat_template:
            return DEFAULT_TEMPLATE
        source: str = self._tokenizer.get_chat_template(tools=options.get("tools"))
        return dated(source, self._date) if self._date else source


def _settings(options: Options) -> str:
    """As a key. Each row may have other tools, and they only matter where they choose the template."""
    return json.dumps({**options, "tools": [] if options.get("tools") else None}, default=str)
