"""`plait plan` estimates a layout, searches for the best, and refuses bad input."""

import json
import re
from dataclasses import asdict

import pytest
from transformers import LlamaConfig

import plait
from plait import Layout
from tests.support import pool
from tests.support.batches import ragged
from tests.support.fake_rank import step_of_one_rank
from tests.support.models import tiny_config
from tests.support.parity import adamw
from tests.support.runs import command

pytestmark = pytest.mark.usefixtures("logging_as_it_was")

GIB = 2**30
MEDIUM = {"hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 32000}
"""1.8B parameters, with few heads, which keeps its tiny model small."""


@pytest.fixture(autouse=True)
def a_machine_without_gpus_that_is_measured_briefly(monkeypatch):
    monkeypatch.setattr("plait.resolve.peak_flops._SECONDS_A_TRIAL", 0)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)


@pytest.fixture
def config(tmp_path):
    """Settings for a folder that has nothing but a config."""

    def write(family="llama", **sizes):
        tiny_config(family, **sizes).save_pretrained(tmp_path / family)
        return [f"model.name={tmp_path / family}"]

    return write


@pytest.fixture
def medium(config):
    return [*config(**MEDIUM), "train.batch_size=32", "data.max_length=4096"]


def planned(*words):
    result = command("plan", *words, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)["layouts"]


def refusal(*words):
    result = command("plan", *words, "--json")
    assert result.exit_code == 2
    assert json.loads(result.stdout)["layouts"] == [] if "No layout" in result.stderr else result.stdout == ""
    return result.stderr


def test_a_recipes_own_layout_is_given_whole_with_its_memory_by_kind(medium):
    (found,) = planned(*medium, "layout.data=4", "layout.zero=3", "--hardware", "a100")
    assert found["layout"].keys() == asdict(Layout()).keys()
    assert None not in found["layout"].values()
    assert sum(found["memory"].values()) == pytest.approx(found["peak_memory"])
    assert found["memory"]["optimizer"] == pytest.approx(8 * 1.71e9 / 4, rel=0.02)
    assert found["traffic"]["data"] > found["traffic"]["tensor"] == 0
    assert found["step_seconds"] > 6 * 1.6e9 * 32 * 4096 / (4 * 312e12)


def test_a_slower_layout_of_the_same_mesh_is_shown_only_if_it_takes_less_memory(config):
    words = *config(), "layout.pipeline=2", "train.batch_size=1", "--ranks", "2", "--hardware", "h100"
    fastest, *others = planned(*words)
    leaner = [each for each in others if each["peak_memory"] < fastest["peak_memory"]]
    assert len(leaner) < len(others)
    assert command("plan", *words).stdout.count("on the fullest rank") == 1 + len(leaner)


@pytest.mark.parametrize(("hardware", "is_said"), [(["--hardware", "a100"], True), (["train.device=cpu"], False)])
def test_the_answer_says_that_no_measurement_backs_its_figures_for_gpus(config, hardware, is_said):
    assert (
        "estimates that no measurement backs" in " ".join(command("plan", *config(), *hardware).output.split())
    ) == is_said


def test_a_search_gives_layouts_that_fit_best_first_and_keeps_what_is_set(medium):
    found = planned(*medium, "layout.tensor=2", "layout.offload=none", "--ranks", 8, "--memory", "10GiB")
    layouts, seconds = [Layout(**each["layout"]) for each in found], [each["step_seconds"] for each in found]
    assert seconds == sorted(seconds)
    assert len({layout.pipeline for layout in layouts}) > 1
    assert {(layout.ranks, layout.tensor, layout.offload) for layout in layouts} == {(8, 2, "none")}
    assert max(each["peak_memory"] for each in found) < 10 * GIB


def test_the_settings_that_are_printed_give_the_same_figures(medium):
    searched = command("plan", *medium, "--ranks", 2, "--memory", "24GiB").stdout
    figures, settings, why = re.search(r"1\. (.*)\n(.*)\n(.*)", searched).groups()
    assert "fastest" in why
    assert figures in command("plan", *medium, *settings.split(), "--hardware", "l4").stdout


def test_when_nothing_fits_the_fewest_ranks_that_would_are_named(medium):
    words = [*medium, "layout.offload=none", "layout.tensor=1", "--memory", "10GiB", "--hardware", "l4"]
    fewest = int(re.search(r"fewest ranks that would fit are (\d+)", refusal(*words, "--ranks", 1))[1])
    assert Layout(**planned(*words)[0]["layout"]).ranks == fewest > 2


