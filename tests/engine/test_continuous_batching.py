"""Rows that begin and end at different times get the tokens that each would get alone."""

import re
from contextlib import contextmanager
from itertools import count
from unittest import mock

import numpy as np
import pytest
import torch

import plait
from plait import Layout, compat
from plait.config.layout import format_bytes
from plait.distributed import interrupts
from plait.distributed.sync import all_gather_call
from plait.engine.generation import passes, scheduler
from plait.kernels.kv_cache import KVCache
from plait.parallel import slot_decoder
from plait.parallel.decoder import Prefill
from tests.support.batches import ragged, rows_of
from tests.support.generation import BEAMS, EOS_TOKENS, GREEDY, new_tokens, prompts, reference_tokens
from tests.support.hybrids import hybrid
from tests.support.marks import layout_id, sweep_except
from tests.support.mixtures import tiny_mixture
from tests.support.models import tiny, tiny_config
from tests.support.objectives import run_of
from tests.support.parity import on_ranks, sgd
from tests.support.published import published_model
from tests.support.runs import command

FP64 = {"precision": "fp64", "device": "cpu"}
SAMPLING = {"do_sample": True, "top_k": 0, "eos_token_id": EOS_TOKENS}
GROUPS = SAMPLING | {"num_return_sequences": 3, "max_new_tokens": 12, "seed": 0}
LENGTHS = (9, 7, 12, 5, 8, 6, 10, 11)


@contextmanager
def few_slots(rows):
    """Prompts must wait for slots, and the slots must grow."""
    with mock.patch.object(scheduler, "MAX_ROWS", rows), mock.patch.object(slot_decoder, "_FIRST_LENGTH", 4):
        yield


@contextmanager
def spying(owner, name):
    with mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name)) as spy:
        yield spy.call_args_list


@pytest.fixture(scope="module")
def engine():
    return plait.Engine(tiny("llama", torch.float64), **FP64)


@pytest.mark.parametrize("beams", [1, 2])
def test_a_prompt_with_its_own_seed_and_limit_gets_the_samples_of_a_call_of_its_own(engine, beams):
    seeds, limits = [7, 7, 2**62, 0, 3], [3, 6, 1, 5, 2]
    options = SAMPLING | {"num_return_sequences": 2, "num_beams": beams, "forced_eos_token_id": 2}
    alone = [
        new_tokens(engine, rows_of(prompts(), [row]), seed=np.int64(seed), max_new_tokens=limit, **options)
        for row, (seed, limit) in enumerate(zip(seeds, limits, strict=True))
    ]
    together = new_tokens(engine, prompts(), seed=seeds, max_new_tokens=torch.tensor(limits), **options)
    assert together == [sample for samples in alone for sample in samples]
    assert engine.generate([], seed=[], max_new_tokens=[]).numel() == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seed": [1]}, "seed has 1 numbers for 2 prompts"),
        ({"seed": [1, None]}, "seed is None for prompt 1"),
        ({"max_new_tokens": [0, 4]}, "max_new_tokens is 0 for prompt 0; it takes a whole number from 1"),
    ],
)
def test_bad_numbers_for_each_prompt_are_refused(engine, options, message):
    with pytest.raises(plait.Refusal, match=message):
        engine.generate(**prompts((3, 2)), **options)


def test_a_finished_rows_slot_goes_to_the_next_prompt_at_once(engine):
    limits = [9, 2, 3, 2, 4]
    with few_slots(2), spying(passes.Passes, "_begin") as calls:
        tokens = new_tokens(engine, prompts([4] * 5), max_new_tokens=limits[::-1], eos_token_id=None)
    assert [len(row) for row in tokens] == limits[::-1]
    steps = [call.args[2] for call in calls]
    # D is a decode step of the long row and another, d one of the long row alone, and P a prefill.
    assert "".join("P" if isinstance(step, Prefill) else " dD"[len(step.tokens)] for step in steps) == "PDdPDDdPDdPDdd"


def test_a_group_computes_and_stores_its_prompt_once(engine):
    engine.generate(**prompts(), max_new_tokens=1)
    embedding, read = engine._model.root.model.get_input_embeddings(), []
    with (
        embedding.register_forward_pre_hook(lambda _, args: read.append(args[0].numel())),
        spying(KVCache, "store_prompts") as stores,
    ):
        tokens = new_tokens(engine, prompts((40, 40)), **SAMPLING, num_return_sequences=8, max_new_tokens=9)
    assert sum(read) == 2 * 40 + sum(len(row) - 1 for row in tokens)
    cache = stores[0].args[0]
    assert [(len(slots.states[0]), slots.length) for slots in (cache.prompts, cache.rows)] == [(2, 40), (16, 8)]


