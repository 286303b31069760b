"""Converts a column's messages to the form that chat templates take. Messages in that form stay as they are."""

import re
import secrets
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeGuard

from plait.data.columns import RowFields
from plait.data.readers.json_rows import parse_json

Message = dict[str, Any]

TOOL_ROLES = ("tool", "function", "ipython")
REASONING = "reasoning_content"
REASONING_KEYS = (REASONING, "thinking", "reasoning")

IMAGE_MARK = f"q{secrets.token_hex(6)}i"
"""Stands for an image in a text, until the template or the processor writes its own. No row holds it."""
IMAGE_PARTS = f"{IMAGE_MARK}_parts"
"""The key under which a message that has just been read keeps an `ImagePart` for each of its marks."""
PART_MARK = f"q{secrets.token_hex(6)}p"
"""Ends a text part whose end wouldn't show otherwise: an empty one, or one that another text part follows."""

_ROLES = {"human": "user", "observation": "tool", "function_response": "tool"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bot", "bing", "bard", "model", "ai", "function_call"), "assistant")
_KNOWN_ROLES = ("system", "developer", "user", "assistant", *TOOL_ROLES)
_LOSS_FLAGS = ("weight", "loss", "loss_mask", "step_loss_mask", "trainable", "train", "training")
_ON, _OFF = (1, "1", "true", "True"), (0, "0", "false", "False")
_TEXT_PARTS, _THOUGHT_PARTS = ("text", "input_text", "output_text"), ("thinking", "reasoning")
_IMAGE_TYPES = ("image", "image_url", "input_image")
_IMAGE_KEYS = ("image", "path", "url", "image_url", "bytes", "base64")
_KEYS = {"role": "role", "from": "role", "content": "content", "value": "content"}


class ImagePart(NamedTuple):
    value: Any = None
    """The part's own image, or `None` if it takes one from the row's column."""
    number: int | None = None
    """Its `index` in that column, if it gives one."""


def is_parts(content: Any) -> TypeGuard[list[dict[str, Any]]]:
    return isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)


def is_image_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _IMAGE_TYPES


def has_images(message: Message) -> bool:
    return isinstance(content := message.get("content"), str) and IMAGE_MARK in content


def has_parts(message: Message) -> bool:
    return isinstance(content := message.get("content"), str) and (IMAGE_MARK in content or PART_MARK in content)


def with_parts(message: Message) -> Message:
    """Return a message whose content has marks in the form that templates take: as a list of parts."""
    if not has_parts(message):
        return message
    parts: list[dict[str, str]] = []
    for between_images in message["content"].split(IMAGE_MARK):
        *texts, last = between_images.split(PART_MARK)
        parts += [*({"type": "text", "text": text} for text in texts + [last] * bool(last)), {"type": "image"}]
    return message | {"content": parts[:-1]}


def join_parts(texts: Sequence[str], keeps_parts: bool) -> str:
    """Make one content of a message's texts and image marks."""
    if not keeps_parts or len(texts) < 2:
        return "".join(texts)
    pairs = zip(texts, [*texts[1:], IMAGE_MARK], strict=True)
    return "".join(text + PART_MARK * (not text or IMAGE_MARK not in (text, after)) for text, after in pairs)


def without_marks(text: str) -> str:
    return text.replace(IMAGE_MARK, "").replace(PART_MARK, "")


def make_message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def is_target(message: Message) -> bool:
    """Tell whether a message is trained on: it is the assistant's, and no flag such as `weight: 0` turns it off."""
    is_off = any(is_loss_flag(key, value) and value in _OFF for key, value in message.items())
    return message["role"] == "assistant" and not is_off


def is_loss_flag(key: str, value: Any) -> bool:
    """Tell whether a key switches a message's loss on or off. A weight of 0.5 is no such switch."""
    return key.lower() in _LOSS_FLAGS and value in (*_ON, *_OFF)


def read_messages(fields: RowFields, role: str) -> list[Message]:
    """Return the messages in the column that has this role, which may hold them as JSON text."""
    given = fields.structure(role)
    given = [given] if isinstance(given, dict) else given or []
    if not isinstance(given, list):
        raise fields.error(role, 'must be a list of messages, such as [{"role": "user", "content": "Hi"}]')
    messages: list[Message] = []
    keeps_parts = fields.columns.keeps_parts
    try:
        messages.extend(_parse_message(message, keeps_parts) for each in given for message in _split_exchange(each))
    except ValueError as error:
        raise fields.error(role, f"has, as message {len(messages) + 1}, {error}") from None
    return messages


