"""QLoRA's exports and checkpoints hold the model that was trained."""

import json
import re
from functools import partial

import pytest
import torch
from transformers import AutoTokenizer

import plait
from plait import Layout
from plait.config.lora import Lora
from plait.engine.checkpoint.state import CheckpointState
from plait.engine.config import EngineConfig
from plait.engine.engine import build_engine
from plait.errors import Refusal
from plait.models.quantization.saved import SavedQuantization
from plait.models.ref import ModelRef
from plait.resolve.model import ModelSpec, open_model
from plait.training.rl.rewards.classifier import ClassifierInput, RewardClassifier
from plait.training.run.model_card import write_card
from tests.support.batches import ragged
from tests.support.bnb_files import quantize_bitsandbytes
from tests.support.live_bytes import LiveBytes
from tests.support.mixtures import MIXTURES
from tests.support.models import save_with_tokenizer, tiny
from tests.support.parity import adamw, assert_bit_equal, logged_warnings, on_ranks
from tests.support.published import save_published, stored_tensors
from tests.support.quantized import quantize_compressed, quantize_fp8, quantize_mxfp4
from tests.support.runs import as_if_killed, command, deterministic_metrics, metrics_of, small_run

pytestmark = pytest.mark.usefixtures("logging_as_it_was")

ROW = ragged([19])
LORA = {"rank": 2, "train_tokens": []}
WIDE = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "head_dim": 16, "num_hidden_layers": 1}
WIDE_EXPERTS = WIDE | {"num_local_experts": 3, "num_experts_per_tok": 2}


def saved(family, quantize=None, dtype=torch.float32, **sizes):
    def save(folder):
        tiny(family, dtype, **sizes).save_pretrained(folder)
        if quantize:
            quantize(folder)

    return save


def sweep(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


BASES = {
    "dense": saved("mistral"),
    "bf16": saved("mistral", dtype=torch.bfloat16),
    "Conv1D": saved("gpt2"),
    "experts": saved("mixtral"),
    "linear routers": saved("jamba", **WIDE, attn_layer_period=1, attn_layer_offset=0, expert_layer_offset=0),
    "shared experts": saved("deepseek_v3", **MIXTURES["deepseek_v3"] | {"moe_intermediate_size": 8}),
    "wrapper": partial(save_published, name="mistral3"),
    "nf4 files": saved("mistral", partial(quantize_bitsandbytes, compress_statistics=True, skip=["o_proj"])),
    "int8 files": saved("gpt2", partial(quantize_bitsandbytes, type="int8")),
    "nf4 files of experts": saved("mixtral", quantize_bitsandbytes, **WIDE_EXPERTS),
    "fp8": saved("qwen3", partial(quantize_fp8, block=(16, 32)), **WIDE),
    "fp8 Conv1D": saved("gpt2", partial(quantize_fp8, block=None, quantizes=r"c_fc\.weight$")),
    "mxfp4": saved("gpt_oss", quantize_mxfp4, **WIDE_EXPERTS),
    "int4": saved("mistral", quantize_compressed, **WIDE),
}


def logprobs_of(engine):
    return engine.score(ROW, lambda out, rows: out.logprobs)[0, 6:]


@torch.no_grad()
def stock_logprobs(model):
    with torch.compiler.set_stance("force_eager"):
        logits = model(input_ids=ROW["input_ids"]).logits
    return logits[0, 5:-1].log_softmax(-1).gather(1, ROW["input_ids"][0, 6:, None])[:, 0]


def trained(model, **options):
    engine = plait.Engine(model, optimizer=adamw, **{"lora": LORA} | options)
    for seed in range(2):
        engine.step(ragged(seed=seed))
    return engine


def card_code(folder, precision="bf16"):
    recipe = {
        "model": {"name": "base", "pretrained": True, "trust_remote_code": False},
        "train": {"precision": precision},
    }
    write_card(folder, recipe, 1, 1, folder / "none")
    (code,) = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)
    return code.replace("path/to/this/folder", str(folder))


def run_code(code):
    """Once the model is loaded, it goes on in fp32."""
    loading, _, rounding = code.partition("\n\n# ")
    exec(loading, names := {})
    in_fp32(names["model"])
    with torch.compiler.set_stance("force_eager"):
        exec(f"# {rounding}", names)
    return names["model"]


