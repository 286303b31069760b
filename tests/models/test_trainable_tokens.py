"""Under LoRA the rows of new and untrained tokens train too, as stock peft's `trainable_token_indices` do."""

import copy
import json
from unittest import mock

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import plait
from plait import Layout
from plait.models.adapters import read_config
from plait.models.lora_layers import TOKEN_ROWS
from plait.parallel.tensor.apply import TensorParallel
from tests.engine.test_lora import LAYOUTS
from tests.support.adapters import make_peft_model, measure_peft
from tests.support.batches import ragged
from tests.support.marks import sweep_except
from tests.support.models import save_with_tokenizer, tiny
from tests.support.parity import adamw, assert_bit_equal, assert_parity, on_ranks
from tests.support.runs import as_arguments, command, small_run

TOKENS = [95, 0, *range(4, 90, 7)]
"""In no order, on every rank, and with the padding among them."""
SPECIAL_TOKENS = ["<|start|>", "<|end|>"]
TEMPLATE = "{% for m in messages %}<|start|>{{ m.role }} {{ m.content }}<|end|>{% endfor %}"
AXES = LAYOUTS | {
    "one": [Layout()],
    "tensor": [Layout(tensor=2), Layout(tensor=2, sequence_parallel=True, recompute=1), Layout(data=2, zero=3)],
    "offload": [Layout(data=2, offload="parameters")],
}


@pytest.mark.parametrize("axis", sweep_except(AXES, "one", "pipeline"))
def test_gradients(axis, tmp_path):
    """With a tied head, an untied one that has a bias, and embeddings that are scaled."""
    cases = []
    for family, tables in [
        ("llama", TOKENS),
        ("gptj", {"wte": TOKENS, "lm_head": TOKENS[:3]}),
        ("gemma3_text", TOKENS),
    ][: 3 if axis in ("one", "3d") else 2]:
        model, folder = tiny(family, torch.float64), tmp_path / family
        expected = measure_peft(make_peft_model(copy.deepcopy(model), folder, trainable_token_indices=tables), ragged())
        assert sum(name.endswith(TOKEN_ROWS) for name in expected.gradients) == 1 + (family == "gptj")
        cases.append((model, folder, expected))
    for model, folder, expected in cases:
        assert_parity(model, AXES[axis], ragged(), expected=expected, lora={"adapter": folder})


