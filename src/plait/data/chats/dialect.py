"""The form in which a template takes messages. Templates differ in that, so each is tried on made-up chats."""

import json
from collections.abc import Callable
from functools import cached_property
from typing import Any

from plait.data.chats.messages import REASONING, REASONING_KEYS, TOOL_ROLES, Message, is_loss_mark, make_message
from plait.data.files.json_text import parse_json

STAND_IN = "qzjxstandin"
"""Put in place of a message's text, to see where the template puts that. No escaping changes it."""

QUESTION = make_message("user", "Hi")
_ID = "a12345678"  # Mistral's templates insist on nine characters


def calling(arguments: Any, count: int = 1) -> Message:
    call = {"id": _ID, "type": "function", "function": {"name": "look", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call] * count}


def result(content: Any) -> Message:
    return {"role": "tool", "name": "look", "tool_call_id": _ID, "content": content}


class Dialect:
    def __init__(self, tried: Callable[[list[Message]], str]) -> None:
        """`tried` renders messages as they are, and gives no text where the template fails."""
        self._tried = tried

    def normal(self, given: Message) -> Message:
        """One form for all that means the same. Empty keys go, since templates take their presence for a value."""
        message = {
            key: value
            for key, value in given.items()
            if value not in (None, "", [], {}) and not is_loss_mark(key, value)
        }
        content = message["content"] = "" if given.get("content") is None else given["content"]
        if not (isinstance(content, str) or (isinstance(content, dict | list) and self._takes_structures)):
            message["content"] = _as_json(content)
        if keys := [key for key in REASONING_KEYS if isinstance(message.get(key), str)]:
            thought = message[keys[0]]
            message = {key: own for key, own in message.items() if key not in keys or own != thought}
            message[REASONING] = thought
        if "tool_calls" in message:
            message["tool_calls"] = list(map(_normal_call, message["tool_calls"]))
        return message

    def spelled(self, normal: Message) -> Message:
        message = dict(normal)
        if REASONING in message:
            message[self._reasoning_key] = message.pop(REASONING)
        if "tool_calls" in message:
            return self._spelled_calls(message, *self._form_of_calls)
        return message if message["role"] in TOOL_ROLES else self._in_parts(message)

    def _spelled_calls(self, message: Message, no_content: str | None, as_text: bool) -> Message:
        calls = [_with_text_arguments(call) if as_text else call for call in message["tool_calls"]]
        message = message | {"tool_calls": calls}
        return self._in_parts(message) if message["content"] else message | {"content": no_content}

    def _in_parts(self, message: Message) -> Message:
        return message | {"content": [{"type": "text", "text": message["content"]}]} if self._needs_parts else message

    @cached_property
    def _needs_parts(self) -> bool:
        contents = STAND_IN, [{"type": "text", "text": STAND_IN}]
        text, parts = (self._tried([QUESTION | {"content": content}]) for content in contents)
        return STAND_IN not in text and STAND_IN in parts

    @cached_property
    def _reasoning_key(self) -> str:
        question, replies = (
            self.spelled(QUESTION),
            list(map(self.spelled, (make_message("assistant", "Yes"), calling({})))),
        )
        chats = ((key, [question, reply | {key: STAND_IN}]) for reply in replies for key in REASONING_KEYS)
        return next((key for key, chat in chats if STAND_IN in self._tried(chat)), REASONING)

    @cached_property
    def _form_of_calls(self) -> tuple[str | None, bool]:
        """The content of a message that only calls, and whether arguments are given as JSON text."""
        question, arguments, endings = self._in_parts(QUESTION), {"key": STAND_IN}, {}
        for as_text in (False, True):
            for form in ((None, as_text), ("", as_text)):
                text = self._tried([question, self._spelled_calls(calling(arguments), *form)])
                has_python = str(arguments) in text or text.count("None") > self._tried([question]).count("None")
                if STAND_IN in text and not has_python:
                    endings[form] = len(text.rpartition(STAND_IN)[2])  # without content, some lose their end mark
            if endings:
                return max(endings, key=endings.__getitem__)
        return "", False

    @cached_property
    def _takes_structures(self) -> bool:
        """As a tool's result."""
        chat = [QUESTION, calling({}), result({"key": STAND_IN})]
        return STAND_IN in self._tried(list(map(self.spelled, chat)))


def _normal_call(call: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(function := call.get("function"), dict):
        function = {key: value for key, value in call.items() if key not in ("id", "type")}
        call = {key: value for key, value in call.items() if key == "id"}
    if "arguments" not in function:
        function = {"arguments" if key in ("parameters", "args") else key: own for key, own in function.items()}
    return {"type": "function", **call, "function": function | {"arguments": _parsed(function.get("arguments"))}}


def _parsed(arguments: Any) -> Any:
    """APIs give the mapping as JSON text, which most templates would encode once more."""
    value = arguments
    while isinstance(value, str) and value.strip():
        try:
            value = parse_json(value)
        except ValueError:
            return arguments
    return value if isinstance(value, dict) else {} if value is None or isinstance(value, str) else arguments


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    text = arguments if isinstance(arguments, str) else _as_json(arguments)
    return call | {"function": call["function"] | {"arguments": text}}


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