@pytest.mark.parametrize(
    "options",
    [
        GREEDY | {"min_new_tokens": 2, "exponential_decay_length_penalty": (2, 1.3), "no_repeat_ngram_size": 2},
        BEAMS | {"max_new_tokens": None, "max_length": 14, "length_penalty": 2.0, "encoder_repetition_penalty": 1.5},
    ],
    ids=["greedy", "beams"],
)
def test_prompts_that_join_get_the_stock_tokens(engine, options):
    with few_slots(3 * options.get("num_beams", 1)), spying(passes.Passes, "_begin") as calls:
        tokens = new_tokens(engine, prompts(LENGTHS), **options)
    assert tokens == reference_tokens(tiny("llama", torch.float64), prompts(LENGTHS), **options)
    assert any(isinstance(step := call.args[2], Prefill) and step.joins for call in calls)


@pytest.mark.parametrize("more", [{}, {"logits_processor": [lambda ids, scores: scores.roll(ids.shape[1], 1)]}])
def test_samples_are_those_of_static_batches_in_transformers_cache(engine, more):
    with few_slots(7):
        tokens = new_tokens(engine, prompts(LENGTHS), **GROUPS, **more)
    with mock.patch.object(scheduler.KVBudget, "takes_slots", return_value=False):
        assert new_tokens(engine, prompts(LENGTHS), **GROUPS, **more) == tokens


@pytest.mark.parametrize("is_static", [False, True], ids=["as on the CPU", "as on a GPU"])
def test_a_nan_in_a_slots_earlier_row_or_in_padding_reaches_no_other_row(is_static):
    model, batch = (
        tiny("mistral", torch.float64, num_hidden_layers=2, sliding_window=None),
        prompts((9, 9, 9, 8, 7, 6, 6, 5)),
    )
    model.model.embed_tokens.weight.data[[0, 1]] = torch.nan
    batch["input_ids"][[0, 2], 0] = 1
    engine, limits = plait.Engine(model, **FP64), [6, 8, 3, 4, 7, 2, 5, 4]
    options = {"remove_invalid_values": True, "eos_token_id": None, "suppress_tokens": [1]}
    alone = [
        reference_tokens(model, rows_of(batch, [row]), max_new_tokens=limit, **options | {"eos_token_id": [1]})[0]
        for row, limit in enumerate(limits)
    ]
    assert sum(0 not in row for row in alone) == 6
    with (
        few_slots(3),
        mock.patch.object(
            slot_decoder.SlotDecoder, "_is_static", property(lambda _: is_static, lambda *_: None), create=True
        ),
        mock.patch.object(torch.Tensor, "pin_memory", lambda self: self),
    ):
        assert new_tokens(engine, batch, max_new_tokens=limits, **options) == alone


def test_an_empty_list_of_eos_tokens_is_none(engine):
    for options in ({}, {"num_beams": 2, "min_new_tokens": 2}):
        none, empty = (
            new_tokens(engine, prompts((3, 1)), max_new_tokens=4, eos_token_id=ends, pad_token_id=None, **options)
            for ends in (None, [])
        )
        assert none == empty and len(none[0]) == 4


def llama4(**changes):
    sizes = {"head_dim": 4, "intermediate_size_mlp": 16, "moe_layers": [], "no_rope_layers": [1, 0, 1]}
    return tiny("llama4_text", torch.float64, attention_chunk_size=4, **sizes, **changes)


KINDS = {
    "windows and soft caps": (lambda: tiny("gemma2", torch.float64), True),
    "sinks": (lambda: tiny_mixture("gpt_oss"), True),
    "learned positions": (lambda: tiny("gpt2", torch.float64), True),
    "latent attention": (lambda: published_model("deepseek_v3", torch.float64), True),
    "shared keys": (lambda: published_model("gemma4_e2b", torch.float64), True),
    "chunks": (lambda: llama4(attn_temperature_tuning=False), True),
    "a scale by the cache's length": (llama4, False),
    "recurrent layers": (lambda: hybrid("qwen3_5_text"), False),
    "attention of its own": (lambda: tiny("gpt_neo", torch.float64), False),
}


@pytest.mark.parametrize("kind", sweep_except(KINDS, "windows and soft caps", "sinks"))
def test_the_probe_finds_which_models_run_in_slots(kind):
    make, has_slots = KINDS[kind]
    engine = plait.Engine(model := make(), **FP64)
    with few_slots(2):
        assert new_tokens(engine, prompts((9, 3, 6)), **GREEDY) == reference_tokens(model, prompts((9, 3, 6)), **GREEDY)
    assert engine._generator.get_config(False).has_slots == has_slots


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    sweep_except(
        [
            first := Layout(data=2, pipeline=2, zero=3),
            Layout(data=2, tensor=2, pipeline=2, sequence_parallel=True),
            Layout(data=2, pipeline=2, pipeline_schedule="interleaved"),
            Layout(pipeline=3),
            Layout(context=2, zero=3, offload="parameters"),
        ],
        first,
    ),
    ids=layout_id,
)
def test_stages_work_on_different_rows_at_once_and_samples_dont_depend_on_the_layout(layout):
    layers = layout.pipeline * (1 + (layout.pipeline_schedule == "interleaved"))
    model, batch = tiny("llama", torch.float64, num_hidden_layers=layers), prompts(LENGTHS + LENGTHS[:4])
    options = GROUPS | {"max_new_tokens": 7}

    def sample():
        engine, busy, run_stage = plait.Engine(model, layout=layout, **FP64), set(), passes.Passes._run_stage

        def noting_rounds(self, lane):
            busy.add(self._round)
            run_stage(self, lane)

        with few_slots(7), mock.patch.object(passes.Passes, "_run_stage", noting_rounds):
            tokens = new_tokens(engine, batch, **options)
        return tokens, all_gather_call("test", lambda: busy)

    tokens, busy = on_ranks(layout.ranks, sample)
    assert tokens == new_tokens(plait.Engine(model, **FP64), batch, **options)
    assert len(set.intersection(*busy)) > len(set.union(*busy)) / 2


