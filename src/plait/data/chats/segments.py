"""Finds where each text of a chat lies once the chat is rendered.

Nothing is searched for by its wording, which a user may quote. The chat is rendered again with numbered tags around its
texts. A text whose tags don't come out has been left out by the template.
"""

import json
import re
import secrets
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import count
from typing import Any, NamedTuple

from plait.data.chats.messages import (
    IMAGE_MARK,
    PART_MARK,
    REASONING,
    Message,
    common_prefix_length,
    make_message,
    without_marks,
)
from plait.data.chats.template import PLACEHOLDER, ChatTemplate, Options

THINK = "think"  # stands for a thought in the content's `<think>` tags
RESULTS = "tool_responses"  # Gemma keeps the tools' results under this key of the assistant's message

_PREFIX = f"q{secrets.token_hex(6)}x"  # no row holds it, and no escaping changes it
_TAG = re.compile(rf"{_PREFIX}(\d+)([ab])")
_MARKS = re.compile(f"{IMAGE_MARK}|{PART_MARK}")


class TextRef(NamedTuple):
    """Names one text in a chat: the message's index, its key, and the path inside that value."""

    turn: int
    key: str
    path: tuple[Any, ...] = ()


class ChatSegment(NamedTuple):
    """One text of a chat as it is rendered."""

    before: str
    """The template's own text since the last segment."""
    text: str
    ref: TextRef


class RenderedChat(NamedTuple):
    """A rendered chat, split into segments, with the texts that the template has dropped or shortened."""

    text: str
    segments: list[ChatSegment]
    tail: str
    absent: tuple[TextRef, ...] = ()
    shortened: tuple[TextRef, ...] = ()


class _Location(NamedTuple):
    start: int
    end: int
    ref: TextRef


class ChatSegmenter:
    """Renders chats, and splits the result into segments."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template, self._skeleton = template, lru_cache(1024)(self._render_skeleton)

    def render(self, messages: list[Message], options: Options, add_generation_prompt: bool = False) -> RenderedChat:
        text = self._template.render_normalized(messages, options, add_generation_prompt)
        if rendered := self._segment_simple_chat(text, messages, options, add_generation_prompt):
            return rendered
        texts: dict[TextRef, str] = {}
        _map_texts(messages, texts.setdefault)
        texts = {ref: without_marks(own) for ref, own in texts.items()}

        def render_tagged(refs: list[TextRef]) -> str:
            numbers = dict(zip(refs, count()))
            chat = _map_texts(messages, lambda ref, own: _add_tags(own, numbers[ref]) if ref in numbers else own)
            return self._template.try_render(chat, options, add_generation_prompt)

        segments, end = [], 0
        for found in sorted(_locate(text, list(texts), render_tagged), key=lambda found: found[:2]):
            start = max(found.start, end)
            segments.append(ChatSegment(text[end:start], text[start : (end := max(found.end, start))], found.ref))
        shown = {segment.ref: segment.text for segment in segments}
        absent = tuple(ref for ref, own in texts.items() if ref not in shown and own.strip())
        return RenderedChat(
            text, segments, text[end:], absent, tuple(own for own in shown if _is_shortened(shown[own], texts[own]))
        )

    def _segment_simple_chat(
        self, text: str, messages: list[Message], options: Options, add_generation_prompt: bool
    ) -> RenderedChat | None:
        """This fast path serves templates that only put each message's text between texts of their own.

        A content with marks never fits, since those don't reach the text.
        """
        if any(len(own) > 2 or type(own["content"]) is not str or "</think>" in own["content"] for own in messages):
            return None
        gaps = self._skeleton(
            tuple(own["role"] for own in messages), json.dumps(options, default=str), add_generation_prompt
        )
        if not gaps:
            return None
        for trim in (str, str.strip):
            segments = [
                ChatSegment(gaps[at], trim(own["content"]), TextRef(at, "content")) for at, own in enumerate(messages)
            ]
            if join_segments(segments) + gaps[-1] == text:
                return RenderedChat(text, segments, gaps[-1])
        return None

    def _render_skeleton(self, roles: tuple[str, ...], options: str, add_generation_prompt: bool) -> list[str]:
        """Return the template's own texts around messages of these roles, or none if it drops or reorders any."""
        chat = [make_message(role, f"{PLACEHOLDER}{index}{PLACEHOLDER}") for index, role in enumerate(roles)]
        segments = self._template.try_render(chat, json.loads(options), add_generation_prompt).split(PLACEHOLDER)
        return segments[::2] if segments[1::2] == [str(index) for index in range(len(roles))] else []


