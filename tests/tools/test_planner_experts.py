"""`plait plan` on mixtures of experts."""

import json
import re

import pytest

from plait.config.hardware import GPUS
from tests.support.mixtures import MIXTURES
from tests.support.models import tiny_config
from tests.support.runs import command
from tests.tools.test_planner import planned, refusal

pytestmark = pytest.mark.usefixtures("logging_as_it_was")

WIDTH, BLOCKS, EXPERTS, TOP_K, ROWS, LENGTH = 3072, 2, 6, 2, 32, 1024
SIZES = {"hidden_size": WIDTH, "intermediate_size": 8192, "num_hidden_layers": BLOCKS, "num_local_experts": EXPERTS}
ONLY_DATA = ("layout.tensor=1", "layout.pipeline=1")


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture")
    tiny_config("mixtral", **SIZES, max_position_embeddings=LENGTH).save_pretrained(folder)
    return [f"model.name={folder}", f"train.batch_size={ROWS}", f"data.max_length={LENGTH}", "--hardware", "h100"]


def test_a_search_tries_the_expert_sizes_that_the_model_and_the_ranks_allow(mixture):
    found = {}
    for each in planned(*mixture, *ONLY_DATA, "layout.zero=3", "--ranks", 8):
        found.setdefault(each["layout"]["expert"], each["traffic"])
    assert sorted(found) == [1, 2, 4]
    assert found[4]["data"] < found[2]["data"] < found[1]["data"]
    # A token goes out and back, in forward and in backward, to each other rank that has one of its experts.
    # Of the 15 pairs of 6 experts, 12 have one among the other rank's 3.
    tokens = ROWS // 8 * LENGTH * BLOCKS
    assert [found[size]["expert"] for size in (1, 2)] == pytest.approx([0, 4 * tokens * 2 * WIDTH * 12 / 15], abs=1)
    assert found[2]["expert"] < found[4]["expert"] < 4 * tokens * 2 * WIDTH * TOP_K * 3 / 4


def test_a_given_expert_size_is_kept_and_shown_with_its_margin(mixture):
    searched = command("plan", *mixture, "layout.expert=3", "--ranks", 6)
    layouts = re.findall(r"^\d\. .*\n   (layout\..*)", searched.stdout, re.MULTILINE)
    assert len(layouts) > 1
    assert all("layout.expert=3" in each for each in layouts)
    assert "6 in a block, of which 2 run on each token" in searched.stdout
    assert "25% more than its share" in searched.stdout
    assert "to expert ranks" in searched.stdout
    assert "one after another" not in searched.stderr
    figures = re.search(r"^1\. (.*)", searched.stdout, re.MULTILINE)[1]
    assert figures in command("plan", *mixture, *layouts[0].split()).stdout


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("layout.expert=3 --ranks 8", "one of 1, 2, 4"),
        (
            "layout.expert=8 --ranks 8",
            "more than the 6 experts of a block. On 8 data ranks, set layout.expert to one of 1, 2, 4.",
        ),
        ("layout.expert=8", "more than the 6 experts"),
    ],
)
def test_a_size_that_can_not_work_is_refused_with_those_that_can(mixture, words, said):
    assert said in refusal(*mixture, *words.split())


@pytest.mark.parametrize("flags", [[], ["--ranks", 2], ["--memory", "80GiB"]])
def test_a_dense_model_is_refused_an_expert_size(tmp_path, flags):
    tiny_config("llama").save_pretrained(tmp_path)
    assert "it is dense" in refusal(f"model.name={tmp_path}", "layout.expert=2", "--hardware", "h100", *flags)


@pytest.mark.slow
def test_a_layout_that_does_not_fit_names_the_expert_size_that_saves_most(mixture):
    words = [*mixture, "layout.data=24", "layout.zero=1", "layout.recompute=1", "layout.micro_batch_tokens=1024"]
    too_large, padded = json.loads(command("plan", *words, "layout.device_memory=8GiB", "--json").stdout)["warnings"][
        :2
    ]
    assert (
        "pads 6 expert(s) to shard them over 24 ranks, so they take 3.0 times" in padded
    )  # the down projection's rows divide
    setting, needed = re.search(r"With (layout.expert=6), it would need about ([\d.]+) GiB", too_large).groups()
    assert planned(*words, setting)[0]["peak_memory"] / 2**30 == pytest.approx(float(needed), abs=0.05)


def test_an_all_to_all_is_as_slow_as_its_slower_path():
    h100 = GPUS["h100"]
    assert h100.all_to_all_speed(8, 1, 64) == pytest.approx(h100.link * 8 / 7)
    assert h100.all_to_all_speed(16, 1, 64) == pytest.approx(h100.network * 16 / 8)
    assert h100.all_to_all_speed(8, 4, 64) == pytest.approx(h100.network * 8 / 6)


@pytest.mark.sweep
def test_the_printed_settings_train(tmp_path):
    tiny_config("qwen3_moe", **MIXTURES["qwen3_moe"]).save_pretrained(tmp_path / "model")
    (tmp_path / "rows.jsonl").write_text('{"input_ids": [5, 6, 7, 8]}\n' * 4)
    words = [f"model.name={tmp_path / 'model'}", "model.pretrained=false", f"data.train={tmp_path / 'rows.jsonl'}"]
    words += ["train.device=cpu", "train.batch_size=4"]
    printed = command("plan", *words, *ONLY_DATA, "--ranks", 2).stdout
    settings = re.search(r"^   (layout\..*layout.expert=2.*)", printed, re.MULTILINE)[1]
    result = command("train", *words, *settings.split(), f"output.dir={tmp_path / 'run'}")
    assert result.exit_code == 0, result.stderr
    assert json.loads((tmp_path / "run" / "metrics.jsonl").read_text().splitlines()[0])["loss"] > 0
