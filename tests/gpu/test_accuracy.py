"""Token accuracy from the fused loss."""

import pytest
import torch

import plait
from plait.kernels import softmax
from tests.engine.test_accuracy import half_right
from tests.support.gpu import on_gpus
from tests.support.parity import adamw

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
