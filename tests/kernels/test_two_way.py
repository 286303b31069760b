"""Two-way attention inside blocks of tokens, as Gemma has for images, in two causal passes."""

import numpy as np
import pytest
import torch
from transformers.masking_utils import and_masks, causal_mask_function, or_masks, sliding_window_overlay

from plait import Layout
from plait.kernels import blockwise_attention, flash
from plait.kernels.attention import read_two_way_mask
from tests.kernels.test_attention import LENGTHS, attend, eager, inputs
from tests.support.attention import TWO_WAY_BLOCKS, seen_with_blocks
from tests.support.parity import assert_same, measure_engine, on_ranks
from tests.support.vision import draw_rows, measure_stock, processor_output, vision_model

LOOKAHEAD = flash.Lookahead.of(TWO_WAY_BLOCKS, torch.device("cpu"))


@pytest.mark.parametrize(
    ("value_dim", "window", "softcap", "has_sinks"),
    [(6, None, None, False), (4, None, None, False), (6, 20, None, False), (6, 20, 1.5, True)],
    ids=["fused", "blocks", "window", "all"],
)
def test_the_values_and_gradients_are_those_of_a_full_score_matrix(value_dim, window, softcap, has_sinks):
    qkv = inputs(LENGTHS, value_dim=value_dim)
    sinks = torch.randn(6, dtype=torch.float64, requires_grad=True) if has_sinks else None
    outputs = (
        attend(qkv, LENGTHS, window=window, softcap=softcap, sinks=sinks, lookahead=LOOKAHEAD),
        eager(qkv, seen_with_blocks(LENGTHS, window), softcap, sinks),
    )
    leaves, grad_output = qkv + [sinks] * has_sinks, torch.randn_like(outputs[0])
    actual, expected = ([output, *torch.autograd.grad(output, leaves, grad_output)] for output in outputs)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-12)


def test_backward_drops_the_weights_that_both_passes_have_dropped():
    lookahead = flash.Lookahead.of([np.arange(1, 5)], torch.device("cpu"))

    def run(*qkv):
        torch.manual_seed(0)
        return attend(qkv, [6], dropout=0.4, lookahead=lookahead)

    assert torch.autograd.gradcheck(run, inputs([6]), fast_mode=True)


def blockwise_overlay(numbers):
    """It has the name and the closure of transformers' own, which older versions lack."""
    return lambda batch, head, query, key: (numbers[batch, query] == numbers[batch, key]) & (numbers[batch, key] >= 0)


def test_a_mask_is_read_only_if_two_passes_give_it():
    blocks, causal = blockwise_overlay(torch.tensor([[-1, 0, 0, 0, 0, 0, 1, -1, 0]])), causal_mask_function

    def read(mask_function):
        found = read_two_way_mask(mask_function, [4, 5])
        return found and (found.window, [own.tolist() for own in found.blocks])

    found = [[1, 2, 3], [4, 5, 8]]
    assert read(or_masks(causal, blocks)) == (None, found)
    assert read(and_masks(or_masks(causal, blocks), sliding_window_overlay(2))) == (2, found)
    # Here a block's tokens see each other from beyond the window, if it is that long.
    assert read(or_masks(and_masks(causal, sliding_window_overlay(5)), blocks)) == (5, found)
    assert read(or_masks(and_masks(causal, sliding_window_overlay(4)), blocks)) is None
    assert read(or_masks(and_masks(causal, blocks))) is None
    assert read(or_masks(causal, blocks, lambda *indices: False)) is None


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3", pytest.param("gemma4_moe", marks=pytest.mark.sweep)])
def test_gemma_needs_no_mask_and_context_ranks_attend_on_their_shards(name):
    model, rows = vision_model(name), draw_rows(name)

    def measure():
        stock = blockwise_attention._blocks

        def blocks(query, options):
            assert options.mask is None
            return stock(query, options)

        blockwise_attention._blocks = blocks
        options = {"precision": "fp64", "train_vision": True}
        return measure_engine(model, Layout(context=2), processor_output(name, rows), **options)

    measured = on_ranks(2, measure)
    assert measured.warnings == []
    assert_same(measured, measure_stock(model, name, rows), 1e-10)
