"""What long rows cost a rank, which options they get, and the refusal of one that can't fit."""

import json
import re
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

import plait
from plait import Layout
from plait.data.dataset import Dataset, DatasetPart
from plait.data.store import TokenStore, TokenStoreWriter
from plait.distributed import memory
from plait.resolve.auto_layout import MAX_MEMORY_FRACTION, choose_layout
from plait.resolve.long_rows import LongestRow, longest_row
from plait.resolve.memory.peak import estimate_peak_memory
from plait.resolve.memory.stats import ModelStats
from plait.resolve.memory.workload import BatchStats, Workload, estimate_micro_batches
from tests.resolve.test_memory_estimate import FINE_GRAINED, LONG_SIZES, SIZES, live_and_estimated, on_meta
from tests.support.marks import sweep_except
from tests.support.models import tiny
from tests.support.parity import on_ranks
from tests.support.runs import small_run

GiB = 2**30
LENGTH = 1024
CASES = {
    "ulysses": ("llama", {"num_key_value_heads": 6}, Layout(context=2)),
    "ulysses and recompute": ("llama", {"num_key_value_heads": 6}, Layout(context=2, recompute=1)),
    "gathered keys": ("llama", {"num_key_value_heads": 1}, Layout(context=2, recompute=1)),
    "uneven heads": ("llama", {}, Layout(context=4, recompute=1)),
    "gathered attention": ("gptj", {}, Layout(context=2)),
    "experts on context ranks": ("qwen3_moe", FINE_GRAINED, Layout(context=2, expert=2)),
    "delta rule": ("qwen3_5_text", LONG_SIZES["qwen3_5_text"], Layout(context=2)),
    "tiles": ("llama", {}, Layout(tile_tokens=64)),
    "tiles and recompute": ("llama", {}, Layout(tile_tokens=64, recompute=1)),
    "tiled experts": ("qwen3_moe", FINE_GRAINED, Layout(tile_tokens=128, recompute=1)),
    "offload": ("llama", {}, Layout(tile_tokens=256, recompute=1, offload_activations=True)),
}


@pytest.mark.parametrize("case", sweep_except(CASES, "ulysses"))
def test_the_estimate_is_near_on_a_long_row(case, tmp_path):
    family, sizes, layout = CASES[case]
    tiny(family, **SIZES | sizes | {"vocab_size": 64, "max_position_embeddings": LENGTH}).save_pretrained(tmp_path)
    live, estimated = on_ranks(layout.ranks, live_and_estimated, tmp_path, layout, {}, 1, LENGTH)
    assert estimated == pytest.approx(live, rel=0.15)


@pytest.mark.parametrize(
    "recompute", [pytest.param(0, marks=pytest.mark.sweep), pytest.param(1, marks=pytest.mark.slow)]
)
def test_each_of_four_context_ranks_holds_about_a_quarter_of_the_activations(recompute, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 224, "num_attention_heads": 4, "num_key_value_heads": 1}
    tiny("llama", **sizes, head_dim=16, num_hidden_layers=2, max_position_embeddings=8192).save_pretrained(tmp_path)

    def activations(context):
        layout = Layout(context=context, recompute=recompute, tile_tokens=0)
        long, short = (on_ranks(context, live_and_estimated, tmp_path, layout, {}, 1, each)[0] for each in (8192, 8))
        return long - short

    assert activations(4) <= 0.35 * activations(1)


@cache
def llama_8b():
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
    return on_meta("llama", **sizes, num_attention_heads=32, num_key_value_heads=8, head_dim=128)


def with_a_row_of(length, device="cuda"):
    """The row lies beyond the sample, whose rows are short."""
    workload = Workload(BatchStats(8, 900, 500, 100), length, longest_place="rows.jsonl, line 7")
    return ModelStats(llama_8b(), torch.bfloat16, device, workload)


