"""The `tokenizer` section of a recipe, and what it changes in the model's config."""

import logging
from typing import Any

from transformers import AddedToken

from plait.data.chats.template import Template
from plait.errors import Refusal
from plait.models.config import open_tokenizer
from plait.models.source import Origin
from plait.models.tokenizer import edit_tokenizer
from plait.models.tree import vocabulary_size
from plait.training.recipe import Recipe, TokenizerSection

log = logging.getLogger("plait")


def tokenizer_of(recipe: Recipe, origin: Origin) -> Any | None:
    section = recipe.tokenizer
    tokenizer = open_tokenizer(section.name, None, origin.trust_remote_code) if section.name else origin.tokenizer()
    if section == TokenizerSection():
        return tokenizer
    if tokenizer is None:
        name = f"tokenizer.name={section.name}" if section.name else f"model.name={origin.name}"
        raise Refusal(f"{name} has no tokenizer files. Set tokenizer.name to a folder or hub name that has them.")
    edit_tokenizer(tokenizer, **section.model_dump(exclude={"name"}))
    if tokenizer.chat_template and (stop := Template(tokenizer).stop_token) in section.add_tokens:
        tokenizer.add_tokens([AddedToken(stop, special=True, normalized=False)])  # so that decoding leaves it out
    return tokenizer


def config_for(recipe: Recipe, tokenizer: Any, model: Any) -> dict[str, Any]:
    """The settings of the model's config that follow the section."""
    section, lora = recipe.tokenizer, recipe.model.lora
    kinds = ("bos", "eos", "pad") if section.name else ["eos"] if section.eos_token else []
    edits = {f"{kind}_token_id": getattr(tokenizer, f"{kind}_token_id") for kind in kinds}
    if (section.name or section.add_tokens or section.eos_token) and len(tokenizer) > vocabulary_size(model):
        edits["vocab_size"] = len(tokenizer)
    if section.add_tokens and lora and not (lora.train_also or lora.adapter):
        log.warning(
            "LoRA leaves the new tokens' embeddings as they are. To learn them, set model.lora.train_also to the "
            "embeddings and the head. Without that, stock peft may lack their rows: export with --merge."
        )
    return edits
