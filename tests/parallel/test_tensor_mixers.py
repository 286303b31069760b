"""Tensor parallel in gated delta-rule, Mamba and short-convolution layers."""

from itertools import product

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import plait
from plait import Layout
from plait.distributed.comm import Group
from plait.distributed.mesh import Mesh, axes_of
from plait.models.mixer_sizes import is_depthwise
from plait.parallel.replace import edit_model
from plait.parallel.tensor.apply import TensorParallel
from plait.parallel.tensor.infer import infer_tp_regions
from plait.parallel.tensor.sharder import Sharder
from plait.plan.edits import Split
from plait.plan.plan import Plan
from plait.resolve.memory.counts import TPShape, splits_in
from plait.resolve.probe.probe import probe
from tests.support import hybrids
from tests.support.adapters import make_peft_model, measure_peft
from tests.support.batches import ragged
from tests.support.generation import BEAMS, new_tokens, prompts, reference_tokens
from tests.support.marks import sweep_except
from tests.support.parity import (
    adamw,
    assert_all_is_sharded,
    assert_parity,
    assert_replicas_are_bit_equal,
    assert_same,
    assert_same_weights,
    measure_engine,
    measure_row_by_row,
    on_ranks,
    train_reference,
)

_DELTA = {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "linear_value_head_dim": 6}
HYBRIDS = {
    "qwen3_5_text": _DELTA,
    # It stores each key head beside its value heads. With two of them, a third rank has none.
    "qwen3_next": {},
    "olmo_hybrid": _DELTA | {"num_key_value_heads": 6},
    "kimi_linear": {"linear_num_heads": 4},
    # Its one group, and so its norm, spans all ranks.
    "bamba": {"mamba_n_heads": 8, "mamba_d_head": 6, "mamba_n_groups": 1, "mamba_proj_bias": True},
    "granitemoehybrid": {},
    # Of three ranks, two share a group. A buffer scales each part of the projection.
    "falcon_h1": {"mamba_rms_norm": True, "ssm_multipliers": [0.5, 0.7, 0.9, 1.1, 1.3]},
    # It has more groups than there are ranks.
    "nemotron_h": {"mamba_num_heads": 8, "n_groups": 4},
    # It has fewer heads than there are ranks.
    "mamba2": {"num_heads": 2, "head_dim": 24, "n_groups": 1},
    "lfm2": {"conv_bias": True},
    "mamba": {"use_bias": True},
    "jamba": {},
}


def hybrid(family):
    return hybrids.hybrid(family, **HYBRIDS[family])


def mixers(model):
    return {name: module for name, module in model.named_modules() if any(map(is_depthwise, module.children()))}


@pytest.mark.parametrize("family", sweep_except(HYBRIDS, "qwen3_5_text", "falcon_h1"))
def test_uneven_shares_train_and_generate_as_one_process(family):
    model, batch = hybrid(family), ragged((11, 4, 7))

    def run():
        options = {"precision": "fp64", "device": "cpu"}
        layout = Layout(tensor=3, sequence_parallel=True, recompute=0.5)
        tokens = new_tokens(plait.Engine(model, layout=layout, **options), prompts((5, 2)), **BEAMS)
        return measure_engine(model, layout, batch, **options), tokens

    measured, tokens = on_ranks(3, run)
    assert_same(measured, measure_row_by_row(model, batch), 1e-10)
    assert_all_is_sharded(measured.warnings)
    assert tokens == reference_tokens(model, prompts((5, 2)), **BEAMS)


@pytest.mark.parametrize("family", ["lfm2", "qwen3_next", "mamba2", "nemotron_h", "jamba"])
def test_the_probe_keeps_the_split(family):
    model, layout = hybrid(family), Layout(tensor=3, sequence_parallel=True)
    result = probe(model, Plan(list(dict(model.named_modules())), model.config), layout)
    assert mixers(model).keys() <= {name for region in result.tensor.regions for name in region.scope}
    assert result.tensor.sequence_parallel


@pytest.mark.slow
@pytest.mark.parametrize("family", sweep_except(["qwen3_5_text", "bamba", "mamba"], "bamba"))
def test_zero_3_and_a_pipeline_resume_from_whole_mixers_and_export(family, tmp_path):
    model, batches = hybrid(family), [ragged((11, 4, 7), seed) for seed in range(2)]
    model.save_pretrained(tmp_path / "model")
    options = {"optimizer": adamw, "clip": 0.1, "precision": "fp64", "device": "cpu"}

    def keep_whole(plan):
        for name in mixers(model):
            plan[name].whole()

    def run():
        before = plait.Engine(tmp_path / "model", layout=Layout(data=2, tensor=2, zero=3), plan=keep_whole, **options)
        before.step(batches[0])
        before.save(tmp_path / "first")
        layouts = [Layout(data=2, tensor=2, zero=3, sequence_parallel=True), Layout(tensor=2, pipeline=2)]
        for number, layout in enumerate(layouts):
            engine = plait.Engine(tmp_path / "model", layout=layout, **options)
            engine.load(tmp_path / "first")
            engine.step(batches[1])
            assert_replicas_are_bit_equal(engine)
            engine.export(tmp_path / f"export-{number}", dtype=torch.float64)

    on_ranks(4, run)
    expected = train_reference(model, batches, clip=0.1)
    for number in range(2):
        exported = AutoModelForCausalLM.from_pretrained(tmp_path / f"export-{number}", dtype=torch.float64)
        assert_same_weights(exported.state_dict(), expected)


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        pytest.param("qwen3_5_text", ["in_proj_qkv", "in_proj_z", "in_proj_a", "out_proj"], marks=pytest.mark.sweep),
        pytest.param("mamba", ["in_proj", "x_proj"], marks=pytest.mark.sweep),
        pytest.param("bamba", ["in_proj"], marks=pytest.mark.slow),
    ],
)
def test_lora_on_the_projections(family, targets, tmp_path):
    batch = ragged((11, 4, 7))
    expected = measure_peft(make_peft_model(hybrid(family), tmp_path, target_modules=targets), batch)
    layouts = [Layout(tensor=3, sequence_parallel=True)]
    assert_parity(hybrid(family), layouts, batch, expected=expected, lora={"adapter": str(tmp_path)})


