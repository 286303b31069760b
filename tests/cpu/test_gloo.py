"""Large units are gathered and reduced without buffers, which tiny models reach only with the threshold lowered."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

import plait
from plait import Layout
from plait.compat import fsdp
from plait.cpu import gloo, threads
from tests.support.batches import ragged
from tests.support.generation import GREEDY, new_tokens, prompts, reference_tokens
from tests.support.models import tiny
from tests.support.parity import (
    adamw,
    assert_bit_equal,
    assert_same,
    assert_same_weights,
    measure_engine,
    measure_reference,
    on_ranks,
    train_reference,
)

FP64 = {"precision": "fp64", "device": "cpu"}


def measure_directly(model, layout, precision):
    with (
        patch.object(gloo, "MIN_UNBUFFERED_NUMEL", 1),
        patch.object(gloo.LargeUnits, "_start", autospec=True, side_effect=gloo.LargeUnits._start) as start,
        patch.object(gloo.ReduceScatter, "__call__", side_effect=AssertionError),
    ):
        measured = measure_engine(model, layout, ragged(), precision=precision, device="cpu")
    assert start.called
    return measured


@pytest.mark.slow
def test_short_and_empty_chunks_give_the_reference_gradients():
    model = tiny("mixtral", torch.float64, num_hidden_layers=1)  # 3 experts on 4 ranks
    layouts = [Layout(data=4, zero=3, recompute=1, micro_batch_tokens=8), Layout(data=4, replicas=2, zero=1)]
    for measured in on_ranks(4, lambda: [measure_directly(model, layout, "fp64") for layout in layouts]):
        assert_same(measured, measure_reference(model, ragged()), 1e-10)


@pytest.mark.slow
def test_blocks_that_are_gathered_beside_compute_give_the_reference_weights_and_tokens():
    model, batches = tiny("gpt2", torch.float64, n_layer=2), [ragged(seed=seed) for seed in range(2)]
    layouts = [Layout(data=3, zero=3, recompute=0.5), Layout(data=3, zero=1), Layout(data=3, offload="parameters")]

    def train(layout):
        with patch.object(gloo, "MIN_UNBUFFERED_NUMEL", 1), patch.object(gloo, "can_overlap", lambda: True):
            engine = plait.Engine(model, layout=replace(layout, micro_batch_tokens=16), optimizer=adamw, **FP64)
        (first, second, *_), ahead = map(engine._model.modules.get, engine._model.partition.layers), []
        first.mlp.register_forward_pre_hook(lambda *_: ahead.append(fsdp.is_gathered(second)))
        for batch in batches:
            engine.step(batch)
        return ahead[0], new_tokens(engine, prompts(), **GREEDY), engine.full_state_dict()

    expected = train_reference(model, batches)
    for is_ahead, tokens, weights in on_ranks(3, lambda: [*map(train, layouts)]):
        assert is_ahead
        assert tokens == reference_tokens(expected, prompts(), **GREEDY)
        assert_same_weights(weights, expected)


@pytest.mark.parametrize(("team", "expected"), [(2, {(2, 6, 3, 7)}), (1, set()), (3, set())])
def test_teams_of_threads_that_fill_the_machine_keep_to_their_cores(monkeypatch, team, expected):
    placed = set()
    monkeypatch.setattr(threads, "_cores", lambda: [[core, core + 4] for core in range(4)])
    monkeypatch.setattr(torch, "get_num_threads", lambda: team)
    monkeypatch.setattr("os.sched_setaffinity", lambda _, numbers: placed.add(tuple(numbers)))
    threads.pin_threads(local_rank=1, local_ranks=2)
    assert placed == expected


@pytest.mark.slow
def test_bf16_gives_the_same_bits_under_a_torch_that_the_patches_do_not_fit():
    assert gloo._patches_fit_torch()
    model, layout = tiny("gpt2"), Layout(data=2, zero=2, micro_batch_tokens=16)

    def both():
        with patch.multiple(gloo, MIN_UNBUFFERED_NUMEL=1, _patches_fit_torch=lambda: False):
            buffered = measure_engine(model, layout, ragged(), precision="bf16", device="cpu")
        return buffered.gradients, measure_directly(model, layout, "bf16").gradients

    assert_bit_equal(*on_ranks(2, both))
