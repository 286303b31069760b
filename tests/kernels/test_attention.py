"""Each variant of attention against eager attention, in fp64."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

import plait
from plait import Layout, fast_paths
from plait.fast_paths import FastPath
from plait.kernels import blockwise_attention, flash
from plait.kernels.attention import _attend_by_sequence
from tests.support.attention import VARIANTS, tiny_variant
from tests.support.batches import ragged
from tests.support.generation import GREEDY, new_tokens, prompts, reference_tokens
from tests.support.marks import sweep_except
from tests.support.models import tiny_config
from tests.support.parity import assert_parity

LENGTHS = [150, 1, 37, 37, 2]


def inputs(lengths, head_dim=6, value_dim=4):
    shapes = (6, head_dim), (2, head_dim), (2, value_dim)
    return [torch.randn(sum(lengths), *shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def attend(qkv, lengths, **options):
    return flash.attend(qkv, flash.CuSeqlens.of(lengths, torch.device("cpu")), 0.7, **options)


def eager(qkv, is_seen, softcap, sinks):
    query, key, value = (each.repeat_interleave(6 // each.shape[1], 1).transpose(0, 1) for each in qkv)
    scores = 0.7 * query @ key.mT
    scores = (softcap * (scores / softcap).tanh() if softcap else scores).masked_fill(~is_seen, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(is_seen), 1)], dim=-1)
    return (scores.softmax(-1)[..., : len(is_seen)] @ value).transpose(0, 1)


@pytest.mark.parametrize("mask", ["causal", "window", "own"])
@pytest.mark.parametrize(("softcap", "has_sinks"), [(None, False), (1.5, False), (None, True), (1.5, True)])
def test_blocks_give_the_values_and_gradients_of_a_full_score_matrix(mask, softcap, has_sinks):
    qkv = inputs(LENGTHS)
    sinks = torch.randn(6, dtype=torch.float64, requires_grad=True) if has_sinks else None
    sequences = torch.arange(len(LENGTHS)).repeat_interleave(torch.tensor(LENGTHS))
    together = sequences[:, None] == sequences
    own = together.tril() | (torch.rand(together.shape) < 0.3)
    is_seen, options = {
        "causal": (together.tril(), {}),
        "window": (together.tril().triu(-19), {"window": 20}),
        "own": (together & own, {"mask": lambda queries, keys: own[queries, keys]}),
    }[mask]
    outputs = attend(qkv, LENGTHS, softcap=softcap, sinks=sinks, **options), eager(qkv, is_seen, softcap, sinks)
    leaves, grad_output = qkv + [sinks] * has_sinks, torch.randn_like(outputs[0])
    actual, expected = ([output, *torch.autograd.grad(output, leaves, grad_output)] for output in outputs)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize(("value_dim", "window"), [(6, None), (4, None), (6, 20)], ids=["fused", "blocks", "window"])
def test_queries_that_follow_a_prefix_of_keys(value_dim, window):
    qkv, sequences = inputs(LENGTHS, value_dim=value_dim), torch.arange(5).repeat_interleave(torch.tensor(LENGTHS))
    is_seen = (sequences[:, None] == sequences).tril().triu(1 - (window or 999))
    outputs = attend([qkv[0][140:], *qkv[1:]], LENGTHS, window=window), eager(qkv, is_seen, None, None)[140:]
    grad_output = torch.randn_like(outputs[0])
    actual, expected = ([output, *torch.autograd.grad(output, qkv, grad_output)] for output in outputs)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-12)


def test_blocks_drop_their_share_of_weights_independently():
    length, rate = 200, 0.25
    query, key, _ = inputs([length])
    identity = torch.eye(length, dtype=torch.float64)[:, None].expand(-1, 2, -1)
    whole, first, second = (attend([query, key, identity], [length], dropout=own) for own in (0.0, rate, rate))
    is_dropped, is_seen = first == 0, whole > 0
    assert is_dropped[is_seen].float().mean() == pytest.approx(rate, abs=0.01)
    for other in (second == 0, *((is_dropped & is_seen).roll(1, dim) for dim in range(3))):
        assert (is_dropped & other)[is_seen].float().mean() == pytest.approx(rate**2, abs=0.005)
    torch.testing.assert_close(first[~is_dropped], whole[~is_dropped] / (1 - rate))


def test_backward_drops_what_forward_has_dropped(monkeypatch):
    monkeypatch.setitem(blockwise_attention._MAX_QUERIES, "cpu", 4)

    def dropping(sinks, *qkv):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return attend(qkv, [7, 3], window=5, softcap=2.0, sinks=sinks, dropout=0.4)

    sinks = torch.randn(6, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(dropping, [sinks, *inputs([7, 3])], fast_mode=True)


@pytest.mark.parametrize("variant", sweep_except(VARIANTS, "sinks", "chunks", "shared keys"))
def test_a_variant_trains_and_generates_with_varlen_attention(variant):
    model, batch = tiny_variant(variant, torch.float64), ragged()
    with fast_paths.recording() as record:
        assert_parity(model, [Layout(recompute=0.5)], batch)
    assert FastPath.ATTENTION_BY_ROW in record.ran
    engine = plait.Engine(model, precision="fp64", device="cpu")
    assert new_tokens(engine, prompts(), **GREEDY) == reference_tokens(model, prompts(), **GREEDY)


@pytest.mark.parametrize("variant", sweep_except(["sinks", "soft cap", "chunks"], "sinks"))
def test_rows_with_their_own_positions(variant):
    batch = ragged()
    batch["position_ids"] = 2 * torch.arange(batch["input_ids"].shape[1]).expand_as(batch["input_ids"])
    assert_parity(tiny_variant(variant, torch.float64), [Layout()], batch)


@pytest.mark.parametrize(("wrapper", "text"), [("paligemma", "gemma2"), ("gemma3", "gemma3_text")])
def test_token_types_that_let_tokens_see_later_ones(wrapper, text):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 8, "patch_size": 4, "model_type": "siglip_vision_model"}
    config = AutoConfig.for_model(wrapper, text_config=tiny_config(text), vision_config=vision)
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.float64, attn_implementation="eager")
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("language_model" in name)
    batch = ragged()
    is_prefix = torch.arange(batch["input_ids"].shape[1]) < 3
    batch["token_type_ids"] = (is_prefix ^ (wrapper == "paligemma")).long().expand_as(batch["input_ids"])
    with fast_paths.recording() as record:
        assert_parity(model, [Layout()], batch)
    assert FastPath.ATTENTION_BY_ROW in record.ran


@pytest.mark.parametrize("length", [97, 150, 512])
def test_the_cpus_blocks_of_queries_give_one_causal_call(length):
    lengths = [5, length, length, 1]
    qkv, wholes = inputs(lengths, value_dim=6), []
    for row in zip(*(states.transpose(0, 1)[None].split(lengths, dim=2) for states in qkv), strict=True):
        wholes.append(
            torch.nn.functional.scaled_dot_product_attention(*row, is_causal=True, scale=0.7, enable_gqa=True)
        )
    outputs = _attend_by_sequence(qkv, lengths, 0.7, 0.0), torch.cat(wholes, dim=2)[0].transpose(0, 1)
    results = [[each, *torch.autograd.grad(each.sin().sum(), qkv)] for each in outputs]
    torch.testing.assert_close(*results, rtol=0, atol=1e-12)
