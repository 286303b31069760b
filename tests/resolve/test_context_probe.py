"""The probe finds how a model's tokens can be sharded, also where only long rows would show a fault."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from plait import Layout, Refusal
from plait.data.packing import PackingMode
from plait.models.tiny import make_tiny_model
from plait.parallel.context.apply import ContextSplit
from plait.resolve.plan import default_plan
from plait.resolve.probe.probe import probe
from tests.support.batches import ragged
from tests.support.hybrids import hybrid
from tests.support.marks import slow_except
from tests.support.models import tiny, tiny_config
from tests.support.parity import assert_parity, assert_same, measure_engine, measure_row_by_row, on_ranks

CONTEXT = Layout(data=1, context=2, recompute=0)
SMALL = {"hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "vocab_size": 100}
SMALL |= {"intermediate_size": 24, "num_hidden_layers": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def on_meta(family, **settings):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings))


def probed(model, layout=CONTEXT, edit=lambda plan: None):
    plan = default_plan(model, layout, "cpu")
    edit(plan)
    return probe(model, plan, layout)


def test_a_temperature_that_begins_at_token_8192_keeps_rows_whole_and_unpacked():
    settings = SMALL | {"no_rope_layers": [1, 0], "moe_layers": [], "floor_scale": 8192}
    result = probed(on_meta("llama4_text", **settings))
    assert result.execution.packing is PackingMode.PADDED
    assert result.context == ContextSplit(False, frozenset({"Llama4TextAttention"}))
    assert "runs Llama4TextAttention on whole rows" in result.warnings[-1]
    assert probed(on_meta("llama4_text", **settings, attn_temperature_tuning=False)).context == ContextSplit()


def test_a_model_that_numbers_tokens_by_itself_still_attends_on_shards():
    model = on_meta("bart", d_model=32, decoder_layers=2, encoder_layers=2, decoder_attention_heads=4, vocab_size=100)
    assert probed(model).context == ContextSplit(shards_inputs=False, attends_on_shards=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings", "longest"),
    [
        ("deepseek_v4", {}, lambda config: max(config.compress_rates.values())),
        ("kolibri1_1", {}, lambda own: own.index_topk + own.index_num_local_tokens + own.index_num_sink_tokens),
        ("minimax_m3_vl_text", {}, lambda config: config.index_block_size * config.index_topk_blocks),
        ("inkling_text", {"log_scaling_n_floor": 128000}, lambda own: max(own.rel_extent, own.log_scaling_n_floor)),
    ],
)
def test_the_probes_rows_are_longer_than_what_sparse_attention_sees(family, settings, longest):
    if family not in CONFIG_MAPPING:
        pytest.skip("this version of transformers lacks it")
    model = on_meta(family, **settings)
    assert longest(model.config) > 100
    assert longest(make_tiny_model(model).config) < 13


class Shifted(nn.Module):
    """Each token gets some of the one before, as in RWKV."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, states):
        return self.inner(states + nn.functional.pad(states, (0, 0, 1, -1)))


def test_a_mixer_is_found_by_what_it_does():
    result = probed(tiny("llama"), edit=lambda plan: plan["model.layers.1.mlp"].replace(Shifted))
    assert result.context == ContextSplit(True, frozenset({"Shifted"}))


def test_a_block_that_mixes_tokens_by_itself_is_refused():
    class ShiftedBlock(Shifted):
        def forward(self, states, **others):
            return self.inner(states + nn.functional.pad(states, (0, 0, 1, -1)), **others)

    with pytest.raises(Refusal, match=r"layout.context=2 can't be used with this llama model.*Set layout.context=1"):
        probed(tiny("llama"), edit=lambda plan: plan["model.layers.1"].replace(ShiftedBlock))


