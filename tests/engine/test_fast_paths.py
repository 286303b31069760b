"""Packing and the chunked head are on by default, probed, and never change a number."""

import copy
import logging

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, GPT2LMHeadModel

import plait
from plait import Layout
from plait.data.batch import Batch, InputLimits
from plait.data.packing import Packing, PackingMode, collate
from plait.kernels import lm_head
from plait.resolve.auto_layout import choose_layout
from plait.resolve.memory.stats import ModelStats
from plait.resolve.memory.workload import Workload
from tests.support.batches import LENGTHS, ragged
from tests.support.models import FAMILIES, tiny, tiny_config
from tests.support.parity import adamw, assert_parity, cross_entropy, measure_reference, measure_row_by_row, sgd


def logprobs(out, rows):
    return out.logprobs


def watched(model, glob, **options):
    """An engine, and the list of the input shapes that some of its modules get."""
    shapes = []

    def watch(module):
        module.register_forward_pre_hook(lambda _, args: shapes.append(tuple(args[0].shape)))
        return module

    engine = plait.Engine(model, optimizer=sgd, plan=lambda plan: plan[glob].replace(watch), device="cpu", **options)
    shapes.clear()
    return engine, shapes


@pytest.mark.parametrize("family", FAMILIES)
def test_every_fast_path_is_on_and_rows_do_not_see_each_other(family, caplog):
    with caplog.at_level(logging.WARNING, "plait"):
        engine = plait.Engine(tiny(family, torch.float64), precision="fp64", device="cpu")
    assert caplog.text == ""
    batch = ragged()
    before = engine.score(batch, logprobs)
    batch["input_ids"][3, :9] = 5
    changes = (engine.score(batch, logprobs) - before).abs().amax(-1)
    assert (changes > 1e-12).tolist() == [row == 3 for row in range(7)]


def test_the_body_sees_no_padding_and_keeps_to_its_budget():
    engine, shapes = watched(tiny(), "transformer.wte", layout=Layout(micro_batch_tokens=30))
    engine.step(ragged())
    assert sum(batch_size * length for batch_size, length in shapes) == sum(LENGTHS)
    assert sorted(length for _, length in shapes)[-2:] == [30, 31]


def test_the_head_runs_in_chunks_and_only_at_targets(monkeypatch):
    monkeypatch.setitem(lm_head._CHUNK_LOGITS, "cpu", 97 * 64)
    engine, shapes = watched(tiny(), "lm_head")
    result = engine.step(ragged((60, 50, 61, 55, 47)))
    assert sum(tokens for _, tokens, _ in shapes) == result.count
    assert max(tokens for _, tokens, _ in shapes) <= 64


def test_the_optimizer_and_the_activation_are_fused_unless_the_user_chose():
    engine = plait.Engine(tiny(), optimizer=adamw, device="cpu")
    assert engine.optimizer.param_groups[0]["fused"]
    assert "transformer.h.*.mlp.act  replace(fused_gelu)" in str(engine.plan)
    chosen = plait.Engine(tiny(), optimizer=lambda named: torch.optim.AdamW(named, foreach=True), device="cpu")
    assert not chosen.optimizer.param_groups[0]["fused"]


class LooksBack(torch.nn.Module):
    """Mixes in the token before, which in a packed sequence would be another row's."""

    def __init__(self, mlp):
        super().__init__()
        self.mlp = mlp

    def forward(self, hidden):
        return self.mlp(hidden + torch.nn.functional.pad(hidden, (0, 0, 1, -1)))


def test_a_replacement_that_would_leak_is_not_packed(caplog):
    model, batch = tiny("gpt2", torch.float64, n_layer=5), ragged()
    edited = copy.deepcopy(model)
    edited.transformer.h[4].mlp = LooksBack(edited.transformer.h[4].mlp)
    expected = measure_reference(edited, batch)
    expected.gradients = {name.replace("mlp.mlp", "mlp"): value for name, value in expected.gradients.items()}
    with caplog.at_level(logging.WARNING, "plait"):
        assert_parity(
            model,
            [Layout()],
            batch,
            expected=expected,
            plan=lambda plan: plan["transformer.h.4.mlp"].replace(LooksBack),
        )
    assert "rows run one to a sequence" in caplog.text


@pytest.mark.parametrize("surgery", ["module", "hook"])
def test_a_built_model_that_its_config_does_not_describe_runs_the_stock_path(surgery, caplog):
    model = tiny("gpt2", torch.float64)
    if surgery == "module":
        model.transformer.h[1].mlp = LooksBack(model.transformer.h[1].mlp)
    else:
        model.transformer.h[1].mlp.register_forward_hook(lambda module, args, output: output.cumsum(1))
    with caplog.at_level(logging.WARNING, "plait"):
        assert_parity(model, [Layout()], ragged())
    assert "transformer.h.1.mlp isn't as the config builds it" in caplog.text


class SmoothedLogits(GPT2LMHeadModel):
    def forward(self, input_ids=None, **kwargs):
        output = super().forward(input_ids, **kwargs)
        output.logits = output.logits + 0.1 * torch.nn.functional.one_hot(input_ids, self.config.vocab_size)
        return output


def test_a_head_that_needs_more_than_the_hidden_state_is_not_chunked(caplog):
    model = tiny("gpt2", torch.float64)
    model.__class__ = SmoothedLogits
    with caplog.at_level(logging.WARNING, "plait"):
        assert_parity(model, [Layout()], ragged())
    assert "head can't be run in chunks" in caplog.text


def test_a_recurrent_layer_with_a_scan_of_its_own_is_not_packed():
    model = tiny("minimax", head_dim=4, num_local_experts=2, block_size=8)
    assert_parity(model, [Layout(data=2, zero=3)], ragged(), expected=measure_row_by_row(model, ragged()))