@pytest.mark.slow
def test_data_ranks_dont_meet_at_each_token_and_yet_share_a_failure_and_a_stop():
    model, endless = tiny("llama"), {"max_new_tokens": 40, "eos_token_id": None}

    def run():
        engine, steps = plait.Engine(model, layout=Layout(data=2, zero=3), device="cpu"), []

        def note(ids, scores):
            steps.append(None)
            return scores

        def fail_on_rank_1(ids, scores):
            return 1 / 0 if engine.rank and len(steps) == 3 else scores

        with mock.patch.object(passes, "_SECONDS_APART", 1e9), spying(passes, "all_gather_call") as meetings:
            engine.generate(**prompts((3, 3)), **endless)
        counts = [len(meetings)]
        with mock.patch.object(passes, "time", mock.Mock(monotonic=count(step=0.5).__next__)):
            with pytest.raises(ZeroDivisionError):
                engine.generate(**prompts((3, 3)), **endless, logits_processor=[note, fail_on_rank_1])
            counts.append(len(steps))
            steps.clear()
            with (
                interrupts.stop_when(lambda: "stop" if engine.rank and len(steps) > 5 else None),
                pytest.raises(interrupts.Stopped),
            ):
                engine.generate(**prompts((3, 3)), **endless, logits_processor=[note])
        return [*counts, len(steps)], engine.evaluate(ragged()).loss

    (meetings, before_failure, before_stop), loss = on_ranks(2, run)
    assert meetings == 2
    assert before_failure <= 4 and before_stop <= 8
    assert loss == pytest.approx(plait.Engine(model, device="cpu").evaluate(ragged()).loss)


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="it is for x86")
@pytest.mark.parametrize("family", sweep_except(["llama", "gpt2"], "llama"))
def test_packed_weights_give_the_stock_tokens_and_follow_training(family):
    model = tiny(family, hidden_size=264, num_hidden_layers=1)
    engine, options = plait.Engine(model, optimizer=sgd, device="cpu"), {"max_new_tokens": 16, "min_new_tokens": 16}
    found = []
    for _ in range(2):
        with mock.patch.object(compat, "onednn_packed", side_effect=compat.onednn_packed) as pack:
            found.append(new_tokens(engine, prompts((5, 2)), **options))
        model.load_state_dict(engine.full_state_dict())
        assert pack.called and found[-1] == reference_tokens(model, prompts((5, 2)), **options)
        engine.step(ragged())
    assert found[0] != found[1]


@pytest.mark.parametrize(
    "is_faulty", [pytest.param(False, marks=pytest.mark.sweep), pytest.param(True, marks=pytest.mark.slow)]
)
def test_the_check_of_a_recipe_that_samples_compares_generation(is_faulty, gpt2_folder, tmp_path):
    def lose_prompts_after_the_probe(plan):
        run = passes.Passes.run

        def faulty(self):
            with mock.patch.object(KVCache, "store_prompts"):
                run(self)

        passes.Passes.run = faulty  # the pool undoes this

    plan = lose_prompts_after_the_probe if is_faulty else None
    verdict = plait.check(run_of("grpo", gpt2_folder, tmp_path), layout=Layout(data=1), plan=plan)
    assert bool(verdict) != is_faulty and "generation" in verdict.errors, verdict
    assert ("in generation the logits of new token 2 are off" in str(verdict)) == is_faulty


@pytest.mark.usefixtures("logging_as_it_was")
def test_the_plan_counts_the_time_and_the_kv_cache_of_sampling(tmp_path):
    tiny_config("llama", head_dim=64, num_key_value_heads=2, num_hidden_layers=3).save_pretrained(tmp_path / "model")
    (reward := tmp_path / "reward.py").write_text("def zero(completions, **_):\n    return [0.0] * len(completions)\n")
    words = [f"model.name={tmp_path / 'model'}", "train.objective=grpo", f"grpo.reward={reward}:zero", "layout.data=1"]
    words += ["train.batch_size=64", "data.max_length=32", "layout.micro_batch_tokens=64", "train.precision=fp32"]
    tokens, per_token = 8 * 64, 3 * 2 * (64 + 64) * 4
    printed = " ".join(command("plan", *words).output.split())
    assert f"KV cache takes up to {format_bytes(tokens * per_token)} on a rank" in printed
    assert re.search(r"forward and backward.* \d+% sampling", printed)
