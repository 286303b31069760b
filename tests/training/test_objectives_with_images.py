"""Preferences, rollouts, rewards, teachers and `plait generate` on rows with images."""

import json
from unittest import mock

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoModelForSequenceClassification, AutoTokenizer

import plait
from plait.data.dataset import Prompt
from plait.data.images.pictures import ImageRef
from plait.engine.engine import Engine
from plait.errors import Refusal
from plait.kernels.fp64 import force_fp64
from plait.training import setup
from plait.training.rl.rewards.classifier import ClassifierInput, RewardClassifier
from plait.training.rl.rewards.rewards import Completions, Rewards
from tests.support.marks import sweep_only
from tests.support.objectives import run_of, write_rows
from tests.support.parity import logged_warnings, on_ranks
from tests.support.pictures import draw_picture
from tests.support.processors import open_processor, save_toy
from tests.support.runs import command, deterministic_metrics, metrics_of
from tests.support.vision import IMAGE

pytestmark = pytest.mark.usefixtures("logging_as_it_was")

PICTURES = [["0.png"], [], ["1.png", "2.png"], ["2.png"]]
REWARD = """
def near(completion_ids, images, **others):
    return [ids[0] / 100 + sum(own.getpixel((0, 0))[0] for own in seen) for ids, seen in zip(completion_ids, images)]
"""
VIDEO, CPU = 311, torch.device("cpu")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    for number, size in enumerate([(32, 24), (16, 16), (16, 32)]):
        draw_picture(number, size, folder / f"{number}.png")
    for name in ("qwen3_vl", "gemma3"):
        save_toy(name, folder / name, torch.float64)
    return folder


def question(count, text="the cat"):
    return [{"role": "user", "content": [*[{"type": "image"}] * count, {"type": "text", "text": text}]}]


def reply(text):
    return [{"role": "assistant", "content": text}]


ROWS = [
    {"prompt": question(len(own), "the cat" + " sat" * row), "images": own, "wanted": 30 * row}
    for row, own in enumerate(PICTURES)
]
PAIRS = [
    {key: row[key] for key in ("prompt", "images")} | {"chosen": reply("yes"), "rejected": reply("no mat")}
    for row in ROWS
]


def run_on_images(objective, folder, name, output):
    rows = {"ppo": ROWS, "grpo": ROWS, "dpo": PAIRS, "reward": PAIRS}.get(objective)
    rows = rows or [{"messages": row["prompt"] + reply("yes"), "images": row["images"]} for row in ROWS]
    data = {"data.train": write_rows(folder / f"{objective}.jsonl", rows), "train.steps": 2}
    settings = run_of(objective, folder / name, output) | data
    (output / "reward.py").write_text(REWARD)
    return settings


def stock_inputs(model_folder, chat, pictures, **options):
    """The inputs of one chat, put together without plait's tokenization."""
    processor, tokenizer = open_processor(model_folder), AutoTokenizer.from_pretrained(model_folder)
    images = [ImageRef.of_path(path).open() for path in pictures]
    first, *rest = tokenizer.apply_chat_template(chat, tokenize=False, **options).split(processor.placeholder)
    expanded = processor.expand([image.size for image in images])
    text = first + "".join(own + after for own, after in zip(expanded, rest, strict=True))
    ids = tokenizer(text, add_special_tokens=processor.adds_special_tokens, return_tensors="pt").input_ids
    inputs = processor.inputs(images) if images else {}
    types = "token_type_ids" if "Gemma" in type(processor._stock).__name__ else "mm_token_type_ids"
    inputs |= {"input_ids": ids, types: (ids == IMAGE).long()}
    return {key: own.double() if own.is_floating_point() else own for key, own in inputs.items()}


def stock_model(model_folder, kind=AutoModelForImageTextToText):
    return kind.from_pretrained(model_folder, dtype=torch.float64, attn_implementation="eager")


