"""What of a chat a template leaves out, by the names that `data.columns.ignore` has for it."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import lru_cache
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from plait.data.chats.messages import REASONING, REASONING_KEYS, TOOL_ROLES, Message, shared_start
from plait.data.chats.segments import (
    RESULTS,
    THINK,
    ChatSegment,
    ChatSegmenter,
    RenderedChat,
    TextRef,
    joined,
    think_tags,
)
from plait.data.chats.template import QUESTION, ChatTemplate, Options
from plait.data.unused_columns import is_metadata
from plait.errors import Undecided

_LOCATED = ("role", "content", "tool_calls", REASONING, RESULTS)
_LINKS = ("tool_call_id", "name")
"""In a tool's result they only say which call it answers."""
_HAS_A_SAY = re.compile("^name$|mask|loss|weight|train|learn|skip|ignore", re.IGNORECASE)
"""However short its value: who speaks, or what may mark a reply as no target."""


def without(message: Message, ignored: Collection[str]) -> Message:
    if not ignored:
        return message
    return {key: value for key, value in message.items() if key in ("role", "content") or key.lower() not in ignored}


@dataclass(frozen=True)
class Omissions:
    template: ChatTemplate
    given: list[Message]
    messages: list[Message]
    """In their normal form."""
    options: Options
    prompting: bool

    def refuse(self, text: str, lost: list[TextRef], ignored: Collection[str]) -> None:
        """`lost` are the texts that aren't in `text`. Any other value is lost if the text is the same without it."""
        all_lost = set(lost)
        found = [self._named(part, all_lost) for part in lost]
        found += [
            (name, what)
            for name, what, messages, options in self._reduced()
            if self.template.tried(messages, options, self.prompting) == text
        ]
        if not (omitted := {name: what for name, what in reversed(found) if name.lower() not in ignored}):
            return
        names = sorted(omitted)
        switch = ", switch thinking on with tokenizer.template_kwargs" * (
            self.template.knows_think_tags and bool(omitted.keys() & {THINK, *REASONING_KEYS})
        )
        raise Undecided(
            f"the chat template leaves out {', and '.join(omitted[name] for name in names)}. Set "
            f"tokenizer.chat_template to one that has a place for that{switch}, or move it with data.transform. "
            f"To train without it, set data.columns.ignore=[{','.join([*sorted(ignored), *names])}]",
            {"ignore": names},
        )

    def _named(self, part: TextRef, lost: set[TextRef]) -> tuple[str, str]:
        message, where = self.messages[part.place], f"message {part.place + 1}"
        if part.key == REASONING:
            key = next(key for key in REASONING_KEYS if self.given[part.place].get(key) == message[REASONING])
            return key, f"the `{key}` of {where}"
        if part.key == THINK:
            return THINK, f"the thoughts in the <think> tags of {where}"
        if part.key == "tool_calls" and TextRef(part.place, part.key, (0, "name")) not in lost and part.path[0]:
            return "parallel_tool_calls", f"the calls after the first in {where}"
        if part.key != "content":
            return part.key, f"the `{part.key}` of {where}"
        if "tool_calls" in message:
            return "content_with_calls", f"the text beside the calls of {where}"
        return f"{message['role']}_messages", f"text of {where}, which has the role {message['role']}"

    def _reduced(self) -> Iterator[tuple[str, str, list[Message], Options]]:
        """The chat without each of its other values in turn."""
        for key, value in self.options.items():
            if value and isinstance(value, list | dict):  # a switch may well be at the template's default
                yield key, f"the row's `{key}`", self.messages, {k: v for k, v in self.options.items() if k != key}
        others = {(own["role"], key): at for at, own in enumerate(self.messages) for key in own if _is_other(own, key)}
        for (role, key), place in others.items():
            reduced = [{k: v for k, v in own.items() if (own["role"], k) != (role, key)} for own in self.messages]
            yield key, f"the `{key[:40]}` of message {place + 1}", reduced, self.options
        if any(call["function"]["arguments"] for own in self.messages for call in own.get("tool_calls", ())):
            yield "tool_calls", "the calls' arguments", list(map(_without_arguments, self.messages)), self.options


def _is_other(message: Message, key: str) -> bool:
    if key in _LOCATED or key == "function_call" or (key in _LINKS and message["role"] in TOOL_ROLES):
        return False
    return bool(_HAS_A_SAY.search(key)) or not is_metadata(key, message[key])


