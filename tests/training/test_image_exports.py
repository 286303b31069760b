"""The exports of runs on a vision-language model, and the commands that take such a run."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

from plait.training.inputs import Inputs
from plait.training.recipes import read_recipe
from tests.support.data import dataset_rows
from tests.support.parity import assert_bit_equal
from tests.support.pictures import draw_picture
from tests.support.processors import save_toy
from tests.support.published import stored_tensors
from tests.support.runs import as_arguments, assert_same_run, command
from tests.support.vision import is_tower

pytestmark = pytest.mark.usefixtures("logging_as_it_was")

QUESTION = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "the cat"}]}
ANSWER = {"role": "assistant", "content": [{"type": "text", "text": "sat"}]}
RUN = {"model.name": "base", "data.train": "images.jsonl", "train.device": "cpu", "train.steps": 2}
RUN |= {"train.batch_size": 2, "optimizer.lr": 1e-2, "optimizer.schedule": "constant", "output.dir": "run"}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_toy("llava", "base")
    draw_picture(path=tmp_path / "picture.png")
    text = {"messages": [{"role": "user", "content": "the dog"}, ANSWER]}
    image = {"messages": [QUESTION, ANSWER], "images": ["picture.png"]}
    for name, rows in {"images": [image, text], "text": [text, text], "one": [image]}.items():
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def succeeds(*arguments):
    done = command(*arguments)
    assert done.exit_code == 0, (done.stderr, done.exception)
    return done.stdout


def train(**settings):
    succeeds("train", *as_arguments(RUN | settings))


def loss_on(rows, model="run"):
    return json.loads(succeeds("eval", model, f"data.eval={rows}.jsonl", "--json"))["loss"]


def load_by_card(folder):
    card = Path(folder, "README.md").read_text()
    assert "pipeline_tag: image-text-to-text" in card
    (code,) = re.findall(r"```python\n(.*?)```", card, re.DOTALL)
    exec(code.replace("path/to/this/folder", folder), names := {})
    return names["processor"], names["model"]


@torch.no_grad()
def stock_loss(processor, model):
    prompt, whole = (
        processor(text=text, images=draw_picture(), add_special_tokens=False, return_tensors="pt")
        for text in (
            processor.apply_chat_template([QUESTION], add_generation_prompt=True).rstrip(),
            processor.apply_chat_template([QUESTION, ANSWER]),
        )
    )
    labels = whole.input_ids.clone()
    labels[:, : prompt.input_ids.shape[1]] = -100
    return model(**whole, labels=labels).loss.item()


@pytest.mark.parametrize("lora", [None, pytest.param({"rank": 2}, marks=pytest.mark.sweep)], ids=str)
def test_the_cards_code_gives_the_runs_model_with_its_processors_settings_and_template(lora):
    template = Path("base/chat_template.jinja").read_text()
    Path("base/chat_template.json").write_text(json.dumps({"chat_template": template.replace(": ", "? ")}))
    settings = {"model.lora": lora, "model.train_vision": True, "data.image_processor": {"image_mean": [0, 0, 0]}}
    train(**settings, **{"tokenizer.chat_template": template.replace(": ", "! ")})
    succeeds("export", "run", "merged", "--merge")
    losses = [stock_loss(*load_by_card(folder)) for folder in ("run/model", "merged")]
    assert losses == pytest.approx([loss_on("one")] * 2, rel=1e-5)
    assert loss_on("text") == pytest.approx(loss_on("text", "model.name=merged"), rel=1e-5)


@pytest.mark.parametrize(
    "lora", [pytest.param(None, marks=pytest.mark.slow), pytest.param({"rank": 2}, marks=pytest.mark.sweep)], ids=str
)
def test_text_alone_gets_the_bos_and_the_template_that_it_got_beside_images(lora):
    tokenizer = AutoTokenizer.from_pretrained("base")
    bos = TemplateProcessing(single="<pad> $A", special_tokens=[("<pad>", tokenizer.pad_token_id)])
    tokenizer.backend_tokenizer.post_processor = bos
    tokenizer.save_pretrained("base")
    template = tokenizer.chat_template.replace(": ", "? ")
    Path("base/chat_template.json").write_text(json.dumps({"chat_template": template}))
    train(**{"model.lora": lora, "train.steps": 1})

    def ids_of(settings, rows):
        inputs = Inputs(read_recipe({"model.name": "base", "data.train": f"{rows}.jsonl"} | settings, ()))
        row, _ = dataset_rows(inputs.rows("examples", True)[0])[1]
        return row, inputs.encode_prompts(["the dog"], True)["input_ids"][0].tolist()

    trained, prompt = ids_of({}, "images")
    assert tokenizer.decode(trained) == "<pad>user? the dog</s>assistant? sat</s>"
    assert ids_of({"model.lora.adapter" if lora else "model.name": "run/model"}, "text") == (trained, prompt)
    assert tokenizer.decode(ids_of({}, "text")[0]) == "user: the dog</s>assistant: sat</s>"
    assert loss_on("images") == pytest.approx((loss_on("one") + loss_on("text")) / 2, rel=1e-5)


@pytest.mark.slow
def test_a_run_resumes_with_a_rate_for_its_tower_unless_the_processor_has_changed():
    settings = {"model.train_vision": True, "optimizer.groups": [{"parameters": ["vision_tower"], "lr": 1e-5}]}
    train(**settings, **{"output.dir": "unbroken"})
    train(**settings, **{"train.steps": 1})
    shutil.copytree("run", "changed")
    succeeds("train", "run", "train.steps=2")
    assert_same_run(Path("run"), Path("unbroken"))
    before, after = stored_tensors("base"), stored_tensors("run/model")
    moves = {key: (after[key] - before[key]).abs().max() for key in before}
    assert 1e-5 < max(moves[key] for key in filter(is_tower, moves)) < 3e-5
    assert moves["multi_modal_projector.linear_1.weight"] > 1e-2

    file = Path("base/preprocessor_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"do_normalize": False}))
    assert "the settings of the processor have changed" in command("train", "changed", "train.steps=2").stderr
    succeeds("train", "changed", "train.steps=2", "train.accept_changes=true")


@pytest.mark.sweep
@pytest.mark.parametrize("lora", [None, {"rank": 2}], ids=str)
def test_a_run_on_text_reads_pictures_and_goes_on_with_them_in_its_evaluation(lora):
    train(**{"model.lora": lora, "data.train": "text.jsonl", "train.steps": 1})
    assert "pipeline_tag: text-generation" in Path("run/model/README.md").read_text()
    assert succeeds("generate", "run", "--image", "picture.png", "--prompt", "the cat", "generate.max_new_tokens=2")
    succeeds("train", "run", "train.steps=2", "data.eval=one.jsonl")
    succeeds("train", "run", "train.steps=3", "data.eval=text.jsonl")
    train(**{"model.lora": lora, "data.train": "text.jsonl", "train.steps": 3, "output.dir": "unbroken"})
    assert_bit_equal(stored_tensors("run/model"), stored_tensors("unbroken/model"))
