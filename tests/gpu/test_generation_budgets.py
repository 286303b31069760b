"""Host waits and kernel launches for each generated token, counted over whole calls of few tokens."""

from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
from transformers import AutoTokenizer

import plait
from plait import Layout
from plait.distributed.sync import all_gather_call
from plait.engine.generation import generator
from tests.support.generation import BATCHED_PROCESSORS, EOS_TOKENS, new_tokens, prompts
from tests.support.gpu import host_syncs, launches, on_gpus
from tests.support.marks import sweep_except
from tests.support.mixtures import tiny_mixture
from tests.support.models import tiny
from tests.support.objectives import run_of

pytestmark = pytest.mark.gpu

MOST_WAITS, MOST_LAUNCHES = 3, 1.2
"""For each token; the launches as a multiple of stock `generate`'s."""
TOKENS = 8
FULL_LENGTH = {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS}
SAMPLING = {"do_sample": True, "temperature": 0.7, "top_k": 40, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.2}
SEARCHES = {
    "greedy": {},
    "plain sampling": {"do_sample": True, "top_k": 0},
    "rows that end": SAMPLING | {"eos_token_id": EOS_TOKENS, "min_new_tokens": 3, "num_return_sequences": 2},
    "many processors": BATCHED_PROCESSORS,
    "beams": {"num_beams": 2, "eos_token_id": EOS_TOKENS},
}


def ragged_prompts(count):
    return prompts([1 + row * 4 % 9 for row in range(count)])


def on_one_gpu(function):
    def with_one_thread():
        torch.set_num_threads(1)  # a lone rank gets every core, on which idle threads would spin
        return function()

    return on_gpus(with_one_thread, ranks=1)


def hf_model_on_gpu(family):
    model = tiny(family).to("cuda", torch.bfloat16).eval()
    model.set_attn_implementation("sdpa")
    return model


def per_token(generate, batch, **options):
    """Waits and launches. Reading the prompts from the GPU and returning the result there count too."""
    batch, found, counts = {key: value.cuda() for key, value in batch.items()}, [], []
    waits = host_syncs(lambda: counts.append(launches(lambda: found.append(generate(**batch, **options)))))
    tokens = found[0].shape[1] - batch["input_ids"].shape[1]
    return len(waits) / tokens, counts[0] / tokens


def warm_engine(model, **options):
    engine = plait.Engine(model, **options)
    engine.generate(**prompts(), max_new_tokens=1)
    return engine


@pytest.mark.parametrize("family", sweep_except(["llama", "gpt2", "gemma3_text"], "llama"))
def test_the_budgets_hold_for_any_number_of_prompts(family):
    def measure():
        ways, counts = (warm_engine(tiny(family)).generate, hf_model_on_gpu(family).generate), {}
        for name, options in SEARCHES.items():
            for count in (4, 64, 256) if name == "rows that end" else (4, 64):
                batch = ragged_prompts(count)
                counts[name, count] = [per_token(way, batch, max_new_tokens=TOKENS, **options) for way in ways]
        batch = prompts([6] * 64)
        counts["no padding"] = [per_token(way, batch, max_new_tokens=TOKENS, do_sample=True) for way in ways]
        return counts

    for case, ((waits, own), (_, stock)) in on_one_gpu(measure).items():
        assert waits <= MOST_WAITS, case
        assert own <= MOST_LAUNCHES * stock, case


def test_a_further_batch_costs_what_a_further_call_of_stock_generate_does():
    def measure():
        # The cache then holds 16 rows of 6 + 8 tokens.
        engine = warm_engine(tiny("llama"), layout=Layout(micro_batch_tokens=28))
        options = FULL_LENGTH | SAMPLING
        own = per_token(engine.generate, prompts([6] * 64), **options)
        return own, per_token(hf_model_on_gpu("llama").generate, prompts([6] * 16), **options)

    (waits, own), (_, stock) = on_one_gpu(measure)
    assert int(waits) == 4
    assert own <= MOST_LAUNCHES * 4 * stock


