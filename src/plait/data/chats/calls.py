"""Reads the calls in a model's reply, and writes the tokens that bring it their results. Both follow its template."""

import re
import secrets
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

from plait.data.chats.messages import REASONING, Message, common_prefix_length, make_message
from plait.data.chats.response_template import ARGUMENTS, NAME, infer_response_template
from plait.data.chats.template import PLACEHOLDER, QUESTION, ChatTemplate, Options, make_tool_call, make_tool_result
from plait.errors import Refusal

_BREAK = f"q{secrets.token_hex(6)}b"
"""Stands inside a control token that a result spells out, so that it is tokenized as the text that it is."""

_TRIAL_TOOL = {
    "type": "function",
    "function": {
        "name": NAME,
        "description": "A tool.",
        "parameters": {
            "type": "object",
            "properties": {
                key: {"type": "string" if isinstance(value, str) else "integer", "description": "A value."}
                for key, value in ARGUMENTS.items()
            },
        },
    },
}


class CallFormat:
    def __init__(self, tokenizer: Any, date: str | None, schemas: Sequence[dict[str, Any]]) -> None:
        """A template whose calls can't be parsed, or whose results can't be appended, is refused."""
        self._tokenizer, self._template, self._schemas = tokenizer, ChatTemplate(tokenizer, date), list(schemas)
        controls = [token for token in tokenizer.get_added_vocab() if re.fullmatch(r"[^\w\s].*[^\w\s]", token)]
        controls += [token for token in tokenizer.all_special_tokens if len(token) > 1]
        self._controls = re.compile(f"(?=(?:{'|'.join(map(re.escape, controls)) or '(?!)'}))(.)", re.DOTALL)
        self._response_template = self._choose_response_template()
        call = make_tool_call({})
        self.tokens_after(call, [make_tool_result("")], {}, has_stop=True)

    def parse(self, prefix: list[int], reply: list[int], has_stop: bool) -> Message:
        """Returns the reply as a message. As in TRL, one with a malformed call is just text."""
        parsed = self._parse(self._response_template, self._schemas, prefix, reply, has_stop)
        return parsed or make_message("assistant", self._tokenizer.decode(reply, skip_special_tokens=True))

    def tokens_after(self, reply: Message, results: list[Message], options: Options, has_stop: bool) -> list[int]:
        """Returns the tokens between a reply and the next one. They begin with a stop token if the reply lacks one.

        Only what follows the reply is taken from the template, so it doesn't matter if that rewrites earlier turns.
        """
        options = {**options, "tools": self._schemas}
        for chat in self._stand_ins(reply["tool_calls"], results):
            text = self._template.try_render(chat, options, add_generation_prompt=True).partition(PLACEHOLDER)[2]
            if found := self._template.stops(options).find_first(text):
                stop, after = text[found[0] : found[1]], text[found[1] :]
                # After the stop token, a text gets none of the spaces that some tokenizers add at its start.
                pieces = [self._encode(stop + piece) for piece in after.split(_BREAK)]
                return pieces[0][: not has_stop] + [token for piece in pieces for token in piece[1:]]
        raise Refusal(
            "The chat template has no token that ends a call of a tool, so the model couldn't stop for the result. "
            "Set tokenizer.chat_template to one that ends each reply with a special token."
        )

    def _stand_ins(self, calls: list[Message], results: list[Message]) -> Iterator[list[Message]]:
        """Yields chats with these results, after calls that end in a placeholder. Each asks less of the template.

        Some refuse an id that the model has made up, and some take only one call at a time.
        """
        (some_call,) = make_tool_call({})["tool_calls"]
        names = [self._as_plain_text(call["function"]["name"]) for call in calls]
        own_ids = [self._as_plain_text(str(call.get("id", some_call["id"]))) for call in calls]
        for ids, first in product((own_ids, [some_call["id"]] * len(calls)), (0, -1)):
            shown = [
                some_call | {"id": own, "function": {"name": name, "arguments": {}}}
                for own, name in zip(ids, names, strict=True)
            ]
            shown[-1]["function"]["arguments"] = {"key": PLACEHOLDER}
            answers = [
                make_tool_result(self._as_plain_text(result["content"])) | {"name": name, "tool_call_id": own}
                for own, name, result in zip(ids, names, results, strict=True)
            ]
            yield [QUESTION, make_message("assistant", "") | {"tool_calls": shown[first:]}, *answers]

    def _as_plain_text(self, text: str) -> str:
        return self._controls.sub(rf"\1{_BREAK}", text.encode(errors="replace").decode())

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def _choose_response_template(self) -> dict[str, Any]:
        """Prefers the tokenizer's own, unless only the inferred one reads the call that the chat template writes."""
        options, function = {"tools": [_TRIAL_TOOL]}, {"name": NAME, "arguments": ARGUMENTS}
        call = make_tool_call({})
        call["tool_calls"] = [call["tool_calls"][0] | {"function": function}]
        prompt = self._template.try_render([QUESTION], options, add_generation_prompt=True)
        text = self._template.try_render([QUESTION, call, make_tool_result("") | {"name": NAME}], options, True)
        prompt = re.sub(r"[<\[][^>\]\s]*$", "", text[: common_prefix_length(prompt, text)])  # not half of a tag
        reply = text[len(prompt) :]
        called = reply.find(next(iter(ARGUMENTS)))
        start, end = self._template.stops(options).find_first(reply[called:]) or (len(reply),) * 2
        own = getattr(self._tokenizer, "response_template", None)
        tokens = self._encode(prompt), self._encode(reply[: called + end])
        for candidate in filter(None, (own, infer_response_template(reply[: called + start]))):
            parsed = self._parse(candidate, [_TRIAL_TOOL], *tokens, has_stop=True) or {}
            if [each["function"] for each in parsed.get("tool_calls", ())] == [function]:
                return dict(candidate)
        if own:
            return dict(own)
        raise Refusal(
            f"plait can't read calls of tools as the chat template writes them: {reply[: called + end][:200]!r}. Give "
            "the tokenizer a `response_template`, as TRL's add_response_schema does, save it, and set tokenizer.name."
        )

    def _parse(
        self, template: dict[str, Any], schemas: list[Any], prefix: list[int], reply: list[int], has_stop: bool
    ) -> Message | None:
        try:
            if template == getattr(self._tokenizer, "response_template", None):
                message = self._tokenizer.parse_response(reply, template, prefix=prefix, tools=schemas)
            else:
                text = self._tokenizer.decode(reply[: len(reply) - has_stop], clean_up_tokenization_spaces=False)
                thought, _, text = text.rpartition("</think>")  # a call that is only thought of isn't made
                message = self._tokenizer.parse_response(text, template, prefix="", tools=schemas)
                message[REASONING] = thought.strip().removeprefix("<think>").strip()
            found = message.get("tool_calls") or []
            calls = [call for own in found for call in (own if isinstance(own, list) else [own])]
            (message,) = self._template.normalize([message | {"role": "assistant", "tool_calls": calls}])
            is_named = all(call["function"]["name"].strip() for call in message.get("tool_calls", ()))
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):  # a model may write anything
            return None
        return message if is_named else None
