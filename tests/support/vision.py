"""Toys of vision-language models, rows with images as their processors give them, and the stock reference."""

import copy
from dataclasses import dataclass

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForImageTextToText

from plait.kernels.fp64 import force_fp64
from tests.support.parity import Measured, named_parameters
from tests.support.published import PUBLISHED, TEXT, TOWER, perturbed

IMAGE, START, END = 310, 312, 313
PATCH, MERGE, SIDE = 4, 2, 16
"""A patch's pixels a side, the patches a side that make a token, and the side of images of a fixed size."""

_DECODER = TEXT | {"num_hidden_layers": 3, "num_key_value_heads": 2}
_QWEN_TOKENS = {
    "image_token_id": IMAGE,
    "video_token_id": 311,
    "vision_start_token_id": START,
    "vision_end_token_id": END,
}
_QWEN_TOWER = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": PATCH}
_QWEN_TOWER |= {"out_hidden_size": 32}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
_FIXED_TOWER = TOWER | {"image_size": SIDE, "num_hidden_layers": 2}


def _with_tower(name, **settings):
    return PUBLISHED[name] | {"vision_config": PUBLISHED[name]["vision_config"] | settings}


VISION = {
    "qwen2_5_vl": _QWEN_TOKENS
    | {
        "model_type": "qwen2_5_vl",
        "text_config": _DECODER | {"rope_parameters": _MROPE},
        "vision_config": _QWEN_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]},
    },
    "qwen3_vl": _QWEN_TOKENS
    | {
        "model_type": "qwen3_vl",
        "text_config": _DECODER | {"head_dim": 8, "rope_parameters": _MROPE | {"mrope_interleaved": True}},
        "vision_config": _QWEN_TOWER | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]},
    },
    "qwen3_5": PUBLISHED["qwen3_5"],
    "gemma3": {
        "model_type": "gemma3",
        "text_config": _DECODER
        | {
            "head_dim": 8,
            "sliding_window": 5,
            "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        },
        "vision_config": _FIXED_TOWER | {"vision_use_head": False},
        "mm_tokens_per_image": 4,
        "image_token_index": IMAGE,
        "boi_token_index": START,
        "eoi_token_index": END,
    },
    "gemma4_e2b": _with_tower("gemma4_e2b", pooling_kernel_size=MERGE),
    "gemma4_moe": _with_tower("gemma4_moe", pooling_kernel_size=MERGE),
    "llava": {
        "model_type": "llava",
        "text_config": _DECODER | {"model_type": "llama"},
        "vision_config": _FIXED_TOWER | {"model_type": "clip_vision_model", "image_size": 2 * PATCH},
        "image_token_index": IMAGE,
        "image_seq_length": 4,
    },
    "mistral3": _with_tower("mistral3", image_size=32),
    "idefics3": {
        "model_type": "idefics3",
        "text_config": _DECODER | {"model_type": "llama"},
        "vision_config": _FIXED_TOWER,
        "scale_factor": MERGE,
        "image_token_id": IMAGE,
        "pad_token_id": 0,
    },
}
SIZES = ([(2, 3), (1, 2)], [], [(2, 2)], [], [(3, 1)], [(1, 1), (2, 2), (1, 2)], [])
"""For each row of a batch, the heights and widths of its images in tokens. A model of fixed resolution ignores them."""


def vision_model(name, dtype=torch.float64):
    config = AutoConfig.for_model(**copy.deepcopy(VISION[name]))
    return perturbed(AutoModelForImageTextToText, config, dtype)


def saved_config(name, folder):
    AutoConfig.for_model(**copy.deepcopy(VISION[name])).save_pretrained(folder)
    return folder


@dataclass
class Row:
    ids: torch.Tensor
    images: dict
    """The processor's output for this row alone, but for the tokens."""


def draw_rows(name, sizes=SIZES, seed=0):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return [_draw_row(VISION[name]["model_type"], own) for own in sizes]


def _draw_row(kind, sizes):
    def text():
        return torch.randint(3, 300, (int(torch.randint(2, 6, ())),)).tolist()

    ids = text()
    for height, width in sizes:
        if kind == "mistral3":  # each line of an image ends with a token
            ids += ([IMAGE] * width + [END]) * height
        elif kind == "llava":  # nothing parts two images
            ids += [IMAGE] * 4
        else:
            ids += [START] + [IMAGE] * (4 if kind in ("gemma3", "idefics3") else height * width) + [END]
    return Row(torch.tensor(ids + text() + text()), _image_inputs(kind, torch.tensor(sizes)) if sizes else {})


