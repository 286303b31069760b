"""Draws follow their distribution, and depend neither on each other nor on their neighbours in the batch."""

import numpy as np
import pytest
import torch

import plait
from plait.engine.generation.processors import Request, Sequences
from plait.engine.generation.search import sample_tokens
from tests.support.models import tiny


def streams(numbers):
    return [np.random.default_rng(number) for number in numbers]


def assert_fits(tokens, probs):
    """Pearson's chi-squared test, failing in one of a million honest tries."""
    counts, expected = tokens.flatten().bincount(minlength=len(probs)), probs.double() * tokens.numel()
    is_possible = expected > 0
    assert not counts[~is_possible].any()
    statistic = ((counts - expected) ** 2 / expected)[is_possible].sum()
    assert torch.special.gammaincc((is_possible.sum().double() - 1) / 2, statistic / 2) > 1e-6


@pytest.mark.parametrize("vocabulary", [2, 49, 50, 97])
def test_draws_follow_the_distribution(vocabulary):
    scores = 0.7 * torch.randn(vocabulary) + 300
    scores[7:24] = scores[30::9] = -torch.inf  # whole blocks, and single tokens
    own = streams(range(2000))
    assert_fits(torch.cat([sample_tokens(scores.expand(2000, -1), own)[1] for _ in range(15)]), scores.softmax(0))


def test_the_tail_of_a_large_vocabulary_gets_its_share():
    scores = torch.zeros(256_000)
    scores[1234] = np.log(256_000)
    own = streams(range(20))
    tokens = torch.cat([sample_tokens(scores.expand(20, -1), own)[1] for _ in range(20)])
    assert_fits(torch.where(tokens == 1234, 4, tokens // 64_000), torch.tensor([1, 1, 1, 1, 4]) / 8)


def test_a_row_draws_the_same_in_any_batch_and_under_rounding():
    scores = torch.randn(500, 1000)
    tokens = sample_tokens(scores, streams(range(500)))[1]
    assert torch.equal(sample_tokens(scores[7::3], streams(range(7, 500, 3)))[1], tokens[7::3])
    assert torch.equal(sample_tokens(scores + 1e-5 * torch.randn_like(scores), streams(range(500)))[1], tokens)


def test_prompts_sequences_steps_and_calls_draw_independently():
    engine = plait.Engine(tiny(n_layer=1), device="cpu")
    probs = torch.zeros(97).index_put((torch.tensor([3, 4, 13, 14, 96]),), torch.tensor([0.1, 0.15, 0.2, 0.25, 0.3]))
    options = {"do_sample": True, "top_k": 0, "max_new_tokens": 8, "num_return_sequences": 8}
    options["logits_processor"] = [lambda ids, scores: probs.log().expand_as(scores)]
    calls = [engine.generate(torch.full((40, 1), 5), **options)[:, 1:] for _ in range(2)]
    tokens = torch.stack(calls).view(2, 40, 8, 8)
    for axis in range(4):
        one, neighbour = tokens.unflatten(axis, (-1, 2)).unbind(axis + 1)
        assert_fits(one * 97 + neighbour, probs.outer(probs).flatten())


def test_a_new_token_seldom_copies_the_earlier_ones():
    sequences, copies = Sequences.empty(2).with_prompts([Request(0, [7, 8], None, 0), Request(1, [9], None, 0)]), 0
    prompts, tokens = sequences.ids, np.arange(2 * 2 * 600).reshape(2, 2, 600)
    for step in range(600):
        before, sequences = sequences, sequences.extended(tokens[..., step])
        copies += not np.may_share_memory(before.ids, sequences.ids)
    assert np.array_equal(sequences.ids, np.concatenate([prompts, tokens], axis=2))
    assert copies < 10
