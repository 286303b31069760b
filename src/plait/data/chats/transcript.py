"""A chat as the text to train on. Two rules hold for every template.

1. The targets are what the model itself writes: from the end of the generation prompt through the token that stops it.
2. All that the chat holds is in the text, or the user has said that it may be left out.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import lru_cache
from typing import NamedTuple

from plait.data.chats.dialect import QUESTION
from plait.data.chats.messages import REASONING, TOOL_ROLES, Message
from plait.data.chats.omissions import Omissions, without
from plait.data.chats.overlap import shared_start
from plait.data.chats.pieces import RESULTS, THINK, Layout, Part, Piece, Pieces, joined, think_tags
from plait.data.chats.template import Options, Template

Span = tuple[int, int]

_EMPTY_THOUGHT = re.compile(r"^\s*(<think>\s*)?</think>\s*")
_LONGEST_PROMPT = 2000


class Transcript(NamedTuple):
    text: str
    spans: Sequence[Span] = ()
    stops: Sequence[tuple[int, str]] = ()
    """Where a reply ends but the text goes on without a stop token, and the one that is the target there."""


class Transcripts:
    def __init__(self, template: Template, is_stock: bool) -> None:
        """If it `is_stock`, the text is the template's alone, as a classifier is given it."""
        self._template, self._pieces, self._is_stock = template, Pieces(template), is_stock

    def of(
        self, given: list[Message], taught: Sequence[int] | None, options: Options, ignored: Collection[str]
    ) -> Transcript:
        """`taught` has the places of the replies that are targets. It is `None` for a prompt."""
        messages = self._template.normal([without(message, ignored) for message in given])
        options = {key: value for key, value in options.items() if key.lower() not in ignored}
        chat = _Chat(self._template, self._pieces, messages, options)
        layout = self._pieces.of(messages, options, prompting=taught is None)
        pieces, lost, wanted = layout.pieces, list(layout.shortened), set(taught or ())
        for place in dict.fromkeys(part.place for part in layout.absent):
            absent = [part for part in layout.absent if part.place == place]
            restored = chat.restored(pieces, absent, is_taught=place in wanted)
            if restored is None or (place in wanted and self._is_stock):
                lost += absent
            elif place in wanted:
                pieces = restored
        omissions = Omissions(self._template, given, messages, options, taught is None)
        omissions.refuse(layout.text, lost, ignored)
        # A reply that was only calls, and has lost them, would teach the model to say nothing.
        shown = {piece.part.place for piece in pieces if piece.text}
        wanted = {place for place in wanted if place in shown or not given[place].get("tool_calls")}
        transcript = chat.transcript(pieces, layout.tail, wanted) if wanted else Transcript(layout.text)
        if self._is_stock:
            return Transcript(layout.text, [(start, min(end, len(layout.text))) for start, end in transcript.spans])
        return transcript


