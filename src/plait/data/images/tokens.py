"""Puts the processor's tokens in the places of a text's images, and finds them again among its tokens."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from plait.data.chats.transcript import Span
from plait.data.images.pictures import ImageRef
from plait.data.images.processor import Processor
from plait.errors import Refusal


class PlacedImage(NamedTuple):
    """An image in a tokenized row."""

    ref: ImageRef
    start: int
    stop: int
    """The tokens from `start` to here stand for it, with the marks around and between them."""
    tokens: int
    """How many of them take the tower's features."""
    stamp: str | None
    """That of its file when the row was read."""

    @property
    def is_current(self) -> bool:
        return self.ref.stamp() == self.stamp

    def to_json(self) -> list[Any]:
        return [self.ref.to_json(), *self[1:]]

    @classmethod
    def from_json(cls, stored: list[Any]) -> "PlacedImage":
        ref, *rest = stored
        return cls(ImageRef.from_json(ref), *rest)


def count_tokens(images: Sequence[PlacedImage]) -> int:
    return sum(image.tokens for image in images)


class Expansion:
    """A text in which each placeholder has become what the processor writes for its image."""

    def __init__(self, text: str, refs: Sequence[ImageRef], processor: Processor, image_text: str) -> None:
        """`image_text` is the placeholder with the marks that the chat template puts around it."""
        placeholder = processor.placeholder
        first, *following = text.split(placeholder)
        if len(following) != len(refs):
            raise Refusal(
                f"the chat template writes `{placeholder}` {len(following)} times for the row's {len(refs)} "
                f"image{'s' * (len(refs) > 1)}. Move images to the user's messages with data.transform, or set "
                "tokenizer.chat_template to one that writes it for each image part."
            )
        self._refs = refs
        opening, _, closing = image_text.partition(placeholder)
        expanded = processor.expand([ref.size() for ref in refs])
        self._growth = [0, *accumulate(len(own) - len(placeholder) for own in expanded)]
        self._ends: list[int] = []
        self._spans: list[Span] = []
        self.short_text, self.text = text, first
        for own, after, growth in zip(expanded, following, self._growth[1:], strict=True):
            start = len(self.text.removesuffix(opening))
            self._ends.append((end := len(self.text) + len(own)) - growth)
            self._spans.append((start, end + len(closing) * after.startswith(closing)))
            self.text += own + after

    def moved(self, position: int) -> int:
        """Return where a position of the text with placeholders now lies."""
        return position + self._growth[bisect_right(self._ends, position)]

    def locate(self, offsets: Sequence[Span], is_image_token: np.ndarray) -> tuple[PlacedImage, ...]:
        """Return the images with their places among the tokens, which have these `offsets` in the text."""
        placed = []
        for ref, (begin, end) in zip(self._refs, self._spans, strict=True):
            start, stop = bisect_right(offsets, begin, key=itemgetter(1)), bisect_left(offsets, end, key=itemgetter(0))
            if not (tokens := int(is_image_token[start:stop].sum())):
                raise Refusal(
                    "the tokenizer doesn't turn the processor's text for an image into the model's image token. "
                    "Use the model's own tokenizer."
                )
            placed.append(PlacedImage(ref, start, stop, tokens, ref.stamp()))
        return tuple(placed)


def typed_placeholder(placeholder: str) -> str:
    return (
        f"the text has `{placeholder}` where no image is, and the model would take it for one. Give the row that "
        "image, or reword the text with data.transform."
    )


def cut_before(images: Sequence[PlacedImage], limit: int) -> int:
    """Return the greatest length up to `limit` at which no image is cut."""
    for image in reversed(images):  # a token of newlines may belong to two images
        limit = image.start if image.start < limit < image.stop else limit
    return limit
