"""`plait plan` on long rows: context ranks, tiles, activation offload, and the longest row that fits."""

import json
import re

import pytest

from plait import Layout
from plait.config.layout import format_layout
from plait.resolve.probe.context import context_refusal
from plait.resolve.probe.probe import cached_probe
from plait.tools.planner.imbalance import step_costs
from tests.support.models import tiny_config
from tests.support.runs import command
from tests.tools.test_planner import MEDIUM, planned, refusal

pytestmark = pytest.mark.usefixtures("logging_as_it_was")

WIDTH, BLOCKS, LENGTH = MEDIUM["hidden_size"], MEDIUM["num_hidden_layers"], 2**17
HEADS = {"num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 128}
NO_OTHER_AXIS = ("layout.tensor=1", "layout.pipeline=1")


def words_for(folder, family="llama", **sizes):
    tiny_config(family, **MEDIUM | HEADS | {"max_position_embeddings": LENGTH} | sizes).save_pretrained(folder)
    return [f"model.name={folder}", "train.batch_size=1", f"data.max_length={LENGTH}", "--hardware", "h100"]


@pytest.fixture(scope="module")
def one_row(tmp_path_factory):
    return words_for(tmp_path_factory.mktemp("llama"))


def answer(*words):
    return json.loads(command("plan", *words, "--json").stdout)


def test_one_long_row_is_shared_by_context_ranks(one_row):
    found = {}
    for each in planned(*one_row, *NO_OTHER_AXIS, "layout.recompute=1", "--ranks", 12):
        found.setdefault(each["layout"]["context"], each)
    seconds = {size: each["step_seconds"] for size, each in found.items()}
    assert 2.7 < seconds[1] / seconds[3] < 3
    # Of four ranks the busiest has two of the six heads, as on three. Twelve gather keys and values instead.
    assert seconds[12] < seconds[6] < seconds[4] < seconds[3]
    # Queries, output, keys and values travel in forward, in its rerun and in backward.
    values = (2 * 6 + 2 * 3) * 128 * LENGTH / 3 * BLOCKS
    assert found[3]["traffic"]["context"] == pytest.approx(3 * 2 * values * 2 / 3, rel=1e-6)
    assert found[1]["traffic"]["context"] == 0


def test_a_layout_is_shown_with_the_longest_row_that_it_and_any_other_fits(one_row):
    found = answer(*one_row, "data.max_length=4096", "layout.recompute=0")
    assert 4096 < found["longest_row"]["tokens"] < LENGTH < found["longest_row_of_any_layout"]["tokens"]
    assert (found["max_positions"], found["declared_positions"]) == (None, LENGTH)


def test_short_rows_get_context_ranks_only_where_data_ranks_would_idle(one_row):
    def offered(rows):
        found = planned(*one_row, *NO_OTHER_AXIS, "data.max_length=8192", f"train.batch_size={rows}", "--ranks", 4)
        return [
            tuple(each["layout"][key] for key in ("context", "tile_tokens", "offload_activations")) for each in found
        ]

    assert set(offered(4)) == {(1, 0, False)}
    assert offered(2)[0] == (2, 0, False)


@pytest.mark.slow
def test_the_longest_row_fits_and_a_longer_one_is_refused_with_it(one_row):
    longest = answer(*one_row, "--ranks", 1)["longest_row_of_any_layout"]
    tokens, layout = longest["tokens"], Layout(**longest["layout"])
    assert (layout.recompute, layout.offload_activations, layout.recompute_attention) == (1, True, True)
    assert layout.tile_tokens
    words = [*one_row, *format_layout(layout).split()]
    assert answer(*words, f"data.max_length={tokens}")["longest_row"]["tokens"] == tokens
    assert [answer(*words, f"data.max_length={length}")["fits"] for length in (tokens, tokens * 102 // 100)] == [
        True,
        False,
    ]
    assert f"longest row that fits there has {tokens:,} tokens" in refusal(
        *one_row, f"data.max_length={2 * tokens}", "--ranks", 1
    )
    assert f"declares {LENGTH:,} positions" in command("plan", *one_row, "--ranks", 1).stdout


@pytest.mark.slow
def test_the_host_limits_activation_offload_and_the_memory_that_it_lacks_is_named(one_row):
    words = [*one_row, "layout.offload=none", "layout.recompute_attention=false", "--ranks", 1, "--memory", "40GiB"]
    said = refusal(*words, "--host-memory", "4GiB")
    (best, *_) = planned(*words, *re.search(r"give (--host-memory \w+)", said)[1].split())
    assert best["layout"]["offload_activations"]
    # Each block's input and its attention's output go down and come up again.
    saved = 2 * (WIDTH + 6 * 128) * LENGTH * BLOCKS
    assert best["traffic"]["host"] == pytest.approx(2 * saved, rel=0.01)
    assert best["memory"]["host"] == pytest.approx(saved, rel=0.02)


def test_attention_is_recomputed_only_if_nothing_else_fits_and_costs_its_forward_pass(one_row):
    words = [*one_row, "layout.offload=none", "layout.recompute=1", "layout.offload_activations=true", "--ranks", 1]
    inputs, outputs = (2 * width * LENGTH * BLOCKS for width in (WIDTH, 6 * 128))
    roomy, tight = (planned(*words, "--host-memory", host) for host in (2 * inputs + 2 * outputs, inputs + outputs))
    assert [{each["layout"]["recompute_attention"] for each in found} for found in (roomy, tight)] == [{False}, {True}]
    assert (tight[0]["memory"]["host"], tight[0]["traffic"]["host"]) == pytest.approx((inputs, 2 * inputs), rel=0.02)
    forward = 2 * 2 * 6 * 128 * BLOCKS * LENGTH**2 / 2 / (0.4 * 989e12)
    assert tight[0]["step_seconds"] - roomy[0]["step_seconds"] == pytest.approx(forward, rel=0.02)


@pytest.mark.sweep
def test_tiles_cost_a_forward_pass_unless_the_block_is_recomputed_anyway(one_row):
    def seconds(recompute, tile):
        words = [f"layout.recompute={recompute}", f"layout.tile_tokens={tile}", "data.max_length=32768"]
        return planned(*one_row, *words)[0]["step_seconds"]

    forward = 2 * 3 * WIDTH * MEDIUM["intermediate_size"] * BLOCKS * 32768 / (0.7 * 989e12)
    assert seconds(0, 16384) - seconds(0, 0) == pytest.approx(forward, rel=0.15)
    assert 0 < seconds(1, 16384) - seconds(1, 0) < 0.15 * forward


@pytest.mark.sweep
def test_a_window_spares_the_time_of_attention(tmp_path):
    full, local = (
        planned(*words_for(tmp_path / str(window), "mistral", sliding_window=window))[0]["step_seconds"]
        for window in (None, 1024)
    )
    scores = 2 * 7 * 6 * 128 * BLOCKS * (LENGTH**2 / 2 - 1024 * LENGTH) / (0.4 * 989e12)
    assert full - local == pytest.approx(scores, rel=0.02)


@pytest.mark.sweep
def test_a_rare_long_row_makes_data_ranks_wait(one_row, tmp_path):
    rows = [json.dumps({"input_ids": [5] * length}) for length in [500] * 15 + [100_000]]
    (tmp_path / "rows.jsonl").write_text("\n".join(rows))
    words = [*one_row, *NO_OTHER_AXIS, f"data.train={tmp_path}/rows.jsonl", "train.batch_size=16", "--ranks", 3]
    assert planned(*words)[0]["layout"]["context"] == 3
    assert "waiting for the rank with the longest row" in command("plan", *words, "layout.context=1").stdout


def test_the_busiest_rank_has_the_longest_row_or_an_even_share():
    # Three steps in four have a long row. The fourth has two short ones.
    assert step_costs([100, 50_000], 2, 2, 0, None).busiest_rank == pytest.approx(0.75 * 50_000 + 0.25 * 100)
    assert step_costs([20_000] * 3, 8, 2, 1e-4, 1000) == pytest.approx((60_000, 4 * 60_000))
    # In lockstep the short rows don't run beside the long one, but after it.
    free, locked = (step_costs([100] * 99 + [50_000], 64, 2, 0, each).busiest_rank for each in (None, 1000))
    assert free < locked


def refuse_context(monkeypatch, from_tensor):
    def refuse(model, plan, layout, *arguments):
        if layout.context > 1 and layout.tensor >= from_tensor:
            raise context_refusal(model, layout, "it mixes tokens in its own way")
        return cached_probe(model, plan, layout, *arguments)

    monkeypatch.setattr("plait.resolve.resolve.cached_probe", refuse)


@pytest.mark.sweep
def test_context_ranks_that_fail_only_with_another_axis_are_offered_without_it(one_row, monkeypatch):
    refuse_context(monkeypatch, from_tensor=2)
    layouts = [each["layout"] for each in planned(*one_row, "--ranks", 4)]
    assert {each["tensor"] for each in layouts if each["context"] > 1} == {1}


def test_a_model_whose_probe_refuses_context_ranks_is_never_offered_them(one_row, monkeypatch):
    refuse_context(monkeypatch, from_tensor=1)
    found = answer(*one_row, "--ranks", 2)
    assert {each["layout"]["context"] for each in [*found["layouts"], found["longest_row_of_any_layout"]]} == {1}
    assert "its own way" in refusal(*one_row, "layout.context=2", "--ranks", 2)


@pytest.mark.sweep
def test_gathered_attention_saves_no_time_and_the_end_of_the_positions_is_named(tmp_path):
    tiny_config("gptj", n_embd=384, n_head=6, n_positions=8192).save_pretrained(tmp_path)
    words = [f"model.name={tmp_path}", "train.batch_size=1", "data.max_length=8192", "--hardware", "h100"]
    one, two = (answer(*words, f"layout.context={size}") for size in (1, 2))
    assert two["layouts"][0]["step_seconds"] > 0.9 * one["layouts"][0]["step_seconds"]
    assert one["max_positions"] == 8192 < one["longest_row"]["tokens"]


def test_a_search_refuses_to_offload_what_is_not_recomputed(one_row):
    assert "no block is recomputed" in refusal(
        *one_row, "layout.offload_activations=true", "layout.recompute=0", "--ranks", 2
    )
