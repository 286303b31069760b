"""From rows with images, in each form, to the processor's own tokens, and on to batches."""

import json
import shutil
from functools import cache

import numpy as np
import pyarrow
import pytest
import torch
from pyarrow import parquet
from tokenizers.processors import TemplateProcessing
from transformers import AutoProcessor, AutoTokenizer

import plait
from plait.cli.preview import print_as_json, print_preview
from plait.data import group_tokenizer, job_stores, prepare, store
from plait.data.images import columns as image_columns
from plait.data.images.pictures import ImageRef
from plait.data.length_sample import LengthSample
from plait.data.readers import embedded
from plait.data.readers.source import Source
from plait.distributed import job
from plait.errors import Undecided
from plait.training import inputs as inputs_module
from plait.training.api import start_preparation
from plait.training.inputs import Inputs
from plait.training.recipes import read_recipe
from tests.data.test_published_templates import SOURCES
from tests.support.data import dataset_rows, read_rows, targets_of, use_two_workers
from tests.support.marks import sweep_except
from tests.support.objectives import write_rows
from tests.support.pictures import data_uri, draw_picture, encode
from tests.support.processors import open_processor, save_toy
from tests.support.vision import IMAGE, VISION

SIZES = {"a.png": (32, 24), "b.png": (16, 48), "c.png": (16, 16)}
PLACE = {"type": "image"}


def say(role, *parts):
    return {"role": role, "content": [{"type": "text", "text": own} if isinstance(own, str) else own for own in parts]}


def user(*parts):
    return say("user", *parts)


def reply(*parts):
    return say("assistant", *parts)


def plain(role, text):
    return {"role": role, "content": text}


