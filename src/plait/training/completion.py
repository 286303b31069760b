"""`plait generate`: the model's completions of some prompts."""

from collections.abc import Sequence
from typing import Any

from plait.data.prompts import completion_text, encode_prompt, left_padded
from plait.distributed.collectives import everywhere
from plait.errors import Refusal
from plait.models.classifier import is_classifier
from plait.training.inputs import Inputs
from plait.training.recipe import Recipe
from plait.training.setup import Setup


def complete(recipe: Recipe, prompts: Sequence[str]) -> list[dict[str, Any]]:
    inputs = everywhere("generate", lambda: Inputs(recipe))
    if recipe.train.objective == "reward" or is_classifier(inputs.config.get("architectures") or ()):
        raise Refusal("This model is a classifier, which scores texts and can't generate. Use `plait eval`.")
    if (tokenizer := inputs.tokenizer) is None:
        raise Refusal(f"model.name={recipe.model.name} has no tokenizer files. Save a tokenizer into its folder.")
    ids = [encode_prompt(tokenizer, prompt, f"Prompt {number}") for number, prompt in enumerate(prompts)]
    engine = Setup(recipe, inputs).policy(freeze="*")
    options = recipe.generate.model_dump() | {"tokenizer": tokenizer, "return_dict_in_generate": True}
    generated = engine.generate(**left_padded(ids), **options)
    lines, width, per_prompt = [], max(map(len, ids)), len(generated.lengths) // len(prompts)
    for row, (sequence, length) in enumerate(zip(generated.sequences, generated.lengths, strict=True)):
        number, new = row // per_prompt, sequence[width : width + length].tolist()
        lines.append({"prompt": prompts[number], "text": completion_text(tokenizer, ids[number], new), "tokens": new})
    return lines
