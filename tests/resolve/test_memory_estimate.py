"""The estimate of memory, against the tensors that a step really holds."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM

from plait import Layout
from plait.data.batch import Batch, InputLimits
from plait.data.packing import Packing, PackingMode
from plait.engine.config import EngineConfig
from plait.models.structure import count_parameters
from plait.resolve.auto_layout import PRECISIONS, choose_layout, warn_if_too_large
from plait.resolve.memory import mixers
from plait.resolve.memory.counts import sum_counts
from plait.resolve.memory.peak import estimate_peak_memory
from plait.resolve.memory.stats import ModelStats
from plait.resolve.memory.workload import BatchStats, Workload, estimate_micro_batches, num_batch_shards
from tests.support.attention import LATENT
from tests.support.hybrids import HYBRIDS
from tests.support.live_bytes import peak_of_a_step
from tests.support.marks import sweep_except
from tests.support.models import FAMILIES, tiny, tiny_config
from tests.support.parity import on_ranks

ROWS, LENGTH = 8, 48
SIZES = {"hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 4, "vocab_size": 700}
OWN_SIZES = {
    "gemma2": {"layer_types": None},
    "gpt_oss": {"head_dim": 16, "num_local_experts": 3, "num_experts_per_tok": 2},
    "deepseek_v3": LATENT | {"qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32},
}

CASES = {
    "one rank": ("llama", Layout(), {}),
    "zero 0": ("llama", Layout(data=2, zero=0), {}),
    "zero 1": ("gpt2", Layout(data=2, zero=1), {}),
    "zero 2": ("qwen3", Layout(data=2, zero=2), {}),
    "zero 3 and recompute": ("llama", Layout(data=2, zero=3, recompute=1), {}),
    "tensor": ("gpt_neox", Layout(tensor=2), {}),
    "sequence": ("llama", Layout(tensor=2, sequence_parallel=True), {}),
    "2d": ("llama", Layout(tensor=4, tensor_mode="2d"), {}),
    "1f1b": ("mistral", Layout(pipeline=2), {}),
    "gpipe": ("mistral", Layout(pipeline=2, pipeline_schedule="gpipe"), {}),
    "interleaved": ("mistral", Layout(pipeline=2, pipeline_schedule="interleaved"), {}),
    "zero-bubble": ("mistral", Layout(pipeline=2, pipeline_schedule="zero-bubble"), {}),
    "offload": ("llama", Layout(offload="parameters"), {}),
    "experts": ("mixtral", Layout(), {}),
    "soft caps": ("gemma2", Layout(), {}),
    "sinks": ("gpt_oss", Layout(), {}),
    "latent attention": ("deepseek_v3", Layout(), {}),
    "eager attention": ("gptj", Layout(), {}),
    "lora": ("llama", Layout(), {"lora": {"rank": 4}}),
    "bf16": ("llama", Layout(data=2, zero=3), {"precision": "bf16"}),
}


def live_and_estimated(folder, layout, options, rows=ROWS, length=LENGTH, workload=None):
    config = EngineConfig(model=folder, layout=layout, device="cpu", **{"optimizer": torch.optim.Adam} | options)
    resolved = config.resolve(workload)
    batch = {"input_ids": torch.arange(rows * length).view(rows, length) % resolved.stats.model.config.vocab_size}
    engine, live = peak_of_a_step(config, resolved, batch)
    peak = torch.tensor(live)
    torch.distributed.all_reduce(peak, torch.distributed.ReduceOp.MAX)
    memory = estimate_peak_memory(
        resolved.stats, engine.layout, estimate_micro_batches(BatchStats(rows, length, length), engine.layout)
    )
    return peak.item(), sum(memory.tensors) + memory.host


@pytest.mark.parametrize("case", sweep_except(CASES, "one rank", "zero 3 and recompute", "sequence", "1f1b"))
def test_the_estimate_is_near_the_bytes_of_live_tensors(case, tmp_path):
    family, layout, options = CASES[case]
    tiny(family, **SIZES | OWN_SIZES.get(family, {})).save_pretrained(tmp_path)
    layout = replace(layout, micro_batch_tokens=2 * LENGTH)
    live, estimated = on_ranks(layout.ranks, live_and_estimated, tmp_path, layout, options)
    assert estimated == pytest.approx(live, rel=0.15)


MIXTURE = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
"""Most of its weights are experts'."""
FINE_GRAINED = {"num_experts": 8, "num_experts_per_tok": 4, "moe_intermediate_size": 24, "vocab_size": 200}
"""Most of its activations are the experts' rows."""
EXPERT_CASES = {
    "grouped": (MIXTURE, Layout(), {}),
    "zero 0": (MIXTURE, Layout(data=2, expert=2, zero=0), {}),
    "zero 0 with copies": (MIXTURE, Layout(data=4, expert=2, zero=0), {}),
    "zero 1": (MIXTURE, Layout(data=2, expert=2, zero=1), {}),
    "zero 1 with shards": (MIXTURE, Layout(data=4, expert=2, zero=1), {}),
    "zero 2 with shards": (MIXTURE, Layout(data=4, expert=2, zero=2), {}),
    "zero 3 with shards": (MIXTURE, Layout(data=4, expert=2, zero=3, recompute=1), {}),
    "replicas": (MIXTURE, Layout(data=4, replicas=2, expert=2, zero=3), {}),
    "uneven": (MIXTURE | {"num_experts": 3}, Layout(data=2, expert=2, zero=3), {}),
    "sharded by rows": (MIXTURE | {"num_experts": 5}, Layout(data=4, zero=2), {}),
    "sharded by rows and spread": (MIXTURE | {"num_experts": 5}, Layout(data=4, expert=2, zero=3), {}),
    "padded": (MIXTURE | {"num_experts": 2, "moe_intermediate_size": 255}, Layout(data=4, zero=2), {}),
    "offload": (MIXTURE, Layout(data=2, expert=2, offload="parameters"), {}),
    "offloaded optimizer": (MIXTURE, Layout(data=2, expert=2, offload="optimizer"), {}),
    "tensor": (MIXTURE, Layout(data=2, expert=2, tensor=2), {}),
    "pipeline": (MIXTURE, Layout(data=2, expert=2, pipeline=2), {}),
    "bf16": (MIXTURE, Layout(data=2, expert=2, zero=3), {"precision": "bf16"}),
    "rows": (FINE_GRAINED, Layout(), {}),
    "dispatched rows": (FINE_GRAINED, Layout(data=2, expert=2), {}),
    "recomputed rows": (FINE_GRAINED, Layout(data=2, expert=2, recompute=1), {}),
    "rows and sequence": (FINE_GRAINED, Layout(data=2, expert=2, tensor=2, sequence_parallel=True), {}),
    "lora": (MIXTURE, Layout(), {"lora": {"rank": 16}}),
    "lora and tensor": (MIXTURE, Layout(data=2, expert=2, tensor=2), {"lora": {"rank": 16}}),
    "lora beside experts": (FINE_GRAINED, Layout(), {"lora": {"rank": 8, "experts": False}}),
    "lora and rows": (FINE_GRAINED, Layout(data=2, expert=2), {"lora": {"rank": 8}}),
}


