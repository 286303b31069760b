"""Where the assistant speaks in a rendered chat.

Nothing is searched for by its wording, which a user may quote. A message lies where the text changes when the message
does. From there its span reaches back to the end of the generation prompt, and on to the mark that ends a turn.
"""

import json
import re
from difflib import SequenceMatcher
from functools import lru_cache
from typing import Any, NamedTuple

from plait.data.chats.messages import Message, turn
from plait.data.chats.overlap import shared_start
from plait.data.chats.template import STAND_IN, Template
from plait.errors import Refusal

Span = tuple[int, int]

_TEXTS = ("content", "reasoning_content", "reasoning", "thinking")


class Rendered(NamedTuple):
    text: str
    spans: list[Span]
    lacks_calls: bool
    """Whether the template has left tool calls out."""


class Spans:
    def __init__(self, template: Template) -> None:
        self._template = template
        self._skeleton = lru_cache(1024)(self._render_skeleton)
        self._prompt_after_user = lru_cache(1024)(self._render_prompt_after_user)

    def of(self, messages: list[Message], taught: tuple[int, ...], options: dict[str, Any]) -> Rendered:
        text, settings = self._template.render(messages, options), json.dumps(options, default=str)
        places = self._filled_in(text, messages, settings) or [
            self._changing(text, messages, options, place) for place in range(len(messages))
        ]
        known = sorted((span, place) for place, span in enumerate(places) if span)
        bounds = [(0, 0), *(span for span, _ in known), (len(text), len(text))]
        spans, wanted = [], set(taught)
        for (_, before), ((start, end), place), (after, _) in zip(bounds, known, bounds[2:], strict=False):
            if place in wanted:
                is_usual = not place or messages[place - 1]["role"] in ("user", "system", "assistant")
                prompt = (
                    self._prompt_after_user(settings) if is_usual else self._prompt_after(messages[:place], options)
                )
                has_calls = bool(messages[place].get("tool_calls"))
                start -= _beyond(prompt, text[before:start])
                spans.append((start, end + self._template.end_of_turn(text[end:after], has_calls)))
        return Rendered(text, spans, self._lacks_calls(text, messages, options))

    def _filled_in(self, text: str, messages: list[Message], settings: str) -> list[Span | None] | None:
        """The quick way, where the template only puts each message's text between texts of its own."""
        if any(
            message.keys() - {"role", "content", "weight"} or type(message["content"]) is not str
            for message in messages
        ):
            return None
        gaps = self._skeleton(tuple(message["role"] for message in messages), settings)
        for trim in (str, str.strip) if gaps else ():
            places: list[Span | None] = []
            pieces, end = [], 0
            for gap, message in zip(gaps, messages, strict=False):
                pieces += [gap, content := trim(message["content"])]
                places.append((end + len(gap), end := end + len(gap) + len(content)))
            if "".join([*pieces, gaps[-1]]) == text:
                return places
        return None

    def _render_skeleton(self, roles: tuple[str, ...], settings: str) -> list[str]:
        """The template's own texts around messages of these roles; none if it drops or reorders any."""
        chat = [turn(role, f"{STAND_IN}{place}{STAND_IN}") for place, role in enumerate(roles)]
        pieces = self._tried(chat, json.loads(settings)).split(STAND_IN)
        return pieces[::2] if pieces[1::2] == [str(place) for place in range(len(roles))] else []

    def _changing(self, text: str, messages: list[Message], options: dict[str, Any], place: int) -> Span | None:
        changed = [*messages[:place], _altered(messages[place]), *messages[place + 1 :]]
        if (other := self._template.render(changed, options)) == text:
            return None
        start = shared_start(text, other)
        return start, len(text) - shared_start(text[start:][::-1], other[start:][::-1])

    def _render_prompt_after_user(self, settings: str) -> str:
        return self._prompt_after([turn("user", "")], json.loads(settings))

    def _prompt_after(self, messages: list[Message], options: dict[str, Any]) -> str:
        """What a model is given after the text of the last of these messages, for it to reply."""
        chat = [*messages[:-1], _altered(messages[-1])]
        if (text := self._tried(chat, options, prompting=True)) == self._tried(chat, options):
            text = self._tried([*chat, turn("assistant", STAND_IN)], options).rpartition(STAND_IN)[0]
        return text.rpartition(STAND_IN)[2]

    def _lacks_calls(self, text: str, messages: list[Message], options: dict[str, Any]) -> bool:
        without = [{key: value for key, value in own.items() if key != "tool_calls"} for own in messages]
        return any(message.get("tool_calls") for message in messages) and self._tried(without, options) == text

    def _tried(self, messages: list[Message], options: dict[str, Any], prompting: bool = False) -> str:
        """A template may refuse a made-up chat although it takes the real one."""
        try:
            return self._template.render(messages, options, prompting)
        except Refusal:
            return ""


def _altered(message: Message) -> Message:
    """A call keeps its name, which some templates repeat in the tool's answer."""
    altered = message | {key: STAND_IN for key in _TEXTS if message.get(key)}
    if not (calls := message.get("tool_calls")):
        return altered | {"content": STAND_IN}

    def call_altered(call: dict[str, Any]) -> dict[str, Any]:
        if isinstance(call.get("function"), dict):
            return call | {"function": call_altered(call["function"])}
        is_text = isinstance(call.get("arguments"), str)
        return call | {"arguments": json.dumps({STAND_IN: 0}, ensure_ascii=False) if is_text else {STAND_IN: 0}}

    content = {"content": STAND_IN} if message.get("content") == "" else {}
    return altered | content | {"tool_calls": list(map(call_altered, calls))}


@lru_cache(1024)
def _beyond(prompt: str, gap: str) -> int:
    """How much of the template's text before a reply the model must write itself, having been given `prompt`."""
    if prompt and (found := gap.rfind(prompt)) >= 0:
        return len(gap) - found - len(prompt)
    _, start, size = SequenceMatcher(None, prompt, gap, autojunk=False).find_longest_match()
    shared = re.sub(r"[<\[][^>\]\s]*$", "", gap[start : start + size])  # `<think>` and `<tool_call>` begin alike
    return len(gap) - start - len(shared) if shared else 0
