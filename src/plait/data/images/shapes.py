"""An image processor that works out shapes and skips the pixels, so that preparing rows needn't resize pictures."""

from typing import Any

import numpy as np
from PIL import Image
from transformers.image_processing_backends import PilBackend


def without_pixels(image_processor: Any) -> Any:
    """Return a copy whose own code runs as ever, but on blank arrays that take no memory."""
    cls = type(image_processor)
    if not issubclass(cls, PilBackend):
        return image_processor
    twin: Any = object.__new__(type(cls.__name__, (cls, _Blanks), {}))  # its calls of `super()` reach `_Blanks`
    vars(twin).update(vars(image_processor))
    return twin


class _Blanks(PilBackend):
    def process_image(self, image: Image.Image, *args: Any, **kwargs: Any) -> np.ndarray:
        return _blank(3, image.height, image.width)

    def resize(self, image: np.ndarray, size: Any, *args: Any, **kwargs: Any) -> np.ndarray:
        if dict(size).keys() == {"height", "width"}:
            return _blank(len(image), size.height, size.width)
        return super().resize(image, size, *args, **kwargs)

    def rescale(self, image: np.ndarray, *args: Any, **kwargs: Any) -> np.ndarray:
        return _blank(*image.shape, dtype=np.float32)

    def normalize(self, image: np.ndarray, *args: Any, **kwargs: Any) -> np.ndarray:
        return _blank(*image.shape, dtype=np.float32)


def _blank(*shape: int, dtype: Any = np.uint8) -> np.ndarray:
    return np.broadcast_to(np.zeros((), dtype), shape)