@pytest.mark.parametrize(
    ("base", "quantize", "lora"),
    [
        ("Conv1D", "nf4", {"train_also": ["h.1.mlp"]}),
        ("experts", "nf4", {}),
        sweep("experts", "int8", {}),
        pytest.param("nf4 files", None, {}, marks=pytest.mark.slow),
        *(sweep(base, "nf4", {}) for base in ("bf16", "linear routers", "wrapper", "fp8", "mxfp4", "int4")),
        sweep("shared experts", "nf4", {"train_also": ["layers.1.mlp.experts"]}),
        pytest.param("dense", "int8", {"dora": True}, marks=pytest.mark.slow),
        sweep("Conv1D", "int8", {}),
        sweep("dense", "nf4", {"dora": True}),
        sweep("fp8", "int8", {}),
        *(sweep("fp8 Conv1D", type, {}) for type in ("nf4", "int8")),
        sweep("int8 files", None, {}),
    ],
    ids=str,
)
def test_the_cards_code_and_a_merge_give_the_trained_model(base, quantize, lora, tmp_path, monkeypatch):
    BASES[base](tmp_path / "base")
    engine = trained(tmp_path / "base", quantize=quantize, lora=LORA | lora)
    expected = logprobs_of(engine)
    engine.export(tmp_path / "adapter")
    engine.export(tmp_path / "merged", merge=True, dtype="fp32")
    engine.save(tmp_path / "saved")
    assert command("export", tmp_path / "saved", tmp_path / "later", "--merge", "--dtype", "fp32").exit_code == 0
    assert_bit_equal(stored_tensors(tmp_path / "later"), stored_tensors(tmp_path / "merged"))
    assert not [file.name for file in (tmp_path / "merged").glob("*quantiz*")]
    assert all("lora_" in name or lora for name in CheckpointState.read(tmp_path / "saved").weights)

    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: False)  # compressed-tensors would share the work
    merged = run_code(card_code(tmp_path / "merged"))
    torch.testing.assert_close(stock_logprobs(merged), expected, atol=2e-5, rtol=0)
    adapted = run_code(card_code(tmp_path / "adapter"))
    for _ in range(2):  # peft leaves nothing behind in a quantized weight
        torch.testing.assert_close(stock_logprobs(adapted), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("base", "type", "block_size"),
    [
        ("Conv1D", "fp4", 128),
        pytest.param("experts", "fp4", 64, marks=pytest.mark.slow),
        sweep("dense", "fp4", 64),
        sweep("bf16", "nf4", 32),
        sweep("experts", "nf4", 256),
        sweep("fp8", "fp4", 128),
        sweep("Conv1D", "int8", 64),
        sweep("wrapper", "nf4", 128),
    ],
)
def test_the_card_of_a_continued_adapter_rebuilds_its_type_and_block_size(
    base, type, block_size, tmp_path, monkeypatch
):
    """The adapter begins on bitsandbytes' files, and goes on with another release of the same model."""
    BASES[base](tmp_path / "base")
    plait.Engine(tmp_path / "base", lora=LORA).export(tmp_path / "packed", merge=True)
    quantize_bitsandbytes(
        tmp_path / "packed", type, r"\.(layers|h)\.\d+\..*(q_proj|c_attn)\.weight", blocksize=block_size
    )
    trained(tmp_path / "packed").export(tmp_path / "first")
    engine = trained(tmp_path / "base", lora={"adapter": str(tmp_path / "first")})
    engine.export(tmp_path / "adapter")
    held = SavedQuantization.read(tmp_path / "adapter")
    assert (held.type, held.block_size) == (type, block_size)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: False)
    adapted = run_code(card_code(tmp_path / "adapter"))
    torch.testing.assert_close(stock_logprobs(adapted), logprobs_of(engine), atol=2e-5, rtol=0)


def in_fp32(model):
    """Have a model that has been loaded and quantized in bf16 compute in fp32, so that a small difference shows."""
    model.set_experts_implementation("eager")  # transformers' grouped products fail on odd widths
    for module in model.modules():
        if hasattr(module, "compute_dtype"):
            module.compute_dtype, module.support_avx512bf16_for_cpu = torch.float32, False
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.float()
    model.eval()


