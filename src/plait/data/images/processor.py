"""The model's own processor, which says what text stands for an image, and turns pictures into the model's inputs."""

import copy
import hashlib
import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from plait.compat.processors import image_call_settings
from plait.data.images.processor_files import ProcessorFiles
from plait.data.images.shapes import without_pixels
from plait.errors import Refusal, first_line
from plait.models.ref import ModelRef

Size = tuple[int, int]
"""A width and a height."""

_MARK = "[plait]"
"""It stands on both sides of each placeholder, and so shows where the text for an image begins and ends."""
_SAMPLE_SIZES = ((96, 40), (48, 64))
_REMEMBERED_SIZES = 1 << 16


class Processor:
    """Several threads may use it at once."""

    def __init__(self, files: ProcessorFiles, tokenizer: Any) -> None:
        self.files, self._tokenizer = files, tokenizer
        self._stock = stock = files.build(copy.deepcopy(tokenizer))  # a processor adds tokens, and turns padding on
        self.chat_template: str | dict[str, str] | None = stock.chat_template
        """The processor's own, which may differ from the tokenizer's."""
        self.placeholder: str = str(getattr(stock, "image_token", None) or "")
        """The text that a chat template writes for an image."""
        self._for_blanks = without_pixels(stock.image_processor)
        self._texts: dict[str, str] = {}
        self._expand_blanks = lru_cache(_REMEMBERED_SIZES)(self._process_blanks)
        self._is_by_picture = False
        self.adds_special_tokens = True
        """Whether it lets the tokenizer add a BOS to a chat that has none."""
        self._try_samples()

    @classmethod
    def open(
        cls,
        model: ModelRef,
        tokenizer: Any,
        options: Mapping[str, Any],
        adapter: str | None = None,
        tokenizer_name: str | None = None,
    ) -> "Processor":
        """Open the processor of the continued adapter, or else of the model, or else of `tokenizer.name`.

        `options` is `data.image_processor`.
        """
        if tokenizer is None:
            raise Refusal(f"model.name={model.name} has no tokenizer, which rows with images need. Set tokenizer.name.")
        return cls(ProcessorFiles.find(model, options, adapter, tokenizer_name), tokenizer)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.files, self._tokenizer)

    @property
    def key(self) -> str:
        """A digest of all that decides an image's text and pixels."""
        stock = self._stock
        kinds = [type(stock).__name__, type(stock.image_processor).__name__]
        text = json.dumps([kinds, stock.to_dict(), image_call_settings(stock)], sort_keys=True, default=str)
        return hashlib.sha256(text.encode()).hexdigest()

    def expand(self, sizes: Sequence[Size]) -> list[str]:
        """Return the text that replaces each placeholder of a row whose pictures have these sizes."""
        whole = tuple((width, height) for width, height in sizes)
        groups = [(size,) for size in whole] if self._is_by_picture or not whole else [whole]
        return [text for group in groups for text in self._expand_blanks(group)]

    def inputs(self, images: Sequence[Image.Image]) -> dict[str, Tensor]:
        """Return the model's inputs for the pictures of one row, without the tokens."""
        texts, inputs = self._process(images, self._stock.image_processor)
        if texts != self.expand([image.size for image in images]):
            raise self._unsupported("gives other tokens for pictures of the same size")
        return inputs

    def save(self, folder: Path) -> None:
        """Write the files from which `AutoProcessor` opens this processor, with the tokenizer and its template."""
        self._tokenizer.save_pretrained(folder)
        self.files.save(Path(folder), self._stock, self._tokenizer.chat_template)

    def _try_samples(self) -> None:
        """Find out what the text for an image depends on, and refuse a processor for which sizes don't suffice."""
        if not self.placeholder:
            raise self._unsupported("has no placeholder for an image")
        if self.placeholder not in self._tokenizer.get_added_vocab():
            raise Refusal(
                f"The tokenizer lacks {self.placeholder}, the token for an image in the processor of "
                f"{self.files.place}. Use the model's own tokenizer, or set tokenizer.name to one that has it."
            )
        texts, _ = self._process(noise_pictures(_SAMPLE_SIZES), self._stock.image_processor)
        try:
            self._process_blanks(_SAMPLE_SIZES)
        except Refusal:  # its own code writes into the arrays
            self._for_blanks = self._stock.image_processor
        self._is_by_picture = texts == [self.expand([size])[0] for size in _SAMPLE_SIZES]
        if texts != self.expand(_SAMPLE_SIZES):
            raise self._unsupported("gives other tokens for pictures of the same size")

    def _process_blanks(self, sizes: tuple[Size, ...]) -> list[str]:
        texts, _ = self._process([Image.new("RGB", size, None) for size in sizes], self._for_blanks)
        return [self._texts.setdefault(text, text) for text in texts]  # many sizes share one long text

    def _process(self, images: Sequence[Image.Image], image_processor: Any) -> tuple[list[str], dict[str, Tensor]]:
        stock = copy.copy(self._stock)
        stock.image_processor = image_processor
        stock.tokenizer = tokenizer = _RecordingTokenizer(stock.tokenizer)
        text = _MARK + (self.placeholder + _MARK) * len(images)
        try:
            output = stock(text=[text], images=[list(images)], return_tensors="pt")
        except Exception as error:
            sizes = " and ".join(f"{image.width}x{image.height}" for image in images)
            options = f", with data.image_processor={dict(self.files.options)}," if self.files.options else ""
            raise Refusal(
                f"The processor of {self.files.place}{options} can't take a picture of {sizes} pixels: "
                f"{first_line(error)}"
            ) from error
        self.adds_special_tokens = tokenizer.adds_special_tokens
        parts = tokenizer.text.split(_MARK)
        if len(parts) != len(images) + 2 or parts[0] or parts[-1] or output["input_ids"].tolist() != tokenizer.ids:
            raise self._unsupported("changes more of a row's text than the placeholders")
        return parts[1:-1], {key: own for key, own in output.items() if isinstance(own, Tensor) and not _is_text(key)}

    def _unsupported(self, because: str) -> Refusal:
        return Refusal(
            f"{type(self._stock).__name__}, the processor of {self.files.place}, {because}, so plait can't prepare "
            "rows with images for it. Train it on text, or pass the processor's output to Engine.step yourself."
        )


def noise_pictures(sizes: Sequence[Size]) -> list[Image.Image]:
    noise = np.random.default_rng(0)
    return [Image.fromarray(noise.integers(0, 256, (height, width, 3), np.uint8)) for width, height in sizes]


class _RecordingTokenizer:
    """Notes the text that a processor tokenizes, which it doesn't return."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self.text, self.ids = tokenizer, "", list[list[int]]()
        self.adds_special_tokens = True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer, name)

    def __call__(self, text: str | Sequence[str], *args: Any, **kwargs: Any) -> Any:
        encoded = self._tokenizer(text, *args, **kwargs)
        self.text, self.ids = "".join(text), np.atleast_2d(np.asarray(encoded["input_ids"])).tolist()
        self.adds_special_tokens = kwargs.get("add_special_tokens", True)
        return encoded


def _is_text(key: str) -> bool:
    return key in ("input_ids", "attention_mask") or key.endswith("token_type_ids")