@pytest.mark.slow
def test_sequence_parallel_goes_where_it_alone_breaks_gathered_rows():
    def sync_inside_attention(plan):
        attention = "transformer.h.1.attn.attention"
        for name in ("q_proj", "k_proj", "v_proj"):
            plan[f"{attention}.{name}"].split("weight", dim=0, heads=6).sync("input", "backward")
        plan[f"{attention}.out_proj"].split("weight", dim=1, heads=6).sync("output", "forward")

    layout = replace(CONTEXT, tensor=2, sequence_parallel=True)
    assert probed(tiny("gpt_neo"), layout).tensor.sequence_parallel
    assert probed(tiny("gpt_neo"), replace(layout, context=1), sync_inside_attention).tensor.sequence_parallel
    result = probed(tiny("gpt_neo"), layout, sync_inside_attention)
    assert result.tensor.regions
    assert not result.tensor.sequence_parallel
    assert any("Sequence parallel is off" in warning and "layout.context" in warning for warning in result.warnings)


@pytest.mark.parametrize("family", slow_except(["llama", "gpt_neo", "qwen3_5_text"], "llama", "gpt_neo"))
def test_padded_rows_with_their_own_positions(family):
    model = hybrid(family) if family == "qwen3_5_text" else tiny(family, torch.float64)
    batch = ragged((13, 6, 11, 3))
    batch["position_ids"] = (3 + 2 * torch.arange(13)) * batch["attention_mask"]
    assert_parity(model, [Layout(context=3)], batch)


@pytest.mark.slow
def test_phimoe_scales_its_table_by_the_whole_rows_length():
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": 16}
    rope |= {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "short_mscale": 1.0, "long_mscale": 1.5}
    config = AutoConfig.for_model("phimoe", **SMALL, num_local_experts=4, rope_parameters=rope, router_jitter_noise=0.0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float64, experts_implementation="eager").eval()
    batch = ragged((20, 9, 17))
    assert probed(model).context == ContextSplit()
    measured = on_ranks(2, lambda: measure_engine(model, CONTEXT, batch, precision="fp64", device="cpu", dropout=False))
    assert_same(measured, measure_row_by_row(model, batch), 1e-10)


@pytest.mark.slow
def test_a_prefix_that_sees_all_of_itself_is_refused():
    """Its mask follows from `token_type_ids`, which the probe's rows don't have."""
    vision = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    sizes = {"vision_config": vision, "text_config": SMALL | {"vocab_size": 128}, "projection_dim": 32}
    model, batch = AutoModelForImageTextToText.from_config(AutoConfig.for_model("paligemma", **sizes)), ragged()
    batch["token_type_ids"] = (torch.arange(batch["input_ids"].shape[1]) > 3).long().expand_as(batch["input_ids"])

    def step():
        with pytest.raises(Refusal, match=r"Leave that key out of the batch, or set layout.context=1"):
            measure_engine(model, CONTEXT, batch, device="cpu")

    on_ranks(2, step)


def test_gemma_3_takes_the_token_types_that_its_processor_gives_to_text():
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 8, "patch_size": 4, "model_type": "siglip_vision_model"}
    config = AutoConfig.for_model("gemma3", text_config=tiny_config("gemma3_text"), vision_config=vision)
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.float64, attn_implementation="eager")
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("language_model" in name)
    batch = ragged()
    assert_parity(model, [CONTEXT], batch | {"token_type_ids": torch.zeros_like(batch["input_ids"])})


class Delayed(nn.Module):
    """Adds its input of 100 tokens before, which no row of the probe reaches."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, states):
        return self.inner(states) + nn.functional.pad(states, (0, 0, 100, 0))[:, : states.shape[1]]


def test_a_replacement_that_mixes_distant_tokens_gets_whole_rows():
    name, model, batch = "model.layers.1.mlp.act_fn", tiny("llama", torch.float64), ragged((130, 40))
    edited = copy.deepcopy(model)
    edited.set_submodule(name, Delayed(edited.get_submodule(name)))
    options = {"plan": lambda plan: plan[name].replace(Delayed), "precision": "fp64", "device": "cpu"}
    measured = measure_engine(model, Layout(tile_tokens=64), batch, **options)
    assert_same(measured, measure_row_by_row(edited, batch), 1e-10)
    assert f"replacement of {name} works otherwise on long rows" in measured.warnings[0]

    def with_context():
        with pytest.raises(Refusal, match=r"works otherwise on long rows.*Set layout.context=1"):
            measure_engine(model, CONTEXT, batch, **options)

    on_ranks(2, with_context)
