"""`Processor` gives what the model's own processor gives, and saves what it has used."""

import json
import pickle
import shutil
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from transformers import AutoProcessor, AutoTokenizer
from transformers.image_processing_backends import PilBackend

from plait.data.images.processor import Processor
from plait.data.images.processor_files import ProcessorFiles
from plait.errors import Refusal
from plait.models.ref import ModelRef
from tests.support.pictures import draw_picture
from tests.support.processors import PROCESSORS, open_processor, save_processor

SIZES = [(40, 20), (17, 33), (8, 8), (90, 13), (31, 64)]
PAN_AND_SCAN = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 8}
OPEN_WITHOUT_TORCHVISION = ("gemma3", "llava", "llava_next")


def stock_processor(name, folder):
    """Without torchvision, `AutoProcessor` opens only some. The others are built from transformers' own classes."""
    if name in OPEN_WITHOUT_TORCHVISION:
        return AutoProcessor.from_pretrained(folder, backend="pil")
    return ProcessorFiles.find(ModelRef(str(folder)), {}, None, None).build(AutoTokenizer.from_pretrained(folder))


def assert_as_stock(processor, tokenizer, stock, sizes, **settings):
    pictures = [draw_picture(seed, size) for seed, size in enumerate(sizes)]
    after = ["\n", "", " the cat ", " ", ""][: len(sizes)]  # so that tokens may merge across an image's edge

    def text(images):
        return "Answer:\n" + "".join(map("".join, zip(images, after, strict=True))) + "yes"

    expected = stock(
        text=[text([processor.placeholder] * len(sizes))], images=[pictures], return_tensors="pt", **settings
    )
    assert tokenizer(text(processor.expand(sizes))).input_ids == expected["input_ids"][0].tolist()
    for key in ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids"):
        expected.pop(key, None)
    torch.testing.assert_close(processor.inputs(pictures), dict(expected), rtol=0, atol=0)


@pytest.mark.parametrize("name", [name for name in PROCESSORS if name != "gemma4_moe"])
def test_tokens_and_pixels_are_those_of_the_models_processor(name, tmp_path):
    processor = pickle.loads(pickle.dumps(open_processor(save_processor(name, tmp_path))))
    for sizes in (SIZES, SIZES[1:2]):
        assert_as_stock(processor, AutoTokenizer.from_pretrained(tmp_path), stock_processor(name, tmp_path), sizes)


@pytest.mark.sweep
@pytest.mark.parametrize("name", PROCESSORS)
def test_tokens_are_those_of_the_models_processor_at_any_size(name, tmp_path):
    processor, stock = open_processor(save_processor(name, tmp_path)), stock_processor(name, tmp_path)
    for sizes in np.random.default_rng(0).integers(5, 150, (40, 3, 2)).tolist():
        assert_as_stock(processor, stock.tokenizer, stock, [tuple(size) for size in sizes])


@pytest.mark.sweep
@pytest.mark.parametrize("options", [{}, {"do_image_splitting": False}, {"size": {"longest_edge": 1024}}])
def test_smolvlm(options):
    model = ModelRef("HuggingFaceTB/SmolVLM-256M-Instruct")
    stock, tokenizer = AutoProcessor.from_pretrained(model.name, backend="pil"), model.tokenizer()
    assert_as_stock(Processor.open(model, tokenizer, options), tokenizer, stock, [(640, 480), (150, 700)], **options)


@pytest.mark.parametrize(
    ("name", "options", "in_a_call"),
    [
        ("gemma3", PAN_AND_SCAN, PAN_AND_SCAN),  # its processor turns this off in every call
        ("idefics3", {"do_image_splitting": False}, {"do_image_splitting": False}),
        ("qwen2_5_vl", {"max_pixels": 256}, {"size": {"shortest_edge": 64, "longest_edge": 256}}),
        ("qwen3_vl", {"size": {"longest_edge": 256}}, {"size": {"shortest_edge": 64, "longest_edge": 256}}),
    ],
)
def test_options_apply_and_are_saved(name, options, in_a_call, tmp_path):
    folder, saved = save_processor(name, tmp_path / "model"), tmp_path / "saved"
    plain, processor = open_processor(folder), open_processor(folder, **options)
    assert processor.key != plain.key
    assert processor.expand(SIZES) != plain.expand(SIZES)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    assert_as_stock(processor, tokenizer, stock_processor(name, folder), SIZES, **in_a_call)

    processor.save(saved)
    assert_as_stock(processor, tokenizer, stock_processor(name, saved), SIZES)
    assert open_processor(saved).expand(SIZES) == processor.expand(SIZES)


@pytest.mark.parametrize("is_one_file", [False, True])
def test_saving_keeps_the_video_settings_and_takes_the_runs_tokenizer(is_one_file, tmp_path):
    folder, saved = save_processor("qwen2_5_vl", tmp_path / "model"), tmp_path / "saved"
    toy = PROCESSORS["qwen2_5_vl"]
    if is_one_file:
        whole = toy["processor"] | {"image_processor": toy["images"], "video_processor": {"fps": 3}}
        (folder / "processor_config.json").write_text(json.dumps(whole))
        (folder / "preprocessor_config.json").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "{{ 'the processor' }}"}))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    processor = Processor.open(ModelRef(str(folder)), tokenizer, {"max_pixels": 256})
    assert processor.chat_template == "{{ 'the processor' }}"

    tokenizer.chat_template = "{{ 'the run' }}"
    tokenizer.add_tokens(["<call>"])
    processor.save(saved)
    stock = stock_processor("qwen2_5_vl", saved)
    assert (stock.chat_template, stock.image_processor.size["longest_edge"]) == ("{{ 'the run' }}", 256)
    assert "<call>" in stock.tokenizer.get_vocab()
    videos = json.loads((saved / "processor_config.json").read_text()).get("video_processor")
    videos = videos or json.loads((saved / "video_preprocessor_config.json").read_text())
    assert videos == ({"fps": 3} if is_one_file else toy["images"])


