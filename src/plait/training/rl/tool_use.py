"""Joins a run's tools with the way in which its model is told of them and calls them."""

from dataclasses import replace
from typing import Any

from plait.data.chats.calls import CallFormat
from plait.data.chats.plain_tools import add_plain_tools
from plait.data.chats.template import follows_processor
from plait.data.dataset import Prompt
from plait.data.records import Chat, with_tools
from plait.data.tokenization import RecordTokenizer
from plait.errors import Refusal
from plait.training.rl.classifier_images import as_text
from plait.training.rl.tools import Toolbox


class ToolUse:
    def __init__(self, toolbox: Toolbox, encoder: RecordTokenizer) -> None:
        """If the chat template of the encoder's tokenizer knows no tools, this changes it."""
        if encoder.tokenizer is None:
            raise Refusal("Tools are called in text, but the model has no tokenizer files. Set tokenizer.name.")
        self.toolbox, self._encoder = toolbox, encoder
        self.is_plain = bool(toolbox.schemas) and add_plain_tools(encoder.tokenizer)
        """Whether the template has been changed."""
        self.format = CallFormat(encoder.tokenizer, encoder.date, toolbox.schemas) if toolbox.schemas else None

    def prompt_for(self, row: Prompt, observation: str) -> tuple[Prompt, list[int]]:
        """Returns the row and its tokens, with the tools, and with the observation after its last message."""
        messages = row.messages and [*row.messages[:-1], _extended(row.messages[-1], observation)]
        keeps_parts = follows_processor(self._encoder.tokenizer)
        chat = messages and Chat(
            [as_text(message, keeps_parts) for message in messages],
            None,
            row.options,
            frozenset(row.ignored),
            row.images,
        )
        (encoded,) = self._encoder([(row.place, with_tools(chat or None, self.toolbox.schemas, row.place))])
        return replace(row, text=encoded.text, messages=messages), encoded.row[0].tolist()


def _extended(message: dict[str, Any], text: str) -> dict[str, Any]:
    if not text:
        return message
    content = message.get("content") or ""
    parts = [{"type": "text", "text": text}]
    return message | {"content": content + text if isinstance(content, str) else content + parts}
