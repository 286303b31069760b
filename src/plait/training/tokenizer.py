"""Opens and edits a recipe's tokenizer, and says what in the model's config must follow it."""

import json
import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError
from transformers import AddedToken

from plait.config.recipe import Recipe, TokenizerSection
from plait.config.values import CHATML
from plait.data.chats.named import NamedTemplate
from plait.data.chats.template import ChatTemplate, with_defaults
from plait.data.images.processor import Processor
from plait.errors import Refusal, did_you_mean
from plait.models.config import open_tokenizer, tokenizer_of_adapter
from plait.models.ref import ModelRef
from plait.models.structure import output_size, vocabulary_size
from plait.training.run.folder import RunFolder, replace_file

log = logging.getLogger("plait")

_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def open_named_template(recipe: Recipe) -> NamedTemplate | None:
    """Returns the template if `tokenizer.chat_template` is a name. A run that has begun has its own copy."""
    name = recipe.tokenizer.chat_template
    if not name or "{" in name:
        return None
    if recipe.output.dir and (kept := _kept_template(RunFolder(Path(recipe.output.dir)))) and kept.name == name:
        return kept
    is_file = Path(name).is_absolute() and not Path(name).is_dir()
    return None if is_file else NamedTemplate.open(name, recipe.model.trust_remote_code)


def keep_named_template(run: RunFolder, template: NamedTemplate | None) -> None:
    if template:
        replace_file(run.named_template, json.dumps(asdict(template), indent=2) + "\n")


def _kept_template(run: RunFolder) -> NamedTemplate | None:
    try:
        return NamedTemplate(**json.loads(run.named_template.read_bytes())) if run.named_template.is_file() else None
    except (ValueError, TypeError):
        raise Refusal(f"{run.named_template} is damaged. Delete it, and the template is taken again.") from None


def open_recipe_tokenizer(recipe: Recipe, model_ref: ModelRef, named: NamedTemplate | None) -> Any | None:
    """Opens the tokenizer of `tokenizer.name`, or else of the continued adapter, or else of the model, and edits it."""
    section = recipe.tokenizer
    if section.name:
        tokenizer = open_tokenizer(section.name, None, model_ref.trust_remote_code)
    else:
        tokenizer = _adapter_tokenizer(recipe) or model_ref.tokenizer()
    if section == TokenizerSection():
        return tokenizer
    if tokenizer is None:
        name = f"tokenizer.name={section.name}" if section.name else f"model.name={model_ref.name}"
        raise Refusal(f"{name} has no tokenizer files. Set tokenizer.name to a folder or hub name that has them.")
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in section.add_tokens])
    if section.eos_token:
        tokenizer.add_special_tokens({"eos_token": AddedToken(section.eos_token, special=True, normalized=False)})
    _set_template(tokenizer, section, named)
    stop_tokens = ChatTemplate(tokenizer).stop_tokens if tokenizer.chat_template else ()
    for stop in stop_tokens:
        if stop in section.add_tokens or (named and stop in named.marks):
            tokenizer.add_tokens([AddedToken(stop, special=True, normalized=False)])  # so that decoding leaves it out
    return tokenizer


def _set_template(tokenizer: Any, section: TokenizerSection, named: NamedTemplate | None) -> None:
    if named:
        named.apply(tokenizer)
    elif template := section.chat_template:
        tokenizer.chat_template = template if "{" in template else _read(Path(template))
        _check(tokenizer)
    if section.template_kwargs and not tokenizer.chat_template:
        log.warning("tokenizer.template_kwargs has no effect, since the tokenizer has no chat template.")
    elif section.template_kwargs:
        tokenizer.chat_template = with_defaults(tokenizer.chat_template, section.template_kwargs)


def use_template_for_images(
    tokenizer: Any, section: TokenizerSection, named: NamedTemplate | None, processor: Processor
) -> None:
    """Gives the tokenizer the template of its processor, or the recipe's named one in its form for images."""
    template = None if section.chat_template else processor.chat_template
    if named:
        tokenizer.chat_template = processor.chat_template  # which shows the marks around an image
        template = named.for_images(tokenizer, ChatTemplate(tokenizer, None, processor.placeholder).image_text)
    if template:
        tokenizer.chat_template = with_defaults(template, section.template_kwargs)


def _read(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise Refusal(
            f"tokenizer.chat_template={file} can't be read: {getattr(error, 'strerror', error)}."
            f"{did_you_mean(file.name, [CHATML])} It takes {CHATML}, a model's folder or its hub name such as "
            "HuggingFaceTB/SmolLM2-135M-Instruct, a Jinja template, or a file that holds one in UTF-8."
        ) from None


def _check(tokenizer: Any) -> None:
    chats = [[{"role": "user", "content": content}] for content in ("Ping", [{"type": "text", "text": "Ping"}])]
    try:
        has_text = any("Ping" in tokenizer.apply_chat_template(chat, tokenize=False) for chat in chats)
    except TemplateSyntaxError as error:
        raise Refusal(f"tokenizer.chat_template, line {error.lineno}: {error.message} It takes Jinja.") from None
    except Exception:
        return  # it may need more than this chat has
    if not has_text:
        raise Refusal("tokenizer.chat_template leaves out a message's text. It takes Jinja that renders `messages`.")


def config_edits_for(recipe: Recipe, tokenizer: Any, model: Any, named: NamedTemplate | None) -> dict[str, Any]:
    """Returns the settings of the model's config that must change to match the tokenizer."""
    section, base = recipe.tokenizer, recipe.model
    keys = list(_TOKEN_IDS) if section.name else ["eos_token_id"] if section.eos_token else []
    marks = tokenizer.convert_tokens_to_ids([*named.tokens_for(tokenizer)]) if named else ()
    has_new_tokens = bool(section.add_tokens) or any(mark >= output_size(model) for mark in marks)
    may_grow = bool(section.name or has_new_tokens or section.eos_token)
    if not section.name and _adapter_tokenizer(recipe):
        # It is often just the model's own, whose config may know better, as with several stop tokens.
        base_tokenizer = open_tokenizer(base.name, base.revision, base.trust_remote_code)
        keys += [key for key in _TOKEN_IDS if getattr(tokenizer, key) != getattr(base_tokenizer, key, None)]
        may_grow = may_grow or len(tokenizer) > len(base_tokenizer or ())
    edits = {key: getattr(tokenizer, key) for key in keys}
    if may_grow and len(tokenizer) > (output_size if has_new_tokens else vocabulary_size)(model):
        edits["vocab_size"] = len(tokenizer)
    return edits


def _adapter_tokenizer(recipe: Recipe) -> Any | None:
    lora = recipe.model.lora
    return tokenizer_of_adapter(lora.adapter if lora else None, recipe.model.trust_remote_code)
