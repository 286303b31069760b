"""Vision-language models against their stock gradients, in batches where some rows have no image."""

import pytest
import torch

import plait
from plait import Layout
from plait.data.packing import PackingMode
from plait.errors import Refusal
from plait.kernels.fp64 import force_fp64
from tests.support.marks import slow_except
from tests.support.models import tiny
from tests.support.parity import GradientsAsWeights, assert_all_is_sharded, assert_same, measure_engine, on_ranks, sgd
from tests.support.published import PER_LAYER_GATES
from tests.support.vision import (
    IMAGE,
    VISION,
    Row,
    draw_rows,
    is_tower,
    measure_stock,
    processor_output,
    stock_inputs,
    stock_loss,
    vision_model,
)

ONE_IMAGE = ([(2, 2)], [], [], [])


def assert_stock_gradients(name, layout, rows=None, trains=lambda name: True, batch=None, **options):
    model, rows = vision_model(name), rows or draw_rows(name)
    batch, options = batch or processor_output(name, rows), {"train_vision": True, "precision": "fp64"} | options
    measured = on_ranks(layout.ranks, lambda: measure_engine(model, layout, batch, **options))
    assert_same(measured, measure_stock(model, name, rows, trains), 1e-10, f"{name} under {layout}")
    return measured.warnings


@pytest.mark.parametrize("name", slow_except(VISION, "qwen3_vl", "gemma3", "llava"))
def test_data_tensor_and_pipeline_give_the_stock_gradients(name):
    layout = Layout(data=2, tensor=2, pipeline=2, micro_batch_tokens=48)
    warnings = assert_stock_gradients(name, layout)
    assert not [warning for warning in warnings if "Packing" in warning]
    others = [warning for warning in warnings if "Sequence parallel is off" not in warning]
    assert_all_is_sharded(others, PER_LAYER_GATES if name == "gemma4_e2b" else None, name)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("qwen3_vl", Layout(context=2, pipeline=2, pipeline_schedule="zero-bubble", recompute=1)),
        ("qwen3_5", Layout(context=2, tensor=2, sequence_parallel=True)),
        ("gemma3", Layout(context=2, data=2, zero=3, recompute=1, offload_activations=True)),
        ("gemma4_moe", Layout(data=2, expert=2, zero=2, tile_tokens=8, micro_batch_tokens=32)),
        ("idefics3", Layout(context=3, offload="parameters")),
        ("qwen3_vl", Layout(pipeline=3)),
    ],
)
def test_the_other_axes_give_the_stock_gradients(name, layout):
    assert_stock_gradients(name, layout)


@pytest.mark.parametrize("layout", [Layout(data=2, zero=3), Layout(data=2, zero=2, pipeline=2, recompute=1)])
def test_a_rank_without_an_image_keeps_in_step_when_only_the_projector_trains(layout):
    def trains(name):
        return "projector" in name

    rows, frozen = draw_rows("llava", ONE_IMAGE), ["*language_model*", "lm_head"]
    assert_stock_gradients("llava", layout, rows, trains, train_vision=False, freeze=frozen)


def test_a_batch_of_text_leaves_a_lone_projector_as_it_is():
    model, batch = vision_model("llava"), processor_output("llava", draw_rows("llava", ([], [])))
    engine = plait.Engine(model, optimizer=sgd, freeze=["*language_model*", "lm_head"], precision="fp64")
    assert engine.step(batch).grad_norm == 0
    assert all(torch.equal(own, model.state_dict()[key]) for key, own in engine.full_state_dict().items())


def test_by_default_the_projector_trains_and_the_tower_saves_no_activations():
    name, saved = "qwen3_vl", []
    model, rows = vision_model(name), draw_rows(name)
    engine = plait.Engine(model, optimizer=GradientsAsWeights, precision="fp64")
    for block in engine._model.root.model.model.visual.blocks:
        block.register_forward_hook(lambda _, args, output: saved.append(output.grad_fn))
    result = engine.step(processor_output(name, rows))
    assert saved == [None, None]
    assert engine._runner.batcher.packing.arrangement is PackingMode.PACKED
    expected = measure_stock(model, name, rows, lambda key: not is_tower(key))
    assert result.grad_norm == pytest.approx(expected.grad_norm, rel=1e-10)


