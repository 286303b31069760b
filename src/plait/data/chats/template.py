"""Wraps a tokenizer's chat template, and finds out how it behaves by rendering made-up chats. No model is named."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from datetime import date, datetime
from functools import cached_property, lru_cache, partial
from typing import Any

from plait.data.chats.messages import (
    IMAGE_MARK,
    PART_MARK,
    REASONING,
    REASONING_KEYS,
    TOOL_ROLES,
    Message,
    common_prefix_length,
    has_images,
    has_parts,
    is_loss_flag,
    make_message,
    with_parts,
)
from plait.data.readers.json_rows import parse_json
from plait.errors import Refusal, first_line

_PROCESSOR_CHATS = "plait_processor_chats"
"""This key of a tokenizer's settings goes with it into `tokenizer_config.json`, and so into every export."""

_FUNCTION = "strftime_now"
_DIRECTIVES = [*"aAbBcCdDeFgGhHIjmMpRsSTuUVwWxXyYzZf", *(f"-{letter}" for letter in "dHIjmMS")]


def follow_processor(tokenizer: Any, adds_special_tokens: bool) -> None:
    """Note that the model sees all chats as its processor writes them, even where they have no image."""
    tokenizer.init_kwargs[_PROCESSOR_CHATS] = {"add_special_tokens": adds_special_tokens}


def follows_processor(tokenizer: Any | None) -> bool:
    return _PROCESSOR_CHATS in getattr(tokenizer, "init_kwargs", ())


def chats_get_special_tokens(tokenizer: Any) -> bool:
    """A processor may let the tokenizer add a BOS, which a tokenizer's `apply_chat_template` never does."""
    return follows_processor(tokenizer) and bool(tokenizer.init_kwargs[_PROCESSOR_CHATS]["add_special_tokens"])


def template_date(tokenizer: Any | None, day: str | None) -> str | None:
    """Return `day`, or else today. Return `None` if the template writes no date, so that its tokens stay cached."""
    if _FUNCTION not in str(getattr(tokenizer, "chat_template", None)):
        return None
    return day or date.today().isoformat()


@lru_cache(16)
def _with_fixed_date(source: str, day: str) -> str:
    """Shadow `strftime_now` with a macro, since transformers lets no function of ours reach a template."""
    if _FUNCTION not in source:
        return source
    midnight = datetime.fromisoformat(day)
    filters = "".join(f"|replace('%{code}', {json.dumps(midnight.strftime(f'%{code}'))})" for code in _DIRECTIVES)
    body = "{% for part in format.split('%%') %}{{ '%' if not loop.first }}{{ part" + filters + " }}{% endfor %}"
    return f"{{% macro {_FUNCTION}(format) %}}{body}{{% endmacro %}}\n{source}"


PLACEHOLDER = "qzjxstandin"
"""Stands in for a message's text, to show where the template puts that. No escaping changes it."""

QUESTION = make_message("user", "Hi")
_ID = "a12345678"  # Mistral's templates insist on nine characters


def make_tool_call(arguments: Any, count: int = 1) -> Message:
    call = {"id": _ID, "type": "function", "function": {"name": "look", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call] * count}


def make_tool_result(content: Any) -> Message:
    return {"role": "tool", "name": "look", "tool_call_id": _ID, "content": content}


