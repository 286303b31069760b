"""Rows and micro-batches are dealt by their cost. Times here are modelled, and no clock is read."""

import random
from dataclasses import replace
from itertools import zip_longest
from math import inf

import numpy as np
import pytest
import torch

import plait
from plait import Layout
from plait.data.batch import Batch, InputLimits, Segment
from plait.data.images.rows import LoadedImages
from plait.data.packing import Packing, PackingMode, RowCost, SampleGroup, TokenMicroBatcher
from tests.support.batches import ragged
from tests.support.models import tiny
from tests.support.parity import assert_parity, on_ranks

COST = RowCost(attention=((inf, 0.01),))
PACKING = Packing(PackingMode.PACKED, budget=100, cost=COST)
IN_LOCKSTEP = replace(PACKING, in_lockstep=True)


def dealt(packing, lengths, ranks):
    batch = Batch(ragged(lengths), InputLimits(97))
    return [packing.deal(batch, ranks, rank) for rank in range(ranks)]


def lengths_of(by_rank):
    return [[sorted(map(len, group.rows), reverse=True) for group in own] for own in by_rank]


def time_in_lockstep(by_rank, overhead=0):
    return sum(overhead + max(map(COST, each)) for each in zip_longest(*by_rank, fillvalue=SampleGroup()))


@pytest.mark.parametrize("window", [3, 10, inf])
def test_attention_costs_the_pairs_that_its_window_leaves(window):
    # A token's pair with itself lies on the mask's edge, and so does that with the first one beyond its window.
    pairs = sum(0.5 if gap in (0, window) else 1 for query in range(8) for gap in range(query + 1) if gap <= window)
    assert RowCost(0.5, ((window, 1.0),)).of_row(8, 6) == 8 + 3 + 2 * pairs


def test_rows_that_share_their_images_pay_for_the_tower_once():
    def cost(*images):
        rows = tuple(Segment(at, np.arange(10), 0, own, 4 * bool(own)) for at, own in enumerate(images))
        return RowCost(image_token=100)(SampleGroup(tuple(range(len(rows))), rows))

    one, other = LoadedImages({}), LoadedImages({})
    assert [cost(None, None), cost(one, None), cost(one, one), cost(one, other)] == [20, 420, 420, 820]


def test_a_long_row_counts_for_more_than_its_tokens():
    long, short = lengths_of(dealt(PACKING, [200] + [20] * 24, 2))
    assert (long, sum(map(len, short))) == ([[200]], 24)


@pytest.mark.parametrize("mode", [PackingMode.PACKED, PackingMode.SHORT_PACKED, PackingMode.PADDED])
def test_in_lockstep_all_ranks_share_what_does_not_fit_beside_a_long_row(mode):
    lengths, full = [200] + [20] * 25, [20] * 5
    by_rank = dealt(replace(IN_LOCKSTEP, arrangement=mode), lengths, 2)
    assert lengths_of(by_rank) == [[[200], full, full], [full, full, full]]
    assert (time_in_lockstep(by_rank), time_in_lockstep(dealt(PACKING, lengths, 2))) == (840, 1080)


def test_in_lockstep_long_rows_run_side_by_side():
    by_rank = dealt(IN_LOCKSTEP, [300, 280, 260, 150, 140, 130] + [25] * 12, 3)
    assert [[rows[0] for rows in own] for own in lengths_of(by_rank)] == [
        [300, 150, 25],
        [280, 140, 25],
        [260, 130, 25],
    ]


def test_nothing_joins_a_long_row_that_the_others_wait_for_if_a_later_round_has_room():
    by_rank = dealt(replace(IN_LOCKSTEP, cost=RowCost(attention=((inf, 0.1),))), [70] + [10] * 24, 2)
    assert lengths_of(by_rank) == [[[70], [10] * 7], [[10] * 10, [10] * 7]]


def test_a_small_gain_is_not_worth_another_round():
    by_rank = dealt(IN_LOCKSTEP, [30] + [2] * 85, 2)
    assert lengths_of(by_rank) == [[[30] + [2] * 35], [[2] * 50]]


def test_a_pipeline_gets_even_micro_batches_with_the_costliest_in_the_middle():
    pipelined = replace(PACKING, is_pipelined=True)
    assert lengths_of(dealt(PACKING, [25] * 9, 1)) == [[[25] * 4, [25] * 4, [25]]]
    assert lengths_of(dealt(pipelined, [25] * 9, 1)) == [[[25] * 3] * 3]
    assert lengths_of(dealt(pipelined, [110, 150, 130, 120, 140], 1)) == [[[120], [140], [150], [130], [110]]]


