"""Generation gives each prompt the tokens of stock `generate` on it alone, on every layout."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, MaxLengthCriteria

import plait
from examples.fused_tensor_parallel import edit as fused_plan
from plait import Layout
from plait.cpu import gloo
from plait.distributed.sync import all_gather_call
from plait.engine.generation import generator
from tests.support.adapters import make_peft_model
from tests.support.batches import ragged, rows_of
from tests.support.generation import (
    BATCHED_PROCESSORS,
    BEAMS,
    EOS_TOKENS,
    GREEDY,
    new_tokens,
    prompts,
    reference_tokens,
)
from tests.support.marks import sweep_except
from tests.support.models import FAMILIES, tiny
from tests.support.parity import adamw, assert_bit_equal, logged_warnings, on_ranks

FP64 = {"precision": "fp64", "device": "cpu"}
LAYOUTS = {
    "zero": [Layout(data=2, zero=zero) for zero in range(4)],
    "tensor": [Layout(tensor=4), Layout(data=2, tensor=2, zero=3, sequence_parallel=True)],
    "pipeline": [Layout(pipeline=2, pipeline_schedule=schedule) for schedule in ("interleaved", "zero-bubble")],
    "2d": [Layout(tensor=4, tensor_mode="2d")],
    "2.5d": [Layout(tensor=8, tensor_mode="2.5d", tensor_depth=2)],
    "3d": [Layout(tensor=8, tensor_mode="3d")],
    "all": [Layout(data=2, tensor=2, pipeline=2, zero=3, recompute=1)],
}


@pytest.fixture(scope="module")
def gpt2_engine():
    """Tests may share it, since only sampling without a seed depends on an engine's earlier calls."""
    return plait.Engine(tiny(), device="cpu")


@pytest.fixture(scope="module")
def llama():
    """A model, and an engine whose KV cache takes the prompts only in several batches."""
    model = tiny("llama", torch.float64)
    return model, plait.Engine(model, layout=Layout(micro_batch_tokens=12), **FP64)


def assert_like_transformers(model, layouts, reference=None, batch=None, slow=None, **options):
    batch = batch or prompts()

    def generate(layout):
        engine = plait.Engine(model, layout=layout, **FP64, **options)
        with logged_warnings() as warnings:
            return [new_tokens(engine, batch, **search) for search in (GREEDY, BEAMS)], warnings

    expected = [reference_tokens(reference or model, batch, **search) for search in (GREEDY, BEAMS)]
    for tokens, warnings in on_ranks(layouts[0].ranks, lambda: [*map(generate, layouts)]):
        assert tokens == expected
        assert [slow in warning for warning in warnings] == [True] if slow else warnings == []


@pytest.mark.parametrize("layout", sweep_except([Layout(), Layout(pipeline=3), Layout(tensor=2)], Layout()), ids=str)
@pytest.mark.parametrize("family", sweep_except(FAMILIES, "gpt2", "gpt_neo", "llama", "gemma2", "mixtral"))
def test_families(family, layout):
    assert_like_transformers(tiny(family, torch.float64), [layout])


@pytest.mark.parametrize("family", sweep_except(["gpt2", "gemma2"], "gemma2"))
@pytest.mark.parametrize("axis", sweep_except(LAYOUTS, "zero", "all"))
def test_axes(axis, family):
    assert_like_transformers(tiny(family, torch.float64), LAYOUTS[axis])


@pytest.mark.sweep
def test_adapters_in_fused_layers(tmp_path):
    model = tiny("gpt_neo", torch.float64)
    reference = make_peft_model(copy.deepcopy(model), tmp_path)
    assert_like_transformers(model, [Layout(tensor=2)], reference, lora={"adapter": tmp_path}, plan=fused_plan)


def test_rows_that_grow_past_a_rotary_threshold():
    rope = {"rope_type": "longrope", "short_factor": [1.0, 1.5], "long_factor": [3.0, 9.0], "factor": 8.0}
    model = tiny("phi3", torch.float64, rope_parameters=rope, original_max_position_embeddings=8)
    engine, search = plait.Engine(model, **FP64), {"max_new_tokens": 6, "min_new_tokens": 6}
    assert new_tokens(engine, prompts(), **search) == reference_tokens(model, prompts(), use_cache=False, **search)


