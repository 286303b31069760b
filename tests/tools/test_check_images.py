"""`plait check` with pictures: when it takes them, no false alarm, and planted faults."""

import json
import re
from dataclasses import replace

import pytest
import torch

import plait
from plait import Layout
from plait.data.images.rows import LoadedImages
from plait.distributed.comm import with_adjoint
from plait.kernels import attention
from plait.parallel import images, prompt_images
from plait.tools.check.run import Check
from plait.tools.check.verdict import as_json_line
from tests.support.marks import sweep_except
from tests.support.models import tiny
from tests.support.pictures import data_uri, draw_picture, encode
from tests.support.processors import save_toy
from tests.support.vision import VISION, saved_config

pytestmark = pytest.mark.usefixtures("pooled_ranks", "logging_as_it_was")

ALONE, TENSOR, CONTEXT = Layout(data=1), Layout(data=1, tensor=2), Layout(data=1, context=2)
PIPELINE = Layout(data=1, pipeline=2)
ON_TEXT_TOO = "repeated on text"


def test_without_data_both_pictures_and_text_are_checked(tmp_path):
    report = json.loads(as_json_line(plait.check(saved_config("llava", tmp_path), layout=Layout(data=2, zero=3))))
    assert (report["ok"], report["images"]) == (True, True), report
    assert report["errors"].keys() >= {"gradients", "resume", "export", "generation"}
    remarks = " ".join(report["remarks"])
    assert "the tower is frozen and the projector trains" in remarks
    assert ON_TEXT_TOO in remarks


@pytest.mark.sweep
@pytest.mark.parametrize("has_images", [True, False])
def test_the_recipes_rows_decide(has_images, tmp_path):
    image = [{"type": "image", "image": data_uri(encode(draw_picture()))}] * has_images
    turns = {"user": [*image, {"type": "text", "text": "the cat"}], "assistant": [{"type": "text", "text": "sat"}]}
    messages = [{"role": role, "content": content} for role, content in turns.items()]
    (rows := tmp_path / "rows.jsonl").write_text(json.dumps({"messages": messages}) + "\n")
    verdict = plait.check({"model.name": save_toy("qwen2_5_vl", tmp_path / "model"), "data.train": rows}, layout=ALONE)
    assert verdict, verdict
    assert verdict.images == has_images
    assert ON_TEXT_TOO not in str(verdict)


@pytest.mark.sweep
@pytest.mark.parametrize("lora", [None, {"rank": 2}], ids=["all weights", "qlora"])
@pytest.mark.parametrize("name", VISION)
def test_no_false_alarm(name, lora, tmp_path):
    layout = Layout(data=2, zero=3, recompute=1, **{"tensor" if lora else "pipeline": 2})
    verdict = plait.check(
        saved_config(name, tmp_path), layout=layout, lora=lora, quantize=lora and "nf4", train_vision=True
    )
    assert verdict, verdict
    assert verdict.images
    assert "export" in verdict.errors
    assert "the tower trains" in str(verdict)
    assert ON_TEXT_TOO not in str(verdict)


@pytest.mark.sweep
def test_a_layout_that_takes_no_images_is_checked_on_text_unless_they_are_asked_for(tmp_path):
    model, layout = saved_config("llava", tmp_path), Layout(data=1, tensor=4, tensor_mode="2d")
    verdict = plait.check(model, layout=layout)
    assert verdict, verdict
    assert not verdict.images
    assert "Only text is checked. layout.tensor_mode=2d" in str(verdict)
    with pytest.raises(plait.Refusal, match=r"Set layout\.tensor_mode=1d"):
        plait.check(model, layout=layout, images=True)


def test_images_are_refused_for_a_model_without_a_tower():
    with pytest.raises(plait.Refusal, match="has no vision tower"):
        plait.check(tiny(), layout=ALONE, images=True)


def after_the_probe(owner, name, make_faulty):
    """A plan's function runs on every rank, so it can break plait there. The pool undoes that after the check.

    The probe would refuse most of these faults, so they come only with the first step.
    """

    def edit(plan):
        stock = Check.run

        def run(check):
            setattr(owner, name, make_faulty(getattr(owner, name)))
            return stock(check)

        Check.run = run

    return edit


def height_and_width_swapped(stock):
    return lambda *given: stock(*given)[[0, 2, 1]]


def causal_in_full_layers(stock):
    return lambda *given: found if (found := stock(*given)).window else found._replace(blocks=[])


def in_reverse(stock):
    return lambda self, rows, loaded, device: stock(self, rows[::-1], loaded[::-1], device)


def with_gradient_times(factor):
    def scaled(chunk):
        return with_adjoint(chunk, lambda values: values, lambda grad: factor() * grad)

    return images, "_concatenate", lambda stock: lambda *given: [*map(scaled, stock(*given))]


def without_deepstack(stock):
    def zeros(of_one):
        return 0 * of_one[0] if torch.is_tensor(of_one[0]) else [0 * chunk for chunk in of_one[0]]

    def on_later_stage(self, sent):
        for key in [key for key in sent.features or () if "deepstack" in key]:
            sent.features[key] = [images.map_features(zeros, [level]) for level in sent.features[key]]
        return stock(self, sent)

    return on_later_stage


def darkened(stock):
    def loaded(self):
        inputs = self.images.load()
        return replace(self, images=LoadedImages(inputs | {"pixel_values": 0.999 * inputs["pixel_values"]}))

    return loaded


TWICE, UNSUMMED = with_gradient_times(lambda: 2), with_gradient_times(lambda: torch.distributed.get_rank() == 0)
AT_THE_PROJECTOR = "model.visual, in backward: the gradient that reaches model.visual.merger differs"

# Each has its family and layout, and what the verdict must say.
FAULTS = {
    "positions": (
        (images, "mrope_positions", height_and_width_swapped),
        *("qwen2_5_vl", ALONE, "rotary_emb, in forward: its output differs"),
    ),
    "causal": (
        (attention, "read_two_way_mask", causal_in_full_layers),
        *("gemma3", ALONE, "layers.1.self_attn, in forward: what it gives .*o_proj differs.$"),
    ),
    "other rows": (
        (images.ImageEncoder, "_group", in_reverse),
        *("llava", ALONE, "layers.0.self_attn, in forward.*if no two rows share a micro-batch"),
    ),
    "deepstack": (
        (images.ImageEncoder, "on_later_stage", without_deepstack),
        *("qwen3_vl", PIPELINE, "language_model, in forward: what it gives .*layers.2 differs.$"),
    ),
    "generation": (
        (prompt_images.PromptImages, "loaded", darkened),
        *("qwen2_5_vl", ALONE, "in generation the logits of new token 1 .* after a prompt with pictures"),
    ),
    "twice, tensor": (TWICE, "qwen2_5_vl", TENSOR, AT_THE_PROJECTOR),
    "twice, context": (TWICE, "qwen2_5_vl", CONTEXT, AT_THE_PROJECTOR),
    "unsummed, tensor": (UNSUMMED, "qwen2_5_vl", TENSOR, "merger.mlp.2, in backward: .* is 0 times"),
    "unsummed, context": (UNSUMMED, "qwen2_5_vl", CONTEXT, AT_THE_PROJECTOR),
}


@pytest.mark.parametrize("fault", sweep_except(FAULTS, "positions", "other rows"))
def test_a_planted_fault_is_found_and_located(fault, tmp_path):
    planted, name, layout, words = FAULTS[fault]
    verdict = plait.check(
        saved_config(name, tmp_path), layout=layout, plan=after_the_probe(*planted), train_vision=True
    )
    assert re.search(words, verdict.first_difference or ""), str(verdict)