def _without_arguments(message: Message) -> Message:
    calls = [call | {"function": call["function"] | {"arguments": {}}} for call in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message


# A chat as the text to train on. Two rules hold for every template.
#
# 1. The targets are what the model itself writes: from the end of the generation prompt through
# the token that stops it.
# 2. All that the chat holds is in the text, or the user has said that it may be left out.


Span = tuple[int, int]

_EMPTY_THOUGHT = re.compile(r"^\s*(<think>\s*)?</think>\s*")
_HALF_MARK = re.compile(r"[<\[][^>\]\s]*$")  # `<think>` and `<tool_call>` begin alike
_LONGEST_PROMPT = 2000


class Transcript(NamedTuple):
    text: str
    spans: Sequence[Span] = ()
    stops: Sequence[tuple[int, str]] = ()
    """Where a reply ends but the text goes on without a stop token, and the one that is the target there."""


class Transcripts:
    def __init__(self, template: ChatTemplate, is_stock: bool) -> None:
        """If it `is_stock`, the text is the template's alone, as a classifier is given it."""
        self._template, self._pieces, self._is_stock = template, ChatSegmenter(template), is_stock

    def of(
        self, given: list[Message], taught: Sequence[int] | None, options: Options, ignored: Collection[str]
    ) -> Transcript:
        """`taught` has the places of the replies that are targets. It is `None` for a prompt."""
        messages = self._template.normal([without(message, ignored) for message in given])
        options = {key: value for key, value in options.items() if key.lower() not in ignored}
        chat = _TranscriptBuilder(self._template, self._pieces, messages, options)
        layout = self._pieces.of(messages, options, prompting=taught is None)
        wanted = set(taught or ())
        pieces, absent = chat.restored(layout, wanted, may_add=not self._is_stock)
        omissions = Omissions(self._template, given, messages, options, taught is None)
        omissions.refuse(layout.text, [*layout.shortened, *absent], ignored)
        # A reply that was only calls, and has lost them, would teach the model to say nothing.
        shown = {piece.part.place for piece in pieces if piece.text}
        wanted = {place for place in wanted if place in shown or not given[place].get("tool_calls")}
        transcript = chat.transcript(pieces, layout.tail, wanted) if wanted else Transcript(layout.text)
        if self._is_stock:
            return Transcript(layout.text, [(start, min(end, len(layout.text))) for start, end in transcript.spans])
        return transcript


@dataclass(frozen=True)
class _TranscriptBuilder:
    template: ChatTemplate
    locator: ChatSegmenter
    messages: list[Message]
    options: Options

    def restored(
        self, layout: RenderedChat, taught: set[int], may_add: bool
    ) -> tuple[list[ChatSegment], list[TextRef]]:
        """The pieces with the thoughts that a template strips though the model writes them, and what is still absent.

        A reply that is no target stays as the template has it, as it would at inference.
        """
        absent = {place: list(parts) for place, parts in groupby(layout.absent, attrgetter("place"))}
        pieces, seen = [], set()
        for previous, piece, _, _ in _in_order(layout.pieces):
            place, head = piece.part.place, []
            if place in absent and place not in seen and self._speaker(piece) == "assistant":
                if may_add or place not in taught:
                    head = self._as_written(piece, absent[place])
                    head = head or self._in_think_tags(previous, piece, absent[place], place in taught)
                if head:
                    del absent[place]
            seen.add(place)
            pieces += head if head and place in taught else [piece]
        return pieces, [part for parts in absent.values() for part in parts]

    def transcript(self, pieces: list[ChatSegment], tail: str, taught: set[int]) -> Transcript:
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

    def _as_written(self, anchor: ChatSegment, absent: list[TextRef]) -> list[ChatSegment]:
        """A reply up to `anchor`, as it is when it ends the chat. Only the step before it is rendered with it."""
        place = anchor.part.place
        first = next((at for at in reversed(range(place)) if self.messages[at]["role"] in ("user", "assistant")), 0)
        chat = [QUESTION] * (self.messages[first]["role"] == "assistant") + self.messages[first : place + 1]
        own = [piece for piece in self.locator.of(chat, self.options).pieces if piece.part.place == len(chat) - 1]
        own = [piece._replace(part=piece.part._replace(place=place)) for piece in own]
        head = next((own[: at + 1] for at, piece in enumerate(own) if piece.part == anchor.part), [])
        return head if set(absent) <= {piece.part for piece in head} else []

    def _in_think_tags(
        self, previous: ChatSegment | None, anchor: ChatSegment, absent: list[TextRef], is_taught: bool
    ) -> list[ChatSegment]:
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
        return [
            ChatSegment(given + lacking + opening, thought, part),
            anchor._replace(before=closing + written.lstrip()),
        ]

    def _closing(self, piece: ChatSegment, gap: str) -> int:
        """How much of a gap without a stop token the model writes, such as the tag that closes a call."""
        reply = without(self.messages[piece.part.place], [RESULTS])
        if piece.part.key == "tool_calls":
            reply = reply | {"content": ""}  # which may come after the results
        alone = self.locator.of([QUESTION, reply], self.options).tail
        found = self.template.stops(self.options).first_in(alone)
        closing = alone[: found[0]].lstrip() if found else alone.strip()
        spaces = len(gap) - len(gap.lstrip())  # the reply's own may lie in either
        shared = closing[: shared_start(gap[spaces:], closing)]
        shared = shared if shared == closing else _HALF_MARK.sub("", shared)
        return spaces + len(shared) if shared else 0

    def _prompt(self, previous: ChatSegment | None) -> str:
        after_tool = previous is not None and (
            self._speaker(previous) in TOOL_ROLES or previous.part.key == "tool_calls"
        )
        return self.template.prompt(after_tool, self.options)

    def _speaker(self, piece: ChatSegment) -> str:
        return "tool" if piece.part.key == RESULTS else str(self.messages[piece.part.place]["role"])


def _in_order(pieces: list[ChatSegment]) -> Iterator[tuple[ChatSegment | None, ChatSegment, ChatSegment | None, Span]]:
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
    size = len(_HALF_MARK.sub("", gap[in_gap : in_gap + size]))
    end = in_gap + size if size else len(gap)
    # Where history closes a thought that the prompt opens, a model that isn't to think is given that as well.
    return _Divided(gap[:end], prompt[in_prompt + size :], _EMPTY_THOUGHT.sub("", gap[end:]))
