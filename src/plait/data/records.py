"""Turns a row of any schema into one of the four kinds of record that can be tokenized."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

from plait.config.data_formats import RowKind, Targets
from plait.data.batch import NO_TARGET
from plait.data.chats.messages import Message, common_prefix_length, is_target, make_message, read_messages
from plait.data.columns import PREFERENCE, PREFERENCE_IDS, RowFields, normalize_name
from plait.data.images.pictures import ImageRef
from plait.errors import Refusal


@dataclass(frozen=True)
class TokenIds:
    """A row that is tokenized already."""

    input_ids: list[int]
    labels: list[int]


@dataclass(frozen=True)
class PromptCompletion:
    """Plain text without a chat template, of which only the completion is trained on."""

    prompt: str
    completion: str | None
    """It is `None` where the model is to generate it."""
    images: tuple[ImageRef, ...] = ()
    """An image for each `IMAGE_MARK` in the texts."""
    targets: Targets = "replies"


@dataclass(frozen=True)
class Document:
    """Text that is trained on whole, or one chunk of such a text."""

    text: str
    left_context: str | None = None
    """In a later chunk, the word before it, which makes the tokenizer split as it would in the whole text."""
    has_more: bool = False


@dataclass(frozen=True)
class Chat:
    """Messages to render with the chat template."""

    messages: list[Message]
    target_turns: tuple[int, ...] | None
    """The indices of the messages that are trained on, or `None` where the model is to generate the next one."""
    options: dict[str, Any] = field(default_factory=dict)
    """The variables for the template, such as `tools`."""
    ignored: frozenset[str] = frozenset()
    """The names in `data.columns.ignore`, in lower case."""
    images: tuple[ImageRef, ...] = ()
    """An image for each `IMAGE_MARK` in the messages."""
    targets: Targets = "replies"


Record = TokenIds | PromptCompletion | Document | Chat

_MESSAGES_AS_JSON = re.compile(r'\s*\[\s*\{\s*"(role|content|from)"\s*:')


def images_of(record: Record) -> tuple[ImageRef, ...]:
    return getattr(record, "images", ())


def with_tools(prompt: Record | None, schemas: list[dict[str, Any]], place: str) -> Chat:
    """A run's tools take the place of a row's own, which nothing could run."""
    if not isinstance(prompt, Chat):
        raise Refusal(
            f"{place}: the prompt is no chat, but tools and environments need one. Give `messages`, or name the column "
            "of a question as data.columns.instruction."
        )
    return replace(prompt, options=prompt.options | {"tools": schemas or None}, ignored=prompt.ignored - {"tools"})


def make_records(fields: RowFields, reads: RowKind) -> tuple[Record, ...]:
    """Return the row's one record, or the chosen and the rejected one of a preference pair."""
    if reads == "prompts":
        return (_make_prompt(fields),)
    if fields.schema in (PREFERENCE, PREFERENCE_IDS):
        return _make_preference(fields)[: 1 if reads == "examples" else 2]
    if reads == "unpaired":
        return (_make_labelled(fields),)
    return (_make_example(fields),)


def with_targets(fields: RowFields, record: Record, targets: Targets) -> Record:
    """Apply `data.targets`."""
    if isinstance(record, Chat) and targets == "last_reply":
        return replace(record, target_turns=record.target_turns and record.target_turns[-1:])
    targets = "all" if targets == "completions" and fields.schema == ("messages",) else targets
    return replace(record, targets=targets) if isinstance(record, Chat | PromptCompletion) else record


def _make_labelled(fields: RowFields) -> Record:
    """The label of a whole chat judges what follows the user's last message."""
    record = _make_example(replace(fields, schema=fields.schema[:-1]))
    if not (isinstance(record, Chat) and fields.has_read("messages")):
        return record
    asked = max((index for index, own in enumerate(record.messages) if own["role"] == "user"), default=-1)
    return replace(record, target_turns=tuple(turn for turn in record.target_turns or () if turn > asked))


def _make_example(fields: RowFields) -> Record:
    match fields.schema:
        case ("input_ids",):
            return _make_token_ids(fields)
        case ("messages",):
            messages = read_messages(fields, "messages")
            replies = [role for role in ("chosen", "completion") if role in fields]
            if replies and messages and messages[-1]["role"] != "assistant":
                return _make_chat(fields, messages, _read_turns(fields, replies[0], "assistant"))
            return _make_chat(fields, [], messages)
        case ("instruction", reply):
            return _make_chat(fields, _read_instruction(fields), _read_turns(fields, reply, "assistant"))
        case ("text",):
            return Document(fields.text("text"), fields.row.left_context, fields.row.has_more)
    return _make_completion(fields, "completion")


