"""Token accuracy from the fused loss, and `mfu` and sample prompts on GPUs."""

import json

import pytest
import torch

import plait
from plait.kernels import softmax
from plait.resolve import peak_flops
from tests.engine.test_accuracy import half_right
from tests.support.gpu import on_gpus
from tests.support.parity import adamw
from tests.support.runs import metrics_of, small_run

pytestmark = pytest.mark.gpu


def test_the_triton_kernel_breaks_ties_as_argmax_does():
    """Few enough rows for Triton's interpreter. They tie in a block and across two, and peak in the short last one."""

    def run():
        logits = torch.randn(3, 20000).bfloat16()
        logits[0, [77, 5000]], logits[1, [9000, 17000]], logits[2, 19999] = 9, 9, 9
        return softmax.score(logits.cuda(), torch.zeros(3, dtype=torch.long).cuda()).predictions.tolist()

    assert on_gpus(run, ranks=1) == [77, 9000, 19999]


def test_the_fused_loss_has_the_accuracy_of_the_engines_logits():
    model, batch, _ = half_right(601)

    def run():
        engine = plait.Engine(model.float(), optimizer=adamw, precision="bf16")
        predictions = engine.score(batch, lambda out, rows: out.logits.argmax(-1)).roll(1, dims=1)
        expected = (predictions == batch["labels"]).sum().item() / (batch["labels"] != -100).sum().item()
        stock, calls = softmax.score, []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(softmax, "score", lambda *given: calls.append(1) or stock(*given))
            return engine.evaluate(batch).accuracy, engine.step(batch).accuracy, expected, len(calls)

    evaluated, trained, expected, calls = on_gpus(run, ranks=1)
    assert evaluated == trained == expected > 0.3 and calls >= 2


def test_a_run_has_accuracy_mfu_and_samples(gpt2_folder, tmp_path):
    settings = small_run(gpt2_folder, tmp_path) | {"train.device": "cuda", "train.steps": 2, "layout.data": 1}
    settings |= {"train.sample_prompts": ["the cat"], "generate.max_new_tokens": 3}
    run = on_gpus(lambda: plait.train(settings), ranks=1)
    assert all(0 < line["mfu"] < 1e-3 and 0 <= line["accuracy"] <= 1 for line in metrics_of(run))
    assert [json.loads(line)["step"] for line in (run / "samples.jsonl").read_text().splitlines()] == [0, 2]


def test_a_gpu_that_is_not_in_the_table_is_measured(tmp_path):
    def peak(name):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PLAIT_CACHE", str(tmp_path))
            patch.setattr(torch.cuda, "get_device_name", lambda device: name)
            patch.setattr(peak_flops, "_SHAPE_ON_GPUS", (64, 64))
            patch.setattr(peak_flops, "_SECONDS_A_TRIAL", 0)
            return peak_flops.peak_flops(torch.device("cuda", 0), torch.bfloat16)

    known, measured = on_gpus(lambda: (peak("NVIDIA H100 80GB HBM3"), peak("NVIDIA L40S")), ranks=1)
    assert known == 989e12 and 0 < measured < 1e12 and len(list(tmp_path.glob("probes-*/*.json"))) == 1