def _image_inputs(kind, sizes):
    count, patches = len(sizes), sizes * MERGE
    if kind.startswith("qwen"):
        grids = torch.nn.functional.pad(patches, (1, 0), value=1)
        return {"pixel_values": torch.randn(int(patches.prod(1).sum()), 6 * PATCH**2), "image_grid_thw": grids}
    if kind == "gemma4":
        places = [torch.cartesian_prod(torch.arange(high), torch.arange(wide)).flip(1) for high, wide in patches]
        places = pad_sequence([*places, torch.zeros(8 * MERGE**2, 2, dtype=torch.long)], True, -1)[:-1]
        pixels = torch.rand(*places.shape[:2], 3 * PATCH**2) * (places[..., :1] >= 0)
        return {"pixel_values": pixels, "image_position_ids": places}
    if kind == "mistral3":
        pixels = _stack_padded([torch.randn(1, 3, *(own * PATCH).tolist()) for own in patches])
        return {"pixel_values": pixels, "image_sizes": patches * PATCH}
    if kind == "idefics3":
        mask = torch.ones(1, count, SIDE, SIDE, dtype=torch.long)
        return {"pixel_values": torch.randn(1, count, 3, SIDE, SIDE), "pixel_attention_mask": mask}
    side = 2 * PATCH if kind == "llava" else SIDE
    return {"pixel_values": torch.randn(count, 3, side, side)}


def _stack_padded(tensors):
    shape = [max(sizes) for sizes in zip(*(own.shape[1:] for own in tensors), strict=True)]
    padded = [own.new_zeros(len(own), *shape) for own in tensors]
    for own, whole in zip(tensors, padded, strict=True):
        whole[tuple(map(slice, own.shape))] = own
    return torch.cat(padded)


def processor_output(name, rows, padding_side="right"):
    """The rows as one call of the model's processor returns them, with `labels` that mask only the padding."""
    kind = VISION[name]["model_type"]
    labels = pad_sequence([row.ids for row in rows], True, -100, padding_side)
    batch = {"input_ids": labels.clamp(min=0), "attention_mask": (labels >= 0).long(), "labels": labels}
    if kind.startswith(("qwen", "gemma")):
        batch["token_type_ids" if kind == "gemma3" else "mm_token_type_ids"] = (labels == IMAGE).long()
    images = [row.images for row in rows if row.images]
    if images and kind == "idefics3":  # it has an entry for every row
        images = [row.images or {key: torch.zeros_like(own[:, :1]) for key, own in images[0].items()} for row in rows]
    return batch | {key: _stack_padded([own[key] for own in images]) for key in (images[0] if images else ())}


def stock_inputs(name, row, dtype=torch.float64):
    """The arguments of the stock model's forward or `generate` for one row."""
    batch = processor_output(name, [row])
    return {key: own.to(dtype) if own.is_floating_point() else own for key, own in batch.items() if key != "labels"}


def stock_loss(model, name, rows):
    """The mean cross-entropy of the stock model, which runs on one row at a time. Image tokens are no targets."""
    with force_fp64(model.dtype):
        logits = [model(**stock_inputs(name, row, model.dtype), use_cache=False).logits[0, :-1] for row in rows]
        targets = torch.cat([row.ids[1:] for row in rows])
        return torch.nn.functional.cross_entropy(torch.cat(logits), targets, ignore_index=IMAGE)


def measure_stock(model, name, rows, trains=lambda name: True):
    """The reference for an engine that trains those parameters. The audio tower is never among them."""
    named = {key: own for key, own in named_parameters(model).items() if trains(key) and "audio" not in key}
    loss = stock_loss(model, name, rows)
    gradients = torch.autograd.grad(loss, list(named.values()), materialize_grads=True)
    norm = torch.nn.utils.get_total_norm([gradient.double() for gradient in gradients]).item()
    return Measured(loss.item(), norm, dict(zip(named, gradients, strict=True)))


def is_tower(name):
    return any(part in name for part in ("visual.", "vision_tower.", "vision_model.")) and "merger" not in name
