"""A processor's files: where they lie, how `data.image_processor` changes them, and how they are saved."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers.dynamic_module_utils import custom_object_save

from plait.compat.processors import build_processor, image_call_settings, open_image_processor, processor_class
from plait.errors import Refusal, did_you_mean, first_line
from plait.models.config import PROCESSOR_TEMPLATE, fetch_processor
from plait.models.ref import ModelRef

_WHOLE, _IMAGES, _VIDEOS = "processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"
_TOKENIZER = "tokenizer_config.json"
_FOR_CALLERS = ("return_tensors", "device", "data_format", "input_data_format", "disable_grouping", "image_seq_length")
"""An image processor lists these among its settings, but they don't say how a picture is changed."""


@dataclass(frozen=True)
class ProcessorFiles:
    key: str
    """The recipe's key that names the folder or repository."""
    source: ModelRef
    contents: Mapping[str, bytes]
    options: Mapping[str, Any]

    @classmethod
    def find(
        cls, model: ModelRef, options: Mapping[str, Any], adapter: str | None, tokenizer_name: str | None
    ) -> "ProcessorFiles":
        for key, name in (
            ("model.lora.adapter", adapter),
            ("model.name", model.name),
            ("tokenizer.name", tokenizer_name),
        ):
            if not name:
                continue
            name = str(Path(name).expanduser()) if name.startswith("~") else name
            source = (model if key == "model.name" else ModelRef(name, None, model.trust_remote_code)).pinned()
            files = cls(key, source, fetch_processor(source.name, source.revision), dict(options))
            if _IMAGES in files.contents or "image_processor" in files._read(_WHOLE):
                return files
        raise Refusal(
            f"Rows with images need the model's processor, and model.name={model.name} has none: it has no {_IMAGES}, "
            f"and no image processor in a {_WHOLE}. Copy those files from the model that it was made from, or set "
            "tokenizer.name to that model."
        )

    @property
    def place(self) -> str:
        return f"{self.key}={self.source.name}"

    @property
    def settings(self) -> dict[str, dict[str, Any]]:
        """What the files say of images, by file and without the options."""
        return {file: self._read(file) for file in (_WHOLE, _IMAGES) if file in self.contents}

    def build(self, tokenizer: Any) -> Any:
        """Return transformers' processor around `tokenizer`, which it may change."""
        name, revision = self.source.name, self.source.revision
        hub: dict[str, Any] = {"revision": revision, "trust_remote_code": self.source.trust_remote_code}
        try:
            cls = processor_class(name, **hub)
            if cls is None or "image_processor" not in cls.get_attributes():
                raise ValueError("transformers finds no processor for text and images in its files.")
            # torchvision resizes a little differently, and the pixels shouldn't depend on what is installed.
            images = open_image_processor(name, **hub)
            settings, _ = cls.get_processor_dict(name, revision=revision)
            processor = build_processor(cls, settings, self._with_options(images), tokenizer)
            tokenizer.init_kwargs |= self._overridden_options(processor)
        except Refusal:
            raise
        except Exception as error:
            if "trust_remote_code" in str(error):
                raise Refusal(
                    f"The processor of {self.place} brings its own code. If you trust it, set "
                    "model.trust_remote_code=true."
                ) from error
            why = " ".join(str(error).split()) if isinstance(error, ImportError) else first_line(error)
            if isinstance(missing := error.__cause__, ModuleNotFoundError):
                why = f"it needs the package {missing.name}. Install that."
            raise Refusal(f"The processor of {self.place} can't be opened: {why}") from error
        return processor

    def save(self, folder: Path, processor: Any, template: Any) -> None:
        """Write the files as they came, but for the options and the template. `processor` is what `build` gave."""
        for file, content in self.contents.items():
            (folder / file).write_bytes(content)
        for part in (processor, processor.image_processor):
            if not type(part).__module__.startswith("transformers."):  # the model has brought this code
                custom_object_save(part, folder)
        if template:  # the tokenizer has saved it, in the file that a processor reads if it finds no other
            (folder / PROCESSOR_TEMPLATE).unlink(missing_ok=True)
        whole = {key: own for key, own in self._read(_WHOLE).items() if not (template and key == "chat_template")}
        if self.options:
            images = json.loads(processor.image_processor.to_json_string())
            if "image_processor" in whole:
                whole["image_processor"] = images
            if _IMAGES in self.contents:
                kept = {key: own for key, own in self._read(_IMAGES).items() if key in ("processor_class", "auto_map")}
                _write(folder / _IMAGES, images | kept)
                if "video_processor" in set(processor.get_attributes()) - set(whole) and _VIDEOS not in self.contents:
                    (folder / _VIDEOS).write_bytes(self.contents[_IMAGES])  # it has had the same file
        if whole != self._read(_WHOLE):
            _write(folder / _WHOLE, whole)
        if overridden := self._overridden_options(processor):
            _write(folder / _TOKENIZER, json.loads((folder / _TOKENIZER).read_bytes()) | overridden)

    def _with_options(self, images: Any) -> Any:
        if not self.options:
            return images
        settings = images.to_dict()
        known = sorted(set(images.valid_kwargs.__annotations__) - set(_FOR_CALLERS))
        for key, value in self.options.items():
            if key not in known:
                guess = did_you_mean(key, known, "data.image_processor.") or f" It has {', '.join(known)}."
                raise Refusal(f"data.image_processor.{key} is not a setting of this model's image processor.{guess}")
            old = settings.get(key)
            is_part = isinstance(old, dict) and isinstance(value, dict) and value.keys() <= old.keys()
            settings[key] = old | value if is_part else value
        try:
            return type(images).from_dict(settings)
        except Exception as error:
            raise Refusal(
                f"data.image_processor={dict(self.options)} doesn't suit this model: {first_line(error)}"
            ) from error

    def _overridden_options(self, processor: Any) -> dict[str, Any]:
        """A processor overrides some settings in each call, unless its tokenizer's settings have them too."""
        return {key: self.options[key] for key in image_call_settings(processor) if key in self.options}

    def _read(self, file: str) -> dict[str, Any]:
        try:
            return dict(json.loads(self.contents.get(file, b"{}")))
        except (TypeError, ValueError) as error:
            raise Refusal(f"{file} of {self.place} is damaged: {first_line(error)}. Get it anew.") from None


def _write(file: Path, settings: Mapping[str, Any]) -> None:
    file.write_text(json.dumps(settings, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