@dataclass(frozen=True)
class _Chat:
    template: Template
    locator: Pieces
    messages: list[Message]
    options: Options

    def restored(self, pieces: list[Piece], absent: list[Part], is_taught: bool) -> list[Piece] | None:
        """With the thoughts that the template keeps out of a chat's history, though the model writes them."""
        place = absent[0].place
        first = next((at for at, piece in enumerate(pieces) if piece.part.place == place), None)
        if first is None or self.messages[place]["role"] != "assistant":
            return None
        anchor = pieces[first]
        as_last = [piece for piece in self._as_last(self.messages[: place + 1]).pieces if piece.part.place == place]
        head = next((as_last[: at + 1] for at, piece in enumerate(as_last) if piece.part == anchor.part), [])
        if not set(absent) <= {piece.part for piece in head}:
            head = self._thinking(pieces[first - 1] if first else None, anchor, absent, is_taught)
        return [*pieces[:first], *head, *pieces[first + 1 :]] if head else None

    def transcript(self, pieces: list[Piece], tail: str, taught: set[int]) -> Transcript:
        text, stops = joined(pieces) + tail, self.template.stops(self.options)
        spans, missing, start = [], [], None
        for previous, piece, following, (begin, end) in _in_order(pieces):
            if piece.part.place not in taught or piece.part.key == RESULTS:
                continue
            if start is None:
                start = begin - len(_divided(self._prompt(previous), piece.before).written)
            gap = following.before if following else tail
            next_reply = following.part.place if following and self._speaker(following) == "assistant" else None
            if found := stops.first_in(gap):
                end += found[1]
            elif next_reply == piece.part.place or (next_reply in taught and not gap.strip()):
                continue
            else:
                end += self._closing(piece, gap)
                stop = stops.after_calls if piece.part.key == "tool_calls" else stops.after_text
                if stop and not following:
                    text, end = text[:end] + stop, end + len(stop)
                elif stop:
                    missing.append((end, stop))
            spans.append((start, end))
            start = None
        return Transcript(text, spans, missing)

    def _thinking(self, previous: Piece | None, anchor: Piece, absent: list[Part], is_taught: bool) -> list[Piece]:
        """A thought that even the last reply loses follows the generation prompt, in `<think>` tags."""
        (part, *others), prompt = absent, self._prompt(previous)
        if others or part.key not in (THINK, REASONING) or not self.template.knows_think_tags:
            return []
        if is_taught and "</think>" in prompt:  # thinking is switched off
            return []
        message = self.messages[part.place]
        content = message["content"] if part.key == THINK else f"{str(message[REASONING]).strip()}\n</think>\n\n"
        opening, thought, closing, _ = think_tags(content)
        given, lacking, written = _divided(prompt, anchor.before)
        opening = "" if "<think>" in prompt else opening if "<think>" in opening else "<think>\n"
        return [Piece(given + lacking + opening, thought, part), anchor._replace(before=closing + written.lstrip())]

    def _closing(self, piece: Piece, gap: str) -> int:
        """How much of a gap without a stop token the model writes, such as the tag that closes a call."""
        reply = without(self.messages[piece.part.place], [RESULTS])
        if piece.part.key == "tool_calls":
            reply = reply | {"content": ""}  # which may come after the results
        alone = self._as_last([QUESTION, reply]).tail
        found = self.template.stops(self.options).first_in(alone)
        return shared_start(gap, alone[: found[0]] if found else alone.rstrip())

    def _as_last(self, messages: list[Message]) -> Layout:
        return self.locator.of(messages, self.options)

    def _prompt(self, previous: Piece | None) -> str:
        after_tool = previous is not None and (
            self._speaker(previous) in TOOL_ROLES or previous.part.key == "tool_calls"
        )
        return self.template.prompt(after_tool, self.options)

    def _speaker(self, piece: Piece) -> str:
        return "tool" if piece.part.key == RESULTS else str(self.messages[piece.part.place]["role"])


def _in_order(pieces: list[Piece]) -> Iterator[tuple[Piece | None, Piece, Piece | None, Span]]:
    """Each with its neighbours, and where its text lies."""
    end = 0
    for previous, piece, following in zip([None, *pieces], pieces, [*pieces[1:], None], strict=False):
        start = end + len(piece.before)
        end = start + len(piece.text)
        yield previous, piece, following, (start, end)


class _Divided(NamedTuple):
    given: str
    lacking: str
    """The end of the generation prompt, where a chat's history has something else."""
    written: str


def _divided(prompt: str, gap: str) -> _Divided:
    """The text before a reply: what a model is given as `prompt`, and what it writes itself."""
    if prompt and (found := gap.rfind(prompt)) >= 0:
        return _Divided(gap[: found + len(prompt)], "", gap[found + len(prompt) :])
    given, lacking, written = _matched(prompt, gap[-_LONGEST_PROMPT:])
    return _Divided(gap[:-_LONGEST_PROMPT] + given, lacking, written)


@lru_cache(1024)
def _matched(prompt: str, gap: str) -> _Divided:
    in_prompt, in_gap, size = SequenceMatcher(None, prompt, gap, autojunk=False).find_longest_match()
    size = len(re.sub(r"[<\[][^>\]\s]*$", "", gap[in_gap : in_gap + size]))  # `<think>` and `<tool_call>` begin alike
    end = in_gap + size if size else len(gap)
    # Where history closes a thought that the prompt opens, a model that isn't to think is given that as well.
    return _Divided(gap[:end], prompt[in_prompt + size :], _EMPTY_THOUGHT.sub("", gap[end:]))