def test_a_merge_has_the_files_dtype_and_the_card_that_of_training(tmp_path):
    BASES["bf16"](tmp_path / "base")
    engine = trained(tmp_path / "base", quantize="nf4")
    for name, dtype in (("narrow", None), ("wide", "fp32")):
        engine.export(tmp_path / name, merge=True, dtype=dtype)
    narrow, wide = (stored_tensors(tmp_path / name) for name in ("narrow", "wide"))
    assert {own.dtype for own in narrow.values()} == {torch.bfloat16}
    assert_bit_equal(narrow, {key: own.bfloat16() for key, own in wide.items()})
    engine.export(tmp_path / "adapter")
    assert set(re.findall(r"dtype=torch.(\w+)", card_code(tmp_path / "adapter"))) == {"bfloat16"}
    assert set(re.findall(r"dtype=torch.(\w+)", card_code(tmp_path / "adapter", "fp32"))) == {"float32"}


@pytest.mark.slow
@pytest.mark.parametrize(("base", "lora"), [("nf4 files of experts", {}), ("nf4 files", {"train_also": ["1.mlp"]})])
def test_what_stock_cannot_load_from_quantized_files_is_exported_merged(base, lora, tmp_path):
    BASES[base](tmp_path / "base")
    engine = trained(tmp_path / "base", lora=LORA | lora)
    engine.export(tmp_path / "export", dtype="fp32")
    model = run_code(card_code(tmp_path / "export"))
    torch.testing.assert_close(stock_logprobs(model), logprobs_of(engine), atol=2e-5, rtol=0)


@pytest.mark.slow
def test_an_adapter_from_quantized_files_says_when_its_base_is_another(tmp_path):
    for name in ("dense", "nf4 files"):
        BASES[name](tmp_path / name)
    saved("mistral", partial(quantize_bitsandbytes, type="int8"))(tmp_path / "int8 files")
    trained(tmp_path / "nf4 files").export(tmp_path / "adapter")
    for name, held, is_warned in [("nf4 files", "nf4", False), ("dense", "nf4", True), ("int8 files", "int8", True)]:
        with logged_warnings() as said:
            source = open_model(
                ModelSpec(ModelRef(str(tmp_path / name)), Lora(adapter=str(tmp_path / "adapter"))), torch.float32
            )
        assert (source.quantization.type.name, any("trained on" in each for each in said)) == (held, is_warned)


@pytest.mark.parametrize(
    "edit", [{"type": "NF4"}, {"block_size": 100}, {"block_size": 0}, {"weights": None}, {"dtype": "x"}]
)
def test_an_edited_description_of_the_base_is_refused(edit, tmp_path):
    saved = SavedQuantization("nf4", 64, False, {"weight": False}, "float32", None, None, [])
    (file := tmp_path / "base_quantization.json").write_bytes(saved.to_bytes())
    assert SavedQuantization.read(tmp_path) == saved
    file.write_text(json.dumps(json.loads(saved.to_bytes()) | edit))
    with pytest.raises(plait.Refusal, match=f"base_quantization.json is damaged.*{next(iter(edit))}"):
        SavedQuantization.read(tmp_path)


@pytest.mark.slow
def test_a_continued_adapter_keeps_its_base(tmp_path):
    BASES["dense"](base := tmp_path / "base")
    engine = trained(base, quantize="nf4")
    engine.export(tmp_path / "adapter")
    lora = {"adapter": str(tmp_path / "adapter")}
    assert torch.equal(logprobs_of(plait.Engine(base, lora=lora)), logprobs_of(engine))
    plait.Engine(base, lora=lora, quantize="int8").export(tmp_path / "other")
    assert json.loads((tmp_path / "other/base_quantization.json").read_text())["type"] == "int8"
    plait.Engine(base, lora=LORA).export(tmp_path / "other")
    assert not (tmp_path / "other/base_quantization.json").exists()


def test_a_reward_adapter_scores_on_its_quantized_base(tmp_path):
    base = save_with_tokenizer(tmp_path / "base")
    engine = plait.Engine(base, lora=LORA, quantize="nf4", num_labels=1)
    engine.export(tmp_path / "adapter")
    engine.export(tmp_path / "merged", merge=True)
    texts = [ClassifierInput("the cat sat", True)]
    adapter, merged = (
        RewardClassifier(str(tmp_path / name), None, torch.device("cpu"), False)(texts)
        for name in ("adapter", "merged")
    )
    assert adapter == pytest.approx(merged, abs=1e-6)
    stock = run_code(card_code(tmp_path / "adapter"))
    ids = AutoTokenizer.from_pretrained(base)(texts[0].text, return_tensors="pt").input_ids
    assert [stock(input_ids=ids).logits.item()] == pytest.approx(merged, abs=1e-5)