def test_a_replacement_that_cant_use_a_cache_generates_without_one():
    class Mixing(nn.Module):
        def __init__(self, mlp):
            super().__init__()
            self.mlp = mlp

        def forward(self, states):
            return self.mlp(states) + states.cumsum(1)

    model, reference = (tiny("llama", torch.float64) for _ in range(2))
    reference.model.layers[0].mlp, reference.generation_config.use_cache = Mixing(reference.model.layers[0].mlp), False
    assert_like_transformers(
        model, [Layout()], reference, slow="No cache", plan=lambda plan: plan["*.0.mlp"].replace(Mixing)
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_length": 15, "min_length": 13, "forced_eos_token_id": 2},
        {"max_new_tokens": 12, "min_new_tokens": 4, "no_repeat_ngram_size": 2, "bad_words_ids": [[7], [8, 9]]},
        {"max_new_tokens": 8, "exponential_decay_length_penalty": (2, 1.5), "encoder_repetition_penalty": 2.0},
        *(
            {"max_new_tokens": 12, "num_beams": beams, "length_penalty": penalty, "early_stopping": early}
            | {"num_return_sequences": beams}
            for beams, penalty, early in [(10, 1.0, False), (2, 2.0, "never"), (4, 0.0, True), (3, -1.0, False)]
        ),
        {"max_new_tokens": 6, "num_beams": 2, "no_repeat_ngram_size": 1, "min_new_tokens": 3, "eos_token_id": 5},
        {"max_new_tokens": 5, "logits_processor": [lambda ids, scores: scores.roll(ids.shape[1], 1)]},
        {"max_new_tokens": 6, "stopping_criteria": [lambda ids, scores: ids.sum(1) % 4 == 0]},
        BATCHED_PROCESSORS | {"max_new_tokens": 5},
        BATCHED_PROCESSORS | {"max_length": 13, "num_beams": 2},
    ],
    ids=lambda options: " ".join(options),
)
def test_options_never_see_padding(options, llama):
    (model, engine), options = llama, {"eos_token_id": EOS_TOKENS} | options
    expected = reference_tokens(model, prompts(), **options)
    for left in (True, False):
        assert new_tokens(engine, prompts(left=left), **options) == expected


def test_padding_is_no_token_to_penalise_and_no_part_of_a_phrase():
    model, batch = tiny("llama", torch.float64), prompts((9, 1, 2))
    engine, lone = plait.Engine(model, **FP64), int(batch["input_ids"][1, -1])
    for options in (
        {"sequence_bias": [[[lone, 8], 50.0], [[lone, lone, 9], 90.0]]},
        {"sequence_bias": [[[lone], 50.0]], "no_repeat_ngram_size": 2},
        {"repetition_penalty": 100.0, "logits_processor": [lambda ids, scores: scores + (torch.arange(97) == 0) * 3]},
        {"repetition_penalty": 0.01},
    ):
        options["max_new_tokens"] = 3
        assert new_tokens(engine, batch, **options) == reference_tokens(model, batch, **options)


def test_a_criterion_of_length_counts_no_padding(gpt2_engine):
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "stopping_criteria": [MaxLengthCriteria(9)]}
    tokens = new_tokens(gpt2_engine, prompts(), **options)
    assert [len(row) for row in tokens] == [1, 6, 1, 4, 6]


@pytest.mark.parametrize(
    ("value", "options"), [(torch.nan, {}), (torch.nan, {"num_beams": 2}), (-torch.inf, {"do_sample": True})]
)
def test_scores_without_a_choice_are_an_error(value, options, gpt2_engine):
    def spoil(ids, scores):
        return torch.full_like(scores, value) if ids.shape[1] == 3 else scores

    with pytest.raises(plait.PlaitError, match="hold NaN, or leave no token to draw"):
        gpt2_engine.generate(**prompts(), logits_processor=[spoil], **options)


