"""A column's messages in the form that chat templates take. What has that form already stays as it is."""

import json
from typing import Any

from plait.data.columns import Fields

Message = dict[str, Any]

_ROLES = {"human": "user", "observation": "tool", "function_response": "tool"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bot", "bing", "bard", "model", "ai", "function_call"), "assistant")
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_KEYS = {"role": "role", "from": "role", "content": "content", "value": "content"}


def turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def is_taught(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def messages_in(fields: Fields, role: str) -> list[Message]:
    given = fields.structure(role)
    given = [given] if isinstance(given, dict) else given or []
    if not isinstance(given, list):
        raise fields.wrong(role, 'must be a list of messages, such as [{"role": "user", "content": "Hi"}]')
    messages: list[Message] = []
    try:
        messages.extend(map(_message, given))
    except ValueError as error:
        raise fields.wrong(role, f"has, as message {len(messages) + 1}, {error}") from None
    return messages


def _message(given: Any) -> Message:
    items = given.items() if isinstance(given, dict) else ()
    message: Message = {_KEYS.get(str(key).lower(), str(key)): value for key, value in items}
    if not isinstance(message.get("role"), str) or not message.keys() & {"content", "tool_calls", "function_call"}:
        raise ValueError(f"{str(given)[:60]!r}. A message has `role` and `content`, or `from` and `value`")
    speaker = message["role"].strip().lower()
    message["role"] = _ROLES.get(speaker, speaker)
    if message["role"] not in _KNOWN_ROLES:
        raise ValueError(f"the role {speaker[:40]!r}. Make it one of {', '.join(_KNOWN_ROLES)} with data.transform")
    if "content" in message:
        message["content"] = _content(message["content"], message["role"])
    if speaker == "function_call":
        message |= {"content": "", "tool_calls": _calls(message["content"])}
    if message.get("function_call") and not message.get("tool_calls"):
        message["tool_calls"] = [{"type": "function", "function": message["function_call"]}]
    calls = message.get("tool_calls") or []
    if not (isinstance(calls, list) and all(isinstance(call, dict) for call in calls)):
        raise ValueError("`tool_calls` that are no list of mappings")
    if message.get("content") is None and not calls:
        raise ValueError("one whose content is null. Fill it in, or drop such rows with data.transform")
    return message


def _content(content: Any, role: str) -> Any:
    if isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content):
        if kinds := [part["type"] for part in content if not isinstance(part.get("text"), str)]:
            raise ValueError(f"a part of type {kinds[0]!r}. plait trains on text alone")
        return "".join(part["text"] for part in content)
    if not isinstance(content, str | None) and role in ("system", "user", "assistant"):
        raise ValueError(f"content of type {type(content).__name__}. It must be text")
    return content


def _calls(text: Any) -> list[dict[str, Any]]:
    try:
        calls = json.loads(text)
    except (ValueError, TypeError, RecursionError):
        raise ValueError('a function call that is no JSON such as {"name": "add", "arguments": {}}') from None
    return [{"type": "function", "function": call} for call in (calls if isinstance(calls, list) else [calls])]
