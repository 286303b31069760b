"""Building a multimodal processor for text and images alone. `AutoProcessor` would need torchvision for its videos."""

import importlib
import inspect
import sys
from collections.abc import Mapping
from typing import Any
from unittest import mock

import transformers


def processor_class(name: str, **hub: Any) -> Any:
    """Return the class that `AutoProcessor` would open, or `None` if it finds none."""
    from transformers.models.auto import processing_auto

    from_name = processing_auto.processor_class_from_name
    with (
        mock.patch.object(transformers.ProcessorMixin, "from_pretrained", classmethod(lambda cls, *_, **__: cls)),
        mock.patch.object(processing_auto, "processor_class_from_name", lambda own: _with_pil(from_name(own))),
    ):
        found = transformers.AutoProcessor.from_pretrained(name, **hub)
    found = found if isinstance(found, type) else type(found)
    return found if issubclass(found, transformers.ProcessorMixin) else None


def _with_pil(found: Any) -> Any:
    """A class may need torchvision only because it imports from the image processor's module, which has a PIL twin."""
    if not getattr(found, "is_dummy", False):
        return found
    module = getattr(transformers, found.__name__).__module__
    needed, twin = (module.replace(".processing_", own) for own in (".image_processing_", ".image_processing_pil_"))
    try:
        sys.modules[needed] = importlib.import_module(twin)
        return getattr(importlib.import_module(module), found.__name__)
    except ImportError:
        return found  # it says what to install
    finally:
        sys.modules.pop(needed, None)


def build_processor(cls: Any, settings: Mapping[str, Any], image_processor: Any, tokenizer: Any) -> Any:
    """Build a processor whose other parts, for video and audio, are `None`."""
    accepted = inspect.signature(cls.__init__).parameters
    arguments = {key: value for key, value in settings.items() if key in accepted} | dict.fromkeys(cls.get_attributes())
    with mock.patch.object(cls, "check_argument_for_proper_class"):
        return cls(**arguments | {"image_processor": image_processor, "tokenizer": tokenizer})


def image_call_settings(processor: Any) -> dict[str, Any]:
    """Return what a processor passes to its image processor in every call, which overrides that one's own settings."""
    merged = processor._merge_kwargs(
        processor.valid_processor_kwargs, tokenizer_init_kwargs=processor.tokenizer.init_kwargs
    )
    return dict(merged["images_kwargs"])
