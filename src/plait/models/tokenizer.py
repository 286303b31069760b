"""A model's tokenizer, with the edits that a recipe asks for."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError
from transformers import AddedToken

from plait.errors import Refusal
from plait.models.config import open_tokenizer


def tokenizer_of_adapter(adapter: str | None, trust_remote_code: bool) -> Any | None:
    """The one that it was trained with, if it has kept it."""
    return open_tokenizer(os.path.expanduser(adapter), None, trust_remote_code) if adapter else None  # noqa: PTH111


def edit_tokenizer(
    tokenizer: Any,
    add_tokens: Sequence[str],
    eos_token: str | None,
    chat_template: str | None,
    template_kwargs: Mapping[str, Any],
) -> None:
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in add_tokens])
    if eos_token:
        tokenizer.add_special_tokens({"eos_token": AddedToken(eos_token, special=True, normalized=False)})
    if chat_template:
        tokenizer.chat_template = chat_template if "{" in chat_template else _read(Path(chat_template))
        _check(tokenizer)
    if template_kwargs:
        if not (own := tokenizer.chat_template):
            raise Refusal("tokenizer.template_kwargs is set, but there is no template. Set tokenizer.chat_template.")
        # As the template's defaults they travel with the export, and a row's own still win.
        lines = (
            f"{{% if {key} is undefined %}}{{% set {key} = {value!r} %}}{{% endif %}}\n"
            for key, value in template_kwargs.items()
        )
        head = "".join(lines)
        tokenizer.chat_template = head + own if isinstance(own, str) else {name: head + own[name] for name in own}


def _read(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise Refusal(
            f"tokenizer.chat_template={file} can't be read: {getattr(error, 'strerror', error)}. "
            "It takes a Jinja template, or a file that holds one in UTF-8."
        ) from None


def _check(tokenizer: Any) -> None:
    try:
        text = tokenizer.apply_chat_template([{"role": "user", "content": "Ping"}], tokenize=False)
    except TemplateSyntaxError as error:
        raise Refusal(f"tokenizer.chat_template, line {error.lineno}: {error.message} It takes Jinja.") from None
    except Exception:
        return  # it may need more than this chat has
    if "Ping" not in text:
        raise Refusal("tokenizer.chat_template leaves out a message's text. It takes Jinja that renders `messages`.")
