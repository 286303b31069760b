"""Prompts with images get the logits and the tokens of stock `generate` on each alone, on every layout."""

import inspect
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from unittest import mock

import pytest
import torch
from transformers import LogitsProcessor

import plait
from plait import Layout
from plait.data.images.rows import RowImages
from plait.distributed.sync import all_gather_call
from plait.engine import engine as engine_module
from plait.engine.generation import generator
from plait.errors import Refusal
from plait.kernels.fp64 import force_fp64
from plait.parallel.decoder import DecodeConfig
from tests.support.generation import new_tokens
from tests.support.marks import layout_id, sweep_except, sweep_only
from tests.support.parity import logged_warnings, on_ranks, sgd
from tests.support.published import VOCABULARY
from tests.support.vision import IMAGE, VISION, draw_rows, processor_output, stock_inputs, stock_loss, vision_model

SIZES = ([(2, 3), (1, 2)], [], [(3, 2)], [(2, 1)])
GREEDY = {"max_new_tokens": 4, "eos_token_id": list(range(2, 300, 7))}
BEAMS = GREEDY | {"max_new_tokens": 3, "num_beams": 2, "num_return_sequences": 2}
SAMPLED = GREEDY | {"do_sample": True, "num_return_sequences": 2, "seed": 1, "suppress_tokens": [IMAGE]}


class Recorder(LogitsProcessor):
    """Keeps the scores that follow each sequence, which are fp64 under `force_fp64`."""

    def __init__(self):
        self.scores = {}

    def __call__(self, ids, scores):
        for row, own in zip(ids.tolist(), scores, strict=True):
            self.scores.setdefault(tuple(row), own.clone())
        return scores


def prompts_of(name, rows, padding_side="left"):
    return {key: own for key, own in processor_output(name, rows, padding_side).items() if key != "labels"}


def stock_tokens(model, name, rows, **options):
    found, ends = [], options.get("eos_token_id") or []
    for row in rows:
        with force_fp64(torch.float64):
            sequences = model.eval().generate(**stock_inputs(name, row), **options)
        for new in sequences[:, len(row.ids) :].tolist():
            found.append(new[: next((place + 1 for place, token in enumerate(new) if token in ends), None)])
    return found


def assert_like_transformers(name, layout, config=None, searches=(GREEDY, BEAMS)):
    model, rows = vision_model(name), draw_rows(name, SIZES)
    searches = [search | {"suppress_tokens": [IMAGE]} for search in searches] if config else searches

    def generate():
        recorder, batch = Recorder(), prompts_of(name, rows, "left" if layout.ranks > 1 else "right")
        with mock.patch.object(engine_module, "probe_decoding", return_value=config) if config else nullcontext():
            engine = plait.Engine(model, layout=layout, precision="fp64", images=True)
        with logged_warnings() as warnings:
            tokens = [new_tokens(engine, batch, **search) for search in searches]
        with force_fp64(torch.float64):
            engine.generate(**batch, **searches[0], logits_processor=[recorder])
        by_rank = all_gather_call("test", lambda: recorder.scores)
        return tokens, {ids: own for scores in by_rank for ids, own in scores.items()}, warnings

    tokens, scores, warnings = on_ranks(layout.ranks, generate)
    expected = [stock_tokens(model, name, rows, **searches[0], logits_processor=[recorder := Recorder()])]
    assert tokens == expected + [stock_tokens(model, name, rows, **search) for search in searches[1:]]
    assert next(iter(scores.values())).dtype == torch.float64
    torch.testing.assert_close(scores, recorder.scores, rtol=0, atol=1e-10)
    assert warnings == []


@pytest.mark.parametrize("name", sweep_except(VISION, "gemma4_moe"))
def test_each_prompt_gets_the_stock_logits_and_tokens(name):
    assert_like_transformers(name, Layout())


@pytest.mark.parametrize("name", sweep_only(VISION))
def test_a_generated_image_token_is_read_as_transformers_reads_it(name):
    others = [token for token in range(VOCABULARY) if token != IMAGE]
    assert_like_transformers(name, Layout(), searches=[{"max_new_tokens": 3, "begin_suppress_tokens": others}])


@pytest.mark.parametrize("name", sweep_only(VISION))
def test_data_ranks_and_stages_give_the_stock_logits_and_tokens(name):
    assert_like_transformers(name, Layout(data=2, pipeline=2, zero=3, micro_batch_tokens=32))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        *((name, Layout(tensor=2, context=2)) for name in VISION),
        ("qwen3_5", Layout(tensor=2, sequence_parallel=True)),
        ("gemma3", Layout(tensor=2, sequence_parallel=True)),
        ("qwen3_vl", Layout(tensor=2, pipeline=2, sequence_parallel=True)),
        ("qwen3_vl", Layout(pipeline=3)),
        ("gemma4_moe", Layout(data=2, expert=2)),
        ("idefics3", Layout(data=2, zero=3, offload="parameters")),
    ],
    ids=lambda each: each if isinstance(each, str) else layout_id(each),
)
def test_the_other_axes_give_the_stock_logits_and_tokens(name, layout):
    assert_like_transformers(name, layout)


