"""Renders a chat as the text to train on. Two rules hold for every template.

First, the targets are what the model itself writes: from the end of the generation prompt through the token that stops
it. Second, all that the chat holds is in the text, unless the user has said that it may be left out.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import lru_cache
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from plait.data.chats.messages import (
    REASONING,
    REASONING_KEYS,
    TOOL_ROLES,
    Message,
    common_prefix_length,
    without_marks,
)
from plait.data.chats.segments import (
    RESULTS,
    THINK,
    ChatSegment,
    ChatSegmenter,
    RenderedChat,
    TextRef,
    join_segments,
    split_think_tags,
)
from plait.data.chats.template import QUESTION, ChatTemplate, Options
from plait.data.unused_columns import is_metadata
from plait.errors import Undecided

_LOCATED = ("role", "content", "tool_calls", REASONING, RESULTS)
_CALL_LINKS = ("tool_call_id", "name")
"""In a tool's result, these keys only say which call it answers."""
_MEANINGFUL_KEY = re.compile("^name$|mask|loss|weight|train|learn|skip|ignore", re.IGNORECASE)
"""Matches keys that matter however short their value is: who speaks, or what may switch a reply's loss off."""

Span = tuple[int, int]

_EMPTY_THOUGHT = re.compile(r"^\s*(<think>\s*)?</think>\s*")
_PARTIAL_TAG = re.compile(r"[<\[][^>\]\s]*$")  # `<think>` and `<tool_call>` begin alike
_LONGEST_PROMPT = 2000


class Transcript(NamedTuple):
    """A chat's text, with the character spans that are targets."""

    text: str
    spans: Sequence[Span] = ()
    stops: Sequence[tuple[int, str]] = ()
    """The positions where a reply ends but the text has no stop token, each with the token that is the target there."""


class TranscriptRenderer:
    def __init__(self, template: ChatTemplate, template_only: bool) -> None:
        """With `template_only`, nothing is added to the template's text, as a classifier in transformers gets it."""
        self._template, self._segmenter, self._template_only = template, ChatSegmenter(template), template_only

    def render(
        self, given: list[Message], target_turns: Sequence[int] | None, options: Options, ignored: Collection[str]
    ) -> Transcript:
        """`target_turns` has the indices of the replies that are trained on. It is `None` for a prompt."""
        messages = self._template.normalize([_without_keys(message, ignored) for message in given])
        options = {key: value for key, value in options.items() if key.lower() not in ignored}
        chat = _TranscriptBuilder(self._template, self._segmenter, messages, options)
        rendered = self._segmenter.render(messages, options, add_generation_prompt=target_turns is None)
        wanted = set(target_turns or ())
        segments, absent = chat.restore_thoughts(rendered, wanted, may_add=not self._template_only)
        omissions = OmissionCheck(self._template, given, messages, options, target_turns is None)
        omissions.check(rendered.text, [*rendered.shortened, *absent], ignored)
        # A reply that was only calls, and has lost them, would teach the model to say nothing.
        shown = {segment.ref.turn for segment in segments if segment.text}
        wanted = {index for index in wanted if index in shown or not given[index].get("tool_calls")}
        transcript = chat.build(segments, rendered.tail, wanted) if wanted else Transcript(rendered.text)
        if self._template_only:
            return Transcript(rendered.text, [(start, min(end, len(rendered.text))) for start, end in transcript.spans])
        return transcript


