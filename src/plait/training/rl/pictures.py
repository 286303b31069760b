"""A prompt's pictures in the forms in which TRL passes them to rewards and environments, and back as marks in text."""

from collections.abc import Iterator
from typing import Any

from PIL import Image

from plait.data.chats.messages import IMAGE_MARK, Message, is_image_part, is_parts, join_parts
from plait.data.dataset import Prompt
from plait.data.images.pictures import ImageRef

IMAGES = "images"


class LazyPicture(Image.Image):
    """Like a picture from `Image.open`, it knows its size, and is decoded when its pixels are first used."""

    _ref: ImageRef | None = None

    def __init__(self, ref: ImageRef) -> None:
        super().__init__()
        self._ref, self._mode, self._size, self.filename = ref, "RGB", ref.size(), ref.file

    def load(self) -> Any:
        if self._ref is not None:
            self.im, self._ref = self._ref.open().im, None
        return super().load()


def with_pictures(row: Prompt) -> tuple[dict[str, Any], list[Message] | None]:
    """Return a row's columns and its messages, with PIL images in the places of its images."""
    pictures = [LazyPicture(ref) for ref in row.images]
    columns = {IMAGES: pictures} | row.columns
    if not pictures:
        return columns, row.messages
    if row.image_column:
        columns[row.image_column] = pictures[0] if row.image_column == "image" and len(pictures) == 1 else pictures
    if columns[IMAGES] is None:  # only other rows have that column
        columns[IMAGES] = pictures
    following = iter(pictures)
    return columns, row.messages and [_fill(message, following) for message in row.messages]


def _fill(message: Message, pictures: Iterator[Image.Image]) -> Message:
    if not isinstance(parts := message.get("content"), list):
        return message
    return message | {"content": [own | {"image": next(pictures)} if is_image_part(own) else own for own in parts]}


def as_text(message: Message, keeps_parts: bool) -> Message:
    """Undoes `with_parts`. A tool's result may be a list of other things."""
    if not is_parts(parts := message.get("content")):
        return message
    texts = [IMAGE_MARK if is_image_part(part) else part["text"] for part in parts]
    return message | {"content": join_parts(texts, keeps_parts)}