def test_attention_that_is_causal_only_under_a_padding_mask_is_not_trusted():
    sizes = {"d_model": 24, "decoder_layers": 2, "decoder_attention_heads": 3, "decoder_ffn_dim": 38, "dropout": 0.0}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("bigbird_pegasus", vocab_size=97, **sizes))
    batch = ragged((9, 9))
    assert_parity(model, [Layout()], batch, expected=measure_row_by_row(model, batch))


def test_attention_scaled_by_the_place_in_the_packed_sequence_is_not_packed():
    sizes = {"head_dim": 4, "intermediate_size_mlp": 38, "num_local_experts": 2, "no_rope_layers": [1, 0, 1]}
    model = tiny("llama4_text", floor_scale=8, attn_scale=1.0, **sizes)
    assert_parity(model, [Layout()], ragged(), expected=measure_row_by_row(model, ragged()))


def test_a_long_row_does_not_switch_its_neighbours_rotary_table():
    rope = {
        "rope_type": "longrope",
        "short_factor": [1.0, 1.1],
        "long_factor": [3.0, 5.0],
        "rope_theta": 100.0,
    }
    model = tiny("phi3", rope_parameters=rope, original_max_position_embeddings=20)
    for ranks in (1, 2):
        assert_parity(model, [Layout(data=ranks)], ragged(), expected=measure_row_by_row(model, ragged()))


@pytest.mark.parametrize("family", ["gpt2", "gpt_neo", "mistral"])
@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_left_padding_does_not_move_a_rows_positions(family, dtype):
    model, batch = tiny(family, torch.float64), ragged(left=True)
    batch["attention_mask"] = batch["attention_mask"].to(dtype)
    assert_parity(model, [Layout()], batch, expected=measure_reference(model, ragged()))


@pytest.mark.parametrize("family", ["gpt2", "gpt_neo", "mistral"])
def test_positions_and_token_types_of_the_users_own(family):
    batch = ragged() | {"position_ids": 2 * torch.arange(31)[None]}
    if family != "mistral":
        batch["token_type_ids"] = torch.randint(3, (7, 31))
    assert_parity(tiny(family, torch.float64), [Layout()], batch)


@pytest.mark.parametrize("family", ["gpt_neo", "mistral"])
def test_rows_that_the_collator_has_already_packed_stay_apart(family):
    model, padded = tiny(family, torch.float64), ragged()
    real = padded["attention_mask"].bool()
    packed = {key: padded[key][real][None] for key in ("input_ids", "labels")}
    packed["position_ids"] = torch.cat([torch.arange(length) for length in LENGTHS])[None]
    assert_parity(model, [Layout(data=2, micro_batch_tokens=32)], packed, expected=measure_reference(model, padded))
    assert_parity(model, [Layout()], packed, cross_entropy, expected=measure_reference(model, padded))


@pytest.mark.parametrize("arrangement", PackingMode)
def test_micro_batches_keep_to_the_multiples_that_a_layout_dictates(arrangement):
    packing = Packing(arrangement, budget=64, batch_multiple=2)
    given = ragged()
    batch = Batch(given, InputLimits(97))
    bundles = packing.micro_batches(packing.split(batch, 1)[0])
    seen = []
    for bundle in bundles:
        micro = collate(batch, bundle, packing, torch.device("cpu"))
        batch_size, length = micro.inputs["input_ids"].shape
        assert batch_size % 2 == 0
        assert [sum(lengths) for lengths in micro.segment_lengths] == [length] * batch_size
        in_rows = given["input_ids"][micro.indices].flatten()
        assert torch.equal(micro.inputs["input_ids"].flatten()[micro.tokens.on_device], in_rows[micro.token_indices])
        assert torch.equal(micro.targets, given["labels"][micro.indices].flatten()[micro.target_indices])
        seen += micro.indices
    assert sorted(seen) == list(range(7))


def test_ranks_get_about_equal_work():
    lengths = torch.randint(5, 60, (32,)).tolist()
    shares = Packing(PackingMode.PACKED, budget=64).split(Batch(ragged(lengths), InputLimits(97)), 4)
    loads = [sum(bundle.tokens for bundle in share) for share in shares]
    assert sum(loads) == sum(lengths)
    assert max(loads) < 1.03 * sum(loads) / 4


@pytest.mark.parametrize(("rounds_frozen", "tokens"), [(False, 4096), (True, 8192)])
def test_frozen_weights_without_masters_leave_room_for_longer_micro_batches(rounds_frozen, tokens):
    """Of 64 usable GiB the weights take 41 or 14, and 4,096 tokens keep 18."""
    sizes = {"hidden_size": 4224, "intermediate_size": 14336, "num_hidden_layers": 32}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(tiny_config("llama", **sizes)).requires_grad_(False)
    gathered = Layout(zero=0)  # stage 3 would make room in another way
    model.config.dtype = torch.bfloat16
    anatomy = ModelStats(model, torch.bfloat16, "cuda", Workload(is_pretrained=rounds_frozen))
    layout = choose_layout(gathered, anatomy, 80 * 2**30)
    assert (layout.recompute, layout.micro_batch_tokens) == (0, tokens)


def test_running_out_of_memory_names_the_settings_that_help():
    def too_large(module, args):
        raise torch.OutOfMemoryError

    engine = plait.Engine(tiny(), optimizer=sgd, device="cpu")
    engine._model.root.register_forward_pre_hook(too_large)
    with pytest.raises(torch.OutOfMemoryError, match=r"layout\.micro_batch_tokens"):
        engine.step(ragged())