@dataclass(frozen=True)
class _TranscriptBuilder:
    template: ChatTemplate
    segmenter: ChatSegmenter
    messages: list[Message]
    options: Options

    def restore_thoughts(
        self, rendered: RenderedChat, target_turns: set[int], may_add: bool
    ) -> tuple[list[ChatSegment], list[TextRef]]:
        """Put back the thoughts that a template strips though the model writes them, and return what is still absent.

        A reply that is no target stays as the template has it, as it would at inference.
        """
        absent = {index: list(refs) for index, refs in groupby(rendered.absent, attrgetter("turn"))}
        segments, seen = [], set()
        for previous, segment, _, _ in _with_neighbours(rendered.segments):
            index, head = segment.ref.turn, []
            if index in absent and index not in seen and self._speaker(segment) == "assistant":
                if may_add or index not in target_turns:
                    head = self._render_as_last(segment, absent[index])
                    head = head or self._in_think_tags(previous, segment, absent[index], index in target_turns)
                if head:
                    del absent[index]
            seen.add(index)
            segments += head if head and index in target_turns else [segment]
        return segments, [ref for refs in absent.values() for ref in refs]

    def build(self, segments: list[ChatSegment], tail: str, target_turns: set[int]) -> Transcript:
        """Mark each target reply, from the end of its generation prompt through its stop token."""
        text, stops = join_segments(segments) + tail, self.template.stops(self.options)
        spans, missing, start = [], [], None
        for previous, segment, following, (begin, end) in _with_neighbours(segments):
            if segment.ref.turn not in target_turns or segment.ref.key == RESULTS:
                continue
            if start is None:
                start = begin - len(_split_gap(self._generation_prompt(previous), segment.before).written)
            gap = following.before if following else tail
            next_reply = following.ref.turn if following and self._speaker(following) == "assistant" else None
            if found := stops.find_first(gap):
                end += found[1]
            elif next_reply == segment.ref.turn or (next_reply in target_turns and not gap.strip()):
                continue
            else:
                end += self._closing_length(segment, gap)
                stop = stops.after_calls if segment.ref.key == "tool_calls" else stops.after_text
                if stop and not following:
                    text, end = text[:end] + stop, end + len(stop)
                elif stop:
                    missing.append((end, stop))
            spans.append((start, end))
            start = None
        return Transcript(text, spans, missing)

    def _render_as_last(self, anchor: ChatSegment, absent: list[TextRef]) -> list[ChatSegment]:
        """Render a reply up to `anchor` as if it ended the chat. Only the turn before it is rendered with it."""
        index = anchor.ref.turn
        first = next((at for at in reversed(range(index)) if self.messages[at]["role"] in ("user", "assistant")), 0)
        chat = self.messages[first : index + 1]
        if chat[0]["role"] == "assistant":
            chat = [QUESTION, *chat]
        own = [
            segment
            for segment in self.segmenter.render(chat, self.options).segments
            if segment.ref.turn == len(chat) - 1
        ]
        own = [segment._replace(ref=segment.ref._replace(turn=index)) for segment in own]
        head = next((own[: at + 1] for at, segment in enumerate(own) if segment.ref == anchor.ref), [])
        return head if set(absent) <= {segment.ref for segment in head} else []

    def _in_think_tags(
        self, previous: ChatSegment | None, anchor: ChatSegment, absent: list[TextRef], is_target: bool
    ) -> list[ChatSegment]:
        """A thought that even the last reply loses follows the generation prompt, in `<think>` tags."""
        (ref, *others), prompt = absent, self._generation_prompt(previous)
        if others or ref.key not in (THINK, REASONING) or not self.template.knows_think_tags:
            return []
        if is_target and "</think>" in prompt:  # thinking is switched off
            return []
        message = self.messages[ref.turn]
        content = message["content"] if ref.key == THINK else f"{str(message[REASONING]).strip()}\n</think>\n\n"
        opening, thought, closing, _ = split_think_tags(without_marks(content))
        given, lacking, written = _split_gap(prompt, anchor.before)
        opening = "" if "<think>" in prompt else opening if "<think>" in opening else "<think>\n"
        return [
            ChatSegment(given + lacking + opening, thought, ref),
            anchor._replace(before=closing + written.lstrip()),
        ]

    def _closing_length(self, segment: ChatSegment, gap: str) -> int:
        """Return how much of a gap without a stop token the model writes, such as the tag that closes a call."""
        reply = _without_keys(self.messages[segment.ref.turn], [RESULTS])
        if segment.ref.key == "tool_calls":
            reply = reply | {"content": ""}  # which may come after the results
        alone = self.segmenter.render([QUESTION, reply], self.options).tail
        found = self.template.stops(self.options).find_first(alone)
        closing = alone[: found[0]].lstrip() if found else alone.strip()
        spaces = len(gap) - len(gap.lstrip())  # the reply's own may lie in either
        shared = closing[: common_prefix_length(gap[spaces:], closing)]
        shared = shared if shared == closing else _PARTIAL_TAG.sub("", shared)
        return spaces + len(shared) if shared else 0

    def _generation_prompt(self, previous: ChatSegment | None) -> str:
        after_tool = previous is not None and (
            self._speaker(previous) in TOOL_ROLES or previous.ref.key == "tool_calls"
        )
        return self.template.generation_prompt(after_tool, self.options)

    def _speaker(self, segment: ChatSegment) -> str:
        return "tool" if segment.ref.key == RESULTS else str(self.messages[segment.ref.turn]["role"])


def _with_neighbours(
    segments: list[ChatSegment],
) -> Iterator[tuple[ChatSegment | None, ChatSegment, ChatSegment | None, Span]]:
    """Yield each segment between its neighbours, with the span of its text."""
    end = 0
    for previous, segment, following in zip([None, *segments], segments, [*segments[1:], None], strict=False):
        start = end + len(segment.before)
        end = start + len(segment.text)
        yield previous, segment, following, (start, end)


class _SplitGap(NamedTuple):
    given: str
    lacking: str
    """The end of the generation prompt, where a chat's history has something else."""
    written: str


