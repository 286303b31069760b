"""Parity with the unmodified model on sizes, layouts and batches drawn from a seed. `make sweep` draws more."""

import os
import random
from dataclasses import replace

import pytest
import torch

from plait import Layout
from plait.config.layout import OFFLOADS, SCHEDULES, divisors
from tests.support.batches import ragged
from tests.support.models import FAMILIES, tiny
from tests.support.parity import assert_parity, assert_same, measure_engine, on_ranks
from tests.support.vision import VISION, draw_rows, is_tower, measure_stock, processor_output, vision_model

DRAWS = int(os.environ.get("PLAIT_DRAWS", "2"))
TENSOR_MESHES = [
    ("2d", 4, 1),
    ("2d", 4, 1),
    ("2d", 9, 1),
    ("2.5d", 3, 3),
    ("2.5d", 8, 2),
    ("2.5d", 12, 3),
    ("3d", 8, 1),
]


def draw_model(draw, layout):
    family = draw.choice([family for family in FAMILIES if family != "mixtral" or layout.tensor_mode == "1d"])
    family = "mixtral" if layout.expert > 1 else family
    key_heads = draw.randint(1, 3)
    heads = key_heads * draw.randint(1, 3)
    sizes = {"hidden_size": 4 * heads, "num_attention_heads": heads, "vocab_size": draw.randint(11, 130)}
    sizes |= {"n_inner" if family in ("gpt2", "gptj") else "intermediate_size": draw.randint(2, 40)}
    if family == "mixtral":
        sizes["num_local_experts"] = layout.expert + draw.randint(1, 4)
    if "num_key_value_heads" in FAMILIES[family]:
        sizes["num_key_value_heads"] = key_heads
    if "layer_types" not in FAMILIES[family] and family != "gpt_neo":
        sizes["num_hidden_layers"] = draw.randint(3, 7)
    return tiny(family, torch.float64, tie_word_embeddings=draw.random() < 0.5, **sizes)


def draw_layout(draw, may_have_mesh=True):
    if may_have_mesh and draw.random() < 0.35:
        mode, tensor, depth = draw.choice(TENSOR_MESHES)
        pipeline = draw.randint(1, max(1, 8 // tensor))
    else:
        mode, pipeline, depth = "1d", draw.randint(1, 3), 1
        tensor = draw.randint(1, min(5, 8 // pipeline))
    data = draw.randint(1, max(1, (6 if mode == "1d" else 8) // tensor // pipeline))
    context = draw.choice(divisors(data))
    data //= context
    replicas, recompute = draw.choice(divisors(data)), draw.choice([0, 0.5, 1])
    return Layout(
        data=data,
        zero=draw.randint(0, 3),
        replicas=replicas,
        context=context,
        expert=draw.choice(divisors(data // replicas * context)) if mode == "1d" else 1,
        tensor=tensor,
        tensor_mode=mode,
        tensor_depth=depth,
        sequence_parallel=draw.random() < 0.5,
        pipeline=pipeline,
        pipeline_schedule=draw.choice(SCHEDULES),
        recompute=recompute,
        offload_activations=recompute > 0 and draw.random() < 0.5,
        tile_tokens=draw.choice([0, 3, 8]),
        micro_batch_tokens=draw.choice([8, 32, 256]),
        offload=draw.choice(["none", *OFFLOADS]),
    )


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(DRAWS))
def test_drawn_case(seed):
    draw = random.Random(seed)
    layout = draw_layout(draw)
    model = draw_model(draw, layout)
    lengths = [draw.randint(2, 30) for _ in range(draw.randint(1, 6))]
    assert_parity(model, [layout], ragged(lengths, seed, model.config.vocab_size))


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(DRAWS))
def test_drawn_case_with_images(seed):
    draw = random.Random(f"images {seed}")
    layout, name, trains_tower = draw_layout(draw, may_have_mesh=False), draw.choice([*VISION]), draw.random() < 0.5
    model = vision_model(name)
    layout = replace(layout, expert=min(layout.expert, 2) if "moe" in name and layout.expert % 2 == 0 else 1)
    if layout.pipeline * 2 > model.config.text_config.num_hidden_layers and layout.pipeline_schedule == "interleaved":
        layout = replace(layout, pipeline_schedule="1f1b")
    counts = [1, *(draw.choice([0, 0, 1, 3]) for _ in range(draw.randint(0, 5)))]
    rows = draw_rows(name, [[(draw.randint(1, 2), draw.randint(1, 4)) for _ in range(own)] for own in counts], seed)
    batch, options = processor_output(name, rows), {"precision": "fp64", "images": True, "train_vision": trains_tower}
    measured = on_ranks(layout.ranks, lambda: measure_engine(model, layout, batch, **options))
    expected = measure_stock(model, name, rows, lambda key: trains_tower or not is_tower(key))
    assert_same(measured, expected, 1e-10, f"{name} under {layout}")
