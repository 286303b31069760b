"""CUDA and NCCL, on up to two of the GPUs that there are."""

import copy
import json
import math
import subprocess
import warnings

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM

import plait
from plait import Layout, compat
from plait.kernels import head, softmax
from plait.parallel import compile as compiling
from tests.support.adapters import adapted, measure_peft
from tests.support.batches import ragged
from tests.support.models import FAMILIES, tiny
from tests.support.parity import (
    adamw,
    assert_bit_equal,
    assert_parity,
    assert_same,
    measure_engine,
    measure_stock,
    on_ranks,
    remarks,
    stock_output,
)
from tests.support.runs import PLAIT, as_words, metrics_of, small_run

pytestmark = pytest.mark.gpu

RANKS = max(1, min(2, torch.cuda.device_count()))
NARROW = [("bf16", 5e-2), ("fp16", 5e-3)]


def on_gpus(function, ranks=RANKS):
    return on_ranks(ranks, function, device="cuda")


def with_heads_of(width, family="llama", **changes):
    """Flash attention takes multiples of 8."""
    sizes = {"hidden_size": 6 * width} if family in ("gpt2", "gpt_neox") else {"head_dim": width}
    return tiny(family, **sizes, **changes)


def calls_of(name):
    """A list that grows with each call of a function in `compat`, for the rest of this rank's life."""
    calls, function = [], getattr(compat, name)
    setattr(compat, name, lambda *args: calls.append(len(args[0][0])) or function(*args))
    return calls


def loss_of_everything(out, rows):
    values = (out.heads["value"][..., 0] * out.mask).square() - out.logprobs * rows["weights"] + 0.3 * out.entropy
    return plait.Loss(values.sum(), out.mask.sum(), {"entropy": out.entropy.sum()})


def weighted(batch):
    return batch | {"weights": torch.rand(batch["input_ids"].shape)}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("family", FAMILIES)
def test_parity(family, dtype):
    layouts = [Layout(data=RANKS, zero=zero, recompute=zero / 3, micro_batch_tokens=32) for zero in range(4)]
    assert_parity(tiny(family, dtype), layouts, ragged(), device="cuda")


@pytest.mark.skipif(RANKS < 2, reason="needs two GPUs")
def test_parity_under_tensor_parallel():
    layouts = [Layout(tensor=2), Layout(tensor=2, sequence_parallel=True, recompute=1)]
    assert_parity([tiny(family) for family in FAMILIES], layouts, ragged(), device="cuda")


@pytest.mark.parametrize(("precision", "tolerance"), NARROW)
@pytest.mark.parametrize("zero", [1, 3])
def test_narrow_precisions(precision, tolerance, zero):
    model, layout = tiny("llama"), Layout(data=RANKS, zero=zero, micro_batch_tokens=32)
    measured = on_ranks(RANKS, lambda: measure_engine(model, layout, ragged(), precision=precision), device="cuda")
    assert_same(measured, measure_stock(model, ragged()), tolerance)


def test_recompute_replays_dropout():
    model = tiny(attn_pdrop=0.3, resid_pdrop=0.3)

    def measure(share):
        return measure_engine(model, Layout(data=RANKS, recompute=share), ragged(), precision="fp32")

    assert_same(*on_ranks(RANKS, lambda: (measure(1), measure(0)), device="cuda"), 1e-6)


def test_a_run_lowers_its_loss(gpt2_folder, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "the cat", "completion": " sat on the mat."}\n' * 8)
    recipe = {
        "model.name": gpt2_folder,
        "data.train": tmp_path / "rows.jsonl",
        "output.dir": tmp_path / "run",
    }
    folder = plait.train(recipe | {"layout.data": RANKS, "train.steps": 10, "optimizer.lr": 1e-2})
    first, *_, last = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    assert last["loss"] < first["loss"] / 2
    assert "device: cuda" in (folder / "recipe.yaml").read_text()


def test_the_command_trains_resumes_evaluates_and_exports(gpt2_folder, tmp_path):
    def run(*words):
        done = subprocess.run([*PLAIT, *map(str, words)], capture_output=True, text=True, timeout=240)
        assert done.returncode == 0, done.stderr
        return done.stdout

    settings = small_run(gpt2_folder, tmp_path) | {"train.device": "cuda", "layout.data": RANKS, "output.save_every": 2}
    settings["data.eval"] = settings["data.train"]
    for steps in (4, 8):
        run("train", *as_words(settings | {"train.steps": steps}))
    metrics = metrics_of(tmp_path / "run")
    assert [line["step"] for line in metrics] == list(range(1, 9))
    assert json.loads(run("eval", tmp_path / "run", "--json"))["loss"] == pytest.approx(metrics[-1]["eval_loss"], 0.02)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), *NARROW])