@pytest.mark.parametrize(
    ("source", "quantize"), [("built", "nf4"), sweep("built", "int8"), sweep("fresh", "nf4"), sweep("files", "nf4")]
)
def test_a_checkpoint_restores_the_base_on_any_layout(source, quantize, tmp_path):
    """An engine that loads it starts from other weights, unless they come from files."""
    BASES["Conv1D"](tmp_path / "base")

    def build(seed, layout):
        model = tiny("gpt2", seed=seed) if source == "built" else tmp_path / "base"
        options = {"pretrained": False} if source == "fresh" else {}
        return plait.Engine(model, layout=layout, lora=LORA, quantize=quantize, optimizer=adamw, seed=seed, **options)

    def run():
        first = build(0, own := Layout(tensor=2))
        first.step(ragged())
        first.save(tmp_path / "saved")
        first.export(tmp_path / "merged", merge=True)
        engines = [first, build(1, own), build(2, Layout(data=2, zero=3))]
        for engine in engines[1:]:
            engine.load(tmp_path / "saved")
        return [(engine.full_state_dict(), engine.step(ragged(seed=1)).loss) for engine in engines]

    (weights, loss), same, other = on_ranks(2, run)
    assert_bit_equal(same[0], weights)
    assert_bit_equal(other[0], weights)
    assert same[1] == loss == pytest.approx(other[1], rel=1e-5)
    assert command("export", tmp_path / "saved", tmp_path / "later", "--merge").exit_code == 0
    assert_bit_equal(stored_tensors(tmp_path / "later"), stored_tensors(tmp_path / "merged"))


@pytest.mark.slow
def test_a_checkpoint_of_another_quantization_is_refused(tmp_path):
    BASES["dense"](base := tmp_path / "base")
    engines = {own: plait.Engine(base, lora=LORA, quantize=own) for own in (None, "nf4", "int8")}
    for own, engine in engines.items():
        engine.save(tmp_path / str(own))
    for then, now in (("nf4", "int8"), ("nf4", None), (None, "nf4")):
        with pytest.raises(Refusal, match=f"base is (in )?{then or 'unquantized'}, but .* {now or 'unquantized'}"):
            engines[now].load(tmp_path / str(then))


@pytest.mark.slow
def test_a_run_resumes_on_its_quantized_base(gpt2_folder, tmp_path):
    settings = {"model.lora.rank": 2, "model.quantize": "nf4", "train.steps": 2, "output.save_every": 1}
    run = plait.train(small_run(gpt2_folder, tmp_path) | settings)
    refused = command("train", resumed := as_if_killed(run, tmp_path / "resumed", 1), "model.quantize=int8")
    assert 'model.quantize was "nf4" and is "int8"' in refused.output
    plait.train(resumed)
    assert deterministic_metrics(resumed) == deterministic_metrics(run)
    assert_bit_equal(stored_tensors(resumed / "model"), stored_tensors(run / "model"))
    assert "BitsAndBytesConfig" in (run / "model/README.md").read_text()


@pytest.mark.parametrize(
    "lora", [sweep({}), pytest.param({"train_also": ["h.1.mlp"]}, marks=pytest.mark.slow)], ids=str
)
def test_the_reference_of_dpo_is_the_quantized_base(lora, gpt2_folder, tmp_path):
    """Any other would give the first step a margin."""
    settings = small_run(gpt2_folder, tmp_path)
    pairs = [{"prompt": "the cat" + " sat" * row, "chosen": " on the mat.", "rejected": " no"} for row in range(4)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    run = plait.train(settings | {"train.objective": "dpo", "model.lora": LORA | lora, "model.quantize": "nf4"})
    assert metrics_of(run)[0]["loss"] == pytest.approx(torch.tensor(2.0).log().item(), abs=1e-5)


def test_loading_holds_far_less_than_the_model(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_hidden_layers": 16}
    (model := tiny("mistral", torch.bfloat16, **sizes)).save_pretrained(tmp_path)
    options = {"lora": {"rank": 1, "targets": ["o_proj"]}, "quantize": "nf4", "precision": "bf16"}
    config = EngineConfig(model=tmp_path, **options)
    resolved = config.resolve()
    with LiveBytes() as live:
        live.peak = 0
        build_engine(config, resolved)
    whole = sum(parameter.nbytes for parameter in model.parameters())
    assert 0.25 * whole < live.peak < 0.5 * whole
