"""What of a chat a template leaves out, by the names that `data.columns.ignore` has for it."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from plait.data.chats.messages import REASONING, REASONING_KEYS, TOOL_ROLES, Message
from plait.data.chats.pieces import RESULTS, THINK, TextRef
from plait.data.chats.template import ChatTemplate, Options
from plait.data.unread import is_metadata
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