def test_a_users_loss_with_heads_entropy_scores_and_evaluation(precision, tolerance):
    model, batch, heads = with_heads_of(8), weighted(ragged()), {"value": nn.Linear(24, 1)}
    layout, options = Layout(data=RANKS, micro_batch_tokens=32), {"heads": heads, "precision": precision}

    def measure():
        frozen = plait.Engine(model, layout=layout, **options)
        on_gpu = {key: value.cuda() for key, value in batch.items()}
        return (
            measure_engine(model, layout, on_gpu, loss_of_everything, **options),
            frozen.evaluate(batch, loss_of_everything).loss,
            frozen.score(batch, lambda out, rows: (out.logprobs, out.entropy)),
        )

    measured, evaluated, scores = on_gpus(measure)
    expected, output = measure_stock(model, batch, loss_of_everything, heads), stock_output(model, batch)
    assert_same(measured, expected, tolerance)
    assert evaluated == pytest.approx(expected.loss, rel=tolerance)
    torch.testing.assert_close(scores, (output.logprobs, output.entropy), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_resumed_engine_goes_on_alike_and_exports_its_weights(precision, tmp_path):
    model, batches = tiny(resid_pdrop=0.1), [ragged(seed=seed) for seed in range(4)]

    def run():
        unbroken, resumed = (plait.Engine(model, optimizer=adamw, precision=precision, seed=seed) for seed in (0, 1))
        for batch in batches[:2]:
            unbroken.step(batch)
        saved, saving = unbroken.full_state_dict(), unbroken.save(tmp_path / "saved", wait=False)
        expected = [unbroken.step(batch).loss for batch in batches[2:]]
        saving.wait()
        resumed.load(tmp_path / "saved")
        resumed.export(tmp_path / "model")
        assert [resumed.step(batch).loss for batch in batches[2:]] == pytest.approx(expected, rel=1e-4)
        return saved

    saved = on_gpus(run)
    assert_bit_equal(AutoModelForCausalLM.from_pretrained(tmp_path / "model").state_dict(), saved)
    on_cpu = plait.Engine(model, optimizer=adamw, device="cpu")
    on_cpu.load(tmp_path / "saved")
    assert_bit_equal(on_cpu.full_state_dict(), saved)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_sequential_learns(precision):
    model, inputs = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1)), torch.randn(32, 4)

    def loss(out, rows):
        return plait.Loss((out[:, 0] - rows["sums"]).square().sum(), len(out))

    def run():
        engine = plait.Engine(model, optimizer=adamw, precision=precision)
        return [engine.step({"inputs": inputs, "sums": inputs.sum(1)}, loss).loss for _ in range(40)]

    first, *_, last = on_gpus(run)
    assert last < first / 2


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama", "mistral", "qwen2", "gemma2", "gemma3_text", "phi3"])
def test_flash_attention_keeps_rows_apart_and_to_their_windows(family):
    model, batch = with_heads_of(8, family), ragged((23, 4, 31, 9, 1, 17, 3))
    precision, tolerance = NARROW[0 if "gemma" in family else 1]

    def measure():
        calls = calls_of("flash_forward")
        return measure_engine(model, Layout(recompute=0.5), batch, precision=precision), calls

    measured, tokens = on_gpus(measure, ranks=1)
    assert_same(measured, measure_stock(model, batch), tolerance)
    assert measured.remarks == []
    assert (88 in tokens) == (family != "gemma2")  # which caps its scores


@pytest.mark.parametrize("width", [64, 128])
def test_rows_of_one_round_length_go_to_cudnn_on_gpus_where_it_is_faster(width):
    model, batch = with_heads_of(width), ragged((512,) * 3)

    def measure():
        calls = calls_of("cudnn_forward")
        measured = measure_engine(model, Layout(), batch, precision="fp16")
        return measured, calls, torch.cuda.get_device_capability()

    measured, rows, capability = on_gpus(measure, ranks=1)
    assert_same(measured, measure_stock(model, batch), 5e-3)
    assert (3 in rows) == (capability >= (9, 0))


@pytest.mark.parametrize("size", [97, 50257, 128256])
def test_the_fused_loss_with_banned_tokens_and_ruined_logits(size):
    def run():
        logits = (5 * torch.randn(4, size, device="cuda")).bfloat16()
        logits[1, :-3], logits[2, 5], logits[3, 5] = -math.inf, math.nan, math.inf
        targets, ones = torch.full((4,), size - 1, device="cuda"), torch.ones(4, device="cuda")
        assert softmax.takes(logits)
        picked, entropies, slopes = softmax.score(logits, targets, ones, ones)
        logprobs = logits[:2].double().log_softmax(-1)
        torch.testing.assert_close(picked[:2], logprobs[:, -1].float())
        torch.testing.assert_close(entropies[:2], torch.special.entr(logprobs.exp()).sum(-1).float())
        assert slopes[:2].isfinite().all() and not slopes[1, :-3].any() and not picked[2:].isfinite().any()

    on_gpus(run, ranks=1)