def test_the_result_is_laid_out_as_the_stock_one(gpt2_engine):
    model, options = tiny(), {"generation_config": GenerationConfig(max_new_tokens=9, eos_token_id=EOS_TOKENS)}
    assert torch.equal(gpt2_engine.generate(**prompts(), **options), model.eval().generate(**prompts(), **options))
    assert gpt2_engine.generate(torch.zeros((0, 4), dtype=torch.long)).shape == (0, 4)


def test_stop_strings_and_allowed_tokens(gpt2_folder):
    engine, tokenizer = plait.Engine(gpt2_folder, device="cpu"), AutoTokenizer.from_pretrained(gpt2_folder)
    model, batch = AutoModelForCausalLM.from_pretrained(gpt2_folder), prompts((4, 4))
    spelled = [tokenizer.encode(text) for text in ("a b. c d", "x. y z w")]
    options = {"max_new_tokens": 5, "stop_strings": ["."], "tokenizer": tokenizer}
    tokens = new_tokens(
        engine, batch, prefix_allowed_tokens_fn=lambda row, ids: [spelled[row][len(ids) - 4]], **options
    )
    assert tokenizer.batch_decode(tokens) == ["a b.", "x."]
    assert new_tokens(engine, batch, **options) == reference_tokens(model, batch, **options)

    # A string may begin in the prompt, but never in its padding.
    (a,), (dot,) = tokenizer.encode("a"), tokenizer.encode(".")
    batch = {"input_ids": torch.tensor([[a, a, a], [a, a, a]]), "attention_mask": torch.tensor([[1, 1, 1], [0, 0, 1]])}
    options |= {"stop_strings": ["aa."], "sequence_bias": [[[dot], 100.0]]}
    assert new_tokens(engine, batch, **options) == [[dot], [dot] * 5]


def test_rows_end_at_the_table_of_positions():
    engine = plait.Engine(tiny("gpt_neo"), device="cpu")
    tokens = new_tokens(engine, prompts((60, 3)), max_new_tokens=30, min_new_tokens=30)
    assert [len(row) for row in tokens] == [4, 30]


def test_samples_follow_the_models_distribution():
    model, prompt = tiny(), torch.tensor([[5, 6, 7]])
    options = {"do_sample": True, "temperature": 0.6, "top_k": 5, "max_new_tokens": 1, "num_return_sequences": 4000}
    drawn = plait.Engine(model, device="cpu").generate(prompt, **options)[:, -1].bincount(minlength=97) / 4000
    best = (model(prompt).logits[0, -1] / 0.6).topk(5)
    assert drawn[best.indices].sum() == pytest.approx(1)
    torch.testing.assert_close(drawn[best.indices], best.values.softmax(0), rtol=0, atol=0.03)


def test_samples_dont_depend_on_their_neighbours_or_their_batch():
    model, batch = tiny("llama", torch.float64), prompts()
    whole, narrow = (plait.Engine(model, layout=Layout(micro_batch_tokens=tokens), **FP64) for tokens in (512, 8))
    others = {key: torch.cat([value[:2], prompts((12, 1, 3), seed=1)[key]]) for key, value in batch.items()}
    options = {"do_sample": True, "max_new_tokens": 7, "eos_token_id": EOS_TOKENS, "num_return_sequences": 2, "seed": 5}
    for beams in (1, 2):
        tokens = new_tokens(whole, batch, num_beams=beams, **options)
        assert new_tokens(narrow, batch, num_beams=beams, **options) == tokens
        assert new_tokens(whole, others, num_beams=beams, **options)[:4] == tokens[:4]
        assert len({len(row) for row in tokens}) > 1


@pytest.mark.slow
def test_samples_dont_depend_on_the_layout():
    model, batch = tiny(), rows_of(prompts(), [2] * 8)
    options = {"do_sample": True, "top_k": 0, "max_new_tokens": 9, "eos_token_id": EOS_TOKENS}

    def sample(layout):
        engine = plait.Engine(model, layout=layout, device="cpu")
        own = rows_of(batch, [slice(8), slice(3), slice(3, 8)][engine.data_rank + layout.data_ranks - 1])
        parts = new_tokens(engine, own, seed=3, local=True, **options)
        seeded = [row for rows in all_gather_call("test", lambda: parts)[:: layout.tensor] for row in rows]
        calls = [new_tokens(engine, batch, **options, **more) for more in ({}, {"seed": 3}, {}, {"num_beams": 2})]
        return [*calls, seeded]

    first, seeded, second, _, local = alone = sample(Layout())
    assert on_ranks(4, sample, Layout(data=2, tensor=2, zero=3)) == alone
    assert len(set(map(tuple, first))) == 8
    assert first != second != seeded == local