def join_segments(segments: list[ChatSegment]) -> str:
    return "".join(text for segment in segments for text in segment[:2])


def split_think_tags(content: str) -> tuple[str, str, str, str]:
    """Return the opening tag, the thought, the closing tag and the answer. The tags keep the spaces around them."""
    head, closing, tail = content.rpartition("</think>")
    opening = re.match(r"\s*(<think>\s*)?", head)
    assert opening
    thought, answer = head[opening.end() :].rstrip(), tail.lstrip() if closing else tail
    return opening[0], thought, content[opening.end() + len(thought) : len(content) - len(answer)], answer


def _map_texts(messages: list[Message], edit: Callable[[TextRef, str], str]) -> list[Message]:
    """Return a copy of the chat with `edit` applied to each of its texts."""

    def walk(value: Any, ref: TextRef) -> Any:
        if isinstance(value, dict):
            return {key: walk(own, ref._replace(path=(*ref.path, key))) for key, own in value.items()}
        if isinstance(value, list):
            return [walk(own, ref._replace(path=(*ref.path, at))) for at, own in enumerate(value)]
        return edit(ref, value) if isinstance(value, str) and value.strip() else value

    chat = []
    for index, message in enumerate(messages):
        own, content = dict(message), message["content"]
        for key in (key for key in (REASONING, RESULTS) if key in own):
            own[key] = walk(own[key], TextRef(index, key))
        if own["role"] == "assistant":
            opening, thought, closing, answer = split_think_tags(content)
            thought = walk(thought, TextRef(index, THINK))
            answer = edit(TextRef(index, "content"), answer) if answer.strip() or "tool_calls" not in own else answer
            own["content"] = opening + thought + closing + answer
        else:
            ref = TextRef(index, "content")
            own["content"] = edit(ref, content) if isinstance(content, str) else walk(content, ref)
        if "tool_calls" in own:
            own["tool_calls"] = [
                call | {"function": walk(call["function"], TextRef(index, "tool_calls", (at,)))}
                for at, call in enumerate(own["tool_calls"])
            ]
        chat.append(own)
    return chat


def _add_tags(text: str, number: int) -> str:
    """Leave the spaces outside the tags, for the template to trim, and likewise the images, which it may move."""
    blanked = _MARKS.sub(lambda mark: " " * len(mark[0]), text)
    start = len(text) - len(blanked.lstrip())
    end = start + len(blanked.strip())
    return f"{text[:start]}{_PREFIX}{number}a{text[start:end]}{_PREFIX}{number}b{text[end:]}"


def _locate(text: str, refs: list[TextRef], render_tagged: Callable[[list[TextRef]], str]) -> Iterator[_Location]:
    """Where a template's choices depend on a text, tags change more than that text. Those are found by bisection."""
    plain, found = _remove_tags(render_tagged(refs), refs)
    if plain == text:
        yield from found
    elif len(refs) > 1:
        for half in (refs[: len(refs) // 2], refs[len(refs) // 2 :]):
            yield from _locate(text, half, render_tagged)
    elif found:
        start, end, ref = found[0]
        if text.endswith(plain[start:]):
            index = len(text) - len(plain) + start
        else:
            index = text.find(plain[start:end], min(start, common_prefix_length(text, plain)))
        if index >= 0:
            yield _Location(index, index + end - start, ref)


def _remove_tags(text: str, refs: list[TextRef]) -> tuple[str, list[_Location]]:
    """Return the plain text, and where each tagged text first occurs. Some templates repeat a call's name."""
    positions: dict[int, dict[str, int]] = {}
    removed = 0
    for tag in _TAG.finditer(text):
        positions.setdefault(int(tag[1]), {}).setdefault(tag[2], tag.start() - removed)
        removed += len(tag[0])
    found = [_Location(min(own.values()), max(own.values()), refs[at]) for at, own in positions.items()]
    return _TAG.sub("", text), found


def _is_shortened(shown: str, given: str) -> bool:
    """Escaping only adds to a text, and a template may tidy its spaces."""
    return len(shown) < len(given.strip()) and _letters(shown) < _letters(given)


def _letters(text: str) -> int:
    return len(text) - sum(map(text.count, " \t\r\n"))
