"""`plait generate` completes prompts with a recipe's model."""

import logging
from collections.abc import Sequence
from typing import Any

from plait.config.recipe import Recipe
from plait.data.dataset import decode_completion
from plait.data.images.pictures import ImageRef
from plait.distributed.sync import run_on_all
from plait.errors import Refusal
from plait.models.classifier import is_classifier
from plait.training.inputs import Inputs
from plait.training.objectives.base import Traits
from plait.training.objectives.registry import built_in_objectives
from plait.training.rl.sampler import has_stopped, stop_tokens
from plait.training.run.export import newest_model
from plait.training.setup import Setup

log = logging.getLogger("plait")


def complete_prompts(
    recipe: Recipe, prompts: Sequence[str], as_chat: bool, images: Sequence[ImageRef]
) -> list[dict[str, Any]]:
    """Returns the prompt, the text and the tokens of each completion. All ranks call it."""
    with newest_model(recipe) as newest:
        return _complete(newest, prompts, as_chat, images)


def _complete(
    recipe: Recipe, prompts: Sequence[str], as_chat: bool, images: Sequence[ImageRef]
) -> list[dict[str, Any]]:
    inputs = run_on_all("generate", lambda: Inputs(recipe))
    built_in = built_in_objectives().get(recipe.train.objective)  # generating shouldn't need a user's objective file
    traits = built_in.traits(recipe.objective_settings) if built_in else Traits()
    if not traits.reads_logits or is_classifier(inputs.config.get("architectures") or ()):
        raise Refusal("This model is a classifier, which scores texts and can't generate. Use `plait eval`.")
    if (tokenizer := inputs.tokenizer) is None:
        raise Refusal(f"model.name={recipe.model.name} has no tokenizer files. Set tokenizer.name.")
    if images:
        run_on_all("generate", inputs.use_images)
        as_chat = as_chat or bool(tokenizer.chat_template)  # a model that has a template was shown images in chats
    batch = inputs.encode_prompts(prompts, as_chat, images)
    rows, width = batch.pop("prompts"), batch["input_ids"].shape[1]
    ids = [own[mask.bool()].tolist() for own, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)]
    engine = Setup(recipe, inputs, Traits(), trains=False).policy(freeze="*", train_vision=False)
    options = recipe.generate.model_dump() | {"tokenizer": tokenizer, "return_dict_in_generate": True}
    generated = engine.generate(**batch, **options)
    lines, per_prompt = [], len(generated.lengths) // len(prompts)
    for row, (sequence, length) in enumerate(zip(generated.sequences, generated.lengths, strict=True)):
        number, new = row // per_prompt, sequence[width : width + length].tolist()
        text = decode_completion(tokenizer, rows[number].text, ids[number], new)
        lines.append({"prompt": prompts[number], "text": text, "tokens": new})
    ends, strings = stop_tokens(options, engine), options.get("stop_strings")
    if cut := [len(line["tokens"]) for line in lines if not has_stopped(line["tokens"], ends, strings, tokenizer)]:
        which = "the completion" if len(lines) == 1 else f"{len(cut)} of the {len(lines)} completions"
        log.info("The limit of %d new token(s) has cut off %s. Set generate.max_new_tokens for more.", max(cut), which)
    return lines
