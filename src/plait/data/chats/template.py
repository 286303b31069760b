"""A tokenizer's chat template, and what it puts before and after the assistant's replies."""

import json
from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any

from plait.data.chats.date import dated, template_date
from plait.data.chats.dialect import QUESTION, STAND_IN, Dialect, calling, result
from plait.data.chats.messages import Message, make_message
from plait.data.chats.stops import Stops
from plait.errors import Refusal, first_line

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
