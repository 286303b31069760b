"""Chat templates that a recipe names: `chatml`, or another model's. Each comes with the special tokens it writes."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers import AddedToken

from plait.config.values import CHATML
from plait.data.chats.messages import REASONING, make_message
from plait.data.chats.plain_tools import SOME_TOOL
from plait.data.chats.template import QUESTION, ChatTemplate, Source, make_tool_call, make_tool_result, with_defaults
from plait.errors import Refusal
from plait.models.config import PROCESSOR_TEMPLATE, open_tokenizer
from plait.models.hub import fetch_optional

_CHATML = """\
{%- macro text_of(content) %}
    {%- if content is string %}{{ content }}
    {%- else %}
        {%- for part in content or [] %}
            {%- if part.type != "image" %}{{ part.text }}
            {%- elif image_text is defined %}{{ image_text }}
            {%- else %}{{ raise_exception("This template was trained without images, and has no text for one.") }}
            {%- endif %}
        {%- endfor %}
    {%- endif %}
{%- endmacro %}
{%- if tools %}
    {{- "<|im_start|>system\\n" }}
    {%- if messages[0].role == "system" %}
        {{- text_of(messages[0].content) ~ "\\n\\n" }}
        {%- set messages = messages[1:] %}
    {%- endif %}
    {{- "You can call these tools:\\n" ~ tools | map("tojson") | join("\\n") }}
    {{- '\\nCall one with <tool_call>{"name": ..., "arguments": {...}}</tool_call><|im_end|>\\n' }}
{%- endif %}
{%- for message in messages %}
    {{- "<|im_start|>" ~ message.role ~ "\\n" }}
    {{- "<think>" ~ message.reasoning_content ~ "</think>" if message.reasoning_content else "" }}
    {{- text_of(message.content) }}
    {%- for call in message.tool_calls or [] %}
        {%- set call = call.function or call %}
        {{- "\\n" if message.content or not loop.first else "" }}
        {{- "<tool_call>" ~ {"name": call.name, "arguments": call.arguments} | tojson ~ "</tool_call>" }}
    {%- endfor %}
    {{- "<|im_end|>\\n" }}
{%- endfor %}
{{- "<|im_start|>assistant\\n" if add_generation_prompt else "" }}"""

_CHAT = [QUESTION, make_message("assistant", "Yes") | {REASONING: "So"}]
_SAMPLE_CHATS = (_CHAT, [make_message("system", "Hi"), *_CHAT], [QUESTION, make_tool_call({}), make_tool_result("Yes")])


@dataclass(frozen=True)
class NamedTemplate:
    """It is plain data, so that a run can keep it, and needs the other model only once."""

    name: str
    source: Source
    marks: dict[str, bool]
    """The tokens that it writes, and whether each is special, so that decoding leaves it out."""
    source_for_images: Source | None = None
    """That of the other model's processor."""
    variables: dict[str, str] = field(default_factory=dict)
    """The other tokenizer's named tokens that it writes, such as `eos_token`."""
    response_template: dict[str, Any] | None = None

    @classmethod
    def open(cls, name: str, trust_remote_code: bool) -> "NamedTemplate":
        if name == CHATML:
            return cls(name, _CHATML, {"<|im_start|>": True, "<|im_end|>": True})
        tokenizer, for_images = _open_other(name, trust_remote_code)
        sources = f"{tokenizer.chat_template} {for_images}"
        named = {key: token for key, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}
        variables = {key: token for key, token in named.items() if re.search(rf"\b{re.escape(key)}\b", sources)}
        marks = _marks(tokenizer, f"{sources} {_render_samples(tokenizer, dict.fromkeys(variables, ' '))}")
        response_template = getattr(tokenizer, "response_template", None)
        return cls(name, tokenizer.chat_template, marks, for_images, variables, response_template)

    def apply(self, tokenizer: Any) -> None:
        """Give a tokenizer this template, and the tokens for it that it lacks."""
        known = tokenizer.get_added_vocab()
        new = {mark: special for mark, special in self.tokens_for(tokenizer).items() if mark not in known}
        tokenizer.add_tokens([AddedToken(mark, special=special, normalized=False) for mark, special in new.items()])
        tokenizer.chat_template = with_defaults(self.source, self._lacking(tokenizer))
        tokenizer.response_template = self.response_template  # its own would parse the replies of another template

    def tokens_for(self, tokenizer: Any) -> dict[str, bool]:
        """Return `marks`, and the named tokens that it writes where the tokenizer has none of that name."""
        return self.marks | dict.fromkeys(filter(None, self._lacking(tokenizer).values()), True)

    def for_images(self, tokenizer: Any, image_text: str) -> Source:
        """Return the template for a run with images. ChatML has no text for an image, and takes the model's own."""
        if self.name == CHATML:
            return with_defaults(self.source, {"image_text": image_text})
        return with_defaults(self.source_for_images or self.source, self._lacking(tokenizer))

    def _lacking(self, tokenizer: Any) -> dict[str, str]:
        """A model keeps its own BOS and EOS, which it has learnt. One that has learnt no BOS needs none."""
        lacking = (key for key in self.variables if key not in tokenizer.special_tokens_map)
        return {key: "" if key == "bos_token" else self.variables[key] for key in lacking}


def _open_other(name: str, trust_remote_code: bool) -> tuple[Any, Source | None]:
    """Return the tokenizer of the model whose template is taken, and its processor's template."""
    try:
        tokenizer = open_tokenizer(name, None, trust_remote_code)
        file = None if tokenizer is None else fetch_optional(name, PROCESSOR_TEMPLATE, None)
        for_images = json.loads(file.read_bytes())["chat_template"] if file else None
    except (ValueError, KeyError, TypeError) as error:
        damage = f"Its {PROCESSOR_TEMPLATE} is damaged."
        cause = str(error).replace("model.name=", "") if isinstance(error, Refusal) else damage
        raise Refusal(f"tokenizer.chat_template={name} is no file, and no model that can be read. {cause}") from error
    if tokenizer is None:
        inside = Path(name, "model")
        remedy = f"Give {inside}" if inside.is_dir() else "Check the name, or give a file with a Jinja template"
        raise Refusal(f"tokenizer.chat_template={name} is no file, and no model with a tokenizer. {remedy}.")
    if not tokenizer.chat_template:
        raise Refusal(
            f"tokenizer.chat_template={name} is a model without a chat template. Name its chat model, or {CHATML}."
        )
    return tokenizer, for_images


def _render_samples(tokenizer: Any, variables: dict[str, str]) -> str:
    """A template may build a token from a role's name, which its source doesn't show."""
    template = ChatTemplate(tokenizer)
    chats = ((chat, variables | tools) for chat in _SAMPLE_CHATS for tools in ({}, {"tools": [SOME_TOOL]}))
    return " ".join(template.try_render(chat, options, add_generation_prompt=True) for chat, options in chats)


def _marks(tokenizer: Any, text: str) -> dict[str, bool]:
    """Some tokenizers have also added words, digits or spaces, which as tokens would cut up all other text."""
    added = {token.content: token.special for _, token in sorted(tokenizer.added_tokens_decoder.items())}
    candidates = [token for token in added if re.search(r"[^\W\d_]", token) and re.search(r"[^\w\s\u2581]", token)]
    written = set(re.findall("|".join(map(re.escape, sorted(candidates, key=len, reverse=True))), text))
    return {token: added[token] for token in candidates if token in written}