def _make_prompt(fields: RowFields) -> Record:
    (role,) = fields.schema
    if role == "input_ids":
        if not (ids := _make_token_ids(fields).input_ids):
            raise fields.error(role, "is empty. A prompt needs at least one token")
        return TokenIds(ids, [NO_TARGET] * len(ids))
    if role != "instruction" and role != "messages" and not _is_chat(fields, role):
        return PromptCompletion(fields.text(role), None)
    messages = _read_instruction(fields) if role == "instruction" else read_messages(fields, role)
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not messages:
        raise fields.error(role, "has no message for the assistant to answer")
    return replace(_make_chat(fields, messages, []), target_turns=None)


def _make_preference(fields: RowFields) -> tuple[Record, ...]:
    if fields.schema == PREFERENCE_IDS:
        before = fields.ids("prompt_ids")
        return tuple(TokenIds(before + own, [NO_TARGET] * len(before) + own) for own in map(fields.ids, PREFERENCE_IDS))
    if all(_is_chat(fields, side) for side in PREFERENCE):
        chosen, rejected = (read_messages(fields, side) for side in PREFERENCE)
        if shared := common_prefix_length(chosen[:-1], rejected[:-1]):  # each side is the whole chat
            return tuple(_make_chat(fields, own[:shared], own[shared:]) for own in (chosen, rejected))
    return tuple(_make_completion(fields, side) for side in PREFERENCE)


def _make_completion(fields: RowFields, role: str) -> PromptCompletion | Chat:
    if "prompt" in fields or not fields.names.keys() & {"messages", "instruction"}:
        if not (_is_chat(fields, "prompt") or _is_chat(fields, role)):
            return PromptCompletion(fields.text("prompt"), fields.text(role))
        before = _read_turns(fields, "prompt", "user")
    else:
        before = read_messages(fields, "messages") if "messages" in fields else _read_instruction(fields)
    return _make_chat(fields, before, _read_turns(fields, role, "assistant"))


def _read_turns(fields: RowFields, role: str, speaker: str) -> list[Message]:
    if role not in fields:
        return []
    is_text = role != "messages" and not _is_chat(fields, role)
    return [make_message(speaker, fields.text(role))] if is_text else read_messages(fields, role)


def _is_chat(fields: RowFields, role: str) -> bool:
    value = fields.value(role)
    return bool(_MESSAGES_AS_JSON.match(value)) if isinstance(value, str) else isinstance(value, list | dict)


def _read_instruction(fields: RowFields) -> list[Message]:
    history = fields.structure("history") or []
    if not (
        isinstance(history, list) and all(type(own) is list and [*map(type, own)] == [str, str] for own in history)
    ):
        raise fields.error("history", "must be a list of pairs, each of an instruction and its output")
    earlier = [
        make_message(role, text) for pair in history for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    texts = (text for text in map(fields.text, ("instruction", "input")) if text.strip())
    return [*earlier, make_message("user", "\n\n".join(texts))]


def _make_chat(fields: RowFields, before: list[Message], answers: list[Message]) -> Chat:
    """Only the assistant's messages among `answers` are targets."""
    if all(message["role"] != "system" for message in [*before, *answers][:1]) and (system := fields.text("system")):
        before = [make_message("system", system), *before]
    if not isinstance(options := fields.structure("chat_template_kwargs") or {}, dict):
        raise fields.error("chat_template_kwargs", 'must be a mapping, such as {"enable_thinking": false}')
    if tools := fields.structure("tools"):
        if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
            raise fields.error("tools", "must be a list with a JSON schema for each tool")
        options = options | {"tools": tools}
    target_turns = tuple(len(before) + index for index, message in enumerate(answers) if is_target(message))
    return Chat([*before, *answers], target_turns, options, frozenset(map(normalize_name, fields.columns.ignored)))


def _make_token_ids(fields: RowFields) -> TokenIds:
    ids = fields.ids("input_ids")
    roles = "labels", "completion_mask", "attention_mask"
    labels, completion_mask, mask = lists = [fields.ids(role) if role in fields else None for role in roles]
    for role, values in zip(roles, lists, strict=True):
        if values is not None and len(values) != len(ids):
            raise fields.error(
                role,
                f"has {len(values)} entries and `input_ids` {len(ids)}. "
                "They must be equally long; labels are unshifted, with -100 for no target",
            )
    labels = labels or ids
    both = (
        ids,
        [label if flag else NO_TARGET for label, flag in zip(labels, completion_mask, strict=True)]
        if completion_mask
        else labels,
    )
    return TokenIds(*([value for value, flag in zip(own, mask, strict=True) if flag] if mask else own for own in both))
