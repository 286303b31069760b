"""The toys of `tests.support.vision` as folders that `plait train` runs on, with a tokenizer and a processor."""

import copy
import json
from pathlib import Path

import torch
from transformers import AddedToken, AutoConfig, AutoModelForImageTextToText, AutoTokenizer, PreTrainedTokenizerFast

from tests.support.models import save_tokenizer
from tests.support.published import VOCABULARY, perturbed
from tests.support.vision import END, IMAGE, MERGE, PATCH, SIDE, START, VISION

_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: "
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}PLACEHOLDER{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}</s>{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)
_TOKEN = PATCH * MERGE
"""The pixels a side that make a token."""


def _qwen(processor):
    return {
        "tokens": {IMAGE: "<|image_pad|>", 311: "<|video_pad|>", START: "<|vision_start|>", END: "<|vision_end|>"},
        "placeholder": "<|vision_start|><|image_pad|><|vision_end|>",
        "processor": {"processor_class": processor},
        "images": {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": PATCH, "merge_size": MERGE}
        | {"min_pixels": _TOKEN**2, "max_pixels": 12 * _TOKEN**2},
    }


def _square(side):
    return {"height": side, "width": side}


_GEMMA4_TOKENS = {"image": IMAGE, "video": 311, "audio": 312, "boi": 313, "eoi": 314, "boa": 315, "eoa": 316}
_GEMMA4 = {
    "tokens": {id: f"<|{name}|>" for name, id in _GEMMA4_TOKENS.items()},
    "named": {f"{name}_token": f"<|{name}|>" for name in _GEMMA4_TOKENS},
    "placeholder": "<|image|>",
    "processor": {"processor_class": "Gemma4Processor"},
    # It takes no fewer tokens, and scales every picture to nearly that many.
    "images": {"image_processor_type": "Gemma4ImageProcessor", "patch_size": PATCH, "pooling_kernel_size": MERGE}
    | {"max_soft_tokens": 70},
    "config": {"vision_config": {"position_embedding_size": 160}, "text_config": {"max_position_embeddings": 512}},
}
_CLIP = {"size": {"shortest_edge": _TOKEN}, "crop_size": _square(_TOKEN)}
_LLAVA = {"patch_size": PATCH, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
_TILES = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]

PROCESSORS = {
    "qwen2_5_vl": _qwen("Qwen2_5_VLProcessor"),
    "qwen3_vl": _qwen("Qwen3VLProcessor"),
    "qwen3_5": _qwen("Qwen3VLProcessor"),
    "gemma3": {
        "tokens": {IMAGE: "<image_soft_token>", START: "<start_of_image>", END: "<end_of_image>"},
        "named": {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
        "placeholder": "<start_of_image>",
        "processor": {"processor_class": "Gemma3Processor", "image_seq_length": 4},
        "images": {"image_processor_type": "Gemma3ImageProcessor", "size": _square(SIDE)},
    },
    "gemma4_e2b": _GEMMA4,
    "gemma4_moe": _GEMMA4,
    "llava": {
        "tokens": {IMAGE: "<image>"},
        "placeholder": "<image>",
        "processor": {"processor_class": "LlavaProcessor"} | _LLAVA,
        "images": {"image_processor_type": "CLIPImageProcessor"} | _CLIP,
    },
    "llava_next": {
        "tokens": {IMAGE: "<image>"},
        "placeholder": "<image>",
        "processor": {"processor_class": "LlavaNextProcessor"} | _LLAVA,
        "images": {"image_processor_type": "LlavaNextImageProcessor"} | _CLIP,
    },
    "mistral3": {
        "tokens": {IMAGE: "[IMG]", START: "[IMG_BREAK]", END: "[IMG_END]"},
        "placeholder": "[IMG]",
        "processor": {"processor_class": "PixtralProcessor", "patch_size": PATCH, "spatial_merge_size": MERGE},
        "images": {"image_processor_type": "PixtralImageProcessor", "patch_size": PATCH, "size": {"longest_edge": 32}},
    },
    "idefics3": {
        "tokens": {IMAGE: "<image>", 311: "<global-img>", START: "<fake_token_around_image>", END: "<end_of_utterance>"}
        | dict(enumerate(_TILES, 314)),
        "placeholder": "<image>",
        "processor": {"processor_class": "Idefics3Processor", "image_seq_len": 4},
        "images": {"image_processor_type": "Idefics3ImageProcessor", "size": {"longest_edge": 2 * SIDE}}
        | {"max_image_size": {"longest_edge": SIDE}},
    },
}
_PINPOINTS = {"image_grid_pinpoints": [[_TOKEN, 2 * _TOKEN], [2 * _TOKEN, _TOKEN], [2 * _TOKEN, 2 * _TOKEN]]}
PROCESSORS["llava_next"]["images"] |= _PINPOINTS
_CONFIGS = VISION | {"llava_next": VISION["llava"] | {"model_type": "llava_next"} | _PINPOINTS}


def save_toy(name, folder, dtype=torch.float32):
    """Write a toy with a tokenizer, a chat template and a processor that fit it, and return the folder."""
    settings = copy.deepcopy(_CONFIGS[name])
    for part, changes in PROCESSORS[name].get("config", {}).items():
        settings[part] |= changes
    perturbed(AutoModelForImageTextToText, AutoConfig.for_model(**settings), dtype).save_pretrained(folder)
    return save_processor(name, folder)


def save_processor(name, folder):
    """Write only the tokenizer and the processor's files, in the form in which models are published."""
    folder, toy = Path(folder), PROCESSORS[name]
    save_tokenizer(folder)
    backend = PreTrainedTokenizerFast.from_pretrained(folder).backend_tokenizer
    added = [toy["tokens"].get(id, f"<unused{id}>") for id in range(backend.get_vocab_size(), VOCABULARY)]
    backend.add_special_tokens([AddedToken(token, special=True, normalized=False) for token in added])
    PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="</s>",
        pad_token="<pad>",
        chat_template=_TEMPLATE.replace("PLACEHOLDER", toy["placeholder"]),
        **toy.get("named", {}),
    ).save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps(toy["processor"]))
    (folder / "preprocessor_config.json").write_text(json.dumps(toy["images"]))
    return folder


def open_processor(folder, **options):
    from plait.data.images.processor import Processor
    from plait.models.ref import ModelRef

    return Processor.open(ModelRef(str(folder)), AutoTokenizer.from_pretrained(folder), options)