@pytest.mark.sweep
def test_no_number_of_ranks_below_the_fewest_fits(medium):
    words = [*medium, "--memory", "3GiB", "--hardware", "l4"]
    fewest = Layout(**planned(*words)[0]["layout"]).ranks
    for ranks in range(1, fewest):
        assert f"fit are {fewest}:" in refusal(*words, "--ranks", ranks)


@pytest.mark.sweep
def test_when_no_number_of_ranks_would_fit_other_remedies_are_named(medium):
    assert "data.max_length" in refusal(*medium, "--ranks", 8, "--memory", "1MiB", "--hardware", "h100")


@pytest.mark.sweep
def test_offload_is_offered_where_nothing_else_fits_and_is_told_the_memory(medium):
    found = [each["layout"] for each in planned(*medium, "--ranks", 1, "--memory", "16GiB", "--hardware", "h100")]
    assert {(each["offload"], each["device_memory"]) for each in found} == {("auto", "16.0GiB"), ("optimizer", "all")}


@pytest.mark.sweep
def test_lora_and_a_reference_model_change_the_memory(medium):
    words = [*medium, "layout.recompute=1", "layout.zero=0", "layout.micro_batch_tokens=4096", "--hardware", "h100"]
    others = (["model.lora=true"], [], ["train.objective=dpo"])
    lora, full, dpo = (planned(*words, *more)[0]["memory"] for more in others)
    assert lora["optimizer"] < 0.01 * full["optimizer"]
    assert lora["parameters"] < full["parameters"] < dpo["parameters"]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("family", "sizes", "never"),
    [
        ("mixtral", {}, {"tensor_mode": "2d"}),
        ("bitnet", {}, {"sequence_parallel": True}),
    ],
)
def test_a_search_offers_only_what_trains(config, tmp_path, family, sizes, never):
    words = [*config(family, **sizes), "model.pretrained=false", "train.device=cpu", "data.max_length=16"]
    layouts = [each["layout"] for each in planned(*words, "--ranks", 4)]
    assert not any(never.items() <= layout.items() or layout["pipeline"] == 4 for layout in layouts)
    meshes = {(each["data"], each["tensor"], each["tensor_mode"], each["sequence_parallel"]): each for each in layouts}

    def step_each():
        for layout in meshes.values():
            engine = plait.Engine(tmp_path / family, layout=Layout(**layout), optimizer=adamw, pretrained=False)
            engine.step(ragged())

    pool.launch(step_each, 4, device="cpu")


@pytest.mark.sweep
def test_a_plans_own_cuts_decide_the_stages_that_are_offered(config, tmp_path):
    (tmp_path / "cuts.py").write_text("def cut(plan):\n    print('noise')\n    plan['model.layers.1'].cut()\n")
    words = [*config(num_hidden_layers=4), f"model.plan={tmp_path}/cuts.py:cut", "layout.tensor=1", "--ranks", 4]
    assert {each["layout"]["pipeline"] for each in planned(*words)} == {1, 2}


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--ranks 0", "whole number from 1"),
        ("--ranks 8 --memory 80", "--memory is '80'; it takes"),
        ("--hardware tpu", "h100"),
        ("--hardware h100 train.device=cpu", "train.device=null"),
        ("--ranks 8 layout.tensor=3", "layout.tensor=3 can't make 8 ranks"),
        ("--ranks 6 layout.tensor_mode=2d", "layout.tensor_mode=2d can't make 6 ranks"),
        ("model.freeze=*", "Every parameter is frozen"),
        ("layout.pipeline=4", "needs a block for each stage"),
        ("--ranks 4 layout.pipeline=4", "needs a block for each stage"),
        ("model.config.num_attention_heads=0", "model."),
    ],
)
def test_bad_input_is_refused_with_its_cause(config, words, said):
    assert said in refusal(*config(), *words.split())


def test_a_config_in_the_place_of_a_recipe_is_named_as_such(config, tmp_path):
    (setting,) = config()
    assert f"as {setting}." in refusal(tmp_path / "llama" / "config.json")