def test_waits_dont_grow_with_the_prompts_or_with_sliding_layers(gpt2_folder):
    cases = {
        "plain": {},
        "beams that sample": {"num_beams": 2, "do_sample": True},
        "stop strings": {"stop_strings": ["cat"], "tokenizer": AutoTokenizer.from_pretrained(gpt2_folder)},
        "own processor": {"logits_processor": [lambda ids, scores: scores.roll(ids.shape[1], 1)]},
        "own criterion": {"stopping_criteria": [lambda ids, scores: ids[:, -1] < 0]},
    }

    def measure():
        engine, batch = warm_engine(tiny("mistral")), ragged_prompts(32)
        calls = {name: partial(engine.generate, **batch, **FULL_LENGTH, **options) for name, options in cases.items()}
        return {name: len(host_syncs(call)) / TOKENS for name, call in calls.items()}

    assert on_one_gpu(measure) == dict.fromkeys(cases, 1) | {"own criterion": 2}


@pytest.mark.parametrize("objective", sweep_except(["grpo", "ppo"], "grpo"))
def test_rollouts_wait_once_a_token(objective, gpt2_folder, tmp_path):
    settings = run_of(objective, gpt2_folder, tmp_path) | {"train.device": "cuda", "train.steps": 1, "layout.data": 1}

    def measure():
        generate, counts = plait.Engine.generate, []

        def counting(engine, ids, *args, **options):
            found = []
            waits = host_syncs(lambda: found.append(generate(engine, ids, *args, **options)))
            if len(ids):
                counts.append(len(waits) / int(found[0].lengths.max()))
            return found[0]

        plait.Engine.generate = counting
        plait.train(settings)
        return counts

    assert on_one_gpu(measure) == [1]


@pytest.mark.parametrize(
    ("layout", "stays_gathered", "expected"),
    [
        pytest.param(Layout(data=2, zero=3), True, [1, 1], id="zero3", marks=pytest.mark.sweep),
        pytest.param(Layout(data=2, zero=3), False, [1, 1], id="zero3, gathering for each token"),
        pytest.param(Layout(tensor=2), True, [1, 0], id="tensor"),
        pytest.param(Layout(pipeline=2), True, [0, 2], id="pipeline"),
        pytest.param(Layout(tensor=4, tensor_mode="2d"), True, [1, 0, 0, 0], id="2d"),
    ],
)
def test_only_the_ranks_that_search_wait(layout, stays_gathered, expected):
    def measure():
        engine, counts = warm_engine(tiny("llama"), layout=layout), []
        for count in (4, 64):
            with nullcontext() if stays_gathered else mock.patch.object(generator, "free_memory", lambda device: 0):
                waits = host_syncs(partial(engine.generate, **ragged_prompts(count), **FULL_LENGTH, **SAMPLING))
            counts.append(all_gather_call("test", partial(len, waits)))
        return counts

    assert on_gpus(measure, layout.ranks) == [[TOKENS * each for each in expected]] * 2


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_mixture_waits_no_more_but_for_expert_parallels_counts(ranks):
    model = tiny_mixture("qwen3_moe", torch.float32, output_router_logits=True, num_hidden_layers=2)

    def measure():
        engine = warm_engine(model, layout=Layout(data=ranks, expert=ranks))
        return len(host_syncs(partial(engine.generate, **ragged_prompts(4), **FULL_LENGTH, **SAMPLING)))

    assert on_gpus(measure, ranks, self_tests=False) == TOKENS * (1 if ranks == 1 else 1 + 2)


def test_the_gpu_chooses_the_tokens_of_the_cpu():
    model, batch = tiny("llama", torch.float64), prompts()
    exact = BATCHED_PROCESSORS | {"max_new_tokens": 6, "encoder_repetition_penalty": 1.5}
    exact["prefix_allowed_tokens_fn"] = lambda row, ids: list(range(len(ids) % 3, 97))
    sampled = SAMPLING | {"max_new_tokens": 6, "num_return_sequences": 2, "seed": 1}

    def generate(device):
        engine = plait.Engine(model, precision="fp64", device=device)
        return [new_tokens(engine, batch, **options) for options in (exact, sampled)]

    assert on_one_gpu(partial(generate, "cuda")) == plait.launch(generate, 1, "cpu", device="cpu")