class MessageFormat:
    """The form in which a template takes messages: its key for reasoning, its form of tool calls, and so on."""

    def __init__(self, try_render: Callable[[list[Message]], str]) -> None:
        """`try_render` renders messages as they are, and returns "" where the template fails."""
        self._try_render, self._shows_parts = try_render, lru_cache(self._find_shows_parts)

    def normalize(self, given: Message) -> Message:
        """Bring a message into one canonical form. Empty keys go, since templates take their presence for a value."""
        message = {
            key: value
            for key, value in given.items()
            if value not in (None, "", [], {}) and not is_loss_flag(key, value)
        }
        content = message["content"] = "" if given.get("content") is None else given["content"]
        if not (isinstance(content, str) or (isinstance(content, dict | list) and self._takes_structures)):
            message["content"] = _as_json(content)
        if keys := [key for key in REASONING_KEYS if isinstance(message.get(key), str)]:
            thought = message[keys[0]]
            message = {key: own for key, own in message.items() if key not in keys or own != thought}
            message[REASONING] = thought
        if "tool_calls" in message:
            message["tool_calls"] = list(map(_normalize_call, message["tool_calls"]))
        return message

    def adapt(self, normalized: Message) -> Message:
        """Convert a normalized message to the form that this template takes."""
        message = dict(normalized)
        if REASONING in message:
            message[self._reasoning_key] = message.pop(REASONING)
        is_split = isinstance(content := message["content"], str) and PART_MARK in content
        if is_split and not (has_images(message) or self._shows_parts(message["role"])):
            message["content"] = content.replace(PART_MARK, "")
        if "tool_calls" in message:
            return self._adapt_calls(message, *self._form_of_calls)
        return with_parts(message) if message["role"] in TOOL_ROLES else self._to_parts(message)

    def _adapt_calls(self, message: Message, no_content: str | None, as_text: bool) -> Message:
        calls = [_with_text_arguments(call) if as_text else call for call in message["tool_calls"]]
        message = message | {"tool_calls": calls}
        return self._to_parts(message) if message["content"] else message | {"content": no_content}

    def _to_parts(self, message: Message) -> Message:
        if has_parts(message):
            return with_parts(message)
        return message | {"content": [{"type": "text", "text": message["content"]}]} if self._needs_parts else message

    def _find_shows_parts(self, role: str) -> bool:
        """Some templates fail on a role's list of text parts, print the list itself, or keep only its first part."""
        own = with_parts(make_message(role, PLACEHOLDER + PART_MARK + PLACEHOLDER))
        question = self.adapt(QUESTION)
        if role in TOOL_ROLES:
            chat = [question, self.adapt(make_tool_call({})), make_tool_result(None) | own]
        else:
            chat = {"user": [own], "assistant": [question, own]}.get(role, [own, question])
        text = self._try_render(chat)
        return text.count(PLACEHOLDER) == 2 and str(own["content"]) not in text

    @cached_property
    def _needs_parts(self) -> bool:
        contents = PLACEHOLDER, [{"type": "text", "text": PLACEHOLDER}]
        text, parts = (self._try_render([QUESTION | {"content": content}]) for content in contents)
        return PLACEHOLDER not in text and PLACEHOLDER in parts

    @cached_property
    def _reasoning_key(self) -> str:
        question, replies = (
            self.adapt(QUESTION),
            list(map(self.adapt, (make_message("assistant", "Yes"), make_tool_call({})))),
        )
        chats = ((key, [question, reply | {key: PLACEHOLDER}]) for reply in replies for key in REASONING_KEYS)
        return next((key for key, chat in chats if PLACEHOLDER in self._try_render(chat)), REASONING)

    @cached_property
    def _form_of_calls(self) -> tuple[str | None, bool]:
        """The content of a message that only calls, and whether arguments are given as JSON text."""
        question, arguments, endings = self._to_parts(QUESTION), {"key": PLACEHOLDER}, {}
        for as_text in (False, True):
            for form in ((None, as_text), ("", as_text)):
                text = self._try_render([question, self._adapt_calls(make_tool_call(arguments), *form)])
                has_python = str(arguments) in text or text.count("None") > self._try_render([question]).count("None")
                if PLACEHOLDER in text and not has_python:
                    endings[form] = len(text.rpartition(PLACEHOLDER)[2])  # without content, some lose their end token
            if endings:
                return max(endings, key=endings.__getitem__)
        return "", False

    @cached_property
    def _takes_structures(self) -> bool:
        """Whether a tool's result may be a list or a mapping."""
        chat = [QUESTION, make_tool_call({}), make_tool_result({"key": PLACEHOLDER})]
        return PLACEHOLDER in self._try_render(list(map(self.adapt, chat)))


