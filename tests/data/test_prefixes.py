"""Which rows share a prefix, and how they are dealt to ranks and micro-batches."""

import random

import pytest
import torch

from plait.data.batch import Batch, InputLimits
from plait.data.packing import Packing, PackingMode, TokenMicroBatcher
from plait.data.prefixes import with_prefixes
from tests.support.batches import grouped, ragged
from tests.support.models import VOCABULARY

LIMITS = InputLimits(VOCABULARY)


def dealt(batch, ranks=1, budget=1024, **packing):
    """Each rank's micro-batches."""
    batcher = TokenMicroBatcher(Packing(PackingMode.PACKED, budget, **packing), LIMITS, shares_prefixes=True)
    shares = [batcher.split(batch, ranks, rank, has_function=True) for rank in range(ranks)]
    assert sum(own.tokens for own in shares) == batch["attention_mask"].sum()
    return [[own.micro_batch(number, torch.device("cpu")) for number in range(own.count)] for own in shares]


def sizes(by_rank):
    return sorted(sorted(micro.inputs["input_ids"].numel() for micro in own) for own in by_rank)


def prefix_lengths(batch, **options):
    rows = with_prefixes(Batch(batch, LIMITS), **options)
    return rows and [row.prefix.length if row.prefix else 0 for row in rows]


def test_rows_with_one_prompt_share_all_but_its_last_token():
    assert prefix_lengths(grouped()) == [11] * 4 + [3] * 3 + [0] + [16] * 2
    assert prefix_lengths(grouped(), longest=20) == [11, 11, 0, 11, 3, 3, 3, 0, 0, 0]


def test_prompts_that_differ_near_their_ends_share_the_rest():
    batch = grouped([(20, (3, 4)), (20, (3, 4))])
    batch["input_ids"][1, 17] = batch["input_ids"][3, 4] = 1
    assert prefix_lengths(batch) == [17, 17, 0, 0]


@pytest.mark.parametrize("batch", [ragged(), grouped([(3, (30, 30))]), grouped([(1, (2, 2))])])
def test_little_or_nothing_in_common_is_not_shared(batch):
    assert prefix_lengths(batch) is None


@pytest.mark.parametrize("key", ["token_type_ids", "position_ids"])
def test_rows_that_differ_in_more_than_their_tokens_are_not_shared(key):
    batch = grouped([(20, (4, 4))])
    ((micro,),) = dealt(batch | {key: torch.arange(2)[:, None].expand(2, 24)})
    assert micro.inputs["input_ids"].numel() == 48


@pytest.mark.parametrize("in_lockstep", [False, True])
@pytest.mark.parametrize(
    ("groups", "ranks", "expected"),
    [(2, 2, [[180], [180]]), (1, 2, [[140], [140]]), (3, 2, [[320], [320]]), (1, 4, [[120]] * 4)],
)
def test_a_group_is_cut_only_to_give_ranks_even_work(groups, ranks, expected, in_lockstep):
    assert sizes(dealt(grouped([(101, [9] * 8)] * groups), ranks, in_lockstep=in_lockstep)) == expected


def test_a_group_stays_whole_if_its_prompt_costs_more_than_the_imbalance():
    assert sizes(dealt(grouped([(101, [19] * 8), (101, [9] * 8)]), ranks=2)) == [[180], [260]]


def test_the_budget_counts_computed_tokens_and_cuts_a_group_that_is_too_large():
    assert sizes(dealt(grouped([(101, [9] * 8)]), budget=150)) == [[130, 150]]


@pytest.mark.parametrize("seed", range(20))
def test_any_batch_keeps_its_rows_pairs_positions_and_budget(seed):
    draw = random.Random(seed).randint
    batch = grouped([(draw(1, 20), [draw(1, 9) for _ in range(2 * draw(1, 4))]) for _ in range(draw(1, 5))], seed)
    batch["group"], budget = torch.arange(len(batch["labels"])) // 2, draw(60, 120)
    by_rank = dealt(batch, draw(1, 5), budget, in_lockstep=bool(draw(0, 1)), is_pipelined=bool(draw(0, 1)))
    micros = [micro for own in by_rank for micro in own]
    assert sorted(index for micro in micros for index in micro.indices) == list(range(len(batch["labels"])))
    positions = batch["attention_mask"].cumsum(1) - 1
    for micro in micros:
        assert micro.inputs["input_ids"].numel() <= budget
        assert {index ^ 1 for index in micro.indices} == set(micro.indices)
        for key, values in (("input_ids", batch["input_ids"]), ("position_ids", positions)):
            in_rows = values[micro.indices].flatten()[micro.token_indices]
            assert torch.equal(micro.inputs[key].flatten()[micro.tokens.on_device], in_rows)
        assert len(micro.predictors.on_device.unique()) == len(micro.targets)
