"""`plait plan` counts the vision tower where rows have images, and only there."""

import json

import pytest
from transformers import Gemma3Config, Qwen2_5_VLConfig

from tests.support.pictures import draw_picture
from tests.support.processors import save_toy
from tests.support.runs import command

pytestmark = pytest.mark.usefixtures("logging_as_it_was")

GIB = 2**30
QWEN_7B = Qwen2_5_VLConfig(
    text_config={
        "hidden_size": 3584,
        "intermediate_size": 18944,
        "num_hidden_layers": 28,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
        "vocab_size": 152064,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]},
    },
    vision_config={"hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 3584},
    dtype="bfloat16",
)
GEMMA_12B = Gemma3Config(
    text_config={
        "hidden_size": 3840,
        "intermediate_size": 15360,
        "num_hidden_layers": 48,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "sliding_window": 1024,
    },
    vision_config={
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_hidden_layers": 27,
        "num_attention_heads": 16,
        "image_size": 896,
        "patch_size": 14,
        "vision_use_head": False,
    },
    dtype="bfloat16",
)


@pytest.fixture(autouse=True)
def a_machine_without_gpus(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)


def planned(*words):
    result = command("plan", *words, "--hardware", "h100", "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def bare(config, folder):
    config.save_pretrained(folder)
    return [f"model.name={folder}", "train.batch_size=8", "data.max_length=2048"]


@pytest.fixture
def toy(tmp_path):
    save_toy("llava", tmp_path / "model")
    draw_picture(path=tmp_path / "picture.png")

    def recipe(*image_counts):
        rows = [{"prompt": "a b", "completion": "c", "images": ["picture.png"] * count} for count in image_counts]
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return [f"model.name={tmp_path / 'model'}", f"data.train={tmp_path / 'rows.jsonl'}"]

    return recipe


def test_the_rows_decide_whether_the_tower_is_counted(toy):
    text, images = planned(*toy(0, 0, 0)), planned(*toy(0, 1, 2))
    assert "tower" not in text
    tower = images["tower"]
    assert (tower["mean_image_tokens"], tower["max_image_tokens"]) == (4, 8)
    assert 0 < tower["trained_parameters"] < tower["parameters"]
    optimizer, of_text = (own["layouts"][0]["memory"]["optimizer"] for own in (images, text))
    assert optimizer - of_text == 8 * tower["trained_parameters"]


@pytest.mark.parametrize(
    ("images", "words", "said"),
    [
        (1, ["--image-tokens", "8"], "data.train has images"),
        (0, ["--image-tokens", "0"], "above 0"),
        (0, ["--image-tokens", "32", "data.max_length=32"], "leaves no text"),
        (0, ["model.train_vision=true"], "there are no images"),
    ],
)
def test_requests_that_contradict_the_rows_are_refused(toy, images, words, said):
    result = command("plan", *toy(images), *words, "--hardware", "h100")
    assert result.exit_code == 2
    assert said in result.stderr


@pytest.mark.sweep
def test_a_run_that_does_not_fit_is_told_of_the_towers_settings(tmp_path):
    words = [*bare(GEMMA_12B, tmp_path), "model.lora=true", "model.train_vision=true", "layout.recompute=0"]
    found = planned(*words, "layout.micro_batch_tokens=2048", "layout.tile_tokens=0", "layout.device_memory=52GiB")
    assert not found["fits"]
    assert found["remedies"][0]["settings"] == ["model.train_vision=false"]
    assert "With a quarter of the image tokens" in found["warnings"][0]
    assert "data.image_processor" in found["warnings"][0]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("config", "parameters", "in_blocks", "patches"), [(QWEN_7B, 676.6e6, 630e6, 4), (GEMMA_12B, 421.3e6, 411e6, 16)]
)
def test_a_published_tower_has_its_size_and_works_on_patches(config, parameters, in_blocks, patches, tmp_path):
    words = [*bare(config, tmp_path), "layout.data=8"]
    text, frozen = planned(*words), planned(*words, "--image-tokens", "1024")
    trained = planned(*words, "model.train_vision=true")
    assert "tower" not in text
    assert frozen["tower"]["parameters"] == pytest.approx(parameters, rel=0.001)
    assert trained["tower"]["trained_parameters"] == frozen["tower"]["parameters"]
    assert 1 < frozen["tower"]["flops_per_image_token"] / (2 * patches * in_blocks) < 1.7
    seconds = [own["layouts"][0]["step_seconds"] for own in (frozen, trained)]
    assert seconds == sorted(set(seconds))


@pytest.mark.sweep
def test_a_search_offers_no_layout_that_refuses_images(toy):
    fixed = ["layout.tensor=4", "layout.data=1", "--ranks", "4"]
    modes = [{own["layout"]["tensor_mode"] for own in planned(*toy(count), *fixed)["layouts"]} for count in (0, 1)]
    assert modes == [{"1d", "2d"}, {"1d"}]
    result = command("plan", *toy(1), "layout.tensor_mode=2d", *fixed, "--hardware", "h100")
    assert "Set layout.tensor_mode=1d" in result.stderr
