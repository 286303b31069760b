"""The tokens that each expert gets, as `expert_imbalance` reports them and as they move the routers' bias."""

import copy
from statistics import fmean
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import plait
from plait import Layout
from plait.engine.expert_load import RouterBias
from plait.engine.export.exporter import export_checkpoint
from plait.engine.export.writers import ExportTarget
from plait.engine.savepoint import Savepoint
from plait.kernels.fp64 import force_fp64
from tests.support.batches import ragged
from tests.support.marks import layout_id
from tests.support.mixtures import tiny_mixture
from tests.support.models import tiny
from tests.support.parity import adamw, assert_bit_equal, on_ranks, reference_backward, sgd
from tests.support.routers import ernie, tokens_per_expert

RATE = 0.03
BALANCED = {"optimizer": sgd, "moe_router_bias_update_rate": RATE, "device": "cpu"}


def imbalance(counts):
    return fmean((own.max() / own.double().mean()).item() for own in counts.values())


def biases(tensors):
    return {name: tensor for name, tensor in tensors.items() if name.endswith("e_score_correction_bias")}


def logprobs(out, rows):
    return out.logprobs


@pytest.mark.parametrize(
    "layout",
    [
        Layout(recompute=1, micro_batch_tokens=24),
        Layout(data=2, expert=2, zero=3, recompute=0.5),
        pytest.param(Layout(data=2, expert=2, pipeline=2, zero=0, micro_batch_tokens=24), marks=pytest.mark.slow),
        pytest.param(Layout(data=2, expert=2, tensor=2, sequence_parallel=True), marks=pytest.mark.slow),
        pytest.param(Layout(data=2, tensor=2, offload="parameters"), marks=pytest.mark.sweep),
        pytest.param(Layout(context=2, expert=2, recompute=1), marks=pytest.mark.slow),
        pytest.param(Layout(data=2, context=3, expert=2, zero=3), marks=pytest.mark.sweep),
        pytest.param(Layout(context=2, expert=2, tensor=2, sequence_parallel=True), marks=pytest.mark.sweep),
    ],
    ids=layout_id,
)
def test_every_layout_follows_the_sign_rule_on_the_whole_batchs_counts(layout):
    """With a single row, one data rank runs only a dummy micro-batch."""
    model, batches = tiny_mixture("deepseek_v3").double(), [ragged(), ragged((9,), seed=1), ragged(seed=2)]

    def train():
        engine = plait.Engine(model, layout=layout, precision="fp64", **BALANCED)
        return [engine.step(batch) for batch in batches], engine.full_state_dict()

    results, weights = on_ranks(layout.ranks, train)
    reference = copy.deepcopy(model)
    optimizer = sgd(list(reference.named_parameters()))
    for batch, result in zip(batches, results, strict=True):
        with force_fp64(torch.float64):
            counts = tokens_per_expert(reference, batch)
        optimizer.zero_grad()
        assert result.loss == pytest.approx(reference_backward(reference, batch), rel=1e-10)
        assert result.expert_imbalance == pytest.approx(imbalance(counts), rel=1e-12)
        optimizer.step()
        for name, own in counts.items():
            bias = reference.get_submodule(name.replace("experts", "gate")).e_score_correction_bias
            bias += RATE * (own.double().mean() - own).sign()
    assert len(biases(weights)) == 2
    torch.testing.assert_close(biases(weights), biases(reference.state_dict()), rtol=0, atol=1e-15)


