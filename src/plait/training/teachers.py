"""A frozen model, such as a teacher, gets the policy's batches, and so must read their tokens and pixels alike."""

import logging
from pathlib import Path
from typing import Any

from plait.config.recipe import DataSection, Recipe
from plait.data.images.processor import Processor, noise_pictures
from plait.errors import Refusal
from plait.models.adapters import ADAPTER_CONFIG
from plait.models.ref import ModelRef
from plait.models.structure import vocabulary_size
from plait.models.wrappers import text_model
from plait.training.inputs import Inputs

log = logging.getLogger("plait")

_SAMPLE_SIZES = ((64, 48), (1100, 700))
"""One that processors scale up, and one that they scale down or cut into tiles."""
_OF_FAMILY = "Take a model of the policy's family"


def open_teacher(name: str, recipe: Recipe, inputs: Inputs) -> Any:
    """Returns the teacher, frozen and on the meta device. One that can't read the policy's batches is refused."""
    teacher = ModelRef(name, trust_remote_code=recipe.model.trust_remote_code)
    try:
        whole, tokenizer = teacher.build_on_meta(), teacher.tokenizer()
    except Refusal as refusal:
        if any((Path(name) / inside / ADAPTER_CONFIG).is_file() for inside in ("", "model")):
            raise Refusal(
                f"The teacher {name} is an adapter. Make a whole model of its run with `plait export RUN FOLDER "
                "--merge`, and name that folder."
            ) from None
        raise Refusal(f"The teacher can't be opened. {str(refusal).replace('model.name=', '')}") from None
    if inputs.has_images:
        check_takes_same_images(teacher, inputs, recipe.data, f"{_OF_FAMILY}.")
    model = text_model(whole, images=inputs.has_images).requires_grad_(False)
    _check_same_tokens(name, tokenizer, vocabulary_size(model), inputs)
    template = tokenizer and tokenizer.chat_template
    if template and inputs.has_chats and not inputs.has_images and template != inputs.tokenizer.chat_template:
        log.warning(
            "The teacher has another chat template, but reads the chats as the student's writes them, and may predict "
            "those badly. To give both the teacher's, set tokenizer.name=%s.",
            name,
        )
    return model


def _check_same_tokens(name: str, tokenizer: Any | None, size: int, inputs: Inputs) -> None:
    """The models' vocabularies may be padded to different sizes, if their tokenizers tell which ids are in use."""
    if tokenizer is None or inputs.tokenizer is None:
        needed, fits = inputs.vocabulary, size == inputs.vocabulary
    else:
        theirs, own = tokenizer.get_vocab(), inputs.tokenizer.get_vocab()
        if differing := {token for token, _ in theirs.items() ^ own.items()}:
            token = min(differing, key=lambda token: (own.get(token, theirs.get(token)), token))
            ids = [f"id {vocabulary[token]}" if token in vocabulary else "no id" for vocabulary in (theirs, own)]
            are_added = differing <= {*tokenizer.get_added_vocab(), *inputs.tokenizer.get_added_vocab()}
            raise Refusal(
                f"The teacher {name} has another tokenizer: {token!r} has {ids[0]} there, and {ids[1]} in the "
                "student's. Their predictions are compared id by id. "
                + (
                    f"Only added tokens differ, so add none and set tokenizer.name={name}."
                    if are_added
                    else f"{_OF_FAMILY}."
                )
            )
        needed = min(inputs.vocabulary, len(own))
        fits = size >= needed
    if not fits:
        raise Refusal(f"The teacher {name} has a vocabulary of {size} tokens, and the student {needed}. {_OF_FAMILY}.")


def check_takes_same_images(
    teacher: ModelRef,
    inputs: Inputs,
    data: DataSection,
    remedy: str = f"{_OF_FAMILY}, or give setup.frozen images=True or False, and batches that fit it.",
) -> None:
    """Refuses a model whose own processor would make other inputs of a picture."""
    try:
        text_model(teacher.build_on_meta(), images=True)
        processor = Processor.open(teacher, inputs.tokenizer, data.image_processor)
    except Refusal as refusal:
        raise Refusal(f"The rows have images, which the frozen model {teacher.name} gets too. {refusal}") from None
    for picture in noise_pictures(_SAMPLE_SIZES):
        own, given = (each.inputs([picture]) for each in (processor, inputs.processor))
        if (
            processor.expand([picture.size]) != inputs.processor.expand([picture.size])
            or own.keys() != given.keys()
            or not all(own[key].equal(given[key]) for key in own)
        ):
            raise Refusal(f"The frozen model {teacher.name} processes images otherwise than the policy. {remedy}")
