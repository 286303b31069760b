"""Opens and edits a recipe's tokenizer, and says what in the model's config must follow it."""

from typing import Any

from transformers import AddedToken

from plait.config.recipe import Recipe, TokenizerSection
from plait.data.chats.template import ChatTemplate
from plait.errors import Refusal
from plait.models.config import edit_tokenizer, open_tokenizer, tokenizer_of_adapter
from plait.models.ref import ModelRef
from plait.models.structure import output_size, vocabulary_size

_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def open_recipe_tokenizer(recipe: Recipe, model_ref: ModelRef) -> Any | None:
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
    edit_tokenizer(tokenizer, **section.model_dump(exclude={"name"}))
    stop_tokens = ChatTemplate(tokenizer).stop_tokens if tokenizer.chat_template else ()
    for stop in stop_tokens:
        if stop in section.add_tokens:
            tokenizer.add_tokens([AddedToken(stop, special=True, normalized=False)])  # so that decoding leaves it out
    return tokenizer


def config_edits_for(recipe: Recipe, tokenizer: Any, model: Any) -> dict[str, Any]:
    """Returns the settings of the model's config that must change to match the tokenizer."""
    section, base = recipe.tokenizer, recipe.model
    keys = list(_TOKEN_IDS) if section.name else ["eos_token_id"] if section.eos_token else []
    may_grow = bool(section.name or section.add_tokens or section.eos_token)
    if not section.name and _adapter_tokenizer(recipe):
        # It is often just the model's own, whose config may know better, as with several stop tokens.
        base_tokenizer = open_tokenizer(base.name, base.revision, base.trust_remote_code)
        keys += [key for key in _TOKEN_IDS if getattr(tokenizer, key) != getattr(base_tokenizer, key, None)]
        may_grow = may_grow or len(tokenizer) > len(base_tokenizer or ())
    edits = {key: getattr(tokenizer, key) for key in keys}
    if may_grow and len(tokenizer) > (output_size if section.add_tokens else vocabulary_size)(model):
        edits["vocab_size"] = len(tokenizer)
    return edits


def _adapter_tokenizer(recipe: Recipe) -> Any | None:
    lora = recipe.model.lora
    return tokenizer_of_adapter(lora.adapter if lora else None, recipe.model.trust_remote_code)