def _split_exchange(given: Any) -> list[Any]:
    """The Cauldron and its kin keep a question and its answer in one entry."""
    if isinstance(given, dict) and {"user", "assistant"} <= given.keys() <= {"user", "assistant", "source"}:
        return [make_message(role, given[role]) for role in ("user", "assistant")]
    return [given]


def _parse_message(given: Any, keeps_parts: bool) -> Message:
    items = given.items() if isinstance(given, dict) else ()
    message: Message = {_KEYS.get(str(key).lower(), str(key)): value for key, value in items}
    if not isinstance(message.get("role"), str) or not message.keys() & {"content", "tool_calls", "function_call"}:
        raise ValueError(f"{str(given)[:60]!r}. A message has `role` and `content`, or `from` and `value`")
    speaker = message["role"].strip().lower()
    message["role"] = _ROLES.get(speaker, speaker)
    if message["role"] not in _KNOWN_ROLES:
        raise ValueError(f"the role {speaker[:40]!r}. Make it one of {', '.join(_KNOWN_ROLES)} with data.transform")
    if "content" in message:
        message |= _parse_content(message, keeps_parts and speaker != "function_call")
    if speaker == "function_call":
        message |= {"content": "", "tool_calls": _parse_calls(message["content"])}
    if message.get("function_call") and not message.get("tool_calls"):
        message["tool_calls"] = [{"type": "function", "function": message["function_call"]}]
    calls = message.get("tool_calls") or []
    if not (isinstance(calls, list) and all(isinstance(call, dict) for call in calls)):
        raise ValueError("`tool_calls` that are no list of mappings")
    if message.get("content") is None and not calls:
        raise ValueError("one whose content is null. Fill it in, or drop such rows with data.transform")
    return message


def _parse_content(message: Message, keeps_parts: bool) -> Message:
    content, role = message["content"], message["role"]
    if is_parts(content):
        thinks = role == "assistant" and not message.get(REASONING)
        thoughts = [part for part in content if thinks and part["type"] in _THOUGHT_PARTS]
        texts = [part for part in content if part not in thoughts]
        pieces = [_part_text(part, role in TOOL_ROLES or part["type"] in _TEXT_PARTS) for part in texts]
        own: Message = {"content": join_parts(pieces, keeps_parts)}
        if images := [_parse_image(part) for part in texts if is_image_part(part)]:
            own[IMAGE_PARTS] = images
        return own | ({REASONING: "".join(_part_text(part, True) for part in thoughts)} if thoughts else {})
    if not isinstance(content, str | None) and role not in TOOL_ROLES:
        raise ValueError(f"content of type {type(content).__name__}. It must be text")
    return {}


def _parse_image(part: dict[str, Any]) -> ImagePart:
    value = next((part[key] for key in _IMAGE_KEYS if part.get(key)), None)
    if isinstance(value, dict) and "url" in value:  # as OpenAI's API has it
        value = value["url"]
    return ImagePart(value, index if isinstance(index := part.get("index"), int) else None)


def _part_text(part: dict[str, Any], is_text: bool) -> str:
    if is_image_part(part):
        return IMAGE_MARK
    if media := re.search("audio|video", str(part["type"])):
        raise ValueError(f"a part of type {part['type']!r}. plait doesn't train on {media[0]}")
    text = next((part[key] for key in ("text", *_THOUGHT_PARTS) if part.get(key) is not None), None)
    if not (is_text and isinstance(text, str)):
        if part["type"] not in (*_TEXT_PARTS, *_THOUGHT_PARTS * is_text):
            raise ValueError(f"a part of type {part['type']!r}. plait trains on text and images")
        problem = "is missing or null" if text is None else f"is of type {type(text).__name__}"
        raise ValueError(
            f"a part of type {part['type']!r} whose `text` {problem}. Make it text, or drop it with data.transform"
        )
    if flags := [key for key, value in part.items() if is_loss_flag(str(key), value) and value in _OFF]:
        raise ValueError(f"a part with `{flags[0]}`. Only a whole message can be marked as no target")
    return text


def _parse_calls(text: Any) -> list[dict[str, Any]]:
    try:
        calls = parse_json(text)
    except (ValueError, TypeError):
        raise ValueError('a function call that is no JSON such as {"name": "add", "arguments": {}}') from None
    return [{"type": "function", "function": call} for call in (calls if isinstance(calls, list) else [calls])]


def common_prefix_length(one: Sequence[object], other: Sequence[object]) -> int:
    return bisect_left(range(min(len(one), len(other))), True, key=lambda last: one[: last + 1] != other[: last + 1])
