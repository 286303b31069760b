"""The weights that reach a stand-in for vLLM, and the correction for what it samples."""

from math import exp

import pytest
import torch
from safetensors.torch import load_file

import plait
from plait.config.recipe import RolloutSection
from plait.engine.export.stream import WeightStream
from plait.training.rl.vllm import patches
from plait.training.rl.vllm.client import Client
from plait.training.rl.vllm.rollouts import importance_weights
from plait.training.rl.vllm.transfer import Arrivals, Transfer
from tests.support.batches import ragged
from tests.support.mixtures import tiny_mixture
from tests.support.models import tiny
from tests.support.parity import adamw, assert_bit_equal, on_ranks
from tests.support.vision import vision_model
from tests.support.vllm_server import serving

BOUND = 4096
MODELS = {
    "llama": lambda: tiny("llama", torch.bfloat16),
    "wide": lambda: tiny("llama", torch.bfloat16, hidden_size=64, num_attention_heads=4, intermediate_size=64),
    "mixtral": lambda: tiny_mixture("mixtral", torch.bfloat16),
    "deepseek_v3": lambda: tiny_mixture("deepseek_v3", torch.float32),
    "gemma3": lambda: vision_model("gemma3", torch.float32),
    "gpt2": tiny,
}
ATTENTION = {"targets": ["q_proj", "v_proj"]}


def train_and_send(url, folder, scratch, layout, options):
    engine = plait.Engine(folder, layout=plait.Layout(**layout), optimizer=adamw, **options)
    stream, sent, transfer = WeightStream(engine), [], None
    if engine.rank == 0:
        transfer = Transfer(Client(RolloutSection(server=url)), scratch / "patches", BOUND)

    def write(key, tensor, may_change=True):
        sent.append(key)
        transfer.writer.add(key, tensor, may_change)

    for fixed in (lambda *given: write(*given, may_change=False), None):
        sent.clear()
        engine.step(ragged())
        stream.send(write, fixed)
        if transfer:
            transfer.apply()
    engine.export(scratch / "export", merge=True)
    return sent


def case(model, layout, options, changing, *marks):
    return pytest.param(model, layout, options, changing, marks=marks, id="-".join([model, *layout, *options]))


@pytest.mark.parametrize(
    ("model", "layout", "options", "changing"),
    [
        case("llama", {}, {"freeze": "*.mlp.*"}, ("self_attn", "norm", "embed_tokens")),
        case("wide", {}, {"lora": ATTENTION | {"dora": True}, "quantize": "nf4"}, ("q_proj.weight", "v_proj.weight")),
        case("gemma3", {}, {"images": False}, ("language_model",)),
        case("mixtral", {"data": 2, "expert": 2}, {}, ("",), pytest.mark.slow),
        case("mixtral", {"tensor": 2}, {"lora": {}}, ("self_attn", "block_sparse_moe"), pytest.mark.sweep),
        case("gpt2", {"tensor": 2, "pipeline": 2}, {"lora": {}}, (".c_",), pytest.mark.sweep),
        case("llama", {"context": 2, "zero": 3}, {}, ("",), pytest.mark.sweep),
        case(
            "deepseek_v3",
            {},
            {"lora": {"targets": ["o_proj"]}, "moe_router_bias_update_rate": 0.1},
            ("o_proj", "e_score_correction_bias"),
            pytest.mark.sweep,
        ),
    ],
)
def test_the_server_gets_the_merged_export_in_bounded_parts(model, layout, options, changing, tmp_path):
    MODELS[model]().save_pretrained(folder := tmp_path / "model")
    with serving(folder) as server:
        sent = on_ranks(plait.Layout(**layout).ranks, train_and_send, server.url, folder, tmp_path, layout, options)
    assert_bit_equal(server.weights, load_file(tmp_path / "export/model.safetensors"))
    assert all(any(part in key for part in changing) for key in sent)
    assert all(any(part in key for key in sent) for part in changing)
    assert max(size for size, _ in server.files) <= BOUND < max(tensor.nbytes for tensor in server.weights.values())
    assert not list((tmp_path / "patches").iterdir())


def test_only_changed_values_are_written_with_a_marker_in_each_of_their_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(patches, "_SLICE", 8)
    writer, weight = patches.PatchWriter(tmp_path, BOUND), torch.zeros(5, 4, dtype=torch.bfloat16)
    writer.add("weight", weight)
    writer.take()
    weight.view(-1)[[1, 2, 9, 19]] = 1
    writer.add("weight", weight)
    (markers,), (values,), keys = writer.take()
    assert keys == ["weight"]
    assert (load_file(markers)["0.indices"].tolist(), load_file(values)["0.indices"].tolist()) == (
        [2, 9, 19],
        [1, 2, 9, 19],
    )
    assert load_file(markers)["0.values"].isnan().all()
    writer.add("weight", weight)
    assert writer.take() == ([], [], [])


def test_checksums_are_matched_across_vllms_names():
    theirs = {
        "model.layers.0.self_attn.q_proj.weight": "language_model.model.layers.0.self_attn.qkv_proj.weight",
        "model.layers.0.mlp.experts.3.up_proj.weight": "language_model.model.layers.0.mlp.experts.w13_weight",
        "model.layers.1.mlp.gate.weight": "language_model.model.layers.1.mlp.gate.weight",
        "model.layers.1.mlp.gate.bias": "language_model.model.layers.1.mlp.experts.e_score_correction_bias",
        "model.norm.weight": "language_model.model.norm.weight",
    }
    names = [*theirs.values(), "audio_tower.layers.0.self_attn.q_proj.weight"]

    def checksums(changed, replicas=(0, 1)):
        return {f"dp{dp}:pp0:pcp0:tp0:{own}": str(own in changed and dp in replicas) for own in names for dp in (0, 1)}

    arrivals, before = Arrivals(theirs, checksums(()), checksums(theirs.values())), checksums(())
    for key, name in theirs.items():
        assert arrivals.missing([key], before, checksums([name])) == []
        assert arrivals.missing(theirs, before, checksums(set(names) - {name})) == [key]
        assert arrivals.missing([key], before, checksums([name], replicas=[0])) == [key]


@pytest.mark.parametrize(
    ("settings", "expected", "modified"),
    [
        ({"mode": "sequence_mask"}, [[0, 0, 0], [exp(-0.8), exp(-0.8), 0]], 3),
        ({"mode": "sequence_truncate", "clip_min": 0.5}, [[3, 3, 3], [0.5, 0.5, 0]], 5),
        ({}, [[3, 1, exp(-0.1)], [exp(-1), exp(0.2), 0]], 1),
        ({"mode": "token_mask", "clip_min": 0.5, "clip_max": None}, [[exp(2), 1, exp(-0.1)], [0, exp(0.2), 0]], 1),
        ({"correction": False}, [[1, 1, 1], [1, 1, 1]], None),
    ],
)
def test_importance_weights(settings, expected, modified):
    section = RolloutSection(**{f"vllm_importance_sampling_{key}": value for key, value in settings.items()})
    differences, mask = torch.tensor([[2, 0, -0.1], [-1, 0.2, 9]]), torch.tensor([[1, 1, 1], [1, 1, 0]]).bool()
    weights, metrics = importance_weights((differences - 10).requires_grad_(), torch.full((2, 3), -10.0), mask, section)
    torch.testing.assert_close(weights, torch.tensor(expected, dtype=torch.float32))
    assert not weights.requires_grad
    assert metrics["sampling/logp_difference"].item() == pytest.approx(3.3)
    assert metrics.get("sampling/modified_share") == modified
