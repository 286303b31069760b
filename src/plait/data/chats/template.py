"""A tokenizer's chat template, and the marks with which it ends the assistant's turn."""

import re
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from plait.data.chats.messages import Message, turn
from plait.data.chats.overlap import shared_start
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

STAND_IN = "\U000f0bad"
"""A private-use character, put in place of a message's text to see where the template puts that."""


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._added = list(tokenizer.get_added_vocab())

    def render(self, messages: list[Message], options: Mapping[str, Any], prompting: bool = False) -> str:
        """With `prompting`, it ends in the start of the assistant's turn."""
        own = {"chat_template": None if self._tokenizer.chat_template else DEFAULT_TEMPLATE, "tokenize": False}
        try:
            return str(self._tokenizer.apply_chat_template(messages, **options, **own, add_generation_prompt=prompting))
        except Exception as error:
            if any(message.get("content") is None for message in messages):  # beside tool calls; few templates take it
                filled = [message | {"content": message.get("content") or ""} for message in messages]
                return self.render(filled, options, prompting)
            raise Refusal(
                f"the chat template fails on these messages: {first_line(error)}\n"
                "Mend or drop them with data.transform, or set tokenizer.chat_template."
            ) from None

    @property
    def stop_token(self) -> str | None:
        """The one that ends the assistant's turn, if the template has one."""
        return self._first_token(self._tails[0])

    def end_of_turn(self, tail: str, as_last: Callable[[], str] | None) -> int:
        """How much of the template's text after an assistant's message belongs to that message.

        For one with tool calls, whose closing tags lie in `tail`, `as_last` renders the chat up to it.
        """
        tokens, words = self._marks
        for marks in (tokens, [] if as_last else words):
            if found := [(place, place + len(mark)) for mark in marks if (place := tail.find(mark)) >= 0]:
                return min(found)[1]
        ending = as_last().rstrip() if as_last else ""
        return next(size for size in range(min(len(tail), len(ending)), -1, -1) if ending.endswith(tail[:size]))

    @cached_property
    def _tails(self) -> tuple[str, str]:
        """What follows the assistant's text in the last turn, and in an earlier one up to the user's text."""
        chat = [turn("user", "Hi"), turn("assistant", STAND_IN), turn("user", STAND_IN), turn("assistant", STAND_IN)]
        try:
            *_, earlier, _, last = self.render(chat, {}).split(STAND_IN)
        except ValueError:  # it takes a single turn, or needs more than a made-up chat has
            return self._tokenizer.eos_token or "", ""
        return last, earlier

    @cached_property
    def _marks(self) -> tuple[list[str], list[str]]:
        """The tokens that end a turn, and plain text that does so where no token does."""
        last, earlier = self._tails
        tokens = [self.stop_token, self._tokenizer.eos_token]
        if self.stop_token and (token := self._first_token(earlier)) and earlier.partition(token)[2].strip():
            tokens.append(token)  # with nothing after it, it would be the start of the user's turn
        shared = last[: shared_start(last, earlier)] or last
        return [token for token in tokens if token], [shared.rstrip() or shared] if shared else []

    def _first_token(self, text: str) -> str | None:
        known = sorted(
            (token for token in (*self._added, self._tokenizer.eos_token or "") if token.strip() and token in text),
            key=len,
            reverse=True,
        )
        found = re.search("|".join(map(re.escape, known)), text) if known else None
        return found[0] if found else None
