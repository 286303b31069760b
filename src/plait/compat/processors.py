"""Building a multimodal processor for text and images alone. `AutoProcessor` would need torchvision for its videos."""

import importlib
import inspect
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any
from unittest import mock

import transformers


def processor_class(name: str, **hub: Any) -> Any:
    """Return the class that `AutoProcessor` would open, or `None` if it finds none."""
    from transformers.models.auto import processing_auto

    from_name = processing_auto.processor_class_from_name
    with (
        mock.patch.object(transformers.ProcessorMixin, "from_pretrained", classmethod(lambda cls, *_, **__: cls)),
        mock.patch.object(processing_auto, "processor_class_from_name", partial(_with_pil, from_name)),
    ):
        found = transformers.AutoProcessor.from_pretrained(name, **hub)
    found = found if isinstance(found, type) else type(found)
    return found if issubclass(found, transformers.ProcessorMixin) else None


def open_image_processor(name: str, **hub: Any) -> Any:
    """Open the image processor with its PIL backend, if it has one."""
    from transformers.models.auto import image_processing_auto as auto

    from_name = auto.get_image_processor_class_from_name
    with mock.patch.object(auto, "get_image_processor_class_from_name", partial(_with_pil, from_name)):
        return auto.AutoImageProcessor.from_pretrained(name, backend="pil", **hub)


def _with_pil(from_name: Callable[[str], Any], name: str) -> Any:
    """Find a class as `from_name` does, even if that asks for torchvision where PIL will do.

    transformers 5.17 withholds any class whose file mentions torchvision's backend. And a processor may need it only
    because it imports from its image processor's module, which has a PIL twin.
    """
    with suppress(ImportError):
        if not getattr(found := from_name(name), "is_dummy", False):
            return found
    module = f"transformers.{transformers._class_to_module[name]}"
    needed, twin = (module.replace(".processing_", own) for own in (".image_processing_", ".image_processing_pil_"))
    borrows = needed not in (module, *sys.modules)
    try:
        if borrows:
            sys.modules[needed] = importlib.import_module(twin)
        return getattr(importlib.import_module(module), name)
    except ImportError:
        return from_name(name)  # so that transformers says what to install
    finally:
        if borrows:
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