GEMMA4 = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 10, "head_dim": 6}
GEMMA4 |= {"global_head_dim": 6, "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 97}


@pytest.mark.parametrize(
    ("family", "settings", "layout"),
    [
        ("mixtral", {}, Layout()),
        ("phimoe", {"num_local_experts": 4, "router_jitter_noise": 0.0}, Layout(recompute=1)),
        pytest.param("gemma4_text", GEMMA4, Layout(tensor=2, sequence_parallel=True), marks=pytest.mark.sweep),
        pytest.param(
            "gemma4_text", GEMMA4, Layout(context=2, tensor=2, sequence_parallel=True), marks=pytest.mark.sweep
        ),
    ],
)
def test_padding_is_not_counted(family, settings, layout):
    """PhiMoE's router takes no top-k, and Gemma's sees only a shard of each sequence."""
    model, batch = tiny(family, **settings).eval(), ragged((23, 21, 17))
    padded = batch | {"position_ids": torch.arange(23).expand(3, -1) + 2}  # these keep the rows from being packed

    def step():
        return plait.Engine(model, layout=layout, optimizer=sgd, dropout=False, device="cpu").step(padded)

    assert on_ranks(layout.ranks, step).expert_imbalance == pytest.approx(imbalance(tokens_per_expert(model, batch)))


def test_a_dense_model_has_no_imbalance():
    assert plait.Engine(tiny("llama"), optimizer=sgd, device="cpu").step(ragged()).expert_imbalance is None


@pytest.mark.parametrize(("family", "lack"), [("gpt_oss", "no such bias"), ("llama", "no routers")])
def test_a_model_without_a_selection_bias_is_refused_before_its_weights_load(family, lack):
    """gpt-oss's routers have a bias, but one that is trained."""
    model = tiny(family) if family == "llama" else tiny_mixture(family)
    with (
        mock.patch("plait.engine.engine.build") as build,
        pytest.raises(plait.Refusal, match=f"has {lack}. Set it to 0"),
    ):
        plait.Engine(model, **BALANCED)
    assert not build.called


@pytest.mark.parametrize("rate", [-0.1, float("nan"), "0.1"])
def test_a_rate_that_is_no_step_size_is_refused(rate):
    with pytest.raises(plait.Refusal, match="it takes a step size"):
        plait.Engine("unread", moe_router_bias_update_rate=rate)


def test_only_an_update_moves_the_bias_and_one_that_fails_cannot_be_rolled_back():
    engine = plait.Engine(tiny_mixture("deepseek_v3", torch.float32), **BALANCED)
    before = copy.deepcopy(engine.full_state_dict())
    engine.evaluate(ragged())
    assert engine.step(ragged(), lambda out, rows: plait.Loss(out.logprobs.sum() * torch.inf, 1)).skipped
    assert_bit_equal(engine.full_state_dict(), before)
    savepoint = Savepoint(engine)
    with mock.patch.object(RouterBias, "update", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        engine.step(ragged())
    assert savepoint.roll_back() is None


def test_a_bias_that_transformers_would_round_stays_fp32_and_resumes_bit_for_bit(tmp_path):
    settings = {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8}
    tiny("minimax_m2", **settings).bfloat16().save_pretrained(tmp_path / "base")
    options = BALANCED | {"optimizer": adamw, "precision": "bf16", "moe_router_bias_update_rate": 0.001}
    engine, resumed = (plait.Engine(tmp_path / "base", **options) for _ in range(2))
    engine.step(ragged())
    engine.save(tmp_path / "checkpoint")
    engine.export(tmp_path / "export")
    exported = biases(load_file(tmp_path / "export/model.safetensors"))
    assert [own.abs().max().item() for own in exported.values()] == [torch.tensor(0.001).item()] * 3
    resumed.load(tmp_path / "checkpoint")
    assert resumed.step(ragged(seed=1)) == engine.step(ragged(seed=1))
    assert_bit_equal(resumed.full_state_dict(), engine.full_state_dict())


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param(Layout(data=2, expert=2, zero=3), marks=pytest.mark.slow),
        pytest.param(Layout(offload="parameters"), marks=pytest.mark.sweep),
    ],
    ids=layout_id,
)
def test_under_lora_the_bias_is_saved_and_exported_and_the_reference_keeps_its_own(layout, tmp_path):
    """ERNIE's bias is a parameter, which FSDP shards, and which a checkpoint would leave in the base's files."""
    ernie(base := tmp_path / "base")
    options = BALANCED | {"lora": {"rank": 2}, "precision": "bf16", "layout": layout}

    def train():
        engine = plait.Engine(base, **options)
        before = engine.score(ragged(), logprobs)
        engine.step(ragged())
        with engine.without_adapters():
            assert torch.equal(engine.score(ragged(), logprobs), before)
            engine.save(tmp_path / "checkpoint")
        engine.export(tmp_path / "export")
        (resumed := plait.Engine(base, **options)).load(tmp_path / "checkpoint")
        assert_bit_equal(resumed.full_state_dict(), engine.full_state_dict())
        with resumed.without_adapters():
            assert torch.equal(resumed.score(ragged(), logprobs), before)
        with pytest.raises(plait.Refusal, match="moe_router_bias_update_rate"):
            plait.Engine(base, **options | {"moe_router_bias_update_rate": 0}).load(tmp_path / "checkpoint")

    on_ranks(layout.ranks, train)
    export_checkpoint(tmp_path / "checkpoint", ExportTarget(tmp_path / "later", None, False))
    first, exported, later = (
        biases(load_file(tmp_path / name / "model.safetensors")) for name in ("base", "export", "later")
    )
    assert_bit_equal(exported, later)
    assert [(exported[name] - first[name]).abs().max().item() for name in first] == pytest.approx([RATE] * 3, abs=1e-5)
