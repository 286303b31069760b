"""The `tokenizer` section of a recipe, and what it changes in the model's config."""

from typing import Any

from transformers import AddedToken

from plait.data.chats.template import ChatTemplate
from plait.errors import Refusal
from plait.models.config import open_tokenizer
from plait.models.source import ModelRef
from plait.models.tokenizer import edit_tokenizer, tokenizer_of_adapter
from plait.models.tree import vocabulary_size
from plait.training.recipe import Recipe, TokenizerSection

_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def tokenizer_of(recipe: Recipe, origin: ModelRef) -> Any | None:
    """That of `tokenizer.name`, or else of the adapter that is continued, or else of the model."""
    section = recipe.tokenizer
    if section.name:
        tokenizer = open_tokenizer(section.name, None, origin.trust_remote_code)
    else:
        tokenizer = _adapters_own(recipe) or origin.tokenizer()
    if section == TokenizerSection():
        return tokenizer
    if tokenizer is None:
        name = f"tokenizer.name={section.name}" if section.name else f"model.name={origin.name}"
        raise Refusal(f"{name} has no tokenizer files. Set tokenizer.name to a folder or hub name that has them.")
    edit_tokenizer(tokenizer, **section.model_dump(exclude={"name"}))
    for stop in ChatTemplate(tokenizer).stop_tokens if tokenizer.chat_template else ():
        if stop in section.add_tokens:
            tokenizer.add_tokens([AddedToken(stop, special=True, normalized=False)])  # so that decoding leaves it out
    return tokenizer


def config_for(recipe: Recipe, tokenizer: Any, model: Any) -> dict[str, Any]:
    """The settings of the model's config that follow the section."""
    section, base = recipe.tokenizer, recipe.model
    keys = list(_TOKEN_IDS) if section.name else ["eos_token_id"] if section.eos_token else []
    may_grow = bool(section.name or section.add_tokens or section.eos_token)
    if not section.name and _adapters_own(recipe):
        # It is often just the model's own, whose config may know better, as with several stop tokens.
        own = open_tokenizer(base.name, base.revision, base.trust_remote_code)
        keys += [key for key in _TOKEN_IDS if getattr(tokenizer, key) != getattr(own, key, None)]
        may_grow = may_grow or len(tokenizer) > len(own or ())
    edits = {key: getattr(tokenizer, key) for key in keys}
    if may_grow and len(tokenizer) > vocabulary_size(model):
        edits["vocab_size"] = len(tokenizer)
    return edits


def _adapters_own(recipe: Recipe) -> Any | None:
    lora = recipe.model.lora
    return tokenizer_of_adapter(lora.adapter if lora else None, recipe.model.trust_remote_code)
