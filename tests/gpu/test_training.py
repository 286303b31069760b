"""Runs and engines on CUDA: precisions, losses of one's own, resuming and exporting."""

import json
import math
import os
from unittest.mock import patch

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM

import plait
from plait import Layout
from tests.support.batches import ragged
from tests.support.gpu import HALF_PRECISIONS, on_gpus, tiny_with_head_dim
from tests.support.models import tiny
from tests.support.parity import (
    adamw,
    assert_bit_equal,
    assert_same,
    measure_engine,
    measure_reference,
    reference_output,
)
from tests.support.runs import PLAIT, as_arguments, command, metrics_of, small_run, started

pytestmark = pytest.mark.gpu

TORCHAO = {
    "torchao/__init__.py": "import torch\ntorch.cuda.current_device()\n",
    "torchao-0.18.0.dist-info/METADATA": "Name: torchao\nVersion: 0.18.0\n",
}


def loss_of_everything(out, rows):
    values = (out.heads["value"][..., 0] * out.mask).square() - out.logprobs * rows["weights"] + 0.3 * out.entropy
    return plait.Loss(values.sum(), out.mask.sum(), {"entropy": out.entropy.sum()})


def weighted(batch):
    return batch | {"weights": torch.rand(batch["input_ids"].shape)}


@pytest.mark.parametrize(("precision", "tolerance"), HALF_PRECISIONS)
@pytest.mark.parametrize("zero", [1, 3])
def test_narrow_precisions(precision, tolerance, zero):
    model, layout = tiny("llama"), Layout(data=2, zero=zero, micro_batch_tokens=32)
    measured = on_gpus(lambda: measure_engine(model, layout, ragged(), precision=precision))
    assert_same(measured, measure_reference(model, ragged()), tolerance)


@pytest.mark.parametrize("zero", [0, 3])
def test_one_gpu_adds_up_its_gradients_without_the_copies_of_a_reduction(zero):
    model, layout = tiny("llama"), Layout(zero=zero, micro_batch_tokens=32)

    def measure():
        with patch("torch.distributed.fsdp._fully_shard._fsdp_param_group.foreach_reduce", side_effect=AssertionError):
            return measure_engine(model, layout, ragged(), precision="fp16")

    assert_same(on_gpus(measure, 1), measure_reference(model, ragged()), dict(HALF_PRECISIONS)["fp16"])


def test_recompute_replays_dropout():
    model = tiny(attn_pdrop=0.3, resid_pdrop=0.3)

    def measure(share):
        return measure_engine(model, Layout(data=2, recompute=share), ragged(), precision="fp32")

    assert_same(*on_gpus(lambda: (measure(1), measure(0))), 1e-6)


def test_a_run_lowers_its_loss(gpt2_folder, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "the cat", "completion": " sat on the mat."}\n' * 8)
    recipe = {
        "model.name": gpt2_folder,
        "data.train": tmp_path / "rows.jsonl",
        "output.dir": tmp_path / "run",
    }
    folder = plait.train(recipe | {"layout.data": 2, "train.steps": 10, "optimizer.lr": 1e-2})
    first, *_, last = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    assert last["loss"] < first["loss"] / 2
    assert "device: cuda" in (folder / "recipe.yaml").read_text()


@pytest.mark.slow
def test_the_command_trains_resumes_evaluates_and_exports(gpt2_folder, tmp_path):
    """Its first start is a process of its own, beside a torchao that starts CUDA's driver as the real one does."""

    def run(*words):
        done = command(*words)
        assert done.exit_code == 0, done.stderr
        return done.stdout

    settings = small_run(gpt2_folder, tmp_path) | {"train.device": "cuda", "layout.data": 2, "output.save_every": 2}
    settings |= {"data.eval": [settings["data.train"]] * 2, "output.best": "eval_loss/rows_2"}
    for name, text in TORCHAO.items():
        (file := tmp_path / "site" / name).parent.mkdir(parents=True)
        file.write_text(text)
    path = os.pathsep.join([os.environ["PYTHONPATH"], str(tmp_path / "site")])
    with started([*PLAIT, "train", *as_arguments(settings | {"train.steps": 4})], PYTHONPATH=path) as process:
        said = process.communicate(timeout=240)[1]
    assert process.returncode == 0, said
    run("train", *as_arguments(settings | {"train.steps": 8}))
    metrics = metrics_of(tmp_path / "run")
    assert [line["step"] for line in metrics] == list(range(1, 9))
    assert json.loads(run("eval", tmp_path / "run", "--json"))["loss"] == pytest.approx(metrics[-1]["eval_loss"], 0.02)
    assert json.loads((tmp_path / "run/best/best.json").read_text())["value"] == metrics[-1]["eval_loss/rows_2"]


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), *HALF_PRECISIONS])
def test_a_users_loss_with_heads_entropy_scores_and_evaluation(precision, tolerance):
    model, batch, heads = tiny_with_head_dim(8), weighted(ragged()), {"value": nn.Linear(24, 1)}
    layout, options = Layout(data=2, micro_batch_tokens=32), {"heads": heads, "precision": precision}

    def measure():
        frozen = plait.Engine(model, layout=layout, **options)
        on_gpu = {key: value.cuda() for key, value in batch.items()}
        return (
            measure_engine(model, layout, on_gpu, loss_of_everything, **options),
            frozen.evaluate(batch, loss_of_everything).loss,
            frozen.score(batch, lambda out, rows: (out.logprobs, out.entropy)),
        )

    measured, evaluated, scores = on_gpus(measure)
    expected, output = measure_reference(model, batch, loss_of_everything, heads), reference_output(model, batch)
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

    saved = on_gpus(run, self_tests=False)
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

    first, *_, last = on_gpus(run, self_tests=False)
    assert last < first / 2


@pytest.mark.real_gpu("memory")
def test_running_out_of_memory_names_the_setting_to_change():
    model = tiny_with_head_dim(64)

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
