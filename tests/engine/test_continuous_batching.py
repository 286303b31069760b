"""Rows that begin and end at different times get the tokens that each would get alone."""

import pytest
import torch

import plait
from tests.support.batches import rows_of
from tests.support.generation import EOS_TOKENS, new_tokens, prompts
from tests.support.models import tiny

FP64 = {"precision": "fp64", "device": "cpu"}
SAMPLING = {"do_sample": True, "top_k": 0, "eos_token_id": EOS_TOKENS}


@pytest.fixture(scope="module")
def engine():
    return plait.Engine(tiny("llama", torch.float64), **FP64)


@pytest.mark.parametrize("beams", [1, 2])
def test_a_prompt_with_its_own_seed_and_limit_gets_the_samples_of_a_call_of_its_own(engine, beams):
    seeds, limits = [7, 7, 2**62, 0, 3], [3, 6, 1, 5, 2]
    options = SAMPLING | {"num_return_sequences": 2, "num_beams": beams, "forced_eos_token_id": 2}
    alone = [
        new_tokens(engine, rows_of(prompts(), [row]), seed=seed, max_new_tokens=limit, **options)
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
