"""Real processors' outputs for whole batches, taken apart and held against each row processed alone."""

import numpy as np
import pytest
from PIL import Image

from plait.data.batch import Batch, InputLimits
from plait.data.images.rows import ImageKeys
from plait.errors import Refusal
from tests.support.processors import PROCESSORS, open_processor, save_processor
from tests.support.vision import END, IMAGE, PATCH, SIDE, START

_TILE = {"height": 2 * PATCH, "width": 2 * PATCH}
MORE = {
    "llava_onevision": {
        "tokens": {IMAGE: "<image>", 311: "<video>"},
        "placeholder": "<image>",
        "processor": {"processor_class": "LlavaOnevisionProcessor", "num_image_tokens": 4},
        "images": PROCESSORS["llava_next"]["images"]
        | {"image_processor_type": "LlavaOnevisionImageProcessor", "size": _TILE},
    },
    "idefics2": {
        "tokens": {IMAGE: "<image>", START: "<fake_token_around_image>", END: "<end_of_utterance>"},
        "placeholder": "<image>",
        "processor": {"processor_class": "Idefics2Processor", "image_seq_len": 4},
        "images": {
            "image_processor_type": "Idefics2ImageProcessor",
            "size": {"shortest_edge": 8, "longest_edge": SIDE},
        },
    },
    "internvl": {
        "tokens": {IMAGE: "<IMG_CONTEXT>", 311: "<video>", START: "<img>", END: "</img>"},
        "named": {"context_image_token": "<IMG_CONTEXT>", "video_token": "<video>"}
        | {"start_image_token": "<img>", "end_image_token": "</img>"},
        "placeholder": "<IMG_CONTEXT>",
        "processor": {"processor_class": "InternVLProcessor", "image_seq_length": 4},
        "images": {"image_processor_type": "GotOcr2ImageProcessor", "size": _TILE, "max_patches": 4},
    },
}
NAMES = ["qwen2_5_vl", "gemma3", "gemma4_e2b", "llava", "llava_next", "mistral3", "idefics3", *MORE]
SMALL, LARGE, WIDE, TALL = (16, 16), (32, 32), (40, 9), (10, 30)
BATCHES = [
    [[WIDE, SMALL], [], [LARGE], [TALL, TALL, SMALL], []],
    [[SMALL], [SMALL, LARGE]],  # the first two pictures have the share of the area that the first row has of the tokens
    [[WIDE, TALL], [], [LARGE]],  # as many pictures as rows
    [[LARGE], [], [WIDE]],
]
INPUTS = ("pixel_values", "image_grid_thw", "image_position_ids", "image_sizes", "pixel_attention_mask")
LIMITS = InputLimits(10_000, images=ImageKeys(IMAGE, (*INPUTS, "batch_num_images")))


@pytest.fixture(params=NAMES)
def name(request, monkeypatch):
    monkeypatch.setitem(PROCESSORS, request.param, (PROCESSORS | MORE)[request.param])
    return request.param


@pytest.mark.parametrize("between", [" and ", ""], ids=["apart", "adjacent"])
def test_each_row_gets_its_own_pictures(name, between, tmp_path):
    stock, noise = open_processor(save_processor(name, tmp_path))._stock, np.random.default_rng(0)

    def process(rows):
        texts = [f"see {between.join([PROCESSORS[name]['placeholder']] * len(own))} here" for own in rows]
        return stock(text=texts, images=rows, padding=True, return_tensors="pt")

    for sizes in BATCHES:
        rows = [[Image.fromarray(noise.integers(0, 256, (*size, 3), np.uint8)) for size in own] for own in sizes]
        if name == "llava_next" and not between and max(map(len, rows)) > 1:
            with pytest.raises(Refusal, match="nothing tells which row each belongs to"):
                Batch(process(rows), LIMITS)
            continue
        for row, pictures in zip(Batch(process(rows), LIMITS).rows, rows, strict=True):
            assert (row.images is None) == (not pictures)
            if pictures:
                found, alone = row.images.load(), process([pictures])
                pixels = [own["pixel_values"][own["pixel_values"] != 0] for own in (found, alone)]  # without padding
                assert pixels[0].equal(pixels[1])
                assert all(own.equal(alone[key]) for key, own in found.items() if not key.startswith("pixel"))