CHAT = {"messages": [user(PLACE, "the cat"), reply("sat")], "images": ["a.png"]}
TEXT_CHAT = {"messages": [user("yes or no"), reply("no")]}
TWO_TURNS = {
    "messages": [user("the", PLACE, "cat"), reply("sat"), user("on", PLACE), reply("the mat")],
    "images": ["a.png", "b.png"],
}


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return cache(lambda name="qwen2_5_vl": save_toy(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="module")
def tokenizer(toy):
    return AutoTokenizer.from_pretrained(toy())


@pytest.fixture(autouse=True)
def in_a_job():
    job.join("cpu")


@pytest.fixture(autouse=True)
def pictures(tmp_path):
    return {name: draw_picture(seed, size, tmp_path / name) for seed, (name, size) in enumerate(SIZES.items())}


@pytest.fixture(scope="module", autouse=True)
def each_model_is_probed_once():
    """That runs a tiny model, which takes longer than reading a test's rows does."""
    text_model, known = inputs_module.text_model, {}

    def cached(model, images=False):
        if (key := (model.config.to_json_string(), images)) not in known:
            known[key] = text_model(model, images=images)
        return known[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(inputs_module, "text_model", cached)
        yield


@pytest.fixture
def read(tmp_path, toy):
    return lambda rows, *words, model=None: read_rows(model or toy(), tmp_path / "rows.jsonl", rows, *words)


@pytest.fixture
def open_inputs(tmp_path, toy):
    def open_inputs(rows, *words):
        settings = {"model.name": toy(), "data.train": write_rows(tmp_path / "rows.jsonl", rows)}
        return Inputs(read_recipe(settings, words))

    return open_inputs


def names_of(dataset):
    return [[image.ref.name for image in own] for item in range(len(dataset)) for own in dataset.images(item)]


def stock_output(processor, row, pictures, **options):
    images = (pictures[name] for name in row.get("images", ()))
    messages = [
        own | {"content": [part | {"image": next(images)} if part == PLACE else part for part in own["content"]]}
        for own in row["messages"]
    ]
    return processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt", **options)


def assert_as_stock(dataset, rows, processor, pictures):
    (batch,) = dataset.sequential_batches(len(rows))
    for index, row in enumerate(rows):
        stock, ids = stock_output(processor, row, pictures), batch["input_ids"][index]
        assert ids[batch["attention_mask"][index].bool()].tolist() == stock["input_ids"][0].tolist()
        if "images" in row:
            assert torch.equal(batch["image_inputs"][index].load()["pixel_values"], stock["pixel_values"])
        else:
            assert batch["image_inputs"][index] is None


@pytest.mark.parametrize("name", sweep_except(VISION, "qwen2_5_vl", "gemma3"))
def test_ids_and_pixels_are_the_processors_own(read, toy, pictures, name):
    in_reply = {"messages": [user(PLACE, PLACE), reply("the", PLACE, "cat")], "images": list(SIZES)}
    rows, processor = [CHAT, TEXT_CHAT, TWO_TURNS, in_reply], open_processor(toy(name))._stock
    dataset = read(rows, "data.max_length=500", model=toy(name))
    assert_as_stock(dataset, rows, processor, pictures)
    assert [targets_of(processor.tokenizer, labels) for _, labels in dataset_rows(dataset)] == [
        [" sat</s>"],
        [" no</s>"],
        [" sat</s>", " the mat</s>"],
        [" the", "cat</s>"],
    ]
    tokens = sum(ids.count(IMAGE) for ids, _ in dataset_rows(dataset))
    assert (dataset.summary.counts["images"], dataset.summary.counts["image tokens"]) == (6, tokens)


def test_a_template_in_the_processors_files_alone_and_its_bos_hold_for_all_sources(toy, tmp_path, pictures):
    """As LLaVA's does, it takes only lists of parts, moves the images to the front, and writes no BOS."""
    model = shutil.copytree(toy("llava"), tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(model)
    bos = TemplateProcessing(single="<pad> $A", special_tokens=[("<pad>", tokenizer.pad_token_id)])
    tokenizer.backend_tokenizer.post_processor, tokenizer.chat_template = bos, None
    tokenizer.save_pretrained(model)
    (model / "chat_template.jinja").unlink()
    template = (
        "{% for own in messages %}{{ own.role }}: "
        "{% for _ in own.content | selectattr('type', 'eq', 'image') %}<image>\n{% endfor %}"
        "{% for part in own.content | selectattr('type', 'eq', 'text') %}{{ part.text }} {% endfor %}</s>"
        "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
    )
    (model / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    files = [write_rows(tmp_path / "text.jsonl", [TEXT_CHAT]), write_rows(tmp_path / "images.jsonl", [TWO_TURNS])]
    processor = AutoProcessor.from_pretrained(model)
    dataset, _ = Inputs(read_recipe({"model.name": model, "data.train": files}, ())).rows("examples", True)
    assert dataset_rows(dataset)[0][0][0] == tokenizer.pad_token_id
    assert_as_stock(dataset, [TEXT_CHAT, TWO_TURNS], processor, pictures)


@pytest.mark.parametrize("text", ["{{ part.text | trim }}", "{{ part.text }} "], ids=["trims", "pads"])
def test_text_parts_reach_the_template_one_by_one_only_in_a_run_with_images(read, toy, tmp_path, pictures, text):
    processor = open_processor(toy())._stock
    template = processor.chat_template = processor.chat_template.replace("{{ part.text }}", text)
    (tmp_path / "template.jinja").write_text(template)
    setting = f"tokenizer.chat_template={tmp_path}/template.jinja"
    rows = [
        {"messages": [user("the ", " cat", PLACE, "on ", "", " the"), reply("sat ", " on")], "images": ["a.png"]},
        {"messages": [user(PLACE, ""), reply("", "sat ", " on")], "images": ["c.png"]},
        {"messages": [say("system", "yes ", " no"), user(" ", "the ", " cat"), reply("sat ", " on")]},
    ]
    dataset = read(rows, setting, "data.max_length=500")
    assert_as_stock(dataset, rows, processor, pictures)
    targets = ["".join(targets_of(processor.tokenizer, labels)).replace(" ", "") for _, labels in dataset_rows(dataset)]
    assert targets == ["saton</s>"] * 3
    joined = {"messages": [plain("system", "yes  no"), plain("user", " the  cat"), plain("assistant", "sat  on")]}
    assert read(rows[2:], setting).fingerprint() == read([joined], setting).fingerprint()


@pytest.mark.parametrize("system", ["{{ message.content[0].text }}", "{{ message.content }}"], ids=["first", "list"])
def test_text_parts_are_joined_for_a_template_that_would_spoil_them(read, tokenizer, tmp_path, system):
    branch = "{% elif message.role == 'system' %}" + system + "{% else %}{% for"
    (tmp_path / "template.jinja").write_text(tokenizer.chat_template.replace("{% else %}{% for", branch))
    row = CHAT | {"messages": [say("system", "yes ", "no"), *CHAT["messages"]]}
    ((ids, _),) = dataset_rows(read([row], f"tokenizer.chat_template={tmp_path}/template.jinja"))
    assert tokenizer.decode(ids).startswith("system: yes no</s>")


def test_a_model_without_a_template_gets_one_that_its_processor_can_use(toy, tmp_path, pictures):
    model = shutil.copytree(toy("llava"), tmp_path / "model")
    (model / "chat_template.jinja").unlink()
    settings = {"model.name": model, "data.train": write_rows(tmp_path / "rows.jsonl", [CHAT, TEXT_CHAT])}
    dataset, _ = (inputs := Inputs(read_recipe(settings, ()))).rows("examples", True)
    processor = AutoProcessor.from_pretrained(model, chat_template=inputs.tokenizer.chat_template)
    assert_as_stock(dataset, [CHAT, TEXT_CHAT], processor, pictures)
    assert processor.apply_chat_template(CHAT["messages"]) == "### User\n<image>the cat\n\n### Assistant\nsat</s>"


_WITH_IMAGES = [name for name, source in SOURCES.items() if "<|image_pad|>" in source]


@pytest.mark.parametrize("name", sweep_except(_WITH_IMAGES, "qwen2_5_vl"))
def test_published_templates_have_the_targets_that_they_have_without_images(read, tokenizer, tmp_path, name):
    (tmp_path / "template.jinja").write_text(SOURCES[name].replace("<|im_end|>", "</s>"))
    questions = [(PLACE, "the cat"), ("the cat", PLACE), ("the ", PLACE, " cat\n"), (PLACE,), (PLACE, " ")]
    rows = [
        {"messages": [user(*own), reply("sat"), user(*own), reply("on")], "images": ["c.png"] * 2} for own in questions
    ]
    rows.append({"messages": [user("the cat"), reply("sat"), user("the cat"), reply("on")]})
    dataset = read(rows, f"tokenizer.chat_template={tmp_path}/template.jinja", "data.max_length=500")
    *with_images, without = (targets_of(tokenizer, labels) for _, labels in dataset_rows(dataset))
    assert with_images == [without] * len(questions)


def test_every_form_gives_the_same_row(read, tmp_path):
    def with_part(**part):
        return {"messages": [user({"type": "image"} | part, "the cat"), reply("sat")]}

    def turns(question):
        return [{"from": "human", "value": question}, {"from": "gpt", "value": "sat"}]

    uri, strings = data_uri((tmp_path / "a.png").read_bytes()), [plain("user", "the cat"), plain("assistant", "sat")]
    forms = [
        CHAT,
        {"messages": CHAT["messages"], "Image": "a.png"},
        {"messages": json.dumps(CHAT["messages"]), "images": '["a.png"]'},
        with_part(text=None, index=0) | {"images": [{"bytes": None, "path": "a.png"}]},
        with_part(path="a.png") | {"images": None},
        with_part(image=str(tmp_path / "a.png")) | {"images": []},
        with_part(url=uri),
        with_part(base64=uri.partition(",")[2]),
        with_part(type="image_url", image_url={"url": uri, "detail": "low"}),
        {"id": "1", "conversations": turns("<image>\nthe cat"), "image": "a.png"},
        {"conversations": turns("<image>the cat"), "images": ["a.png"]},
        {"messages": strings, "image": "a.png"},
        {"prompt": strings[:1], "completion": strings[1:], "image": "a.png"},
        {"prompt": [user(PLACE, "the cat")], "completion": "sat", "image": "a.png"},
        {"instruction": "the cat", "output": "sat", "image": "a.png"},
        {"texts": [{"user": "the cat", "assistant": "sat", "source": "cats"}], "images": ["a.png"]},
    ]
    dataset = read(forms)
    assert dataset_rows(dataset) == dataset_rows(dataset)[:1] * len(forms)
    assert len({image.ref.digest for item in range(len(forms)) for image in dataset.images(item)[0]}) == 1
    renamed = read([{"messages": strings, "photo": "a.png"}], "data.columns.images=photo")
    assert dataset_rows(renamed) == dataset_rows(dataset)[:1]


def test_arrow_gives_the_rows_that_json_gives(read, toy, tmp_path):
    """Arrow gives each part the keys of all parts, and each row the column."""
    rows = [CHAT, TEXT_CHAT, TWO_TURNS]
    held = [
        row | {"images": [{"bytes": (tmp_path / name).read_bytes()} for name in row.get("images", ())]} for row in rows
    ]
    parquet.write_table(pyarrow.Table.from_pylist(held), file := tmp_path / "rows.parquet")
    assert read_rows(toy(), file, file.read_bytes()).fingerprint() == read(rows).fingerprint()


def test_parts_take_the_columns_images_by_index_or_in_order_beside_those_with_their_own(read):
    def chat(*parts):
        return {"messages": [user(*parts), reply("sat")], "images": ["a.png", "b.png"]}

    rows = [chat(PLACE | {"index": 1}, PLACE | {"index": 0}), chat(PLACE, PLACE | {"path": "c.png"}, PLACE)]
    assert names_of(read(rows)) == [["b.png", "a.png"], ["a.png", "c.png", "b.png"]]


def test_captions_and_plain_pairs_get_no_template_and_join_no_block(read, tokenizer):
    image = "<|vision_start|>" + "<|image_pad|>" * 4 + "<|vision_end|>"
    rows = [
        {"text": "the cat", "image": "c.png"},
        {"caption": "the cat", "image": "c.png"},
        {"text": "the<image> cat", "image": "c.png"},
        {"question": "the cat", "answer": " sat", "image": "c.png"},
        {"text": "yes", "image": None},
    ]
    assert [(tokenizer.decode(ids), targets_of(tokenizer, labels)) for ids, labels in dataset_rows(read(rows))] == [
        *[(f"{image}the cat</s>", ["the cat</s>"])] * 2,
        (f"the{image} cat</s>", ["the", " cat</s>"]),
        (f"{image}the cat sat</s>", [" sat</s>"]),
        ("yes</s>", ["yes</s>"]),
    ]


def test_both_sides_of_a_pair_have_the_prompts_images(open_inputs):
    question = user(PLACE | {"path": "a.png"}, "the cat")
    rows = [
        {"prompt": [user(PLACE, "the cat")], "chosen": [reply("yes")], "rejected": [reply("no")], "images": ["a.png"]},
        {"chosen": [question, reply("yes")], "rejected": [question, reply("no")]},
        {"prompt": "the cat", "chosen": " sat", "rejected": " on"},
    ]
    dataset, _ = open_inputs(rows).rows("pairs", True)
    assert dataset_rows(dataset)[:2] == dataset_rows(dataset)[2:4]
    assert names_of(dataset) == [["a.png"]] * 4 + [[]] * 2
    assert [len(batch.get("image_inputs", ())) for batch in dataset.sequential_batches(2)] == [4, 0]


def test_prompts_keep_their_images_but_no_pixels(open_inputs, toy, tmp_path, pictures):
    uri = data_uri(encode(pictures["a.png"]))
    rows = [CHAT | {"level": 1}, {"prompt": [user(PLACE | {"url": uri}, "the cat")]}, TEXT_CHAT]
    inputs = open_inputs(rows)
    dataset, _ = inputs.rows("prompts", True)
    (batch,) = dataset.sequential_batches(3)
    row = CHAT | {"messages": CHAT["messages"][:1]}
    stock = stock_output(open_processor(toy())._stock, row, pictures, add_generation_prompt=True)["input_ids"][0]
    assert batch["input_ids"][:2].tolist() == [stock.tolist()[:-1]] * 2  # the last space is the reply's
    first, second, third = batch["prompts"]
    assert first.text == "user: <|vision_start|><|image_pad|><|vision_end|>the cat</s>assistant: "
    assert (first.columns["images"], first.columns["level"], first.messages) == (["a.png"], 1, row["messages"])
    assert np.array_equal(second.images[0].open(), pictures["a.png"])
    assert uri[-40:] not in str(dataset.parts[0].store.note(1))
    assert (third.images, batch["image_inputs"][2]) == ((), None)
    given = inputs.encode_prompts(["the cat"], True, [ImageRef.of_path(tmp_path / "a.png")])
    assert torch.equal(given["input_ids"], batch["input_ids"][:1])
    assert given["image_inputs"][0].identity() == batch["image_inputs"][0].identity()


def test_an_ignored_picture_stays_out_of_the_cache_and_in_the_fingerprint(toy, tmp_path, pictures, monkeypatch):
    def read(cache):
        monkeypatch.setenv("PLAIT_CACHE", str(tmp_path / cache))
        recipe = read_recipe({"model.name": toy(), "data.train": file}, ["data.columns.ignore=[image,uri]"])
        return Inputs(recipe).rows("prompts", True)[0]

    def log_sizes(_):
        sizes.append(sum(own.stat().st_size for own in tmp_path.rglob("*") if "unfinished" in str(own.name)))

    encoded, sizes = encode(pictures["a.png"]), []
    row = {"prompt": "the cat", "image": {"bytes": encoded, "path": "a.png"}, "uri": data_uri(encoded), "id": b"a" * 30}
    parquet.write_table(pyarrow.Table.from_pylist([row]), file := tmp_path / "rows.parquet")
    monkeypatch.setattr(prepare.LengthFitter, "finish", log_sizes)
    dataset = read("cache")
    kept = {"prompt": "the cat", "image": {"bytes": None, "path": "a.png"}, "uri": None, "id": str(row["id"])}
    assert dataset.parts[0].store.note(0)["columns"] == kept
    monkeypatch.setattr(group_tokenizer, "holds_pictures", lambda _: False)
    assert read("whole").fingerprint() == dataset.fingerprint()
    assert sizes[0] == 0 < sizes[1]


def test_files_that_are_left_out_are_named_once(toy, tmp_path, caplog):
    for split in ("train", "test"):
        write_rows(tmp_path / f"{split}.jsonl", [CHAT])
    with caplog.at_level("INFO"):
        start_preparation(read_recipe({"model.name": toy(), "data.train": tmp_path}, ()), is_strict=True)
    assert caplog.text.count("left out test.jsonl") == 1


def test_captions_beside_their_pictures_get_a_warning(tmp_path, caplog):
    for name in ("a.txt", "story.txt"):
        (tmp_path / name).write_text("the cat")
    Source("data.train", str(tmp_path)).fingerprint()
    assert "are read without their pictures, a.png. " in caplog.text


def test_a_given_prompts_tags_place_its_pictures(open_inputs, tmp_path):
    inputs = open_inputs([{"prompt": [user("the", PLACE, "cat")], "images": ["a.png"]}])
    (batch,) = inputs.rows("prompts", True)[0].sequential_batches(1)
    refs = [ImageRef.of_path(tmp_path / "a.png")]
    assert torch.equal(inputs.encode_prompts(["the<image>\ncat"], True, refs)["input_ids"], batch["input_ids"])
    with pytest.raises(plait.Refusal, match="Prompt 1 has 2 `<image>` for 1 --image"):
        inputs.encode_prompts(["the", "<image><image>"], True, refs)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (CHAT | {"images": ["a.png", "b.png"]}, "has 1 place for images, but 2 in `images`"),
        (CHAT | {"images": None}, "has 1 place for images, but none in `images`"),
        ({"text": "<image><image>", "image": "a.png"}, "has 2 places for images, but 1 in `image`"),
        (
            {"messages": [user("<image>the cat"), reply("sat")], "images": []},
            "1 place for images, but none in `images`",
        ),
        ({"prompt": "<image>the", "completion": "cat", "image": None}, "1 place for images, but none in `image`"),
        (CHAT | {"images": ["d.png"]}, "d.png doesn't exist"),
        ({"messages": [user(PLACE | {"url": "https://example.invalid/a.png"}), reply("sat")]}, "is a URL"),
        ({"messages": [user("<|image_pad|>"), reply("sat")]}, r"has `<\|image_pad\|>` where no image is"),
        (CHAT | {"messages": [user(PLACE), reply("<|image_pad|>")]}, "where no image is"),
        ({"input_ids": [5, IMAGE]}, "where no image is"),
        ({"input_ids": [5, IMAGE], "image": "a.png"}, "images beside token ids"),
        ({"messages": [user({"type": "text", "content": "a"}), reply("sat")]}, "'text' whose `text` is missing"),
        ({"messages": [user({"type": "text", "text": 1}), reply("sat")]}, "whose `text` is of type int"),
        ({"messages": [user({"type": "file"}), reply("sat")]}, "'file'. plait trains on text and images"),
        ({"messages": [user({"type": "input_audio"}), reply("sat")]}, "doesn't train on audio"),
        ({"messages": [user({"type": "video", "path": "a.mp4"}), reply("sat")]}, "doesn't train on video"),
        (TEXT_CHAT | {"videos": ["a.mp4"]}, "`videos` holds video.*data.columns.ignore=videos"),
        (TEXT_CHAT | {"image_path": "a.png"}, "set data.columns.images=image_path"),
    ],
)
def test_a_bad_row_is_named(read, row, message):
    with pytest.raises(plait.Refusal, match=rf"rows\.jsonl, line 2: .*{message}"):
        read([CHAT, row])


def test_rows_of_text_skip_the_work_for_images(read, monkeypatch):
    for module, name in ((store, "truncate"), (image_columns, "_parts"), (embedded, "encoded_picture")):
        monkeypatch.setattr(module, name, None)
    monkeypatch.setattr(LengthSample, "from_store", lambda *_: LengthSample())
    assert len(read([TEXT_CHAT, {"prompt": "the dog", "completion": " sat"}])) == 2


def test_a_template_that_drops_an_image_is_refused(read):
    template = "{% for own in messages %}{% for part in own.content %}{{ part.text }}{% endfor %}</s>{% endfor %}"
    with pytest.raises(plait.Refusal, match=r"line 1: the chat template writes .* 0 times for the row's 1 image\."):
        read([CHAT], f"tokenizer.chat_template={json.dumps(template)}")


def test_a_typed_placeholder_is_refused_only_beside_a_source_with_images(open_inputs, tmp_path, caplog):
    rows = [{"text": "the <|image_pad|>"}]
    (inputs := open_inputs(rows)).rows("examples", True)
    assert not inputs.has_images
    assert "1 row whose text has the model's image token" in caplog.text
    with pytest.raises(plait.Refusal, match="where no image is"):
        open_inputs(rows, f"data.eval={write_rows(tmp_path / 'eval.jsonl', [CHAT])}").rows("examples", True)


def test_a_text_model_takes_such_rows_only_without_their_images(read, gpt2_folder):
    rows = [CHAT, {"messages": [user(PLACE | {"path": "missing.png"}, "the cat"), reply("sat")]}]
    with pytest.raises(Undecided, match=r"(?s)line 1: .*no vision tower.*data.columns.ignore=images"):
        read(rows, model=gpt2_folder)
    without = read([{"messages": [user("the cat"), reply("sat")]}] * 2, model=gpt2_folder).fingerprint()
    assert read(rows, "data.columns.ignore=images", model=gpt2_folder).fingerprint() == without


def test_no_cut_goes_through_an_image(read, caplog):
    whole = read([TWO_TURNS])
    ((ids, _),), ((first, second),) = dataset_rows(whole), whole.images(0)
    for limit, length, names in [(second.stop - 1, second.start, ["a.png"]), (second.stop, second.stop, [*SIZES][:2])]:
        cut = read([TWO_TURNS], f"data.max_length={limit}")
        assert (dataset_rows(cut)[0][0], names_of(cut)) == (ids[:length], [names])
    short = f"data.max_length={first.stop - 1}"
    assert names_of(read([TWO_TURNS, {"text": "the cat"}], short)) == [[]]
    assert "1 row dropped, since a cut would leave no target beside the images. data.image_processor" in caplog.text
    for overlong in ("cut", "error"):
        with pytest.raises(plait.Refusal, match=r"data\.image_processor can make"):
            read([TWO_TURNS], short, f"data.overlong={overlong}")


def test_the_cache_and_the_fingerprint_follow_the_pictures(toy, tmp_path, monkeypatch):
    def read(folder, *words):
        recipe = read_recipe({"model.name": toy(), "data.train": folder / "rows.jsonl"}, words)
        return Inputs(recipe).rows("examples", True)[0]

    here, there = tmp_path / "here", tmp_path / "there"
    draw_picture(0, path=here / "a.png")
    write_rows(here / "rows.jsonl", [TEXT_CHAT, CHAT])
    first = read(here)
    with monkeypatch.context() as patch:
        patch.setattr(job_stores, "prepare", None)
        assert read(here).fingerprint() == first.fingerprint()
    copied = read(shutil.copytree(here, there))
    assert copied.fingerprint() == first.fingerprint()
    assert copied.images(1)[0][0].ref.file == str(there / "a.png")
    assert read(here, "data.image_processor.max_pixels=256").images(1)[0][0].tokens < first.images(1)[0][0].tokens
    draw_picture(1, path=here / "a.png")
    changed = read(here)
    assert dataset_rows(changed) == dataset_rows(first)
    assert changed.fingerprint() != first.fingerprint()
    assert changed.parts[0].store.hashes[1] != first.parts[0].store.hashes[1]
    (here / "a.png").unlink()
    with pytest.raises(plait.Refusal, match=r"line 2: the image a\.png doesn't exist"):
        read(here)


def test_a_dropped_row_comes_back_with_a_smaller_picture(open_inputs, tmp_path):
    inputs = open_inputs([CHAT, TEXT_CHAT], "data.max_length=30", "data.overlong=drop")
    assert len(inputs.rows("examples", True)[0]) == 1
    draw_picture(0, (8, 8), tmp_path / "a.png")
    assert len(inputs.rows("examples", True)[0]) == 2


def test_a_picture_that_changes_after_a_stop_is_read_again(open_inputs, tmp_path, monkeypatch):
    def stop(self):
        raise KeyboardInterrupt

    inputs = open_inputs([CHAT])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(prepare.LengthFitter, "finish", stop)
        inputs.rows("examples", True)
    draw_picture(1, (8, 8), tmp_path / "a.png")
    assert inputs.rows("examples", True)[0].images(0)[0][0].ref.size() == (8, 8)


@pytest.mark.slow
def test_workers_give_the_same_rows(read, tmp_path, monkeypatch):
    rows = [CHAT, TEXT_CHAT, TWO_TURNS] * 50
    alone = read(rows).fingerprint()
    monkeypatch.setenv("PLAIT_CACHE", str(tmp_path / "cache"))
    use_two_workers(monkeypatch)
    assert read(rows).fingerprint() == alone


def test_a_sample_knows_the_images_as_the_store_does(open_inputs):
    sampled, stored = (open_inputs([TEXT_CHAT, TWO_TURNS, CHAT]) for _ in range(2))
    sampled.sample("examples", True)
    dataset, _ = stored.rows("examples", True)
    for inputs in (sampled, stored):
        assert inputs.has_images
        assert inputs.samples[0].image_tokens == [ids.count(IMAGE) for ids, _ in dataset_rows(dataset)]
        assert len(inputs.largest_images()["image_grid_thw"]) == 2


def test_the_preview_names_each_image_in_its_place(read, tokenizer, capsys):
    dataset = read([CHAT, TEXT_CHAT])
    capsys.readouterr()
    print_preview(dataset, 1, tokenizer)
    assert "user: [a.png, 32x24: 12 image tokens and 2 marks]the cat</s>assistant:« sat</s>»" in capsys.readouterr().out
    print_as_json(dataset, 2)
    first, second = map(json.loads, capsys.readouterr().out.splitlines())
    start = first["input_ids"].index(IMAGE) - 1
    assert first["images"] == [{"name": "a.png", "size": [32, 24], "start": start, "stop": start + 14, "tokens": 12}]
    assert "images" not in second