def with_special_tokens(base, **special):
    tokenizer = AutoTokenizer.from_pretrained(base, **special)
    tokenizer.add_tokens(SPECIAL_TOKENS, special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    return tokenizer


def rows_of(engine, folder):
    engine.export(folder)
    return read_config(str(folder)).trainable_token_indices


def test_only_new_or_untrained_special_tokens_get_rows(gpt2_folder, tmp_path):
    tokenizer = with_special_tokens(gpt2_folder)
    added, eos = tokenizer.convert_tokens_to_ids(SPECIAL_TOKENS), tokenizer.eos_token_id
    model = tiny("mistral", vocab_size=len(tokenizer) + 2)

    def rows(own, **lora):
        model.save_pretrained(tmp_path / "base")
        own.save_pretrained(tmp_path / "base")
        return rows_of(plait.Engine(tmp_path / "base", tokenizer=tokenizer, lora=lora, device="cpu"), tmp_path / "out")

    untemplated = with_special_tokens(gpt2_folder)
    untemplated.chat_template = None
    assert rows(untemplated) == {"model.embed_tokens": added, "lm_head": added}
    assert rows(untemplated, train_also="lm_head") == {"model.embed_tokens": added}
    assert rows(untemplated, train_tokens=[]) is None
    embedding = model.model.embed_tokens.weight.data
    embedding[added[1]] = embedding[-1] * 1.01  # as in SmolVLM, whose head has learned the token all the same
    assert rows(tokenizer) is None  # a chat model, whose adapter any server loads
    assert rows(tokenizer, train_tokens="<s>") == {"model.embed_tokens": [1], "lm_head": [1]}
    with pytest.raises(plait.Refusal, match="train_tokens has <x>, which the tokenizer lacks"):
        rows(tokenizer, train_tokens="<x>")
    model.lm_head.weight.data[added[1]] = model.lm_head.weight.data[-1] * 1.01  # a base that has its chat model's
    assert rows(tokenizer)["lm_head"] == [eos, *added]


@pytest.fixture(scope="module")
def grown(tmp_path_factory):
    """The arguments of an engine whose tokenizer outgrows its base, and a batch with the new tokens."""
    base = save_with_tokenizer(tmp_path_factory.mktemp("untied"), "mistral")
    tokenizer = with_special_tokens(base)
    tokenizer.add_tokens([f"<{number}>" for number in range(303 - len(tokenizer))])
    batch = ragged((9, 9), vocabulary=303)
    batch["input_ids"][:, 4:6] = batch["labels"][:, 4:6] = torch.tensor([301, 302])
    options = {"tokenizer": tokenizer, "config": {"vocab_size": 303}, "optimizer": adamw, "device": "cpu"}
    return base, options, batch


def logits_of(engine, batch):
    return engine.score(batch, lambda out, rows: out.logits)


def test_they_train_resume_generate_and_export_and_cost_no_state_for_a_table(grown, tmp_path):
    base, options, batch = grown
    prompt = batch["input_ids"][:1, :6]

    def train():
        engine = plait.Engine(base, layout=Layout(tensor=2), lora={}, **options)
        before = logits_of(engine, batch)
        engine.step(batch)
        engine.save(tmp_path / "saved")
        engine.export(tmp_path / "adapter")
        engine.export(tmp_path / "merged", merge=True)
        with engine.without_adapters():
            torch.testing.assert_close(logits_of(engine, batch), before)
        live, sample = logits_of(engine, batch), engine.generate(prompt, max_new_tokens=6, do_sample=False)
        return before, live, sample, engine.step(batch).loss, engine.step(batch).loss

    before, live, sample, *losses = on_ranks(2, train)
    resumed = plait.Engine(base, lora={}, **options)
    resumed.load(tmp_path / "saved")
    assert [resumed.step(batch).loss for _ in losses] == pytest.approx(losses, rel=1e-5)
    assert max(len(state["exp_avg"]) for state in resumed.optimizer.state.values()) < 50
    assert (live - before)[:, 3, 301].min() > 0.1

    assert command("export", tmp_path / "saved", tmp_path / "again", "--merge").exit_code == 0
    assert_bit_equal(*(load_file(tmp_path / name / "model.safetensors") for name in ("merged", "again")))
    for model in (
        peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"),
        AutoModelForCausalLM.from_pretrained(tmp_path / "merged"),
    ):
        torch.testing.assert_close(model(batch["input_ids"]).logits, live, rtol=0, atol=1e-4)
    assert torch.equal(model.generate(prompt, max_new_tokens=6, do_sample=False), sample)

    continued = plait.Engine(base, lora={"adapter": tmp_path / "adapter"}, seed=1, device="cpu")
    torch.testing.assert_close(logits_of(continued, batch), live, rtol=0, atol=1e-4)
    continued.export(tmp_path / "continued")
    for name in ("adapter_model.safetensors", "generation_config.json", "chat_template.jinja"):
        read = load_file if name.endswith("tensors") else lambda file: {"": torch.tensor([*file.read_bytes()])}
        assert_bit_equal(read(tmp_path / "continued" / name), read(tmp_path / "adapter" / name))


def test_a_checkpoint_whose_rows_were_frozen_loads(grown, tmp_path):
    base, options, batch = grown
    frozen = plait.Engine(base, lora={"train_tokens": []}, **options)
    frozen.step(batch)
    frozen.save(tmp_path / "saved")
    engine = plait.Engine(base, lora={}, **options)
    engine.load(tmp_path / "saved")
    assert engine.step(batch).loss == pytest.approx(frozen.step(batch).loss, rel=1e-6)
    assert engine.step(batch).loss < frozen.step(batch).loss


@pytest.mark.slow
@pytest.mark.usefixtures("logging_as_it_was")
def test_the_check_holds_them_against_peft(gpt2_folder, tmp_path):
    recipe = small_run(gpt2_folder, tmp_path) | {"model.lora": True, "tokenizer.add_tokens": SPECIAL_TOKENS}
    assert plait.check(recipe | {"layout.tensor": 2}).ok

    def with_a_fault():
        shard = TensorParallel._shard_trainable_tokens

        def only_in_the_probe(self, path, tokens, weight):
            """The probe would see a fault of its own, and leave the embedding replicated."""
            if not tokens.values.is_meta:
                shard(self, path, tokens, weight)

        with mock.patch.object(TensorParallel, "_shard_trainable_tokens", only_in_the_probe):
            return plait.check(recipe | {"layout.tensor": 2}).ok

    assert not on_ranks(2, with_a_fault)


@pytest.mark.usefixtures("logging_as_it_was")
def test_the_plan_counts_them(gpt2_folder, tmp_path):
    def state(*words):
        settings = as_arguments(small_run(gpt2_folder, tmp_path) | {"model.lora": True, "train.device": "cuda"})
        result = command("plan", *settings, f"tokenizer.add_tokens={SPECIAL_TOKENS}", *words, "--ranks", 1, "--json")
        return json.loads(result.stdout)["layouts"][0]["memory"]["optimizer"]

    assert state() - state("model.lora.train_tokens=[]") == len(SPECIAL_TOKENS) * 24 * 2 * 4
