"""Where each text of a chat lies once it is rendered.

Nothing is searched for by its wording, which a user may quote. The chat is rendered again with numbered tags around
its texts. A text whose tags don't come out has been left out by the template.
"""

import json
import re
import secrets
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import count
from typing import Any, NamedTuple

from plait.data.chats.messages import REASONING, Message, make_message, shared_start
from plait.data.chats.template import STAND_IN, ChatTemplate, Options

THINK, RESULTS = "think", "tool_responses"
"""A thought in the content's `<think>` tags; and Gemma's key for results, which it has in the assistant's message."""

_PREFIX = f"q{secrets.token_hex(6)}x"  # no row holds it, and no escaping changes it
_TAG = re.compile(rf"{_PREFIX}(\d+)([ab])")


class TextRef(NamedTuple):
    """One of the texts in a chat."""

    place: int
    key: str
    path: tuple[Any, ...] = ()


class ChatSegment(NamedTuple):
    before: str
    """The template's own text since the last piece."""
    text: str
    part: TextRef


class RenderedChat(NamedTuple):
    text: str
    pieces: list[ChatSegment]
    tail: str
    absent: tuple[TextRef, ...] = ()
    shortened: tuple[TextRef, ...] = ()


class _Found(NamedTuple):
    start: int
    end: int
    part: TextRef


class ChatSegmenter:
    def __init__(self, template: ChatTemplate) -> None:
        self._template, self._skeleton = template, lru_cache(1024)(self._render_skeleton)

    def of(self, messages: list[Message], options: Options, prompting: bool = False) -> RenderedChat:
        text = self._template.render_normal(messages, options, prompting)
        if layout := self._filled_in(text, messages, options, prompting):
            return layout
        texts: dict[TextRef, str] = {}
        _edited(messages, texts.setdefault)

        def tagged(parts: list[TextRef]) -> str:
            numbers = dict(zip(parts, count()))
            chat = _edited(messages, lambda part, own: _tagged(own, numbers[part]) if part in numbers else own)
            return self._template.tried(chat, options, prompting)

        pieces, end = [], 0
        for found in sorted(_located(text, list(texts), tagged), key=lambda found: found[:2]):
            start = max(found.start, end)
            pieces.append(ChatSegment(text[end:start], text[start : (end := max(found.end, start))], found.part))
        shown = {piece.part: piece.text for piece in pieces}
        absent = tuple(part for part, own in texts.items() if part not in shown and own.strip())
        return RenderedChat(
            text, pieces, text[end:], absent, tuple(own for own in shown if _lacks(shown[own], texts[own]))
        )

    def _filled_in(self, text: str, messages: list[Message], options: Options, prompting: bool) -> RenderedChat | None:
        """The quick way, where the template only puts each message's text between texts of its own."""
        if any(len(own) > 2 or type(own["content"]) is not str or "</think>" in own["content"] for own in messages):
            return None
        gaps = self._skeleton(tuple(own["role"] for own in messages), json.dumps(options, default=str), prompting)
        for trim in (str, str.strip) if gaps else ():
            pieces = [
                ChatSegment(gaps[at], trim(own["content"]), TextRef(at, "content")) for at, own in enumerate(messages)
            ]
            if joined(pieces) + gaps[-1] == text:
                return RenderedChat(text, pieces, gaps[-1])
        return None

    def _render_skeleton(self, roles: tuple[str, ...], options: str, prompting: bool) -> list[str]:
        """The template's own texts around messages of these roles; none if it drops or reorders any."""
        chat = [make_message(role, f"{STAND_IN}{place}{STAND_IN}") for place, role in enumerate(roles)]
        pieces = self._template.tried(chat, json.loads(options), prompting).split(STAND_IN)
        return pieces[::2] if pieces[1::2] == [str(place) for place in range(len(roles))] else []


def joined(pieces: list[ChatSegment]) -> str:
    return "".join(text for piece in pieces for text in piece[:2])


def think_tags(content: str) -> tuple[str, str, str, str]:
    """The opening tag, the thought, the closing tag and the answer. The tags have the spaces around them."""
    head, closing, tail = content.rpartition("</think>")
    opening = re.match(r"\s*(<think>\s*)?", head)
    assert opening
    thought, answer = head[opening.end() :].rstrip(), tail.lstrip() if closing else tail
    return opening[0], thought, content[opening.end() + len(thought) : len(content) - len(answer)], answer


def _edited(messages: list[Message], edit: Callable[[TextRef, str], str]) -> list[Message]:
    def walked(value: Any, part: TextRef) -> Any:
        if isinstance(value, dict):
            return {key: walked(own, part._replace(path=(*part.path, key))) for key, own in value.items()}
        if isinstance(value, list):
            return [walked(own, part._replace(path=(*part.path, at))) for at, own in enumerate(value)]
        return edit(part, value) if isinstance(value, str) and value.strip() else value

    chat = []
    for place, message in enumerate(messages):
        own, content = dict(message), message["content"]
        for key in (key for key in (REASONING, RESULTS) if key in own):
            own[key] = walked(own[key], TextRef(place, key))
        if own["role"] == "assistant":
            opening, thought, closing, answer = think_tags(content)
            thought = walked(thought, TextRef(place, THINK))
            answer = edit(TextRef(place, "content"), answer) if answer.strip() or "tool_calls" not in own else answer
            own["content"] = opening + thought + closing + answer
        else:
            part = TextRef(place, "content")
            own["content"] = edit(part, content) if isinstance(content, str) else walked(content, part)
        if "tool_calls" in own:
            own["tool_calls"] = [
                call | {"function": walked(call["function"], TextRef(place, "tool_calls", (at,)))}
                for at, call in enumerate(own["tool_calls"])
            ]
        chat.append(own)
    return chat


def _tagged(text: str, number: int) -> str:
    """The spaces stay outside, for the template to trim."""
    core = text.strip()
    start = len(text) - len(text.lstrip())
    return f"{text[:start]}{_PREFIX}{number}a{core}{_PREFIX}{number}b{text[start + len(core) :]}"


def _located(text: str, parts: list[TextRef], tagged: Callable[[list[TextRef]], str]) -> Iterator[_Found]:
    """Where a template's choices depend on a text, tags change more than that text. Such parts are singled out."""
    plain, found = _untagged(tagged(parts), parts)
    if plain == text:
        yield from found
    elif len(parts) > 1:
        for half in (parts[: len(parts) // 2], parts[len(parts) // 2 :]):
            yield from _located(text, half, tagged)
    elif found:
        start, end, part = found[0]
        if text.endswith(plain[start:]):
            place = len(text) - len(plain) + start
        else:
            place = text.find(plain[start:end], min(start, shared_start(text, plain)))
        if place >= 0:
            yield _Found(place, place + end - start, part)


def _untagged(text: str, parts: list[TextRef]) -> tuple[str, list[_Found]]:
    """A part lies where it first comes. Some templates repeat a call's name in its result."""
    places: dict[int, dict[str, int]] = {}
    removed = 0
    for tag in _TAG.finditer(text):
        places.setdefault(int(tag[1]), {}).setdefault(tag[2], tag.start() - removed)
        removed += len(tag[0])
    found = [_Found(min(own.values()), max(own.values()), parts[at]) for at, own in places.items()]
    return _TAG.sub("", text), found


def _lacks(shown: str, given: str) -> bool:
    """Escaping only adds to a text, and a template may tidy its spaces."""
    return len(shown) < len(given.strip()) and _letters(shown) < _letters(given)


def _letters(text: str) -> int:
    return len(text) - sum(map(text.count, " \t\r\n"))
