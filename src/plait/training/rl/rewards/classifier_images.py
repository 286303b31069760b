"""A prompt's images for a reward classifier: through its own processor, or left out if it can't see them."""

import copy
import inspect
from dataclasses import replace
from typing import Any

import torch

from plait.data.chats.messages import IMAGE_MARK, Message, is_image_part, is_parts, make_message
from plait.data.chats.template import follow_processor
from plait.data.dataset import Prompt
from plait.data.images.processor import Processor
from plait.data.records import Chat, PromptCompletion
from plait.data.tokenization import RecordTokenizer
from plait.errors import Refusal
from plait.models.ref import ModelRef
from plait.models.structure import vocabulary_size
from plait.models.vision import TOKEN_TYPES, image_token_id
from plait.training.rl.pictures import as_text


def takes_images(model: Any) -> bool:
    return "pixel_values" in _arguments(model) and image_token_id(model.config) is not None


def without_images(prompt: Prompt, image_text: str) -> Prompt:
    messages = prompt.messages and [_without_image_parts(message) for message in prompt.messages]
    return replace(prompt, text=prompt.text.replace(image_text, ""), messages=messages, images=())


def make_record(prompt: Prompt, completion: str, image_text: str) -> Chat | PromptCompletion:
    if prompt.messages is None:
        return PromptCompletion(prompt.text.replace(image_text, IMAGE_MARK), completion, prompt.images)
    messages = [
        *(as_text(message, keeps_parts=True) for message in prompt.messages),
        make_message("assistant", completion),
    ]
    return Chat(messages, (len(messages) - 1,), images=prompt.images)


class ClassifierImages:
    """Makes a classifier's inputs for a row with images, as the objective `reward` would for training it."""

    def __init__(self, name: str, model: Any, tokenizer: Any, trust_remote_code: bool, date: str | None) -> None:
        self._model, self._token, tokenizer = model, image_token_id(model.config), copy.deepcopy(tokenizer)
        try:
            self._processor = Processor.open(ModelRef(name, None, trust_remote_code), tokenizer, {})
        except Refusal as refusal:
            raise Refusal(f"The reward {name} takes images, but its processor can't be opened. {refusal}") from None
        tokenizer.chat_template = self._processor.chat_template or tokenizer.chat_template
        follow_processor(tokenizer, self._processor.adds_special_tokens)
        self._encode = RecordTokenizer(tokenizer, vocabulary_size(model), False, date, self._processor, self._token)
        self._token_types = [key for key in TOKEN_TYPES if key in _arguments(model)][:1]

    def __call__(self, place: str, record: Chat | PromptCompletion) -> tuple[list[int], dict[str, torch.Tensor]]:
        """Returns the ids, and the other arguments of the forward."""
        (encoded,) = self._encode([(place, self._without_typed_placeholders(record))])
        inputs = self._processor.inputs([ref.open() for ref in record.images])
        inputs |= dict.fromkeys(self._token_types, torch.from_numpy(encoded.row[:1] == self._token).long())
        device, dtype = self._model.device, self._model.dtype
        moved = {key: own.to(device, dtype if own.is_floating_point() else None) for key, own in inputs.items()}
        return encoded.row[0].tolist(), moved

    def _without_typed_placeholders(self, record: Chat | PromptCompletion) -> Chat | PromptCompletion:
        """A policy may spell a placeholder out in ordinary tokens, which mustn't end the run."""

        def clean(text: str) -> str:
            marks = (self._processor.placeholder, self._encode.tokenizer.convert_ids_to_tokens(self._token))
            while mark := next((own for own in marks if own in text), None):
                text = text.replace(mark, "")
            return text

        if isinstance(record, PromptCompletion):
            return replace(record, completion=clean(record.completion or ""))
        *before, reply = record.messages
        return replace(record, messages=[*before, reply | {"content": clean(reply["content"])}])


def _arguments(model: Any) -> Any:
    """peft's wrapper passes on whatever it gets."""
    return inspect.signature((model.get_base_model() if hasattr(model, "peft_config") else model).forward).parameters


def _without_image_parts(message: Message) -> Message:
    if not is_parts(parts := message.get("content")):
        return message
    return message | {"content": [part for part in parts if not is_image_part(part)]}