def stock_logprob(model, folder, name, pair, side):
    pictures = [folder / own for own in pair["images"]]
    inputs = stock_inputs(folder / name, pair["prompt"] + pair[side], pictures)
    # The template ends in a space, which is left to the reply.
    start = stock_inputs(folder / name, pair["prompt"], pictures, add_generation_prompt=True)["input_ids"][0]
    ids = inputs["input_ids"][0]
    shared = int((ids[: len(start)] == start).cumprod(0).sum())
    with force_fp64(torch.float64):
        logprobs = model(**inputs, use_cache=False).logits[0, :-1].log_softmax(-1)
    return logprobs.gather(1, ids[1:, None])[shared - 1 :].sum()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_vl", *sweep_only(["gemma3"])])
def test_dpo_has_the_stock_loss_and_gradient_and_runs_the_tower_once_for_a_pair(name, folder, tmp_path):
    settings = run_on_images("dpo", folder, name, tmp_path) | {"model.train_vision": True, "train.clip": 0}
    plait.train(settings | {"train.steps": 1})
    policy, reference = stock_model(tmp_path / "run/model"), stock_model(folder / name)
    kind, calls = type(policy.model), []
    get_features = kind.get_image_features

    def counted(self, pixel_values, *args, **kwargs):
        is_estimate = next(self.parameters()).is_meta
        if self.config.text_config.vocab_size > IMAGE and not is_estimate:  # the probe's model has fewer tokens
            calls.append(len(pixel_values))
        return get_features(self, pixel_values, *args, **kwargs)

    with mock.patch.object(kind, "get_image_features", counted):
        second = metrics_of(plait.train(settings))[1]
    ratios = [
        stock_logprob(policy, folder, name, pair, side) - stock_logprob(reference, folder, name, pair, side).detach()
        for pair in PAIRS
        for side in ("chosen", "rejected")
    ]
    chosen, rejected = 0.1 * torch.stack(ratios).view(-1, 2).T
    (loss := -torch.nn.functional.logsigmoid(chosen - rejected).mean()).backward()
    norm = torch.nn.utils.get_total_norm([own.grad for own in policy.parameters() if own.grad is not None])
    assert (second["loss"], second["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-9)
    once = [stock_inputs(folder / name, question(len(own)), [folder / each for each in own]) for own in PICTURES if own]
    assert sum(calls) == 2 * sum(len(own["pixel_values"]) for own in once)  # for the policy and for the reference


@pytest.mark.slow
@pytest.mark.parametrize(
    ("objective", "more"),
    [
        ("grpo", {"layout.pipeline": 2}),
        pytest.param("grpo", {"layout.data": 2, "layout.zero": 3, "model.lora.rank": 2}, marks=pytest.mark.sweep),
        pytest.param("ppo", {"layout.tensor": 2, "ppo.num_mini_batches": 2}, marks=pytest.mark.sweep),
        pytest.param("dpo", {"layout.context": 2, "model.lora.rank": 2}, marks=pytest.mark.sweep),
        pytest.param("distill", {"layout.data": 2}, marks=pytest.mark.sweep),
    ],
    ids=str,
)
def test_two_layouts_give_the_same_steps(objective, more, folder, tmp_path):
    plain = {key: value for key, value in more.items() if not key.startswith("layout")}
    alone, parallel = (run_on_images(objective, folder, "qwen3_vl", tmp_path / name) for name in ("one", "two"))
    one, two = map(deterministic_metrics, (plait.train(alone | plain), on_ranks(2, plait.train, parallel | more)))
    assert two == [pytest.approx(line, rel=1e-8, abs=1e-10) for line in one]
    assert all(line["grad_norm"] > 0 for line in one)


def test_rollouts_keep_their_images_and_sample_no_placeholder(folder, tmp_path):
    settings = run_on_images("ppo", folder, "qwen3_vl", tmp_path) | {"train.steps": 1, "data.shuffle": False}
    settings |= {"generate.sequence_bias": [[[token], 50.0] for token in (IMAGE, VIDEO, 9)], "ppo.epochs": 1}
    settings |= {"generate.suppress_tokens": [9], "ppo.num_mini_batches": 2}
    (tmp_path / "reward.py").write_text("def near(images, **others):\n    return [len(own) for own in images]")
    with mock.patch.object(Engine, "step", autospec=True, side_effect=Engine.step) as step:
        run = plait.train(settings)
    for first, ((_, batch, _), _) in enumerate(step.call_args_list):
        assert not {IMAGE, VIDEO, 9} & {*batch["input_ids"][batch["completion_mask"]].tolist()}
        counts = [len(own.load()["image_grid_thw"]) if own else 0 for own in batch["image_inputs"]]
        assert counts == batch["rewards"].tolist() == [*map(len, PICTURES[first::2])]
    assert step.call_count == 2
    samples = [json.loads(line) for line in (run / "samples.jsonl").read_text().splitlines()]
    assert [sample.get("images", []) for sample in samples] == PICTURES


def completions_of(folder, column):
    ref = ImageRef.of_path(folder / "0.png")
    with_image = Prompt("row 1", "<image>the cat", {column: [ref.name]}, question(1), (ref,), column)
    return Completions([with_image, Prompt("row 2", "the cat", {column: None}, None)], ["yes", "no"], [[5], [6]])


def test_a_reward_function_gets_pil_images_that_are_decoded_only_if_it_uses_them(folder):
    seen = {}
    with mock.patch.object(ImageRef, "open", autospec=True, side_effect=ImageRef.open) as opened:
        reward = Rewards(lambda **given: seen.update(given) or [0, 1], ["image"], CPU, False, image_text="<image>")
        assert reward(completions_of(folder, "image")) == [0, 1]
        (picture, none), expected = seen["image"], draw_picture(0, (32, 24))
        assert (picture.size, none, opened.call_count) == ((32, 24), None, 0)
        assert seen["images"][0][0] is seen["prompts"][0][0]["content"][0]["image"] is picture
        assert picture.convert("L").tobytes() == expected.convert("L").tobytes()
        assert (picture.tobytes(), seen["images"][1], opened.call_count) == (expected.tobytes(), [], 1)


@pytest.mark.slow
def test_a_reward_model_trained_on_images_sees_them_as_a_reward(folder, tmp_path):
    run = plait.train(run_on_images("reward", folder, "gemma3", tmp_path) | {"data.eval": str(folder / "reward.jsonl")})
    stock = stock_model(run / "model", AutoModelForSequenceClassification)
    reward = RewardClassifier(str(run / "model"), None, CPU, False, image_text="<start_of_image>")
    expected, inputs = [], []
    for pair in PAIRS:
        paths = [folder / own for own in pair["images"]]
        messages = pair["prompt"] if paths else [{"role": "user", "content": pair["prompt"][0]["content"][0]["text"]}]
        for side in (pair["chosen"], pair["rejected"]):
            with force_fp64(torch.float64):
                expected.append(stock(**stock_inputs(run / "model", pair["prompt"] + side, paths)).logits.item())
            prompt = Prompt("row", "", {}, messages, tuple(map(ImageRef.of_path, paths)))
            inputs.append(reward.text_of(prompt, side[0]["content"] + "<start_of_image>" * bool(paths)))
    assert reward(inputs) == pytest.approx(expected, abs=1e-4)  # it runs in fp32
    margin = (sum(expected[::2]) - sum(expected[1::2])) / len(PAIRS)
    assert metrics_of(run)[-1]["eval_margin"] == pytest.approx(margin, rel=1e-8)


def test_a_classifier_without_a_tower_reads_the_text_alone_and_says_so(folder, gpt2_folder, tmp_path):
    AutoModelForSequenceClassification.from_pretrained(gpt2_folder, num_labels=1).save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(gpt2_folder).save_pretrained(tmp_path)
    with logged_warnings() as warnings:
        reward = RewardClassifier(str(tmp_path), None, CPU, False, image_text="<image>")
    chat, text = completions_of(folder, "image").rows[0], [{"role": "user", "content": "the cat"}]
    assert reward.text_of(chat, "yes") == reward.text_of(Prompt("", "", {}, text), "yes")
    assert reward.text_of(Prompt("", chat.text, {}, None, chat.images), " sat") == ClassifierInput("the cat sat", True)
    assert ["can't see images" in warning for warning in warnings] == [True]


@pytest.mark.slow
def test_a_teacher_that_takes_other_pixels_or_none_is_refused(folder, gpt2_folder, tmp_path):
    other = save_toy("qwen3_vl", tmp_path / "other")
    settings = json.loads((other / "preprocessor_config.json").read_text()) | {"image_mean": [0.1, 0.2, 0.3]}
    (other / "preprocessor_config.json").write_text(json.dumps(settings))
    for teacher, message in ((other, "processes images otherwise"), (gpt2_folder, "has no vision tower")):
        with pytest.raises(Refusal, match=message):
            plait.train(run_on_images("distill", folder, "qwen3_vl", tmp_path) | {"distill.teacher": str(teacher)})


def generated_by_command(*arguments):
    result = command("generate", *arguments, "generate.max_new_tokens=4", "train.precision=fp64", "--json")
    assert result.exit_code == 0, result.output
    return [json.loads(line)["tokens"] for line in result.stdout.splitlines()]


def stock_completion(model, model_folder, pictures, text="the cat"):
    inputs = stock_inputs(model_folder, question(len(pictures), text), pictures, add_generation_prompt=True)
    inputs = {key: own[:, :-1] if key.endswith("_ids") else own for key, own in inputs.items()}  # without the space
    with force_fp64(torch.float64):
        return model.generate(**inputs, max_new_tokens=4)[0, inputs["input_ids"].shape[1] :].tolist()


def test_the_command_puts_the_pictures_before_each_prompt_of_a_chat(folder):
    model, pictures = folder / "qwen3_vl", [folder / "0.png", folder / "2.png"]
    images = [part for path in pictures for part in ("--image", path)]
    tokens = generated_by_command(f"model.name={model}", *images, "--prompt", "the cat", "--prompt", "yes or no")
    assert tokens == [stock_completion(stock_model(model), model, pictures, text) for text in ("the cat", "yes or no")]


@pytest.mark.sweep
@pytest.mark.parametrize("has_images", [True, False])
@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_the_command_takes_a_run_and_its_export(lora, has_images, folder, tmp_path):
    from peft import PeftModel

    base, picture = folder / "qwen3_vl", folder / "0.png"
    settings = run_on_images("sft", folder, "qwen3_vl", tmp_path) if has_images else run_of("sft", base, tmp_path)
    run = plait.train(settings | {"model.lora": lora, "model.train_vision": has_images, "optimizer.lr": 0.05})
    model = PeftModel.from_pretrained(stock_model(base), run / "model") if lora else stock_model(run / "model")
    export = [f"model.name={base}", f"model.lora.adapter={run}/model"] if lora else [f"model.name={run}/model"]
    expected = stock_completion(model, base, [picture])
    assert expected != stock_completion(stock_model(base), base, [picture])
    for source in ([run], export):
        assert generated_by_command(*source, "--image", picture, "--prompt", "the cat") == [expected]
    assert generated_by_command(run, "--prompt", "the cat")


def test_the_command_refuses_before_weights_load(folder, gpt2_folder):
    for model, image, message in [
        (folder / "qwen3_vl", "https://example.invalid/cat.png", "is a URL"),
        (folder / "qwen3_vl", folder / "none.png", "doesn't exist"),
        (gpt2_folder, folder / "0.png", "has no vision tower"),
    ]:
        with mock.patch.object(setup, "build_engine") as build:
            result = command("generate", f"model.name={model}", "--image", image, "--prompt", "the cat")
        assert (result.exit_code, build.called) == (2, False)
        assert message in " ".join(result.output.split())