@pytest.mark.parametrize(
    ("length", "host", "chosen"),
    [
        (4000, 256, (0, False, False, False)),
        (50_000, 256, (1, False, False, False)),
        (72_000, 256, (1, True, False, False)),
        (200_000, 256, (1, True, True, False)),
        (200_000, 64, (1, True, True, True)),
        (200_000, 0, (1, True, False, True)),
    ],
)
def test_a_longer_row_gets_recompute_then_tiles_then_offload_then_recomputed_attention(length, host, chosen):
    layout = choose_layout(Layout(data=8), with_a_row_of(length), 80 * GiB, host * GiB)
    assert (
        layout.recompute,
        bool(layout.tile_tokens),
        layout.offload_activations,
        layout.recompute_attention,
    ) == chosen


def test_parameters_are_sharded_for_a_row_that_needs_their_room():
    lengths = 1_000_000, 3_200_000, 4_000_000
    layouts = [choose_layout(Layout(data=1, context=8), with_a_row_of(each), 80 * GiB) for each in lengths]
    assert [(each.zero, each.recompute_attention) for each in layouts] == [(2, False), (3, False), (3, True)]


def test_what_is_given_stays_and_the_cpu_never_offloads_activations():
    given = Layout(data=8, tile_tokens=0, offload_activations=False, recompute_attention=False)
    layout = choose_layout(given, with_a_row_of(200_000), 80 * GiB)
    assert (layout.tile_tokens, layout.offload_activations, layout.recompute_attention) == (0, False, False)
    on_cpu = choose_layout(Layout(data=8), with_a_row_of(200_000, "cpu"), 80 * GiB)
    assert (on_cpu.offload_activations, on_cpu.recompute_attention) == (False, False)
    assert choose_layout(Layout(data=8, offload_activations=True), with_a_row_of(900), 80 * GiB).recompute == 1


def test_a_script_that_gives_its_micro_batches_a_rows_length_gets_the_same_choices():
    stats = ModelStats(llama_8b(), torch.bfloat16, "cuda", Workload())
    layout = choose_layout(Layout(data=8, micro_batch_tokens=200_000), stats, 80 * GiB)
    assert (layout.recompute, layout.tile_tokens, layout.offload_activations) == (1, 4096, True)


def test_context_ranks_share_the_state_as_data_ranks_do_and_a_larger_micro_batch():
    stats = ModelStats(llama_8b(), torch.bfloat16, "cuda", Workload())
    plain, shared = (choose_layout(each, stats, 80 * GiB) for each in (Layout(data=8), Layout(data=2, context=4)))
    assert (shared.zero, shared.micro_batch_tokens) == (plain.zero, 4 * plain.micro_batch_tokens)


def test_the_longest_row_is_the_last_that_fits_device_and_host():
    stats = ModelStats(llama_8b(), torch.bfloat16, "cuda", Workload())
    layout = Layout(data=8, zero=3, recompute=1, tile_tokens=4096, offload_activations=True)

    def needs(length):
        return estimate_peak_memory(stats, layout, estimate_micro_batches(BatchStats(1, length, length), layout))

    most = longest_row(stats, layout, 80 * GiB)
    assert needs(most).peak <= MAX_MEMORY_FRACTION * 80 * GiB < needs(most + 1).peak
    # Each of the 32 blocks keeps its input and attention's output there.
    assert longest_row(stats, layout, 80 * GiB, 10 * GiB) == 9 * GiB // (32 * 2 * 4096 * 2)
    assert longest_row(stats, replace(layout, recompute_attention=True), 80 * GiB, 10 * GiB) == 9 * GiB // (
        32 * 4096 * 2
    )
    assert longest_row(stats, layout, GiB) == 0