@pytest.mark.parametrize("name", sweep_except(VISION, "qwen3_vl"))
@pytest.mark.parametrize("layout", [Layout(), *sweep_only([Layout(pipeline=2)])], ids=layout_id)
def test_whole_rows_without_a_cache_give_the_stock_logits_and_tokens(name, layout):
    assert_like_transformers(name, layout, DecodeConfig())


@pytest.mark.parametrize("name", sweep_only(["qwen2_5_vl", "gemma3", "gemma4_moe", "idefics3"]))
@pytest.mark.parametrize("pads", [True, False])
def test_sdpa_keeps_the_masks_of_images_and_of_the_tower(name, pads):
    arguments = inspect.signature(vision_model(name).forward).parameters
    cache = "cache" if "cache" in arguments else "past_key_values"
    assert_like_transformers(name, Layout(), DecodeConfig("sdpa", cache, pads))


@dataclass(eq=False)
class CountedImages(RowImages):
    inputs: dict | None
    loads: list = field(default_factory=list)

    def load(self):
        self.loads.append(None)
        if self.inputs is None:
            raise Refusal("This picture is damaged.")
        return self.inputs

    def identity(self):
        return None


def lazy_prompts(name, rows):
    tokens = {key: prompts_of(name, rows)[key] for key in ("input_ids", "attention_mask")}
    return tokens | {"image_inputs": [CountedImages(row.images) if row.images else None for row in rows]}


def test_local_samples_are_those_of_one_process_and_only_a_first_stage_loads_its_own_pictures():
    name, layout = "qwen3_vl", Layout(data=2, pipeline=2, zero=3, micro_batch_tokens=32)
    model, rows = vision_model(name), draw_rows(name, ([(2, 3), (1, 2)], [(2, 2)], [], []))

    def generate():
        engine = plait.Engine(model, layout=layout, precision="fp64", images=True)
        batch = lazy_prompts(name, rows[2 * engine.data_rank :][:2])
        damaged = batch | {"image_inputs": [own and CountedImages(None) for own in batch["image_inputs"]]}
        with pytest.raises(Refusal, match="is damaged"):
            engine.generate(**damaged, local=True)
        with mock.patch.object(generator, "free_memory", return_value=0):  # so every pass has ZeRO's all-gathers
            tokens = new_tokens(engine, batch, local=True, **SAMPLED)
        loads = [len(own.loads) for own in batch["image_inputs"] if own]
        return all_gather_call("test", lambda: (engine.data_rank, tokens, loads))

    found = on_ranks(4, generate)
    expected = new_tokens(plait.Engine(model, precision="fp64"), prompts_of(name, rows), **SAMPLED)
    assert [tokens for _, tokens, _ in found] == [expected[4 * rank :][:4] for rank, _, _ in found]
    assert sorted(loads for _, _, loads in found) == [[], [], [0, 0], [1, 1]]


@pytest.fixture(scope="module")
def qwen():
    model = vision_model("qwen3_vl")
    model.model.rope_deltas = torch.tensor([[-7]])  # as a call of its own has left it
    return model, plait.Engine(model, optimizer=sgd, precision="fp64")


def with_config(engine, config):
    own = replace(engine._generator, get_config=lambda has_images: config) if config else engine._generator
    return mock.patch.object(engine, "_generator", own)


@pytest.mark.parametrize("config", [None, DecodeConfig()], ids=["cached", "whole rows"])
def test_the_tower_sees_each_image_once_and_an_image_token_may_be_generated(qwen, config):
    engine, rows, patches = qwen[1], draw_rows("qwen3_vl", SIZES), []
    batch, forced = prompts_of("qwen3_vl", rows), {"max_new_tokens": 3, "sequence_bias": [[[IMAGE], 50.0]]}
    tower = engine._model.root.model.model.visual
    with with_config(engine, config), tower.register_forward_pre_hook(lambda _, args: patches.append(len(args[0]))):
        tokens = new_tokens(engine, batch, **forced, do_sample=True, num_return_sequences=3)
    assert tokens == [[IMAGE] * 3] * 3 * len(rows)
    assert sum(patches) == len(batch["pixel_values"])


def test_no_offset_of_positions_outlasts_its_call(qwen):
    (model, engine), name = qwen, "qwen3_vl"
    rows, text = draw_rows(name, SIZES), draw_rows(name, ([], []), seed=1)
    assert new_tokens(engine, prompts_of(name, rows), **GREEDY) == stock_tokens(model, name, rows, **GREEDY)
    with with_config(engine, replace(engine._generator.get_config(True), pads=False)):
        assert new_tokens(engine, prompts_of(name, text), **GREEDY) == stock_tokens(model, name, text, **GREEDY)
    assert engine.evaluate(processor_output(name, rows)).loss == pytest.approx(
        stock_loss(model, name, rows).item(), rel=1e-10
    )


def test_inputs_that_would_be_ignored_are_refused(qwen):
    batch = prompts_of("qwen3_vl", draw_rows("qwen3_vl", SIZES))
    for wrong, message in [
        (batch | {"pixel_values_videos": batch["pixel_values"]}, "video"),
        (batch | {"mm_token_type_ids": batch["attention_mask"]}, "for a prompt without images"),
        (batch | {"input_ids": batch["input_ids"].clamp(max=9)}, "no image token"),
    ]:
        with pytest.raises(Refusal, match=message):
            qwen[1].generate(**wrong)