@pytest.mark.parametrize("case", sweep_except(EXPERT_CASES, "zero 1", "dispatched rows"))
def test_the_estimate_is_near_for_a_mixture(case, tmp_path):
    sizes, layout, options = EXPERT_CASES[case]
    length = 4 * LENGTH if sizes is FINE_GRAINED else LENGTH
    tiny("qwen3_moe", **SIZES | sizes | {"max_position_embeddings": length}).save_pretrained(tmp_path)
    layout = replace(layout, micro_batch_tokens=(4 if sizes is FINE_GRAINED else 1) * length)
    live, estimated = on_ranks(layout.ranks, live_and_estimated, tmp_path, layout, options, ROWS, length)
    assert estimated == pytest.approx(live, rel=0.15)


LONG = 256
DELTA = HYBRIDS["qwen3_5_text"] | {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
SHARED_KEYS = {
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention", "full_attention"] * 3,
    "num_kv_shared_layers": 4,
    "head_dim": 16,
    "sliding_window": 64,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": SIZES["vocab_size"],
}
LONG_SIZES = {
    "qwen3_5_text": DELTA | {"num_hidden_layers": 4, "layer_types": ["linear_attention"] * 3 + ["full_attention"]},
    "kimi_linear": HYBRIDS["kimi_linear"] | {"linear_head_dim": 32},
    "mamba2": HYBRIDS["mamba2"] | {"head_dim": 16, "state_size": 32, "chunk_size": 256},
    "mamba": {"state_size": 16, "intermediate_size": 96},
    "lfm2": {"num_hidden_layers": 4, "layer_types": ["conv"] * 3 + ["full_attention"]},
    "gemma4_text": SHARED_KEYS | {"global_head_dim": 32},
    "gemma3n_text": SHARED_KEYS | {"laurel_rank": 4, "activation_sparsity_pattern": [0.5] + [0.0] * 5},
    "gpt_oss": OWN_SIZES["gpt_oss"] | {"num_hidden_layers": 4, "sliding_window": 64},
}
LONG_CASES = {
    "delta rule": ("qwen3_5_text", Layout()),
    "delta rule and tensor": ("qwen3_5_text", Layout(tensor=2)),
    "delta rule and recompute": ("qwen3_5_text", Layout(recompute=1)),
    "delta rule and context": ("qwen3_5_text", Layout(context=2)),
    "delta rule and uneven context": ("qwen3_5_text", Layout(context=3)),
    "delta rule and more ranks than heads": ("qwen3_5_text", Layout(context=8)),
    "decay by channel and context": ("kimi_linear", Layout(context=3)),
    "mamba-2 and context": ("mamba2", Layout(context=4)),
    "mamba-1 and context": ("mamba", Layout(context=2)),
    "short convolution and context": ("lfm2", Layout(context=2)),
    "decay by channel": ("kimi_linear", Layout()),
    "mamba-2": ("mamba2", Layout()),
    "mamba-2 and tensor": ("mamba2", Layout(tensor=2)),
    "mamba-1": ("mamba", Layout()),
    "short convolution": ("lfm2", Layout()),
    "shared keys": ("gemma4_text", Layout()),
    "shared keys and recompute": ("gemma4_text", Layout(recompute=1)),
    "shared keys and pipeline": ("gemma4_text", Layout(pipeline=2, recompute=1)),
    "several streams": ("gemma3n_text", Layout()),
    "several streams and recompute": ("gemma3n_text", Layout(recompute=1)),
    "sinks": ("gpt_oss", Layout()),
    "sinks and recompute": ("gpt_oss", Layout(recompute=1)),
}


@pytest.mark.parametrize("case", sweep_except(LONG_CASES, "delta rule", "mamba-2"))
def test_the_estimate_is_near_where_activations_outweigh_the_weights(case, tmp_path):
    family, layout = LONG_CASES[case]
    sizes = {"hidden_size": 48, "intermediate_size": 128, "num_hidden_layers": 2, "max_position_embeddings": LONG}
    tiny(family, **SIZES | sizes | LONG_SIZES[family]).save_pretrained(tmp_path)
    layout = replace(layout, micro_batch_tokens=4 * LONG)
    live, estimated = on_ranks(layout.ranks, live_and_estimated, tmp_path, layout, {}, 4 * layout.pipeline, LONG)
    assert estimated == pytest.approx(live, rel=0.15)


@pytest.mark.parametrize("family", ["qwen3_5_text", "mamba2", "mamba"])
def test_the_makers_kernels_count_only_on_a_gpu_that_has_them(family, monkeypatch):
    model = on_meta(family, **{"hidden_size": 48, "num_hidden_layers": 2} | LONG_SIZES[family])

    def saved(device):
        return ModelStats(model, torch.bfloat16, device, Workload()).by_pipeline_rank(Layout())[0].blocks.saved_bytes

    in_torch, packages = {device: saved(device) for device in ("cpu", "cuda")}, mixers.installed_packages
    monkeypatch.setattr(mixers, "installed_packages", lambda module: dict.fromkeys(packages(module), True))
    assert saved("cpu") == in_torch["cpu"]
    assert saved("cuda") < in_torch["cuda"] / 2


def on_meta(family, **sizes):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(tiny_config(family, **sizes))


@pytest.mark.parametrize("family", FAMILIES)
def test_stages_hold_every_parameter_once_and_a_tied_table_twice(family):
    model = on_meta(family)
    stages = ModelStats(model, torch.float32, "cpu", Workload()).by_pipeline_rank(Layout(pipeline=2)).values()
    twice = model.get_input_embeddings().weight.numel() * model.config.tie_word_embeddings
    assert sum(sum_counts([own.blocks, own.root]).trained for own in stages) == count_parameters(model) + twice


def test_each_memory_option_saves_on_a_gpu():
    model = on_meta("mistral", hidden_size=3072, intermediate_size=8192, num_hidden_layers=24)
    stats, layout = ModelStats(model, PRECISIONS["bf16"], "cuda", Workload()), Layout(data=8, micro_batch_tokens=4096)
    changes = [{"zero": stage} for stage in range(4)] + [{"recompute": 0.5}, {"recompute": 1}]
    changes += [{"offload": "optimizer"}, {"offload": "parameters"}, {"tensor": 2}, {"sequence_parallel": True}]
    peaks = []
    for change in changes:
        layout = replace(layout, **change)
        peaks.append(
            estimate_peak_memory(stats, layout, estimate_micro_batches(BatchStats(64, 4096, 4096), layout)).peak
        )
    assert peaks == sorted(set(peaks), reverse=True)


@pytest.mark.parametrize("layout", [Layout(data=3), Layout(tensor=4, tensor_mode="2d")], ids=["data", "2d"])
@pytest.mark.parametrize("budget", [8, 40, 70, 1000])
def test_full_rows_are_counted_into_the_micro_batches_that_packing_makes(layout, budget):
    packing = Packing(PackingMode.PACKED, budget, batch_multiple=num_batch_shards(layout))
    shares = packing.split(Batch({"input_ids": torch.ones(11, 16).long()}, InputLimits(2)), layout.data_ranks)
    bundles = max(map(packing.micro_batches, shares), key=len)
    micro = estimate_micro_batches(BatchStats(11, 16, 16), replace(layout, micro_batch_tokens=budget))
    assert micro.number == len(bundles)
    assert micro.max_tokens == max(packing.length(packing.sequences(bundle)) for bundle in bundles)


def test_the_default_zero_stage_and_the_advice_count_expert_parallel(caplog):
    model = on_meta("mixtral", hidden_size=3072, intermediate_size=8192, num_hidden_layers=8, num_local_experts=8)
    stats = ModelStats(model, torch.bfloat16, "cuda", Workload(BatchStats(8, 1024, 1024)))
    assert [choose_layout(Layout(data=8, expert=size), stats, 40 * 2**30).zero for size in (1, 8)] == [3, 1]
    warn_if_too_large(Layout(data=8, zero=1, recompute=1, micro_batch_tokens=1024), stats, 20 * 2**30)
    assert "With layout.expert=8, it would need about" in caplog.text


def test_an_nn_sequential_gets_its_choices_from_the_same_estimate():
    with torch.device("meta"):
        model = nn.Sequential(*(layer for _ in range(16) for layer in (nn.Linear(8192, 8192), nn.ReLU())))
    stats = ModelStats(model, torch.float32, "cuda", Workload())
    assert stats.min_state_bytes == 16 * count_parameters(model)
    stages = [choose_layout(Layout(data=8), stats, gibibytes * 2**30).zero for gibibytes in (80, 16, 8)]
    assert stages == [1, 2, 3]