def test_half_a_million_tokens_of_llama_8b_fit_one_gpu_with_a_large_host():
    stats = ModelStats(llama_8b(), torch.bfloat16, "cuda", Workload(BatchStats(1, 500_000, 500_000)))
    layout = choose_layout(Layout(data=1, offload="parameters"), stats, 80 * GiB, 512 * GiB)
    assert longest_row(stats, layout, 80 * GiB, 256 * GiB) < 500_000 < longest_row(stats, layout, 80 * GiB, 512 * GiB)


def check(length, given, memory=80 * GiB):
    stats = with_a_row_of(length)
    layout = choose_layout(given, stats, memory, 256 * GiB)
    return LongestRow(stats, given, layout, memory, 256 * GiB).check(may_refuse=True)


@pytest.mark.parametrize(
    ("length", "given", "advice"),
    [
        (100_000, Layout(data=8, recompute=0), r"It would fit with layout.recompute=1"),
        (1_200_000, Layout(data=8), r"It would fit with layout.data=2 layout.context=4\b"),
        (
            900_000,
            Layout(data=1, offload="parameters"),
            r"No layout of 1 rank .* fit \d such ranks, with layout.context=",
        ),
        (50_000, Layout(data=1, recompute=0), r"layout.offload=auto"),
    ],
)
def test_a_row_that_cannot_fit_is_refused_with_its_place_and_what_would_fit(length, given, advice):
    with pytest.raises(plait.Refusal, match=f"rows.jsonl, line 7: the row has {length:,} tokens.*{advice}") as refusal:
        check(length, given)
    for most in re.findall(r"data.max_length=(\d+)", str(refusal.value)):
        assert not check(int(most), given)


def test_a_row_that_no_layout_fits_into_the_given_device_memory_is_refused():
    given = Layout(data=8, zero=3, device_memory="24GiB")
    with pytest.raises(plait.Refusal, match=r"line 7: the row has 4,000,000 tokens, which is too many.*has 24.0 GiB"):
        check(4_000_000, replace(given, offload="parameters"), memory=2**50)


def test_a_narrow_miss_is_only_warned_of(caplog):
    given = Layout(data=8, zero=2, recompute=1, recompute_attention=False, tile_tokens=0, offload_activations=False)
    stats = with_a_row_of(900)
    assert check(round(1.3 * longest_row(stats, choose_layout(given, stats, 80 * GiB), 80 * GiB)), given)
    assert "unlikely to fit" in caplog.text


def test_recomputed_attention_is_advised_where_the_host_has_no_room_for_its_output(caplog):
    assert check(375_000, Layout(data=1, offload="parameters", recompute_attention=False))
    assert "It would fit with layout.recompute_attention=true." in caplog.text
    assert not check(375_000, Layout(data=1, offload="parameters"))


def test_the_longest_row_is_found_among_the_pairs_that_are_not_held_out(tmp_path):
    with TokenStoreWriter(tmp_path) as writer:
        for line, sides in enumerate([(3, 4), (9, 2), (2, 7), (7, 5)], 1):
            writer.add([np.ones((2, length), "<i4") for length in sides], 8, f"line {line}")
    whole = DatasetPart(TokenStore(tmp_path), None)
    assert Dataset([whole], "pairs").longest_row() == (8, "line 2")
    assert Dataset([replace(whole, kept=np.array([0, 2, 3]))], "pairs").longest_row() == (7, "line 3")


def long_data(folder, length):
    rows = [{"input_ids": [5] * each} for each in (9, 9, length, 9)]
    (file := folder / "long.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {"data.train": str(file), "data.max_length": length, "model.config.n_positions": length}


@pytest.mark.usefixtures("logging_as_it_was")
def test_a_run_is_refused_before_it_builds_its_engine(gpt2_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "capacity", lambda device: GiB // 2)
    monkeypatch.setattr("plait.training.setup.build_engine", None)
    with pytest.raises(plait.Refusal, match=r"long.jsonl, line 3: the row has 500,000 tokens, which is too many"):
        plait.train(small_run(gpt2_folder, tmp_path) | long_data(tmp_path, 500_000) | {"model.pretrained": False})