@pytest.mark.parametrize("name", ["qwen2_5_vl", "gemma3", "idefics3"])
def test_left_padding_and_inputs_by_row_give_the_same_loss(name):
    model, rows = vision_model(name), draw_rows(name)
    engine, expected = plait.Engine(model, precision="fp64"), stock_loss(model, name, rows).item()
    tokens = {key: processor_output(name, rows)[key] for key in ("input_ids", "attention_mask")}
    by_row = tokens | {"image_inputs": [row.images or None for row in rows]}
    for batch in (processor_output(name, rows, "left"), by_row):
        assert engine.evaluate(batch).loss == pytest.approx(expected, rel=1e-10)


def test_a_batch_whose_images_do_not_fit_is_refused_with_the_cause():
    name = "qwen2_5_vl"
    rows, engine = draw_rows(name), plait.Engine(vision_model(name))
    batch = processor_output(name, rows)
    tokens, cut = {key: batch[key] for key in ("input_ids", "attention_mask")}, batch["input_ids"].clone()
    cut[2, (cut[2] == IMAGE).nonzero()[:]] = 5
    for wrong, message in [
        (batch | {"input_ids": cut}, "images don't fit its rows' image tokens"),
        (batch | {"input_ids": batch["input_ids"].clamp(max=9)}, "no image token"),
        (tokens | {"image_inputs": [None] * len(rows)}, "Row 0 of the batch has image tokens but no image"),
        (tokens | {"image_inputs": [rows[0].images]}, "an entry for each of its 7 rows"),
        (batch | {"pixel_values_videos": batch["pixel_values"]}, "doesn't train on video"),
        (batch | {"position_ids": 2 * torch.arange(cut.shape[1])}, "numbers an image's tokens itself"),
    ]:
        with pytest.raises(Refusal, match=message):
            engine.evaluate(wrong)


def test_an_engine_without_a_tower_says_why_it_takes_no_images():
    batch = processor_output("llava", draw_rows("llava"))
    with pytest.raises(Refusal, match="built with images=False"):
        plait.Engine(vision_model("llava"), images=False).evaluate(batch)
    with pytest.raises(Refusal, match="has no vision tower"):
        plait.Engine(tiny("llama"), images=True)


def test_a_2d_layout_refuses_images_and_still_trains_on_text():
    layout, model = Layout(tensor=4, tensor_mode="2d"), vision_model("llava")
    with_images, text = draw_rows("llava"), draw_rows("llava", ([], []))

    def run():
        with pytest.raises(Refusal, match=r"Set layout\.tensor_mode=1d"):
            plait.Engine(model, layout=layout, images=True)
        engine = plait.Engine(model, layout=layout, precision="fp64")
        with pytest.raises(Refusal, match=r"Set layout\.tensor_mode=1d"):
            engine.evaluate(processor_output("llava", with_images))
        return engine.evaluate(processor_output("llava", text)).loss

    assert on_ranks(4, run) == pytest.approx(stock_loss(model, "llava", text).item(), rel=1e-10)


def test_a_picture_of_one_token_may_be_alone_in_its_micro_batch():
    """Stock Mistral 3 fails on it alone, so the reference has a second picture after it, which it can't see."""
    model, (lone, other) = vision_model("mistral3"), draw_rows("mistral3", ([(1, 1)], [(1, 1)]))
    images = {key: torch.cat([own, other.images[key]]) for key, own in lone.images.items()}
    with force_fp64(model.dtype):
        logits = model(**stock_inputs("mistral3", Row(torch.cat([lone.ids, other.ids]), images))).logits[0]
    expected = torch.nn.functional.cross_entropy(logits[: len(lone.ids) - 1], lone.ids[1:], ignore_index=IMAGE)
    loss = plait.Engine(model, precision="fp64").evaluate(processor_output("mistral3", [lone])).loss
    assert loss == pytest.approx(expected.item(), rel=1e-10)


def test_rows_never_get_the_first_rows_features_where_the_forward_copies_its_pixels(monkeypatch):
    """A cast to the embeddings' dtype may be a copy in the run, though it is none in the probe."""
    model = vision_model("llava")
    engine = plait.Engine(model, precision="fp64")
    forward = type(model.model).forward

    def copying(self, *args, pixel_values, **kwargs):
        return forward(self, *args, pixel_values=pixel_values.clone(), **kwargs)

    monkeypatch.setattr(type(model.model), "forward", copying)
    monkeypatch.setattr(engine._model.root.image_encoder, "_tokens_per_call", 0)
    with pytest.raises(Refusal, match="changes `pixel_values`"):
        engine.evaluate(processor_output("llava", draw_rows("llava", ([(2, 2)], [(2, 2)]))))
