"""A frozen model, such as a teacher, gets the policy's batches, and so the pixels that the policy's processor makes."""

from plait.config.recipe import DataSection
from plait.data.images.processor import Processor, noise_pictures
from plait.errors import Refusal
from plait.models.ref import ModelRef
from plait.models.wrappers import text_model
from plait.training.inputs import Inputs

_SAMPLE_SIZES = ((64, 48), (1100, 700))
"""One that processors scale up, and one that they scale down or cut into tiles."""
_REMEDY = "Take a model of the policy's family, or give setup.frozen images=True or False, and batches that fit it."


def check_takes_same_images(teacher: ModelRef, inputs: Inputs, data: DataSection) -> None:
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
            raise Refusal(f"The frozen model {teacher.name} processes images otherwise than the policy. {_REMEDY}")