def test_the_heads_chunks_add_up():
    model, batch = tiny("gemma2"), ragged((60, 50, 61, 55, 47))

    def measure():
        head._CHUNK_LOGITS["cuda"] = 97 * 64
        return measure_engine(model, Layout(), batch, precision="fp16")

    assert_same(on_gpus(measure, ranks=1), measure_stock(model, batch), 5e-3)


def test_compiled_blocks_give_the_stock_gradients_and_serve_all_lengths():
    model = with_heads_of(64)
    batches = [ragged(lengths) for lengths in [(700, 31, 402), (1500,), (512,) * 4, range(2, 90), (9, 4)]]

    def measure():
        compiling._FEWEST_TO_COMPILE = 0
        with remarks() as said:
            layouts = (Layout(data=1, recompute=number % 2) for number in range(len(batches)))
            measured = [measure_engine(model, *pair, precision="fp16") for pair in zip(layouts, batches, strict=True)]
        return measured, said, torch._dynamo.utils.counters["stats"]["unique_graphs"]

    measured, said, graphs = on_gpus(measure, ranks=1)
    assert (said, graphs) == ([], 1)
    for each, batch in zip(measured, batches, strict=True):
        assert_same(each, measure_stock(model, batch), 5e-3)


def test_compiled_blocks_with_lora_give_pefts_gradients(tmp_path):
    model, batch = with_heads_of(8), ragged(range(2, 60))
    expected = measure_peft(adapted(copy.deepcopy(model), tmp_path), batch)

    def measure():
        compiling._FEWEST_TO_COMPILE = 0
        with remarks() as said:
            measured = measure_engine(model, Layout(), batch, precision="fp16", lora={"adapter": tmp_path})
        return measured, said, torch._dynamo.utils.counters["stats"]["unique_graphs"]

    measured, said, graphs = on_gpus(measure, ranks=1)
    assert (said, graphs) == ([], 1)
    assert_same(measured, expected, 5e-3)


def test_compiled_blocks_and_flash_attention_replay_dropout():
    model, batch = with_heads_of(8, "gpt2", attn_pdrop=0.3, resid_pdrop=0.3, n_layer=1), ragged(range(2, 60))

    def measure():
        stock = measure_engine(model, Layout(), batch, precision="fp16")
        compiling._FEWEST_TO_COMPILE = 0
        with remarks() as said:
            return stock, measure_engine(model, Layout(recompute=1), batch, precision="fp16"), said

    stock, compiled, said = on_gpus(measure, ranks=1)
    assert said == []
    assert_same(compiled, stock, 5e-3)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_recompute_keeps_attention_over_long_rows(is_compiled):
    model, long, short = with_heads_of(64), ragged((1100, 9)), ragged((600, 509))

    def measure():
        compiling._FEWEST_TO_COMPILE = 0 if is_compiled else math.inf
        calls, counts = calls_of("flash_forward"), []
        engine = plait.Engine(model, layout=Layout(recompute=1), optimizer=adamw, precision="fp16")
        engine.step(long)  # with its trials
        for batch in (long, short):
            calls.clear()
            engine.step(batch)
            counts.append(len(calls))
        return measure_engine(model, Layout(recompute=1), long, precision="fp16"), counts

    measured, counts = on_gpus(measure, ranks=1)
    assert_same(measured, measure_stock(model, long), 5e-3)
    assert counts == [model.config.num_hidden_layers, 2 * model.config.num_hidden_layers]


def test_plait_waits_for_the_gpu_only_at_the_end_of_a_step():
    model = with_heads_of(8)

    def waits(engine, rows):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            engine.step(ragged((20, 11) * rows))
        return [f"{each.filename}:{each.lineno}" for each in caught if "synchronizing" in str(each.message)]

    def run():
        engine = plait.Engine(model, layout=Layout(micro_batch_tokens=32), optimizer=adamw)
        engine.step(ragged())
        torch.cuda.set_sync_debug_mode("warn")
        return waits(engine, 1), waits(engine, 4)

    few, many = on_gpus(run, ranks=1)
    print("SYNCS", few)
    assert few == many


@pytest.mark.real_gpu("memory")
def test_running_out_of_memory_names_the_setting_to_change():
    model = with_heads_of(64)

    def run():
        engine = plait.Engine(model, optimizer=adamw)
        engine.step(ragged())
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(torch.cuda.memory_reserved() / torch.cuda.mem_get_info()[1])
        with pytest.raises(torch.OutOfMemoryError, match=r"layout\.micro_batch_tokens"):
            engine.step(ragged((512,) * 32))
        torch.cuda.set_per_process_memory_fraction(1.0)
        return engine.step(ragged()).loss

    assert math.isfinite(on_gpus(run, ranks=1))