def _normalize_call(call: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(function := call.get("function"), dict):
        function = {key: value for key, value in call.items() if key not in ("id", "type")}
        call = {key: value for key, value in call.items() if key == "id"}
    if "arguments" not in function:
        function = {"arguments" if key in ("parameters", "args") else key: own for key, own in function.items()}
    return {
        "type": "function",
        **call,
        "function": function | {"arguments": _parse_arguments(function.get("arguments"))},
    }


def _parse_arguments(arguments: Any) -> Any:
    """Decode arguments that an API has given as JSON text, which most templates would encode once more."""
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


_REPLY, _CALL = make_message("assistant", PLACEHOLDER), make_tool_call({"key": PLACEHOLDER})


class StopTokens:
    """The special tokens with which a model ends its replies under a template."""

    def __init__(self, try_render: Callable[..., str], added: Iterable[str], eos: str | None) -> None:
        self._try_render, self._eos = try_render, eos
        self._known = [token for token in (*added, eos) if token and token.strip()]
        # What a reply goes on after can't stop it: gpt-oss ends its thoughts with the token that ends earlier turns.
        long_replies = _REPLY | {REASONING: PLACEHOLDER}, make_tool_call({"key": PLACEHOLDER}, 2)
        inner = (gap for reply in long_replies for gap in try_render([QUESTION, reply]).split(PLACEHOLDER)[1:-1])
        self._inner = {token for gap in inner for token in self._tokens_in(gap)} - {eos}
        self.after_text, in_history = self._find_text_stops()
        self.after_calls = self._find_call_stop([self.after_text, in_history, eos])
        stops = self.after_text, in_history, self.after_calls, eos
        self.tokens = [token for token in dict.fromkeys(stops) if token]

    def find_first(self, text: str) -> tuple[int, int] | None:
        """Return the start and end of the first stop token in `text`."""
        found = [(index, index + len(token)) for token in self.tokens if (index := text.find(token)) >= 0]
        return min(found, default=None)

    def _find_text_stops(self) -> tuple[str | None, str | None]:
        """Return the token after the last reply, and the one after earlier replies."""
        last, earlier = self._text_after(_REPLY), self._text_after(_REPLY, make_message("user", PLACEHOLDER))
        if shared := self._candidates(last[: common_prefix_length(last, earlier)]):
            always_prompts = self._try_render([QUESTION, _REPLY], add_generation_prompt=True) == self._try_render(
                [QUESTION, _REPLY]
            )
            return self._eos if self._eos in shared else shared[0 if always_prompts else -1], None
        following = next((token for token in self._tokens_in(earlier)[:1] if token not in self._inner), None)
        if own := self._candidates(last):
            is_next_turn = not (following and earlier.partition(following)[2].strip())
            return own[0], None if is_next_turn else following
        return following or self._eos, None  # as with GLM, the next speaker's token ends a reply

    def _find_call_stop(self, text_stops: list[str | None]) -> str | None:
        second = _CALL | {
            "tool_calls": make_tool_call({})["tool_calls"] + _CALL["tool_calls"]
        }  # R1 ends no single call
        answered = (self._text_after(reply, make_tool_result(PLACEHOLDER)) for reply in (second, _CALL))
        tokens = self._candidates(next(filter(None, answered), "") or self._text_after(_CALL))
        return next((token for token in (*(own for own in tokens if own in text_stops), *tokens)), self.after_text)

    def _text_after(self, reply: Message, *following: Message) -> str:
        """Return the template's text after a reply, up to the next message's content."""
        gaps = self._try_render([QUESTION, reply, *following]).split(PLACEHOLDER)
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

_CONTENT = """{{- message.content or "" }}"""
_CONTENT_IN_PARTS = """\
{%- if message.content is string or not message.content %}{{ message.content or "" }}
    {%- else %}{% for part in message.content %}{{ IMAGE if part.type == "image" else part.text }}{% endfor %}
    {%- endif %}"""


def default_template(image_placeholder: str | None) -> str:
    """In a run with images, it also takes content as a list of parts."""
    if not image_placeholder:
        return DEFAULT_TEMPLATE
    return DEFAULT_TEMPLATE.replace(_CONTENT, _CONTENT_IN_PARTS.replace("IMAGE", repr(image_placeholder)))


Options = Mapping[str, Any]
"""A template's variables, such as `tools`."""
Source = str | dict[str, str]
"""A tokenizer has one template, or several by name."""


def with_head(source: Source, head: str) -> Source:
    return head + source if isinstance(source, str) else {name: head + source[name] for name in source}


def with_defaults(source: Source, defaults: Options) -> Source:
    """As part of the template they travel with the export, and a row's own values still win."""
    lines = (f"{{% if {key} is undefined %}}{{% set {key} = {defaults[key]!r} %}}{{% endif %}}\n" for key in defaults)
    return with_head(source, "".join(lines))


class ChatTemplate:
    """A tokenizer's chat template, or the default one, and what it puts before and after the assistant's replies."""

    def __init__(self, tokenizer: Any, date: str | None = None, image_placeholder: str | None = None) -> None:
        """`date` is the day that the template takes for today."""
        self._image_placeholder = image_placeholder
        self._tokenizer, self._date = tokenizer, template_date(tokenizer, date)
        self._added = list(tokenizer.get_added_vocab())
        self._format = MessageFormat(partial(self._apply_or_empty, options={}))
        self._stops, self._prompt = lru_cache(64)(self._find_stops), lru_cache(64)(self._find_prompt)

    def normalize(self, messages: list[Message]) -> list[Message]:
        return list(map(self._format.normalize, messages))

    def render(self, messages: list[Message], options: Options, add_generation_prompt: bool = False) -> str:
        return self.render_normalized(self.normalize(messages), options, add_generation_prompt)

    def render_normalized(self, messages: list[Message], options: Options, add_generation_prompt: bool = False) -> str:
        return self._apply(list(map(self._format.adapt, messages)), options, add_generation_prompt)

    def try_render(self, messages: list[Message], options: Options, add_generation_prompt: bool = False) -> str:
        """Render a made-up chat. Return "" if the template refuses it, as it may although it takes the real one."""
        return self._apply_or_empty(list(map(self._format.adapt, messages)), options, add_generation_prompt)

    @property
    def knows_think_tags(self) -> bool:
        return "think>" in str(self._tokenizer.chat_template or DEFAULT_TEMPLATE)

    @property
    def stop_tokens(self) -> list[str]:
        """All tokens that may be the target at a reply's end, and so must stop generation."""
        return list(dict.fromkeys([*self.stops({}).tokens, *self.stops({"tools": True}).tokens]))

    def stops(self, options: Options) -> StopTokens:
        return self._stops(_cache_key(options))

    def generation_prompt(self, after_tool: bool, options: Options) -> str:
        """Return the text that follows a user's message or a tool's result when the model is to reply."""
        return self._prompt(after_tool, _cache_key(options))

    @cached_property
    def image_text(self) -> str:
        """An image's placeholder, with the special tokens that the template puts around it."""
        placeholder = self._image_placeholder
        assert placeholder
        plain, text = (self.try_render([make_message("user", mark + PLACEHOLDER)], {}) for mark in ("", IMAGE_MARK))
        marks = "|".join(re.escape(token) for token in self._added if token in text and token not in plain)
        found = re.search(f"({marks})*{re.escape(placeholder)}({marks})*", text)
        return found[0] if found else placeholder

    def _find_stops(self, settings: str) -> StopTokens:
        return StopTokens(
            partial(self.try_render, options=json.loads(settings)), self._added, self._tokenizer.eos_token
        )

    def _find_prompt(self, after_tool: bool, settings: str) -> str:
        chat = (
            [QUESTION, make_tool_call({}), make_tool_result(PLACEHOLDER)]
            if after_tool
            else [make_message("user", PLACEHOLDER)]
        )
        options = json.loads(settings)
        text = self.try_render(chat, options, add_generation_prompt=True)
        if self.try_render([QUESTION], options, add_generation_prompt=True) == self.try_render(
            [QUESTION], options
        ):  # it has none of its own
            opened = self.try_render([*chat, make_message("assistant", PLACEHOLDER)], options).rpartition(PLACEHOLDER)[
                0
            ]
            text = text if opened.rstrip() == text.rstrip() else opened
        if PLACEHOLDER not in text:
            return self._prompt(False, settings) if after_tool else ""
        return text.rpartition(PLACEHOLDER)[2]

    def _apply(self, messages: list[Message], options: Options, add_generation_prompt: bool) -> str:
        try:
            own = {
                "chat_template": self._source(options),
                "tokenize": False,
                "add_generation_prompt": add_generation_prompt,
            }
            return str(self._tokenizer.apply_chat_template(messages, **options, **own))
        except Exception as error:
            raise Refusal(
                f"the chat template fails on these messages: {first_line(error)}\n"
                "Mend or drop them with data.transform, or set tokenizer.chat_template."
            ) from None

    def _apply_or_empty(self, messages: list[Message], options: Options, add_generation_prompt: bool = False) -> str:
        try:
            return self._apply(messages, options, add_generation_prompt)
        except Refusal:
            return ""

    def _source(self, options: Options) -> str:
        if not self._tokenizer.chat_template:
            return default_template(self._image_placeholder)
        source: str = self._tokenizer.get_chat_template(tools=options.get("tools"))
        return _with_fixed_date(source, self._date) if self._date else source


def _cache_key(options: Options) -> str:
    """Leave the tools' content out, since each row may have others, and they only matter in choosing the template."""
    return json.dumps({**options, "tools": [] if options.get("tools") else None}, default=str)
