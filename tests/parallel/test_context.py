"""Context parallel gives the numbers of one process, with either way of running attention."""

from itertools import chain

import pytest
import torch

import plait
from plait import Layout
from plait.distributed.comm import ThreadGroup, run_on_threads
from plait.parallel.context import cost
from plait.parallel.context.cost import AttentionShape
from plait.parallel.context.zigzag import Zigzag
from tests.support.attention import VARIANTS, force_context_attention, tiny_variant
from tests.support.batches import ragged
from tests.support.marks import layout_id, sweep_except
from tests.support.models import FAMILIES, tiny
from tests.support.parity import (
    assert_parity,
    assert_same,
    measure_engine,
    measure_reference,
    measure_row_by_row,
    on_ranks,
)

WITHOUT_INTERFACE = {"bloom", "gpt_neo", "gptj"}
"""In some versions of transformers their attention is their own, and works on gathered rows."""


def assert_both_ways_match(model, layout, batch, expected):
    def measure():
        found = []
        for gathers_kv in (False, True):
            with force_context_attention(gathers_kv) as choices:
                found.append(measure_engine(model, layout, batch, precision="fp64", device="cpu"))
            assert choices or model.config.model_type in WITHOUT_INTERFACE
            if not choices:
                break
        return found

    for measured in on_ranks(layout.ranks, measure):
        assert_same(measured, expected, 1e-10)


def family_at(family, ranks):
    """Two families run at every size. For the others, the sizes beside the uneven one are repeats."""
    marks = () if family in ("gemma2", "bloom") else pytest.mark.slow if ranks == 3 else pytest.mark.sweep
    return pytest.param(family, ranks, marks=marks)


@pytest.mark.parametrize(
    ("family", "ranks"), [family_at(family, ranks) for family in (*FAMILIES, "bloom") for ranks in (2, 3, 8)]
)
def test_every_family(family, ranks):
    """Six query heads share two key/value heads, so three ranks cut a group, and two of eight get no head."""
    model, batch = tiny(family, torch.float64), ragged()
    assert_both_ways_match(model, Layout(context=ranks), batch, measure_reference(model, batch))


@pytest.mark.parametrize("name", sweep_except(VARIANTS, "sinks", "latent"))
def test_every_variant_of_attention(name):
    model, batch = tiny_variant(name, torch.float64), ragged()
    assert_both_ways_match(model, Layout(context=3, recompute=1.0), batch, measure_row_by_row(model, batch))


def test_heads_that_leave_ranks_with_unequal_groups():
    model, batch = tiny("llama", torch.float64, hidden_size=18, num_attention_heads=9, num_key_value_heads=3), ragged()
    assert_both_ways_match(model, Layout(context=2), batch, measure_reference(model, batch))


def test_longrope_switches_its_table_on_the_rank_that_lacks_the_last_token():
    factors = {"short_factor": [1.0, 1.0], "long_factor": [3.0, 5.0], "original_max_position_embeddings": 16}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, **factors}
    model = tiny("phi3", torch.float64, rope_parameters=rope, original_max_position_embeddings=16, sliding_window=None)
    batch = ragged((20, 9, 17))
    assert_both_ways_match(model, Layout(context=2), batch, measure_row_by_row(model, batch))


ALL_AXES = Layout(context=2, data=2, tensor=2, pipeline=2)
MIXED = [
    Layout(context=2, tensor=2, pipeline=2, sequence_parallel=True, recompute=1.0),
    Layout(context=2, tensor=4, tensor_mode="2d"),
    Layout(context=2, data=4, replicas=2, zero=3, micro_batch_tokens=24),
]


@pytest.mark.parametrize("layout", sweep_except(MIXED, MIXED[0]), ids=layout_id)
def test_with_other_axes(layout):
    assert_parity([tiny(family, torch.float64) for family in ("gemma2", "gpt_neo")], [layout], ragged())


@pytest.mark.sweep
def test_every_family_under_all_four_axes():
    assert_parity([tiny(family, torch.float64) for family in FAMILIES], [ALL_AXES], ragged())


def test_expert_ranks_are_taken_from_data_and_context_ranks_whatever_their_sizes():
    layouts = [Layout(context=2, data=3, expert=2), Layout(context=3, data=2, expert=2, zero=0)]
    assert_parity(tiny("mixtral", torch.float64), layouts, ragged())


def test_a_rank_without_heads_recomputes_when_the_others_do():
    """The block ends in a quantized layer, which saves nothing. Mismatched all-to-alls would differ in size."""
    sizes = {"hidden_size": 64, "head_dim": 64, "intermediate_size": 64, "num_attention_heads": 1}
    model = tiny(
        "nemotron_h", **sizes, num_key_value_heads=1, layers_block_type=["full_attention", "mlp"], num_hidden_layers=2
    )
    options = {"lora": {"targets": ["q_proj", "v_proj"]}, "quantize": "nf4", "precision": "fp32", "device": "cpu"}

    def measure(layout):
        with force_context_attention(False):
            return measure_engine(model, layout, ragged(), **options)

    measured, expected = on_ranks(2, measure, Layout(context=2, recompute=1.0)), measure(Layout())
    assert measured.grad_norm == pytest.approx(expected.grad_norm, rel=1e-5)


def test_what_has_no_tokens_is_refused():
    def build():
        with pytest.raises(plait.Refusal, match=r"layout.context=2 can't be used .* Set layout.context=1"):
            plait.Engine(torch.nn.Sequential(torch.nn.Linear(2, 2)), layout=Layout(context=2), device="cpu")

    on_ranks(2, build)


@pytest.mark.parametrize("length", [1, 5, 12, 13])
def test_shards_hold_each_token_once(length):
    whole, groups = torch.arange(1, 2 * length + 1).view(2, length), ThreadGroup.connected(3)

    def there_and_back(rank):
        zigzag = Zigzag(groups[rank], length)
        shard = zigzag.own(whole, dim=1)
        found, local = zigzag.locate(torch.arange(2 * length).numpy())
        assert torch.equal(shard.flatten()[local], whole.flatten()[found])
        assert torch.equal(zigzag.all_gather(shard, dim=1), whole)
        return found.tolist()

    assert sorted(chain(*run_on_threads(groups, there_and_back))) == [*range(2 * length)]


@pytest.mark.parametrize(
    ("shape", "ranks", "lengths", "gathers"),
    [
        (AttentionShape(32, 8, 128), 2, [32767], True),  # few keys and values
        (AttentionShape(32, 8, 128), 8, [32767], False),  # an all-to-all shrinks with the ranks
        (AttentionShape(32, 32, 128), 2, [32767], False),
        (AttentionShape(9, 9, 64), 2, [32767], True),  # one rank would have five heads
        (AttentionShape(8, 8, 128), 16, [131071], True),  # half of the ranks would have none
        (AttentionShape(8, 8, 128), 16, [2**20 - 1], False),  # whole keys and values would take 4 GiB
        (AttentionShape(32, 8, 128), 2, [32768], False),  # cuDNN takes only this length, and no prefix
        (AttentionShape(32, 8, 128), 2, [32768, *[512] * 64], False),  # the long row's end lies on one rank
    ],
)
def test_the_cheaper_way_is_taken(shape, ranks, lengths, gathers):
    assert cost.gathers_kv(shape, Zigzag.planned(ranks, sum(lengths)), lengths, "cuda", itemsize=2) == gathers
