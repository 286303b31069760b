"""The built-in loss's token accuracy is that of `argmax` on the whole logits, on every layout."""

import pytest
import torch

import plait
from plait import Layout
from plait.config.layout import format_layout
from plait.kernels.lm_head import VocabShard
from tests.support.batches import ragged
from tests.support.models import tiny
from tests.support.parity import adamw, cross_entropy, on_ranks


def half_right(vocabulary):
    """A model whose tokens each tie with two others, some far away, and labels that are argmax, its twins or random."""
    model = tiny("llama", torch.float64, vocab_size=vocabulary, tie_word_embeddings=False)
    third = vocabulary // 3
    with torch.no_grad():
        # Logits that are single hidden values are exact, however the product is tiled or split.
        rows = torch.eye(model.config.hidden_size, dtype=torch.float64)
        order = torch.randperm(vocabulary, generator=torch.Generator().manual_seed(0))
        model.lm_head.weight.zero_()
        for twins in order[: 3 * third].view(3, third):
            model.lm_head.weight[twins[: len(rows)]] = rows[:third]
        batch = ragged(vocabulary=vocabulary)
        logits = model(batch["input_ids"], batch["attention_mask"]).logits.roll(1, dims=1)
    first, last = logits.argmax(-1), vocabulary - 1 - logits.flip(-1).argmax(-1)
    assert (first != last).all()
    is_target, kind = batch["labels"] != -100, torch.arange(first.shape[1]) % 4
    is_target[:, 0] = False
    batch["labels"] = torch.where(kind < 2, first, torch.where(kind == 2, last, batch["labels"])).where(is_target, -100)
    return model, batch, (batch["labels"] == first).sum().item() / is_target.sum().item()


@pytest.mark.parametrize(
    "layout",
    [
        Layout(micro_batch_tokens=32),
        Layout(tensor=2, context=2),
        Layout(data=2, pipeline=2),
        pytest.param(Layout(tensor=3), marks=pytest.mark.sweep),
        pytest.param(Layout(tensor=2, sequence_parallel=True), marks=pytest.mark.sweep),
        pytest.param(Layout(tensor=4, tensor_mode="2d"), marks=pytest.mark.sweep),
        pytest.param(Layout(tensor=8, tensor_mode="3d"), marks=pytest.mark.sweep),
    ],
    ids=format_layout,
)
def test_accuracy_is_that_of_argmax_with_its_ties(layout):
    model, batch, expected = half_right(601)

    def run():
        engine = plait.Engine(model, layout=layout, optimizer=adamw, precision="fp64")
        return engine.evaluate(batch).accuracy, engine.step(batch).accuracy

    assert 0.3 < expected < 0.7
    assert on_ranks(layout.ranks, run) == (expected, expected)


def test_only_the_built_in_loss_has_an_accuracy_and_only_with_targets():
    engine, batch = plait.Engine(tiny()), ragged()
    assert engine.evaluate(batch, cross_entropy).accuracy is None
    assert engine.evaluate(batch | {"labels": torch.full_like(batch["labels"], -100)}).accuracy is None


@pytest.mark.parametrize("size", [1, 63, 64, 257, 1000, 8192, 8193])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_search_by_blocks_finds_what_argmax_does(size, dtype):
    logits = torch.randn(200, size).mul(2).round().to(dtype)
    logits[0], logits[1, -1], logits[2, size // 2], logits[3] = 0, 99, torch.nan, -torch.inf
    assert torch.equal(VocabShard.unsharded(size).predict(logits)[1], logits.argmax(1))