@pytest.mark.slow
@pytest.mark.parametrize("fits", [True, False])
def test_under_zero3_ranks_end_at_different_times_and_training_goes_on(fits):
    model, batch = tiny(resid_pdrop=0.3), prompts((4, 4))

    def end_at(ids, scores):
        is_end = ids.shape[1] - 3 == (2 if ids[0, 0] == batch["input_ids"][0, 0] else 9)
        return scores.index_fill(1, torch.tensor([2]), 1e9 if is_end else -1e9)

    def run(generates, gathers):
        engine = plait.Engine(model, layout=Layout(data=2, zero=3, recompute=1), optimizer=adamw, device="cpu")
        lengths, counts = [], []
        for rows in ([0, 1], [1]):
            gathers.reset_mock()
            if generates:
                lengths += map(len, new_tokens(engine, rows_of(batch, rows), logits_processor=[end_at]))
                counts.append(gathers.call_count)
                own = rows_of(batch, [0] * engine.rank)
                lengths += map(len, new_tokens(engine, own, logits_processor=[end_at], local=True))
            engine.step(ragged())
        return lengths, counts, engine.full_state_dict()

    def with_and_without_generation():
        with (
            mock.patch.object(generator, "free_memory", lambda device: 2**40 if fits else 0),
            mock.patch.object(
                gloo.AllGather, "__call__", autospec=True, side_effect=gloo.AllGather.__call__
            ) as gathers,
        ):
            return run(True, gathers), run(False, gathers)

    (lengths, counts, weights), (_, _, undisturbed) = on_ranks(2, with_and_without_generation)
    assert lengths == [2, 9, 9]
    assert counts == [1 + 3 * (1 if fits else 9)] * 2
    assert_bit_equal(weights, undisturbed)


@pytest.mark.slow
def test_an_error_in_a_processor_reaches_all_ranks_and_the_engine_goes_on():
    model = tiny()

    def fail_on_long_rows(ids, scores):
        return scores if ids.shape[1] < 14 else 1 / 0

    def run():
        engine = plait.Engine(model, layout=Layout(data=2, pipeline=2, zero=3), optimizer=adamw, device="cpu")
        with pytest.raises(ZeroDivisionError):
            engine.generate(**prompts(), max_new_tokens=4, min_new_tokens=4, logits_processor=[fail_on_long_rows])
        with pytest.raises(plait.Refusal, match="different batches to `generate`"):
            engine.generate(**prompts(), max_new_tokens=1 + engine.rank)
        return engine.step(ragged()).loss

    assert on_ranks(4, run) == pytest.approx(plait.Engine(model, device="cpu").evaluate(ragged()).loss)


@pytest.mark.parametrize(
    ("lengths", "options", "message"),
    [
        ((3, 64), {}, r"Prompt 1 has 64 tokens, which leaves no room.*64 positions\. Shorten it"),
        ((3, 9), {"max_length": 9}, r"Prompt 1 has 9 tokens.*max_length=9\. Set max_new_tokens"),
        ((3, 0), {}, r"Prompt 1 has no tokens"),
        ((3,), {"max_tokens": 9}, r"Did you mean max_new_tokens"),
        ((3,), {"max_new_tokens": 0}, r"a whole number from 1"),
        ((3,), {"output_scores": True}, r"has no output_scores"),
        ((3,), {"do_sample": True, "temperature": 0.0}, r"temperature"),
        ((3,), {"num_return_sequences": 2}, r"num_return_sequences"),
        ((3,), {"stop_strings": "."}, r"tokenizer="),
    ],
)
def test_refusals(lengths, options, message, gpt2_engine):
    with pytest.raises(plait.Refusal, match=message):
        gpt2_engine.generate(**prompts(lengths), **options)