def test_a_layout_that_does_not_fit_says_so_in_json_and_its_remedy_works(medium):
    words = [*medium, "layout.data=2", "layout.tensor=1", "layout.zero=0", "layout.device_memory=20GiB"]
    found = json.loads(command("plan", *words, "--hardware", "l4", "--json").stdout)
    assert (found["fits"], found["hardware"], found["capacity"]) == (False, "l4", 20 * GIB)
    remedy = re.search(r"won't fit.* add (.*)\.$", found["warnings"][0])[1]
    again = json.loads(command("plan", *words, *remedy.split(), "--json").stdout)
    assert (again["fits"], again["hardware"], again["capacity"]) == (True, "l4", 20 * GIB)


@pytest.mark.sweep
def test_a_search_leaves_room_for_long_rows_beyond_those_that_it_has_read(config, tmp_path):
    model, file = config(**MEDIUM), tmp_path / "rows.jsonl"
    words = [*model, "train.batch_size=4", "data.max_length=16384", "layout.offload=none", "--hardware", "a100-40gb"]

    def recompute_for(short_rows):
        file.write_text('{"input_ids": [5, 6, 7, 8]}\n' * short_rows)
        return planned(*words, f"data.train={file}", "--ranks", 1)[0]["layout"]["recompute"]

    assert recompute_for(500) == 0 < recompute_for(600)
    own = command("plan", *words, f"data.train={file}", "layout.recompute=0", "layout.micro_batch_tokens=1024")
    assert "won't fit a row of data.max_length" in own.stderr


@pytest.mark.parametrize(
    ("flags", "hardware"),
    [
        ("", "here"),
        ("--memory 1GiB --ranks 1", "l4"),
        ("--memory 1GiB train.device=cpu", "here"),
        ("--ranks 997", "h100"),
    ],
)
def test_the_default_hardware_is_a_gpu_once_the_flags_describe_another_machine(config, flags, hardware):
    assert json.loads(command("plan", *config(), *flags.split(), "--json").stdout)["hardware"] == hardware


@pytest.mark.parametrize(
    ("family", "sizes", "flags", "said"),
    [
        ("llama", {}, "layout.device_memory=640GB", "more than the 80.0 GiB"),
        ("llama", {"num_key_value_heads": 4}, "", "No tiny copy of this model runs (RuntimeError"),
        ("llama", {"num_hidden_layers": 0}, "", "in 0 blocks"),
        ("llama", {}, "train.objective=dpo train.batch_size=8", "Rows: 16 a step (2 for each of train.batch_size)"),
        ("jetmoe", {"num_local_experts": 64}, "", "64 experts run one after another"),
    ],
)
def test_what_could_mislead_is_said(config, family, sizes, flags, said):
    result = command("plan", *config(family, **sizes), *flags.split(), "--hardware", "h100")
    assert said in result.stdout + result.stderr


@pytest.mark.sweep
def test_fewest_ranks_that_lean_on_offload_say_so(medium):
    said = refusal(*medium, "--ranks", 1, "--memory", "3GiB", "--hardware", "l4")
    fewest, without = map(int, re.search(r"fit are (\d+):.*takes offload.*they are (\d+)", said).groups())
    assert fewest < without
    assert planned(*medium, "layout.offload=none", "--ranks", without, "--memory", "3GiB", "--hardware", "l4")


def test_data_that_is_not_here_is_taken_to_have_full_rows(config):
    result = command("plan", *config(), "data.train=elsewhere/rows.jsonl", "data.max_length=32")
    assert result.exit_code == 0
    assert "taken to have 32 tokens" in result.stdout
    assert "The data wasn't read" in result.stdout


@pytest.mark.sweep
def test_one_rank_of_the_best_layout_for_llama_70b_takes_a_step(tmp_path):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
    LlamaConfig(num_attention_heads=64, num_key_value_heads=8, **sizes).save_pretrained(tmp_path)
    rows, length = 128, 8192
    words = [f"model.name={tmp_path}", f"train.batch_size={rows}", f"data.max_length={length}"]
    best = planned(*words, "--ranks", 64, "--memory", "80GiB")[0]
    layout = Layout(**best["layout"])
    tokens, updated, peak = plait.launch(step_of_one_rank, 1, tmp_path, layout, rows, length, device="cpu")
    assert tokens == rows * length
    assert 8 * updated == pytest.approx(best["memory"]["optimizer"], rel=0.01)
    # Adam's state comes only after the first step's peak, and only a GPU keeps attention's output under recompute.
    attention = 2 * layout.recompute * sizes["num_hidden_layers"] * layout.micro_batch_tokens * sizes["hidden_size"]
    assert best["peak_memory"] == pytest.approx(peak + 8 * updated + attention, rel=0.15)