def test_the_tokenizer_stays_as_it_is(tmp_path):
    """Gemma 4's processor turns padding on, and adds a special token."""
    tokenizer = AutoTokenizer.from_pretrained(save_processor("gemma4_e2b", tmp_path))
    before = tokenizer.backend_tokenizer.to_str(), list(tokenizer.all_special_tokens)
    Processor.open(ModelRef(str(tmp_path)), tokenizer, {}).inputs([draw_picture()])
    assert (tokenizer.backend_tokenizer.to_str(), list(tokenizer.all_special_tokens)) == before


@pytest.mark.parametrize("name", ["qwen2_5_vl", "idefics3", "mistral3"])
def test_expanding_resizes_nothing_and_asks_once_for_a_size(name, tmp_path):
    processor = open_processor(save_processor(name, tmp_path))
    with (
        mock.patch.object(PilBackend, "resize", side_effect=AssertionError),
        mock.patch.object(processor, "_process", wraps=processor._process) as process,
    ):
        for sizes in (SIZES, SIZES[::-1], SIZES[:2]):
            processor.expand(sizes)
    assert process.call_count == len(SIZES)


def with_image_text(text):
    return mock.patch.object(transformers.LlavaProcessor, "replace_image_token", text)


def test_tokens_may_depend_on_the_neighbours(tmp_path):
    with with_image_text(lambda self, inputs, image_idx, **_: f"Image {image_idx}: <image>"):
        processor = open_processor(save_processor("llava", tmp_path))
        assert processor.expand(SIZES[:1] * 2) == ["Image 0: <image>", "Image 1: <image>"]


def test_tokens_that_depend_on_pixels_are_refused(tmp_path):
    def by_brightness(limit):
        return lambda self, inputs, image_idx, **_: "<image>" * (1 + bool(inputs["pixel_values"][0].mean() > limit))

    refused = pytest.raises(Refusal, match=r"LlavaProcessor, .* gives other tokens for pictures of the same size")
    with with_image_text(by_brightness(1.5)):
        processor = open_processor(save_processor("llava", tmp_path))
        with refused:
            processor.inputs([draw_picture().point(lambda _: 255)])
    with with_image_text(by_brightness(0.05)), refused:
        open_processor(tmp_path)


def test_an_adapters_files_win_and_the_tokenizers_stand_in(tmp_path):
    model, adapter, bare = save_processor("idefics3", tmp_path / "model"), tmp_path / "adapter", tmp_path / "bare"
    plain, whole = open_processor(model), open_processor(model, do_image_splitting=False)
    whole.save(adapter)
    bare.mkdir()

    def texts(name, *others):
        return Processor.open(ModelRef(str(name)), AutoTokenizer.from_pretrained(model), {}, *others).expand(SIZES)

    assert texts(model, str(adapter)) == texts(bare, None, str(adapter)) == whole.expand(SIZES)
    assert texts(model, str(bare), str(adapter)) == plain.expand(SIZES)
    with pytest.raises(Refusal, match=r"bare has none: it has no preprocessor_config\.json"):
        texts(bare)


def test_own_code_needs_trust(tmp_path):
    folder = save_processor("llava", tmp_path / "model")
    code = "from transformers import LlavaProcessor\n\n\nclass Own(LlavaProcessor):\n"
    (folder / "own.py").write_text(code + "    def replace_image_token(self, *_, **__):\n        return '(<image>)'\n")
    settings = {"processor_class": "Own", "auto_map": {"AutoProcessor": "own.Own"}}
    (folder / "processor_config.json").write_text(json.dumps(settings))
    with pytest.raises(Refusal, match=r"set model\.trust_remote_code=true"):
        open_processor(folder)

    def trusting(folder):
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
        return Processor.open(ModelRef(str(folder), trust_remote_code=True), tokenizer, {})

    with mock.patch("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules")):
        trusting(folder).save(tmp_path / "saved")
        shutil.rmtree(folder)
        assert trusting(tmp_path / "saved").expand(SIZES[:1]) == ["(<image>)"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_pixel": 9}, r"max_pixel is not a setting .* Did you mean data\.image_processor\.max_pixels\?"),
        ({"do_image_splitting": False}, r"is not a setting of this model's image processor\. It has .* max_pixels"),
        ({"size": {"side": 9}}, r"data\.image_processor=.* doesn't suit this model"),
        ({"max_pixels": "many"}, r"data\.image_processor=\{'max_pixels': 'many'\}"),
    ],
)
def test_bad_options_are_refused(options, message, tmp_path):
    with pytest.raises(Refusal, match=message):
        open_processor(save_processor("qwen2_5_vl", tmp_path), **options)


def test_what_the_processor_cannot_take_is_refused(tmp_path):
    folder = save_processor("qwen2_5_vl", tmp_path / "qwen")
    with pytest.raises(Refusal, match=r"can't take a picture of 900x2 pixels: absolute aspect ratio"):
        open_processor(folder).expand([(900, 2)])
    other = AutoTokenizer.from_pretrained(save_processor("llava", tmp_path / "llava"))
    with pytest.raises(Refusal, match=r"The tokenizer lacks <\|image_pad\|>"):
        Processor.open(ModelRef(str(folder)), other, {})
    (folder / "preprocessor_config.json").write_text("{")
    with pytest.raises(Refusal, match=r"can't be opened: .*preprocessor_config\.json"):
        open_processor(folder)