@pytest.mark.sweep
@pytest.mark.parametrize("family", ["qwen3_5_text", "bamba", "lfm2"])
@pytest.mark.parametrize(("ranks", "mode"), [(4, "2d"), (8, "3d")])
def test_2d_and_3d(family, ranks, mode):
    assert_parity(hybrid(family), [Layout(tensor=ranks, tensor_mode=mode)], ragged((11, 4, 7)))


def test_2d_is_refused_where_a_projection_reads_all_channels():
    model = hybrid("mamba")
    with pytest.raises(plait.Refusal, match="tensor_mode=2d can't be used with this model"):
        probe(model, Plan(list(dict(model.named_modules())), model.config), Layout(tensor=4, tensor_mode="2d"))


def shard(model, rank, ranks):
    """Give the mixers the shards of one rank. Its collectives do nothing."""
    group = Group()
    group.rank, group.size, group.all_reduce = rank, ranks, lambda tensor: tensor
    regions = [region for kind in infer_tp_regions(model) for region in kind[0] if region.scope[0] in mixers(model)]
    edits = [edit for region in regions for edit in region.edits]
    edited = edit_model(model, None, {}, {}, seed=0)
    table = edited.replicated_table(Mesh(axes_of(Layout(data=1, tensor=ranks)), rank, torch.device("cpu")).shape)
    TensorParallel(Sharder(edited.tree, edited.modules, table, rank), group, []).apply(edits, None)
    return edits


@pytest.mark.parametrize(
    ("family", "ranks", "sizes", "channels"),
    [
        ("qwen3_5_text", 8, {"hidden_size": 5120, "linear_num_value_heads": 48}, 2 * 2 * 128 + 6 * 128),
        # Here keys, values and the hidden state are all 2,048 wide.
        ("qwen3_5_text", 3, {"hidden_size": 2048, "linear_num_value_heads": 16}, 3 * 6 * 128),
        ("qwen3_next", 4, {}, 2 * 4 * 128 + 8 * 128),
        ("bamba", 8, {"mamba_d_state": 128}, 16 * 64 + 2 * 128),
        ("nemotron_h", 4, {}, 32 * 64 + 2 * 2 * 128),
        ("mamba2", 16, {}, 8 * 64 + 2 * 128),
        ("lfm2", 4, {"hidden_size": 2048, "layer_types": ["conv", "full_attention"]}, 512),
    ],
)
def test_published_sizes_give_the_shards_that_the_estimate_counts(family, ranks, sizes, channels):
    depth = {"layers_block_type": ["mamba"]} if family == "nemotron_h" else {"num_hidden_layers": 2}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **depth, **sizes))
    name, mixer = next(iter(mixers(model).items()))
    whole = {own: tensor.shape for own, tensor in mixer.named_parameters(name)}
    splits = splits_in(shard(model, ranks - 1, ranks))

    assert [len(child.weight) for child in mixer.children() if is_depthwise(child)] == [channels]
    for own, tensor in mixer.named_parameters(name):
        assert tensor.numel() == TPShape(ranks).shard_numel(splits.get(own), whole[own], whole[own].numel())
    hidden = torch.empty(1, 3, model.config.hidden_size, device="meta")
    assert mixer(hidden).shape == hidden.shape


def test_a_rank_has_whole_groups_or_heads_of_only_one():
    for groups, per_group, ranks in product(range(1, 6), range(1, 5), range(1, 12)):
        heads = groups * per_group
        split = Split("weight", 0, heads=(heads, groups), queries=heads, groups=groups, widths=(1, 3))
        partition, served = split.partition(heads + 3 * groups, ranks), []
        for rank in range(ranks):
            own, shared = partition.spans(rank)
            used = sorted({head // per_group for head in own})
            assert shared == range(heads + 3 * used[0], heads + 3 * used[-1] + 3)
            assert len(used) == 1 or len(own) == len(used) * per_group
            served += [] if partition.is_padding_rank(rank) else own
        assert served == list(range(heads))
        assert not partition.is_uneven
