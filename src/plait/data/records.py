"""Rows of any shape as the four kinds of record that can be tokenized."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

from plait.data.batch import NO_TARGET
from plait.data.chats.messages import Message, is_taught, make_message, messages_in, shared_start
from plait.data.columns import PREFERENCE, PREFERENCE_IDS, RowFields, RowKind, plain_name


@dataclass(frozen=True)
class Ids:
    input_ids: list[int]
    labels: list[int]


@dataclass(frozen=True)
class PromptCompletion:
    prompt: str
    completion: str | None
    """`None` where the model is to write it."""


@dataclass(frozen=True)
class Document:
    text: str
    left_context: str | None = None
    """Of a later piece of a long document, the word before it."""
    has_more: bool = False


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    taught: tuple[int, ...] | None
    """The places of the messages that are targets; `None` where the model is to write the next one."""
    options: dict[str, Any] = field(default_factory=dict)
    """For the template, such as `tools`."""
    ignored: frozenset[str] = frozenset()
    """`data.columns.ignore`, in lower case."""


Record = Ids | PromptCompletion | Document | Chat

_MESSAGES_AS_JSON = re.compile(r'\s*\[\s*\{\s*"(role|content|from)"\s*:')


def records_of(fields: RowFields, reads: RowKind) -> tuple[Record, ...]:
    """One, or the chosen and the rejected."""
    if reads == "prompts":
        return (_prompt(fields),)
    if fields.shape in (PREFERENCE, PREFERENCE_IDS):
        return _preference(fields)[: 2 if reads == "pairs" else 1]
    return (_example(fields),)


def _example(fields: RowFields) -> Record:
    match fields.shape:
        case ("input_ids",):
            return _ids(fields)
        case ("messages",):
            messages = messages_in(fields, "messages")
            replies = [role for role in ("chosen", "completion") if role in fields]
            if replies and messages and messages[-1]["role"] != "assistant":
                return _chat(fields, messages, _turns(fields, replies[0], "assistant"))
            return _chat(fields, [], messages)
        case ("instruction", reply):
            return _chat(fields, _instruction(fields), _turns(fields, reply, "assistant"))
        case ("text",):
            return Document(fields.text("text"), fields.row.left_context, fields.row.has_more)
    return _completed(fields, "completion")


def _prompt(fields: RowFields) -> Record:
    (role,) = fields.shape
    if role == "input_ids":
        if not (ids := _ids(fields).input_ids):
            raise fields.wrong(role, "is empty. A prompt needs at least one token")
        return Ids(ids, [NO_TARGET] * len(ids))
    if role != "instruction" and role != "messages" and not _is_chat(fields, role):
        return PromptCompletion(fields.text(role), None)
    messages = _instruction(fields) if role == "instruction" else messages_in(fields, role)
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not messages:
        raise fields.wrong(role, "has no message for the assistant to answer")
    return replace(_chat(fields, messages, []), taught=None)


def _preference(fields: RowFields) -> tuple[Record, ...]:
    if fields.shape == PREFERENCE_IDS:
        before = fields.ids("prompt_ids")
        return tuple(Ids(before + own, [NO_TARGET] * len(before) + own) for own in map(fields.ids, PREFERENCE_IDS))
    if all(_is_chat(fields, side) for side in PREFERENCE):
        chosen, rejected = (messages_in(fields, side) for side in PREFERENCE)
        if shared := shared_start(chosen[:-1], rejected[:-1]):  # each side is the whole chat
            return tuple(_chat(fields, own[:shared], own[shared:]) for own in (chosen, rejected))
    return tuple(_completed(fields, side) for side in PREFERENCE)


def _completed(fields: RowFields, role: str) -> PromptCompletion | Chat:
    if "prompt" in fields or not fields.names.keys() & {"messages", "instruction"}:
        if not (_is_chat(fields, "prompt") or _is_chat(fields, role)):
            return PromptCompletion(fields.text("prompt"), fields.text(role))
        before = _turns(fields, "prompt", "user")
    else:
        before = messages_in(fields, "messages") if "messages" in fields else _instruction(fields)
    return _chat(fields, before, _turns(fields, role, "assistant"))


def _turns(fields: RowFields, role: str, speaker: str) -> list[Message]:
    if role not in fields:
        return []
    is_text = role != "messages" and not _is_chat(fields, role)
    return [make_message(speaker, fields.text(role))] if is_text else messages_in(fields, role)


def _is_chat(fields: RowFields, role: str) -> bool:
    value = fields.value(role)
    return bool(_MESSAGES_AS_JSON.match(value)) if isinstance(value, str) else isinstance(value, list | dict)


def _instruction(fields: RowFields) -> list[Message]:
    history = fields.structure("history") or []
    if not (
        isinstance(history, list) and all(type(own) is list and [*map(type, own)] == [str, str] for own in history)
    ):
        raise fields.wrong("history", "must be a list of pairs, each of an instruction and its output")
    earlier = [
        make_message(role, text) for pair in history for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    texts = (text for text in map(fields.text, ("instruction", "input")) if text.strip())
    return [*earlier, make_message("user", "\n\n".join(texts))]


def _chat(fields: RowFields, before: list[Message], answers: list[Message]) -> Chat:
    """Only the assistant's messages among `answers` are targets."""
    if all(message["role"] != "system" for message in [*before, *answers][:1]) and (system := fields.text("system")):
        before = [make_message("system", system), *before]
    if not isinstance(options := fields.structure("chat_template_kwargs") or {}, dict):
        raise fields.wrong("chat_template_kwargs", 'must be a mapping, such as {"enable_thinking": false}')
    if tools := fields.structure("tools"):
        if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
            raise fields.wrong("tools", "must be a list with a JSON schema for each tool")
        options = options | {"tools": tools}
    taught = tuple(len(before) + place for place, message in enumerate(answers) if is_taught(message))
    return Chat([*before, *answers], taught, options, frozenset(map(plain_name, fields.columns.ignored)))


def _ids(fields: RowFields) -> Ids:
    ids = fields.ids("input_ids")
    roles = "labels", "completion_mask", "attention_mask"
    labels, taught, mask = lists = [fields.ids(role) if role in fields else None for role in roles]
    for role, values in zip(roles, lists, strict=True):
        if values is not None and len(values) != len(ids):
            raise fields.wrong(
                role,
                f"has {len(values)} entries and `input_ids` {len(ids)}. "
                "They must be equally long; labels are unshifted, with -100 for no target",
            )
    labels = labels or ids
    both = ids, [label if mark else NO_TARGET for label, mark in zip(labels, taught, strict=True)] if taught else labels
    return Ids(*([value for value, mark in zip(own, mask, strict=True) if mark] if mask else own for own in both))