def test_pipelines_in_lockstep_keep_their_rounds_together():
    by_rank = dealt(replace(IN_LOCKSTEP, is_pipelined=True), [300, 290, 200, 190, 150, 140, 110], 2)
    assert lengths_of(by_rank) == [[[110], [200], [300], [150]], [[], [190], [290], [140]]]


@pytest.mark.parametrize("mode", PackingMode)
@pytest.mark.parametrize(("is_pipelined", "multiple"), [(False, 1), (True, 1), (True, 2)])
def test_every_row_runs_once_within_the_budget_and_with_its_group(mode, is_pipelined, multiple):
    rng = random.Random(0)
    packing = replace(IN_LOCKSTEP, arrangement=mode, is_pipelined=is_pipelined, batch_multiple=multiple)
    packing = replace(packing, max_packed_length=80)
    for count, ranks in ((1, 3), (6, 4), (40, 1), (40, 3)):
        lengths = [min(300, int(rng.lognormvariate(2.5, 1.3))) for _ in range(count - 1)] + [90]
        batch = Batch(ragged(lengths) | {"group": [row // 2 for row in range(count)]}, InputLimits(97))
        groups = [group for rank in range(ranks) for group in packing.deal(batch, ranks, rank)]
        assert sorted(index for group in groups for index in group.indices) == list(range(count))
        for group in groups:
            assert {index ^ 1 for index in group.indices if index ^ 1 < count} <= set(group.indices)
            if len(group.indices) > 2:
                assert mode is not PackingMode.ALONE
                assert group.longest <= 80
                assert packing.length(packing.sequences(group)) <= 100 or multiple > 1


def test_lockstep_gains_on_skewed_batches_and_never_loses():
    rng, gains = random.Random(0), []
    for _ in range(20):
        lengths = [1 + min(400, int(rng.lognormvariate(3, 1.1))) for _ in range(48)]
        before, after = (time_in_lockstep(dealt(each, lengths, 4), 100 / 8) for each in (PACKING, IN_LOCKSTEP))
        gains.append(before / after)
    assert min(gains) >= 1
    assert sum(gains) / len(gains) > 1.1


def packing_of(model, **layout):
    return plait.Engine(model, layout=Layout(**layout), device="cpu")._runner.batcher.packing


def test_each_layer_is_charged_for_its_own_kind_of_attention():
    # A block has 4,272 weights, and attention's two products are 24 wide and take 1.3 times as long on the CPU.
    each = 1.3 * 24 / (3 * 4272)
    assert dict(packing_of(tiny("llama")).cost.attention) == pytest.approx({inf: 3 * each})
    assert dict(packing_of(tiny("mistral")).cost.attention) == pytest.approx({5: 3 * each})
    assert dict(packing_of(tiny("qwen2")).cost.attention) == pytest.approx({5: 2 * each, inf: each})


@pytest.mark.slow
def test_recurrent_layers_have_no_square():
    cost = packing_of(tiny("mamba", state_size=4)).cost
    assert cost.of_row(2000, 0) == 2000


@pytest.mark.slow
def test_ranks_are_in_lockstep_where_they_have_collectives_in_every_micro_batch():
    def in_lockstep():
        layouts = ({"zero": 1}, {"zero": 2}, {"zero": 1, "expert": 2})
        return [packing_of(tiny("mixtral"), data=2, **layout).in_lockstep for layout in layouts]

    assert on_ranks(2, in_lockstep) == [False, True, True]


@pytest.mark.slow
def test_a_dummy_may_come_first_in_a_pipeline():
    layout = Layout(data=2, pipeline=2, zero=2, micro_batch_tokens=8)
    assert_parity(tiny("llama"), [layout, replace(layout, pipeline_schedule="zero-bubble")], ragged((31, 23, 9)))


@pytest.mark.parametrize("in_lockstep", [False, True])
def test_short_rows_beside_a_long_one_give_heads_no_huge_padded_tensor(in_lockstep):
    packing = Packing(PackingMode.PACKED, 1024, in_lockstep=in_lockstep)
    batcher = TokenMicroBatcher(packing, InputLimits(97), has_heads=True)
    shares = [batcher.split(ragged((1024, *[16] * 63)), 2, rank, has_function=True) for rank in range(2)]
    rows = [own.micro_batch(number, torch.device("cpu")).indices for own in shares for number in range(own.count)]
    assert max(map(len, rows)) == 8
    assert sorted(index for own in rows for index in own) == [*range(64)]
