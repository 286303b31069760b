"""A quantized checkpoint trains, resumes and exports as the same weights in bf16 do, and takes no more memory."""

import json
from functools import partial

import peft
import pytest
import torch

import plait
from plait import Layout
from plait.distributed import memory
from tests.support.batches import ragged
from tests.support.models import tiny
from tests.support.parity import assert_bit_equal, on_ranks, sgd
from tests.support.published import load_stock, save_published, stored_tensors
from tests.support.quantized import quantize_compressed, quantize_fp8, quantize_mxfp4, save_unquantized
from tests.support.runs import as_arguments, as_if_killed, assert_same_run, command, small_run

TOYS = {
    "fp8": ("deepseek_v3", partial(quantize_fp8, block=(10, 12))),
    "mxfp4": ("gpt_oss", quantize_mxfp4),
    "int4": ("deepseek_v3", partial(quantize_compressed, num_bits=4, strategy="group", group_size=8, symmetric=False)),
}


def save_with_twin(folder, format):
    toy, quantize = TOYS[format]
    quantized = save_published(folder / "quantized", toy)
    return quantized, save_unquantized(quantized, quantize(quantized), folder / "twin")


def assert_same_export(folder, other):
    assert_bit_equal(stored_tensors(folder), stored_tensors(other))
    assert {own.dtype for key, own in stored_tensors(folder).items() if "_proj" in key} == {torch.bfloat16}
    assert json.loads((folder / "config.json").read_text()) == json.loads((other / "config.json").read_text())
    load_stock(folder)


@pytest.mark.parametrize(
    ("format", "layout"),
    [
        ("fp8", Layout(data=2, tensor=2, zero=3)),
        ("mxfp4", Layout(data=3, zero=3)),
        *(pytest.param(own, Layout(data=2, tensor=2, pipeline=2, zero=3), marks=pytest.mark.sweep) for own in TOYS),
    ],
    ids=str,
)
def test_shards_that_cut_through_blocks_train_and_export_as_in_bf16(format, layout, tmp_path):
    quantized, twin = save_with_twin(tmp_path, format)

    def train(folder):
        engine = plait.Engine(folder, layout=layout, optimizer=sgd, device="cpu")
        engine.step(ragged())
        engine.export(tmp_path / f"from-{folder.name}")
        return engine.full_state_dict()

    assert_bit_equal(*on_ranks(layout.ranks, lambda: (train(quantized), train(twin))))
    assert_same_export(tmp_path / "from-quantized", tmp_path / "from-twin")
    assert stored_tensors(tmp_path / "from-quantized").keys() == stored_tensors(twin).keys()


@pytest.mark.parametrize("format", ["fp8", *(pytest.param(own, marks=pytest.mark.sweep) for own in ("mxfp4", "int4"))])
def test_a_lora_run_resumes_and_merges_into_the_dequantized_weights(format, tmp_path):
    quantized, twin = save_with_twin(tmp_path, format)
    lora = {"model.lora.rank": 2, "model.lora.targets": ["o_proj"], "train.steps": 2, "output.save_every": 1}
    settings, run = small_run(quantized, tmp_path) | lora, tmp_path / "run"
    plait.train(settings)
    plait.train(as_if_killed(run, tmp_path / "resumed", 1))
    adapters = [stored_tensors(own / "model") for own in (run, tmp_path / "resumed")]
    assert_bit_equal(*adapters)

    assert command("export", run / "checkpoints/step-2", tmp_path / "merged", "--merge").exit_code == 0
    assert "quantization_config" not in (tmp_path / "merged/config.json").read_text()
    assert stored_tensors(tmp_path / "merged").keys() == stored_tensors(twin).keys()
    expected = peft.PeftModel.from_pretrained(load_stock(twin, torch.float32), run / "model").merge_and_unload()
    merged, start = (load_stock(own, torch.bfloat16).state_dict() for own in (tmp_path / "merged", twin))
    assert_bit_equal(merged, {key: own.to(merged[key].dtype) for key, own in expected.state_dict().items()})
    assert not all(torch.equal(merged[key], start[key]) for key in start)


@pytest.mark.slow
def test_a_run_is_planned_checked_and_resumed(tmp_path):
    quantized, twin = save_with_twin(tmp_path, "mxfp4")
    settings = small_run(quantized, tmp_path) | {"train.steps": 2, "output.save_every": 1}
    plans = [
        command("plan", *as_arguments(settings | {"model.name": str(own), "train.device": "cuda"}), "--memory", "80GiB")
        for own in (quantized, twin)
    ]
    assert plans[0].exit_code == 0
    assert plans[0].output.replace(str(quantized), str(twin)).split() == plans[1].output.split()
    assert command("check", *as_arguments(settings)).exit_code == 0
    plait.train(settings)
    plait.train(as_if_killed(tmp_path / "run", tmp_path / "resumed", 1))
    assert_same_run(tmp_path / "run", tmp_path / "resumed")


def peaks_of_loading(folder, ranks):
    """The most memory that any of some fresh ranks has had before and after it loads the model."""

    def load():
        options = {"layout": Layout(data=ranks, zero=3), "device": "cpu"}
        plait.Engine(folder, pretrained=False, config={"intermediate_size": 32}, **options)  # pays for first uses
        before = memory.peak(torch.device("cpu"))
        plait.Engine(folder, **options)
        peaks = torch.tensor([before, memory.peak(torch.device("cpu"))])
        torch.distributed.all_reduce(peaks, torch.distributed.ReduceOp.MAX)
        return peaks.tolist()

    return plait.launch(load, ranks, device="cpu")


@pytest.mark.usefixtures("no_probe_cache")  # or only the first ranks would pay for the probe
@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.slow), pytest.param(2, marks=pytest.mark.sweep)])
@pytest.mark.parametrize(
    ("family", "quantize"), [("mistral", quantize_fp8), ("gpt_oss", quantize_mxfp4), ("mistral", quantize_compressed)]
)
def test_loading_peaks_within_a_tenth_of_bf16(family, quantize, ranks, tmp_path):
    """Three matrices make up the model, so that a wide copy of one would show. Only the growth counts."""
    sizes = {"hidden_size": 768, "intermediate_size": 16384, "num_hidden_layers": 1, "head_dim": 16}
    experts = (
        {"num_local_experts": 2, "num_experts_per_tok": 1, "intermediate_size": 8192} if family == "gpt_oss" else {}
    )
    tiny(family, **sizes | experts).save_pretrained(quantized := tmp_path / "quantized")
    twin = save_unquantized(quantized, quantize(quantized), tmp_path / "twin")
    (before, after), (bf16_before, bf16_after) = (peaks_of_loading(own, ranks) for own in (quantized, twin))
    assert 0.8 * 4 * 3 * 768 * 16384 / ranks < after - before < 1.1 * (bf16_after - bf16_before)
