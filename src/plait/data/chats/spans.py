"""Where the assistant speaks in a rendered chat.

Nothing is searched for by its wording, which a user may quote. A message lies where the text changes when the message
does. From there its span reaches back to the end of the generation prompt, and on to the mark that ends a turn.
"""

import json
import re
from collections.abc import Callable
from difflib import SequenceMatcher
from functools import lru_cache, partial
from itertools import groupby
from operator import attrgetter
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
    """Whether the template has left tools or their calls out."""


class _Piece(NamedTuple):
    """Where in the text a message lies, without the template's words around it."""

    start: int
    end: int
    place: int


class Spans:
    def __init__(self, template: Template) -> None:
        self._template = template
        self._skeleton = lru_cache(1024)(self._render_skeleton)
        self._prompt_after_user = lru_cache(1024)(self._render_prompt_after_user)

    def of(self, messages: list[Message], taught: tuple[int, ...], options: dict[str, Any]) -> Rendered:
        text, settings = self._template.render(messages, options), json.dumps(options, default=str)
        pieces = self._filled_in(text, messages, settings) or self._probed(text, messages, options)
        bounds = [_Piece(0, 0, 0), *pieces, _Piece(len(text), len(text), 0)]
        spans, wanted = [], set(taught)
        for before, (start, end, place), after in zip(bounds, pieces, bounds[2:], strict=False):
            if place in wanted:
                if messages[before.place]["role"] in ("user", "system", "assistant"):
                    prompt = self._prompt_after_user(settings)
                else:
                    prompt = self._prompt_after(messages[: before.place + 1], options)
                as_last = (
                    partial(self._tried, messages[: place + 1], options) if messages[place].get("tool_calls") else None
                )
                start -= _beyond(prompt, text[before.end : start])
                spans.append((start, end + self._template.end_of_turn(text[end : after.start], as_last)))
        return Rendered(text, spans, self._lacks_calls(text, messages, options))

    def _filled_in(self, text: str, messages: list[Message], settings: str) -> list[_Piece]:
        """The quick way, where the template only puts each message's text between texts of its own."""
        if any(
            message.keys() - {"role", "content", "weight"} or type(message["content"]) is not str
            for message in messages
        ):
            return []
        gaps = self._skeleton(tuple(message["role"] for message in messages), settings)
        for trim in (str, str.strip) if gaps else ():
            pieces, texts, end = [], [], 0
            for place, (gap, message) in enumerate(zip(gaps, messages, strict=False)):
                texts += [gap, content := trim(message["content"])]
                pieces.append(_Piece(end + len(gap), end := end + len(gap) + len(content), place))
            if "".join([*texts, gaps[-1]]) == text:
                return pieces
        return []

    def _render_skeleton(self, roles: tuple[str, ...], settings: str) -> list[str]:
        """The template's own texts around messages of these roles; none if it drops or reorders any."""
        chat = [turn(role, f"{STAND_IN}{place}{STAND_IN}") for place, role in enumerate(roles)]
        pieces = self._tried(chat, json.loads(settings)).split(STAND_IN)
        return pieces[::2] if pieces[1::2] == [str(place) for place in range(len(roles))] else []

    def _probed(self, text: str, messages: list[Message], options: dict[str, Any]) -> list[_Piece]:
        """Calls and text are looked for apart, since a template may put a tool's answer between them."""
        found = []
        for place, message in enumerate(messages):
            if message.get("tool_calls"):
                found.append(self._changing(text, messages, options, place, _with_other_calls))
            if not message.get("tool_calls") or any(map(message.get, _TEXTS)):
                found.append(self._changing(text, messages, options, place, _with_other_text))
        runs = (list(run) for _, run in groupby(sorted(filter(None, found)), attrgetter("place")))
        return [_Piece(run[0].start, max(piece.end for piece in run), run[0].place) for run in runs]

    def _changing(
        self,
        text: str,
        messages: list[Message],
        options: dict[str, Any],
        place: int,
        alter: Callable[[Message], Message],
    ) -> _Piece | None:
        other = self._template.render([*messages[:place], alter(messages[place]), *messages[place + 1 :]], options)
        if other == text:
            return None
        start = shared_start(text, other)
        return _Piece(start, len(text) - shared_start(text[start:][::-1], other[start:][::-1]), place)

    def _render_prompt_after_user(self, settings: str) -> str:
        return self._prompt_after([turn("user", "")], json.loads(settings))

    def _prompt_after(self, messages: list[Message], options: dict[str, Any]) -> str:
        """What a model is given after the text of the last of these messages, for it to reply."""
        chat = [*messages[:-1], _with_other_text(messages[-1])]
        if (text := self._tried(chat, options, prompting=True)) == self._tried(chat, options):
            text = self._tried([*chat, turn("assistant", STAND_IN)], options).rpartition(STAND_IN)[0]
        return text.rpartition(STAND_IN)[2]

    def _lacks_calls(self, text: str, messages: list[Message], options: dict[str, Any]) -> bool:
        if options.get("tools") and self._tried(messages, options | {"tools": None}) == text:
            return True
        without = [{key: value for key, value in own.items() if key != "tool_calls"} for own in messages]
        return any(message.get("tool_calls") for message in messages) and self._tried(without, options) == text

    def _tried(self, messages: list[Message], options: dict[str, Any], prompting: bool = False) -> str:
        """A template may refuse a made-up chat although it takes the real one."""
        try:
            return self._template.render(messages, options, prompting)
        except Refusal:
            return ""


def _with_other_text(message: Message) -> Message:
    return message | {key: STAND_IN for key in _TEXTS if message.get(key) or key == "content"}


def _with_other_calls(message: Message) -> Message:
    """A call keeps its name, which some templates repeat in the tool's answer."""

    def altered(call: dict[str, Any]) -> dict[str, Any]:
        if isinstance(call.get("function"), dict):
            return call | {"function": altered(call["function"])}
        is_text = isinstance(call.get("arguments"), str)
        return call | {"arguments": json.dumps({STAND_IN: 0}, ensure_ascii=False) if is_text else {STAND_IN: 0}}

    return message | {"tool_calls": list(map(altered, message["tool_calls"]))}


@lru_cache(1024)
def _beyond(prompt: str, gap: str) -> int:
    """How much of the template's text before a reply the model must write itself, having been given `prompt`."""
    if prompt and (found := gap.rfind(prompt)) >= 0:
        return len(gap) - found - len(prompt)
    _, start, size = SequenceMatcher(None, prompt, gap, autojunk=False).find_longest_match()
    shared = re.sub(r"[<\[][^>\]\s]*$", "", gap[start : start + size])  # `<think>` and `<tool_call>` begin alike
    return len(gap) - start - len(shared) if shared else 0