def _split_gap(prompt: str, gap: str) -> _SplitGap:
    """Split the text before a reply into what a model is given as `prompt`, and what it writes itself."""
    if prompt and (found := gap.rfind(prompt)) >= 0:
        return _SplitGap(gap[: found + len(prompt)], "", gap[found + len(prompt) :])
    given, lacking, written = _match_prompt(prompt, gap[-_LONGEST_PROMPT:])
    return _SplitGap(gap[:-_LONGEST_PROMPT] + given, lacking, written)


@lru_cache(1024)
def _match_prompt(prompt: str, gap: str) -> _SplitGap:
    in_prompt, in_gap, size = SequenceMatcher(None, prompt, gap, autojunk=False).find_longest_match()
    size = len(_PARTIAL_TAG.sub("", gap[in_gap : in_gap + size]))
    end = in_gap + size if size else len(gap)
    # Where history closes a thought that the prompt opens, a model that isn't to think is given that as well.
    return _SplitGap(gap[:end], prompt[in_prompt + size :], _EMPTY_THOUGHT.sub("", gap[end:]))


@dataclass(frozen=True)
class OmissionCheck:
    """Finds what a template leaves out of a chat, under the names that `data.columns.ignore` takes for it."""

    template: ChatTemplate
    given: list[Message]
    messages: list[Message]
    """The `given` messages in their normalized form."""
    options: Options
    add_generation_prompt: bool

    def check(self, text: str, lost: list[TextRef], ignored: Collection[str]) -> None:
        """Refuse the `lost` texts, and any value without which `text` is the same, unless they are ignored."""
        all_lost = set(lost)
        found = [self._describe(ref, all_lost) for ref in lost]
        found += [
            (name, what)
            for name, what, messages, options in self._ablations()
            if self.template.try_render(messages, options, self.add_generation_prompt) == text
        ]
        if not (omitted := {name: what for name, what in reversed(found) if name.lower() not in ignored}):
            return
        names = sorted(omitted)
        loses_thoughts = self.template.knows_think_tags and omitted.keys() & {THINK, *REASONING_KEYS}
        switch = ", switch thinking on with tokenizer.template_kwargs" if loses_thoughts else ""
        raise Undecided(
            f"the chat template leaves out {', and '.join(omitted[name] for name in names)}. Set "
            f"tokenizer.chat_template to one that has a place for that{switch}, or move it with data.transform. "
            f"To train without it, set data.columns.ignore=[{','.join([*sorted(ignored), *names])}]",
            {"ignore": names},
        )

    def _describe(self, ref: TextRef, lost: set[TextRef]) -> tuple[str, str]:
        message, where = self.messages[ref.turn], f"message {ref.turn + 1}"
        if ref.key == REASONING:
            key = next(key for key in REASONING_KEYS if self.given[ref.turn].get(key) == message[REASONING])
            return key, f"the `{key}` of {where}"
        if ref.key == THINK:
            return THINK, f"the thoughts in the <think> tags of {where}"
        if ref.key == "tool_calls" and TextRef(ref.turn, ref.key, (0, "name")) not in lost and ref.path[0]:
            return "parallel_tool_calls", f"the calls after the first in {where}"
        if ref.key != "content":
            return ref.key, f"the `{ref.key}` of {where}"
        if "tool_calls" in message:
            return "content_with_calls", f"the text beside the calls of {where}"
        return f"{message['role']}_messages", f"text of {where}, which has the role {message['role']}"

    def _ablations(self) -> Iterator[tuple[str, str, list[Message], Options]]:
        """Yield the chat without each of its other values in turn."""
        for key, value in self.options.items():
            if value and isinstance(value, list | dict):  # a switch may well be at the template's default
                yield key, f"the row's `{key}`", self.messages, {k: v for k, v in self.options.items() if k != key}
        others = {(own["role"], key): at for at, own in enumerate(self.messages) for key in own if _is_other(own, key)}
        for (role, key), index in others.items():
            reduced = [{k: v for k, v in own.items() if (own["role"], k) != (role, key)} for own in self.messages]
            yield key, f"the `{key[:40]}` of message {index + 1}", reduced, self.options
        if any(call["function"]["arguments"] for own in self.messages for call in own.get("tool_calls", ())):
            yield "tool_calls", "the calls' arguments", list(map(_without_arguments, self.messages)), self.options


def _without_keys(message: Message, ignored: Collection[str]) -> Message:
    if not ignored:
        return message
    return {key: value for key, value in message.items() if key in ("role", "content") or key.lower() not in ignored}


def _is_other(message: Message, key: str) -> bool:
    if key in _LOCATED or key == "function_call" or (key in _CALL_LINKS and message["role"] in TOOL_ROLES):
        return False
    return bool(_MEANINGFUL_KEY.search(key)) or not is_metadata(key, message[key])


def _without_arguments(message: Message) -> Message:
    calls = [call | {"function": call["function"] | {"arguments": {}}} for call in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message
